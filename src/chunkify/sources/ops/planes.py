"""From files that are slices to a volume, and from a volume of one slice to a plane."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box, box_shape
from chunkify.geometry.grids import Grid
from chunkify.sources.declared import volume_grid
from chunkify.sources.ops.combine import common_dtype
from chunkify.sources.source import Read, Slab, Source, Workspace


def as_plane(source: Source) -> Source:
    """Turn a volume of one slice into a plane. Any other source stays as it is."""
    grid = source.grid
    if grid.ndim != 3 or grid.shape[0] != 1:
        return source
    plane = volume_grid(grid.shape[1:], grid.affine[:3, 1:3], grid.affine[:3, 3])
    return replace(
        source,
        grid=replace(plane, kind=grid.kind, located=grid.located),
        open=functools.partial(_open_plane, source),
        order=(),
        block=source.block[1:],
    ).noting(frame={}, other_grid=None, extent=source.origin.extent and source.origin.extent[1:])


def as_volume(slices: Sequence[Source]) -> Source:
    """Stack slices into a volume. It has no spacing, as nothing tells how far apart they are."""
    if slices[0].origin.series:
        raise SourceError(
            f"{slices[0].path} is DICOM, whose slices have positions. Give their folder, without "
            "{z}."
        )
    slices = [as_plane(plane) for plane in slices]
    first = slices[0]
    for part in slices:
        if part.grid.ndim != 2:
            raise SourceError(f"{part.path} has {part.grid}, and {{z}} stacks planes. Drop {{z}}.")
        if part.grid.shape != first.grid.shape or _meaning(part) != _meaning(first):
            raise SourceError(
                f"{part.path} differs in size, channels or nodata from {first.path}, so they are "
                "no slices of one volume. Save it as the others are, or narrow the pattern."
            )
    dtype = common_dtype([plane.dtype for plane in slices], f"{first.path} with its other slices")
    stamps = tuple(stamp for plane in slices for stamp in plane.origin.stamps)
    masked = any(plane.masked for plane in slices)
    return replace(
        first,
        grid=Grid.plain((len(slices), *first.grid.shape)),
        dtype=dtype,
        open=functools.partial(_open_volume, tuple(slices), dtype, masked),
        masked=masked,
        order=(),
        block=(),
        sequential=False,
    ).noting(stamps=stamps, is_of_slices=True, frame={}, extent=None)


def _meaning(source: Source) -> str:
    """Return the bands' nodata, scale and offset as text to compare, as NaN equals nothing."""
    return repr([(band.nodata, band.scale, band.offset) for band in source.bands])


def _open_plane(source: Source, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner((slice(0, 1), *box))
        return Slab(slab.data[:, 0], None if slab.mask is None else slab.mask[:, 0])

    return read


def _open_volume(
    slices: tuple[Source, ...], dtype: np.dtype, masked: bool, workspace: Workspace
) -> Read:
    def read(box: Box) -> Slab:
        data = np.empty((len(slices[0].bands), *box_shape(box)), dtype)
        mask = np.ones(data.shape, bool) if masked else None
        for at, source in enumerate(slices[box[0]]):
            workspace.check_running()
            with Workspace(workspace.scratch) as inner:  # One file is open at a time.
                slab = source.open(inner)(box[1:])
                inner.finish()
            data[:, at] = slab.data
            if mask is not None:
                mask[:, at] = slab.full_mask()
        return Slab(data, mask)

    return read
