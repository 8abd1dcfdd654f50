"""Arrays on the model's device, and a holder for them that spills to files."""

import contextlib
import functools
import os
import tempfile
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from chunkify.files.temporary import needing_room

Array = Any
"""An array on the device. It can be sliced, reshaped and compared like NumPy's."""

Due = tuple[float, ...]
"""When an array is needed next. Later is greater."""


class Device(Protocol):
    """The array operations that stitching needs, beyond slicing and arithmetic."""

    room: int
    """How many bytes of pending arrays may stay on the device."""

    def zeros(self, shape: Sequence[int]) -> Array:
        """Return a float32 array of zeros."""

    def send(self, array: np.ndarray) -> Array: ...

    def fetch(self, array: Array) -> np.ndarray:
        """Copy an array to the host. Any thread may call this."""

    def add_product(self, total: Array, values: Array, weights: Array) -> None: ...

    def join(self, arrays: Sequence[Array], axis: int) -> Array:
        """Concatenate into a new array, even if only one is given."""

    def take(self, array: Array, indexes: np.ndarray, axis: int) -> Array: ...

    def turn(self, array: Array, axes: Sequence[int]) -> Array:
        """Permute the axes, as `numpy.transpose` does."""

    def cast(self, array: Array, like: Array) -> Array: ...

    def argmax(self, scores: Array) -> Array:
        """Return the argmax along the first axis. The first of equal scores wins."""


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
