"""Find the tiles of a window that lie in one class, and so can be filled without reading the box.

Most of a label is wide areas of one class, and memory reads take most of a warp's time.
"""

import math
from typing import Any

import numpy as np

from chunkify.native.jit import inlined_jit, lean_jit
from chunkify.native.memory import peek8
from chunkify.native.processor import LANES
from chunkify.native.vectors import ints, lane_numbers, load_ints, true_lanes

TILE = 16
_MIXED = -1
_SLACK = 1e-3  # In voxels. It exceeds the rounding error of `locate`.


@lean_jit
def tile_class(box: int, sample: Any, corner: Any, size: np.ndarray) -> int:
    """The single class that the box has under the window's tile at `corner`, or `_MIXED`."""
    first_z, last_z = _reach(sample, corner, size, 0)
    first_y, last_y = _reach(sample, corner, size, 1)
    first_x, last_x = _reach(sample, corner, size, 2)
    plane, pitch = sample.strides[1], sample.strides[2]
    value = peek8(box + first_z * plane + first_y * pitch + first_x)
    words = (last_x - first_x) // 4 + 1  # A few bytes more than needed do no harm.
    box += max(0, last_x + 1 - 4 * words)
    for word in range(0, words, LANES):
        for z in range(first_z, last_z + 1):
            differences = ints(0)
            for y in range(first_y, last_y + 1):
                differences |= (
                    load_ints(box + z * plane + y * pitch + 4 * word) ^ value * 0x01010101
                )
            if true_lanes((differences != 0) & (lane_numbers(word) < words)):
                return _MIXED
    return value


@inlined_jit
def _reach(sample: Any, corner: Any, size: np.ndarray, axis: int) -> tuple[int, int]:
    """The first and last voxel, on an axis of the box, that can have weight in a tile."""
    middle, reach, last = sample.matrix[axis, 3], _SLACK, sample.size[axis] - 1.0
    for window_axis in range(3):
        half = (min(TILE, size[window_axis] - corner[window_axis]) - 1) / 2
        middle += sample.matrix[axis, window_axis] * (corner[window_axis] + half)
        reach += abs(sample.matrix[axis, window_axis]) * (half + sample.bend[window_axis])
    low, high = min(max(0.0, middle - reach), last), min(max(0.0, middle + reach), last)
    return math.floor(low), math.ceil(high)
