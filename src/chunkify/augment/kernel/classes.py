"""Resample a stretch of a field whose values are copied and never mixed, such as a label."""

from typing import Any

import numpy as np

from chunkify.augment.kernel.locate import AXIS_BYTES, prefetch_places
from chunkify.augment.kernel.tiles import TILE
from chunkify.augment.kernel.votes import Neighbours, vote
from chunkify.native.jit import inlined_jit, lean_jit
from chunkify.native.memory import address_of, fill, peek16, peek_bits, poke_bits
from chunkify.native.processor import LANES
from chunkify.native.vectors import load_bytes, load_ints, store_bytes, where
from chunkify.store.kernel.reshape import pick_bytes


@lean_jit
def take(box: int, field: Any, sample: Any, places: Any, count: int, out: int) -> None:
    """Resample values that are wider than a byte, by the nearest or by vote."""
    itemsize = field.itemsize
    for at in range(count):
        nearest = peek_bits(box + places.nearest[at] * itemsize, itemsize)
        value = _vote(box, field, sample, places, at) if field.votes else nearest
        poke_bits(out + at * itemsize, value, itemsize)


@lean_jit
def take_bytes(
    box: int,
    cells: int,
    gap: int,
    sample: Any,
    places: Any,
    count: int,
    tiles: int,
    ahead: int,
    out: int,
) -> None:
    """Resample by the nearest value, or with `cells` by vote. `tiles` has int16 classes."""
    start = 0
    while start < count:
        number, stop = peek16(tiles + start // TILE * 2), start + TILE
        while stop < count and peek16(tiles + stop // TILE * 2) == number:
            stop += TILE
        length, corners = (
            (stop if stop < count else count) - start,
            address_of(places.corner) + 4 * start,
        )
        if number < 256:
            fill(out + start, number, length)
        elif cells:
            prefetch_places(cells + ahead, corners, 1, length)
            prefetch_places(box + ahead, corners, 1, length)
            shares = address_of(places.shares) + 4 * start
            axes = shares, shares + AXIS_BYTES, shares + 2 * AXIS_BYTES
            near = Neighbours(corners, axes, 4, sample.strides[1], sample.strides[2])
            vote(box, cells, near, gap, length, places.queue, out + start)
        else:
            prefetch_places(box + ahead, corners, 1, length)
            pick_bytes(out + start, box, address_of(places.nearest) + 4 * start, length)
        start = stop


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
def fill_gaps(field: Any, filler: int, places: Any, count: int, out: int) -> None:
    """After `take`, write `filler` to the gaps and to the positions outside the box."""
    itemsize, gap = field.itemsize, field.gap
    done = count - count % LANES if itemsize == 1 else 0
    for at in range(0, done, LANES):
        value, is_inside = load_bytes(out + at), load_ints(address_of(places.inside) + 4 * at) != 0
        store_bytes(out + at, where((value != gap) & is_inside, value, filler))
    for at in range(done, count):
        if not places.inside[at] or peek_bits(out + at * itemsize, itemsize) == gap:
            poke_bits(out + at * itemsize, filler, itemsize)
