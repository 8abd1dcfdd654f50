"""Interpolate a stretch of one image channel, at the positions that `locate` found.

A voxel is a gap if the nearest one in the box is. Otherwise gaps get no weight.
"""

from typing import Any

import numpy as np

from chunkify.augment.kernel.locate import shares_at
from chunkify.native.jit import inlined_jit, lean_jit
from chunkify.native.memory import address_of
from chunkify.native.processor import LANES
from chunkify.native.vectors import (
    floats,
    gather_pairs,
    load_ints,
    load_some,
    store_some,
    true_lanes,
    where,
)

_FLOAT = 4


@lean_jit
def interpolate(
    box: int, sample: Any, places: Any, count: int, crosses_slices: bool, out: int
) -> None:
    """Interpolate linearly: in 3D if `crosses_slices`, and else within one slice."""
    plane, pitch = _FLOAT * sample.strides[1], _FLOAT * sample.strides[2]
    not_finite = floats(0)
    for at in range(0, count, LANES):
        corners = address_of(places.corner) + 4 * at
        z, y, x = shares_at(places, at)
        value = _mix(_in_row(box, corners, x), _in_row(box + pitch, corners, x), y)
        if crosses_slices:
            behind = box + plane
            value = _mix(
                value, _mix(_in_row(behind, corners, x), _in_row(behind + pitch, corners, x), y), z
            )
        not_finite += value * 0  # NaN after a gap, or after values too large to subtract.
        is_outside = load_ints(address_of(places.inside) + 4 * at) == 0
        store_some(out + _FLOAT * at, count - at, where(is_outside, np.nan, value))
    if true_lanes(not_finite != 0):
        _redo_near_gaps(box, plane, pitch, places, count, out)


@lean_jit
def _redo_near_gaps(box: int, plane: int, pitch: int, places: Any, count: int, out: int) -> None:
    for at in range(0, count, LANES):
        value = load_some(out + _FLOAT * at, count - at)
        needs_redo = (value * 0 != 0) & (load_ints(address_of(places.inside) + 4 * at) != 0)
        if true_lanes(needs_redo):
            value = where(needs_redo, _around_gaps(box, plane, pitch, places, at), value)
            store_some(out + _FLOAT * at, count - at, value)


@inlined_jit
def _mix(before: Any, after: Any, share: Any) -> Any:
    return where(share > 0, before + (after - before) * share, before)


@inlined_jit
def _in_row(row: int, corners: int, share: Any) -> Any:
    before, after = gather_pairs(row, corners)
    return _mix(before, after, share)


@inlined_jit
def _around_gaps(box: int, plane: int, pitch: int, places: Any, at: int) -> Any:
    z, y, x = shares_at(places, at)
    sums = weights = nearest = floats(0)
    for row in range(4):
        dz, dy = row >> 1, row & 1
        pair = gather_pairs(box + dz * plane + dy * pitch, address_of(places.corner) + 4 * at)
        row_weight = (z if dz else 1 - z) * (y if dy else 1 - y)
        row_is_nearest = (z >= 0.5 if dz else z < 0.5) & (y >= 0.5 if dy else y < 0.5)
        nearest = where(row_is_nearest, where(x >= 0.5, pair[1], pair[0]), nearest)
        for value, weight in ((pair[0], row_weight * (1 - x)), (pair[1], row_weight * x)):
            counts = (value - value == 0) & (weight > 0)
            sums += where(counts, value * weight, 0)
            weights += where(counts, weight, 0)
    return where(nearest == nearest, sums / weights, np.nan)
