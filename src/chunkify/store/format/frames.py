"""One chunk as bytes, through numcodecs: a Blosc frame of one block, then its CRC32C.

The kernel reads and writes the same frames natively. docs/format.md describes them.
"""

import struct

import google_crc32c
import numpy as np

_HEADER = struct.Struct("<BBBBiiii")
HEADER_BYTES = 20
SHUFFLED, UNSPLIT = 0x01, 0x10
LZ4, ZSTD = 1, 4  # Blosc's numbers, kept in the top three bits of the flags.
COMPRESSORS = {"fast": LZ4, "small": ZSTD}
ZSTD_LEVEL = 7
LZ4_KEEP = 0.92
"""A byte plane that LZ4 shrinks less than this stays raw, which needs no decoding."""
SPLIT_FROM = 128
"""Blosc gives each byte plane its own stream only in chunks of this many values or more."""
OVERHEAD = HEADER_BYTES + 4 * 8 + 4
"""The most that a stored chunk can exceed its raw size."""


def checksum(data: bytes) -> bytes:
    return struct.pack("<I", google_crc32c.value(data))


def encode(chunk: np.ndarray, codec: str) -> bytes:
    from numcodecs import lz4, zstd

    planes = np.ascontiguousarray(chunk.reshape(-1).view(np.uint8).reshape(-1, chunk.itemsize).T)
    split = chunk.size >= SPLIT_FROM
    body = b""
    for plane in planes if split else [planes.reshape(-1)]:
        if codec == "small":
            stream, limit = zstd.compress(plane, ZSTD_LEVEL), plane.size
        else:
            stream, limit = lz4.compress(plane)[4:], plane.size * LZ4_KEEP
        stream = stream if len(stream) < limit else plane.tobytes()
        body += struct.pack("<i", len(stream)) + stream
    flags = COMPRESSORS[codec] << 5 | SHUFFLED | (0 if split else UNSPLIT)
    sizes = chunk.nbytes, chunk.nbytes, HEADER_BYTES + len(body)
    frame = _HEADER.pack(2, 1, flags, chunk.itemsize, *sizes, HEADER_BYTES) + body
    return frame + checksum(frame)


def decode(data: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    """Decode the `count` values of a stored chunk. Raise ValueError if it is damaged."""
    from numcodecs import blosc

    frame = data[:-4]
    if len(frame) <= HEADER_BYTES or checksum(frame) != data[-4:]:
        raise ValueError("a chunk's checksum does not match")
    nbytes = count * dtype.itemsize
    try:
        if _HEADER.unpack_from(frame)[3:] == (dtype.itemsize, nbytes, nbytes, len(frame), 20):
            return np.frombuffer(blosc.decompress(frame), dtype)
    except RuntimeError:
        pass
    raise ValueError("a chunk cannot be decoded")


def decode_bytes(data: bytes, count: int) -> memoryview:
    """Decode a chunk of single bytes. One that did not shrink, as in a JPEG, needs no decoder."""
    if len(data) == HEADER_BYTES + 4 + count + 4 and checksum(data[:-4]) == data[-4:]:
        return memoryview(data)[-4 - count : -4]
    return decode(data, np.dtype(np.uint8), count).data
