"""Put a model's outputs together, a band of the first axis at a time."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from chunkify.geometry import Patch, Shape, box_at, ceil_div, intersect, relative, resolve, whole
from chunkify.sampling.lattice import grid_counts
from chunkify.sampling.windows import shifted_inside

Take = Callable[[int], np.ndarray]
"""The model's outputs for the next so many windows."""

_SIGMA = 1 / 8  # Of the window's edge, as in nnU-Net and MONAI.


def blend(
    take: Take, shape: Shape, size: Shape, steps: np.ndarray, channels: int
) -> Iterator[np.ndarray]:
    """The finished `(channels, rows, ...)` bands of a case, from the outputs of `GridWindows`."""
    counts = grid_counts(np.array(shape), size, steps)
    axes = [
        _weights(*axis) for axis in zip(shape, size, steps.tolist(), counts.tolist(), strict=True)
    ]
    band = np.zeros((channels, min(size[0], shape[0]), *shape[1:]), np.float32)
    tops = [max(start, 0) for start, _ in axes[0]]
    for row, top, following in zip(axes[0], tops, [*tops[1:], shape[0]], strict=True):
        held = (slice(top, top + band.shape[1]), *whole(shape[1:]))
        for window in itertools.product([row], *axes[1:]):
            box = box_at((start for start, _ in window), size)
            shared = intersect(box, held) or box
            weighted = take(1)[0] * math.prod(np.ix_(*(weights for _, weights in window)))
            band[:, *relative(shared, held)] += weighted[:, *relative(shared, box)]
        done = following - top
        yield band[:, :done].copy()
        band[:, :-done] = band[:, done:]
        band[:, -done:] = 0


def _weights(extent: int, size: int, step: int, count: int) -> list[tuple[int, np.ndarray]]:
    """Each window's start on one axis, and Gaussian weights that add up to 1 at every voxel."""
    starts = shifted_inside(np.arange(count)[:, None] * step, (size,), 0, np.array([extent]))[:, 0]
    bell = np.exp(-0.5 * ((np.arange(size) - (size - 1) / 2) / (size * _SIGMA)) ** 2)
    total, offsets = np.zeros(max(extent, size)), starts - starts[0]
    for at in offsets:
        total[at : at + size] += bell
    return [
        (int(start), (bell / total[at : at + size]).astype(np.float32))
        for start, at in zip(starts, offsets, strict=True)
    ]


def spread(take: Take, shape: Shape, given: Patch) -> Iterator[np.ndarray]:
    """The bands of a map, from one answer for each of `CenteredWindows`: the nearest counts."""
    steps = resolve(given, shape)
    counts = [ceil_div(n, step) for n, step in zip(shape, steps, strict=True)]
    nearest = [
        np.minimum((np.arange(n) + step // 2) // step, count - 1)
        for n, step, count in zip(shape, steps, counts, strict=True)
    ]
    for rows in np.bincount(nearest[0]):
        answers = take(math.prod(counts[1:]))
        plane = answers.reshape(len(answers), -1).T.reshape(-1, 1, *counts[1:])
        yield plane[np.ix_(np.arange(len(plane)), np.zeros(rows, int), *nearest[1:])]


class Queue:
    """Regroups a stream of arrays along one axis."""

    def __init__(self, arrays: Iterator[np.ndarray], axis: int) -> None:
        self._arrays, self._axis = arrays, axis
        self._held: list[np.ndarray] = []

    def take(self, count: int) -> np.ndarray:
        parts = []
        while count:
            array = self._held.pop() if self._held else next(self._arrays)
            part, rest = np.split(array, [count], axis=self._axis)
            parts.append(part)
            count -= part.shape[self._axis]
            if rest.size:
                self._held.append(rest)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=self._axis)
