"""The planner: chunks and shards from the patch, by a small cost model."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import (
    Patch,
    Shape,
    ceil_div,
    format_shape,
    resolve,
    round_up,
    slab_shape,
)
from chunkify.runtime.sizes import MIB, format_size
from chunkify.store.format.units import Encoding, Layout

ELSEWHERE = np.dtype("u1"), 0, False
"""The entry in `LayoutRequest.fields` for a field that other units hold."""
_MAX_CHUNK_BYTES = 256 * MIB
_MAX_SHARD_BYTES = 2048 * MIB  # Offsets within a shard are kept in 32 bits.
_MAX_SHARD_CHUNKS = 1 << 22
_USUAL_SHARD_BYTES = 192 * MIB
_USUAL_SHARD_CHUNKS = 1 << 18
_STACK_DEPTH = 1024
_JPEG_CHUNK_BYTES = 4 << 10, 64 << 10
_CARRY_BYTES = 256 * MIB  # The most that a row of source tiles may hold in memory.


@dataclass(frozen=True)
class _Costs:
    """Nanoseconds for a decoded byte, a chunk, a read and a row of a chunk, and a size range."""

    byte: float
    chunk: float
    read: float
    row: float
    least: int
    """Below this size a chunk compresses worse, and its index entry begins to count."""
    most: int
    """Above this size a chunk no longer stays in the processor's cache."""


_LOCAL = _Costs(byte=0.22, chunk=250, read=700, row=3, least=4096, most=128 << 10)
_DATES = replace(_LOCAL, row=1)  # Measured on series of ten bands, where narrow chunks do better.
_SMALL = _Costs(byte=0.8, chunk=3000, read=700, row=6, least=32 << 10, most=256 << 10)
_SLOW = _Costs(byte=5, chunk=2000, read=4e6, row=40, least=32 << 10, most=4 * MIB)


class JpegSize(NamedTuple):
    """The bytes of a field's JPEGs. Those that are yet to be encoded can only be estimated."""

    usual: int
    most: int


@dataclass(frozen=True)
class LayoutRequest:
    """All that a layout depends on. Workers and memory are not part of it."""

    shape: Shape
    patch: Patch
    fields: tuple[tuple[np.dtype, int, bool], ...]
    """Each field's type, number of channels, and whether it has a mask; or else `ELSEWHERE`."""
    order: Shape
    """The source's axes from slowest to fastest."""
    block: Shape
    """The source's own tiles."""
    codec: str = "fast"
    slow: bool = False
    chunks: Patch | None = None
    shards: Patch | None = None
    most_voxels: int | None = None
    """The most voxels in a shard, where a shard of the usual size is too much work for one task."""
    filled: float = 1.0
    """In a stack, the share of `shape` that an average case takes."""
    jpegs: tuple[JpegSize | None, ...] = ()
    """The size of each field's JPEGs, or None. It is empty if no field is stored as JPEGs."""
    has_dates: bool = False
    """Whether a stack is of dates, which may be too large for a shard."""

    @property
    def voxel_bytes(self) -> int:
        return sum((dtype.itemsize + masked) * count for dtype, count, masked in self.fields)


@functools.lru_cache(maxsize=4096)
def plan_layout(request: LayoutRequest, stack: int = 0) -> Layout:
    """Plan the layout of one case, or of a stack of `stack` cases."""
    shape = request.shape
    step: Shape = (1,) * len(shape)
    encodings = []
    jpegs = request.jpegs or (None,) * len(request.fields)
    chunks_per_voxel = voxel_bytes = 0.0
    for (dtype, channels, masked), jpeg in zip(request.fields, jpegs, strict=True):
        if (jpeg and not masked) or not channels:
            chunks = (channels or 1, *step)  # A placeholder: no array is cut into these.
        else:
            chunks = _plan_chunks(request, dtype.itemsize, channels, step)
            chunks_per_voxel = max(chunks_per_voxel, channels / math.prod(chunks))
        encodings.append(Encoding(dtype, chunks, masked, jpeg and _jpeg_row(jpeg)))
        step = tuple(map(math.lcm, step, chunks[1:]))
        voxel_bytes += (masked + (0 if jpeg else dtype.itemsize)) * channels * request.filled
        voxel_bytes += jpeg.usual / math.prod(shape) if jpeg else 0
    if not voxel_bytes:
        return Layout(shape, shape, tuple(encodings), max(1, min(stack, _STACK_DEPTH)))
    voxels = int(
        min(_USUAL_SHARD_BYTES / voxel_bytes, _USUAL_SHARD_CHUNKS / (chunks_per_voxel or 1e-9))
    )
    voxels = min(voxels, request.most_voxels or voxels)
    if request.shards:
        shard = _round_up(resolve(request.shards, shape), step)
    elif stack and not (request.has_dates and math.prod(shape) > voxels):
        shard = _round_up(shape, step)
    else:
        shard = _plan_shard(request, step, voxels)
    depth = max(1, min(stack, _STACK_DEPTH, voxels // math.prod(shard)))
    depth = 1 if any(edge < n for edge, n in zip(shard, shape, strict=True)) else depth
    size = math.prod(shard) * request.voxel_bytes
    largest = size - sum(
        math.prod(shard) * field[1] - jpeg.most
        for field, jpeg in zip(request.fields, jpegs, strict=True)
        if jpeg
    )
    depth = max(1, min(depth, _MAX_SHARD_BYTES // largest))
    if size > _MAX_SHARD_BYTES or math.prod(shard) * chunks_per_voxel > _MAX_SHARD_CHUNKS:
        raise UsageError(
            f"A shard of {format_shape(shard)} would hold {format_size(size)} in "
            f"{math.prod(shard) * chunks_per_voxel:,.0f} chunks. The limits are 2 GiB and "
            f"{_MAX_SHARD_CHUNKS:,} chunks: give smaller --shards or other --chunks."
        )
    return Layout(shape, shard, tuple(encodings), depth)


def _jpeg_row(size: JpegSize) -> tuple[int, int]:
    """Return the bytes in a chunk, which is a fraction of a usual JPEG, and in a case's row."""
    least, most = _JPEG_CHUNK_BYTES
    chunk = min(max(1 << size.usual.bit_length() >> 2, least), most)
    return chunk, round_up(size.most, chunk)


def amplification(chunks: Shape, size: Shape, shape: Shape) -> float:
    """Return the bytes decoded for each byte wanted, by a window at a random position."""
    return math.prod(
        _chunks_touched(edge, want, n) * edge / min(want, n)
        for edge, want, n in zip(chunks, size, shape, strict=True)
    )


def _chunks_touched(edge: int, want: int, extent: int) -> float:
    """Return the mean number of chunks along one axis that a window of length `want` touches."""
    across = ceil_div(extent, edge)
    return across if want >= extent else min(across, 1 + (want - 1) / edge)


def _round_up(size: Shape, step: Shape) -> Shape:
    return tuple(round_up(n, edge) for n, edge in zip(size, step, strict=True))


def _edges(want: int, extent: int, step: int) -> list[int]:
    """Return the chunk edges worth trying on one axis, in step with the fields planned before."""
    divisors = {d for n in range(1, math.isqrt(want) + 1) if want % n == 0 for d in (n, want // n)}
    if want >= 32 and not any(8 <= d <= want // 3 for d in divisors):
        divisors |= {ceil_div(want, parts) for parts in range(2, 13)}
    longest = min((edge for edge in divisors if edge >= extent), default=want)
    edges = {edge for edge in divisors if edge <= longest} | {step}
    return sorted(edge for edge in edges if edge % step == 0 or step % edge == 0)


def _plan_chunks(request: LayoutRequest, itemsize: int, channels: int, step: Shape) -> Shape:
    """Return the chunk shape, channels first, that is cheapest to read a patch from."""
    shape, patch = request.shape, resolve(request.patch, request.shape)
    local = _DATES if request.has_dates else _LOCAL
    costs = _SLOW if request.slow else _SMALL if request.codec == "small" else local

    def cost(chunks: Shape) -> float:
        touched = [_chunks_touched(*axis) for axis in zip(chunks[1:], patch, shape, strict=True)]
        count = math.prod(touched) * channels / chunks[0]
        size = math.prod(chunks) * itemsize
        reads = count
        for across, edge, n in reversed(list(zip(touched, chunks[1:], shape, strict=True))):
            reads /= across  # Neighbours along the last axis, and whole rows of them, are one read.
            if across < ceil_div(n, edge):
                break
        rows = math.prod(map(min, patch[:-1], shape[:-1])) * channels * touched[-1]
        time = count * (size * costs.byte + costs.chunk) + reads * costs.read + rows * costs.row
        return time * max(1, costs.least / size, size / costs.most)

    if request.chunks:
        options = [[edge] for edge in resolve(request.chunks, shape)]
    else:
        options = [_edges(*axis) for axis in zip(patch, shape, step, strict=True)]
    best = min(itertools.product(sorted({1, channels}), *options), key=cost)
    if math.prod(best) * itemsize > _MAX_CHUNK_BYTES:
        raise UsageError(
            f"A chunk of {format_shape(best)} is over the limit of 256 MiB. Give smaller --chunks."
        )
    return best


def _plan_shard(request: LayoutRequest, step: Shape, voxels: int) -> Shape:
    """Shape shards as slabs in source order, or as strips if a raster's tile rows do not fit."""
    shape = list(request.shape)
    fastest = request.order[-1]
    tile_rows = math.prod(request.block) // request.block[fastest]
    width = _CARRY_BYTES // (request.voxel_bytes * tile_rows)
    if request.block[fastest] < shape[fastest] > width:
        strips = ceil_div(shape[fastest], max(width, request.block[fastest]))
        shape[fastest] = ceil_div(shape[fastest], strips)
    return slab_shape(tuple(shape), step, voxels, request.order)
