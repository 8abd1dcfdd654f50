"""Windows at regular steps. Each is computed from its index, so no list of them exists."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from chunkify.errors import UsageError, check_choice, shown
from chunkify.geometry.boxes import Shape, ceil_div, parse_extent
from chunkify.numeric.digests import digest
from chunkify.sampling.dates import validity_for
from chunkify.sampling.regions import regions_of
from chunkify.sampling.windows import (
    EDGES,
    BoundWindows,
    Size,
    WindowBatch,
    centred_on,
    shifted_inside,
    size_range,
    window_size,
)
from chunkify.store.view import View

_CHECKED_AT_ONCE = 1 << 16


class Lattice:
    """Numbers the points of several lattices, one for each region, in C order."""

    def __init__(self, counts: np.ndarray) -> None:
        self._counts = counts
        self._bounds = np.concatenate([[0], np.cumsum(counts.prod(axis=1))])
        self.count = int(self._bounds[-1])

    def locate(self, indexes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the region of each numbered point, and its place in that region's lattice."""
        region = np.searchsorted(self._bounds, indexes, side="right") - 1
        rest = indexes - self._bounds[region]
        places = self._counts[region]
        for axis in reversed(range(places.shape[1])):
            rest, places[:, axis] = np.divmod(rest, places[:, axis])
        return region, places


def grid_steps(size: Shape, overlap: float | Sequence[float]) -> np.ndarray:
    if np.size(overlap) not in (1, len(size)):
        raise UsageError(
            f"overlap={overlap} does not fit {len(size)} axes. Give one share, or one each."
        )
    return np.maximum(1, np.floor(np.multiply(size, np.subtract(1, overlap)) + 1e-9)).astype(int)


def grid_counts(extents: np.ndarray, size: Shape, steps: np.ndarray) -> np.ndarray:
    return ceil_div(np.maximum(extents - size, 0), steps) + 1


@dataclass(frozen=True)
class GridWindows:
    """Windows that cover every voxel. The last on an axis is moved back inside the case.

    Args:
        overlap: The share of a window that it has in common with the next, or one for each axis.
        size: The window. By default, the store's patch. `"all"` gives whole cases: of any shape,
            if a batch holds one.
        min_valid: Leave out the windows of which a smaller share is real data.

    Example:
        >>> len(chunkify.Loader("ct.zarr", chunkify.GridWindows()))
        32
    """

    overlap: float | Sequence[float] = 0.0
    size: Size = None
    min_valid: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.min_valid, Real) or not 0 <= self.min_valid <= 1:
            raise UsageError(f"min_valid cannot be {shown(self.min_valid)}. Give a share up to 1.")
        try:
            is_valid = all(0 <= share < 1 for share in np.ravel(self.overlap))
        except (TypeError, ValueError):
            raise UsageError(
                f"overlap cannot be {shown(self.overlap)}. Give a number, or one for each axis."
            ) from None
        if not is_valid:
            raise UsageError(f"overlap cannot be {self.overlap}. Give a share from 0 to below 1.")

    def _bind(self, view: View) -> BoundWindows:
        least, size = size_range(view, self.size)
        if view.blocks or self.min_valid:
            size = window_size(view, self.size)
        varies = np.not_equal(least, size)
        regions = regions_of(view, size)
        steps = grid_steps(size, self.overlap)
        lattice = Lattice(grid_counts(regions.high - regions.low, size, steps))

        def take(indexes: np.ndarray, seed: int, epoch: int) -> WindowBatch:
            region, places = lattice.locate(indexes)
            low, high = regions.low[region], regions.high[region]
            starts = shifted_inside(low + places * steps, size, low, high)
            return WindowBatch(regions.cases[region], np.where(varies, 0, starts))

        overlapping = bool((steps < size).any()) or size != view.index.schema.patch
        bound = BoundWindows(size, lattice.count, take, digest("grid", steps.tolist()), overlapping)
        bound = replace(bound, whole_axes=tuple(np.flatnonzero(varies).tolist()))
        return _with_enough_data(bound, view, self.min_valid) if self.min_valid else bound


def _with_enough_data(bound: BoundWindows, view: View, share: float) -> BoundWindows:
    validity = validity_for(view, bound.size, share)
    parts = []
    for start in range(0, bound.count, _CHECKED_AT_ONCE):
        indexes = np.arange(start, min(start + _CHECKED_AT_ONCE, bound.count))
        windows = bound.take(indexes, 0, 0)
        parts.append(indexes[validity.enough(windows.cases, windows.starts)])
    kept = np.concatenate(parts)
    return replace(
        bound,
        count=len(kept),
        take=lambda indexes, seed, epoch: bound.take(kept[indexes], seed, epoch),
        identity=digest(bound.identity, float(share)),
    )


@dataclass(frozen=True)
class CenteredWindows:
    """Windows centred on a lattice of voxels. A batch's `center` is that voxel in each window.

    Args:
        step: The voxels from one centre to the next, or one step for each axis. None takes only
            the middle of an axis.
        edge: At a case's edge a window is padded (`"pad"`), moved inside (`"shift"`) or left out
            (`"skip"`).
        size: The window. By default, the store's patch.

    Example:
        >>> slices = chunkify.CenteredWindows((1, None, None), size=(3, 32, 32))
        >>> len(chunkify.Loader("ct.zarr", slices))
        96
    """

    step: int | Sequence[int | None] = 1
    edge: str = "pad"
    size: Size = None

    def __post_init__(self) -> None:
        check_choice("edge", self.edge, EDGES)
        parse_extent(self.step, "step")

    def _bind(self, view: View) -> BoundWindows:
        index = view.index
        size = window_size(view, self.size)
        regions = regions_of(view, size)
        given = parse_extent(self.step, "step", index.ndim)
        shapes = index.shapes[regions.cases]
        before = np.array(size) // 2
        middle = np.array([step is None for step in given])
        origins = np.where(middle, shapes // 2, 0)
        steps = np.where(middle, shapes, [step or 1 for step in given])
        # Only at a case's own edge may a window reach past its region.
        lenient = self.edge != "skip"
        low = np.where((regions.low == 0) & lenient, 0, regions.low + before)
        high = np.where(
            (regions.high == shapes) & lenient, shapes - 1, regions.high - size + before
        )
        first = ceil_div(low - origins, steps)
        lattice = Lattice(np.maximum((high - origins) // steps - first + 1, 0))

        def take(indexes: np.ndarray, seed: int, epoch: int) -> WindowBatch:
            region, places = lattice.locate(indexes)
            points = origins[region] + (first[region] + places) * steps[region]
            return centred_on(regions.cases[region], points, size, shapes[region], self.edge)

        return BoundWindows(
            size, lattice.count, take, digest("centered", given, self.edge), overlapping=True
        )
