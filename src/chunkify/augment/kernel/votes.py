"""Resample bytes by the class of most weight among each voxel's eight neighbours.

Usually all eight have one class. A **cell** stands for the 2x2x2 voxels that start at one voxel of
the box, and holds their shared class or `_MIXED`. Only the voxels in mixed cells are queued and
voted on, in whole vectors.
"""

from typing import Any, NamedTuple

import numpy as np

from chunkify.native.jit import inlined_jit, loop_jit
from chunkify.native.memory import address_of, peek8, peek32, poke8, poke32, trailing_zeros
from chunkify.native.processor import LANES
from chunkify.native.vectors import (
    gather_shorts,
    ints,
    load,
    load_bytes,
    load_ints,
    store,
    true_lanes,
    where,
)
from chunkify.store.kernel.reshape import pick_bytes

MOST_VOTERS = 256
_ROOM = MOST_VOTERS + LANES
QUEUE = np.dtype([("voxel", "i4", _ROOM), ("corner", "i4", _ROOM), ("shares", "i4", (3, _ROOM))])
_MIXED = 254  # A real class with this number is still resampled correctly, only more slowly.
_EACH_BYTE = 0x01010101


class Neighbours(NamedTuple):
    """Where the voxels of a stretch lie in a box of bytes."""

    corners: int
    """The address of each one's first neighbour, as an int32 offset."""
    shares: tuple[int, int, int]
    """For each axis, the address of the weights of the second neighbours."""
    share_step: int
    """The bytes between those on the first two axes: 0 if all voxels have the same."""
    plane: int
    pitch: int


@loop_jit
def find_cells(cells: int, box: int, count: int, plane: int, pitch: int) -> None:
    """Write the cell of each of `count` voxels of a box."""
    for at in range(0, count, 4 * LANES):
        first, row = load_ints(box + at), box + at
        differences = first ^ load_ints(row + 1)
        for other in (row + pitch, row + plane, row + plane + pitch):
            differences |= first ^ load_ints(other) | first ^ load_ints(other + 1)
        tops = (differences & 127 * _EACH_BYTE) + 127 * _EACH_BYTE | differences
        mixed = tops >> 7 & _EACH_BYTE
        store(cells + at, (first | (mixed << 8) - mixed) ^ mixed)


@inlined_jit
def vote(
    box: int, cells: int, near: Neighbours, gap: int, count: int, queue: Any, out: int
) -> None:
    """Write up to `MOST_VOTERS` voxels."""
    pick_bytes(out, cells, near.corners, count)
    queued = _enqueue(address_of(queue.voxel), out, count)
    if queued:
        _vote_on_queue(box, near, gap, queue, queued, out)


@loop_jit
def _enqueue(voxels: int, classes: int, count: int) -> int:
    queued = 0
    for start in range(0, count, 64):
        mixed, whole = 0, (count - start if count - start < 64 else 64) // LANES * LANES
        for at in range(0, whole, LANES):
            mixed |= true_lanes(load_bytes(classes + start + at) == _MIXED) << at
        for at in range(whole, count - start if whole < 64 else 0):
            mixed |= (peek8(classes + start + at) == _MIXED) << at
        while mixed:
            poke32(voxels + 4 * queued, start + trailing_zeros(mixed))
            mixed, queued = mixed & mixed - 1, queued + 1
    return queued


@loop_jit
def _vote_on_queue(box: int, near: Neighbours, gap: int, queue: Any, queued: int, out: int) -> None:
    corners, shares = address_of(queue.corner), address_of(queue.shares)
    for at in range(queued):
        voxel = queue.voxel[at]
        poke32(corners + 4 * at, peek32(near.corners + 4 * voxel))
        for axis in range(3):
            step = near.share_step if axis < 2 else 4
            poke32(shares + 4 * (axis * _ROOM + at), peek32(near.shares[axis] + step * voxel))
    # The spare lanes of the last vector lie on the box's first voxel, and have no choice.
    for row in range(4):
        store(corners + 4 * (row * _ROOM + queued), ints(0))
    for at in range(0, 4 * queued, 4 * LANES):
        first, below = (
            gather_shorts(box, corners + at),
            gather_shorts(box + near.pitch, corners + at),
        )
        behind, across = first, below
        if near.plane:
            behind = gather_shorts(box + near.plane, corners + at)
            across = gather_shorts(box + near.plane + near.pitch, corners + at)
        winners = _heaviest(
            (first & 255, first >> 8, below & 255, below >> 8),
            (behind & 255, behind >> 8, across & 255, across >> 8),
            (load(shares + at), load(shares + 4 * _ROOM + at), load(shares + 8 * _ROOM + at)),
            gap,
        )
        store(corners + at, winners)
    for at in range(queued):
        poke8(out + queue.voxel[at], queue.corner[at])


@inlined_jit
def _heaviest(front: Any, back: Any, shares: Any, gap: int) -> Any:
    """Vote among four neighbours in one slice and four in the next, each in array order.

    The nearest wins ties, a gap never wins, and a voxel whose nearest is a gap stays one. Classes
    are weighed one after the other, only until the rest is too light to win.
    """
    z, y, x = shares
    nearest = where(z >= 0.5, nearest_of(back, y, x), nearest_of(front, y, x))
    plane = (1 - y) * (1 - x), (1 - y) * x, y * (1 - x), y * x
    before, after = _scaled(plane, 1 - z), _scaled(plane, z)
    most = _weight(nearest, front, before) + _weight(nearest, back, after)
    best, rival, rest = nearest, nearest, where(nearest == gap, 0, 1 - most)
    for _ in range(7):
        if not true_lanes(rest > most):
            break
        before, after = _without(rival, front, before), _without(rival, back, after)
        rival = _first_with_weight(front, before, _first_with_weight(back, after, nearest))
        weight = _weight(rival, front, before) + _weight(rival, back, after)
        wins = (weight > most) & (rival != gap) & (nearest != gap)
        best, most = where(wins, rival, best), where(wins, weight, most)
        rest = where(weight > 0, rest - weight, 0)
    return best


@inlined_jit
def nearest_of(classes: Any, y: Any, x: Any) -> Any:
    """The nearest of four neighbours in one slice, which are given in array order."""
    above, below = where(x >= 0.5, classes[1], classes[0]), where(x >= 0.5, classes[3], classes[2])
    return where(y >= 0.5, below, above)


@inlined_jit
def _scaled(weights: Any, factor: Any) -> Any:
    return weights[0] * factor, weights[1] * factor, weights[2] * factor, weights[3] * factor


@inlined_jit
def _weight(value: Any, classes: Any, weights: Any) -> Any:
    above = where(classes[0] == value, weights[0], 0) + where(classes[1] == value, weights[1], 0)
    below = where(classes[2] == value, weights[2], 0) + where(classes[3] == value, weights[3], 0)
    return above + below


@inlined_jit
def _without(value: Any, classes: Any, weights: Any) -> Any:
    return (
        where(classes[0] == value, 0, weights[0]),
        where(classes[1] == value, 0, weights[1]),
        where(classes[2] == value, 0, weights[2]),
        where(classes[3] == value, 0, weights[3]),
    )


@inlined_jit
def _first_with_weight(classes: Any, weights: Any, otherwise: Any) -> Any:
    below = where(weights[2] > 0, classes[2], where(weights[3] > 0, classes[3], otherwise))
    return where(weights[0] > 0, classes[0], where(weights[1] > 0, classes[1], below))
