"""A checksummed container of named arrays, for the index and for statistics."""

import itertools
import json
import math
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

_HEAD = struct.Struct("<4sII")
_MAGIC = b"CKPK"
_COMPRESS_FROM = 1024


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    table, parts = [], []
    for name, array in arrays.items():
        data = array.tobytes()
        deflated = len(data) >= _COMPRESS_FROM
        parts.append(zlib.compress(data, 1) if deflated else data)
        table.append([name, array.dtype.str, array.shape, len(parts[-1]), deflated])
    header = json.dumps(table, separators=(",", ":")).encode()
    body = header + b"".join(parts)
    return _HEAD.pack(_MAGIC, zlib.crc32(body), len(header)) + body


class Packed(Mapping[str, np.ndarray]):
    """The arrays that `pack` wrote, each inflated when first used. Damage is a ValueError."""

    def __init__(self, data: bytes) -> None:
        body = memoryview(data)[_HEAD.size :]
        magic, checksum, at = _HEAD.unpack_from(data.ljust(_HEAD.size))
        if magic != _MAGIC or checksum != zlib.crc32(body):
            raise ValueError("its checksum does not match")
        self._parts = {}
        self._arrays: dict[str, np.ndarray] = {}
        for name, dtype, shape, length, deflated in json.loads(bytes(body[:at])):
            self._parts[name] = dtype, shape, body[at : at + length], deflated
            at += length

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            dtype, shape, data, deflated = self._parts[name]
            raw = zlib.decompress(data) if deflated else bytes(data)
            self._arrays[name] = np.frombuffer(raw, dtype).reshape(shape)
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def held_bytes(self) -> int:
        """Return the memory that this takes once every array is inflated."""
        return sum(
            len(data) + np.dtype(dtype).itemsize * math.prod(shape)
            for dtype, shape, data, _ in self._parts.values()
        )

    def item(self, name: str, number: int) -> np.ndarray:
        """Return one of the items that `ragged` joined."""
        bounds = self[f"{name}/bounds"]
        return self[name][bounds[number] : bounds[number + 1]]

    def items_of(self, name: str) -> list[bytes]:
        """Return all the byte strings that `ragged` joined."""
        data, bounds = self[name].tobytes(), self[f"{name}/bounds"].tolist()
        return [data[a:b] for a, b in itertools.pairwise(bounds)]


def ragged(name: str, items: Sequence[bytes] | Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Pack items of different lengths as two arrays: all of them joined, and their bounds."""
    arrays = [np.frombuffer(item, np.uint8) if isinstance(item, bytes) else item for item in items]
    bounds = np.cumsum([0, *map(len, items)], dtype=np.int64)
    joined = np.concatenate(arrays) if arrays else np.empty(0, np.uint8)
    return {name: joined, f"{name}/bounds": bounds}
