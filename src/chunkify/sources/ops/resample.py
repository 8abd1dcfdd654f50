"""Resample a source onto any grid.

The target is always computed in the same tiles, so the result cannot depend on the slabs that
are asked for.
"""

import functools
import math
from dataclasses import replace

import numpy as np

from chunkify.geometry.boxes import (
    Box,
    Shape,
    box_at,
    box_start,
    ceil_div,
    corners,
    intersect,
    relative,
    round_up,
    tiles,
    whole,
)
from chunkify.geometry.crs import reproject_points, same_crs
from chunkify.geometry.grids import TOLERANCE, Grid, index_map, placement
from chunkify.sources.failures import blaming
from chunkify.sources.ops.interpolate import interpolate
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.parallel_tiles import parallel_axes, resample_tile
from chunkify.sources.ops.place import blank, needs_mask, paste, place
from chunkify.sources.ops.separable import SPLINE_REACH
from chunkify.sources.source import Read, Slab, Source, Workspace

_TILES = {1: (1 << 20,), 2: (256, 2048), 3: (8, 512, 512)}
_SOURCE_VALUES = 1 << 23  # About the most that one tile reads.


def regrid(
    source: Source,
    target: Grid,
    method: str | None = None,
    extend: bool = False,
    by_itk: bool = False,
) -> Source:
    """Put a source on another grid: without loss where its voxels fit that, and else resampled.

    By default amounts are interpolated linearly, and classes take the nearest value. The method
    never changes which voxels are valid. `extend` repeats the edge one voxel further. `by_itk`
    gives exactly SimpleITK's results, even where a faster way exists.
    """
    source = facing(source, target)
    matrix = placement(source.grid, target)
    if matrix is None:
        may_separate = target.kind != "raster" and not by_itk
        order = parallel_axes(source.grid, target) if may_separate else None
        return _resample(source, target, method, extend, order)
    return place(source, target, matrix)


def regrid_back(source: Source, original: Grid, crop: Grid | None) -> Source:
    """Put a stored field on its file's grid. Rounding leaves no gap, and a crop stays empty."""
    kept = (crop and covering(original, crop)) or original
    return regrid(regrid(source, kept, extend=True), original)


def _resample(
    source: Source, target: Grid, method: str | None, extend: bool, order: list[int] | None
) -> Source:
    outline = source_indexes(source.grid, target, whole(target.shape))
    limits = np.array(source.grid.shape)[:, None] - 0.5
    covered = bool(((outline > -0.5 + 1e-6) & (outline < limits - 1e-6)).all())
    scales = scales_between(source.grid, target)
    growth = max(1.0, math.prod(max(1.0, scale) for scale in scales) * len(source.bands))
    tile = list(map(min, _TILES[target.ndim], target.shape))
    while math.prod(tile) * growth > _SOURCE_VALUES and max(tile) > 1:
        tile[int(np.argmax(tile))] = ceil_div(max(tile), 2)
    masked = source.masked or (not covered and needs_mask(source))
    row = tile[0] * math.prod(target.shape[1:]) * len(source.bands) * (source.dtype.itemsize + 1)
    return replace(
        source,
        grid=target,
        open=functools.partial(_open, source, target, tuple(tile), scales, method, extend, order),
        masked=masked,
        order=(),
        block=tuple(tile),
        memory=source.memory + min(row, 4 * _SOURCE_VALUES),
    )


def source_indexes(source: Grid, target: Grid, box: Box) -> np.ndarray:
    """Return a box's outline as source indexes, one point a column; NaN where it has none."""
    if same_crs(source.crs, target.crs):
        return (index_map(source, target) @ corners(box))[:-1]
    rows, columns = np.meshgrid(*(np.linspace(part.start, part.stop - 1, 17) for part in box))
    return indexes_in(source, target, np.stack([rows.ravel(), columns.ravel()]))


def overlaps(source: Grid, target: Grid) -> bool:
    return _source_box(source, target, whole(target.shape), [0.0] * source.ndim) is not None


def covering(source: Grid, target: Grid) -> Grid | None:
    """Return the part of `source` that lies on `target`, in whole voxels."""
    margins = [(scale - 1) / 2 - TOLERANCE for scale in scales_between(source, target)]
    box = _source_box(source, target, whole(target.shape), margins)
    return None if box is None else source.crop(box)


def box_of(part: Grid, grid: Grid) -> Box | None:
    """Return the box of a grid that another one covers, or None if it covers nothing."""
    covered = covering(grid, part)
    if covered is None:
        return None
    return box_at(np.rint(index_map(grid, covered)[:-1, -1]).astype(int).tolist(), covered.shape)


def indexes_in(source: Grid, target: Grid, indexes: np.ndarray) -> np.ndarray:
    """Convert indexes of the target, one a column, to indexes of the source."""
    if same_crs(source.crs, target.crs):
        return source.to_indexes(target.to_world(indexes.T)).T
    world = reproject_points(target.to_world(indexes.T), str(target.crs), str(source.crs))
    return source.to_indexes(world).T


def scales_between(source: Grid, target: Grid) -> tuple[float, ...]:
    """Return how many source voxels a target voxel spans, along each of the source's axes."""
    if same_crs(source.crs, target.crs):
        steps = index_map(source, target)[:-1, :-1]
    else:
        points = np.array(target.shape)[:, None] / 2 + [[0, 1, 0], [0, 0, 1]]
        found = indexes_in(source, target, points)
        steps = np.nan_to_num(found[:, 1:] - found[:, :1], nan=1.0)
    return tuple(np.linalg.norm(steps, axis=1).tolist())


def _source_box(source: Grid, target: Grid, box: Box, margins: list[float]) -> Box | None:
    points = source_indexes(source, target, box)
    points = points[:, ~np.isnan(points).any(axis=0)]
    if not points.size:
        return None
    needed = tuple(
        slice(math.floor(axis.min() - margin), math.ceil(axis.max() + margin) + 1)
        for axis, margin in zip(points, margins, strict=True)
    )
    return intersect(needed, whole(source.shape))


def _open(
    source: Source,
    target: Grid,
    tile: Shape,
    scales: tuple[float, ...],
    method: str | None,
    extend: bool,
    order: list[int] | None,
    workspace: Workspace,
) -> Read:
    inner = source.open(workspace)
    kept: dict[Shape, Slab] = {}  # By their first voxel, the tiles that the next slab needs too.
    margins = [_margin(method, target, scale) for scale in scales]

    def compute(box: Box) -> Slab:
        workspace.check_running()
        area = _source_box(source.grid, target, box, margins)
        if area is None:
            return blank(source, box)
        slab = inner(area)
        if extend:
            reach = [(0, 0)] + [(1, 1)] * len(area)
            mask = None if slab.mask is None else np.pad(slab.mask, reach, "edge")
            slab = Slab(np.pad(slab.data, reach, "edge"), mask)
            area = tuple(slice(part.start - 1, part.stop + 1) for part in area)
        old, new = source.grid.crop(area), target.crop(box)
        with blaming(source.path):
            if order is not None:
                return resample_tile(source, slab, old, new, order, method)
            return _interpolate_tile(source, slab, old, new, scales, method)

    def read(box: Box) -> Slab:
        out = blank(source, box)
        aligned = tuple(
            slice(part.start // edge * edge, min(round_up(part.stop, edge), n))
            for part, edge, n in zip(box, tile, target.shape, strict=True)
        )
        before = kept.copy()
        kept.clear()
        for area in tiles(aligned, tile):
            slab = before.pop(box_start(area), None) or compute(area)
            if area[0].stop > box[0].stop:
                kept[box_start(area)] = slab
            shared = intersect(area, box) or box
            paste(out, relative(shared, box), slab[:, *relative(shared, area)])
        return out

    return read


def _margin(method: str | None, target: Grid, scale: float) -> float:
    """Return how many voxels beyond a tile may have weight in it."""
    if target.kind == "raster":
        return 2 * scale + 4 if method == "cubic" else scale + 2
    return {"cubic": float(SPLINE_REACH), "area": scale / 2 + 1}.get(method or "", 1.0)


def _interpolate_tile(
    source: Source, slab: Slab, old: Grid, new: Grid, scales: tuple[float, ...], method: str | None
) -> Slab:
    # Resampling each voxel's own index serves every channel and type, bit for bit.
    """Resample a slab on `old` with GDAL or SimpleITK, which take any pair of grids."""
    numbers = np.arange(math.prod(old.shape), dtype=np.float64).reshape(old.shape)
    nearest = interpolate(numbers, old, new, None)
    inside = ~np.isnan(nearest)
    picks = nearest[inside].astype(np.int64)
    out = blank(source, whole(new.shape))
    for channel, band in enumerate(source.bands):
        values, result = slab.data[channel], out.data[channel]
        result[inside] = values.reshape(-1)[picks]
        valid = None if slab.mask is None else slab.mask[channel]
        if out.mask is not None:
            out.mask[channel][inside] = True if valid is None else valid.reshape(-1)[picks]
        if source.categorical or band.holds_classes or source.dtype.kind == "b":
            if method == "linear" and not band.holds_classes:
                _vote(values, valid, band.nodata, result, old, new, scales)
            continue
        if method == "nearest":
            continue
        real = values.astype(np.float64)
        invalid = (real == band.nodata) | ~np.isfinite(real)
        invalid = invalid if valid is None else invalid | ~valid
        real[invalid] = np.nan
        smooth = interpolate(real, old, new, scales, method or "linear")
        usable = np.isfinite(smooth) & inside
        usable[inside] &= ~invalid.reshape(-1)[picks]
        smooth = smooth[usable]
        if result.dtype.kind != "f":
            smooth = np.floor(smooth + 0.5)
        if method == "cubic":  # It overshoots.
            limits = (np.finfo if result.dtype.kind == "f" else np.iinfo)(result.dtype)
            smooth = smooth.clip(float(limits.min), float(limits.max))
        smooth = smooth.astype(result.dtype)
        # A blend that happens to equal nodata would vanish: keep the nearest value there.
        result[usable] = np.where(smooth == band.nodata, result[usable], smooth)
    return out


def _vote(
    values: np.ndarray,
    valid: np.ndarray | None,
    nodata: float,
    result: np.ndarray,
    old: Grid,
    new: Grid,
    scales: tuple[float, ...],
) -> None:
    """Give each voxel the class of most weight. Where the nearest voxel is nodata, that stays."""
    known = values != nodata if valid is None else valid & (values != nodata)
    most = np.zeros(new.shape)
    may_change = result != nodata
    for number in np.unique(values[known]):
        weight = interpolate((known & (values == number)).astype(float), old, new, scales)
        wins = may_change & (weight > most + 1e-9)
        result[wins], most[wins] = number, weight[wins]
