"""Let a raster in degrees count its longitudes as another grid does: from -180, or from 0."""

import functools
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box, relative
from chunkify.geometry.crs import FULL_TURN, is_in_degrees, reproject_points, same_crs
from chunkify.geometry.grids import TOLERANCE, Grid
from chunkify.sources.ops.place import blank, needs_mask, paste
from chunkify.sources.source import Read, Slab, Source, Workspace

_SPARE_COLUMNS = 8


def longitudes_of(grid: Grid, crs: str) -> tuple[float, float]:
    """Return a grid's west and east in degrees, without a jump. Around a pole, a full turn."""
    points = grid.outline()
    if same_crs(grid.crs, crs):
        return points[:, 0].min(), points[:, 0].max()
    found = reproject_points(points, str(grid.crs), crs)[:, 0]
    found = np.unwrap(found[np.isfinite(found)], period=FULL_TURN)
    return (found.min(), found.max()) if len(found) else (-FULL_TURN / 2, FULL_TURN / 2)


def facing(source: Source, target: Grid) -> Source:
    """Shift a raster so that its pixels on `target` are side by side, and at its longitudes."""
    grid = source.grid
    if grid is target or not (is_in_degrees(grid.crs) and target.crs):
        return source
    west, east = longitudes_of(grid, str(grid.crs))
    left, right = longitudes_of(target, str(grid.crs))
    slack = TOLERANCE * min(grid.spacing)
    if west - slack <= left and right <= east + slack:
        return source
    turns = [n * FULL_TURN for n in (-2, -1, 0, 1, 2)]
    meeting = [turn for turn in turns if west + turn < right - slack and left + slack < east + turn]
    if len(meeting) > 1:
        return _rolled(source, (left + right) / 2)
    if not any(meeting):
        return source
    affine = grid.affine.copy()
    affine[0, -1] += meeting[0]
    return replace(source, grid=replace(grid, affine=affine))


def _rolled(source: Source, middle: float) -> Source:
    """Return a full turn of columns around a longitude, and a few more for interpolating."""
    grid = source.grid
    step = abs(grid.affine[0, 1])
    period = round(FULL_TURN / step) if step else 0
    if grid.affine[0, 0] or grid.affine[1, 1] or abs(period * step - FULL_TURN) > TOLERANCE * step:
        raise SourceError(
            f"The edge of {source.path} runs through the grid that it is needed on, and its "
            "columns do not divide 360 degrees of longitude evenly. Warp it there with gdalwarp."
        )
    first = round((middle - grid.affine[0, -1]) / grid.affine[0, 1]) - period // 2 - _SPARE_COLUMNS
    return replace(
        source,
        grid=grid.crop(
            (slice(0, grid.shape[0]), slice(first, first + period + 2 * _SPARE_COLUMNS))
        ),
        open=functools.partial(_open_rolled, source, first, period),
        masked=source.masked or (grid.shape[1] < period and needs_mask(source)),
    )


def _open_rolled(source: Source, first: int, period: int, workspace: Workspace) -> Read:
    inner = source.open(workspace)
    width = min(source.grid.shape[1], period)

    def read(box: Box) -> Slab:
        rows, columns = box
        out = blank(source, box)
        for turn in range((first + columns.start) // period, (first + columns.stop) // period + 1):
            origin = turn * period - first  # Where the file's first column lies.
            start, stop = max(columns.start, origin), min(columns.stop, origin + width)
            if start < stop:
                part = inner((rows, slice(start - origin, stop - origin)))
                paste(out, relative((rows, slice(start, stop)), box), part)
        return out

    return read
