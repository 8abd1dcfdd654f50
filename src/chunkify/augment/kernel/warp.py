"""Resample a sample's boxes into its work arrays, once for all the spatial steps."""

from typing import Any, NamedTuple

import numpy as np

from chunkify.augment.kernel import filters
from chunkify.augment.kernel.bends import control_rows, is_bent
from chunkify.augment.kernel.classes import TILE, fill_gaps, take, tile_class
from chunkify.augment.kernel.interpolate import interpolate
from chunkify.augment.kernel.locate import STRETCH, bend_stretch, locate
from chunkify.augment.kernel.tables import Program, Scratch
from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.native.memory import address_of, peek64
from chunkify.native.vectors import prefetch

_AHEAD = 3  # Slices, or rows if there are none to cross.


class _SweepState(NamedTuple):
    crosses_slices: bool
    """Whether places lie between the box's slices."""
    ahead: int
    tiles: np.ndarray
    """For each channel, the classes of the tiles along the present stretch."""


@inlined_jit
def box_of(program: Program, sample: Any, number: int, scratch: Scratch) -> int:
    """The address of a field's box."""
    address = address_of(scratch.boxes)
    for before in range(number):
        field = program.fields[before]
        address += field.channels * field.itemsize * sample.strides[0]
    return address


@jit
def warp(program: Program, sample: Any, works: np.ndarray, scratch: Scratch) -> None:
    """Resample a sample's boxes into the work arrays, whose addresses are in `works`."""
    if max(sample.smoothing[0], sample.smoothing[1], sample.smoothing[2]) > 1:
        _smooth(program, sample, scratch)
    bends = np.empty((0, 0, 0, 0), np.float32)
    if is_bent(sample):
        bends = control_rows(sample, program.size, program.bend_scale)
    last = program.fields[-1]
    tiles = np.empty((last.first_channel + last.channels, STRETCH // TILE), np.int16)
    _sweep(program, sample, works, scratch, bends, tiles)


@jit
def _smooth(program: Program, sample: Any, scratch: Scratch) -> None:
    """Filter the image boxes against aliasing. They must be contiguous and wholly decoded."""
    taps = (
        filters.tent(sample.size[0], sample.smoothing[0]),
        filters.tent(sample.size[1], sample.smoothing[1]),
        filters.tent(sample.size[2], sample.smoothing[2]),
    )
    for number in range(len(program.fields)):
        field, box = program.fields[number], box_of(program, sample, number, scratch)
        for channel in range(field.channels if field.interpolated else 0):
            values = box + channel * field.itemsize * sample.strides[0]
            if not program.class_layers[field.first_channel + channel]:
                filters.apply(values, taps, sample.has_gaps != 0, scratch.spare)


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
    state = _SweepState(crosses_slices, _look_ahead(sample, crosses_slices), tiles)
    for x in range(0, size[2], STRETCH):
        count = min(STRETCH, size[2] - x)
        for top in range(0, size[1], TILE):
            for z in range(size[0]):
                if z % TILE == 0:
                    _classify_tiles(program, sample, scratch, (z, top, x), count, tiles)
                for y in range(top, min(top + TILE, size[1])):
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
                tiles[field.first_channel + channel, at // TILE] = found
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
    is_inside = locate(sample, index, count, places)
    box = address_of(scratch.boxes)
    for number in range(len(program.fields)):
        field = program.fields[number]
        for channel in range(field.channels):
            done = ((channel * size[0] + z) * size[1] + y) * size[2] + x
            out = works[number] + done * field.itemsize
            if field.interpolated and not program.class_layers[field.first_channel + channel]:
                _prefetch(box, state.ahead, places, y % 2, count)
                interpolate(box, sample, places, count, state.crosses_slices, out)
            else:
                take(
                    box,
                    field,
                    sample,
                    places,
                    count,
                    state.tiles[field.first_channel + channel],
                    out,
                )
                fill = field.gap if field.interpolated else field.fill  # Images are filled last.
                if field.paddings:
                    fill = peek64(field.paddings + 8 * sample.case)
                if field.gap != fill or not is_inside:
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


@inlined_jit
def _prefetch(box: int, ahead: int, places: Any, first: int, count: int) -> None:
    """Prefetch for every other voxel, which is enough since a cache line serves several."""
    for at in range(first, count if ahead else 0, 2):
        prefetch(box + 4 * (ahead + places.corner[at]))
