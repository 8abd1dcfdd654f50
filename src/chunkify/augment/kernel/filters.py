"""Separable filters of one channel, in place. Gaps get no weight, and stay gaps.

Each slice is filtered within itself into a ring of slices, which stays in the cache, and the ring
is then filtered across the slices. Edges are mirrored.
"""

import math

import numpy as np

from chunkify.augment.kernel.runs import FLOAT, RUN, mirrored, sum_around_gaps, weighted_sum
from chunkify.native.jit import jit, lean_jit
from chunkify.native.memory import address_of, peek32, poke32
from chunkify.native.processor import LANES
from chunkify.native.vectors import floats, load, load_some, store_some, true_lanes, where

_Kernels = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each axis, an odd number of weights that add up to 1."""

SPARE_COPIES = 2
"""A filter's scratch memory is at most this many copies of its channel, plus one vector."""


@jit
def gaussian(sigma: float) -> np.ndarray:
    """Gaussian weights: the odd number nearest 6 sigma + 0.5, as in batchgeneratorsv2."""
    radius = int((6 * sigma + 0.5) / 2)
    weights, total = np.empty(2 * radius + 1, np.float32), 0.0
    for tap in range(len(weights)):
        distance = (tap - radius) / sigma if radius else 0.0
        weights[tap] = math.exp(-0.5 * distance * distance)
        total += weights[tap]
    return _divided(weights, total)


@jit
def tent(half_width: float) -> np.ndarray:
    """Triangular weights, which stop aliasing when an axis is then shrunk by `half_width`."""
    half_width = half_width if half_width > 1 else 1.0
    radius = math.ceil(half_width) - 1
    weights, total = np.empty(2 * radius + 1, np.float32), 0.0
    for tap in range(len(weights)):
        weights[tap] = half_width - (tap - radius if tap > radius else radius - tap)
        total += weights[tap]
    return _divided(weights, total)


@jit
def _divided(weights: np.ndarray, total: float) -> np.ndarray:
    for tap in range(len(weights)):
        weights[tap] /= total
    return weights


@jit
def apply(
    values: int, shape: tuple[int, int, int], kernels: _Kernels, has_gaps: bool, spare: int
) -> None:
    """Filter the contiguous floats at an address."""
    runs = np.empty(len(kernels[0]) + len(kernels[1]) + len(kernels[2]), RUN)
    rows = np.empty(2 * (shape[2] + len(kernels[2])), np.float32)
    _through_ring(values, shape, kernels, has_gaps, spare, runs, rows)


@lean_jit
def _through_ring(
    values: int,
    shape: tuple[int, int, int],
    kernels: _Kernels,
    has_gaps: bool,
    ring: int,
    runs: np.ndarray,
    rows: np.ndarray,
) -> None:
    depth, area, along_z = shape[0], shape[1] * shape[2], kernels[0]
    slots, radius = len(along_z) if len(along_z) < depth else depth, len(along_z) // 2
    to_weights = FLOAT * slots * area if has_gaps else 0
    done = 0
    for z in range(depth):
        while done < depth and done <= z + radius:
            slot = ring + FLOAT * area * (done % slots)
            _filter_slice(
                slot, to_weights, values + FLOAT * area * done, shape, kernels, runs, rows
            )
            done += 1
        for tap in range(len(along_z)):
            runs[tap].address = ring + FLOAT * area * (mirrored(z + tap - radius, depth) % slots)
            runs[tap].weight = along_z[tap]
        if has_gaps:
            _across_gaps(values + FLOAT * area * z, area, to_weights, runs, len(along_z))
        else:
            weighted_sum(values + FLOAT * area * z, runs, len(along_z), area)


@lean_jit
def _filter_slice(
    target: int,
    to_weights: int,
    source: int,
    shape: tuple[int, int, int],
    kernels: _Kernels,
    runs: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Filter along y and x. With `to_weights`, the weights go so many bytes after the sums."""
    (_, height, width), (_, along_y, along_x) = shape, kernels
    sums = address_of(rows) + FLOAT * (len(along_x) // 2)
    weights = sums + FLOAT * (len(rows) // 2)
    for y in range(height):
        for tap in range(len(along_y)):
            row = mirrored(y + tap - len(along_y) // 2, height)
            runs[tap].address, runs[tap].weight = source + FLOAT * width * row, along_y[tap]
        out = target + FLOAT * width * y
        if to_weights:
            sum_around_gaps(sums, weights, runs, len(along_y), 0, width)
            _along_row(out + to_weights, weights, width, along_x, runs)
        else:
            weighted_sum(sums, runs, len(along_y), width)
        _along_row(out, sums, width, along_x, runs)


@lean_jit
def _along_row(target: int, row: int, width: int, kernel: np.ndarray, runs: np.ndarray) -> None:
    """Filter a row that has room for margins."""
    radius = len(kernel) // 2
    for step in range(1, radius + 1):
        after = width - 1 + step
        poke32(row - FLOAT * step, peek32(row + FLOAT * mirrored(-step, width)))
        poke32(row + FLOAT * after, peek32(row + FLOAT * mirrored(after, width)))
    for tap in range(len(kernel)):
        runs[tap].address, runs[tap].weight = row + FLOAT * (tap - radius), kernel[tap]
    weighted_sum(target, runs, len(kernel), width)


@lean_jit
def _across_gaps(values: int, count: int, to_weights: int, runs: np.ndarray, taps: int) -> None:
    """Filter across the slices, and divide by the weight of the voxels that are not gaps."""
    for at in range(0, count, LANES):
        value = load_some(values + FLOAT * at, count - at)
        if true_lanes(value == value):
            total = counted = floats(0)
            for tap in range(taps):
                run, weight = runs[tap].address + FLOAT * at, runs[tap].weight
                total += load(run) * weight
                counted += load(run + to_weights) * weight
            store_some(
                values + FLOAT * at, count - at, where(value == value, total / counted, value)
            )
