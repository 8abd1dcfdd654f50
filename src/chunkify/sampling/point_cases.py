"""Find the case and the voxel that each point lies in."""

import functools
import itertools
from typing import Any

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.crs import is_in_degrees, parse_crs, reproject_points
from chunkify.geometry.grids import Grid
from chunkify.numeric.grouping import BoxFinder, rows_by_value
from chunkify.runtime.threads import cached_property
from chunkify.sampling.dates import validity_for
from chunkify.sampling.listed import case_numbers
from chunkify.sampling.point_files import COORDINATES, PointTable
from chunkify.store.format.index import Index
from chunkify.store.view import View


def locate_points(
    index: Index, table: PointTable, crs: Any, allows_unknown_cases: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's case (-1 for none), and its voxel's indexes there.

    A point goes to the first case that has data there, or else to the first that contains it.
    """
    coordinates, is_world = _coordinates(index, table)
    rows_of = _rows_by_named_case(index, table, allows_unknown_cases)
    cases = np.full(len(coordinates), -1)
    voxels = np.zeros(coordinates.shape, np.int64)
    is_on_data = np.zeros(len(coordinates), bool)
    in_crs: dict[str | None, _PointIndex] = {}
    validity = functools.cache(lambda: validity_for(View(index), (1,) * index.ndim, 1))
    for case in range(len(index)) if rows_of is None else sorted(rows_of.keys() - {-1}):
        grid = index.grid(case)
        if is_world:
            if grid.crs not in in_crs:
                in_crs[grid.crs] = _PointIndex(_projected(coordinates, crs, grid), grid.crs)
            point_index = in_crs[grid.crs]
            rows = point_index.near(grid) if rows_of is None else rows_of[case]
            rows = rows[~is_on_data[rows]]
            found = np.floor(grid.to_indexes(point_index.points[rows]) + 0.5 + 1e-9)
        else:
            rows = np.arange(len(coordinates)) if rows_of is None else rows_of[case]
            found = np.floor(coordinates[rows])
        inside = ((found >= 0) & (found < grid.shape)).all(axis=1)
        rows, found = rows[inside], found[inside].astype(np.int64)
        takes = cases[rows] < 0
        if not takes.all():  # Voxels are read only for points that several cases contain.
            shared = rows[~takes]
            is_on_data[shared] = validity().enough(cases[shared], voxels[shared])
            has_data_here = validity().enough(np.full(len(shared), case), found[~takes])
            takes[~takes] = has_data_here & ~is_on_data[shared]
            is_on_data[shared] |= has_data_here
        cases[rows[takes]] = case
        voxels[rows[takes]] = found[takes]
    return cases, voxels


def _coordinates(index: Index, table: PointTable) -> tuple[np.ndarray, bool]:
    """Return the points as `(points, axes)`, and whether they are world coordinates."""
    columns = table.columns
    world, indexes = COORDINATES[: index.ndim], COORDINATES[-index.ndim :]
    given = tuple(role for role in COORDINATES if role in columns)
    if given not in (world, indexes):
        raise UsageError(
            f"Points in {index.ndim}D need {'=, '.join(world)}= or else {'=, '.join(indexes)}=."
        )
    if given == indexes and "case" not in columns and len(index) > 1:
        raise UsageError("Indexes do not say which case a point is in. Name a column with case=.")
    try:
        return np.column_stack([columns[role] for role in given]).astype(float), given == world
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"The points' coordinates must be numbers: {error}.") from None


def _rows_by_named_case(
    index: Index, table: PointTable, allows_unknown: bool
) -> dict[int, np.ndarray] | None:
    """Group the points by their column of cases, if they have one. An unknown case is -1."""
    if "case" not in table.columns:
        return None
    names = np.array(table.columns["case"], str)
    known = np.isin(names, index.names) if allows_unknown else slice(None)
    numbers = np.full(len(names), -1)
    numbers[known] = case_numbers(index, names[known])
    return rows_by_value(numbers)


def _projected(coordinates: np.ndarray, crs: Any, grid: Grid) -> np.ndarray:
    if crs is None:
        return coordinates
    if grid.crs is None:
        raise UsageError(
            "The points have a CRS, but the store has none. Give its own coordinates, without crs=."
        )
    try:
        parse_crs(str(crs))
    except ValueError as error:
        raise UsageError(f"crs cannot be {crs!r}: {error}. Give a code such as 4326.") from None
    return reproject_points(coordinates, str(crs), grid.crs)


class _PointIndex:
    """Points in one CRS, with a spatial index."""

    def __init__(self, points: np.ndarray, crs: str | None) -> None:
        self.points = points
        self._wraps = is_in_degrees(crs)

    def near(self, grid: Grid) -> np.ndarray:
        """The rows of all the points in a grid, and of a few around it."""
        corners = grid.to_world(np.array([*itertools.product(*((-1, n) for n in grid.shape))]))
        low, high = corners.min(axis=0), corners.max(axis=0)
        if not self._wraps:
            return self._finder.meeting(low, high)
        turns = np.arange(low[0] // 360, high[0] // 360 + 1)[:3, None] * (360, 0)
        found = [self._finder.meeting(low - turn, high - turn) for turn in turns]
        return np.unique(np.concatenate(found))

    @cached_property
    def _finder(self) -> BoxFinder:
        places = np.where(np.isfinite(self.points), self.points, np.nan)
        if self._wraps:
            places[:, 0] %= 360
        return BoxFinder(places, places)
