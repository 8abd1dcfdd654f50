"""Choose the dates of each window."""

import math

import numpy as np

from chunkify.errors import UsageError, counted
from chunkify.geometry.boxes import Shape
from chunkify.numeric.counters import uniform
from chunkify.numeric.grouping import rows_by_value
from chunkify.sampling.date_validity import DateValidity
from chunkify.sampling.validity import Validity
from chunkify.spec.dates import Times
from chunkify.store.format.index import Index
from chunkify.store.format.statistics import CELL_EDGE
from chunkify.store.splits import View

MISSING = -1
_GOLDEN = 0.6180339887498949  # Its multiples spread evenly, however many are taken.
_PAIRS_AT_ONCE = 1 << 21


def validity_for(view: View, size: Shape, share: float) -> "Validity | DatePicker":
    """Return what tells whether windows have a share of real data."""
    has_dates = view.index.schema.has_dates
    return DatePicker(view, size, share) if has_dates else Validity(view.index, size, share)


def usable_dates(index: Index, times: Times) -> tuple[np.ndarray, np.ndarray]:
    """Return the row of each case's first date that a sample may have, and how many it may."""
    cases, (start, stop) = index.first_dates[0], times._span()
    owners, seconds = index.owners[cases:], index.times[cases:]
    before, below = (np.bincount(owners[seconds < end], minlength=cases) for end in (start, stop))
    return index.first_dates[:-1] + before, below - before - (times.lead or 0)


class DatePicker:
    """Picks by a view's `times`, among the dates on which a window has `min_valid` of real data.

    With `latest`, consecutive dates are the last ones.
    """

    def __init__(self, view: View, size: Shape, min_valid: float, latest: bool = False) -> None:
        self._index, self._times, self._latest = view.index, view.times or Times(1), latest
        self._firsts, self._counts = usable_dates(view.index, self._times)
        if len(lacking := view.cases[self._counts[view.cases] < 1]):
            needed = counted((self._times.lead or 0) + 1, "date")
            raise UsageError(
                f"{self._times} needs {needed}, and {view.index.describe(lacking)} has fewer. "
                "Change lead= or between=, or select other cases."
            )
        self._voxels = math.prod(size)
        self._allowed = self._voxels - math.ceil(min_valid * self._voxels - 1e-9)
        self._validity = DateValidity(view.index, size)

    def pick(self, cases: np.ndarray, starts: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return the rows of each window's dates. With a lead, that of its target follows."""
        times, counts = self._times, self._counts[cases]
        draws = uniform(seeds[:, None], np.arange(times.count))
        places = self._among_all(counts, draws)
        if times.pick == "clearest" or self._allowed < self._voxels:
            for case, rows in self._groups(cases):
                places[rows] = self._by_validity(case, starts[rows], draws[rows])
        if times.lead is not None:
            places = np.column_stack([places, places.max(axis=1) + times.lead])
        return np.where(places == MISSING, MISSING, self._firsts[cases, None] + places)

    def enough(self, cases: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return which windows have enough dates with enough data."""
        result = np.empty(len(cases), bool)
        for case, rows in self._groups(cases):
            result[rows] = self._can_pick(self._eligible(case, starts[rows])[0])
        return result

    def valid_points(self, case: int, draws: np.ndarray) -> np.ndarray:
        """Return points in the cells that are clearest, from `(points, 1 + axes)` uniform draws."""
        cells, shape = self._validity.cells(case), self._index.shapes[case]
        if not cells.size:
            return (draws[:, 1:] * shape).astype(np.int64)
        gaps, edge = cells.sum(axis=-1), CELL_EDGE[len(shape)]
        clear = np.argwhere((gaps < gaps.max()) | (gaps == gaps.min()))
        corners = clear[(draws[:, 0] * len(clear)).astype(np.int64)] * edge
        return np.minimum(corners + (draws[:, 1:] * edge).astype(np.int64), shape - 1)

    def _groups(self, cases: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Group windows by case, so that no group's table of dates is large."""
        return [
            (case, part)
            for case, rows in rows_by_value(cases).items()
            for step in [max(1, _PAIRS_AT_ONCE // self._counts[case])]
            for part in (rows[at : at + step] for at in range(0, len(rows), step))
        ]

    def _among_all(self, counts: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return ascending places below each count, followed by `MISSING` if there are too few."""
        wanted, steps = self._times.count, np.arange(self._times.count)
        spare = np.maximum(counts - wanted, 0)[:, None]
        if self._times.pick == "consecutive":
            places = steps + (spare if self._latest else (draws[:, :1] * (spare + 1)).astype(int))
        elif self._times.pick == "random":
            places = _without_repeats(spare, draws)
        else:
            shares = steps / (wanted - 1) if wanted > 1 else 0.5
            places = steps + np.floor(spare * shares + 0.5).astype(int)
        return np.where(steps < counts[:, None], places, MISSING)

    def _by_validity(self, case: int, starts: np.ndarray, draws: np.ndarray) -> np.ndarray:
        eligible, gaps = self._eligible(case, starts)
        total = eligible.shape[1]
        wanted = min(self._times.count, total)
        if self._times.pick == "clearest":
            spread = np.broadcast_to((np.arange(total) * _GOLDEN + 0.5) % 1, gaps.shape)
            chosen = np.sort(np.lexsort([spread, gaps.round(1), ~eligible])[:, :wanted])
        elif self._times.pick == "consecutive":
            begins = _full_runs(eligible, wanted)
            ranks = (draws[:, :1] * begins.sum(axis=1, keepdims=True)).astype(int)
            chosen = _places_of(begins, ranks) + np.arange(wanted)
        else:
            chosen = _places_of(eligible, self._among_all(eligible.sum(axis=1), draws)[:, :wanted])
        return np.pad(chosen, ((0, 0), (0, self._times.count - wanted)), constant_values=MISSING)

    def _eligible(self, case: int, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the dates that each window may have, and their likely gaps.

        Dates that the maps leave in doubt are read only for a window that has too few others.
        """
        first = int(self._firsts[case])
        gaps = self._validity.gaps(case, starts, range(first, first + self._counts[case]))
        eligible = np.minimum(gaps.most, self._voxels) <= self._allowed
        possible = gaps.least <= self._allowed
        in_doubt = ~self._can_pick(eligible) & self._can_pick(possible)
        windows, dates = np.nonzero(possible & ~eligible & in_doubt[:, None])
        if len(windows):
            valid = self._validity.valid_voxels(case, starts[windows], first + dates)
            eligible[windows, dates] = self._voxels - valid <= self._allowed
        return eligible, gaps.likely

    def _can_pick(self, eligible: np.ndarray) -> np.ndarray:
        wanted = min(self._times.count, eligible.shape[1])
        if self._times.pick == "consecutive":
            return np.asarray(_full_runs(eligible, wanted).any(axis=1))
        return np.asarray(eligible.sum(axis=1) >= wanted)


def _without_repeats(spare: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Draw a sorted set for each row, from as many more places as are `spare`. Floyd's method."""
    places = np.empty(draws.shape, np.int64)
    for step in range(draws.shape[1]):
        top = spare + step
        drawn = (draws[:, step, None] * (top + 1)).astype(np.int64)
        is_taken = (places[:, :step] == drawn).any(axis=1, keepdims=True)
        places[:, step, None] = np.where(is_taken, top, drawn)
    return np.sort(places)


def _full_runs(flags: np.ndarray, length: int) -> np.ndarray:
    """Return where in each row a run of so many true values begins."""
    sums = np.pad(flags.cumsum(axis=1), ((0, 0), (1, 0)))
    return np.asarray(sums[:, length:] - sums[:, :-length] == length)


def _places_of(flags: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the places of each row's true values that have these ranks."""
    return np.take_along_axis(np.argsort(~flags, axis=1, kind="stable"), ranks, axis=1)
