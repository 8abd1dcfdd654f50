"""Resample a field whose values are never mixed, such as a label, along parallel axes."""

from typing import Any

from chunkify.augment.kernel.votes import MOST_VOTERS, Neighbours, vote
from chunkify.augment.kernel.zoom import Axes, Axis
from chunkify.native.jit import inlined_jit, lean_jit, loop_jit
from chunkify.native.memory import address_of, fill, peek8, peek_bits, poke8, poke_bits
from chunkify.native.processor import LANES
from chunkify.native.vectors import load_bytes, store_bytes, true_lanes, where
from chunkify.store.kernel.reshape import pick_bytes


@lean_jit
def zoom_classes(
    box: int, cells: int, field: Any, sample: Any, axes: Axes, outside: int, queue: Any, target: int
) -> None:
    """Take the nearest value, or with `cells` a vote. Gaps and the rest become `outside`."""
    (on_z, on_y, on_x), itemsize = axes, field.itemsize
    plane, pitch = sample.strides[1] * itemsize, sample.strides[2] * itemsize
    for z in range(on_z.length):
        for y in range(on_y.length):
            out = target + itemsize * on_x.length * (z * on_y.length + y)
            is_inside = on_z.start <= z < on_z.stop and on_y.start <= y < on_y.stop
            start, stop = (on_x.start, on_x.stop) if is_inside else (0, 0)
            nearest = box + on_z.nearest[z] * plane + on_y.nearest[y] * pitch
            if itemsize > 1:
                for x in range(on_x.length):
                    value = peek_bits(nearest + on_x.nearest[x] * itemsize, itemsize)
                    is_known = start <= x < stop and value != field.gap
                    poke_bits(out + x * itemsize, value if is_known else outside, itemsize)
                continue
            if stop - start < on_x.length:
                fill(out, outside, on_x.length)
            if not cells:
                pick_bytes(out + start, nearest, address_of(on_x.nearest) + 4 * start, stop - start)
            row = on_z.first[z] * plane + on_y.first[y] * pitch
            for x in range(start, stop if cells else 0, MOST_VOTERS):
                shares = _share(on_z, z), _share(on_y, y), _share(on_x, x)
                near = Neighbours(address_of(on_x.first) + 4 * x, shares, 0, plane, pitch)
                count = stop - x if stop - x < MOST_VOTERS else MOST_VOTERS
                vote(box + row, cells + row, near, field.gap, count, queue, out + x)
    if itemsize == 1 and field.gap != outside and (field.may_have_gaps or sample.is_padded):
        _replace(target, on_z.length * on_y.length * on_x.length, field.gap, outside)


@loop_jit
def _replace(classes: int, count: int, old: int, new: int) -> None:
    for at in range(0, count - LANES + 1, LANES):
        value = load_bytes(classes + at)
        if true_lanes(value == old):
            store_bytes(classes + at, where(value == old, new, value))
    for at in range(count - count % LANES, count):
        if peek8(classes + at) == old:
            poke8(classes + at, new)


@inlined_jit
def _share(axis: Axis, index: int) -> int:
    """The address of the second neighbour's weight."""
    return address_of(axis.weights) + 4 * (len(axis.first) + index)
