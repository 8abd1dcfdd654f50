"""Recognise the files that a store was made from, without keeping their names."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from chunkify.store.storage.base import Storage


@dataclass(frozen=True, eq=False)
class Inputs:
    """Three digests of each file, so that it is still known after an edit, a move or a copy.

    They are of its path, of its path from the store, and of its size and time.
    """

    digests: np.ndarray
    """Sorted 64-bit numbers."""
    origin: str = os.curdir
    """The relative path from this store to the store that the relative paths were taken from."""

    @classmethod
    def of(cls, paths: Iterable[str], storage: Storage) -> Inputs:
        digests_of = _digester(storage, os.curdir)
        found = [digest for path in paths for digest in digests_of(path)]
        return cls(np.unique(np.array(found, "<u8")))

    def joined(self, other: Inputs) -> Inputs:
        return replace(self, digests=np.union1d(self.digests, other.digests))

    def handed_on(self, source: Storage, derived: Storage) -> Inputs:
        """Return the same files as the inputs of a store that is derived from `source`."""
        if source.local and derived.local:
            origin = os.path.join(os.path.realpath(source.url), self.origin)
            with contextlib.suppress(ValueError):  # Windows has no path between two drives.
                return replace(self, origin=os.path.relpath(origin, os.path.realpath(derived.url)))
        return self

    def includes(self, path: str, storage: Storage) -> bool:
        wanted = np.array([*_digester(storage, self.origin)(path)], "<u8")
        first, last = (np.searchsorted(self.digests, wanted, side) for side in ("left", "right"))
        return bool((first < last).any())


def _digester(storage: Storage, origin: str) -> Callable[[str], Iterator[int]]:
    """Return a function that gives a file's digests. It resolves each folder once."""
    start = os.path.join(os.path.realpath(storage.url), origin)

    @functools.cache
    def spellings(folder: str) -> list[str]:
        real = os.path.realpath(folder)
        if storage.local:
            with contextlib.suppress(ValueError):
                return [real, os.path.relpath(real, start)]
        return [real]

    def digests_of(path: str) -> Iterator[int]:
        folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        yield from (_digest(os.path.join(spelling, name)) for spelling in spellings(folder))
        with contextlib.suppress(OSError):
            status = os.stat(path)
            yield _digest(f"{status.st_size} {status.st_mtime_ns}")

    return digests_of


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(text), digest_size=8).digest())
