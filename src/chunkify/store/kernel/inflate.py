"""Check and decompress one stored chunk. Lengths in a frame are checked after its checksum."""

from typing import Any

import numpy as np

from chunkify.native.calls import Calls
from chunkify.native.jit import lean_jit
from chunkify.native.memory import address_of, call_int, call_long, copy, peek8, peek32, peek64
from chunkify.store.format.frames import HEADER_BYTES, LZ4, SHUFFLED, SPLIT_FROM, UNSPLIT, ZSTD
from chunkify.store.kernel.decompress import decompress
from chunkify.store.kernel.status import CHECKSUM, MALFORMED, OK


@lean_jit
def inflate(
    calls: Calls, progress: Any, frame: int, length: int, count: int, itemsize: int, keep_at: int
) -> int:
    """Check a stored chunk, decompress it, and note in `progress.planes` where each byte plane is.

    A raw plane stays where it is, in the frame, unless the chunk is to be kept at an address.
    """
    target = keep_at if keep_at else progress.decoded
    end, nbytes = length - 4, count * itemsize
    if call_int(calls.crc32c_value, frame, end) & 0xFFFFFFFF != peek32(frame + end):
        return CHECKSUM
    compressor, split = peek8(frame + 2) >> 5, count >= SPLIT_FROM
    flags = compressor << 5 | SHUFFLED | (0 if split else UNSPLIT)
    # Blosc's header: versions, flags and item size; two sizes; the length; the block's start.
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
        if stored == size and keep_at:
            copy(place, source, size)
        elif stored == size:
            place = source
        elif compressor == LZ4 and calls.LZ4_decompress_safe:
            got = call_int(calls.LZ4_decompress_safe, source, place, stored, size)
        elif compressor == LZ4:
            got = decompress(source, place, stored, size)
        else:
            got = _unzstd(calls, progress, source, stored, place, size)
        if got != size:
            return MALFORMED
        for byte in range(1 if split else itemsize):
            progress.planes[stream + byte] = place + byte * count
        at += 4 + stored
    return OK


@lean_jit
def _unzstd(calls: Calls, progress: Any, source: int, stored: int, place: int, size: int) -> int:
    if not progress.zstd_context and calls.ZSTD_createDCtx:
        progress.zstd_context = call_long(calls.ZSTD_createDCtx)
    if not progress.zstd_context:
        return -1
    return call_long(calls.ZSTD_decompressDCtx, progress.zstd_context, place, size, source, stored)


@lean_jit
def free_context(calls: Calls, progress: Any) -> None:
    if progress.zstd_context:
        call_long(calls.ZSTD_freeDCtx, progress.zstd_context)
    progress.zstd_context = 0


@lean_jit
def inflate_one(calls: Calls, frame: np.ndarray, out: np.ndarray, progress: np.ndarray) -> int:
    """Decode one stored chunk into `(itemsize, values)` planes, for the self-test."""
    itemsize, count = out.shape
    source, target = address_of(frame), address_of(out)
    status = inflate(calls, progress[0], source, frame.size, count, itemsize, target)
    free_context(calls, progress[0])
    return status
