"""How much of a window is real data."""

import functools
import itertools
import math

import numpy as np

from chunkify.geometry import Shape
from chunkify.store.index import Index
from chunkify.store.outputs import Input, Op, Output
from chunkify.store.statistics import CELL_EDGE

_CHECK_VOXELS = 1 << 24


def validity_output(index: Index, fields: list[int]) -> Output:
    """True where all the images among these fields, or else the first label, are valid."""
    images = [field for field in fields if not index.schema.fields[field].is_label] or fields[:1]
    inputs = tuple(
        Input(field, index.plain_parameters(field), range(len(index.schema.fields[field].channels)))
        for field in images
    )
    return Output(Op.VALID, inputs, np.dtype(bool))


class Validity:
    """Decides from the coarse map where it can, and reads the window where that is not enough."""

    def __init__(self, index: Index, size: Shape, share: float) -> None:
        from chunkify.store.reader import Reader

        self._index, self._size, self._edge = index, size, CELL_EDGE[index.ndim]
        self._needed = math.ceil(share * math.prod(size) - 1e-9)
        self._reader = Reader(
            index, [validity_output(index, list(range(len(index.schema.fields))))]
        )
        self._cells = functools.lru_cache(maxsize=256)(self._count_cells)

    def enough(self, cases: np.ndarray, starts: np.ndarray) -> np.ndarray:
        shapes = self._index.shapes[cases]
        low, high = np.clip(starts, 0, shapes), np.clip(starts + self._size, 0, shapes)
        inside = (high - low).prod(axis=1)
        least, most = inside.copy(), inside.copy()
        first, last = low // self._edge, -(-high // self._edge)
        touched = (np.minimum(last * self._edge, shapes) - first * self._edge).prod(axis=1)
        for case in np.unique(cases).tolist():
            if (sums := self._cells(case)[1]) is not None:
                rows = np.flatnonzero(cases == case)
                invalid = _box_sums(sums, first[rows], last[rows])
                least[rows] -= invalid
                most[rows] = np.minimum(inside[rows], touched[rows] - invalid)
        result = least >= self._needed
        unsure = np.flatnonzero(~result & (most >= self._needed))
        for at in range(0, len(unsure), count := max(1, _CHECK_VOXELS // math.prod(self._size))):
            rows = unsure[at : at + count]
            valid = np.empty((len(rows), 1, *self._size), bool)
            self._reader.read(cases[rows], starts[rows], [valid])
            result[rows] = valid.reshape(len(rows), -1).sum(axis=1) >= self._needed
        return result

    def valid_points(self, case: int, draws: np.ndarray) -> np.ndarray:
        """Points in cells that hold valid data, from `(points, 1 + axes)` uniform draws."""
        cells, shape = self._cells(case)[0], self._index.shapes[case]
        if cells is None or not len(cells):
            return (draws[:, 1:] * shape).astype(np.int64)
        corners = cells[(draws[:, 0] * len(cells)).astype(np.int64)] * self._edge
        return np.minimum(corners + (draws[:, 1:] * self._edge).astype(np.int64), shape - 1)

    def _count_cells(self, case: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The cells with a valid voxel, and running sums of invalid ones; None if all is valid."""
        rows, shape = self._index.samples(case)["invalid"], self._index.shapes[case]
        if not len(rows):
            return None, None
        invalid = np.zeros(-(-shape // self._edge), np.int64)
        invalid.reshape(-1)[rows[:, 0]] = rows[:, 1]
        lengths = [np.minimum(self._edge, n - np.arange(0, n, self._edge)) for n in shape]
        cells = np.argwhere(invalid < math.prod(np.ix_(*lengths)))
        sums = np.pad(invalid, [(1, 0)] * invalid.ndim)
        for axis in range(sums.ndim):
            sums = sums.cumsum(axis=axis)
        return cells, sums


def _box_sums(sums: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    total = np.zeros(len(first), np.int64)
    for corner in itertools.product((True, False), repeat=sums.ndim):
        total += (-1) ** corner.count(True) * sums[tuple(np.where(corner, first, last).T)]
    return total
