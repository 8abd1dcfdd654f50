"""What the options come to for each field."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.conversion.align.grids import ResolvedSettings, crops_to_data
from chunkify.conversion.classes import parse_class, parse_colours
from chunkify.conversion.options.declarations import Settings
from chunkify.conversion.options.parsers import number
from chunkify.conversion.scopes import for_field
from chunkify.errors import SourceError, UsageError
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.sources.ops.values import nonzero_extent
from chunkify.sources.readers import inspect, inspect_array
from chunkify.sources.source import Hints, Source
from chunkify.spec.roles import IMAGE, LABEL, MASK, Role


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
    threshold: float | None
    colours: dict[int, int]
    """The class of each 0xRRGGBB, if `--classes` gives colours."""
    class_layers: tuple[str, ...]
    """The names that `--categorical` gives it."""


Fields = dict[str, FieldPlan]


def plan_fields(
    roles: Mapping[str, Role], settings: Settings, resolved: ResolvedSettings
) -> Fields:
    return {name: _plan_field(name, roles, settings, resolved) for name in roles}


def read_header(field: FieldPlan, path: str, arrays: Mapping[str, Any]) -> Source:
    if path.startswith(ARRAY_PREFIX) and path not in arrays:
        raise SourceError(f"{path} was an array in memory, so no file has its voxels.")
    if path in arrays:
        source = inspect_array(path, arrays[path], field.hints)
    else:
        source = inspect(path, field.hints)
    if field.needs_extent and not source.members and not source.on_images:
        return replace(source, extent=nonzero_extent(source))  # Here, so that parts share it.
    return source


def _plan_field(
    name: str, roles: Mapping[str, Role], settings: Settings, resolved: ResolvedSettings
) -> FieldPlan:
    role, like = roles[name], resolved.added.get("like", {})
    is_label = role.holds_classes

    def own(texts: Any, is_usual: bool = role == IMAGE) -> tuple[str, ...]:
        return for_field(texts, name, [*roles, "keypoints"], is_usual)

    def one(texts: Any, parse: Callable[[str], Any], is_usual: bool = role == IMAGE) -> Any:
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
        exif=settings.exif or like.get("exif"),
        burn=one(settings.burn, str, role == LABEL),
        by_name=role == LABEL and settings.overlap == "channels",
    )
    nodata, dtype = one(settings.nodata, number), one(settings.dtype, np.dtype)
    if nodata is None and role == LABEL:
        nodata = resolved.added.get("dataset", {}).get("ignore")
    method = one(settings.interpolation or like.get("interpolation"), str)
    if is_label and (
        method not in (None, "linear", "nearest") or (dtype and dtype.kind not in "iu")
    ):
        raise UsageError(f"{name} holds classes, so it takes linear or nearest, and whole numbers.")
    texts, threshold = (
        own(settings.classes, role == LABEL),
        one(settings.threshold, float, role == LABEL),
    )
    named = parse_colours(texts)
    numbers = {text: at for at, text in enumerate(dict.fromkeys(named.values()))}
    if threshold is not None and (named or not is_label):
        raise UsageError(f"--threshold cannot apply to {name}: it is for a label without colours.")
    return FieldPlan(
        role,
        hints,
        nodata,
        dtype,
        method,
        classes={**numbers} or dict(map(parse_class, texts)),
        is_optional=name in (settings.optional or ()),
        needs_extent=crops_to_data(settings, resolved) and role != MASK,
        threshold=threshold,
        colours={colour: numbers[text] for colour, text in named.items()},
        class_layers=own(settings.categorical or like.get("categorical")),
    )


def _slice_spacing(settings: Settings, resolved: ResolvedSettings) -> float | None:
    """Straight to the spacing that is asked for where that is known, so that it takes one step."""
    if isinstance(settings.spacing, tuple) and not settings.orient:
        return settings.spacing[0]
    return 0.0 if settings.spacing or resolved.spacing else None
