"""A whole augmented batch in one call: read each sample, and finish it."""

from typing import Any

import numpy as np

from chunkify.augment.kernel.finish import finish, is_read_again, work_addresses
from chunkify.augment.kernel.tables import INTO_BOX, Program, Scratch
from chunkify.augment.kernel.warp import box_of, is_separable, is_smoothed
from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.store.kernel.decode import Access, read
from chunkify.store.kernel.reshape import reshape
from chunkify.store.kernel.tables import LIMIT, TARGET, Request, Supply

_MARGIN = 1.01  # A voxel this near to a sampled position may contribute to it.


@jit
def augment(
    access: Access,
    program: Program,
    samples: np.ndarray,
    dates: np.ndarray,
    first: int,
    outputs: np.ndarray,
    scratch: Scratch,
    is_large: bool,
    reshapes: np.ndarray,
    progress: np.ndarray,
) -> None:
    """Read and augment the samples of a batch, from the `first` on.

    `outputs` has the address of each field's contiguous array, and `is_large` says that they are
    too large to stay in the processor's cache. `reshapes` is for `reshape`, `progress` for `read`.
    """
    calls, tables, (files, frames, pictures) = access
    for row in range(first, len(samples)):
        works = work_addresses(program, outputs, row, scratch)
        targets = _targets(program, samples[row], works, scratch, is_large)
        remaining = Access(
            calls, tables, Supply(files, frames, pictures[row - first : row - first + 1])
        )
        request = request_for(program, samples, dates, row)
        frames = frames[read(remaining, request, targets, progress) :]
        if progress[0].status:
            return
        finish(program, samples, outputs, row, scratch)
        reshape(reshapes, row, row + 1)


@jit
def request_for(program: Program, samples: np.ndarray, dates: np.ndarray, row: int) -> Request:
    sample = samples[row]
    cases, starts, size = np.empty(1, np.int64), np.empty((1, 3), np.int64), np.empty(3, np.int64)
    cases[0] = sample.case
    for axis in range(3):
        starts[0, axis], size[axis] = sample.low[axis], sample.size[axis]
    is_turned = sample.way == INTO_BOX and not (
        is_smoothed(sample) or is_separable(program, sample)
    )
    limits = np.empty(12 if is_turned else 0, LIMIT)
    _fill_limits(limits, sample, program.size)
    return Request(program.steps[sample.way], cases, dates[row : row + 1], starts, size, limits)


@lean_jit
def _fill_limits(limits: np.ndarray, sample: Any, size: np.ndarray) -> None:
    """Fill in the planes that can separate a rotated window from a chunk.

    They are parallel to two of the window's edges, or to one of its edges and one of the chunk's.
    """
    for number in range(len(limits)):
        limit, first, second = limits[number], number % 3, number // 3
        for axis in range(3):
            u, v = (axis + 1) % 3, (axis + 2) % 3
            if second == 3:
                other = sample.matrix[u, (first + 1) % 3], sample.matrix[v, (first + 1) % 3]
            else:
                other = 1.0 if u == second else 0.0, 1.0 if v == second else 0.0
            limit.normal[axis] = (
                sample.matrix[u, first] * other[1] - sample.matrix[v, first] * other[0]
            )
        middle = reach = 0.0
        for axis in range(3):
            half, along = (size[axis] - 1) / 2, _along(limit, sample, axis)
            middle += along * half + limit.normal[axis] * (
                sample.matrix[axis, 3] + sample.low[axis]
            )
            reach += abs(along) * (half + sample.bend[axis]) + abs(limit.normal[axis]) * _MARGIN
        limit.low, limit.high = middle - reach, middle + reach


@inlined_jit
def _along(limit: Any, sample: Any, axis: int) -> float:
    """How far one step on an axis of the window goes along a limit's normal."""
    distance = 0.0
    for box_axis in range(3):
        distance += limit.normal[box_axis] * sample.matrix[box_axis, axis]
    return distance


@jit
def _targets(
    program: Program, sample: Any, works: np.ndarray, scratch: Scratch, is_large: bool
) -> np.ndarray:
    """Where the read puts each field: in its box, or mirrored and turned in its work array."""
    targets, size = np.zeros(len(works), TARGET), program.size
    window = size[1] * size[2], size[2], 1
    box = sample.strides[1], sample.strides[2], 1
    for number in range(len(works)):
        field, target = program.fields[number], targets[number]
        is_box = sample.way == INTO_BOX
        target.address = box_of(program, sample, number, scratch) if is_box else works[number]
        target.stream = is_large and not is_read_again(program, sample, number)
        channel = sample.strides[0] if is_box else size[0] * window[0]
        target.time_stride = channel * field.itemsize
        # `valid` has one channel, which all of its input channels write to.
        target.steps[0] = target.time_stride * field.dates if field.channels > field.dates else 0
        for axis in range(3):
            step = box[axis]
            if not is_box:
                step = 0
                for window_axis in range(3):
                    step += int(sample.matrix[axis, window_axis]) * window[window_axis]
                target.address -= int(sample.matrix[axis, 3]) * step * field.itemsize
            target.steps[1 + axis] = step * field.itemsize
    return targets
