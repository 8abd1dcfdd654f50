"""Arrays on the model's device, and a holder for them that spills to files."""

import contextlib
import functools
import os
import tempfile
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from chunkify.files.temporary import needing_room
from chunkify.prediction.argmax import argmax
from chunkify.runtime.resources import usable_memory
from chunkify.runtime.sizes import MIB

_MOST_ROOM = 2048 * MIB

Array = Any
"""An array on the device. It can be sliced, reshaped and compared like NumPy's."""

Due = tuple[float, ...]
"""When an array is needed next. Later is greater."""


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


class Spool:
    """Holds arrays on the device. When it is full, those needed last are moved to files."""

    def __init__(self, device: Device, folder: Callable[[], str], scratch: str | None) -> None:
        self._device, self._folder, self._scratch = device, folder, scratch
        self._held: dict[Hashable, tuple[Due, Array]] = {}
        self._files: dict[Hashable, str] = {}
        self._bytes = 0

    def put(self, key: Hashable, array: Array, due: Due) -> None:
        self._held[key] = due, array
        self._bytes += array.nbytes
        while self._bytes > self._device.room:
            last = max(self._held, key=lambda held_key: self._held[held_key][0])
            with needing_room(self._scratch):
                descriptor, path = tempfile.mkstemp(dir=self._folder())
                with open(descriptor, "wb") as file:
                    # Given a real file, NumPy would drop the cause of a failed write.
                    stream = types.SimpleNamespace(write=file.write)
                    np.lib.format.write_array(stream, self._device.fetch(self.take(last)))
            self._files[last] = path

    def take(self, key: Hashable) -> Array | None:
        if key in self._files:
            return self._device.send(_load_and_delete(self._files.pop(key)))
        _, array = self._held.pop(key, (None, None))
        self._bytes -= 0 if array is None else array.nbytes
        return array

    def hand_over(self, key: Hashable) -> Callable[[], np.ndarray]:
        """Remove an array, and return a function by which another thread can fetch it."""
        if key in self._files:
            return functools.partial(_load_and_delete, self._files.pop(key))
        return functools.partial(self._device.fetch, self.take(key))


@contextlib.contextmanager
def spool(device: Device, scratch: str | None) -> Iterator[Spool]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def folder() -> str:
            return stack.enter_context(tempfile.TemporaryDirectory("", "chunkify-", scratch))

        yield Spool(device, folder, scratch)


def _load_and_delete(path: str) -> np.ndarray:
    array = np.load(path)
    os.unlink(path)
    return array
