"""Functions of vectors, as polynomials that are right to about float32's last digit."""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from chunkify.native.jit import inlined_jit
from chunkify.native.vectors import bits_of, floor, from_bits, maximum, to_floats, to_ints

_MANTISSA_BITS = 23
_ROOT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def _fitted(function: Any, low: float, high: float, degree: int) -> tuple[float, ...]:
    """The coefficients of a near-best polynomial, from the highest power down."""
    series = Chebyshev.interpolate(function, degree, (low, high))
    return tuple(series.convert(kind=Polynomial).coef[::-1].tolist())


_LOG2 = _fitted(lambda x: np.log2(1 + x) / x, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 7)
_EXP2 = _fitted(lambda x: (np.exp2(x) - 1) / x, 0, 1, 5)
_COSINE = _fitted(lambda square: np.cos(np.sqrt(square)), 0, (math.pi / 2) ** 2, 5)
_SINE = _fitted(lambda square: np.sinc(np.sqrt(square) / math.pi), 0, (math.pi / 2) ** 2, 5)


@inlined_jit
def _polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    """Evaluate an even number of coefficients in pairs, which halves the chain of waits."""
    result, square = x * coefficients[0] + coefficients[1], x * x
    for at in range(2, len(coefficients), 2):
        result = result * square + (x * coefficients[at] + coefficients[at + 1])
    return result


@inlined_jit
def log2(x: Any) -> Any:
    """The base-2 logarithm of positive, normal numbers."""
    # The exponent that leaves a factor between the square roots of a half and of two.
    biased = bits_of(x) + ((127 << _MANTISSA_BITS) - _ROOT_HALF_BITS)
    exponent = (biased >> _MANTISSA_BITS) - 127
    rest = from_bits(bits_of(x) - (exponent << _MANTISSA_BITS)) - 1
    return _polynomial(rest, _LOG2) * rest + to_floats(exponent)


@inlined_jit
def exp2(x: Any) -> Any:
    """2 to the power of `x`, up to 127. Below -126, and for NaN, it gives about 1e-38."""
    x = maximum(x, -126)
    whole = floor(x)
    rest = x - whole
    scaled = _polynomial(rest, _EXP2) * rest + 1
    return from_bits(bits_of(scaled) + (to_ints(whole) << _MANTISSA_BITS))


@inlined_jit
def cosine_and_sine(angle: Any) -> tuple[Any, Any]:
    """The cosine and sine of angles within a quarter turn of 0."""
    square = angle * angle
    return _polynomial(square, _COSINE), _polynomial(square, _SINE) * angle
