"""Warnings about cases that can be converted, but probably not as was meant."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.align.grids import ResolvedSettings
from chunkify.conversion.channels import by_field
from chunkify.conversion.checks.pictures import picture_doubts
from chunkify.conversion.options.declarations import Settings
from chunkify.errors import counted, listing
from chunkify.geometry.boxes import format_shape, resolve
from chunkify.geometry.grids import mixed_spacings
from chunkify.runtime.threads import thread_pool
from chunkify.sources.ops.values import classes_in
from chunkify.store.format.schema import CaseRecord, Schema


def doubts(
    cases: list[CasePlan], schema: Schema, resolved: ResolvedSettings, settings: Settings
) -> Iterator[str]:
    yield from _mixed_grids(cases, resolved, settings)
    yield from _mixed_images(cases, schema)
    yield from _mixed_channels(schema, resolved)
    yield from picture_doubts(cases, schema, settings)
    for kind in dict.fromkeys(kind for case in cases for kind in case.doubts):
        first, *others = (case.doubts[kind] for case in cases if kind in case.doubts)
        yield first + (
            f" The same holds for {counted(len(others), 'other case')}." if others else ""
        )


def lost_classes(
    cases: Sequence[CasePlan], written: Mapping[str, CaseRecord], workers: int
) -> list[str]:
    """The classes that a label had before it was resampled, and that the store does not."""

    def lost(case: CasePlan) -> list[str]:
        return [
            f"{name} {number} in {case.name!r}"
            for name, source in case.unshrunk.items()
            for number in sorted(
                classes_in(source) - {0, *written[case.name].totals[name][:, 0].tolist()}
            )
        ]

    with thread_pool(workers, "classes") as pool:
        shrunk = [case for case in cases if case.unshrunk and case.name in written]
        losses = [loss for own in pool.map(lost, shrunk) for loss in own]
    message = (
        f"Resampling left no voxel of the class {listing(losses)}. Use a finer grid to keep it."
    )
    return [message] if losses else []


def _mixed_grids(
    cases: list[CasePlan], resolved: ResolvedSettings, settings: Settings
) -> list[str]:
    located = [case.grid for case in cases if case.grid.has_spacing]
    spacings = np.array([grid.spacing for grid in located])
    orientations = [code for code, _ in Counter(g.orientation for g in located).most_common()]
    differences, options = [], []
    if not resolved.resize and mixed_spacings(spacings):
        ends = (format_shape(end.tolist()) for end in (spacings.min(axis=0), spacings.max(axis=0)))
        differences.append("spacing (from {} to {})".format(*ends))
        options.append("--spacing median")
    if len(orientations) > 1:
        differences.append(f"orientation ({listing(orientations)})")
        options.append(f"--orient {orientations[0]}")
    where = f" in the recipe of {settings.like}" if settings.like else ""
    fix = f"{' '.join(options)}{where} makes them alike."
    message = f"The cases differ in {' and '.join(differences)}. {fix}"
    return [message] if differences else []


def _mixed_images(cases: list[CasePlan], schema: Schema) -> Iterator[str]:
    sizes = sorted({resolve(schema.patch, case.grid.shape) for case in cases})
    if len(sizes) > 1:
        yield (
            f"A patch of {format_shape(schema.patch)} is {format_shape(sizes[0])} in one case and "
            f"{format_shape(sizes[-1])} in another, so they cannot share a batch. Use --resize or "
            "--crop, or give the windows a size=."
        )
    palettes = [case.sources[0].path for case in cases if case.sources[0].categorical]
    if 0 < len(palettes) < len(cases):
        yield (
            f"{listing(palettes, 3)} will be stored as a palette's numbers, unlike the other "
            "images. For its colours, give --channels red,green,blue."
        )


def _mixed_channels(schema: Schema, resolved: ResolvedSettings) -> Iterator[str]:
    """A second image, such as a later date, that was not given the first one's channels."""
    images = schema.images
    chosen = by_field(resolved.channels, [*(spec.name for spec in schema.fields), "mask"])
    for other in images[1:]:
        first = images[0]
        if other.name in chosen or other.channels == first.channels:
            continue
        has_them = set(first.channels) <= set(other.channels)
        if has_them and (first.name in chosen or len(first.channels) == len(other.channels)):
            yield (
                f"{first.name} has the channels {listing(first.channels)}, and {other.name} has "
                f"{listing(other.channels)}. To make them alike, add --channels "
                f"{other.name}:{','.join(first.channels)} and --overwrite."
            )
