"""The blocks of a spatial split, and the side that each is on.

Each case is cut into blocks of its own. Where georeferenced cases overlap, those could put one
piece of ground on two sides. The later case then cuts its blocks back to the ground that no
earlier case covers. For the shared ground, it borrows the blocks of the earlier cases.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from chunkify.errors import UsageError, warn
from chunkify.geometry.boxes import Shape, box_sums, format_shape, running_sums
from chunkify.geometry.grids import TOLERANCE, Grid
from chunkify.store.format.index import Index
from chunkify.store.ground import Outlines, footprints
from chunkify.store.view import Blocks

Boxes = tuple[np.ndarray, np.ndarray]
"""One box a row, from the first array's corner up to the second's."""

_UNUSED = -1
_MOST_PAIRS = 1 << 20  # Pairs of a block and a hole that are compared at once.


@dataclass(frozen=True)
class _Lattice:
    """The grid of blocks of one case. The last block on an axis takes the remainder."""

    shape: np.ndarray
    edge: np.ndarray
    sides: np.ndarray
    """For each block the number of its view, or `_UNUSED` if it was given up."""
    trimmed: Boxes | None = None
    """What is left of each block, indexed like `sides`, if some were cut back."""

    def places(self, points: np.ndarray) -> np.ndarray:
        """The place of each point's block: its index into `sides`."""
        last = np.array(self.sides.shape) - 1
        return np.clip(np.floor(points / self.edge), 0, last).astype(np.int64)

    def all_places(self) -> np.ndarray:
        return np.argwhere(np.ones(self.sides.shape, bool))

    def boxes(self, places: np.ndarray) -> Boxes:
        if self.trimmed is None:
            return self.whole_boxes(places)
        return self.trimmed[0][tuple(places.T)], self.trimmed[1][tuple(places.T)]

    def whole_on(self, side: int) -> np.ndarray:
        """Which blocks are on a side, and were not cut back."""
        return (self.sides == side) & self.is_whole(self.all_places()).reshape(self.sides.shape)

    def is_whole(self, places: np.ndarray) -> np.ndarray:
        """Which of these blocks were not cut back."""
        return np.asarray(np.equal(self.boxes(places), self.whole_boxes(places)).all(axis=(0, 2)))

    def fits_window(self, low: np.ndarray, high: np.ndarray, size: Shape) -> np.ndarray:
        """Which boxes can hold a window, or the whole case on an axis where that is shorter."""
        return np.asarray((high - low >= np.minimum(size, self.shape)).all(axis=1))

    def whole_boxes(self, places: np.ndarray) -> Boxes:
        is_last = places + 1 == self.sides.shape
        return places * self.edge, np.where(is_last, self.shape, (places + 1) * self.edge)

    def count_under(self, chosen: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """How many of the chosen blocks each box touches. Corners may be fractional."""
        low, high = np.maximum(low + TOLERANCE, 0), np.minimum(high - TOLERANCE, self.shape)
        meets = (low < high).all(axis=1)
        first, last = self.places(low[meets]), self.places(high[meets]) + 1
        counts = np.zeros(len(low), np.int64)
        counts[meets] = box_sums(running_sums(chosen), first, last)
        return counts


class SplitBlocks:
    """The blocks of all the cases of one split, for any of its sides."""

    def __init__(self, index: Index, blocks: Blocks) -> None:
        self._index, self._blocks = index, blocks
        self._lattices: dict[int, _Lattice] = {}
        self._overlapped: dict[int, np.ndarray] = {}
        """For each case that was cut back, the earlier cases that it overlaps."""
        self._first_on_grid: dict[int, int] = {}
        self._grids: dict[int, Grid] = {}
        self._can_lend = functools.cache(self._cases_that_can_lend)
        self._borrowed = functools.lru_cache(maxsize=1024)(self._borrow)
        if index.schema.kind == "raster":
            self._resolve_overlaps()

    def boxes(self, case: int, side: int, size: Shape) -> Boxes:
        """The boxes of a case that are on a side, and can hold a window."""
        case = self._first_on_grid.get(case, case)
        lattice = self._checked_lattice(case, size)
        low, high = lattice.boxes(np.argwhere(lattice.sides == side))
        fits_window = lattice.fits_window(low, high, size)
        parts = [(low[fits_window], high[fits_window])]
        for lender in self._lenders(case, size):
            parts.append(self._borrowed(case, lender, side, size)[1])
        lows, highs = zip(*parts, strict=True)
        return np.concatenate(lows), np.concatenate(highs)

    def holds(self, case: int, side: int, starts: np.ndarray, size: Shape) -> np.ndarray:
        """Which windows touch only blocks of this side."""
        case = self._first_on_grid.get(case, case)
        lattice = self._checked_lattice(case, size)
        held = np.ones(len(starts), bool)
        for corner in itertools.product(*((0, n - 1) for n in size)):
            places = lattice.places(starts + corner)
            held &= lattice.sides[tuple(places.T)] == side
            if lattice.trimmed:
                block = lattice.whole_boxes(places)
                part = np.clip(starts, *block), np.clip(starts + size, *block)
                held &= _within(*part, *lattice.boxes(places))
        window = np.clip(starts, 0, lattice.shape), np.clip(starts + size, 0, lattice.shape)
        for lender in self._lenders(case, size):
            lent = self._lattice(lender)
            low, high = footprints(self._grids[case], self._grids[lender], *window)
            inside = _within(low, high, 0, lent.shape)
            held |= inside & (lent.count_under(~lent.whole_on(side), low, high) == 0)
        return held

    def around(
        self, case: int, side: int, points: np.ndarray, size: Shape
    ) -> tuple[Boxes, np.ndarray]:
        """The box around each point, and whether it is one of those that `boxes` gives."""
        case = self._first_on_grid.get(case, case)
        lattice = self._lattice(case)
        places = lattice.places(points)
        low, high = lattice.boxes(places)
        found = lattice.sides[tuple(places.T)] == side
        if lattice.trimmed:
            found &= lattice.fits_window(low, high, size) & _within(points, points + 1, low, high)
        for lender in self._lenders(case, size):
            lent = self._lattice(lender)
            numbers, (lent_low, lent_high) = self._borrowed(case, lender, side, size)
            if not len(numbers):
                continue
            centres = footprints(self._grids[case], self._grids[lender], points + 0.5, points + 0.5)
            wanted = np.ravel_multi_index(tuple(lent.places(centres[0]).T), lent.sides.shape)
            rows = np.minimum(np.searchsorted(numbers, wanted), len(numbers) - 1)
            inside = _within(points, points + 1, lent_low[rows], lent_high[rows])
            low[inside], high[inside] = lent_low[rows[inside]], lent_high[rows[inside]]
            found |= inside
        return (low, high), found

    def _resolve_overlaps(self) -> None:
        """Cut back each case whose blocks overlap another side's blocks in an earlier case."""
        firsts: dict[object, int] = {}
        for case in self._blocks.cases(len(self._index)).tolist():
            grid = self._index.grid(case)
            if grid.located:
                first = firsts.setdefault((grid.crs, grid.shape, grid.affine.tobytes()), case)
                self._first_on_grid[case], self._grids[first] = first, grid
        cases = np.array(sorted(self._grids), np.int64)
        if len(cases) < 2:
            return
        outlines = Outlines([self._grids[case] for case in cases.tolist()])
        for at, others in outlines.earlier_neighbours():
            case = int(cases[at])
            neighbours = cases[others]
            sides = self._lattice(case).sides.reshape(-1)
            touched = np.zeros(len(sides), bool)
            leaks = False
            for side, overlaps in self._overlaps_by_side(case, neighbours.tolist()):
                touched |= overlaps
                leaks |= bool((overlaps & (sides != side)).any())
                if leaks and touched.all():
                    break
            if leaks:
                self._lattices[case] = self._cut_back(case, outlines.bounds_in(at, others), touched)
                self._overlapped[case] = neighbours

    def _cut_back(self, case: int, holes: Boxes, touched: np.ndarray) -> _Lattice:
        """Shrink each touched block to its largest box outside the holes, taken in order."""
        lattice = self._lattice(case)
        low, high = lattice.boxes(lattice.all_places())
        hole_low, hole_high = holes
        rows = np.flatnonzero(touched)
        while len(rows) and len(hole_low):
            low[rows], high[rows] = _largest_outside(
                low[rows], high[rows], hole_low[0], hole_high[0]
            )
            rows = rows[(low[rows] < high[rows]).all(axis=1)]
            # Dates of one scene leave thin strips, which few of the other holes can still cut.
            hole_low, hole_high = hole_low[1:], hole_high[1:]
            if len(rows) * len(hole_low) <= _MOST_PAIRS:
                first, last = hole_low[:, None] + TOLERANCE, hole_high[:, None] - TOLERANCE
                meets = np.asarray(((first < high[rows]) & (low[rows] < last)).all(axis=2))
                cuts = meets.any(axis=1)
                hole_low, hole_high = hole_low[cuts], hole_high[cuts]
        sides = np.where((low < high).all(axis=1), lattice.sides.reshape(-1), _UNUSED)
        shape = *lattice.sides.shape, -1
        trimmed = low.reshape(shape), high.reshape(shape)
        return replace(lattice, sides=sides.reshape(lattice.sides.shape), trimmed=trimmed)

    def _lenders(self, case: int, size: Shape) -> list[int]:
        """The earlier cases whose blocks this case borrows, except those cut to thin strips."""
        if case not in self._overlapped:
            return []
        neighbours = self._overlapped[case]
        return list(neighbours[self._can_lend(size)[neighbours]].tolist())

    def _cases_that_can_lend(self, size: Shape) -> np.ndarray:
        """Which cases have a block that is whole, or that may hold a window of the finest case."""
        can_lend = np.ones(len(self._index), bool)
        pixels = {case: np.array(grid.spacing) for case, grid in self._grids.items()}
        has_one_unit = len({grid.crs for grid in self._grids.values()}) == 1
        finest = min(map(min, pixels.values())) if has_one_unit else 0
        shortest = min(*size, *self._index.shapes[list(self._grids)].min(axis=0))
        for case in self._overlapped:
            lattice = self._lattice(case)
            places = np.argwhere(lattice.sides != _UNUSED)
            low, high = lattice.boxes(places)
            is_whole = lattice.is_whole(places)
            widths = ((high - low) * pixels[case]).min(axis=1)
            can_lend[case] = (is_whole | (widths >= (shortest - TOLERANCE) * finest)).any()
        return can_lend

    def _overlaps_by_side(
        self, case: int, neighbours: list[int]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """For each side of each neighbour, which of this case's blocks overlap it."""
        lattice = self._lattice(case)
        boxes = lattice.boxes(lattice.all_places())
        for other in neighbours:
            adjacent = self._lattice(other)
            low, high = footprints(self._grids[case], self._grids[other], *boxes)
            for side in set(np.unique(adjacent.sides).tolist()) - {_UNUSED}:
                yield side, adjacent.count_under(adjacent.sides == side, low, high) > 0

    def _borrow(self, case: int, lender: int, side: int, size: Shape) -> tuple[np.ndarray, Boxes]:
        """The flat numbers of a lender's blocks, and the box of this case within each."""
        grid, lender_grid = self._grids[case], self._grids[lender]
        lattice = self._lattice(lender)
        shape = np.array(grid.shape)
        numbers = np.flatnonzero(lattice.sides == side)
        block_low, block_high = lattice.boxes(np.argwhere(lattice.sides == side))
        low, high = footprints(lender_grid, grid, block_low, block_high)
        rows = np.flatnonzero(((low < shape) & (high > 0) & (low < high)).all(axis=1))
        numbers, block_low, block_high = numbers[rows], block_low[rows], block_high[rows]
        low, high = np.ceil(low[rows] - TOLERANCE), np.floor(high[rows] + TOLERANCE)
        # The bounding box of a rotated block reaches outside the block, so shrink it until it fits.
        steps = np.maximum(1, (high - low) // 100)
        todo = np.arange(len(rows))
        while len(todo):
            reach = footprints(grid, lender_grid, low[todo], high[todo])
            todo = todo[~_within(*reach, block_low[todo], block_high[todo])]
            low[todo], high[todo] = low[todo] + steps[todo], high[todo] - steps[todo]
            todo = todo[(low[todo] < high[todo]).all(axis=1)]
        least = np.minimum(size, shape)
        if len(rows) and not (high - low >= least).all(axis=1).any():
            warn(
                f"The blocks of {self._index.describe([lender])} are too small for windows of "
                f"{format_shape(size)} in {self._index.describe([case])}, which gets none where "
                "they overlap. Split with larger blocks=."
            )
        low, high = (np.clip(end, 0, shape).astype(np.int64) for end in (low, high))
        usable = (high - low >= least).all(axis=1)
        return numbers[usable], (low[usable], high[usable])

    def _checked_lattice(self, case: int, size: Shape) -> _Lattice:
        lattice = self._lattice(case)
        if ((lattice.edge < size) & (np.array(lattice.sides.shape) > 1)).any():
            raise UsageError(
                f"Blocks of {format_shape(self._blocks.size)} cannot hold windows of "
                f"{format_shape(size)}. Split with larger blocks=."
            )
        return lattice

    def _lattice(self, case: int) -> _Lattice:
        if case not in self._lattices:
            shape = self._index.shapes[case]
            edge, sides = self._blocks.sides(self._index.names[case], shape)
            self._lattices[case] = _Lattice(shape, edge, sides)
        return self._lattices[case]


def _largest_outside(
    low: np.ndarray, high: np.ndarray, hole_low: np.ndarray, hole_high: np.ndarray
) -> Boxes:
    """Of each box, the largest box that lies wholly before or after a hole on some axis."""
    before = np.clip(np.floor(hole_low + TOLERANCE), low, high).astype(np.int64)
    after = np.clip(np.ceil(hole_high - TOLERANCE), low, high).astype(np.int64)
    choices = []
    for on_axis in np.eye(low.shape[1], dtype=bool):
        choices += [(low, np.where(on_axis, before, high)), (np.where(on_axis, after, low), high)]
    lows, highs = np.moveaxis(np.array(choices), 1, 0)
    best = (highs - lows).prod(axis=2).argmax(axis=0), np.arange(len(low))
    return lows[best], highs[best]


def _within(
    low: np.ndarray, high: np.ndarray, outer_low: np.ndarray | int, outer_high: np.ndarray
) -> np.ndarray:
    inside = (low >= outer_low - TOLERANCE) & (high <= outer_high + TOLERANCE) & (low <= high)
    return np.asarray(inside.all(axis=1))
