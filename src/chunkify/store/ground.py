"""Find where georeferenced cases overlap."""

from collections.abc import Iterator

import numpy as np

from chunkify.geometry.crs import is_in_degrees, nearest_longitudes, reproject_points, same_crs
from chunkify.geometry.grids import Grid
from chunkify.numeric.grouping import BoxFinder, rows_by_value

_POINTS_A_SIDE = 5  # In another CRS a box's sides are curves.
_GLOBE_MARGIN = 0.1  # A share of a case's extent, which covers the curves between those points.


def footprints(
    source: Grid, target: Grid, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The bounds in `target` of boxes in `source`, both counted from the first pixel's corner.

    A box that has no place in the target's CRS gets infinite bounds, the wrong way round.
    """
    curved = not same_crs(source.crs, target.crs)
    world = _world_points(source, low, high, _POINTS_A_SIDE if curved else 2)
    return _bounds_in(target, world, source.crs)


class Outlines:
    """The outlines of many georeferenced cases, which are numbered by their place in `grids`."""

    def __init__(self, grids: list[Grid]) -> None:
        self._grids = grids
        self._points = _outlines(grids, 0)
        self._systems = np.unique([str(grid.crs) for grid in grids], return_inverse=True)[1]

    def bounds_in(self, case: int, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of other whole cases in one case's pixels, as `footprints` gives them."""
        low, high = np.empty((2, len(others), 2))
        for rows in rows_by_value(self._systems[others]).values():
            points, crs = self._points[others[rows]], self._grids[others[rows[0]]].crs
            low[rows], high[rows] = _bounds_in(self._grids[case], points, crs)
        return low, high

    def earlier_neighbours(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each case that may overlap cases with lower numbers, together with those cases."""
        for has_crs in (True, False):  # A world file without a CRS is on a plane of its own.
            cases = np.flatnonzero([bool(grid.crs) == has_crs for grid in self._grids])
            if len(cases) > 1:
                # A tenth of a pixel inside, so that tiles which only touch are no neighbours.
                low, high = _bounds([self._grids[case] for case in cases], inset=0.1)
                finder = BoxFinder(low, high)
                for at, case in enumerate(cases.tolist()):
                    others = finder.meeting(low[at], high[at])
                    if len(earlier := cases[others[others < at]]):
                        yield case, earlier


def meeting_pairs(cases: list[Grid], tiles: list[Grid]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each case's number, with those of the tiles that it may overlap or border on."""
    if cases:
        low, high = _bounds([*cases, *tiles], inset=-1)
        finder = BoxFinder(low[len(cases) :], high[len(cases) :])
        yield from ((at, finder.meeting(low[at], high[at])) for at in range(len(cases)))


def _bounds_in(target: Grid, world: np.ndarray, crs: str | None) -> tuple[np.ndarray, np.ndarray]:
    if not same_crs(crs, target.crs) and world.size:
        flat = reproject_points(world.reshape(-1, 2), str(crs), str(target.crs))
        world = flat.reshape(world.shape)
    # A box's points stay together, on whichever side of the target's longitudes they are.
    if is_in_degrees(target.crs):
        firsts = nearest_longitudes(world[:, :1], target.middle[0])[..., 0]
        world = nearest_longitudes(world, np.where(np.isnan(firsts), target.middle[0], firsts))
    inverse = np.linalg.inv(target.affine[:2, :2])
    points = (world - target.affine[:2, 2]) @ inverse.T + 0.5
    return (
        np.fmin.reduce(points, axis=1, initial=np.inf),
        np.fmax.reduce(points, axis=1, initial=-np.inf),
    )


def _outlines(grids: list[Grid], inset: float) -> np.ndarray:
    low = np.full((1, 2), inset)
    return np.concatenate(
        [_world_points(grid, low, np.array([grid.shape]) - inset, _POINTS_A_SIDE) for grid in grids]
    )


def _bounds(grids: list[Grid], inset: float) -> tuple[np.ndarray, np.ndarray]:
    """A box around each grid: in their shared CRS, or else in 3D, which has no date line."""
    points = _outlines(grids, inset)
    systems = np.array([str(grid.crs) for grid in grids], object)
    is_past_180 = is_in_degrees(grids[0].crs) and (np.abs(points[..., 0]) > 180).any()
    if len(set(systems)) == 1 and not is_past_180:
        return points.min(axis=1), points.max(axis=1)
    for crs in set(systems):
        in_crs = points[systems == crs]
        degrees = reproject_points(in_crs.reshape(-1, 2), crs, "EPSG:4326")
        points[systems == crs] = degrees.reshape(in_crs.shape)
    east, north = np.moveaxis(np.radians(points), -1, 0)
    globe = np.stack(
        [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1
    )
    low, high = np.fmin.reduce(globe, axis=1), np.fmax.reduce(globe, axis=1)
    margin = _GLOBE_MARGIN * (high - low).max(axis=1, keepdims=True)
    return low - margin, high + margin


def _world_points(grid: Grid, low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    """`(boxes, count * count, 2)`: the world's x and y at points spread over each box."""
    steps = np.linspace(0, 1, count)
    shares = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    indexes = low[:, None] + shares * (high - low)[:, None] - 0.5
    return grid.to_world(indexes)
