"""Where georeferenced cases lie on one another."""

import numpy as np

from chunkify.crs import is_in_degrees, nearest_longitudes, reproject_points, same_crs
from chunkify.geometry import Grid

_POINTS_A_SIDE = 5  # In another CRS a box's sides are curves.
_GLOBE_MARGIN = 0.1  # Of a case's extent, for what lies between those points.


def footprints(
    source: Grid, target: Grid, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The bounds in `target` of boxes in `source`, both counted from the first pixel's corner.

    A box that has no place in the target's CRS gets infinite bounds, the wrong way round.
    """
    curved = not same_crs(source.crs, target.crs)
    world = _world_points(source, low, high, _POINTS_A_SIDE if curved else 2)
    if curved and world.size:
        flat = reproject_points(world.reshape(-1, 2), str(source.crs), str(target.crs))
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


def earlier_neighbours(grids: dict[int, Grid]) -> dict[int, list[int]]:
    """For each case that may overlap cases with lower numbers, those cases."""
    found: dict[int, list[int]] = {}
    for has_crs in (True, False):  # A world file without a CRS is on a plane of its own.
        cases = [case for case, grid in grids.items() if bool(grid.crs) == has_crs]
        if len(cases) > 1:
            for a, b in _overlapping_pairs([grids[case] for case in cases]):
                earlier, later = sorted((cases[a], cases[b]))
                found.setdefault(later, []).append(earlier)
    return {case: sorted(found[case]) for case in sorted(found)}


def _overlapping_pairs(grids: list[Grid]) -> list[tuple[int, int]]:
    low, high = _bounds(grids)
    order = np.argsort(low[:, 0])
    low, high = low[order], high[order]
    pairs = []
    for at, stop in enumerate(np.searchsorted(low[:, 0], high[:, 0]).tolist()):
        others = slice(at + 1, stop)
        meets = ((low[others] < high[at]) & (low[at] < high[others])).all(axis=1)
        pairs += [(int(order[at]), other) for other in order[others][meets].tolist()]
    return pairs


def _bounds(grids: list[Grid]) -> tuple[np.ndarray, np.ndarray]:
    """A box around each grid: in their one CRS, or else in space, which has no date line."""
    # A tenth of a pixel inside, so that tiles which only touch are no neighbours.
    points = np.concatenate(
        [
            _world_points(grid, np.full((1, 2), 0.1), np.array([grid.shape]) - 0.1, _POINTS_A_SIDE)
            for grid in grids
        ]
    )
    systems = np.array([str(grid.crs) for grid in grids], object)
    is_past_180 = is_in_degrees(grids[0].crs) and (np.abs(points[..., 0]) > 180).any()
    if len(set(systems)) == 1 and not is_past_180:
        return points.min(axis=1), points.max(axis=1)
    for crs in set(systems):
        own = points[systems == crs]
        degrees = reproject_points(own.reshape(-1, 2), crs, "EPSG:4326")
        points[systems == crs] = degrees.reshape(own.shape)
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
