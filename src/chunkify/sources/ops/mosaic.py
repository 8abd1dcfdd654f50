"""Join georeferenced tiles into one source, by position."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import (
    Box,
    box_at,
    box_shape,
    box_start,
    first_index,
    intersect,
    relative,
    whole,
)
from chunkify.geometry.crs import same_crs
from chunkify.geometry.grids import TOLERANCE, Grid, index_map, placement
from chunkify.numeric.grouping import BoxFinder
from chunkify.sources.ops.combine import common_dtype
from chunkify.sources.ops.place import blank
from chunkify.sources.ops.resample import indexes_in, regrid
from chunkify.sources.ops.values import is_valid
from chunkify.sources.source import Band, Read, Slab, Source, Workspace

_OPEN_TILES = 16
_MOST_COMPARED = 1000  # More tiles are not searched for gaps.
_ODD_SHARE = 0.1  # Resampled tiles may disagree in this share of their common pixels.
_FEWEST_COMPARED = 64  # With fewer common pixels, they are not compared.


def is_map(source: object) -> bool:
    return isinstance(source, Source) and source.grid.kind == "raster" and source.grid.located


def mosaic(
    tiles: Sequence[Source], overlap: str, method: str = "nearest", onto: Grid | None = None
) -> Source:
    """Join tiles. Where several have data, `overlap` says whether the "first" or "last" wins.

    Otherwise they must agree. Tiles whose pixels line up are joined without loss. If some do not,
    all are resampled to the pixels of `onto`, by default the finest in the CRS of most tiles.
    """
    _check_alike(tiles)
    lattices = _by_lattice(tiles)
    if len(lattices) == 1:
        return _joined(tiles, overlap, _differ)
    usual_crs = max(lattices, key=len)[0].grid.crs
    by_count = (group[0].grid for group in sorted(lattices, key=len, reverse=True))
    candidates = (grid for grid in by_count if same_crs(grid.crs, usual_crs))
    base = onto or min(candidates, key=lambda grid: float(f"{math.prod(grid.spacing):.3g}"))
    parts = [_joined(group, overlap, _differ) for group in lattices]
    moved = [regrid(part, base.crop(_box_around(part.grid, base)), method) for part in parts]
    return _joined(moved, overlap, _differ_much)


def footprint(tiles: Sequence[Source]) -> list[Source]:
    """Return tiles on the same grids that are 1 everywhere, whose mosaic shows what is covered."""
    dtype = np.dtype(np.uint8)
    return [Source(t.path, t.grid, dtype, (Band(),), _open_ones, categorical=True) for t in tiles]


def _open_ones(workspace: Workspace) -> Read:
    return lambda box: Slab(np.ones((1, *box_shape(box)), np.uint8))


def extended(grid: Grid, others: Iterable[Grid]) -> Grid:
    """Grow a map's grid by whole pixels, until it holds the others."""
    boxes = [whole(grid.shape), *(_box_around(other, grid) for other in others)]
    axes = zip(*boxes, strict=True)
    box = tuple(slice(min(p.start for p in parts), max(p.stop for p in parts)) for parts in axes)
    return grid if box == boxes[0] else grid.crop(box)


def _check_alike(tiles: Sequence[Source]) -> None:
    def form(tile: Source) -> list[object]:
        return [bool(tile.grid.crs), [(band.scale, band.offset) for band in tile.bands]]

    first = tiles[0]
    names = [band.name for band in first.bands]
    for tile in tiles:
        has_moved = any(
            b.name in names and b.name != n for b, n in zip(tile.bands, names, strict=False)
        )
        if form(tile) != form(first) or has_moved:
            raise SourceError(
                f"{first.path} and {tile.path} are tiles of one mosaic, and differ in their bands, "
                "scale or offset, or in having a CRS. Make them alike, or tell them apart with "
                "{case}, {channel} or {time} in the pattern."
            )


def _by_lattice(tiles: Sequence[Source]) -> list[list[Source]]:
    """Group the tiles whose pixels line up."""
    groups: list[list[Source]] = []
    for tile in tiles:
        fitting = (group for group in groups if placement(group[0].grid, tile.grid) is not None)
        if (group := next(fitting, None)) is None:
            groups.append([tile])
        else:
            group.append(tile)
    return groups


def _box_around(tile: Grid, base: Grid) -> Box:
    """Return the pixels of `base` that a tile reaches. They may lie beyond its shape."""
    rows, columns = np.meshgrid(*(np.linspace(-0.5, n - 0.5, 17) for n in tile.shape))
    points = np.stack([rows.ravel(), columns.ravel()])
    if same_crs(tile.crs, base.crs):  # Without wrapping longitudes, which would tear a large tile.
        points = (index_map(base, tile) @ [*points, np.ones(points.shape[1])])[:2]
    else:
        points = indexes_in(base, tile, points)
    if np.isnan(points).all():
        raise SourceError(f"A tile with {tile} has no place in the CRS of {base}. Leave it out.")
    low = np.floor(np.nanmin(points, axis=1) + 0.5 + 2 * TOLERANCE).astype(int)
    high = np.ceil(np.nanmax(points, axis=1) + 0.5 - 2 * TOLERANCE).astype(int)
    return box_at(low.tolist(), np.maximum(high - low, 1).tolist())


_Compare = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""From two tiles' values, and where both have data, to where they disagree."""


@dataclass(frozen=True)
class _Tiling:
    tiles: tuple[Source, ...]
    low: np.ndarray
    high: np.ndarray
    compare: _Compare | None
    """Without it, the earlier tile wins."""


def _joined(tiles: Sequence[Source], overlap: str, compare: _Compare) -> Source:
    """Join tiles whose pixels line up."""
    first = tiles[0]
    if len(tiles) == 1:
        return first
    boxes = [_box_around(tile.grid, first.grid) for tile in tiles]
    ends = np.array([[(part.start, part.stop) for part in box] for box in boxes])
    corner = ends[..., 0].min(axis=0)
    low, high = ends[..., 0] - corner, ends[..., 1] - corner
    grid = first.grid.crop(box_at(corner.tolist(), high.max(axis=0).tolist()))
    placed = tuple(
        regrid(tile, first.grid.crop(box)) for tile, box in zip(tiles, boxes, strict=True)
    )
    nodata = np.array([tile.nodata for tile in tiles])
    shares_nodata = bool((nodata == nodata[0]).all())
    lack_nodata = np.isnan(nodata).all() and all(tile.dtype.kind != "f" for tile in tiles)
    has_gaps = not (shares_nodata or (lack_nodata and _fill_their_box(low, high)))
    bands = (
        first.bands if shares_nodata else tuple(replace(b, nodata=math.nan) for b in first.bands)
    )
    joined = replace(
        first,
        grid=grid,
        dtype=common_dtype([tile.dtype for tile in tiles], f"The mosaic of {first.path}"),
        bands=bands,
        masked=has_gaps or any(tile.masked for tile in placed),
        order=(),
        sequential=False,
        memory=max(tile.memory for tile in placed) * min(len(tiles), _OPEN_TILES),
        class_names=dict(collections.ChainMap(*(tile.class_names for tile in tiles))),
    )
    step = -1 if overlap == "last" else 1
    must_agree = overlap not in ("first", "last")
    tiling = _Tiling(placed[::step], low[::step], high[::step], compare if must_agree else None)
    origins = [tile.origin for tile in tiles]
    return replace(joined, open=functools.partial(_open, joined, tiling)).noting(
        **{
            key: tuple(item for origin in origins for item in getattr(origin, key))
            for key in ("stamps", "notes", "questions")
        }
    )


def _fill_their_box(low: np.ndarray, high: np.ndarray) -> bool:
    if len(low) > _MOST_COMPARED:
        return False
    cuts = [np.unique([low[:, axis], high[:, axis]]) for axis in (0, 1)]
    covered = np.zeros([len(axis) - 1 for axis in cuts], bool)
    for ends in np.stack([low, high], axis=-1):
        covered[*(slice(*np.searchsorted(cuts[axis], ends[axis])) for axis in (0, 1))] = True
    return bool(covered.all())


class _OpenTiles:
    """Opens each tile when it is first read, and keeps only the latest few open."""

    def __init__(self, tiles: Sequence[Source], workspace: Workspace) -> None:
        self._tiles = tiles
        self._scratch = workspace.scratch
        self._kept = workspace.kept
        self._open: dict[int, tuple[Workspace, Callable[[], Read]]] = {}
        workspace.callback(self._close)
        workspace.final_checks.append(self._finish)

    def read(self, number: int, box: Box) -> Slab:
        if number not in self._open:
            if len(self._open) == _OPEN_TILES:
                oldest, _ = self._open.pop(next(iter(self._open)))
                with oldest:
                    oldest.finish()
            workspace = Workspace(self._scratch, kept=self._kept)
            opened = functools.cache(lambda: self._tiles[number].open(workspace))
            self._open[number] = workspace, opened
        self._open[number] = self._open.pop(number)  # It becomes the latest.
        _, reader = self._open[number]
        return reader()(box)

    def _finish(self) -> None:
        for workspace, _ in self._open.values():
            workspace.finish()

    def _close(self) -> None:
        for workspace, _ in self._open.values():
            workspace.close()


def _open(joined: Source, tiling: _Tiling, workspace: Workspace) -> Read:
    finder = BoxFinder(tiling.low, tiling.high)
    opened = _OpenTiles(tiling.tiles, workspace)

    def read(box: Box) -> Slab:
        data = blank(joined, box).data
        owners = np.full(data.shape, -1, np.int32)  # The tile that each value came from.
        stop = np.array([part.stop for part in box])
        for number in finder.meeting(np.array(box_start(box)), stop).tolist():
            workspace.check_running()
            tile = tiling.tiles[number]
            area = box_at(tiling.low[number].tolist(), tile.grid.shape)
            if (shared := intersect(area, box)) is None:
                continue
            slab = opened.read(number, relative(shared, area))
            valid = is_valid(tile, slab)
            where = relative(shared, box)
            values, owner = data[:, *where], owners[:, *where]
            if tiling.compare and (both := valid & (owner >= 0)).any():
                odd = tiling.compare(values, slab.data, both)
                if odd.any():
                    other = tiling.tiles[owner[odd][0]]
                    raise _disagreement(other, tile, joined.grid, odd.max(axis=0), shared)
            is_new = valid & (owner < 0)
            np.copyto(values, slab.data, where=is_new)
            owner[is_new] = number
        return Slab(data, owners >= 0 if joined.masked else None)

    return read


def _differ(first: np.ndarray, second: np.ndarray, both: np.ndarray) -> np.ndarray:
    return both & (first != second)


def _differ_much(first: np.ndarray, second: np.ndarray, both: np.ndarray) -> np.ndarray:
    """Compare resampled tiles: a value is odd if it lies beyond all the other tile's around it."""
    if both.sum() < _FEWEST_COMPARED:
        return np.zeros_like(both)
    around = np.pad(np.where(both, first, np.nan), ((0, 0), (1, 1), (1, 1)), "edge")
    windows = np.lib.stride_tricks.sliding_window_view(around, (3, 3), (1, 2))[both]
    values, odd = second[both], np.zeros_like(both)
    # Without all its neighbours, a pixel is not judged: their NaN makes both tests false.
    odd[both] = (values < windows.min(axis=(1, 2))) | (values > windows.max(axis=(1, 2)))
    return odd & (odd.sum() > _ODD_SHARE * both.sum())


def _disagreement(
    first: Source, second: Source, grid: Grid, odd: np.ndarray, box: Box
) -> SourceError:
    x, y = grid.to_world(np.array(first_index(odd, box))).tolist()
    return SourceError(
        f"{first.path} and {second.path} are tiles of one mosaic, and disagree where they overlap, "
        f"as at x {x:.10g}, y {y:.10g}. If they are dates or cases, put {{time}} or {{case}} in "
        "the pattern. If one has an empty border, give its value with --nodata. Or let one win, "
        "with --overlap FIELD:first or FIELD:last. For those options, add --overwrite too."
    )
