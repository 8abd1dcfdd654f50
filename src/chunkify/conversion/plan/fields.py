"""What the options come to for each field, and from a case's files to its parts."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.conversion.find.findings import Files
from chunkify.conversion.options import Settings
from chunkify.conversion.parsers import parse_class
from chunkify.conversion.plan.target import ResolvedSettings, crops_to_data
from chunkify.conversion.scopes import for_field
from chunkify.errors import SourceError, UsageError, listing
from chunkify.roles import Role
from chunkify.sources.ops.planes import as_plane, as_volume
from chunkify.sources.ops.values import nonzero_extent
from chunkify.sources.place import ARRAY_PREFIX, Place, PlaceKind
from chunkify.sources.readers import inspect
from chunkify.sources.source import Hints, Source, spaced_grid

Parts = dict[str, list[tuple[str, Source]]]
"""For each field, its sources, each with the channel or class that it stands for, or else ''."""


@dataclass(frozen=True)
class FieldPlan:
    role: Role
    hints: Hints
    nodata: float | None
    dtype: np.dtype | None
    interpolation: str | None
    classes: dict[str, int | None]
    """Those that were chosen, with their numbers if they were given any."""
    is_optional: bool
    needs_extent: bool


Fields = dict[str, FieldPlan]


def plan_fields(
    roles: Mapping[str, Role], settings: Settings, resolved: ResolvedSettings
) -> Fields:
    return {name: _plan_field(name, roles, settings, resolved) for name in roles}


def read_header(field: FieldPlan, path: str, arrays: Mapping[str, Any]) -> Source:
    if path.startswith(ARRAY_PREFIX) and path not in arrays:
        raise SourceError(f"{path} was an array in memory, so no file has its voxels.")
    place = Place(PlaceKind.ARRAY, arrays[path], path) if path in arrays else Place.of(path)
    source = inspect(place, field.hints)
    if field.needs_extent and not source.members and not source.on_images:
        return replace(source, extent=nonzero_extent(source))  # Here, so that parts share it.
    return source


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
    parts: Parts = {}
    for name, own in whole.items():
        groups = itertools.groupby(own, key=lambda pair: pair[0])
        slices = ((key, [_member(s, member, first) for _, s in pairs]) for key, pairs in groups)
        parts[name] = [(key, as_volume(s) if len(s) > 1 else s[0]) for key, s in slices]
    images = [
        s for name, own in parts.items() for _, s in own if not fields[name].role.holds_classes
    ]
    parts = {
        name: [pair for key, s in own for pair in _drawn(key, s, images)]
        for name, own in parts.items()
    }
    is_flat = any(s.grid.ndim == 2 for own in parts.values() for _, s in own)
    is_flat |= next(iter(fields.values())).hints.axes == 2
    return {
        name: [(key, _sized(as_plane(s) if is_flat else s, settings.voxel_size)) for key, s in own]
        for name, own in parts.items()
    }


def _plan_field(
    name: str, roles: Mapping[str, Role], settings: Settings, resolved: ResolvedSettings
) -> FieldPlan:
    is_label = roles[name].holds_classes

    def own(texts: Any, is_usual: bool = not is_label) -> tuple[str, ...]:
        return for_field(texts, name, [*roles, "keypoints"], is_usual)

    def one(texts: Any, parse: Callable[[str], Any], is_usual: bool = not is_label) -> Any:
        return next(map(parse, own(texts, is_usual)), None)

    hints = Hints(
        axes=len(resolved.patch) if len(resolved.patch) > 1 else None,
        channel_axis=None if is_label else settings.channel_axis,
        case_axis=one(settings.case_axis, int, is_usual=True),
        array=own(settings.array, is_usual=True),
        alpha=settings.alpha,
        series=own(settings.series),
        slice_spacing=_slice_spacing(settings, resolved),
        is_label=is_label,
    )
    nodata, dtype = one(settings.nodata, float), one(settings.dtype, np.dtype)
    if nodata is None and is_label:
        nodata = resolved.added.get("dataset", {}).get("ignore")
    method = one(settings.interpolation or resolved.added.get("like", {}).get("interpolation"), str)
    if is_label and (
        method not in (None, "linear", "nearest") or (dtype and dtype.kind not in "iu")
    ):
        raise UsageError(f"{name} holds classes, so it takes linear or nearest, and whole numbers.")
    classes = dict(map(parse_class, own(settings.classes, is_label)))
    is_optional = name in (settings.optional or ())
    needs_extent = crops_to_data(settings, resolved)
    return FieldPlan(roles[name], hints, nodata, dtype, method, classes, is_optional, needs_extent)


def _slice_spacing(settings: Settings, resolved: ResolvedSettings) -> float | None:
    """Straight to the spacing that is asked for where that is known, so that it takes one step."""
    if isinstance(settings.spacing, tuple) and not settings.orient:
        return settings.spacing[0]
    return 0.0 if settings.spacing or resolved.spacing else None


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
    return replace(
        source.members[member], stamps=source.stamps, ignored=source.ignored, members=None
    )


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
