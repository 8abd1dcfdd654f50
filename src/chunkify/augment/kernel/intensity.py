"""The intensity steps, on one contiguous float32 channel at a time. Gaps stay gaps."""

import math
from typing import Any, NamedTuple

import numpy as np

from chunkify.augment.kernel import filters
from chunkify.augment.kernel.chance import normal, normal_pairs, scramble, uniform
from chunkify.augment.kernel.maths import exp2, log2
from chunkify.augment.kernel.tables import (
    BLUR,
    CONTRAST,
    GAIN,
    GAMMA,
    LOW_RESOLUTION,
    NOISE,
    OFFSET,
)
from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.native.processor import LANES
from chunkify.native.vectors import (
    floats,
    highest,
    load_some,
    lowest,
    maximum,
    minimum,
    store_some,
    total,
    where,
)

_FLOAT = 4
_BLOCK = 2048  # So many floats stay in the first cache, and their float32 sums stay accurate.
_TINY = 1e-37  # The least number whose inverse is taken in float32.
_SHARED = -1  # The stream of the draws that all channels share.


class Draw(NamedTuple):
    """What one step does to one channel of one sample."""

    applies: bool
    amounts: tuple[float, float, float]
    """A blur has one for each axis. Other steps use the first."""
    seed: Any
    """The seed of this channel's noise."""


class _Moments(NamedTuple):
    low: float
    high: float
    mean: float
    deviation: float


@lean_jit
def draw(step: Any, sample_seed: Any, channel: int) -> Draw:
    seed = scramble(sample_seed, step.stream)
    channel_seed = scramble(seed, 1 + channel)
    applies = uniform(seed, 0) < step.p and uniform(channel_seed, 0) < step.channel_p
    source = channel_seed if step.per_channel else scramble(seed, _SHARED)
    low, high = step.low, step.high
    if step.kind in (GAIN, CONTRAST, GAMMA) and low < 1 < high:  # Down is as likely as up.
        low, high = (low, 1.0) if uniform(source, 4) < 0.5 else (1.0, high)
    first = high * normal(source, 1) if step.kind == OFFSET else _between(low, high, source, 1)
    amounts = first, _between(low, high, source, 2), _between(low, high, source, 3)
    return Draw(applies, amounts, scramble(channel_seed, 5))


@inlined_jit
def _between(low: float, high: float, seed: Any, number: int) -> float:
    return low + (high - low) * uniform(seed, number)


@jit
def apply(
    step: Any, drawn: Draw, values: int, size: np.ndarray, has_gaps: bool, spare: np.ndarray
) -> None:
    count, amount = size[0] * size[1] * size[2], drawn.amounts[0]
    if step.kind == GAIN:
        _rescale(values, count, 0.0, amount, 0.0, -np.inf, np.inf)
    elif step.kind == OFFSET:
        _rescale(values, count, 0.0, 1.0, amount, -np.inf, np.inf)
    elif step.kind == CONTRAST:
        stats = _moments(values, count, True)
        _rescale(values, count, stats.mean, amount, stats.mean, stats.low, stats.high)
    elif step.kind == GAMMA:
        _gamma(values, count, amount, step.invert, step.keep_stats)
    elif step.kind == NOISE:
        _add_noise(values, count, amount, drawn.seed)
    else:
        taps = _taps(step, drawn, size, 0), _taps(step, drawn, size, 1), _taps(step, drawn, size, 2)
        filters.apply(values, taps, has_gaps, spare)


@jit
def _taps(step: Any, drawn: Draw, size: np.ndarray, axis: int) -> filters.Taps:
    if step.axes[axis] and step.kind == BLUR:
        return filters.gaussian(size[axis], drawn.amounts[axis])
    if step.axes[axis] and step.kind == LOW_RESOLUTION:
        return filters.coarsened(size[axis], drawn.amounts[0])
    return filters.tent(size[axis], 1.0)


@lean_jit
def _rescale(
    values: int, count: int, origin: float, gain: float, base: float, low: float, high: float
) -> None:
    for at in range(0, count, LANES):
        value = (load_some(values + _FLOAT * at, count - at) - origin) * gain + base
        store_some(values + _FLOAT * at, count - at, minimum(high, maximum(low, value)))


@lean_jit
def _gamma(values: int, count: int, power: float, invert: bool, keep_stats: bool) -> None:
    """Raise each value's share of the range to a power. With `invert`, count from the top."""
    before = _moments(values, count, keep_stats)
    if not before.low < before.high:
        return
    origin, span = before.low, before.high - before.low
    if invert:
        origin, span = before.high, -span
    for at in range(0, count, LANES):
        share = (load_some(values + _FLOAT * at, count - at) - origin) * (1 / span)
        curved = where(share > 1e-30, exp2(log2(share) * power), share)
        store_some(values + _FLOAT * at, count - at, curved * span + origin)
    if keep_stats:
        after = _moments(values, count, True)
        gain = before.deviation / max(after.deviation, _TINY)
        _rescale(values, count, after.mean, gain, before.mean, -np.inf, np.inf)


@lean_jit
def _add_noise(values: int, count: int, sigma: float, seed: Any) -> None:
    """Add Gaussian noise. Each pair of draws goes to one voxel in each half of the array."""
    half = (count + 1) // 2
    for at in range(0, half, LANES):
        first, second = normal_pairs(seed, at)
        _add(values + _FLOAT * at, half - at, first * sigma)
        _add(values + _FLOAT * (half + at), count - half - at, second * sigma)


@inlined_jit
def _add(address: int, count: int, amounts: Any) -> None:
    store_some(address, count, load_some(address, count) + amounts)


@lean_jit
def _moments(values: int, count: int, with_mean: bool) -> _Moments:
    """The range, mean and deviation without the gaps. Blocks are merged by Chan's method."""
    low, high = floats(np.inf), floats(-np.inf)
    counted = mean = squares = 0.0
    for start in range(0, count, _BLOCK):
        block, length = values + _FLOAT * start, min(_BLOCK, count - start)
        sums = counts = floats(0)
        for at in range(0, length, LANES):
            value = load_some(block + _FLOAT * at, length - at)
            low, high = minimum(value, low), maximum(value, high)
            if with_mean:
                sums += where(value == value, value * (1 / _BLOCK), 0)  # It cannot overflow.
                counts += where(value == value, 1, 0)
        block_count = float(total(counts))
        if block_count:
            guess = np.float64(total(sums)) * _BLOCK / block_count
            span = max(np.float64(highest(high)) - lowest(low), _TINY)
            block_mean, block_squares = _block_moments(block, length, guess, block_count, span)
            delta, counted = block_mean - mean, counted + block_count
            mean += delta * block_count / counted
            squares += (
                block_squares + delta * delta * block_count * (counted - block_count) / counted
            )
    deviation = math.sqrt(max(squares, 0.0) / max(counted - 1, 1.0))
    return _Moments(float(lowest(low)), float(highest(high)), mean, deviation)


@inlined_jit
def _block_moments(
    block: int, length: int, guess: float, count: float, span: float
) -> tuple[float, float]:
    """A block's mean and its sum of squares about that, from a guess that is near the mean.

    Offsets count in units of the values' span, so that their squares fit in float32.
    """
    centre = np.float32(guess)
    sums = squares = floats(0)
    for at in range(0, length, LANES):
        value = load_some(block + _FLOAT * at, length - at)
        offset = where(value == value, (value - centre) * (1 / span), 0)
        sums += offset
        squares += offset * offset
    error = total(sums) / count
    return centre + error * span, (total(squares) - error * error * count) * span * span
