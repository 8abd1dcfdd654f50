"""Burn shapes onto a grid, slab by slab."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box, box_shape, first_index, whole
from chunkify.geometry.crs import (
    FULL_TURN,
    is_in_degrees,
    nearest_longitudes,
    parse_crs,
    reproject_points,
    same_crs,
)
from chunkify.geometry.grids import Grid
from chunkify.runtime.sizes import MIB
from chunkify.sources.failures import blaming
from chunkify.sources.gdal import gdal_settings
from chunkify.sources.ops.longitudes import longitudes_of
from chunkify.sources.ops.rare_classes import keeping_classes
from chunkify.sources.source import Band, Content, Read, Segment, Slab, Source, Workspace
from chunkify.sources.vectors import Bounds, Layer, shapes_in

_MEMORY = 128 * MIB
_STRAIGHT_PIXELS = 256  # A longer edge is cut up before it is reprojected, since it then bends.


@dataclass(frozen=True, eq=False)
class Shapes(Content):
    """Vectors, which have no grid until they are burnt."""

    layer: Layer
    column: str | None = None
    highest: int | None = 1
    """The highest of the column's numbers. None if it holds names."""
    is_signed: bool = False
    segments: tuple[Segment, ...] | None = None
    spellings: dict[str, str] = field(default_factory=dict)
    """The class that a name stands for, where that is called otherwise."""
    misses: bool = False
    """Whether all the shapes lie outside their image."""
    pixel: tuple[float, ...] = (1, 1)
    """The size of their unit on the image's grid. On a picture they count pixels."""

    def frame(self, grid: Grid) -> Grid:
        """Return a grid in the shapes' own unit."""
        height, width = self.pixel
        return replace(grid, affine=np.diag([1 / width, 1 / height, 1]) @ grid.affine)


def class_name(value: Any) -> str:
    """Return the name in a column's value. QuPath's is JSON, with a colour beside the name."""
    if not isinstance(value, str):
        return str(int(value))
    if value.startswith("{"):
        with contextlib.suppress(ValueError, KeyError, TypeError):
            described = json.loads(value)
            return str(described.get("name") or ": ".join(described["names"]))
    return value.strip()


def in_degrees(layer: Layer) -> bool:
    return bool(layer.crs) and is_in_degrees(_wkt(layer.crs))


@functools.lru_cache(maxsize=64)
def _wkt(crs: str) -> str:
    return str(parse_crs(crs).to_wkt())


def _has_other_crs(layer: Layer, grid: Grid) -> bool:
    return bool(layer.crs and grid.crs and not same_crs(_wkt(layer.crs), grid.crs))


def search_boxes(layer: Layer, grid: Grid) -> Iterator[Bounds]:
    """Yield a grid's bounds among the shapes. In degrees, they may be on both sides of the map."""
    points, turns = grid.outline(), [0.0]
    if _has_other_crs(layer, grid):
        points = reproject_points(points, str(grid.crs), _wkt(layer.crs))
        points = points[np.isfinite(points).all(axis=1)]
    if layer.bounds is None or not len(points):
        return
    low, high = points.min(axis=0), points.max(axis=0)
    if grid.crs and in_degrees(layer):
        low[0], high[0] = longitudes_of(grid, _wkt(layer.crs))
        turns += [-FULL_TURN, FULL_TURN]
        if high[0] - low[0] > FULL_TURN - 1 and _has_other_crs(layer, grid):  # It holds a pole.
            low[1], high[1] = (-90, high[1]) if high[1] < 0 else (low[1], 90)
    margin = 0.02 * (high - low).max()  # For what bends between the points.
    for turn in turns:
        west, south = (low - margin + (turn, 0)).tolist()
        east, north = (high + margin + (turn, 0)).tolist()
        left, bottom, right, top = layer.bounds
        if west <= right and left <= east and south <= top and bottom <= north:
            yield west, south, east, north


def burnt(shapes: Shapes, grid: Grid, classes: Mapping[str, int] | None, overlap: str) -> Source:
    """Return a label on `grid`, whose pixels hold the class of the shape at their centre."""
    path = shapes.layer.path
    if classes is not None and shapes.highest is not None and shapes.layer.bounds:
        raise SourceError(
            f"{path} gives only class numbers, while other labels name their classes. Give --burn "
            "a column that holds names in all of them."
        )
    bands: tuple[Band, ...] = (Band(),)
    highest = max((classes or {}).values(), default=shapes.highest or 1)
    if classes is not None and overlap == "channels":
        bands = tuple(map(Band, classes))
        highest = 1
    needs_int64 = shapes.is_signed or highest >= 2**32
    dtype = np.dtype(np.int64) if needs_int64 else np.min_scalar_type(highest)
    opener = functools.partial(_open, shapes, shapes.frame(grid), classes, overlap, dtype)
    return Source(path, grid, dtype, bands, opener, categorical=True, memory=_MEMORY)


def keeping_small_shapes(
    label: Source, shapes: Shapes, classes: Mapping[str, int] | None
) -> Source:
    """Give a burnt label a pixel of each class whose shapes all lie between pixels' centres."""
    places = functools.partial(_small_shapes, shapes, shapes.frame(label.grid), classes)
    return keeping_classes(label, places)


def _small_shapes(
    shapes: Shapes, grid: Grid, classes: Mapping[str, int] | None, present: Collection[int]
) -> dict[int, np.ndarray]:
    """Find the pixels of shapes that cover no centre, for each class that is not `present`."""
    import shapely

    known = (classes or {}).values() if classes is not None or shapes.column else [1]
    if known and all(number in present for number in known):
        return {}
    found: dict[int, list[np.ndarray]] = {}
    with blaming(shapes.layer.path), gdal_settings():
        for geometry, numbers in _pages(shapes, grid, whole(grid.shape), classes):
            is_lost = ~np.isin(numbers, [0, *present])
            geometry, numbers = geometry[is_lost], numbers[is_lost]
            inside = shapely.get_coordinates(shapely.point_on_surface(geometry))
            indexes = np.rint(grid.to_indexes(inside))
            # One that covers its pixel's centre lost an overlap, as the user chose.
            is_small = ~shapely.intersects_xy(geometry, grid.to_world(indexes))
            is_small &= ((indexes >= 0) & (indexes < grid.shape)).all(axis=1)
            for number in np.unique(numbers[is_small]).tolist():
                found.setdefault(number, []).append(indexes[is_small & (numbers == number)])
    return {number: np.concatenate(indexes) for number, indexes in found.items()}


def _open(
    shapes: Shapes,
    grid: Grid,
    classes: Mapping[str, int] | None,
    overlap: str,
    dtype: np.dtype,
    workspace: Workspace,
) -> Read:
    def pages(box: Box) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for geometry, numbers in _pages(shapes, grid, box, classes):
            workspace.check_running()
            yield geometry, numbers

    def read_channels(box: Box) -> Slab:
        out = np.zeros((len(classes or ()), *box_shape(box)), dtype)
        part = grid.crop(box)
        for geometry, numbers in pages(box):
            for number in np.unique(numbers).tolist():
                of_class = geometry[numbers == number]
                _burn(of_class, np.ones(len(of_class), int), part, out[number - 1])
        return Slab(out)

    def read_map(box: Box) -> Slab:
        """Burn a box. Each pixel's highest and lowest class tell where two overlap."""
        part = grid.crop(box)
        if not shapes.column:
            out = np.zeros(part.shape, dtype)
            for geometry, numbers in pages(box):
                _burn(geometry, numbers, part, out)
            return Slab(out[None])
        # With the sign 1, a pixel keeps its highest class. With -1, it keeps its lowest, negated.
        signs = {"first": [-1], "last": [1]}.get(overlap, [1, -1])
        tops = np.full((len(signs), *part.shape), -np.inf)
        for geometry, numbers in pages(box):
            for top, sign in zip(tops, signs, strict=True):
                order = np.argsort(sign * numbers)
                page = np.full(part.shape, -np.inf)
                _burn(geometry[order], sign * numbers[order], part, page)
                np.maximum(top, page, out=top)
        tops[np.isinf(tops)] = 0
        if len(signs) > 1 and (clashes := tops[0] != -tops[1]).any():
            raise _overlap_error(shapes, classes, box, tops, clashes)
        return Slab((signs[0] * tops[:1]).astype(dtype))

    def read(box: Box) -> Slab:
        with blaming(shapes.layer.path), gdal_settings():
            return read_channels(box) if classes and overlap == "channels" else read_map(box)

    return read


def _overlap_error(
    shapes: Shapes, classes: Mapping[str, int] | None, box: Box, tops: np.ndarray, where: np.ndarray
) -> SourceError:
    names = {number: name for name, number in (classes or {}).items()}
    high, low = (names.get(int(n), int(n)) for n in (tops[0][where][0], -tops[1][where][0]))
    return SourceError(
        f"{shapes.layer.path}: {high!r} overlaps {low!r} at "
        f"{first_index(where, box)}. Use --overlap first or last to let the "
        "order of the classes decide, or --overlap channels to keep one channel for each. Add "
        "--overwrite too, since the store has been begun."
    )


def _pages(
    shapes: Shapes, grid: Grid, box: Box, classes: Mapping[str, int] | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the shapes near a box, in the grid's coordinates, with their class numbers."""
    import shapely

    for area in search_boxes(shapes.layer, grid.crop(box)):
        for geometry, values in shapes_in(shapes.layer, shapes.column, area):
            if classes is None:
                numbers, wanted = values.astype(np.int64), True
            else:
                names = map(class_name, values.tolist())
                numbers = np.array([classes.get(shapes.spellings.get(n, n), 0) for n in names])
                wanted = numbers != 0
            moved = _in_crs_of_grid(geometry, shapes.layer, grid.crop(box), area)
            keep = wanted & ~shapely.is_missing(moved) & ~shapely.is_empty(moved)
            yield moved[keep], numbers[keep]


def _in_crs_of_grid(geometry: np.ndarray, layer: Layer, grid: Grid, area: Bounds) -> np.ndarray:
    import shapely

    low, high = np.reshape(area, (2, 2))
    if _has_other_crs(layer, grid):
        # What lies far away may have no place in the grid's CRS.
        size = (high - low).max()
        is_vast = np.ptp(shapely.bounds(geometry).reshape(-1, 2, 2), axis=1).max(axis=1) > 4 * size
        frame = shapely.box(*(low - size / 4), *(high + size / 4))
        geometry[is_vast] = shapely.intersection(shapely.make_valid(geometry[is_vast]), frame)
        longest = size * _STRAIGHT_PIXELS / max(grid.shape)
        is_long = shapely.length(geometry) > longest
        geometry[is_long] = shapely.segmentize(geometry[is_long], longest)
        crs = _wkt(layer.crs), str(grid.crs)
        geometry = shapely.transform(geometry, lambda points: reproject_points(points, *crs))
        if not is_in_degrees(grid.crs):
            return geometry
        return shapely.transform(geometry, lambda xy: nearest_longitudes(xy, grid.middle[0]))
    if not (is_in_degrees(grid.crs) and layer.crs):
        return geometry
    turn = FULL_TURN * round((grid.middle[0] - (low[0] + high[0]) / 2) / FULL_TURN)
    return shapely.transform(geometry, lambda points: points + np.array([turn, 0]))


def _burn(geometry: np.ndarray, numbers: np.ndarray, grid: Grid, out: np.ndarray) -> None:
    """Burn shapes into the pixels whose centres they cover. Later shapes cover earlier ones."""
    import rasterio.features

    if len(geometry):
        pairs = zip(geometry, numbers.tolist(), strict=True)
        rasterio.features.rasterize(pairs, out=out, transform=rasterio.Affine(*grid.transform))
