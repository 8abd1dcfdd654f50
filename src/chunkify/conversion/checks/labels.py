"""Checks of labels that read their voxels, and so run only on the cases that are converted."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from chunkify.conversion.align.aligner import describe_placement
from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.diagnostics import Diagnostic, note, warning
from chunkify.conversion.inspect.parts import sources_of
from chunkify.errors import SourceError, listing
from chunkify.runtime.threads import thread_pool
from chunkify.sources.ops.values import classes_in
from chunkify.store.format.schema import CaseRecord, Schema


def placed_labels(new: Sequence[CasePlan], cases: Sequence[CasePlan]) -> Iterator[Diagnostic]:
    """Tell of each label that was flipped or shifted onto its image, and of what that cut off."""
    uses = collections.Counter(path for case in cases for path in set(case.provenance.paths))
    for label in (label for case in new for label in case.placed):
        with contextlib.suppress(SourceError):  # The conversion reports it, or skips the case.
            message, outside = describe_placement(label, uses[label.source.path] > 1)
            yield warning(message) if outside else note(message)


def lost_classes(
    cases: Sequence[CasePlan], written: Mapping[str, CaseRecord], workers: int
) -> Iterator[Diagnostic]:
    """Warn of the classes that a label had before it was resampled, and that the store lacks."""

    def lost(case: CasePlan) -> list[str]:
        stored = written[case.name].totals
        return [
            f"{name} {number} in {case.name!r}"
            for name, source in case.unshrunk.items()
            for number in sorted(classes_in(source) - {0, *stored[name][:, 0].tolist()})
        ]

    with thread_pool(workers, "classes") as pool:
        shrunk = [case for case in cases if case.unshrunk and case.name in written]
        losses = [loss for of_case in pool.map(lost, shrunk) for loss in of_case]
    if losses:
        yield warning(
            f"Resampling left no voxel of the class {listing(losses)}. Use a finer grid to keep it."
        )


def smoothed_labels(
    cases: Sequence[CasePlan], written: Mapping[str, CaseRecord], schema: Schema
) -> Iterator[Diagnostic]:
    """Warn of a mask with soft edges: much of its brightest value, and a little of many below."""
    for label in (label for label in schema.labels if not label.class_names):
        for case in (case for case in cases if case.name in written):
            files = [file for file in sources_of(case.parts[label.name]) if file.rgb is not None]
            numbers, counts = written[case.name].totals[label.name].T
            if not files or files[0].origin.is_lossy or len(numbers) < 5 or numbers[-1] < 128:
                continue
            is_spread = len(np.unique(numbers[1:-1] * 4 // numbers[-1])) >= 3
            if is_spread and counts[1:-1].max() < counts[-1] / 4:
                yield warning(
                    f"{files[0].path} has {len(numbers)} classes, which look like the smoothed "
                    f"edge of one. Add --threshold {numbers[-1] // 2} and --overwrite."
                )
                break
