"""From the headers of a case's files to the sources of its fields."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from chunkify.conversion.fields import FieldPlan, Fields
from chunkify.conversion.find.findings import Files
from chunkify.conversion.options.declarations import Settings
from chunkify.errors import SourceError, listing
from chunkify.sources.ops import colours
from chunkify.sources.ops.planes import as_plane, as_volume
from chunkify.sources.source import Source, spaced_grid
from chunkify.spec.roles import LABEL

Parts = dict[str, list[tuple[str, Source]]]
"""For each field, its sources, each with the channel or class that it stands for, or else ''."""


def parts_of(
    files: Files,
    member: str,
    fields: Fields,
    header: Callable[[str, str], Source],
    settings: Settings,
) -> Parts:
    """`header` gives a source from its field and path. `member` is the case's name in its files."""
    whole = {name: [(key, header(name, path)) for key, path in files[name]] for name in fields}
    if not any(whole.values()):
        raise SourceError("A case has none of its fields. Remove it.")
    first = next(source for own in whole.values() for _, source in own)
    parts = {name: _stacked(own, member, first) for name, own in whole.items()}
    images = [s for name in parts if not fields[name].role.holds_classes for _, s in parts[name]]
    parts = {
        name: [pair for key, s in own for pair in _drawn(key, s, images)]
        for name, own in parts.items()
    }
    is_flat = any(s.grid.ndim == 2 for own in parts.values() for _, s in own)
    is_flat |= next(iter(fields.values())).hints.axes == 2

    def finished(source: Source, plan: FieldPlan) -> Source:
        source = _sized(as_plane(source) if is_flat else source, settings.voxel_size)
        return _with_classes(source, plan) if plan.role == LABEL else source

    return {
        name: [(key, finished(source, fields[name])) for key, source in own]
        for name, own in parts.items()
    }


def _stacked(own: list[tuple[str, Source]], member: str, first: Source) -> list[tuple[str, Source]]:
    """Files that stand for the same channel or class are its slices."""
    groups = itertools.groupby(own, key=lambda pair: pair[0])
    slices = ((key, [_member(s, member, first) for _, s in pairs]) for key, pairs in groups)
    return [(key, as_volume(s) if len(s) > 1 else s[0]) for key, s in slices]


def _with_classes(source: Source, plan: FieldPlan) -> Source:
    if source.burn:
        return source
    if plan.colours:
        return colours.by_colour(source, plan.colours)
    if plan.threshold is not None:
        return colours.thresholded(source, plan.threshold)
    return colours.as_grey(source)


def _member(source: Source, member: str, first: Source) -> Source:
    """A file that holds one case only is shared by all those of the others."""
    if source.members is None:
        return source
    if member not in source.members or len(source.members) != len(first.members or ()):
        what = "DICOM series" if source.series else "cases"
        fix = "Choose one with --series [FIELD:]TAG=VALUE" if source.series else "Check --case-axis"
        expected = len(first.members) if first.members else 1
        raise SourceError(
            f"{source.path} holds {len(source.members):,} {what} ({listing(source.members, 4)}), "
            f"and {first.path} gives {expected:,}. {fix}."
        )
    chosen = source.members[member]
    stamps = chosen.stamps or source.stamps
    return replace(chosen, stamps=stamps, ignored=source.ignored, members=None)


def _drawn(key: str, source: Source, images: Sequence[Source]) -> list[tuple[str, Source]]:
    if source.on_images is None:
        return [(key, source)]
    first, *others = source.on_images(images)
    return [(key, replace(first, stamps=source.stamps)), *((key, own) for own in others)]


def _sized(source: Source, voxel_size: tuple[float, ...] | None) -> Source:
    grid = source.grid
    if voxel_size is None:
        return source
    if len(voxel_size) not in (1, grid.ndim):
        raise SourceError(
            f"{source.path} has {grid.ndim} axes. Give --voxel-size one number, or one for each."
        )
    if grid.located:
        return replace(source, ignored=(*source.ignored, "voxel_size"))
    return replace(source, grid=spaced_grid(grid.shape, np.resize(voxel_size, grid.ndim).tolist()))
