"""Choose the dates of each window."""

import math
from collections.abc import Iterator

import numpy as np

from chunkify.errors import UsageError, counted
from chunkify.geometry.boxes import Shape
from chunkify.numeric.counters import uniform
from chunkify.numeric.grouping import rows_by_value
from chunkify.sampling.date_validity import DateValidity
from chunkify.sampling.validity import Validity, points_in_cells, voxels_needed
from chunkify.spec.dates import Times, format_time, is_counter, span_of
from chunkify.store.format.index import Index
from chunkify.store.view import View

MISSING = -1
_GOLDEN = 0.6180339887498949  # Its multiples spread evenly, however many are taken.
_PAIRS_AT_ONCE = 1 << 21
_YEAR_SECONDS = 365 * 86_400


def validity_for(view: View, size: Shape, share: float) -> "Validity | DatePicker":
    """Return the test of whether windows have this share of real data, with or without dates."""
    has_dates = view.index.schema.has_dates
    return DatePicker(view, size, share) if has_dates else Validity(view.index, size, share)


def usable_dates(index: Index, times: Times) -> tuple[np.ndarray, np.ndarray]:
    """Return each case's first usable date, as a row of the index, and its number of usable dates.

    Those lie within `times.between`, and leave room for a target that is `times.lead` dates later.
    """
    case_count = index.first_dates[0]  # The rows of the dates follow those of the cases.
    owners, seconds = index.owners[case_count:], index.times[case_count:]
    _check_kind_of_ends(index, times)
    before_start, before_stop = (
        np.bincount(owners[seconds < end], minlength=case_count) for end in span_of(times)
    )
    return index.first_dates[:-1] + before_start, before_stop - before_start - (times.lead or 0)


def _check_kind_of_ends(index: Index, times: Times) -> None:
    """Refuse a counter as an end for dates, as in `between=(2023, None)`, and the reverse."""
    seconds = index.times[index.first_dates[0] :]
    first, last = int(seconds.min()), int(seconds.max())
    are_counters = is_counter(first) and is_counter(last)
    are_dates = max(abs(first), abs(last)) > _YEAR_SECONDS
    ends = filter(math.isfinite, span_of(times))
    if any(are_dates if is_counter(end) else are_counters and end > _YEAR_SECONDS for end in ends):
        raise UsageError(
            f"between={times.between} does not fit {index.storage.url}, whose times run from "
            f"{format_time(first)} to {format_time(last)}. Give dates as text, and counters as "
            "numbers."
        )


class DatePicker:
    """Picks each window's dates as the view's `times` says.

    Only dates on which the window has `min_valid` of real data are eligible. With `latest`,
    consecutive dates are the last ones. A date's "place" counts from its case's first usable date.
    """

    def __init__(self, view: View, size: Shape, min_valid: float, latest: bool = False) -> None:
        self._index = view.index
        self._times = view.times or Times(1)
        self._latest = latest
        self._firsts, self._counts = usable_dates(view.index, self._times)
        if len(lacking := view.cases[self._counts[view.cases] < 1]):
            needed = counted((self._times.lead or 0) + 1, "date")
            raise UsageError(
                f"{self._times} needs {needed}, and {view.index.describe(lacking)} has fewer. "
                "Change lead= or between=, or select other cases."
            )
        self._voxels = math.prod(size)
        self._most_gaps = self._voxels - voxels_needed(size, min_valid)
        """The most voxels without data that a window may have on a date."""
        self._validity = DateValidity(view.index, size)

    def pick(self, cases: np.ndarray, starts: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """Return the rows of each window's dates. With a lead, the last is the target's."""
        times, counts = self._times, self._counts[cases]
        draws = uniform(seeds[:, None], np.arange(times.count))
        places = self._pick_among_all(counts, draws)
        if times.pick == "clearest" or self._most_gaps < self._voxels:
            for case, rows in self._groups(cases):
                places[rows] = self._pick_among_eligible(case, starts[rows], draws[rows])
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
        """Draw points outside the cells with the most gaps. See `points_in_cells` for `draws`."""
        cells = self._validity.cells(case)
        clear = None
        if cells.size:
            gaps = cells.sum(axis=-1)
            clear = np.argwhere((gaps < gaps.max()) | (gaps == gaps.min()))
        return points_in_cells(clear, self._index.shapes[case], draws)

    def _groups(self, cases: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each case with its windows' rows, in parts so that no table of dates is large."""
        for case, rows in rows_by_value(cases).items():
            step = max(1, _PAIRS_AT_ONCE // self._counts[case])
            for at in range(0, len(rows), step):
                yield case, rows[at : at + step]

    def _pick_among_all(self, counts: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return ascending places below each count, followed by `MISSING` if there are too few."""
        wanted = self._times.count
        steps = np.arange(self._times.count)
        spare = np.maximum(counts - wanted, 0)[:, None]
        if self._times.pick == "consecutive":
            places = steps + (spare if self._latest else (draws[:, :1] * (spare + 1)).astype(int))
        elif self._times.pick == "random":
            places = _without_repeats(spare, draws)
        else:
            shares = steps / (wanted - 1) if wanted > 1 else 0.5
            places = steps + np.floor(spare * shares + 0.5).astype(int)
        return np.where(steps < counts[:, None], places, MISSING)

    def _pick_among_eligible(self, case: int, starts: np.ndarray, draws: np.ndarray) -> np.ndarray:
        eligible, gaps = self._eligible(case, starts)
        total = eligible.shape[1]
        wanted = min(self._times.count, total)
        if self._times.pick == "clearest":
            spread = np.broadcast_to((np.arange(total) * _GOLDEN + 0.5) % 1, gaps.shape)
            chosen = np.sort(np.lexsort([spread, gaps.round(1), ~eligible])[:, :wanted])
        elif self._times.pick == "consecutive":
            begins = _run_starts(eligible, wanted)
            ranks = (draws[:, :1] * begins.sum(axis=1, keepdims=True)).astype(int)
            chosen = _places_of(begins, ranks) + np.arange(wanted)
        else:
            chosen = _places_of(
                eligible, self._pick_among_all(eligible.sum(axis=1), draws)[:, :wanted]
            )
        return np.pad(chosen, ((0, 0), (0, self._times.count - wanted)), constant_values=MISSING)

    def _eligible(self, case: int, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the dates that each window may have, and their likely gaps.

        Where the validity maps cannot decide, the voxels are read, but only for a window that has
        too few eligible dates without them.
        """
        first = int(self._firsts[case])
        gaps = self._validity.gaps(case, starts, range(first, first + self._counts[case]))
        eligible = np.minimum(gaps.most, self._voxels) <= self._most_gaps
        possible = gaps.least <= self._most_gaps
        in_doubt = ~self._can_pick(eligible) & self._can_pick(possible)
        windows, dates = np.nonzero(possible & ~eligible & in_doubt[:, None])
        if len(windows):
            valid = self._validity.valid_voxels(case, starts[windows], first + dates)
            eligible[windows, dates] = self._voxels - valid <= self._most_gaps
        return eligible, gaps.likely

    def _can_pick(self, eligible: np.ndarray) -> np.ndarray:
        wanted = min(self._times.count, eligible.shape[1])
        if self._times.pick == "consecutive":
            return np.asarray(_run_starts(eligible, wanted).any(axis=1))
        return np.asarray(eligible.sum(axis=1) >= wanted)


def _without_repeats(spare: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For each row of n draws, pick n different places below n + `spare`, by Floyd's method."""
    places = np.empty(draws.shape, np.int64)
    for step in range(draws.shape[1]):
        top = spare + step
        drawn = (draws[:, step, None] * (top + 1)).astype(np.int64)
        is_taken = (places[:, :step] == drawn).any(axis=1, keepdims=True)
        places[:, step, None] = np.where(is_taken, top, drawn)
    return np.sort(places)


def _run_starts(flags: np.ndarray, length: int) -> np.ndarray:
    """Return a mask of the places in each row where a run of `length` true values begins."""
    sums = np.pad(flags.cumsum(axis=1), ((0, 0), (1, 0)))
    return np.asarray(sums[:, length:] - sums[:, :-length] == length)


def _places_of(flags: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the place of each row's n-th true value, for each n in that row of `ranks`."""
    return np.take_along_axis(np.argsort(~flags, axis=1, kind="stable"), ranks, axis=1)
