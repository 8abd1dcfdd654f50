"""Translate nnU-Net's transform objects into a loader's options.

A transform is known by its exact class and all its settings, so that a subclass, or a setting that
a later release adds, is never taken for something else.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chunkify import augment as A
from chunkify.augment.step import Step
from chunkify.errors import UsageError, listing, shown
from chunkify.geometry.boxes import Shape

OUTSIDE = -1
"""The label of padding, and of what lies outside a case's nonzero mask."""

_TO_2D, _TO_3D = "Convert3DTo2DTransform", "Convert2DTo3DTransform"
_PER_CHANNEL = ("p_per_channel", "synchronize_channels")
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
_IGNORED_IN_WARP = (
    *("patch_center_dist_from_border", "elastic_deform_scale", "elastic_deform_magnitude"),
    *("p_synchronize_def_scale_across_axes", "center_deformation", "bg_style_seg_sampling"),
    *("padding_value_image", "_grid_cache"),
)
"""The settings of `SpatialTransform` that change nothing, given those that are fixed."""


class Untranslatable(Exception):
    """chunkify cannot give what this loader of nnU-Net's gives. The message says why."""


@dataclass
class Recipe:
    """What a loader's transforms do. A 2d configuration has windows of one slice."""

    size: Shape
    is_2d: bool
    steps: list[Step] = field(default_factory=list)
    labels: str = "nearest"
    masked_channels: list[int] = field(default_factory=list)
    regions: list[list[int]] | None = None
    smaller_scales: list[Any] | None = None


def translate(transforms: Any, crop: Shape, is_2d: bool) -> Recipe:
    """Translate the transforms of a loader that reads crops of this size."""
    recipe = Recipe(crop, is_2d)
    rest = list(_flattened(transforms))

    def take(*names: str) -> Any:
        """Remove the next transforms if they are these, and return the middle one."""
        if tuple(map(_name, rest[: len(names)])) != names:
            return None
        return [rest.pop(0) for _ in names][len(names) // 2]

    try:
        if warp := take(_TO_2D, "SpatialTransform", _TO_3D) or take("SpatialTransform"):
            _add_warp(recipe, warp)
        while rest and (steps := _steps_for(rest[0], recipe)) is not None:
            recipe.steps += steps
            del rest[0]
    except UsageError as error:
        raise Untranslatable(str(error).rstrip(".")) from None
    if mask := take("MaskImageTransform"):
        _check(mask, ["apply_to_channels"], channel_idx_in_seg=0, set_outside_to=0)
        recipe.masked_channels = list(mask.apply_to_channels)
    if warp:
        _check_label_padding(warp, [OUTSIDE] if mask else [OUTSIDE, 0])
    if removal := take("RemoveLabelTransform"):
        _check(removal, [], label_value=OUTSIDE, set_to=0, segmentation_channels=None)
    if regions := take("ConvertSegmentationToRegionsTransform"):
        _check(regions, ["regions"], channel_in_seg=0)
        recipe.regions = [list(map(int, members)) for members in regions.regions]
    if levels := take("DownsampleSegForDSTransform"):
        _check(levels, ["ds_scales"])
        full, *recipe.smaller_scales = levels.ds_scales
        if np.not_equal(full, 1).any():
            raise _refusal(levels, "ds_scales")
    if rest:
        raise Untranslatable(f"chunkify has no step for {_name(_unwrapped(rest[0])[0])} there")
    if not removal:
        raise Untranslatable(f"its transforms leave the label {OUTSIDE}")
    return recipe


def _name(transform: object) -> str:
    """The name of a class of batchgeneratorsv2's, or else the full name, which matches nothing."""
    kind = type(transform)
    is_theirs = kind.__module__.startswith("batchgeneratorsv2.")
    return kind.__name__ if is_theirs else f"{kind.__module__}.{kind.__name__}"


def _flattened(transform: Any) -> Iterator[Any]:
    if _name(transform) == "ComposeTransforms":
        for inner in transform.transforms:
            yield from _flattened(inner)
    elif transform is not None:
        yield transform


def _unwrapped(transform: Any) -> tuple[Any, float]:
    """Return the transform that does the work, and its chance."""
    if _name(transform) != "RandomTransform":
        return transform, 1.0
    _check(transform, ["transform", "apply_probability"])
    inner, chance = _unwrapped(transform.transform)
    return inner, chance * transform.apply_probability


def _refusal(transform: object, setting: str) -> Untranslatable:
    value = shown(getattr(transform, setting))
    return Untranslatable(f"chunkify has no step for {_name(transform)} with {setting}={value}")


def _check(transform: object, handled: Collection[str], **fixed: object) -> None:
    """Refuse a transform unless each setting is one that the caller handles, or has its value."""
    if differing := vars(transform).keys() ^ {*handled, *fixed}:
        raise Untranslatable(
            f"the settings of {_name(transform)} are not those of batchgeneratorsv2 0.3.6: "
            f"{listing(sorted(differing))}"
        )
    for setting, value in fixed.items():
        if getattr(transform, setting) != value:
            raise _refusal(transform, setting)


def _uniform(transform: object, setting: str) -> tuple[float, float]:
    """Return the range of a setting that is a number, or a pair between which one is drawn."""
    value = getattr(transform, setting)
    if not isinstance(value, int | float | tuple | list):
        raise _refusal(transform, setting)
    low, high = np.broadcast_to(value, 2).tolist()
    return low, high


def _factors(transform: object, setting: str) -> tuple[float, float]:
    """Return the range of a factor, if it is drawn as ours are: as often below 1 as above."""
    value = getattr(transform, setting)
    if _name(value) == "BGContrast":
        low, high = _uniform(value, "contrast_range")
        is_alike = low >= 1 or high > 1
    else:
        low, high = _uniform(transform, setting)
        is_alike = not low < 1 < high or math.isclose(low + high, 2)
    if not is_alike:
        raise _refusal(transform, setting)
    return low, high


def _always_or_never(transform: object, setting: str) -> bool:
    if getattr(transform, setting) not in (0, 1):
        raise _refusal(transform, setting)
    return bool(getattr(transform, setting))


def _add_warp(recipe: Recipe, warp: Any) -> None:
    drawn = ("p_rotation", "rotation", "p_scaling", "scaling")
    _check(
        warp,
        (
            "patch_size",
            "mode_seg",
            "border_mode_seg",
            "padding_value_seg",
            *drawn,
            *_IGNORED_IN_WARP,
        ),
        random_crop=False,
        p_elastic_deform=0,
        p_rot_per_axis=1,
        p_synchronize_scaling_across_axes=1,
        seg_tiebreak="nearest",
        mode_image="bilinear",
        padding_mode_image="zeros",
        align_corners=False,
    )
    if warp.mode_seg not in ("nearest", "bilinear"):
        raise _refusal(warp, "mode_seg")
    recipe.labels = "nearest" if warp.mode_seg == "nearest" else "linear"
    first = 3 - len(warp.patch_size)
    recipe.size = (*recipe.size[:first], *map(int, warp.patch_size))
    axes = tuple(range(first, 3))
    if warp.p_rotation:
        low, high = _uniform(warp, "rotation")
        if low != -high:
            raise _refusal(warp, "rotation")
        recipe.steps.append(A.Rotate(round(math.degrees(high), 9), axes, p=warp.p_rotation))
    if warp.p_scaling:
        low, high = _uniform(warp, "scaling")
        recipe.steps.append(A.Zoom(low, high, axes=axes, inverse=True, p=warp.p_scaling))


def _check_label_padding(warp: Any, allowed: list[int]) -> None:
    paddings = {"constant": warp.padding_value_seg, "zeros": 0}
    if paddings.get(warp.border_mode_seg) not in allowed:
        raise _refusal(
            warp, "padding_value_seg" if warp.border_mode_seg == "constant" else "border_mode_seg"
        )


def _steps_for(wrapped: Any, recipe: Recipe) -> list[Step] | None:
    """Return the steps for a mirror or an intensity transform, or None for any other."""
    first_axis = int(recipe.is_2d)
    if _name(wrapped) == "MirrorTransform":
        _check(wrapped, ["allowed_axes"])
        axes = tuple(first_axis + axis for axis in wrapped.allowed_axes)
        return [A.Flip(axes)] if axes else []
    transform, chance = _unwrapped(wrapped)

    def shared(*handled: str, **fixed: object) -> dict[str, Any]:
        _check(transform, (*_PER_CHANNEL, *handled), **fixed)
        per_channel = not transform.synchronize_channels
        return {"p": chance, "per_channel": per_channel, "channel_p": transform.p_per_channel}

    match _name(transform):
        case "GaussianNoiseTransform":
            options = shared("noise_variance")
            low, high = _uniform(transform, "noise_variance")  # It is used as a deviation.
            if low:
                raise _refusal(transform, "noise_variance")
            return [A.Noise(high, **options)]
        case "GaussianBlurTransform":
            timing = ("benchmark", "benchmark_use_fft", "benchmark_num_runs")
            options = shared("blur_sigma", *timing, synchronize_axes=False)
            return [A.Blur(*_uniform(transform, "blur_sigma"), **options)]
        case "MultiplicativeBrightnessTransform":
            options = shared("multiplier_range")
            return [A.Gain(*_factors(transform, "multiplier_range"), **options)]
        case "ContrastTransform":
            options = shared("contrast_range", preserve_range=True)
            return [A.Contrast(*_factors(transform, "contrast_range"), **options)]
        case "SimulateLowResolutionTransform":
            options = shared(
                "scale",
                "ignore_axes",
                synchronize_axes=True,
                allowed_channels=None,
                upmodes=_LINEAR,
            )
            kept = {
                (first_axis + axis if axis >= 0 else 3 + axis)
                for axis in transform.ignore_axes or ()
            }
            axes = tuple(axis for axis in range(first_axis, 3) if axis not in kept)
            return [A.LowResolution(*_uniform(transform, "scale"), axes=axes, **options)]
        case "GammaTransform":
            options = shared("gamma", "p_invert_image", "p_retain_stats")
            options["invert"] = _always_or_never(transform, "p_invert_image")
            options["keep_stats"] = _always_or_never(transform, "p_retain_stats")
            return [A.Gamma(*_factors(transform, "gamma"), **options)]
    return None
