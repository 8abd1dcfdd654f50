"""Weighted sums of runs of floats, which all separable filters and resamplings are made of."""

import numpy as np

from chunkify.native.jit import inlined_jit, lean_jit, loop_jit
from chunkify.native.memory import address_of, peek64, peek_float
from chunkify.native.processor import LANES
from chunkify.native.vectors import floats, load, load_some, store, store_some, where

RUN = np.dtype([("address", "i8"), ("weight", "f4")], align=True)
FLOAT = 4
_VECTOR, _RUN_BYTES = FLOAT * LANES, RUN.itemsize


@inlined_jit
def weighted_sum(target: int, runs: np.ndarray, taps: int, count: int) -> None:
    """Write `count` floats, as the weighted mean of the first `taps` runs, which lie elsewhere."""
    _weighted_sum(target, address_of(runs), taps, count)


@loop_jit
def _weighted_sum(target: int, runs: int, taps: int, count: int) -> None:
    """Sum the differences from the first run, so that a constant stays exactly what it is."""
    at, first, end = 0, peek64(runs), runs + taps * _RUN_BYTES
    while at + 4 * LANES <= count:  # Four at once share each run's address and weight.
        run, tap = first + FLOAT * at, runs + _RUN_BYTES
        bases = load(run), load(run + _VECTOR), load(run + 2 * _VECTOR), load(run + 3 * _VECTOR)
        a, b, c, d = bases
        while tap != end:
            run, weight = peek64(tap) + FLOAT * at, peek_float(tap + 8)
            a += (load(run) - bases[0]) * weight
            b += (load(run + _VECTOR) - bases[1]) * weight
            c += (load(run + 2 * _VECTOR) - bases[2]) * weight
            d += (load(run + 3 * _VECTOR) - bases[3]) * weight
            tap += _RUN_BYTES
        out = target + FLOAT * at
        store(out, a)
        store(out + _VECTOR, b)
        store(out + 2 * _VECTOR, c)
        store(out + 3 * _VECTOR, d)
        at += 4 * LANES
    while at < count:
        at = last_vector(at, count)
        result = base = load_some(first + FLOAT * at, count - at)
        tap = runs + _RUN_BYTES
        while tap != end:
            result += (load_some(peek64(tap) + FLOAT * at, count - at) - base) * peek_float(tap + 8)
            tap += _RUN_BYTES
        store_some(target + FLOAT * at, count - at, result)
        at += LANES


@inlined_jit
def last_vector(at: int, count: int) -> int:
    """Move a last, short vector back over the one before, since storing a part of one is slow."""
    return count - LANES if count - LANES < at and count >= LANES else at


@loop_jit
def sum_around_gaps(
    sums: int, weights: int, runs: np.ndarray, taps: int, start: int, stop: int
) -> None:
    """From `start` to `stop`, write the weighted sum and total weight of all but the gaps."""
    for first in range(start, stop, LANES):
        at = last_vector(first, stop)
        result = counted = floats(0)
        for tap in range(taps):
            value, weight = load_some(runs[tap].address + FLOAT * at, stop - at), runs[tap].weight
            result += where(value == value, value, 0) * weight
            counted += where(value == value, weight, 0)
        store_some(sums + FLOAT * at, stop - at, result)
        store_some(weights + FLOAT * at, stop - at, counted)


@lean_jit
def fill_floats(target: int, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store_some(target + FLOAT * at, count - at, value)


@inlined_jit
def mirrored(index: int, length: int) -> int:
    """Reflect an index about the first and the last of an axis, until it lies on that."""
    if 0 <= index < length:
        return index
    period = 2 * length - 2 if length > 1 else 1
    index = (index if index > 0 else -index) % period
    return index if index < length else period - index
