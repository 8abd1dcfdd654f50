"""Change what a source's values are: their type, and which of them are nodata."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import (
    Box,
    box_shape,
    box_start,
    format_shape,
    slab_shape,
    tiles,
    whole,
)
from chunkify.geometry.grids import Grid
from chunkify.sources.source import Band, Read, Slab, Source, Workspace

_SLAB_VALUES = 1 << 23
_MOST_SEARCHED = 10**11
_EXACT_IN_FLOAT = 2**53


def with_nodata(source: Source, nodata: float) -> Source:
    """Declare a value as nodata. An earlier one stays nodata too, by way of a mask."""
    held = as_held(nodata, source.dtype)
    if math.isnan(held):  # No voxel can have it.
        return source
    if any(not math.isnan(band.nodata) and band.nodata != held for band in source.bands):
        source = nodata_as_mask(source)
    bands = (replace(band, nodata=held, nodata_declared=True) for band in source.bands)
    return replace(source, bands=tuple(bands))


def lacks_nodata(source: Source) -> bool:
    """Return whether a source has no way at all to mark missing data."""
    declares = any(band.nodata_declared or not math.isnan(band.nodata) for band in source.bands)
    return not (declares or source.masked)


def with_exact_nodata(source: Source) -> Source:
    """Use a mask for a 64-bit integer nodata beyond a float's digits, as stores keep a float."""
    is_wide = source.dtype.kind in "iu" and source.dtype.itemsize == 8
    if is_wide and any(abs(band.nodata) >= _EXACT_IN_FLOAT for band in source.bands):
        return nodata_as_mask(source)
    return source


def with_dtype(source: Source, dtype: np.dtype) -> Source:
    """Cast a source. Floats may round to a narrower float; any other change is an error."""
    if dtype == source.dtype:
        return source

    def is_lost(band: Band) -> bool:
        if math.isnan(band.nodata):
            return band.nodata_declared and dtype.kind != "f"
        return as_held(band.nodata, dtype) != band.nodata

    if any(map(is_lost, source.bands)):
        source = nodata_as_mask(source)
    return replace(source, dtype=dtype, open=functools.partial(_open_cast, source, dtype))


def absent(path: str, grid: Grid, dtype: np.dtype, bands: tuple[Band, ...]) -> Source:
    """Return a source for a field that a case lacks: nodata everywhere."""
    return Source(
        path, grid, dtype, bands, functools.partial(_open_absent, dtype, len(bands)), masked=True
    )


def nonzero_extent(source: Source) -> Box | None:
    """Return the box around the values that are neither 0 nor nodata, in any channel."""
    if max(source.grid.shape) >= 2**31 or math.prod(source.grid.shape) > _MOST_SEARCHED:
        raise SourceError(
            f"{source.path} has the shape {format_shape(source.grid.shape)}, and --crop nonzero "
            f"searches at most {_MOST_SEARCHED:,} voxels. Give the box, as in --crop 0:500,0:500."
        )
    seen = [np.zeros(n, bool) for n in source.grid.shape]
    for box, slab in slabs_of(source):
        counted = (slab.data != 0) & is_valid(source, slab)
        for axis, part in enumerate(box):
            others = tuple(n for n in range(counted.ndim) if n != axis + 1)
            seen[axis][part] |= counted.any(axis=others)
    ends = [np.flatnonzero(flags) for flags in seen]
    return tuple(slice(int(at[0]), int(at[-1]) + 1) for at in ends) if len(ends[0]) else None


def class_counts(label: Source) -> Counter[int]:
    """Count the voxels of each class. With a channel for each class, they count from 1."""
    counts: Counter[int] = Counter()
    for _, slab in slabs_of(label):
        if len(slab.data) > 1:
            counts.update(dict(enumerate(map(int, map(np.count_nonzero, slab.data)), 1)))
        elif len(values := slab.data[is_valid(label, slab)]):
            starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
            numbers, runs = np.unique(values[starts], return_inverse=True)
            voxels = np.bincount(runs, np.diff(starts, append=len(values))).astype(int)
            counts.update(dict(zip(numbers.tolist(), voxels.tolist(), strict=True)))
    return +counts


def count_labelled(source: Source, box: Box) -> int:
    """Count the voxels of a label in a box that are neither 0 nor nodata."""
    labelled = ((slab.data != 0) & is_valid(source, slab) for _, slab in slabs_of(source, box))
    return sum(int(np.count_nonzero(flags.any(axis=0))) for flags in labelled)


def slabs_of(source: Source, within: Box | None = None) -> Iterator[tuple[Box, Slab]]:
    """Yield a source's slabs, in the order that is cheapest to read."""
    shape = source.grid.shape
    size = slab_shape(
        shape, source.block or (1,) * len(shape), _SLAB_VALUES // len(source.bands), source.order
    )
    with Workspace() as workspace:
        read = source.open(workspace)
        boxes = tiles(within or whole(shape), size)
        for box in sorted(boxes, key=lambda box: [box[n].start for n in source.order]):
            yield box, read(box)


def open_whole(source: Source, workspace: Workspace) -> Read:
    """Open a source by reading all of it into memory."""
    slab = source.open(workspace)(whole(source.grid.shape))
    return lambda box: slab[:, *box]


def as_held(value: float, dtype: np.dtype) -> float:
    """Return a value as a type holds it, or NaN if the type has no such value."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            held = float(dtype.type(value))
        return held if math.isfinite(held) else math.nan
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    value = high if value == float(high) else value  # As a float, the largest is one too large.
    return value if float(value).is_integer() and low <= value <= high else math.nan


def is_valid(source: Source, slab: Slab) -> np.ndarray:
    """Return where a slab has data: values that are not masked, NaN or nodata."""
    nodata = source.nodata.reshape(-1, *[1] * source.grid.ndim)
    is_number = slab.data == slab.data
    valid = is_number if slab.mask is None else slab.mask & is_number
    if np.isnan(nodata).all():
        return valid
    if slab.data.dtype.kind == "f" or slab.data.itemsize < 8:
        return valid & (slab.data != nodata)
    for channel, band in enumerate(source.bands):  # A float would stand for its neighbours too.
        if not math.isnan(held := as_held(band.nodata, slab.data.dtype)):
            valid[channel] &= slab.data[channel] != slab.data.dtype.type(int(held))
    return valid


def nodata_as_mask(source: Source) -> Source:
    """Replace a source's nodata values by a mask, with 0 under it."""
    bands = tuple(replace(band, nodata=math.nan, nodata_declared=False) for band in source.bands)
    return replace(source, bands=bands, masked=True, open=functools.partial(_open_masked, source))


def _open_masked(source: Source, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        valid = is_valid(source, slab)
        return Slab(np.where(valid, slab.data, slab.data.dtype.type(0)), valid)

    return read


def _open_cast(source: Source, dtype: np.dtype, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        with np.errstate(over="ignore", invalid="ignore"):
            cast = slab.data.astype(dtype)
            if slab.data.dtype.kind == dtype.kind == "f":
                changed = np.isinf(cast) & ~np.isinf(slab.data)
            else:
                changed = (cast != slab.data) | (cast.astype(slab.data.dtype) != slab.data)
        changed &= slab.full_mask()
        if changed.any():
            _, *voxel = np.argwhere(changed)[0].tolist()
            raise SourceError(
                f"{source.path} holds {slab.data[changed][0]} at "
                f"{tuple(np.add(voxel, box_start(box)).tolist())}, which {dtype} cannot. Choose a "
                "wider --dtype."
            )
        return Slab(cast, slab.mask)

    return read


def _open_absent(dtype: np.dtype, channels: int, _: Workspace) -> Read:
    def read(box: Box) -> Slab:
        shape = channels, *box_shape(box)
        return Slab(np.zeros(shape, dtype), np.zeros(shape, bool))

    return read
