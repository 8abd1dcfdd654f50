"""The elastic displacement: a cubic B-spline through control points that are drawn by a hash.

It is a function of the window's index, and is added to that before the sample's matrix applies.
"""

import math
from typing import Any

import numpy as np

from chunkify.augment.kernel.chance import scramble, uniform
from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.native.processor import LANES

_STREAM = -1  # The random stream. The others are numbered by the steps' positions.
_LATTICE = 1 << 20  # Keeps the numbers of control points apart.
_TOLERANCE, _ROUNDS, _ROUNDS_A_STEP_SIZE = 1e-6, 2000, 50


@inlined_jit
def is_bent(sample: Any) -> bool:
    return sample.bend[0] + sample.bend[1] + sample.bend[2] > 0


@inlined_jit
def taps_on(length: int) -> int:
    """The number of control points that a voxel depends on, along an axis of this length."""
    return 4 if length > 1 else 1


@inlined_jit
def spline(index: float, scale: float, length: int) -> tuple[int, tuple[float, ...]]:
    """The first control point that an index depends on, and the four B-spline weights."""
    if length == 1:
        return 0, (1.0, 0.0, 0.0, 0.0)
    first = math.floor(index / scale)
    t = index / scale - first
    u = 1 - t
    middle = (4 - 6 * t * t + 3 * t * t * t) / 6, (4 - 6 * u * u + 3 * u * u * u) / 6
    return first, (u * u * u / 6, middle[0], middle[1], t * t * t / 6)


@inlined_jit
def _control(sample: Any, z: int, y: int, x: int, axis: int) -> float:
    number = ((z * _LATTICE + y) * _LATTICE + x) * 3 + axis
    return sample.bend[axis] * (2 * uniform(scramble(sample.seed, _STREAM), number) - 1)


@jit
def control_rows(sample: Any, size: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The displacement in box voxels, as `(z, y, axis, x)`: interpolated along x only."""
    depth = int((size[0] - 1) / scale[0]) + taps_on(size[0])
    height = int((size[1] - 1) / scale[1]) + taps_on(size[1])
    rows = np.zeros((depth, height, 3, size[2] + LANES), np.float32)
    points = np.empty((int((size[2] - 1) / scale[2]) + 4, 3))
    for z in range(depth):
        for y in range(height):
            for x in range(len(points)):
                for axis in range(3):
                    points[x, axis] = 0
                    for k in range(3):
                        points[x, axis] += sample.matrix[axis, k] * _control(sample, z, y, x, k)
            for x in range(size[2]):
                first, weights = spline(float(x), scale[2], size[2])
                for axis in range(3):
                    for tap in range(4):
                        rows[z, y, axis, x] += weights[tap] * points[first + tap, axis]
    return rows


@lean_jit
def _displacement(sample: Any, size: np.ndarray, scale: np.ndarray, point: Any, axis: int) -> float:
    z, along_z = spline(point[0], scale[0], size[0])
    y, along_y = spline(point[1], scale[1], size[1])
    x, along_x = spline(point[2], scale[2], size[2])
    result = 0.0
    for i in range(taps_on(size[0])):
        for j in range(taps_on(size[1])):
            for k in range(taps_on(size[2])):
                weight = along_z[i] * along_y[j] * along_x[k]
                result += weight * _control(sample, z + i, y + j, x + k, axis)
    return result


@lean_jit
def unbend(samples: np.ndarray, size: np.ndarray, scale: np.ndarray, points: np.ndarray) -> None:
    """Invert the displacement for `(samples, points, 3)`, in place, by fixed-point iteration.

    Half steps converge even where the displacement is steep. Where it folds, they get shorter.
    """
    for row in range(points.shape[0]):
        sample = samples[row]
        for number in range(points.shape[1]):
            point = points[row, number]
            wanted = point[0], point[1], point[2]
            for done in range(0 if math.isnan(point[0] + point[1] + point[2]) else _ROUNDS):
                error, share = 0.0, 0.5 / (1 + done // _ROUNDS_A_STEP_SIZE)
                for axis in range(3):
                    moved = point[axis] + _displacement(sample, size, scale, point, axis)
                    point[axis] -= (moved - wanted[axis]) * share
                    error = max(error, abs(moved - wanted[axis]))
                if error < _TOLERANCE:
                    break
