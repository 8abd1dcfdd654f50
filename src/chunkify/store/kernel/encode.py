"""Encode a slab into chunks: gather, shuffle, compress and checksum, without the GIL."""

import math

import numpy as np

from chunkify.geometry.boxes import Shape, ceil_div
from chunkify.native.calls import Calls
from chunkify.native.jit import jit
from chunkify.native.memory import address_of, call_int, call_long, copy, peek8, poke8, poke32
from chunkify.store.format import frames
from chunkify.store.format.frames import (
    HEADER_BYTES,
    LZ4_KEEP,
    SHUFFLED,
    SPLIT_FROM,
    UNSPLIT,
    ZSTD,
    ZSTD_LEVEL,
)
from chunkify.store.kernel.compress import TABLE_SLOTS, compress


def encode_slab(
    data: np.ndarray, chunks: Shape, codec: str, calls: Calls
) -> tuple[memoryview, np.ndarray, np.ndarray]:
    """Encode a C-contiguous `(channels, *spatial)` array into chunks.

    Return their bytes, their lengths and their values. Only a constant chunk, whose length is 0,
    has a value.
    """
    if not data.flags.c_contiguous or data.ndim != len(chunks):
        raise ValueError("the slab must be contiguous, with one axis for each edge of a chunk")
    ones = (1,) * (4 - data.ndim)
    count = math.prod(ceil_div(n, edge) for n, edge in zip(data.shape, chunks, strict=True))
    size = math.prod(chunks) * data.itemsize
    out = np.empty(count * (size + frames.OVERHEAD) + size // 64 + 1024, np.uint8)
    lengths, values = np.zeros(count, np.int64), np.zeros(count, np.uint64)
    shapes = ones + data.shape, ones + tuple(map(int, chunks))
    compressor = frames.COMPRESSORS[codec]
    end = _encode(calls, data.ctypes.data, *shapes, data.itemsize, compressor, out, lengths, values)
    return out.data[:end], lengths, values


@jit
def _encode(
    calls: Calls,
    address: int,
    shape: Shape,
    chunks: Shape,
    itemsize: int,
    compressor: int,
    out: np.ndarray,
    lengths: np.ndarray,
    values: np.ndarray,
) -> int:
    count = chunks[0] * chunks[1] * chunks[2] * chunks[3]
    gathered, shuffled = np.empty(count * itemsize, np.uint8), np.empty(count * itemsize, np.uint8)
    raw = address_of(gathered)
    context = call_long(calls.ZSTD_createCCtx) if compressor == ZSTD else 0
    table, number, end = np.zeros(TABLE_SLOTS, np.int32), 0, 0
    for c in range(0, shape[0], chunks[0]):
        for z in range(0, shape[1], chunks[1]):
            for y in range(0, shape[2], chunks[2]):
                for x in range(0, shape[3], chunks[3]):
                    _gather(address, shape, (c, z, y, x), chunks, itemsize, raw)
                    # A chunk is constant if it equals itself moved by one value.
                    if call_int(calls.memcmp, raw, raw + itemsize, (count - 1) * itemsize):
                        _shuffle(gathered, shuffled, itemsize)
                        table_base = 1 + number * shuffled.size
                        size = _frame(
                            calls,
                            context,
                            table,
                            table_base,
                            shuffled,
                            itemsize,
                            compressor,
                            out[end:],
                        )
                        lengths[number] = size
                        end += size
                    else:
                        copy(address_of(values) + 8 * number, raw, itemsize)
                    number += 1
    if context:
        call_long(calls.ZSTD_freeCCtx, context)
    return end


@jit
def _gather(address: int, shape: Shape, at: Shape, chunks: Shape, itemsize: int, raw: int) -> None:
    """Copy one chunk out of the slab. Past the slab's edge it repeats its first value."""
    nc, nz = min(chunks[0], shape[0] - at[0]), min(chunks[1], shape[1] - at[1])
    ny, nx = min(chunks[2], shape[2] - at[2]), min(chunks[3], shape[3] - at[3])
    first = (
        address + (((at[0] * shape[1] + at[1]) * shape[2] + at[2]) * shape[3] + at[3]) * itemsize
    )
    total = chunks[0] * chunks[1] * chunks[2] * chunks[3] * itemsize
    if nc * nz * ny * nx * itemsize < total:
        copy(raw, first, itemsize)
        done = itemsize
        while done < total:
            copy(raw + done, raw, min(done, total - done))
            done *= 2
    for c in range(nc):
        for z in range(nz):
            for y in range(ny):
                source = first + ((c * shape[1] + z) * shape[2] + y) * shape[3] * itemsize
                target = raw + ((c * chunks[1] + z) * chunks[2] + y) * chunks[3] * itemsize
                copy(target, source, nx * itemsize)


@jit
def _shuffle(gathered: np.ndarray, shuffled: np.ndarray, itemsize: int) -> None:
    """Put each value's first bytes together, then its second bytes, and so on."""
    count = gathered.size // itemsize
    for byte in range(itemsize):
        source, target = (
            address_of(gathered),
            address_of(shuffled) + byte * count,
        )
        if itemsize == 2:  # Constant widths let the compiler use vector instructions.
            halves, plane = gathered.view(np.uint16), shuffled[byte * count :]
            for i in range(count):
                plane[i] = halves[i] >> np.uint16(8 * byte)
        elif itemsize == 4:
            words, plane = gathered.view(np.uint32), shuffled[byte * count :]
            for i in range(count):
                plane[i] = words[i] >> np.uint32(8 * byte)
        elif itemsize == 1:
            copy(target, source, count)
        else:
            for i in range(count):
                poke8(target + i, peek8(source + i * itemsize + byte))


@jit
def _frame(
    calls: Calls,
    context: int,
    table: np.ndarray,
    table_base: int,
    shuffled: np.ndarray,
    itemsize: int,
    compressor: int,
    room: np.ndarray,
) -> int:
    """Write a frame as `frames.encode` does, and return its length."""
    planes, out = address_of(shuffled), address_of(room)
    count = shuffled.size // itemsize
    streams = itemsize if count >= SPLIT_FROM else 1
    size, end = shuffled.size // streams, HEADER_BYTES
    for stream in range(streams):
        source, target, space = planes + stream * size, out + end + 4, room.size - end - 4
        if compressor != ZSTD:
            most = int(size * LZ4_KEEP)
            length = compress(source, size, target, most, table, table_base + stream * size)
        elif context:
            length = call_long(
                calls.ZSTD_compressCCtx, context, target, space, source, size, ZSTD_LEVEL
            )
        else:
            length = 0
        if not 0 < length < size:
            length = size
            copy(target, source, size)
        poke32(out + end, length)
        end += 4 + length
    flags = compressor << 5 | SHUFFLED | (0 if count >= SPLIT_FROM else UNSPLIT)
    poke32(out, 2 | 1 << 8 | flags << 16 | itemsize << 24)
    poke32(out + 4, count * itemsize)
    poke32(out + 8, count * itemsize)
    poke32(out + 12, end)
    poke32(out + 16, HEADER_BYTES)
    poke32(out + end, call_int(calls.crc32c_value, out, end))
    return end + 4
