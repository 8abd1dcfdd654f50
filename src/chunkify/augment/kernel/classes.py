"""Resample a stretch of a field whose values are copied and never mixed, such as a label.

Most of a label is wide areas of one class. A **tile** of the window that lies in such an area is
filled at once, without the memory reads that take most of a warp's time.
"""

import math
from typing import Any

import numpy as np

from chunkify.augment.kernel.locate import shares_at
from chunkify.native.jit import inlined_jit, lean_jit
from chunkify.native.memory import address_of, copy, peek8, peek_bits, poke8, poke_bits
from chunkify.native.processor import LANES
from chunkify.native.vectors import (
    floats,
    gather_shorts,
    ints,
    lane_numbers,
    load_ints,
    store_bytes,
    true_lanes,
    where,
)

TILE = 16
MIXED = -1
_SLACK = 1e-3  # Of a voxel: more than `locate` is off by.


@lean_jit
def tile_class(box: int, sample: Any, corner: Any, size: np.ndarray) -> int:
    """The single class that the box has under the window's tile at `corner`, or `MIXED`."""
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
                return MIXED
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


@lean_jit
def take(
    box: int, field: Any, sample: Any, places: Any, count: int, tiles: np.ndarray, out: int
) -> None:
    """Resample by the nearest value, or by vote. `tiles` has the class of each tile on the way."""
    itemsize, classes = field.itemsize, address_of(places.classes)
    if itemsize > 1:
        for at in range(count):
            nearest = peek_bits(box + places.nearest[at] * itemsize, itemsize)
            value = _vote(box, field, sample, places, at) if field.votes else nearest
            poke_bits(out + at * itemsize, value, itemsize)
        return
    for at in range(0, count, LANES):
        if tiles[at // TILE] != MIXED:
            store_bytes(classes + at, tiles[at // TILE])
        elif field.votes:
            _heaviest(box, field, sample, places, at)
        else:
            for lane in range(LANES):
                poke8(classes + at + lane, peek8(box + places.nearest[at + lane]))
    copy(out, classes, count)


@inlined_jit
def _heaviest(box: int, field: Any, sample: Any, places: Any, at: int) -> None:
    """Resample one vector of bytes by vote, unless every voxel's neighbours agree."""
    plane, pitch, corners = sample.strides[1], sample.strides[2], address_of(places.corner) + 4 * at
    first, below = gather_shorts(box, corners), gather_shorts(box + pitch, corners)
    behind, across = first, below
    if plane:
        behind = gather_shorts(box + plane, corners)
        across = gather_shorts(box + plane + pitch, corners)
    differences = (first ^ first >> 8) & 255 | first ^ below | first ^ behind | first ^ across
    if true_lanes(differences != 0):
        first = _vote_in_lanes((first, below, behind, across), shares_at(places, at), field.gap)
    store_bytes(address_of(places.classes) + at, first)


@inlined_jit
def _vote_in_lanes(pairs: Any, shares: Any, gap: int) -> Any:
    """`_vote` for a vector of voxels. Each of `pairs` packs two neighbours along x."""
    z, y, x = shares
    rows = (1 - z) * (1 - y), (1 - z) * y, z * (1 - y), z * y
    front, back = where(y >= 0.5, pairs[1], pairs[0]), where(y >= 0.5, pairs[3], pairs[2])
    nearest = where(z >= 0.5, back, front) >> where(x >= 0.5, ints(8), 0) & 255
    best, most = nearest, _weight_in_lanes(nearest, pairs, rows, x)
    for number in range(8 if true_lanes(most < 0.5) else 0):
        rival = pairs[number >> 1] >> 8 * (number & 1) & 255
        weight = _weight_in_lanes(rival, pairs, rows, x)
        wins = (weight > most) & (rival != gap) & (nearest != gap)
        best, most = where(wins, rival, best), where(wins, weight, most)
    return best


@inlined_jit
def _weight_in_lanes(value: Any, pairs: Any, rows: Any, x: Any) -> Any:
    before = after = floats(0)
    for row in range(4):
        before += where(pairs[row] & 255 == value, rows[row], 0)
        after += where(pairs[row] >> 8 == value, rows[row], 0)
    return before * (1 - x) + after * x


@lean_jit
def _vote(box: int, field: Any, sample: Any, places: Any, at: int) -> int:
    """The class of most weight around a voxel. The nearest wins ties, and a gap stays a gap."""
    itemsize, values, weights = field.itemsize, places.neighbours, places.weights
    best = peek_bits(box + places.nearest[at] * itemsize, itemsize)
    if best == field.gap:
        return best
    for number in range(8):
        place, weight = places.corner[at] + 0, np.float32(1)
        for axis, stride in enumerate((sample.strides[1], sample.strides[2], 1)):
            is_after, share = number >> axis & 1, places.shares[axis, at]
            place += is_after * stride
            weight *= share if is_after else np.float32(1) - share
        values[number], weights[number] = peek_bits(box + place * itemsize, itemsize), weight
    most = _weight_of(best, places)
    for number in range(0 if most >= 0.5 else 8):
        weight = _weight_of(values[number], places)
        if weight > most and values[number] != field.gap:
            best, most = values[number], weight
    return best


@inlined_jit
def _weight_of(value: int, places: Any) -> Any:
    weight = np.float32(0)
    for number in range(8):
        weight += places.weights[number] if places.neighbours[number] == value else np.float32(0)
    return weight


@lean_jit
def fill_gaps(field: Any, fill: int, places: Any, count: int, out: int) -> None:
    """After `take`, write `fill` to the gaps and to the positions outside the box."""
    itemsize, gap = field.itemsize, field.gap
    if itemsize == 1:  # A separate loop, so that it is vectorised.
        for at in range(count):
            value = peek8(out + at)
            poke8(out + at, value if (value != gap) & (places.inside[at] != 0) else fill)
        return
    for at in range(count):
        if not places.inside[at] or peek_bits(out + at * itemsize, itemsize) == gap:
            poke_bits(out + at * itemsize, fill, itemsize)
