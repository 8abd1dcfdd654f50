"""Which voxels of its window a model predicts, and so where the windows must lie."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import Patch, Shape, format_shape, parse_extent
from chunkify.sampling.lattice import grid_counts, grid_steps
from chunkify.sampling.windows import shifted_inside


class Axis(NamedTuple):
    """The placement of the windows along one axis of a case."""

    extent: int
    starts: np.ndarray
    """Where each window's output starts."""
    step: int


@dataclass(frozen=True)
class Footprint:
    window: Shape
    output: Shape
    """The shape of the model's output, which is centred in the window."""
    channels: int
    steps: Patch
    """The stride between windows. None means one window, in the middle of the axis."""
    is_one_answer: bool
    coarser: Shape | None = None
    """The shape that the model returns, if that is enlarged to the `output`."""

    @property
    def returned(self) -> Shape:
        return self.coarser or self.output

    @property
    def margins(self) -> np.ndarray:
        """The offset from a window's start to its output's start."""
        return (np.subtract(self.window, self.output) + 1) // 2

    def axes(self, shape: Shape) -> tuple[Axis, ...]:
        return _axes(self, shape)

    def count(self, shape: Shape) -> int:
        return math.prod(len(axis.starts) for axis in self.axes(shape))

    def stays_in_window(self, shape: Shape) -> bool:
        """Whether each window holds all the voxels that take its output."""
        if not self.is_one_answer:
            return True
        axes = zip(self.steps, self.window, shape, strict=True)
        return all(step <= (size + 1) // 2 if step else size >= n for step, size, n in axes)


def footprint_of(
    returned: Shape,
    window: Shape,
    shapes: np.ndarray,
    overlap: float | Sequence[float],
    step: object,
    as_2d: bool,
    covers: str | None,
) -> Footprint:
    """Infer the footprint from the shape that a model returns for one window."""
    if as_2d and len(returned) > 1 and np.prod(returned[1:]) > 1:  # Its channels are no slices.
        returned = (*(returned[:-2] or (1,)), 1, *returned[-2:])
    spans_case = (shapes == window).all(axis=0)
    is_row = (
        len(window) > 1 and returned == window[1:] and spans_case[1:].all() and not spans_case[0]
    )
    output = returned[1:]
    if output == window:
        channels = returned[0]
    elif is_row or (returned == window and len(window) > 1):  # It has no axis of channels.
        channels, output = 1, returned
    elif np.prod(output) == 1:
        given = parse_extent(step, "step", len(window))
        steps = tuple(None if whole else n for n, whole in zip(given, spans_case, strict=True))
        return Footprint(window, (1,) * len(window), int(np.prod(returned)), steps, True)
    else:
        channels = returned[0]
    is_one_layer = len(output) == len(window) - 1 and all(
        2 * n >= size for n, size in zip(output, window[1:], strict=True)
    )
    if is_one_layer:  # The middle row or slice. A much shorter axis is a list, as of landmarks.
        output = (1, *output)
    if covers == "window" and len(output) == len(window) and np.less_equal(output, window).all():
        whole = (1, *window[1:]) if as_2d else window
        steps = tuple(grid_steps(whole, overlap).tolist())
        return Footprint(window, whole, channels, steps, False, coarser=output)
    fits = len(output) == len(window) and all(
        n == 1 or (0 < n <= size and (size - n) % 2 == 0)
        for n, size in zip(output, window, strict=True)
    )
    if not fits:
        raise UsageError(
            f"For a window of {format_shape(window)} the model returns {format_shape(returned)}. "
            "It must return (batch, channels, *size); or less, with equal margins at both ends of "
            "an axis; or (batch, channels) for one answer a window. For the whole window at a "
            "coarser resolution, give covers='window'. Run a model of landmarks on a loader's "
            "batches instead."
        )
    return Footprint(window, output, channels, tuple(grid_steps(output, overlap).tolist()), False)


@functools.lru_cache(maxsize=64)
def _axes(footprint: Footprint, shape: Shape) -> tuple[Axis, ...]:
    axes = []
    for extent, length, step in zip(shape, footprint.output, footprint.steps, strict=True):
        if step is None:
            starts = np.array([extent // 2])
        elif footprint.is_one_answer:
            starts = np.arange(0, extent, step)
        else:
            [count] = grid_counts(np.array([extent]), (length,), np.array([step]))
            regular = np.arange(count)[:, None] * step
            starts = shifted_inside(regular, (length,), 0, np.array([extent]))[:, 0]
        axes.append(Axis(extent, starts, step or extent))
    return tuple(axes)
