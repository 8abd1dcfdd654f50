"""Fetch and decode the pictures that windows need, in a store of JPEGs."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chunkify.files.jpeg import WHOLE, Jpeg, Part
from chunkify.runtime.sizes import MIB
from chunkify.store.format import frames
from chunkify.store.format.index import Index
from chunkify.store.kernel.tables import PICTURE
from chunkify.store.read.fetch import fetch
from chunkify.store.read.open_shards import ShardFailure, open_shards

_NEAR_BYTES, _FAR_BYTES = 2 * MIB, 64 * MIB
"""The decoded bytes in a group. A local group fits the cache, and a remote one saves requests."""
_NEAR_WINDOWS = 12  # The JPEG files of this many windows also stay in the processor's cache.
_Key = tuple[int, Part]
"""A case, and what is needed of its pictures."""


class Group(NamedTuple):
    """Some of the windows of a read, with their pictures."""

    rows: slice
    pictures: Sequence[dict[int, np.ndarray]] = ()
    """For each window, by field: `(channels, rows, columns)`."""

    def table(self, fields: int) -> np.ndarray:
        """Describe the pictures to the kernel. This group keeps them alive."""
        table = np.zeros((len(self.pictures), fields), PICTURE)
        for row, by_field in enumerate(self.pictures):
            for field, pixels in by_field.items():
                table[row, field] = pixels.ctypes.data, pixels.strides, pixels.shape[1:]
        return table


def stored_jpegs(index: Index, field: int, cases: np.ndarray) -> list[Jpeg]:
    """Read and check a field's JPEG for each of some cases."""
    shards = open_shards(index)
    found: list[Jpeg] = []
    lengths_and_turns = index.jpegs(index.schema.fields[field])[cases].tolist()

    def read() -> None:
        pieces, counts = shards.jpeg_pieces(index, field, cases)
        fetched = fetch(shards, pieces)
        sizes = pieces["edges"][:, -1].tolist()
        decoded = []
        for at, length in enumerate(pieces["length"].tolist()):
            try:
                decoded.append(frames.decode_bytes(fetched.frame(at, length), sizes[at]))
            except ValueError as error:
                raise ShardFailure(pieces["shard"][at], pieces["case"][at], error) from None
        chunks = iter(decoded)
        found[:] = []
        for count, (length, turn) in zip(counts, lengths_and_turns, strict=True):
            *whole, last = itertools.islice(chunks, count)
            found.append(Jpeg(b"".join([*whole, last[: length - len(last) * len(whole)]]), turn))

    shards.run(index, read)
    return found


class Pictures:
    """Decodes some fields' JPEGs. The last case is kept, as windows often come case by case."""

    def __init__(self, index: Index, fields: Sequence[int]) -> None:
        self._index = index
        self._fields = sorted(set(filter(index.schema.holds_jpegs, fields)))
        self._channels = {n: len(index.schema.fields[n].channels) for n in self._fields}
        self._threads = threading.local()
        self._last: tuple[_Key, dict[int, np.ndarray]] = (-1, WHOLE), {}

    def __bool__(self) -> bool:
        return bool(self._fields)

    def groups(self, cases: np.ndarray, parts: Sequence[Part] | None = None) -> Iterator[Group]:
        """Cut windows into groups whose decoded pictures take little memory.

        With `parts`, each group overwrites the memory of the one before, which avoids page faults.
        """
        if not self or not len(cases):
            yield Group(slice(0, len(cases)))
            return
        keys = list(zip(cases.tolist(), parts or [WHOLE] * len(cases), strict=True))
        fetched_at_once = _NEAR_WINDOWS if self._index.is_near else len(keys)
        for start in range(0, len(keys), fetched_at_once):
            yield from self._fetch_and_decode(
                keys[start : start + fetched_at_once], start, self._room() if parts else None
            )

    def _room(self) -> np.ndarray:
        if not hasattr(self._threads, "room"):
            self._threads.room = np.empty(2 * _NEAR_BYTES, np.uint8)
        return self._threads.room

    def _fetch_and_decode(
        self, keys: list[_Key], first: int, room: np.ndarray | None
    ) -> Iterator[Group]:
        kept = dict([self._last])
        needed = sorted({case for case, part in keys if (case, part) not in kept})
        jpegs = {
            field: dict(
                zip(needed, stored_jpegs(self._index, field, np.array(needed)), strict=True)
            )
            for field in (self._fields if needed else ())
        }
        pictures: list[dict[int, np.ndarray]] = []
        size = 0
        for (case, part), windows in itertools.groupby(keys):
            if size >= (_NEAR_BYTES if self._index.is_near else _FAR_BYTES):
                yield Group(slice(first, first + len(pictures)), pictures)
                first = first + len(pictures)
                pictures = []
                size = 0
            by_field = dict(kept.get((case, part), {}))
            for field in () if by_field else self._fields:
                free_room = None if room is None else room[size:]
                by_field[field] = jpegs[field][case].pixels(self._channels[field], part, free_room)
                size += by_field[field].size
            if room is None:
                self._last = (case, part), by_field
            pictures += [by_field for _ in windows]
        yield Group(slice(first, first + len(pictures)), pictures)
