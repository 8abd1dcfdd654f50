"""Windows at regular steps. Each is computed from its index, so no list of them exists."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError, check_choice
from chunkify.geometry import Shape, parse_extent
from chunkify.sampling.regions import regions_of
from chunkify.sampling.windows import (
    EDGES,
    Bound,
    Picks,
    Size,
    centred_on,
    shifted_inside,
    window_size,
)
from chunkify.store.format.schema import digest
from chunkify.store.store import Store, parts_of


class _Lattice:
    """Numbers the points of one lattice a region, in C order."""

    def __init__(self, counts: np.ndarray) -> None:
        self._counts = counts
        self._bounds = np.concatenate([[0], np.cumsum(counts.prod(axis=1))])
        self.count = int(self._bounds[-1])

    def locate(self, indexes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        region = np.searchsorted(self._bounds, indexes, side="right") - 1
        rest, places = indexes - self._bounds[region], self._counts[region]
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
    return -(-np.maximum(extents - size, 0) // steps) + 1


@dataclass(frozen=True)
class GridWindows:
    """Windows that cover every voxel, sharing `overlap` of their length with the next.

    The last window on an axis is moved back inside the case.
    """

    overlap: float | Sequence[float] = 0.0
    size: Size = None

    def __post_init__(self) -> None:
        if not all(0 <= share < 1 for share in np.ravel(self.overlap)):
            raise UsageError(f"overlap cannot be {self.overlap}. Give a share from 0 to below 1.")

    def _bind(self, store: Store) -> Bound:
        size = window_size(store, self.size)
        regions, steps = regions_of(store, size), grid_steps(size, self.overlap)
        lattice = _Lattice(grid_counts(regions.high - regions.low, size, steps))

        def take(indexes: np.ndarray, seed: int, epoch: int) -> Picks:
            region, places = lattice.locate(indexes)
            low, high = regions.low[region], regions.high[region]
            return Picks(
                regions.cases[region], shifted_inside(low + places * steps, size, low, high)
            )

        overlapping = bool((steps < size).any()) or size != store.patch
        return Bound(size, lattice.count, take, digest("grid", steps.tolist()), overlapping)


@dataclass(frozen=True)
class CenteredWindows:
    """One window centred on every `step`-th index of each axis, or, for None, on its middle.

    At a case's edge a window is padded (`"pad"`), moved inside (`"shift"`) or left out (`"skip"`).
    """

    step: int | Sequence[int | None] = 1
    edge: str = "pad"
    size: Size = None

    def __post_init__(self) -> None:
        check_choice("edge", self.edge, EDGES)
        parse_extent(self.step, "step")

    def _bind(self, store: Store) -> Bound:
        index, size = parts_of(store)[0], window_size(store, self.size)
        regions, given = regions_of(store, size), parse_extent(self.step, "step", index.ndim)
        shapes, before = index.shapes[regions.cases], np.array(size) // 2
        middle = np.array([step is None for step in given])
        origins = np.where(middle, shapes // 2, 0)
        steps = np.where(middle, shapes, [step or 1 for step in given])
        # Only at a case's own edge may a window reach past its region.
        lenient = self.edge != "skip"
        low = np.where((regions.low == 0) & lenient, 0, regions.low + before)
        high = np.where(
            (regions.high == shapes) & lenient, shapes - 1, regions.high - size + before
        )
        first = -((origins - low) // steps)
        lattice = _Lattice(np.maximum((high - origins) // steps - first + 1, 0))

        def take(indexes: np.ndarray, seed: int, epoch: int) -> Picks:
            region, places = lattice.locate(indexes)
            points = origins[region] + (first[region] + places) * steps[region]
            return centred_on(regions.cases[region], points, size, shapes[region], self.edge)

        return Bound(
            size, lattice.count, take, digest("centered", given, self.edge), overlapping=True
        )
