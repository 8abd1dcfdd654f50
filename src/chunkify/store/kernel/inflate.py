"""Check and decompress one stored chunk. Lengths in a frame are checked after its checksum."""

import numpy as np

from chunkify.native.calls import Calls
from chunkify.native.jit import jit
from chunkify.native.memory import call_int, call_long, copy, peek8, peek32, peek64, poke64
from chunkify.store.format.frames import HEADER_BYTES, LZ4, SHUFFLED, SPLIT_FROM, UNSPLIT, ZSTD
from chunkify.store.kernel.status import CHECKSUM, MALFORMED, OK


@jit
def inflate(
    calls: Calls,
    context: int,
    frame: int,
    length: int,
    count: int,
    itemsize: int,
    target: int,
    planes: int,
    keep: bool,
) -> int:
    """Check a stored chunk, decompress it to `target`, and note where each byte plane is.

    A raw plane stays where it is, in the frame, unless the chunk is to be kept.
    """
    end, nbytes = length - 4, count * itemsize
    if call_int(calls.crc32c_value, frame, end, 0, 0, 0, 0) & 0xFFFFFFFF != peek32(frame + end):
        return CHECKSUM
    compressor, split = peek8(frame + 2) >> 5, count >= SPLIT_FROM
    flags = compressor << 5 | SHUFFLED | (0 if split else UNSPLIT)
    if (
        (compressor != LZ4 and compressor != ZSTD)
        or peek32(frame) != 2 | 1 << 8 | flags << 16 | itemsize << 24
        or peek64(frame + 4) != nbytes | nbytes << 32
        or peek64(frame + 12) != end | HEADER_BYTES << 32
    ):
        return MALFORMED
    size, at = count if split else nbytes, HEADER_BYTES
    for stream in range(itemsize if split else 1):
        if at + 4 > end or at + 4 + peek32(frame + at) > end:
            return MALFORMED
        stored, source, place = peek32(frame + at), frame + at + 4, target + stream * size
        got = size
        if stored == size and keep:
            copy(place, source, size)
        elif stored == size:
            place = source
        elif compressor == LZ4:
            got = call_int(calls.LZ4_decompress_safe, source, place, stored, size, 0, 0)
        else:
            if not peek64(context):
                poke64(context, call_long(calls.ZSTD_createDCtx, 0, 0, 0, 0, 0, 0))
            if not peek64(context):
                return MALFORMED
            got = call_long(
                calls.ZSTD_decompressDCtx, peek64(context), place, size, source, stored, 0
            )
        if got != size:
            return MALFORMED
        for byte in range(1 if split else itemsize):
            poke64(planes + 8 * (stream + byte), place + byte * count)
        at += 4 + stored
    return OK


@jit
def inflate_one(calls: Calls, frame: np.ndarray, out: np.ndarray) -> int:
    """Decode one stored chunk into `(itemsize, values)` planes, for the self-test."""
    words = np.zeros(9, np.int64)
    at, target = np.int64(words.ctypes.data), np.int64(out.ctypes.data)
    source = np.int64(frame.ctypes.data)
    status = inflate(
        calls, at + 64, source, frame.size, out.shape[1], len(out), target, at, out.size > 0
    )
    if words[8]:
        call_long(calls.ZSTD_freeDCtx, words[8], 0, 0, 0, 0, 0)
    return status
