"""The copies that a cache keeps of one revision's files."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from chunkify.numeric.digests import digest
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import cached_property
from chunkify.store.format.shard import MISSING, ShardFooter, read_footer, unreadable
from chunkify.store.format.units import PRIVATE, Array
from chunkify.store.storage.base import Data, Range, Storage
from chunkify.store.storage.cache import DiskCache

T = TypeVar("T")

_PART_BYTES, _PARTS_AT_ONCE = 4 * MIB, 4
_KEY_DIGITS = 16


class CacheUse(NamedTuple):
    """A cache, and the identity of the store that uses it."""

    cache: DiskCache
    birth: str
    """Distinguishes the store from a later one at the same URL, even if their files look alike."""

    @classmethod
    def of(cls, cache: DiskCache, storage: Storage) -> CacheUse:
        try:
            return cls(cache, storage.version(f"{PRIVATE}/zarr.json"))  # No update writes it.
        except FileNotFoundError:
            return cls(cache, storage.version("zarr.json"))


class Copies:
    """The cached files of a store.

    A file's name ends with its unit's edition, which is a digest of the unit's identity. So a copy
    stays valid when other units are updated.
    """

    def __init__(
        self,
        storage: Storage,
        use: CacheUse,
        revision: str,
        count_units: Callable[[], int],
        unit_identity: Callable[[int], tuple[object, ...]],
    ) -> None:
        self._storage = storage
        self.use = use
        self.cache = use.cache
        self._revision = revision
        self._count_units = count_units
        self._unit_identity = unit_identity
        self._edition = functools.cache(self._find_edition)

    def small_file(self, unit: int | None, key: str, parse: Callable[[bytes], T]) -> T:
        """Read a unit's samples file through the cache, or the index if `unit` is None."""
        read = functools.partial(self._storage.read, key)
        is_wanted = None if unit is None else self._is_current  # `_is_current` needs the index.
        return self.cache.through(self.name(unit, key), read, parse, is_wanted)

    def shard(self, unit: int, array: Array, shard: int) -> ShardFooter | None:
        """Return the footer of a shard's copy, made now if there is room. None without a copy.

        Damage in the store itself is a ValueError.
        """
        name = self.name(unit, array.key(shard))
        if self.cache.has(name) and (footer := self._checked_footer(name, array, shard)):
            return footer
        if self.cache.add(name, lambda: self._download(array, shard), self._is_current):
            return self._checked_footer(name, array, shard)
        return None

    def name(self, unit: int | None, key: str) -> str:
        return digest(key)[:_KEY_DIGITS] + self._edition(unit)

    def _checked_footer(self, name: str, array: Array, shard: int) -> ShardFooter | None:
        try:
            return read_footer(self.cache.files, array, shard, name)
        except (OSError, ValueError):
            self.cache.discard(name)
            return None

    def _download(self, array: Array, shard: int) -> tuple[int, Iterator[Data]]:
        key = array.key(shard)
        with self._reading(key):
            footer = read_footer(self._storage, array, shard)
        return footer.size, self._parts(key, footer)

    def _parts(self, key: str, footer: ShardFooter) -> Iterator[Data]:
        ranges = [
            (key, at, min(_PART_BYTES, footer.size - at))
            for at in range(0, footer.size, _PART_BYTES)
        ]
        for first in range(0, len(ranges), _PARTS_AT_ONCE):
            yield from self._read(ranges[first : first + _PARTS_AT_ONCE])
        # Parts of a file that took this one's place meanwhile would pass their own checksums.
        offset, seal = footer.seal
        if self._read([(key, offset, 8)]) != [np.int64(seal).tobytes()]:
            raise ValueError("it was replaced while it was read")

    def _read(self, ranges: list[Range]) -> Sequence[Data]:
        with self._reading(ranges[0][0]):
            parts = self._storage.read_ranges(ranges)
        if list(map(len, parts)) != [length for _, _, length in ranges]:
            raise ValueError("it is truncated")
        return parts

    @contextlib.contextmanager
    def _reading(self, key: str) -> Iterator[None]:
        """Convert the store's OSError, which the cache would take for one of its own."""
        try:
            yield
        except FileNotFoundError:
            raise ValueError(MISSING) from None
        except OSError as error:
            raise unreadable(self._storage, key, error) from error

    def _find_edition(self, unit: int | None) -> str:
        if unit is None:
            return digest(self._storage.url, self._revision)
        return digest(self._storage.url, self.use.birth, *self._unit_identity(unit))

    @cached_property
    def _editions(self) -> set[str]:
        return set(map(self._edition, (None, *range(self._count_units()))))

    def _is_current(self, name: str) -> bool:
        return name[_KEY_DIGITS:] in self._editions
