"""Random numbers in compiled code, as pure functions of a seed and a number."""

import math
from typing import Any

import numpy as np

from chunkify.augment.kernel.maths import cosine_and_sine, log2
from chunkify.native.jit import inlined_jit
from chunkify.native.vectors import bits_of, from_bits, ints, lane_numbers, sqrt, to_floats

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MIX, _SECOND_MIX = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SIGN_BIT = 31


@inlined_jit
def scramble(seed: Any, number: int) -> Any:
    """One output of SplitMix64, the same as `counters.scramble`."""
    z = np.uint64(number) * _GOLDEN + np.uint64(seed)
    z = (z ^ z >> np.uint64(30)) * _FIRST_MIX
    z = (z ^ z >> np.uint64(27)) * _SECOND_MIX
    return z ^ z >> np.uint64(31)


@inlined_jit
def uniform(seed: Any, number: int) -> float:
    """A uniform number in [0, 1)."""
    return (scramble(seed, number) >> np.uint64(11)) * 2.0**-53


@inlined_jit
def normal(seed: Any, number: int) -> float:
    """A standard normal number, from the draws `number` and `number + 1`."""
    radius = math.sqrt(-2 * math.log(1 - uniform(seed, number)))
    return radius * math.cos(2 * math.pi * uniform(seed, number + 1))


@inlined_jit
def normal_pairs(seed: Any, first: int) -> tuple[Any, Any]:
    """Two vectors of independent normal numbers, for the numbers from `first`, by Box and Muller.

    The seed enters before and after a round of mixing, so that no stream is a shift of another.
    """
    mixed = _mix(lane_numbers(first) + seed)
    for_radius = _mix(mixed ^ ints(seed >> np.uint64(32)))
    for_angle = _mix(for_radius + mixed)
    share = (to_floats(for_radius >> 1) + 0.5) * 2.0**-31
    radius = sqrt(log2(share) * (-2 * math.log(2)) + 1e-12)
    cosine, sine = cosine_and_sine(to_floats(for_angle) * (math.pi * 2.0**-32))
    # That angle covers the right half of the circle. Its lowest bit chooses the half.
    cosine = from_bits(bits_of(cosine) ^ for_angle << _SIGN_BIT)
    return radius * cosine, radius * sine


@inlined_jit
def _mix(bits: Any) -> Any:
    """The last step of MurmurHash3, in which every bit changes about half of the others."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16
