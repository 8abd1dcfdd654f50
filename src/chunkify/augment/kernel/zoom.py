"""Resample along parallel axes, one after the other: a zoom, a crop, or a lower resolution.

The rows that a row of the result needs are summed first, and only that sum is gathered from. A
voxel is a gap if its nearest source voxel is, and otherwise gaps get no weight.
"""

from typing import Any, NamedTuple

import numpy as np

from chunkify.augment.kernel.runs import (
    FLOAT,
    RUN,
    fill_floats,
    last_vector,
    mirrored,
    sum_around_gaps,
    weighted_sum,
)
from chunkify.native.jit import inlined_jit, jit, lean_jit, loop_jit
from chunkify.native.memory import address_of, peek32, poke32
from chunkify.native.processor import LANES
from chunkify.native.vectors import (
    gather_fours,
    gather_pairs,
    load,
    load_some,
    store,
    store_some,
    true_lanes,
    where,
)


class Axis(NamedTuple):
    """Where each index of the result lies on an axis of the source. The arrays have spare ends."""

    length: int
    source_length: int
    start: int
    stop: int
    """The indexes from `start` up to this lie inside the source."""
    taps: int
    first: np.ndarray
    """The first of the `taps` neighbours that each index is made of."""
    nearest: np.ndarray
    weights: np.ndarray
    """Each tap's weights in turn, as many as `first` is long. They are NaN outside the source."""


Axes = tuple[Axis, Axis, Axis]
_NO_WEIGHT = 1e-5  # A smaller weight may be only a rounding error.
NO_GAPS, SOURCES_GAPS, _TARGETS_GAPS = range(3)
"""Which gaps a result has: none, the nearest source voxels', or those that it had before."""


@jit
def axis_of(length: int, source_length: int, start: float, step: float, kernel: np.ndarray) -> Axis:
    """Describe linear interpolation at even steps, of a source that is smoothed by a kernel."""
    room, taps, radius = length + LANES, len(kernel) + 1, len(kernel) // 2
    first, nearest = np.empty(room, np.int32), np.empty(room, np.int32)
    weights, low, high = np.empty(taps * room, np.float32), length, 0
    last = source_length - 1
    for at in range(room):
        place = start + step * (at if at < length else length - 1)
        is_inside = -0.5 <= place < last + 0.5
        if is_inside and at < length:
            low, high = low if high else at, at + 1
        place = (place if place < last else float(last)) if place > 0 else 0.0
        before = int(place)
        share = place - before
        lowest = (
            before - radius if before - radius + taps <= source_length else source_length - taps
        )
        first[at], nearest[at] = lowest if lowest > 0 else 0, before + (share >= 0.5)
        for tap in range(taps):
            weights[tap * room + at] = 0 if is_inside else np.nan
        for side in range(2 if share else 1):
            for tap in range(len(kernel)):
                source = mirrored(before + side + tap - radius, source_length) - first[at]
                weights[source * room + at] += kernel[tap] * (share if side else 1 - share)
    return Axis(length, source_length, low if high else 0, high, taps, first, nearest, weights)


@jit
def resample(source: int, plane: int, pitch: int, axes: Axes, target: int, gaps: int) -> None:
    """Fill contiguous floats from a source with so many values to its next slice and row."""
    runs = np.empty(axes[0].taps * axes[1].taps, RUN)
    room = axes[2].source_length + axes[2].taps + axes[2].length + LANES
    _resample_rows(source, plane, pitch, axes, target, gaps, runs, np.empty(4 * room, np.float32))


@lean_jit
def _resample_rows(
    source: int,
    plane: int,
    pitch: int,
    axes: Axes,
    target: int,
    gaps: int,
    runs: np.ndarray,
    rows: np.ndarray,
) -> None:
    (on_z, on_y, on_x), plane, pitch = axes, FLOAT * plane, FLOAT * pitch
    summed, gathered = address_of(rows), address_of(rows) + len(rows)
    fill_floats(summed, len(rows), 0.0)  # The ends stay so, and have no weight.
    for z in range(on_z.length):
        for y in range(on_y.length):
            out = target + FLOAT * on_x.length * (z * on_y.length + y)
            if not (on_z.start <= z < on_z.stop and on_y.start <= y < on_y.stop):
                fill_floats(out, on_x.length, np.nan)
                continue
            nearest = source + on_z.nearest[z] * plane + on_y.nearest[y] * pitch
            nearest, start, stop = nearest if gaps == SOURCES_GAPS else 0, 0, on_x.length
            if gaps:
                start, stop = _trim(out, nearest, address_of(on_x.nearest), stop)
            if start == stop:
                continue
            low, high = _source_range(on_x, start, stop)
            taps = 0
            for i in range(on_z.taps):
                row, across = source + (on_z.first[z] + i) * plane, _weight_at(on_z, i, z)
                for j in range(on_y.taps if across else 0):
                    runs[taps].address = row + (on_y.first[y] + j) * pitch + FLOAT * low
                    runs[taps].weight = weight = across * _weight_at(on_y, j, y)
                    taps += weight != 0
            weighted_sum(summed + FLOAT * low, runs, taps, high - low)
            at, step = FLOAT * start, FLOAT * len(on_x.first)
            places, weights = address_of(on_x.first) + at, address_of(on_x.weights) + at
            result = gathered + at if gaps else out
            _gather_row(result, summed, places, weights, step, on_x.taps, stop - start)
            for at in range(start, stop if gaps else 0, LANES):
                value, address = load(gathered + FLOAT * at), out + FLOAT * at
                markers = value if nearest else load_some(address, stop - at)
                if true_lanes(value != value):
                    markers = _gap_markers(out, nearest, address_of(on_x.nearest), at, stop)
                    value = _redo_beside_gaps(value, markers, on_x, at, stop, runs, taps, low, rows)
                store_some(address, stop - at, where(markers == markers, value, markers))


@inlined_jit
def _weight_at(axis: Axis, tap: int, index: int) -> Any:
    return axis.weights[tap * len(axis.first) + index]


@inlined_jit
def _source_range(axis: Axis, start: int, stop: int) -> tuple[int, int]:
    """The range of the source that a range of the result is made from."""
    low, high = axis.first[start] + 0, axis.first[stop - 1] + 0
    low, high = (low, high + axis.taps) if low < high else (high, low + axis.taps)
    return low, high if high < axis.source_length else axis.source_length


@inlined_jit
def _gap_markers(out: int, nearest: int, picks: int, at: int, length: int) -> Any:
    """Load values that are NaN where the result must have a gap.

    They come from the source row at `nearest`, or from the target if that address is 0.
    """
    if nearest:
        return gather_pairs(nearest, picks + 4 * at)[0]
    return load_some(out + FLOAT * at, length - at)


@loop_jit
def _trim(out: int, nearest: int, picks: int, length: int) -> tuple[int, int]:
    """Write the vectors of gaps at both ends of a row, and return the range between them."""
    start, stop = 0, length
    while start < stop:
        values = _gap_markers(out, nearest, picks, start, length)
        if true_lanes(values == values):
            break
        store_some(out + FLOAT * start, length - start, values)
        start += LANES
    while start < stop:
        last = (stop - 1) // LANES * LANES
        values = _gap_markers(out, nearest, picks, last, length)
        if true_lanes(values == values):
            return start, stop
        store_some(out + FLOAT * last, length - last, values)
        stop = last
    return 0, 0


@loop_jit
def _gather_row(
    out: int, row: int, places: int, weights: int, step: int, taps: int, count: int
) -> None:
    whole = count - count % LANES
    if taps == 2:  # The usual numbers of taps have their own loops.
        for at in range(0, FLOAT * whole, FLOAT * LANES):
            store(out + at, _gathered(row, places + at, weights + at, step, 2))
    elif taps == 4:
        for at in range(0, FLOAT * whole, FLOAT * LANES):
            base, second, third, fourth = gather_fours(row, places + at)
            value = base + (second - base) * load(weights + at + step)
            value += (third - base) * load(weights + at + 2 * step)
            store(out + at, value + (fourth - base) * load(weights + at + 3 * step))
    else:
        whole = 0
    for first in range(whole, count, LANES):
        at = FLOAT * last_vector(first, count)
        value = _gathered(row, places + at, weights + at, step, taps)
        store_some(out + at, count - at // FLOAT, value)


@inlined_jit
def _gathered(row: int, places: int, weights: int, step: int, taps: int) -> Any:
    base, right = gather_pairs(row, places)
    value = base + (right - base) * load(weights + step)
    for tap in range(2, taps, 2):
        left, right = gather_pairs(row + FLOAT * tap, places)
        value += (left - base) * load(weights + tap * step)
        value += (right - base) * load(weights + (tap + 1) * step)
    return value


@inlined_jit
def _redo_beside_gaps(
    value: Any,
    markers: Any,
    axis: Axis,
    at: int,
    stop: int,
    runs: np.ndarray,
    taps: int,
    origin: int,
    rows: np.ndarray,
) -> Any:
    """Interpolate the lanes beside gaps again, without the gaps. The runs begin at `origin`."""
    if not true_lanes((value != value) & (markers == markers)):
        return value
    sums, weights = address_of(rows) + 2 * len(rows), address_of(rows) + 3 * len(rows)
    low, high = _source_range(axis, at, at + LANES if at + LANES < stop else stop)
    shift = FLOAT * origin
    sum_around_gaps(sums + shift, weights + shift, runs, taps, low - origin, high - origin)
    places, shares = address_of(axis.first) + 4 * at, address_of(axis.weights) + FLOAT * at
    counted = _gathered(weights, places, shares, FLOAT * len(axis.first), axis.taps)
    total = _gathered(sums, places, shares, FLOAT * len(axis.first), axis.taps)
    return where(value == value, value, where(counted <= _NO_WEIGHT, markers, total / counted))


@jit
def lower_resolution(
    values: int, shape: tuple[int, int, int], factors: Any, has_gaps: bool, spare: int
) -> None:
    """Shrink contiguous floats by the nearest voxel, and enlarge them linearly, in place."""
    depth, height, width = shape
    no_smoothing = np.empty(1, np.float32)
    no_smoothing[0] = 1
    axes = (
        _coarse_axis(depth, factors[0], no_smoothing),
        _coarse_axis(height, factors[1], no_smoothing),
        _coarse_axis(width, factors[2], no_smoothing),
    )
    slices, rows, columns = axes[0].source_length, axes[1].source_length, axes[2].source_length
    picks = np.empty(columns, np.int32)
    for x in range(columns):
        picks[x] = FLOAT * _picked(x, width, columns)
    for z in range(slices):
        for y in range(rows):
            row = _picked(z, depth, slices) * height + _picked(y, height, rows)
            source, target = values + FLOAT * width * row, spare + FLOAT * columns * (z * rows + y)
            _pick_floats(target, source, address_of(picks), len(picks))
    resample(spare, rows * columns, columns, axes, values, _TARGETS_GAPS if has_gaps else NO_GAPS)


@loop_jit
def _pick_floats(target: int, source: int, picks: int, count: int) -> None:
    for at in range(0, 4 * count, 4):
        poke32(target + at, peek32(source + peek32(picks + at)))


@jit
def _coarse_axis(length: int, factor: float, no_smoothing: np.ndarray) -> Axis:
    coarse = round(length * factor)
    step = (coarse if coarse else 1) / length
    return axis_of(length, coarse if coarse else 1, step / 2 - 0.5, step, no_smoothing)


@inlined_jit
def _picked(cell: int, length: int, cells: int) -> int:
    """The index of the voxel at the centre of a coarse cell."""
    return (2 * cell + 1) * length // (2 * cells)
