"""Look up a table's rows by value or by box, without scanning it each time."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np

_FAN_OUT = 64


def rows_by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """The rows that hold each value. Both are in ascending order."""
    if not len(values):
        return {}
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    firsts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    return dict(zip(ordered[firsts].tolist(), np.split(order, firsts[1:]), strict=True))


def linked_groups(count: int, links: Iterable[tuple[int, int]]) -> np.ndarray:
    """For each of `count` rows, the first row that a chain of links joins it to."""
    parents = list(range(count))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]  # This halves the path for later searches.
            row = parents[row]
        return row

    for pair in links:
        first, second = sorted(map(root, pair))
        parents[second] = first
    return np.array(list(map(root, range(count))), np.int64)


def links_by(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Link each row to the first that has its key. A key that is false links nothing."""
    firsts: dict[Hashable, int] = {}
    return ((firsts.setdefault(key, row), row) for row, key in enumerate(keys) if key)


class BoxFinder:
    """A packed R-tree of boxes, one a row. A point is a box whose two corners are equal."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        count, ndim = low.shape
        ranks = np.argsort(np.argsort(low, axis=0), axis=0)
        strips = int((count / _FAN_OUT) ** (1 / ndim)) + 1
        self._rows = np.lexsort([ranks[:, -1], *(ranks[:, :-1] * strips // max(count, 1)).T])
        self._levels = [(low[self._rows], high[self._rows])]
        """From the root down. Each box of a level is around `_FAN_OUT` boxes of the next."""
        while len(self._levels[0][0]) > _FAN_OUT:
            low, high = self._levels[0]
            firsts = np.arange(0, len(low), _FAN_OUT)
            self._levels.insert(0, (np.fmin.reduceat(low, firsts), np.fmax.reduceat(high, firsts)))

    def meeting(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        """The rows, in ascending order, that overlap or touch the box between two corners."""
        found = np.zeros(1, np.int64)
        for low, high in self._levels:
            found = (found[:, None] * _FAN_OUT + np.arange(_FAN_OUT)).reshape(-1)
            found = found[found < len(low)]
            found = found[((low[found] <= last) & (first <= high[found])).all(axis=1)]
        return np.sort(self._rows[found])
