"""The intensity steps, on one contiguous float32 channel at a time. Gaps stay gaps."""

import math
from typing import Any, NamedTuple

import numpy as np

from chunkify.augment.kernel import filters
from chunkify.augment.kernel.chance import normal, normal_pairs, scramble, uniform
from chunkify.augment.kernel.maths import exp2, log2
from chunkify.augment.kernel.runs import FLOAT
from chunkify.augment.kernel.tables import BLUR, CONTRAST, GAIN, GAMMA, NOISE, OFFSET
from chunkify.augment.kernel.zoom import lower_resolution
from chunkify.native.jit import inlined_jit, jit, lean_jit, loop_jit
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
    true_lanes,
    where,
)

_LEAST_EXPONENT = -100  # A smaller share counts as 0.
_BLOCK = 2048  # This many floats stay in the cache, and their float32 sums stay accurate.
_TINY = 1e-37  # The least number whose inverse is taken in float32.
_SHARED = -1  # The stream of the draws that all channels share.


class Draw(NamedTuple):
    """What one step does to one channel of one sample."""

    applies: bool
    amounts: tuple[float, float, float]
    """A blur has one for each axis. Other steps use the first."""
    seed: Any
    """The seed of this channel's noise."""


class Scale(NamedTuple):
    """A pending linear map of a channel's values: `(value - origin) * gain + base`.

    The gain is never negative. Most steps commute with the map, so it is applied once, at the end.
    """

    origin: float
    gain: float
    base: float


class _Sums(NamedTuple):
    voxels: float
    total: float
    squares: float


@lean_jit
def draw(step: Any, sample_seed: Any, channel: int, date: int) -> Draw:
    """Draw for a channel. Its dates differ only in their noise."""
    seed = scramble(sample_seed, step.stream)
    channel_seed = scramble(seed, 1 + channel)
    applies = uniform(seed, 0) < step.p and uniform(channel_seed, 0) < step.channel_p
    source = channel_seed if step.per_channel else scramble(seed, _SHARED)
    low, high = step.low, step.high
    if step.kind in (GAIN, CONTRAST, GAMMA) and low < 1 < high:  # Down is as likely as up.
        low, high = (low, 1.0) if uniform(source, 4) < 0.5 else (1.0, high)
    first = high * normal(source, 1) if step.kind == OFFSET else _between(low, high, source, 1)
    amounts = first, _between(low, high, source, 2), _between(low, high, source, 3)
    return Draw(applies, amounts, scramble(channel_seed, 5 + date))


@inlined_jit
def _between(low: float, high: float, seed: Any, number: int) -> float:
    return low + (high - low) * uniform(seed, number)


@jit
def apply(
    step: Any, drawn: Draw, values: int, scale: Scale, size: np.ndarray, has_gaps: bool, spare: int
) -> Scale:
    """Apply a step to a channel and its scale, and return the new scale."""
    count, amount, shape = (
        size[0] * size[1] * size[2],
        drawn.amounts[0],
        (size[0], size[1], size[2]),
    )
    if step.kind == GAIN:
        return Scale(scale.origin, scale.gain * amount, scale.base * amount)
    if step.kind == OFFSET:
        return Scale(scale.origin, scale.gain, scale.base + amount)
    if step.kind == GAMMA:
        return _gamma(values, count, scale, amount, step.invert != 0, step.keep_stats != 0)
    if step.kind == NOISE:
        _add_noise(values, count, scale, amount, drawn.seed)
        return Scale(0.0, 1.0, 0.0)
    if step.kind == CONTRAST:
        _contrast(values, count, amount)
    elif step.kind == BLUR:
        kernels = (
            _gaussian(step, drawn, size, 0),
            _gaussian(step, drawn, size, 1),
            _gaussian(step, drawn, size, 2),
        )
        filters.apply(values, shape, kernels, has_gaps, spare)
    else:
        axes = step.axes
        factors = amount if axes[0] else 1.0, amount if axes[1] else 1.0, amount if axes[2] else 1.0
        lower_resolution(values, shape, factors, has_gaps, spare)
    return scale


@loop_jit
def settle(values: int, count: int, scale: Scale, fill: float) -> None:
    """Apply a scale to a channel, and fill its gaps."""
    origin, gain, base = floats(scale.origin), floats(scale.gain), floats(scale.base)
    for at in range(0, count, LANES):
        value = (load_some(values + FLOAT * at, count - at) - origin) * gain + base
        store_some(values + FLOAT * at, count - at, where(value == value, value, fill))


@jit
def _gaussian(step: Any, drawn: Draw, size: np.ndarray, axis: int) -> np.ndarray:
    return filters.gaussian(drawn.amounts[axis] if step.axes[axis] and size[axis] > 1 else 0.0)


@loop_jit
def _range(values: int, count: int) -> tuple[float, float]:
    low, high = floats(np.inf), floats(-np.inf)
    for at in range(0, count, LANES):
        value = load_some(values + FLOAT * at, count - at)
        low, high = minimum(value, low), maximum(value, high)
    return np.float64(lowest(low)), np.float64(highest(high))


@loop_jit
def _contrast(values: int, count: int, gain: float) -> None:
    low, high = _range(values, count)
    if not low < high:
        return
    shares = voxels = 0.0
    for start in range(0, count, _BLOCK):
        sums = counts = floats(0)
        for at in range(start, start + _BLOCK if start + _BLOCK < count else count, LANES):
            share = (load_some(values + FLOAT * at, count - at) - low) * _inverse(high - low)
            sums += maximum(share, 0)
            counts += where(share == share, 1, 0)
        shares, voxels = shares + total(sums), voxels + total(counts)
    mean = floats(low + (high - low) * shares / voxels)
    for at in range(0, count, LANES):
        value = (load_some(values + FLOAT * at, count - at) - mean) * gain + mean
        store_some(values + FLOAT * at, count - at, minimum(high, maximum(low, value)))


@lean_jit
def _gamma(
    values: int, count: int, scale: Scale, power: float, invert: bool, keep_stats: bool
) -> Scale:
    """Raise each value's share of the range to a power. With `invert`, count from the top.

    The channel is left as those shares, negated if inverted. Two short loops over a block keep the
    processor busier than one long one.
    """
    low, high = _range(values, count)
    if not low < high:
        return scale
    origin, sign, span = high if invert else low, -1.0 if invert else 1.0, high - low
    before = after = _Sums(0.0, 0.0, 0.0)
    for start in range(0, count, _BLOCK):
        block, length = values + FLOAT * start, _BLOCK if start + _BLOCK < count else count - start
        before = _to_exponents(block, length, origin, sign * _inverse(span), power, before)
        after = _to_powers(block, length, sign, before.voxels, after)
    centre, gain, base = 0.0, span, origin
    if keep_stats:
        centre, base = (
            sign * after.total / after.voxels,
            origin + sign * span * before.total / before.voxels,
        )
        gain = span * _deviation(before) * _inverse(_deviation(after))
    return Scale(centre, gain * scale.gain, (base - scale.origin) * scale.gain + scale.base)


@loop_jit
def _to_exponents(
    block: int, length: int, origin: float, factor: float, power: float, sums: _Sums
) -> _Sums:
    """Replace each value with the logarithm of its curved share, and add the shares to `sums`."""
    centre = _mean(sums)
    offsets = squares = counts = floats(0)
    for at in range(0, length, LANES):
        share = (load_some(block + FLOAT * at, length - at) - origin) * factor
        is_known = share == share
        if true_lanes(is_known):
            offset = where(is_known, share - centre, 0)
            offsets, squares = offsets + offset, squares + offset * offset
            counts += where(is_known, 1, 0)
            exponent = where(share > 1e-30, log2(share) * power, share + 2 * _LEAST_EXPONENT)
            store_some(block + FLOAT * at, length - at, exponent)
    return _added(sums, centre, total(offsets), total(squares), sums.voxels + total(counts))


@loop_jit
def _to_powers(block: int, length: int, sign: float, count: float, sums: _Sums) -> _Sums:
    centre = _mean(sums)
    offsets = squares = floats(0)
    for at in range(0, length, LANES):
        exponent = load_some(block + FLOAT * at, length - at)
        is_known = exponent == exponent
        if true_lanes(is_known):
            share = where(exponent > _LEAST_EXPONENT, exp2(exponent), exponent * 0)
            offset = where(is_known, share - centre, 0)
            offsets, squares = offsets + offset, squares + offset * offset
            store_some(block + FLOAT * at, length - at, share * sign)
    return _added(sums, centre, total(offsets), total(squares), count)


@inlined_jit
def _mean(sums: _Sums) -> Any:
    """The mean so far. Sums about it lose few digits in float32."""
    return np.float32(sums.total / sums.voxels if sums.voxels else 0.5)


@inlined_jit
def _added(sums: _Sums, centre: Any, offsets: Any, squares: Any, count: float) -> _Sums:
    centre, offsets, new = np.float64(centre), np.float64(offsets), count - sums.voxels
    squares = sums.squares + squares + centre * (2 * offsets + new * centre)
    return _Sums(count, sums.total + offsets + new * centre, squares)


@inlined_jit
def _deviation(sums: _Sums) -> float:
    variance = (sums.squares - sums.total * sums.total / sums.voxels) / (sums.voxels - 1)
    return math.sqrt(variance) if variance > 0 else 0.0


@inlined_jit
def _inverse(value: float) -> float:
    return 1 / (value if value > _TINY else _TINY)


@loop_jit
def _add_noise(values: int, count: int, scale: Scale, sigma: float, seed: Any) -> None:
    """Apply a scale, and add Gaussian noise. Each pair of draws goes to one voxel in each half."""
    half = (count + 1) // 2
    for at in range(0, half, LANES):
        first, second = normal_pairs(seed, at)
        _add(values + FLOAT * at, half - at, scale, first * sigma)
        _add(values + FLOAT * (half + at), count - half - at, scale, second * sigma)


@inlined_jit
def _add(address: int, count: int, scale: Scale, amounts: Any) -> None:
    value = (load_some(address, count) - scale.origin) * scale.gain + scale.base
    store_some(address, count, value + amounts)
