"""How much of a window is real data, on each date of its case."""

import functools
import math
from typing import NamedTuple

import numpy as np

from chunkify.geometry.boxes import Shape, ceil_div
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import sized_cache
from chunkify.sampling.validity import count_valid, validity_reader
from chunkify.store.format.index import Index
from chunkify.store.format.statistics import CELL_EDGE

_CACHE_BYTES = 512 * MIB
_CELLS_AT_ONCE = 1 << 21


class _Gaps(NamedTuple):
    """How many voxels lack data, padding included: two bounds and an estimate.

    Each is an array of `(windows, dates)`.
    """

    least: np.ndarray
    likely: np.ndarray
    most: np.ndarray


class DateValidity:
    """Counts the gaps of windows from the validity maps. Only `valid_voxels` reads the data."""

    def __init__(self, index: Index, size: Shape) -> None:
        self._index = index
        self._size = np.array(size)
        self._edge = CELL_EDGE[index.ndim]
        fields = index.schema.images or index.schema.fields[:1]
        self._has_undated = not all(spec.has_dates for spec in fields)
        self._has_dated = any(spec.has_dates for spec in fields)
        self.cells = sized_cache(_CACHE_BYTES, lambda cells: cells.nbytes + 256)(self._count_cells)
        self._reader = functools.cache(functools.partial(validity_reader, index))

    def gaps(self, case: int, starts: np.ndarray, dates: range) -> _Gaps:
        """Bound the gaps of windows in one case, on the dates with these rows."""
        shape = self._index.shapes[case]
        cells = self.cells(case)
        low, high = np.clip(starts, 0, shape), np.clip(starts + self._size, 0, shape)
        padding = (self._size.prod() - (high - low).prod(axis=1))[:, None]
        if not cells.size:
            return _Gaps(*[np.broadcast_to(padding, (len(starts), len(dates)))] * 3)
        reach = ceil_div(np.minimum(self._size, shape) - 1, self._edge) + 1
        count = max(1, _CELLS_AT_ONCE // (int(reach.prod()) * cells.shape[-1]))
        parts = [
            self._in_cells(cells, shape, low[at : at + count], high[at : at + count], reach)
            for at in range(0, len(starts), count)
        ]
        # Column 0 is for the images without dates, whose gaps count on every date.
        first = dates.start - self._index.first_dates[case] + 1
        least, likely, most = np.concatenate(parts, axis=1)
        dated = slice(first, first + len(dates))
        return _Gaps(
            padding + np.maximum(least[:, dated], least[:, :1]),
            padding + likely[:, dated],
            padding + most[:, dated] + most[:, :1],
        )

    def valid_voxels(self, case: int, starts: np.ndarray, dates: np.ndarray) -> np.ndarray:
        """Count exactly, for windows that each have one date."""
        cases = np.full(len(starts), case)
        return count_valid(self._reader(), cases, starts, tuple(self._size), dates[:, None])

    def _in_cells(
        self,
        cells: np.ndarray,
        shape: np.ndarray,
        low: np.ndarray,
        high: np.ndarray,
        reach: np.ndarray,
    ) -> np.ndarray:
        """Return the three counts of `_Gaps` for each window, and each column of `cells`."""
        flat = np.zeros((len(low), 1), np.int64)
        shared = whole = flat + 1

        def outer(before: np.ndarray, along: np.ndarray, join: np.ufunc) -> np.ndarray:
            return np.asarray(join(before[:, :, None], along[:, None])).reshape(len(low), -1)

        for axis, count in enumerate(cells.shape[:-1]):
            numbers = low[:, axis, None] // self._edge + np.arange(reach[axis])
            first, stop = numbers * self._edge, np.minimum((numbers + 1) * self._edge, shape[axis])
            inside = np.minimum(stop, high[:, axis, None]) - np.maximum(first, low[:, axis, None])
            flat = outer(flat * count, np.minimum(numbers, count - 1), np.add)
            shared = outer(shared, inside.clip(0), np.multiply)
            whole = outer(whole, (stop - first).clip(1), np.multiply)
        counts = cells.reshape(-1, cells.shape[-1])[flat].astype(np.float32)
        within, outside = (part.astype(np.float32)[..., None] for part in (shared, whole - shared))
        likely = counts * (within / (within + outside))
        bounds = (counts - outside).clip(0, within), likely, np.minimum(counts, within)
        return np.stack([bound.sum(axis=1, dtype=np.float64) for bound in bounds])

    def _count_cells(self, case: int) -> np.ndarray:
        """Count the invalid voxels in each cell: of the images without dates, then of each date.

        The result is empty if there are none.
        """
        index = self._index
        rows = [case, *index.dates_of(case)]
        listed = {
            at: found
            for at, row in enumerate(rows)
            if (self._has_dated if at else self._has_undated)
            and len(found := index.samples(row)["invalid"])
        }
        shape = ceil_div(index.shapes[case], self._edge).tolist()
        cells = np.zeros((math.prod(shape), len(rows) if listed else 0), np.uint16)
        for at, found in listed.items():
            cells[found[:, 0], at] = found[:, 1]
        return cells.reshape(*shape, cells.shape[-1])
