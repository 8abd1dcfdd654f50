"""The steps that move the window. Each gives a matrix, and the case is resampled only once."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from chunkify.augment.step import Axes, PerAxis, Step
from chunkify.errors import UsageError

_MOST_ZOOM = 32
Pairs = Sequence[tuple[int | str, int | str]]
_BODY_AXES = ("LR", "AP", "IS")
_MOST_VOXELS = 1e6
_TRIES = 10  # For a crop that fits, as in torchvision.


class Frame(NamedTuple):
    """The state of the windows after the steps so far, one window a row."""

    size: np.ndarray
    metric: np.ndarray
    """The metric tensor: the dot products, in world units, of one-voxel steps along the axes."""
    to_middle: np.ndarray
    """From the window's centre to the middle of what may be read."""
    extent: np.ndarray
    """The shape of what may be read."""
    is_thin: np.ndarray
    """For each axis, whether the window or what may be read is one voxel thick."""
    body_axes: np.ndarray | None = None
    """For a step that asks: the window's axis that runs along each of LR, AP and SI."""


class Move(NamedTuple):
    """A step's map, `linear @ v + offset`, from its output to its input.

    Positions on both sides are measured from the window's centre.
    """

    linear: np.ndarray | None = None
    offset: np.ndarray | None = None


class SpatialStep(Step):
    _draws: ClassVar[int] = 3
    """How many uniform numbers `_move` needs for each sample."""

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        raise NotImplementedError

    def _chosen(self, draws: np.ndarray) -> np.ndarray:
        return draws < self.p

    @property
    def _is_exact(self) -> bool:
        """Whether it only ever copies voxels."""
        return False

    def _plane(self, axes: list[int]) -> list[int]:
        if len(axes) != 2:
            raise UsageError(
                f"{self!r} turns in the plane of two axes, and has {len(axes)}. Give two axes=, "
                "or leave it out for data of one axis."
            )
        return axes


def _diagonal(factors: np.ndarray) -> np.ndarray:
    return factors[:, :, None] * np.eye(factors.shape[1])


@dataclass(frozen=True, repr=False)
class Flip(SpatialStep):
    """Mirror the window. This is exact.

    Args:
        axes: The spatial axes that may be mirrored, in array order; or the body's `"LR"`, `"AP"`
            and `"SI"`, which are found through each case's affine. By default, all.
        p: The chance of a mirror, for each of these axes separately.
        swap: Pairs of keypoints or classes, by name or stored number, that change places after
            an odd number of mirrors. Where numbers could mean either, give the pairs by key, as
            in `{"keypoints": [(0, 1)], "label": [(2, 3)]}`. Keypoints that are named left and
            right need their pairs, or `[]` to keep their names.

    Example:
        >>> chunkify.augment.Flip(-1, swap=[("left kidney", "right kidney")])
        Flip(axes=-1, swap=[('left kidney', 'right kidney')])
    """

    axes: Axes | str | Sequence[str] = None
    p: float = field(default=0.5, kw_only=True)
    swap: Pairs | Mapping[str, Pairs] | None = field(default=None, kw_only=True)

    @property
    def _body_axes(self) -> list[int]:
        """The world axes that `axes` names. It is empty if they are given by number."""
        given: list[Any] = list(self.axes) if isinstance(self.axes, list | tuple) else [self.axes]
        if not any(isinstance(axis, str) for axis in given):
            return []
        names = ["".join(sorted(str(axis).upper())) for axis in given]
        if not set(names) <= set(_BODY_AXES):
            raise self._refuse("axes", "Give some of 'LR', 'AP' and 'SI', or else only numbers.")
        return [_BODY_AXES.index(name) for name in names]

    @property
    def _swaps(self) -> bool:
        return self.swap is not None and np.size(np.array(self.swap, object)) > 0

    @property
    def _is_told_not_to_swap(self) -> bool:
        return self.swap is not None and not self._swaps

    def _chosen(self, draws: np.ndarray) -> np.ndarray:
        return np.ones(len(draws), bool)

    @property
    def _is_exact(self) -> bool:
        return True

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        rows = np.arange(len(draws))[:, None]
        signs = np.ones((len(draws), len(frame.size)))
        if frame.body_axes is None:
            axes = np.array(self._axes(len(frame.size)))
        else:
            axes = frame.body_axes[:, self._body_axes]
        signs[rows, axes] = np.where(draws[rows, axes] < self.p, -1, 1)
        signs[frame.is_thin] = 1  # Such a mirror shows the same picture, so it must swap nothing.
        return Move(_diagonal(signs))


@dataclass(frozen=True, repr=False)
class Rot90(SpatialStep):
    """Turn the window by 0, 1, 2 or 3 quarters, all equally likely. This is exact.

    Args:
        axes: The two spatial axes of the plane. By default, the last two on which the window is
            more than one voxel long.
        p: The chance that a sample gets this step.

    Example:
        >>> chunkify.augment.Rot90((0, 1), p=0.5)
        Rot90(axes=(0, 1), p=0.5)
    """

    axes: Axes = None

    @property
    def _is_exact(self) -> bool:
        return True

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        axes = self._axes(len(frame.size))
        long = [axis for axis in axes if frame.size[axis] > 1]
        if self.axes is None:
            axes = (long if len(long) > 1 else axes)[-2:]
        elif len(long) == 1 and len(axes) == 2:
            raise self._refuse("axes", "The window is one voxel thick on one of them. Name others.")
        a, b = self._plane(axes)
        turns = np.tile(np.eye(len(frame.size)), (4, 1, 1))
        turns[:, a, a] = turns[:, b, b] = 1, 0, -1, 0
        turns[:, a, b], turns[:, b, a] = (0, 1, 0, -1), (0, -1, 0, 1)
        quarters = (4 * draws[:, 0]).astype(int)
        return Move(turns[np.where(frame.is_thin[:, [a, b]].any(axis=1), 0, quarters)])


@dataclass(frozen=True, repr=False)
class Rotate(SpatialStep):
    """Turn the window about its centre, rigidly in world units whatever the spacing.

    Args:
        degrees: Each angle is drawn uniformly from `-degrees` to `degrees`.
        axes: The two spatial axes of one plane. By default there is an angle for each plane,
            but a window of one slice turns only within that slice.
        p: The chance that a sample gets this step.

    Example:
        >>> chunkify.augment.Rotate(180, axes=(1, 2))
        Rotate(180, axes=(1, 2))
    """

    degrees: float
    axes: Axes = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("degrees", 0, 360)

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        axes = self._axes(len(frame.size))
        metric = frame.metric
        planes: Sequence[Sequence[int]]
        planes = list(itertools.combinations(axes, 2)) if len(axes) == 3 else [self._plane(axes)]
        if self.axes is None:
            planes = [plane for plane in planes if min(frame.size[list(plane)]) > 1]
        linear = identity = np.eye(len(frame.size))
        for (a, b), share in zip(planes, draws.T, strict=False):
            angle = math.radians(self.degrees) * (2 * share[:, None, None] - 1)
            # Rodrigues' formula, with a quarter turn that is a right angle in world units.
            area = np.sqrt(metric[:, a, a] * metric[:, b, b] - metric[:, a, b] ** 2)[:, None]
            quarter = np.zeros_like(metric)
            quarter[:, b], quarter[:, a] = metric[:, a] / area, -metric[:, b] / area
            turn = identity + np.sin(angle) * quarter + (1 - np.cos(angle)) * (quarter @ quarter)
            linear = linear @ turn
        return Move(linear)


@dataclass(frozen=True, repr=False)
class Zoom(SpatialStep):
    """Enlarge or shrink about the window's centre, by one factor for all axes.

    Args:
        low: The least factor, from 1/32. Above 1, things look larger.
        high: The greatest factor, up to 32. The factor is drawn uniformly from this range.
        axes: The spatial axes that change. By default, all.
        inverse: Apply the factor to the field of view, as nnU-Net does. Above 1, things then look
            smaller.
        p: The chance that a sample gets this step.

    Example:
        >>> chunkify.augment.Zoom(0.7, 1.4, p=0.2)
        Zoom(0.7, 1.4, p=0.2)
    """

    low: float
    high: float
    _: KW_ONLY
    axes: Axes = None
    inverse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_range(1 / _MOST_ZOOM, _MOST_ZOOM)

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        factor = self.low + (self.high - self.low) * draws[:, :1]
        steps = np.ones((len(draws), len(frame.size)))
        steps[:, self._axes(len(frame.size))] = factor if self.inverse else 1 / factor
        return Move(_diagonal(steps))


@dataclass(frozen=True, repr=False)
class Shift(SpatialStep):
    """Move the window.

    Args:
        voxels: The offset on each axis is drawn uniformly from `-voxels` to `voxels`. Give one
            number, or one for each axis. With `int`s the offsets are whole, and the step is exact.
        p: The chance that a sample gets this step.

    Example:
        >>> chunkify.augment.Shift((0, 8, 8))
        Shift((0, 8, 8))
    """

    voxels: PerAxis

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("voxels", 0, _MOST_VOXELS, several=True)

    @property
    def _is_exact(self) -> bool:
        return np.asarray(self.voxels).dtype.kind in "iu"

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        most = self._per_axis("voxels", len(frame.size))
        draws = draws[:, : len(frame.size)]
        spread = np.floor(draws * (2 * most + 1)) if self._is_exact else draws * 2 * most
        return Move(offset=(spread - most) * ~frame.is_thin)


@dataclass(frozen=True, repr=False)
class Elastic(SpatialStep):
    """Displace the voxels smoothly, by a cubic B-spline through random control points.

    Args:
        amplitude: The most that a voxel moves along an axis, in the window's voxels. Give one
            number, or one for each axis. Above about half of `scale`, the image may fold.
        scale: The voxels between control points, from 2; or one number for each axis.
        p: The chance that a sample gets this step.

    Example:
        >>> chunkify.augment.Elastic(6, 24, p=0.2)
        Elastic(6, 24, p=0.2)
    """

    amplitude: PerAxis
    scale: PerAxis

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_numbers("amplitude", 0, _MOST_VOXELS, several=True)
        self._check_numbers("scale", 2, _MOST_VOXELS, several=True)

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        return Move()

    def _amplitudes(self, size: np.ndarray) -> np.ndarray:
        """The largest displacement on each axis: 0 where the window is one voxel thick."""
        return self._per_axis("amplitude", len(size)) * (size > 1)


@dataclass(frozen=True, repr=False)
class ResizedCrop(SpatialStep):
    """Scale a random part of the whole case to the window, without aliasing.

    It comes before the other spatial steps, and ignores the window's position. For one window for
    each case, use `CenteredWindows(None)`.

    Args:
        area: The least and greatest share of the case that the part covers.
        ratio: The least and greatest ratio of its width to its height. If ten draws do not fit the
            case, the part is the largest central one whose ratio is in this range.
        p: The chance that a sample gets this step.

    Example:
        >>> chunkify.augment.ResizedCrop(area=(1, 1), ratio=(1, 1))  # The middle square.
        ResizedCrop(area=(1, 1), ratio=(1, 1))
    """

    area: tuple[float, float] = (0.08, 1)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    _draws = 3 + 2 * _TRIES

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least, most in (("area", 1e-4, 1), ("ratio", 1e-3, 1e3)):
            self._check_numbers(name, least, most, several=True)
            pair = getattr(self, name)
            if np.shape(pair) != (2,) or pair[0] > pair[1]:
                raise self._refuse(name, "Give the least and the greatest, as in (0.5, 1).")

    def _move(self, frame: Frame, draws: np.ndarray) -> Move:
        axes = np.flatnonzero(frame.size > 1)  # A window of one slice stays in it.
        steps, offset = np.ones(frame.extent.shape), np.zeros(frame.extent.shape)
        if len(axes):
            part, from_middle = self._part(frame.extent[:, axes].astype(float), draws)
            steps[:, axes] = part / frame.size[axes]
            offset[:, axes] = frame.to_middle[:, axes] + from_middle
        return Move(_diagonal(steps), offset)

    def _part(self, extent: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Draw each crop's shape, and its offset from the middle of the case."""
        ndim = extent.shape[1]
        shares = np.interp(draws[:, 3::2], (0, 1), self.area)
        parts = extent[:, None] * shares[..., None] ** (1 / ndim)
        middle = extent.copy()
        if ndim > 1:
            ratios = np.exp(np.interp(draws[:, 4::2], (0, 1), np.log(self.ratio)))
            area = parts[..., -2] * parts[..., -1]
            parts[..., -2], parts[..., -1] = np.sqrt(area / ratios), np.sqrt(area * ratios)
            middle[:, -2] = np.minimum(extent[:, -2], extent[:, -1] / self.ratio[0])
            middle[:, -1] = np.minimum(extent[:, -1], extent[:, -2] * self.ratio[1])
        fits = (parts <= extent[:, None] * (1 + 1e-12)).all(axis=2)
        found = fits.any(axis=1, keepdims=True)
        part = np.where(found, parts[np.arange(len(draws)), fits.argmax(axis=1)], middle)
        return part, found * (draws[:, :ndim] - 0.5) * (extent - part)
