"""Separable filters of one channel, in place. Gaps get no weight, and stay gaps."""

import math
from typing import NamedTuple

import numpy as np

from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.native.memory import address_of, copy, peek_float, poke_float
from chunkify.native.processor import LANES
from chunkify.native.vectors import floats, load, load_some, store, store_some, where

SPARE_COPIES = (
    5  # The values, two filtered arrays, and at most one more each for a slice and a row.
)
_FLOAT, _VECTOR = 4, 4 * LANES
_NO_WEIGHT = 1e-20


class Taps(NamedTuple):
    """For each index of an axis, the indexes that it is made of, and their weights.

    With fewer rows than `length`, the middle row slides along all but the axis's ends.
    """

    length: int
    sources: np.ndarray
    weights: np.ndarray


@jit
def gaussian(length: int, sigma: float) -> Taps:
    """Gaussian taps, as many as the odd number nearest 6 sigma + 0.5, as in batchgeneratorsv2."""
    radius = int((6 * sigma + 0.5) / 2)
    shape = np.empty(2 * radius + 1)
    for tap in range(len(shape)):
        shape[tap] = math.exp(-0.5 * ((tap - radius) / sigma) ** 2) if radius else 1
    return _sliding(length, shape)


@jit
def tent(length: int, half_width: float) -> Taps:
    """Triangular taps, which stop aliasing when an axis is then shrunk by `half_width`."""
    half_width = max(half_width, 1.0)
    radius = math.ceil(half_width) - 1
    shape = np.empty(2 * radius + 1)
    for tap in range(len(shape)):
        shape[tap] = half_width - abs(tap - radius)
    return _sliding(length, shape)


@jit
def _sliding(length: int, shape: np.ndarray) -> Taps:
    """Taps that slide a kernel along an axis, mirrored about its first and last voxels."""
    count, weight = len(shape) if length > 1 else 1, 0.0
    rows = min(length, count)
    period = max(2 * rows - 2, 1)
    sources, weights = np.empty((rows, count), np.int32), np.empty((rows, count), np.float32)
    for tap in range(count):
        weight += shape[tap]
    for at in range(rows):
        for tap in range(count):
            source = abs(at + tap - count // 2) % period
            sources[at, tap], weights[at, tap] = min(source, period - source), shape[tap] / weight
    return Taps(length, sources, weights)


@jit
def coarsened(length: int, factor: float) -> Taps:
    """Taps that shrink to `factor` times the length by nearest voxel, and enlarge linearly."""
    coarse = max(1, round(length * factor))
    if coarse == length:
        return tent(length, 1.0)
    sources, weights = np.empty((length, 2), np.int32), np.empty((length, 2), np.float32)
    for at in range(length):
        place = max((at + 0.5) * coarse / length - 0.5, 0.0)
        before = int(place)
        for tap in range(2):
            cell = min(before + tap, coarse - 1)
            sources[at, tap] = (2 * cell + 1) * length // (2 * coarse)
        weights[at, 0], weights[at, 1] = 1 - (place - before), place - before
    return Taps(length, sources, weights)


@lean_jit
def apply(values: int, taps: tuple[Taps, Taps, Taps], has_gaps: bool, spare: np.ndarray) -> None:
    """Filter the contiguous floats at an address. Their shape is that of the taps."""
    size = _FLOAT * taps[0].length * taps[1].length * taps[2].length
    source = address_of(spare)
    if not has_gaps:
        copy(source, values, size)
        _separable(source, values, taps, source + size)
        return
    sums, weights = source + size, source + 2 * size
    for target in (sums, weights):
        for at in range(0, size, _FLOAT * LANES):
            left = (size - at) // _FLOAT
            value = load_some(values + at, left)
            counted = value if target == sums else floats(1)
            store_some(source + at, left, where(value == value, counted, 0))
        _separable(source, target, taps, source + 3 * size)
    for at in range(0, size, _FLOAT * LANES):
        left = (size - at) // _FLOAT
        value, weight = load_some(values + at, left), load_some(weights + at, left)
        changes = (value == value) & (weight > _NO_WEIGHT)
        store_some(values + at, left, where(changes, load_some(sums + at, left) / weight, value))


@lean_jit
def _separable(source: int, target: int, taps: tuple[Taps, Taps, Taps], spare: int) -> None:
    """Filter along z, y and x, a slice at a time, so that only the first pass leaves the cache."""
    along_z, along_y, along_x = taps
    height, width = along_y.length, along_x.length
    row, plane = spare, spare + _FLOAT * width
    for z in range(along_z.length):
        _combine(plane, source, _FLOAT * height * width, along_z, z, height * width)
        for y in range(height):
            _combine(row, plane, _FLOAT * width, along_y, y, width)
            _along_row(target + _FLOAT * (z * height + y) * width, row, along_x)


@lean_jit
def _combine(target: int, source: int, stride: int, taps: Taps, index: int, count: int) -> None:
    """Write the weighted sum of runs of `count` floats, which lie `stride` bytes apart."""
    sources, weights = taps.sources, taps.weights
    slid = min(max(index - len(sources) // 2, 0), taps.length - len(sources))
    row, source, at = index - slid, source + slid * stride, 0
    while at + 4 * LANES <= count:  # Four at once share each tap's address and weight.
        a = b = c = d = floats(0)
        for tap in range(sources.shape[1]):
            run, weight = source + sources[row, tap] * stride + _FLOAT * at, weights[row, tap]
            a, b = a + load(run) * weight, b + load(run + _VECTOR) * weight
            c, d = c + load(run + 2 * _VECTOR) * weight, d + load(run + 3 * _VECTOR) * weight
        for result in (a, b, c, d):
            store(target + _FLOAT * at, result)
            at += LANES
    for rest in range(at, count, LANES):
        result = floats(0)
        for tap in range(sources.shape[1]):
            run = source + sources[row, tap] * stride + _FLOAT * rest
            result += load_some(run, count - rest) * weights[row, tap]
        store_some(target + _FLOAT * rest, count - rest, result)


@inlined_jit
def _along_row(target: int, row: int, taps: Taps) -> None:
    rows = len(taps.sources)
    middle, spare = rows // 2, taps.length - rows
    if not spare:
        _one_by_one(target, row, taps, 0, rows)
        return
    _one_by_one(target, row, taps, 0, middle)
    _combine(target + _FLOAT * middle, row, _FLOAT, taps, middle, spare + 1)
    _one_by_one(target + _FLOAT * spare, row + _FLOAT * spare, taps, middle + 1, rows)


@lean_jit
def _one_by_one(target: int, row: int, taps: Taps, start: int, stop: int) -> None:
    sources, weights = taps.sources, taps.weights
    if sources.shape[1] == 2:  # The fast path for `LowResolution`.
        for at in range(start, stop):
            before = peek_float(row + _FLOAT * sources[at, 0]) * weights[at, 0]
            after = peek_float(row + _FLOAT * sources[at, 1]) * weights[at, 1]
            poke_float(target + _FLOAT * at, before + after)
        return
    for at in range(start, stop):
        result = np.float32(0)
        for tap in range(sources.shape[1]):
            result += peek_float(row + _FLOAT * sources[at, tap]) * weights[at, tap]
        poke_float(target + _FLOAT * at, result)
