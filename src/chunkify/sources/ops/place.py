"""Put a source on a grid without loss: flips, transposes and shifts by whole voxels."""

import functools
import math
from dataclasses import replace

import numpy as np

from chunkify.geometry.boxes import Box, box_shape, corners, intersect, relative, whole
from chunkify.geometry.grids import Grid
from chunkify.sources.source import Read, Slab, Source, Workspace


def mapped_box(matrix: np.ndarray, box: Box) -> Box:
    """Return the box that an integer matrix takes a box to."""
    ends = (matrix @ corners(box))[:-1]
    return tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in ends)


def needs_mask(source: Source) -> bool:
    """Return whether voxels outside the source can only be told by a mask.

    Around a volume's label there is background: Slicer crops labels to their extent.
    """
    background = source.categorical and source.grid.kind != "raster"
    return not background and any(math.isnan(band.nodata) for band in source.bands)


def blank(source: Source, box: Box) -> Slab:
    """Return a slab from outside the source."""
    data = np.empty((len(source.bands), *box_shape(box)), source.dtype)
    for channel, band in zip(data, source.bands, strict=True):
        nodata = 0 if math.isnan(band.nodata) else band.nodata
        channel[...] = (
            min(int(nodata), np.iinfo(data.dtype).max) if data.dtype.kind in "iu" else nodata
        )
    return Slab(data, np.zeros(data.shape, bool) if needs_mask(source) or source.masked else None)


def paste(out: Slab, box: Box, part: Slab) -> None:
    """Copy `part` into a box of `out`, with its mask if `out` has one."""
    out.data[:, *box] = part.data
    if out.mask is not None:
        out.mask[:, *box] = part.full_mask()


def place(source: Source, target: Grid, matrix: np.ndarray) -> Source:
    """Put a source on `target` without loss. `matrix` is `placement(source.grid, target)`."""
    ndim = target.ndim
    if source.grid.shape == target.shape and np.array_equal(matrix, np.eye(ndim + 1)):
        return replace(source, grid=target)
    axes = np.abs(matrix[:-1, :-1]).argmax(axis=0).tolist()  # The source's axis for each of ours.
    needed = mapped_box(matrix, whole(target.shape))
    covered = intersect(needed, whole(source.grid.shape)) == needed
    return replace(
        source,
        grid=target,
        open=functools.partial(_open, source, matrix, axes),
        masked=source.masked or (not covered and needs_mask(source)),
        order=tuple(axes.index(axis) for axis in source.order or range(ndim)),
        block=tuple(source.block[axis] for axis in axes) if source.block else (),
    )


def _open(source: Source, matrix: np.ndarray, axes: list[int], workspace: Workspace) -> Read:
    inner = source.open(workspace)
    flips = [slice(None, None, int(matrix[axis, at])) for at, axis in enumerate(axes)]

    def turned(array: np.ndarray) -> np.ndarray:
        return array.transpose(0, *(axis + 1 for axis in axes))[:, *flips]

    def read(box: Box) -> Slab:
        needed = mapped_box(matrix, box)
        inside = intersect(needed, whole(source.grid.shape))
        slab = inner(needed) if inside == needed else blank(source, needed)
        if inside is not None and inside != needed:
            paste(slab, relative(inside, needed), inner(inside))
        return Slab(turned(slab.data), None if slab.mask is None else turned(slab.mask))

    return read
