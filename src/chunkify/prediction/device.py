"""Arrays on the model's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkify.prediction.argmax import argmax
from chunkify.runtime.resources import usable_memory
from chunkify.runtime.sizes import MIB

_MOST_ROOM = 2048 * MIB

Array = Any
"""An array on the device. It can be sliced, reshaped and compared like NumPy's."""


class Device:
    """The operations that prediction needs beyond slicing and arithmetic, on NumPy's arrays.

    `chunkify.torch` has a subclass for tensors.
    """

    def __init__(self) -> None:
        self.room = min(_MOST_ROOM, usable_memory() // 8)
        """How many bytes of pending arrays may stay on the device."""

    def zeros(self, shape: Sequence[int]) -> Array:
        """Return a float32 array of zeros."""
        return np.zeros(shape, np.float32)

    def send(self, array: np.ndarray) -> Array:
        return array

    def fetch(self, array: Array) -> np.ndarray:
        """Bring an array to the host. Any thread may call this."""
        return np.asarray(array)

    def as_float(self, values: object) -> Array | None:
        """Return a user's array as float32 on the device, or None if it is no array."""
        return np.asarray(values, np.float32) if hasattr(values, "shape") else None

    def add_product(self, total: Array, values: Array, weights: Array) -> None:
        total += values * weights

    def join(self, arrays: Sequence[Array], axis: int) -> Array:
        """Concatenate into a new array, even if only one is given."""
        return np.concatenate(arrays, axis)

    def copy(self, array: Array) -> Array:
        return self.join([array], 0)

    def take(self, array: Array, indexes: np.ndarray, axis: int) -> Array:
        return np.take(array, indexes, axis)

    def flip(self, array: Array, axes: Sequence[int]) -> Array:
        """Mirror into a new array, even if no axis is given."""
        return np.flip(array, tuple(axes)).copy()

    def turn(self, array: Array, axes: Sequence[int]) -> Array:
        return np.transpose(array, axes)

    def contiguous(self, array: Array) -> Array:
        return np.ascontiguousarray(array)

    def cast(self, array: Array, like: Array) -> Array:
        return array.astype(like.dtype)

    def argmax(self, scores: Array) -> Array:
        """Return the first maximum along the first axis, or -1 where any score is NaN."""
        flat = np.ascontiguousarray(scores).reshape(len(scores), -1)
        return argmax(flat).reshape(scores.shape[1:])

    def softmax(self, scores: Array) -> Array:
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        return powers / powers.sum(axis=1, keepdims=True)

    def sigmoid(self, scores: Array) -> Array:
        return np.exp(-np.logaddexp(0, -scores))
