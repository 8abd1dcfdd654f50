"""A raster's grid in another CRS, and the mistakes that degrees invite."""

import math

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry.crs import (
    FULL_TURN,
    crs_name,
    is_in_degrees,
    parse_crs,
    reproject_points,
    same_crs,
)
from chunkify.geometry.grids import Grid
from chunkify.sources.gdal import gdal_settings
from chunkify.sources.ops.longitudes import longitudes_of

_COARSEST = 500  # A grid in degrees that gets this many times coarser is a mistake.


def reprojected(grid: Grid, crs: str) -> Grid:
    """Return GDAL's default grid in a CRS. One across the antimeridian goes on beyond 180."""
    from rasterio.warp import calculate_default_transform

    if not grid.crs:
        raise SourceError("It has no CRS to reproject from. Give it one, or drop --crs.")
    wkt = parse_crs(crs).to_wkt()
    if same_crs(grid.crs, wkt):
        return grid
    outline = grid.outline()
    points = reproject_points(outline, grid.crs, wkt)
    west, east = longitudes_of(grid, _wgs84())
    if _is_torn(points) and east - west < FULL_TURN - 1:
        if not is_in_degrees(wkt):
            raise SourceError(
                f"It crosses the antimeridian, or another edge of {crs_name(wkt)}, and would fall "
                "in two. Use --crs 4326, or a CRS that is centred near it."
            )
        return _in_one_piece(grid, points, wkt)
    if is_in_degrees(grid.crs) and east - west >= FULL_TURN - 1 and east > FULL_TURN * 0.75:
        outline[:, 0] -= FULL_TURN / 2  # The same globe.
    bounds = *outline.min(axis=0), *outline.max(axis=0)
    with gdal_settings():
        transform, width, height = calculate_default_transform(
            parse_crs(grid.crs), parse_crs(wkt), *grid.shape[::-1], *bounds
        )
    return Grid.from_transform((height, width), tuple(transform), wkt)


def check_spacing(grid: Grid, spacing: tuple[float, ...]) -> None:
    """Refuse a spacing that looks like metres for a grid in degrees."""
    steps = np.divide(spacing, grid.spacing)
    is_one_pixel = (steps > np.array(grid.shape) / 1.5).all() and max(grid.shape) > 1
    if is_in_degrees(grid.crs) and min(spacing) >= 1 and (is_one_pixel or steps.min() > _COARSEST):
        raise SourceError(
            f"Its grid is in degrees, {grid.spacing[-1]:.3g} apart, so --spacing "
            f"{listing(f'{n:g}' for n in spacing)} means degrees too. For metres, add --crs "
            f"{_utm_zone(grid)}, which is its UTM zone."
        )


def _wgs84() -> str:
    return str(parse_crs("EPSG:4326").to_wkt())


def _is_torn(outline: np.ndarray) -> bool:
    """Whether a reprojected outline jumps from one edge of the map to the other."""
    x = outline[np.isfinite(outline).all(axis=1), 0]
    return len(x) > 1 and bool(np.abs(np.diff(x)).max() > 0.6 * np.ptp(x))


def _in_one_piece(grid: Grid, outline: np.ndarray, wkt: str) -> Grid:
    """Return a grid across the antimeridian. Like GDAL's, it keeps the diagonal's pixel count."""
    x = np.unwrap(outline[:, 0], period=FULL_TURN)
    x += FULL_TURN if x.min() < -FULL_TURN / 2 else 0
    width, height = np.ptp(x), np.ptp(outline[:, 1])
    step = math.hypot(width, height) / math.hypot(*grid.shape)
    shape = math.ceil(height / step), math.ceil(width / step)
    return Grid.from_transform(shape, (step, 0, x.min(), 0, -step, outline[:, 1].max()), wkt)


def _utm_zone(grid: Grid) -> int:
    east, north = grid.middle
    return (32600 if north >= 0 else 32700) + int((east + 180) % FULL_TURN // 6) + 1
