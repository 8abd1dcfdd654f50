"""Write one shard file."""

from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from chunkify.geometry.boxes import Shape, box_at, box_shape, box_start, ceil_div, tiles, whole
from chunkify.store.format import frames
from chunkify.store.format.shard import ABSENT, MAGIC, MAX_CONSTANTS, RECORD
from chunkify.store.format.units import Array


@dataclass(frozen=True)
class _Encoded:
    """The chunks of a slab, in C order. A constant chunk has length 0, and its value's bits."""

    data: memoryview
    lengths: np.ndarray
    values: np.ndarray


class ShardWriter:
    """Appends chunks to an open file, in any order. Equal constant chunks share their bytes."""

    def __init__(self, file: BinaryIO, array: Array, shard: int, codec: str) -> None:
        self._file, self._array, self._shard, self._codec = file, array, shard, codec
        self._entries = np.full((*array.chunk_grid, 2), ABSENT, "<u8")
        self._constants: dict[int, tuple[int, int]] = {}
        self._end = 0
        self._corner = box_start(array.unit.box(shard))

    def add(self, slot: int, start: Shape, data: np.ndarray) -> None:
        """Encode `(channels, *spatial)` values that begin on a chunk's corner."""
        chunks, unit = self._array.chunks, self._array.unit
        data = np.ascontiguousarray(data, self._array.dtype)
        encoded = _encode(data, chunks, self._codec)
        entries = np.empty((len(encoded.lengths), 2), np.uint64)
        offsets, lengths = entries.T
        lengths[:] = encoded.lengths
        offsets[:] = self._append(encoded.data) + encoded.lengths.cumsum() - encoded.lengths
        if (constant := encoded.lengths == 0).any():
            values, which = np.unique(encoded.values[constant], return_inverse=True)
            entries[constant] = np.array([self._constant(int(v)) for v in values], np.uint64)[which]
        counts = [ceil_div(n, edge) for n, edge in zip(data.shape, chunks, strict=True)]
        axes = zip(start, self._corner, chunks[1:], strict=True)
        place = box_at((0, *((at - low) // edge for at, low, edge in axes)), counts)
        self._entries[slot % unit.layout.depth][place] = entries.reshape(*counts, 2)

    def add_bytes(self, slot: int, data: bytes) -> None:
        """Write the start of a case's row, as one run of the file. The rest of it reads as 0."""
        [length] = self._array.chunks
        entries = self._entries[slot % self._array.unit.layout.depth]
        for number, start in enumerate(range(0, len(data), length)):
            chunk = np.frombuffer(data[start : start + length].ljust(length, b"\0"), np.uint8)
            frame = frames.encode(chunk, self._codec)
            entries[number] = self._append(frame), len(frame)

    def finish(self, statistics: bytes, blanks: int) -> None:
        """Append the statistics, the shard's record and Zarr's index."""
        listed = list(self._constants.items())[:MAX_CONSTANTS]
        constants = np.array([(offset, value) for value, (offset, _) in listed], "<u8").tobytes()
        record = constants + RECORD.pack(
            MAGIC,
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


def _encode(data: np.ndarray, chunks: Shape, codec: str) -> _Encoded:
    from chunkify.store.kernel import self_test

    if calls := self_test.native_calls(codec):
        from chunkify.store.kernel.encode import encode_slab

        return _Encoded(*encode_slab(data, chunks, codec, calls))
    bits = data.view(f"<u{data.itemsize}")
    parts, values = [], []
    for box in tiles(whole(data.shape), chunks):
        first = bits[box_start(box)]
        chunk = np.full(chunks, first)
        chunk[whole(box_shape(box))] = bits[box]
        parts.append(b"" if (chunk == first).all() else frames.encode(chunk, codec))
        values.append(first)
    lengths = np.array([len(part) for part in parts])
    return _Encoded(memoryview(b"".join(parts)), lengths, np.array(values, np.uint64))
