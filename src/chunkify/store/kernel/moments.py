"""The moments of a slab's values, in one pass."""

import functools

import numpy as np

from chunkify.native.jit import jit


def moments(values: np.ndarray) -> tuple[int, float, float]:
    """The count, mean and sum of squared deviations of the non-zero values of a flat array."""
    if values.dtype.char in "e?":
        values = values.astype(np.float32)
    values = values.view()
    values.flags.writeable = False  # One compiled version then serves every array of a type.
    count, shift, total, squares = _sums(values)
    mean = total / max(count, 1)
    return count, shift + mean, max(0.0, squares - total * mean)


@functools.partial(jit, fastmath={"reassoc", "nsz"})
def _sums(values: np.ndarray) -> tuple[int, float, float, float]:
    shift = 0.0  # Sums about one of the values keep their precision when the mean is large.
    for i in range(values.size):
        if values[i] != 0:
            shift = np.float64(values[i])
            break
    count, total, squares = 0, 0.0, 0.0
    for i in range(values.size):
        value = np.float64(values[i])
        deviation = value - shift if value != 0 else 0.0
        count += value != 0
        total += deviation
        squares += deviation * deviation
    return count, shift, total, squares
