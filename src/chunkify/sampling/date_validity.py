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


class Gaps(NamedTuple):
    """The voxels without data in some windows, as `(windows, dates)`. Padding counts."""

    least: np.ndarray
    likely: np.ndarray
    most: np.ndarray


class DateValidity:
    """Answers from the validity maps, and reads only when asked for an exact count."""

    def __init__(self, index: Index, size: Shape) -> None:
        self._index, self._size, self._edge = index, np.array(size), CELL_EDGE[index.ndim]
        self._counted = {spec.has_dates for spec in index.schema.images or index.schema.fields[:1]}
        self.cells = sized_cache(_CACHE_BYTES, lambda cells: cells.nbytes + 256)(self._count_cells)
        self._reader = functools.cache(functools.partial(validity_reader, index))

    def gaps(self, case: int, starts: np.ndarray, dates: range) -> Gaps:
        """Bound the gaps of windows in one case, on the dates with these rows."""
        shape, cells = self._index.shapes[case], self.cells(case)
        low, high = np.clip(starts, 0, shape), np.clip(starts + self._size, 0, shape)
        padding = (self._size.prod() - (high - low).prod(axis=1))[:, None]
        if not cells.size:
            return Gaps(*[np.broadcast_to(padding, (len(starts), len(dates)))] * 3)
        reach = ceil_div(np.minimum(self._size, shape) - 1, self._edge) + 1
        count = max(1, _CELLS_AT_ONCE // (int(reach.prod()) * cells.shape[-1]))
        parts = [
            self._in_cells(cells, shape, low[at : at + count], high[at : at + count], reach)
            for at in range(0, len(starts), count)
        ]
        first = dates.start - self._index.first_dates[case] + 1
        least, likely, most = np.concatenate(parts, axis=1)
        own = slice(first, first + len(dates))
        return Gaps(
            padding + np.maximum(least[:, own], least[:, :1]),
            padding + likely[:, own],
            padding + most[:, own] + most[:, :1],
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
        """Return the three counts of `Gaps` for each window, and each column of `cells`."""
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
        """Count the invalid voxels in each cell: of the case's own images, and then of each date.

        The result is empty if there are none.
        """
        index = self._index
        rows = [case, *index.dates_of(case)]
        listed = {
            at: found
            for at, row in enumerate(rows)
            if bool(at) in self._counted and len(found := index.samples(row)["invalid"])
        }
        shape = ceil_div(index.shapes[case], self._edge).tolist()
        cells = np.zeros((math.prod(shape), len(rows) if listed else 0), np.uint16)
        for at, found in listed.items():
            cells[found[:, 0], at] = found[:, 1]
        return cells.reshape(*shape, cells.shape[-1])
