"""Find where in the box each voxel of a stretch of one row lies. All fields share the answer."""

from typing import Any, NamedTuple

import numpy as np

from chunkify.augment.kernel.bends import is_bent, spline, taps_on
from chunkify.augment.kernel.votes import MOST_VOTERS, QUEUE
from chunkify.native.jit import inlined_jit, lean_jit, loop_jit
from chunkify.native.memory import address_of, peek32
from chunkify.native.processor import LANES
from chunkify.native.vectors import (
    floats,
    floor,
    ints,
    lane_numbers,
    load,
    maximum,
    minimum,
    prefetch,
    store,
    to_floats,
    to_ints,
    true_lanes,
    where,
)

STRETCH = MOST_VOTERS
"""The most voxels of a row that are resampled at once. Over so few, float32 is precise enough."""
PLACES = np.dtype(
    [
        ("corner", "i4", STRETCH),  # The first of the eight voxels around it.
        ("nearest", "i4", STRETCH),
        ("inside", "i4", STRETCH),  # If 0, the others are those of a place at the box's edge.
        ("shares", "f4", (3, STRETCH)),  # On each axis, the weight of the voxel after the corner.
        ("bend", "f4", (3, STRETCH)),  # The elastic displacement, in the box's voxels.
        ("queue", QUEUE),  # Room for the votes of bytes,
        ("neighbours", "i8", 8),  # and for one wider voxel's.
        ("weights", "f4", 8),
    ]
)
"""A voxel whose share is 0 may be past the box's end or not decoded, and must not count."""

AXIS_BYTES = 4 * STRETCH
_REACH = 1 << 22  # Further than a stretch goes, and exact in float32 with a half added.


class _Axis(NamedTuple):
    """A stretch's path on one axis of the box. The other fields are relative to `origin`."""

    origin: int
    start: Any
    step: Any
    low: Any
    high: Any


@loop_jit
def locate(sample: Any, index: Any, count: int, places: Any, with_nearest: bool) -> bool:
    """Fill in `places` for `count` voxels from an index of the window, rounded up to vectors.

    Returns whether all of them are inside the box.
    """
    plane, pitch = sample.strides[1], sample.strides[2]
    on_z, on_y, on_x = _axis(sample, index, 0), _axis(sample, index, 1), _axis(sample, index, 2)
    origin = on_z.origin * plane + on_y.origin * pitch + on_x.origin
    bend, shares, bent = address_of(places.bend), address_of(places.shares), is_bent(sample)
    along, all_inside = to_floats(lane_numbers(0)), ints(1)
    end = (count - 1) // LANES * LANES + LANES - 1
    is_clear = _stays_inside(on_z, end) and _stays_inside(on_y, end) and _stays_inside(on_x, end)
    if is_clear and not (bent or with_nearest):  # The usual stretch needs a third of the work.
        for byte in range(0, 4 * count, 4 * LANES):
            corner = _unclamped(on_z, along, shares + byte) * plane + origin
            corner += _unclamped(on_y, along, shares + AXIS_BYTES + byte) * pitch
            corner += _unclamped(on_x, along, shares + 2 * AXIS_BYTES + byte)
            store(address_of(places.corner) + byte, corner)
            store(address_of(places.inside) + byte, all_inside)
            along += LANES
        return True
    for byte in range(0, 4 * count, 4 * LANES):
        z, share_z, inside_z = _place(on_z, along, bent, bend + byte)
        y, share_y, inside_y = _place(on_y, along, bent, bend + AXIS_BYTES + byte)
        x, share_x, inside_x = _place(on_x, along, bent, bend + 2 * AXIS_BYTES + byte)
        corner = z * plane + y * pitch + x + origin
        nearest = where(share_z >= 0.5, corner + plane, corner)
        nearest = where(share_y >= 0.5, nearest + pitch, nearest)
        nearest = where(share_x >= 0.5, nearest + 1, nearest)
        inside = where(inside_z & inside_y & inside_x, ints(1), 0)
        store(address_of(places.corner) + byte, corner)
        store(address_of(places.nearest) + byte, nearest)
        store(address_of(places.inside) + byte, inside)
        store(shares + byte, share_z)
        store(shares + AXIS_BYTES + byte, share_y)
        store(shares + 2 * AXIS_BYTES + byte, share_x)
        along, all_inside = along + LANES, all_inside & inside
    return not true_lanes(all_inside == 0)


@inlined_jit
def prefetch_places(box: int, corners: int, itemsize: int, count: int) -> None:
    """Prefetch every few places. One cache line serves several, in this row or the next."""
    every = 8 if itemsize == 1 else 3
    for at in range(0, count, every):
        prefetch(box + itemsize * peek32(corners + 4 * at))


@inlined_jit
def shares_at(places: Any, at: int) -> tuple[Any, Any, Any]:
    """The interpolation weights from `at` on, as one vector for each axis."""
    first = address_of(places.shares) + 4 * at
    return load(first), load(first + AXIS_BYTES), load(first + 2 * AXIS_BYTES)


@inlined_jit
def _axis(sample: Any, index: Any, axis: int) -> _Axis:
    matrix, last = sample.matrix, sample.size[axis] - 1
    start = matrix[axis, 3]
    for window_axis in range(3):
        start += matrix[axis, window_axis] * index[window_axis]
    origin = (int(start) if start < last else last) if start > 0 else 0
    low, high = max(-origin, -_REACH), min(last - origin, _REACH)
    return _Axis(origin, floats(start - origin), floats(matrix[axis, 2]), floats(low), floats(high))


@inlined_jit
def _stays_inside(axis: _Axis, end: int) -> bool:
    last = axis.start + floats(end) * axis.step
    begins = (axis.start >= axis.low) & (axis.start <= axis.high)
    return true_lanes(begins & (last >= axis.low) & (last <= axis.high)) != 0


@inlined_jit
def _unclamped(axis: _Axis, along: Any, shares: int) -> Any:
    place = axis.start + along * axis.step
    store(shares, place - floor(place))
    return to_ints(floor(place))


@inlined_jit
def _place(axis: _Axis, along: Any, bent: bool, bend: int) -> tuple[Any, Any, Any]:
    """The voxel before each place, the share of the next, and whether the nearest is inside."""
    place = axis.start + along * axis.step
    if bent:
        place += load(bend)
    clamped = minimum(maximum(place, axis.low), axis.high)
    before = floor(clamped)
    inside = (place >= axis.low - 0.5) & (place < axis.high + 0.5)
    return to_ints(before), clamped - before, inside


@lean_jit
def bend_stretch(
    rows: np.ndarray, size: np.ndarray, scale: np.ndarray, index: Any, count: int, places: Any
) -> None:
    """Fill in `places.bend`, from `bends.control_rows`."""
    z, along_z = spline(float(index[0]), scale[0], size[0])
    y, along_y = spline(float(index[1]), scale[1], size[1])
    for axis in range(3):
        first = (
            address_of(rows) + z * rows.strides[0] + y * rows.strides[1] + axis * rows.strides[2]
        )
        for at in range(0, count, LANES):
            result = floats(0)
            for i in range(taps_on(size[0])):
                for j in range(taps_on(size[1])):
                    row = first + i * rows.strides[0] + j * rows.strides[1]
                    result += load(row + 4 * (index[2] + at)) * (along_z[i] * along_y[j])
            store(address_of(places.bend) + axis * AXIS_BYTES + 4 * at, result)
