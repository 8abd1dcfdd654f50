"""Resample a sample's boxes into its work arrays, once for all the spatial steps."""

from typing import Any, NamedTuple

import numpy as np

from chunkify.augment.kernel import filters
from chunkify.augment.kernel.bends import control_rows, is_bent
from chunkify.augment.kernel.classes import fill_gaps, take, take_bytes
from chunkify.augment.kernel.interpolate import interpolate
from chunkify.augment.kernel.locate import STRETCH, bend_stretch, locate, prefetch_places
from chunkify.augment.kernel.tables import Program, Scratch
from chunkify.augment.kernel.tiles import TILE, tile_class
from chunkify.augment.kernel.votes import find_cells
from chunkify.augment.kernel.zoom import NO_GAPS, SOURCES_GAPS, Axes, Axis, axis_of, resample
from chunkify.augment.kernel.zoom_classes import zoom_classes
from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.native.memory import address_of, peek64

_TILES = STRETCH // TILE
_AHEAD = 3  # How far ahead to prefetch: in slices, or in rows if the warp stays within slices.


class _SweepState(NamedTuple):
    crosses_slices: bool
    """Whether places lie between the box's slices."""
    with_nearest: bool
    ahead: int
    tiles: int
    """The address of each channel's `_TILES` classes, along the present stretch."""


@inlined_jit
def box_of(program: Program, sample: Any, number: int, scratch: Scratch) -> int:
    """The address of a field's box."""
    address = address_of(scratch.boxes)
    for before in range(number):
        field = program.fields[before]
        address += field.channels * field.itemsize * sample.strides[0]
    return address


@inlined_jit
def is_smoothed(sample: Any) -> bool:
    return sample.smoothing[0] > 1 or sample.smoothing[1] > 1 or sample.smoothing[2] > 1


@lean_jit
def is_separable(program: Program, sample: Any) -> bool:
    """Whether a sample can be resampled one axis after the other."""
    for axis in range(3):
        if (
            sample.bend[axis]
            or sample.matrix[axis, (axis + 1) % 3]
            or sample.matrix[axis, (axis + 2) % 3]
        ):
            return False
    # Smoothing must leave out gaps before the interpolation does.
    return program.may_separate and not (sample.has_nodata and is_smoothed(sample))


@jit
def _zoom(program: Program, sample: Any, works: np.ndarray, scratch: Scratch) -> None:
    size, smoothed = program.size, _axes(program, sample, True)
    box, gaps = address_of(scratch.boxes), SOURCES_GAPS if sample.has_nodata else NO_GAPS
    for number in range(len(works)):
        field = program.fields[number]
        for channel in range(field.channels):
            out = works[number] + channel * size[0] * size[1] * size[2] * field.itemsize
            if field.interpolated and not program.class_layers[field.first_channel + channel]:
                resample(box, sample.strides[1], sample.strides[2], smoothed, out, gaps)
            else:
                cells = address_of(scratch.spare) if _has_cells(field) else 0
                if cells:
                    find_cells(cells, box, sample.strides[0], sample.strides[1], sample.strides[2])
                plain = _axes(program, sample, False) if is_smoothed(sample) else smoothed
                fill, queue = _fill_of(field, sample), scratch.places[0].queue
                zoom_classes(box, cells, field, sample, plain, fill, queue, out)
            box += field.itemsize * sample.strides[0]


@jit
def _axes(program: Program, sample: Any, smooths: bool) -> Axes:
    return (
        _axis(program, sample, 0, smooths),
        _axis(program, sample, 1, smooths),
        _axis(program, sample, 2, smooths),
    )


@jit
def _axis(program: Program, sample: Any, axis: int, smooths: bool) -> Axis:
    start, step = sample.matrix[axis, 3], sample.matrix[axis, axis]
    kernel = filters.tent(sample.smoothing[axis] if smooths else 1.0)
    return axis_of(program.size[axis], sample.size[axis], start, step, kernel)


@inlined_jit
def _has_cells(field: Any) -> bool:
    return field.votes != 0 and field.itemsize == 1


@inlined_jit
def _fill_of(field: Any, sample: Any) -> int:
    """The bits that fill the gaps of a channel of classes. An image's gaps are filled later."""
    if field.paddings:
        return peek64(field.paddings + 8 * sample.case)
    return field.gap if field.interpolated else field.fill


@jit
def warp(program: Program, sample: Any, works: np.ndarray, scratch: Scratch) -> None:
    """Resample a sample's boxes into the work arrays, whose addresses are in `works`."""
    if is_separable(program, sample):
        _zoom(program, sample, works, scratch)
        return
    if is_smoothed(sample):
        _smooth(program, sample, scratch)
    bends = np.empty((0, 0, 0, 0), np.float32)
    if is_bent(sample):
        bends = control_rows(sample, program.size, program.bend_scale)
    cells = address_of(scratch.spare)
    for number in range(len(program.fields)):
        field = program.fields[number]
        if _has_cells(field):
            box, count = (
                box_of(program, sample, number, scratch),
                field.channels * sample.strides[0],
            )
            find_cells(cells, box, count, sample.strides[1], sample.strides[2])
            cells += count
    last = program.fields[-1]
    tiles = np.empty((last.first_channel + last.channels) * _TILES, np.int16)
    _sweep(program, sample, works, scratch, bends, tiles)


@jit
def _smooth(program: Program, sample: Any, scratch: Scratch) -> None:
    """Filter the image boxes against aliasing. They must be contiguous and wholly decoded."""
    widths, shape = sample.smoothing, (sample.size[0], sample.size[1], sample.size[2])
    kernels = filters.tent(widths[0]), filters.tent(widths[1]), filters.tent(widths[2])
    for number in range(len(program.fields)):
        field, box = program.fields[number], box_of(program, sample, number, scratch)
        for channel in range(field.channels if field.interpolated else 0):
            values = box + channel * field.itemsize * sample.strides[0]
            if not program.class_layers[field.first_channel + channel]:
                filters.apply(
                    values, shape, kernels, sample.has_gaps != 0, address_of(scratch.spare)
                )


@lean_jit
def _sweep(
    program: Program,
    sample: Any,
    works: np.ndarray,
    scratch: Scratch,
    bends: np.ndarray,
    tiles: np.ndarray,
) -> None:
    """Resample the window in bands of rows, so that the part of the box in use stays cached."""
    size, places = program.size, scratch.places[0]
    crosses_slices = sample.size[0] > 1 and (is_bent(sample) or not _keeps_slices(sample))
    ahead = _look_ahead(sample, crosses_slices)
    state = _SweepState(crosses_slices, program.takes_nearest, ahead, address_of(tiles))
    for x in range(0, size[2], STRETCH):
        count = STRETCH if x + STRETCH < size[2] else size[2] - x
        for top in range(0, size[1], TILE):
            for z in range(size[0]):
                if z % TILE == 0:
                    _classify_tiles(program, sample, scratch, (z, top, x), count, tiles)
                for y in range(top, top + TILE if top + TILE < size[1] else size[1]):
                    if len(bends):
                        bend_stretch(bends, size, program.bend_scale, (z, y, x), count, places)
                    _resample_stretch(program, sample, works, scratch, state, (z, y, x), count)


@lean_jit
def _classify_tiles(
    program: Program, sample: Any, scratch: Scratch, corner: Any, count: int, tiles: np.ndarray
) -> None:
    """Find the class of each tile from a corner along a stretch, in each channel of bytes."""
    z, y, x = corner
    for number in range(len(program.fields)):
        field, box = program.fields[number], box_of(program, sample, number, scratch)
        for channel in range(field.channels if field.itemsize == 1 else 0):
            for at in range(0, count, TILE):
                found = tile_class(box, sample, (z, y, x + at), program.size)
                tiles[(field.first_channel + channel) * _TILES + at // TILE] = found
            box += sample.strides[0]


@inlined_jit
def _resample_stretch(
    program: Program,
    sample: Any,
    works: np.ndarray,
    scratch: Scratch,
    state: _SweepState,
    index: tuple[int, int, int],
    count: int,
) -> None:
    """Make `count` voxels from an index of the window, in every channel of every field."""
    (z, y, x), size, places = index, program.size, scratch.places[0]
    is_inside = locate(sample, index, count, places, state.with_nearest)
    box, cells = address_of(scratch.boxes), address_of(scratch.spare)
    for number in range(len(program.fields)):
        field = program.fields[number]
        for channel in range(field.channels):
            done = ((channel * size[0] + z) * size[1] + y) * size[2] + x
            out = works[number] + done * field.itemsize
            if field.interpolated and not program.class_layers[field.first_channel + channel]:
                first = (y + z) % 3
                corners = address_of(places.corner) + 4 * first
                prefetch_places(
                    box + 4 * state.ahead, corners, 4, count - first if state.ahead else 0
                )
                interpolate(box, sample, places, count, state.crosses_slices, out)
            else:
                if field.itemsize > 1:
                    take(box, field, sample, places, count, out)
                else:
                    tiles = state.tiles + 2 * _TILES * (field.first_channel + channel)
                    voters = cells if field.votes else 0
                    take_bytes(
                        box, voters, field.gap, sample, places, count, tiles, state.ahead, out
                    )
                    cells += sample.strides[0] if voters else 0
                fill = _fill_of(field, sample)
                if (
                    field.gap != fill and (field.may_have_gaps or sample.is_padded)
                ) or not is_inside:
                    fill_gaps(field, fill, places, count, out)
            box += field.itemsize * sample.strides[0]


@inlined_jit
def _keeps_slices(sample: Any) -> bool:
    """Whether every voxel of the window lies on a whole index of the box's first axis."""
    for column in range(4):
        if sample.matrix[0, column] != np.floor(sample.matrix[0, column]):
            return False
    return True


@inlined_jit
def _look_ahead(sample: Any, crosses_slices: bool) -> int:
    """The offset in the box to prefetch at, or 0 where the processor predicts the reads."""
    if sample.matrix[0, 2] == 0 and sample.matrix[1, 2] == 0:
        return 0
    offset, along = 0, 0 if crosses_slices else 1
    for axis, stride in enumerate((sample.strides[1], sample.strides[2], 1)):
        offset += round(_AHEAD * sample.matrix[axis, along]) * stride
    return offset
