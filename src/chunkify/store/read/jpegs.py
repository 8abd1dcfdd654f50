"""Fetch and decode the pictures that windows need, in a store of JPEGs."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chunkify.files.jpeg import Jpeg
from chunkify.runtime.sizes import MIB
from chunkify.store.format import frames
from chunkify.store.format.index import Index
from chunkify.store.kernel.tables import PICTURE
from chunkify.store.read.fetch import fetch
from chunkify.store.read.open_shards import ShardFailure, open_shards

_NEAR_BYTES, _FAR_BYTES = 2 * MIB, 64 * MIB
"""How much is decoded for one call: what stays in the cache, or what makes requests few."""
_BYTE = np.dtype(np.uint8)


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
    details = index.jpegs(index.schema.fields[field])[cases].tolist()

    def read() -> None:
        pieces, counts = shards.jpeg_pieces(index, field, cases)
        fetched, sizes = fetch(shards, pieces), pieces["edges"][:, -1].tolist()
        parts = []
        for at, length in enumerate(pieces["length"].tolist()):
            try:
                parts.append(frames.decode(fetched.frame(at, length), _BYTE, sizes[at]).data)
            except ValueError as error:
                raise ShardFailure(pieces["shard"][at], pieces["case"][at], error) from None
        chunks = iter(parts)
        found[:] = (
            Jpeg(b"".join(itertools.islice(chunks, count))[:length], turn)
            for count, (length, turn) in zip(counts, details, strict=True)
        )

    shards.run(index, read)
    return found


class Pictures:
    """Decodes some fields' JPEGs. The last case is kept, as windows often come case by case."""

    def __init__(self, index: Index, fields: Sequence[int]) -> None:
        self._index, self._fields = index, sorted(set(filter(index.schema.holds_jpegs, fields)))
        self._channels = {n: len(index.schema.fields[n].channels) for n in self._fields}
        self._last: tuple[tuple[int, int], dict[int, np.ndarray]] = (-1, 1), {}

    def __bool__(self) -> bool:
        return bool(self._fields)

    def groups(self, cases: np.ndarray, shrinks: np.ndarray | None = None) -> Iterator[Group]:
        """Cut windows into groups whose pictures take little memory. `shrinks` are 1, 2, 4 or 8."""
        if not self or not len(cases):
            yield Group(slice(0, len(cases)))
            return
        shrinks = np.ones(len(cases), np.int64) if shrinks is None else shrinks
        keys = list(zip(cases.tolist(), shrinks.tolist(), strict=True))
        decoded = dict([self._last])
        needed = np.unique(
            [case for case, shrink in keys if (case, shrink) not in decoded] or cases[:0]
        )
        fetched = {n: stored_jpegs(self._index, n, needed) for n in self._fields if len(needed)}
        places = {case: at for at, case in enumerate(needed.tolist())}
        kept, first, size = dict(decoded), 0, 0
        for row, (case, shrink) in enumerate(keys):
            if (case, shrink) not in decoded:
                decoded[case, shrink] = {
                    field: jpegs[places[case]].pixels(self._channels[field], shrink)
                    for field, jpegs in fetched.items()
                }
                size += sum(pixels.size for pixels in decoded[case, shrink].values())
            is_full = size >= (_NEAR_BYTES if self._index.is_near else _FAR_BYTES)
            if keys[row + 1 : row + 2] != [keys[row]] and (is_full or row + 1 == len(keys)):
                self._last = keys[row], decoded[keys[row]]
                yield Group(slice(first, row + 1), [decoded[key] for key in keys[first : row + 1]])
                decoded, first, size = dict(kept), row + 1, 0
