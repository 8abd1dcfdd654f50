"""Checks that a label's values are classes, and mean the same in all cases.

A sample of the files is checked before the run, and every case before the commit.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, ambiguity
from chunkify.conversion.inspect.parts import sources_of
from chunkify.errors import SourceError, bullets
from chunkify.files import access
from chunkify.runtime.sizes import MIB
from chunkify.sources.ops.values import class_counts, slabs_of
from chunkify.sources.source import Source
from chunkify.spec.rules import FieldRules, StoreSpec
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.schema import Schema

_Counts = Mapping[int, int]
"""The voxels of each class in one case."""

_SAMPLED_CASES = 64
_SAMPLED_BYTES = 16 * MIB
_MANY_GREYS = 16  # With fewer values, counts cannot tell a soft edge from small classes.
_WHITES = {255, 65535}


def sampled_classes(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse soft edges, and masks of 1 beside masks of 255, in a sample of the new labels."""
    for name in _unnamed_labels(subject.schema, subject.spec):
        rules = subject.spec.fields[name]
        pictures = set()
        found = _inherited(rules)
        files = subject.fresh_files(name)
        count = min(_SAMPLED_CASES, _SAMPLED_BYTES // max((f.nbytes for f in files), default=1))
        for file in files[:: -(-len(files) // count)] if files and count else ():
            if file.dtype.kind == "u" and len(file.bands) == 1 and access.is_plain(file.path):
                try:
                    counts = class_counts(file)
                except SourceError:  # The conversion reports it, or skips the case.
                    continue
                found[file.path] = {n: counts[n] for n in counts if n not in rules.nodata}
                if file.rgb is not None and len(counts) > 4 and not _has_flat_greys(file):
                    pictures.add(file.path)
        yield from (
            ambiguity(None, text)
            for text in (*_smoothed_edges(found, pictures), *_mixed_whites(found))
        )


def check_stored_classes(
    records: Sequence[CaseRecord], new: Sequence[CasePlan], schema: Schema, spec: StoreSpec
) -> None:
    """Refuse the commit if the new cases bring a problem that the sample did not show."""
    fresh = {f"case {case.name!r}": case for case in new}
    for name in _unnamed_labels(schema, spec) if new else ():
        found = _inherited(spec.fields[name])
        cases = (record for record in records if not record.date)
        found |= {f"case {record.name!r}": dict(record.totals[name].tolist()) for record in cases}
        before = {key: counts for key, counts in found.items() if key not in fresh}
        pictures = {
            key
            for key, case in fresh.items()
            if len(found.get(key, ())) > _MANY_GREYS
            if any(file.rgb is not None for file in sources_of(case.parts[name]))
        }
        problems = [
            *_smoothed_edges(found, pictures),
            *([] if any(_mixed_whites(before)) else _mixed_whites(found)),
        ]
        if problems:
            raise SourceError(f"{bullets(problems)} Add --overwrite too: the store has been begun.")


def _unnamed_labels(schema: Schema, spec: StoreSpec) -> list[str]:
    unnamed = (label.name for label in schema.labels if not label.class_names)
    return [name for name in unnamed if spec.fields[name].threshold is None]


def _inherited(rules: FieldRules) -> dict[str, _Counts]:
    return {"the store of --like": dict.fromkeys(rules.inherited_classes, 1)}


def _has_flat_greys(picture: Source) -> bool:
    """Return whether a value below the brightest fills an area, as no smoothed edge does."""
    for _, slab in slabs_of(picture):
        values = slab.data[0]
        is_flat = (values > 0) & (values < values.max())
        for axis, shift in itertools.product((-2, -1), (-1, 1)):
            is_flat &= values == np.roll(values, shift, axis)
        if is_flat.sum() > 4:
            return True
    return False


def _smoothed_edges(found: Mapping[str, _Counts], pictures: set[str]) -> Iterator[str]:
    """Describe a mask with soft edges: much of its brightest value, and a little of many below."""
    for name in sorted(pictures & found.keys()):
        counts = found[name]
        *between, top = sorted(counts.keys() - {0}) or [0]
        is_spread = top >= 128 and len({number * 4 // top for number in between}) >= 3
        if is_spread and max(counts[number] for number in between) < counts[top] / 4:
            yield (
                f"{name} has {len(counts)} classes, which look like the smoothed edge of one. Add "
                f"--threshold {top // 2}; or name the classes, as in --classes NAME={top}."
            )
            return


def _mixed_whites(found: Mapping[str, _Counts]) -> Iterator[str]:
    """Describe masks that each have one class, which is 1 in some and white in others."""
    classes = {name: counts.keys() - {0} for name, counts in found.items()}
    examples = {min(numbers): name for name, numbers in classes.items() if numbers}
    are_binary = all(len(numbers) <= 1 for numbers in classes.values())
    if are_binary and len(examples) > 1 and examples.keys() <= {1, *_WHITES}:
        (low, first), (high, second), *_ = sorted(examples.items())
        yield (
            f"{first} marks its object with {low}, and {second} with {high}. If that is one class, "
            f"add --threshold 0. If they are two, name them, as in --classes a={low},b={high}."
        )
