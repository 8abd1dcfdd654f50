"""The steps that change an image's values, after normalising. They follow batchgeneratorsv2."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeVar

import numpy as np

from chunkify.augment.kernel import tables
from chunkify.augment.step import Axes, Step

_Class = TypeVar("_Class", bound=type)
_LARGEST = 1e30  # Within float32.
_SHARED_HELP = """p: The chance that a sample gets this step.
        fields: The images that it changes. By default, all.
        per_channel: Draw a value for each channel, instead of one for the whole sample.
        channel_p: If the sample gets this step, the chance that a channel does."""


def _with_shared_help(cls: _Class) -> _Class:
    cls.__doc__ = (cls.__doc__ or "").replace("{shared arguments}", _SHARED_HELP)
    return cls


@dataclass(frozen=True, repr=False)
class IntensityStep(Step):
    _: KW_ONLY
    fields: str | Sequence[str] | None = None
    per_channel: bool = False
    channel_p: float = 1.0
    _kind: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("channel_p", 0, 1)

    def _describe(self, record: np.void, ndim: int) -> None:
        """Fill in an `INTENSITY_STEP` record, whose fields are named after the arguments."""
        record["kind"] = self._kind
        for name, value in vars(self).items():
            if name == "axes":
                record["axes"][np.add(self._axes(ndim), 3 - ndim)] = True
            elif name != "fields":
                record["high" if name in ("amount", "sigma") else name] = value


@dataclass(frozen=True, repr=False)
class _Ranged(IntensityStep):
    low: float
    high: float
    _limits: ClassVar[tuple[float, float]] = 0, _LARGEST

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range(*self._limits)


@_with_shared_help
@dataclass(frozen=True, repr=False)
class Gain(_Ranged):
    """Multiply by a factor.

    Args:
        low: The least factor.
        high: The greatest factor. If the range includes 1, half of the draws are below 1.
        {shared arguments}

    Example:
        >>> chunkify.augment.Gain(0.75, 1.25, per_channel=True)
        Gain(0.75, 1.25, per_channel=True)
    """

    _kind = tables.GAIN


@_with_shared_help
@dataclass(frozen=True, repr=False)
class Offset(IntensityStep):
    """Add one number to every voxel.

    Args:
        amount: The standard deviation of the number, which is normally distributed with mean 0.
        {shared arguments}

    Example:
        >>> chunkify.augment.Offset(0.1, p=0.3)
        Offset(0.1, p=0.3)
    """

    amount: float
    _kind = tables.OFFSET

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("amount", 0, _LARGEST)


@_with_shared_help
@dataclass(frozen=True, repr=False)
class Contrast(_Ranged):
    """Scale each channel about its mean in the window, and clip it to the range that it had.

    Args:
        low: The least factor.
        high: The greatest factor. If the range includes 1, half of the draws are below 1.
        {shared arguments}

    Example:
        >>> chunkify.augment.Contrast(0.75, 1.25, fields="image")
        Contrast(0.75, 1.25, fields='image')
    """

    _kind = tables.CONTRAST


@_with_shared_help
@dataclass(frozen=True, repr=False)
class Gamma(_Ranged):
    """Rescale each channel's range in the window to 0..1, raise it to a power, and scale back.

    Args:
        low: The least power, from 0.01.
        high: The greatest power, up to 100. If the range includes 1, half of the draws are below 1.
        invert: Invert the image before the power, and again after it.
        keep_stats: Afterwards, restore the channel's mean and standard deviation.
        {shared arguments}

    Example:
        >>> chunkify.augment.Gamma(0.7, 1.5, keep_stats=True)
        Gamma(0.7, 1.5, keep_stats=True)
    """

    _: KW_ONLY
    invert: bool = False
    keep_stats: bool = False
    _kind = tables.GAMMA
    _limits = (0.01, 100)


@_with_shared_help
@dataclass(frozen=True, repr=False)
class Noise(IntensityStep):
    """Add Gaussian noise, which is independent for every voxel and channel.

    Args:
        sigma: The largest standard deviation. The actual one is drawn uniformly from 0 to this.
        {shared arguments}

    Example:
        >>> chunkify.augment.Noise(0.1, p=0.1)
        Noise(0.1, p=0.1)
    """

    sigma: float
    _kind = tables.NOISE

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("sigma", 0, _LARGEST)


@_with_shared_help
@dataclass(frozen=True, repr=False)
class Blur(_Ranged):
    """Blur with a Gaussian, whose deviation is drawn for each axis. Edges are mirrored.

    Args:
        low: The least deviation, in voxels.
        high: The greatest deviation, up to 100.
        axes: The spatial axes to blur along. By default, all.
        {shared arguments}

    Example:
        >>> chunkify.augment.Blur(0.5, 1, p=0.2)
        Blur(0.5, 1, p=0.2)
    """

    _: KW_ONLY
    axes: Axes = None
    _kind = tables.BLUR
    _limits = (0, 100)


@_with_shared_help
@dataclass(frozen=True, repr=False)
class LowResolution(_Ranged):
    """Shrink by taking the nearest voxels, and enlarge again linearly.

    Args:
        low: The least share of the voxels that is kept along an axis, from 0.01.
        high: The greatest share, up to 1. All axes keep the same share.
        axes: The spatial axes that lose resolution. By default, all.
        {shared arguments}

    Example:
        >>> chunkify.augment.LowResolution(0.5, 1, axes=(1, 2))
        LowResolution(0.5, 1, axes=(1, 2))
    """

    _: KW_ONLY
    axes: Axes = None
    _kind = tables.LOW_RESOLUTION
    _limits = (0.01, 1)
