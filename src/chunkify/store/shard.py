"""A shard file: chunks, statistics, a record that says what the shard is, and Zarr's index."""

import math
import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from chunkify.errors import DamagedStoreError, StoreError, advice_for
from chunkify.geometry import Shape, box_at, box_shape, box_start, tiles, whole
from chunkify.store import frames
from chunkify.store.schema import Array
from chunkify.store.storage import Storage

ABSENT = np.uint64(2**64 - 1)
_MAGIC = b"chunkify"
_RECORD = struct.Struct("<8s16sQIII")  # Magic, identity, statistics (2), constants, blank slots.
_RECORD_BYTES = _RECORD.size + 4
_MAX_CONSTANTS = 256


@dataclass(frozen=True)
class Encoded:
    """The chunks of a slab, in C order. A constant chunk has length 0, and its value's bits."""

    data: memoryview
    lengths: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Tail:
    """The checked end of a shard file."""

    entries: np.ndarray
    """`(offset, length)` for each chunk."""
    constants: np.ndarray
    """`(offset, value's bits)` for each stored chunk that holds a single value."""
    statistics: tuple[int, int]
    blanks: int
    """How many cases of a stack were left out of this shard."""
    size: int
    seal: tuple[int, int]
    """The offset and value of eight bytes of the identity, for a quick check on later reads."""


class ShardWriter:
    """Appends chunks to an open file, in any order. Equal constant chunks share their bytes."""

    def __init__(self, file: BinaryIO, array: Array, shard: int, codec: str) -> None:
        self._file, self._array, self._shard, self._codec = file, array, shard, codec
        self._entries = np.full((*array.chunk_grid, 2), ABSENT, "<u8")
        self._constants: dict[int, tuple[int, int]] = {}
        self._end = 0

    def add(self, slot: int, start: Shape, data: np.ndarray) -> None:
        """Encode `(channels, *spatial)` values that begin on a chunk's corner."""
        chunks, unit = self._array.chunks, self._array.unit
        data = np.ascontiguousarray(data, self._array.dtype)
        encoded = _encode(data, chunks, self._codec)
        entries = np.empty((len(encoded.lengths), 2), np.uint64)
        entries[:, 1] = encoded.lengths
        entries[:, 0] = self._append(encoded.data) + np.cumsum(encoded.lengths) - encoded.lengths
        constant = encoded.lengths == 0
        values, which = np.unique(encoded.values[constant], return_inverse=True)
        if len(values):
            entries[constant] = np.array([self._constant(int(v)) for v in values], np.uint64)[which]
        counts = [-(-n // edge) for n, edge in zip(data.shape, chunks, strict=True)]
        corner = (0, *np.subtract(start, box_start(unit.box(self._shard))) // chunks[1:])
        place = box_at(corner, counts)
        self._entries[slot % unit.layout.depth][place] = entries.reshape(*counts, 2)

    def finish(self, statistics: bytes, blanks: int) -> None:
        listed = list(self._constants.items())[:_MAX_CONSTANTS]
        constants = np.array([(offset, value) for value, (offset, _) in listed], "<u8").tobytes()
        record = constants + _RECORD.pack(
            _MAGIC,
            self._array.identity(self._shard),
            self._append(statistics),
            len(statistics),
            len(listed),
            blanks,
        )
        index = self._entries.tobytes()
        self._append(record + frames.checksum(record) + index + frames.checksum(index))

    def _constant(self, bits: int) -> tuple[int, int]:
        if bits not in self._constants:
            chunk = np.full(self._array.chunks, bits, f"<u{self._array.dtype.itemsize}")
            frame = frames.encode(chunk, self._codec)
            self._constants[bits] = self._append(frame), len(frame)
        return self._constants[bits]

    def _append(self, data: bytes | memoryview) -> int:
        self._file.write(data)
        self._end += len(data)
        return self._end - len(data)


def damaged(storage: Storage, key: str, cause: object, what: str = "") -> DamagedStoreError:
    """The error for a file of a store. `what` names the cases that the file holds."""
    if isinstance(cause, FileNotFoundError):
        cause = "the file is missing"
    return DamagedStoreError(
        f"{storage.url}/{key}{f' ({what})' if what else ''} is damaged: {cause}. Run the convert "
        "command that made the store with --repair, or open the store again if it was replaced."
    )


def unreadable(storage: Storage, key: str, error: OSError, what: str = "") -> StoreError:
    """The error for a file that the system does not let us read, though it may be sound."""
    advice = advice_for(error, "Check the file's permissions and the disk.")
    cases = f" ({what})" if what else ""
    return StoreError(
        f"Cannot read {storage.url}/{key}{cases}: {error.strerror or error}. {advice}"
    )


def read_tail(storage: Storage, array: Array, shard: int) -> Tail:
    """Read and check a shard's record and index. Damage is a ValueError."""
    key, index_bytes = array.key(shard), 16 * math.prod(array.chunk_grid) + 4
    size = storage.size(key)
    length = min(size, index_bytes + _RECORD_BYTES + 16 * _MAX_CONSTANTS)
    [tail] = storage.read_ranges([(key, size - length, length)])
    index, at = tail[-index_bytes:-4], length - index_bytes - _RECORD_BYTES
    if at < 0 or len(tail) != length or frames.checksum(index) != tail[-4:]:
        raise ValueError("it is truncated, or its index is corrupt")
    magic, identity, offset, extent, count, blanks = _RECORD.unpack_from(tail, at)
    first, last = at - 16 * count, at + _RECORD.size
    if first < 0 or magic != _MAGIC or frames.checksum(tail[first:last]) != tail[last : last + 4]:
        raise ValueError("its record is corrupt")
    if identity != array.identity(shard):
        raise ValueError("it is another shard, swapped in or left from other sources")
    entries = np.frombuffer(index, "<u8").reshape(-1, 2)
    starts, lengths = entries[(entries != ABSENT).any(axis=1)].T
    longest = math.prod(array.chunks) * array.dtype.itemsize + frames.OVERHEAD
    sound = (lengths > frames.HEADER_BYTES + 8) & (lengths <= longest) & (starts < offset)
    if offset + extent > min(size, 2**32) or not (sound & (starts + lengths <= offset)).all():
        raise ValueError("its index points outside its chunks")
    constants = np.frombuffer(tail[first:at], "<u8").reshape(-1, 2)
    seal = size - length + at + len(_MAGIC), int.from_bytes(identity[:8], "little", signed=True)
    return Tail(entries, constants, (offset, extent), blanks, size, seal)


def _encode(data: np.ndarray, chunks: Shape, codec: str) -> Encoded:
    from chunkify.store.kernel import binding

    if calls := binding.native_calls():
        from chunkify.store.kernel.encode import encode_slab

        return Encoded(*encode_slab(data, chunks, codec, calls))
    bits = data.view(f"<u{data.itemsize}")
    parts, values = [], []
    for box in tiles(whole(data.shape), chunks):
        first = bits[box_start(box)]
        chunk = np.full(chunks, first)
        chunk[whole(box_shape(box))] = bits[box]
        parts.append(b"" if (chunk == first).all() else frames.encode(chunk, codec))
        values.append(first)
    lengths = np.array([len(part) for part in parts])
    return Encoded(memoryview(b"".join(parts)), lengths, np.array(values, np.uint64))
