"""Interpolate a stretch of one image channel, at the positions that `locate` found.

A voxel is a gap if the nearest one in the box is. Otherwise gaps get no weight.
"""

from typing import Any

import numpy as np

from chunkify.augment.kernel.locate import shares_at
from chunkify.augment.kernel.runs import FLOAT
from chunkify.augment.kernel.votes import nearest_of
from chunkify.native.jit import inlined_jit, loop_jit
from chunkify.native.memory import address_of
from chunkify.native.processor import LANES
from chunkify.native.vectors import floats, gather_pairs, load_ints, store_some, true_lanes, where


@loop_jit
def interpolate(
    box: int, sample: Any, places: Any, count: int, crosses_slices: bool, out: int
) -> None:
    """Interpolate linearly: in 3D if `crosses_slices`, and else within one slice."""
    plane, pitch = FLOAT * sample.strides[1], FLOAT * sample.strides[2]
    for at in range(0, count, LANES):
        corners = address_of(places.corner) + 4 * at
        is_inside = load_ints(address_of(places.inside) + 4 * at) != 0
        value = floats(np.nan)
        if true_lanes(is_inside):
            z, y, x = shares_at(places, at)
            front = back = gather_pairs(box, corners) + gather_pairs(box + pitch, corners)
            value = _in_slice(front, y, x)
            if crosses_slices:
                back = gather_pairs(box + plane, corners) + gather_pairs(
                    box + plane + pitch, corners
                )
                value = _mix(value, _in_slice(back, y, x), z)
            is_spoilt = (value * 0 != 0) & is_inside  # By a gap, or by an overflow.
            if true_lanes(is_spoilt):
                value = _redo_without_gaps(value, is_spoilt, front, back, (z, y, x))
        store_some(out + FLOAT * at, count - at, where(is_inside, value, np.nan))


@inlined_jit
def _mix(before: Any, after: Any, share: Any) -> Any:
    return where(share > 0, before + (after - before) * share, before)


@inlined_jit
def _in_slice(values: Any, y: Any, x: Any) -> Any:
    return _mix(_mix(values[0], values[1], x), _mix(values[2], values[3], x), y)


@inlined_jit
def _redo_without_gaps(value: Any, is_spoilt: Any, front: Any, back: Any, shares: Any) -> Any:
    """Interpolate the spoilt lanes again from the same neighbours, and leave out their gaps."""
    z, y, x = shares
    nearest = where(z >= 0.5, nearest_of(back, y, x), nearest_of(front, y, x))
    if not true_lanes(is_spoilt & (nearest == nearest)):
        return where(is_spoilt, nearest, value)
    sums = weights = floats(0)
    plane = (1 - y) * (1 - x), (1 - y) * x, y * (1 - x), y * x
    for number in range(4):
        for neighbour, weight in (
            (front[number], plane[number] * (1 - z)),
            (back[number], plane[number] * z),
        ):
            counts = (neighbour - neighbour == 0) & (weight > 0)
            sums += where(counts, neighbour * weight, 0)
            weights += where(counts, weight, 0)
    return where(is_spoilt, where(nearest == nearest, sums / weights, nearest), value)
