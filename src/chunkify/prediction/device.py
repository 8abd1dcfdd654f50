"""Arrays on the model's device, and a bounded place to keep them."""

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
"""It is sliced, reshaped and compared as NumPy's are."""

Due = tuple[float, ...]
"""When an array is needed next. Later is greater."""


class Device(Protocol):
    """What else stitching asks of an array library."""

    room: int
    """The bytes that may wait on it."""

    def zeros(self, shape: Sequence[int]) -> Array:
        """Of float32."""

    def send(self, array: np.ndarray) -> Array: ...

    def fetch(self, array: Array) -> np.ndarray:
        """Any thread may call it."""

    def add_product(self, total: Array, values: Array, weights: Array) -> None: ...

    def join(self, arrays: Sequence[Array], axis: int) -> Array:
        """A new array, also of one."""

    def take(self, array: Array, indexes: np.ndarray, axis: int) -> Array: ...

    def turn(self, array: Array, axes: Sequence[int]) -> Array:
        """As `numpy.transpose`."""

    def cast(self, array: Array, like: Array) -> Array: ...

    def argmax(self, scores: Array) -> Array:
        """Along the first axis. The first of equals wins."""


class Spool:
    """Arrays that wait on the device. Beyond its room, those needed last wait in files."""

    def __init__(self, device: Device, folder: Callable[[], str], scratch: str | None) -> None:
        self._device, self._folder, self._scratch = device, folder, scratch
        self._held: dict[Hashable, tuple[Due, Array]] = {}
        self._files: dict[Hashable, str] = {}
        self._bytes = 0

    def put(self, key: Hashable, array: Array, due: Due) -> None:
        self._held[key] = due, array
        self._bytes += array.nbytes
        while self._bytes > self._device.room:
            last = max(self._held, key=lambda own: self._held[own][0])
            with needing_room(self._scratch):
                descriptor, path = tempfile.mkstemp(dir=self._folder())
                with open(descriptor, "wb") as file:
                    # Given a real file, NumPy would drop the cause of a failed write.
                    stream = types.SimpleNamespace(write=file.write)
                    np.lib.format.write_array(stream, self._device.fetch(self.take(last)))
            self._files[last] = path

    def take(self, key: Hashable) -> Array | None:
        if key in self._files:
            return self._device.send(_loaded(self._files.pop(key)))
        _, array = self._held.pop(key, (None, None))
        self._bytes -= 0 if array is None else array.nbytes
        return array

    def hand_over(self, key: Hashable) -> Callable[[], np.ndarray]:
        """Take an array out, for another thread to fetch."""
        if key in self._files:
            return functools.partial(_loaded, self._files.pop(key))
        return functools.partial(self._device.fetch, self.take(key))


@contextlib.contextmanager
def spool(device: Device, scratch: str | None) -> Iterator[Spool]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def folder() -> str:
            return stack.enter_context(tempfile.TemporaryDirectory("", "chunkify-", scratch))

        yield Spool(device, folder, scratch)


def _loaded(path: str) -> np.ndarray:
    array = np.load(path)
    os.unlink(path)
    return array
