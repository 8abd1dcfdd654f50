"""Hold arrays on the model's device until they are needed, and spill the excess to files."""

import contextlib
import functools
import os
import tempfile
import types
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from chunkify.files.temporary import needing_room
from chunkify.prediction.device import Array, Device

_Due = tuple[float, ...]
"""When an array is needed next. Later is greater."""


class Spool:
    """Holds arrays on the device. When it is full, those needed last are moved to files."""

    def __init__(self, device: Device, folder: Callable[[], str], scratch: str | None) -> None:
        self._device, self._folder, self._scratch = device, folder, scratch
        self._held: dict[Hashable, tuple[_Due, Array]] = {}
        self._files: dict[Hashable, str] = {}
        self._bytes = 0

    def put(self, key: Hashable, array: Array, due: _Due) -> None:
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
    """Open a spool. Its folder is made in `scratch` on the first spill, and removed at the end."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def folder() -> str:
            return stack.enter_context(tempfile.TemporaryDirectory("", "chunkify-", scratch))

        yield Spool(device, folder, scratch)


def _load_and_delete(path: str) -> np.ndarray:
    array = np.load(path)
    os.unlink(path)
    return array
