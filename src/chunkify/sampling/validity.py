"""How much of a window is real data."""

import math
from typing import TYPE_CHECKING

import numpy as np

from chunkify.geometry.boxes import Shape, box_sums, ceil_div, running_sums
from chunkify.numeric.grouping import rows_by_value
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import sized_cache
from chunkify.spec.roles import IMAGE
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Input, Op, Output
from chunkify.store.format.statistics import CELL_EDGE

if TYPE_CHECKING:
    from chunkify.store.read.reader import Reader

_CHECK_VOXELS = 1 << 24
_CELL_CACHE_BYTES = 128 * MIB


def validity_output(index: Index, fields: list[int], dates: int = 0) -> Output:
    """An output that is true where all images in `fields`, or else the first field, are valid."""
    images = [field for field in fields if index.schema.fields[field].role == IMAGE] or fields[:1]
    inputs = tuple(
        Input(field, index.plain_parameters(field), range(len(index.schema.fields[field].channels)))
        for field in images
    )
    has_dates = any(index.schema.fields[field].has_dates for field in images)
    return Output(Op.VALID, inputs, np.dtype(bool), dates=dates * has_dates)


class Validity:
    """Tests whether windows have enough valid voxels: by the coarse map, or else by reading."""

    def __init__(self, index: Index, size: Shape, share: float) -> None:
        self._index = index
        self._size = size
        self._edge = CELL_EDGE[index.ndim]
        self._needed = voxels_needed(size, share)
        self._reader = validity_reader(index)
        self._cells = sized_cache(_CELL_CACHE_BYTES, _cell_bytes)(self._count_cells)

    def enough(self, cases: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return which windows have enough valid voxels."""
        shapes = self._index.shapes[cases]
        low, high = np.clip(starts, 0, shapes), np.clip(starts + self._size, 0, shapes)
        inside = (high - low).prod(axis=1)
        least, most = inside.copy(), inside.copy()
        first, last = low // self._edge, ceil_div(high, self._edge)
        touched = (np.minimum(last * self._edge, shapes) - first * self._edge).prod(axis=1)
        rows_of = rows_by_value(cases)

        def narrow(case: int) -> None:
            if (sums := self._cells(case)[1]) is not None:
                rows = rows_of[case]
                invalid = box_sums(sums, first[rows], last[rows])
                least[rows] -= invalid
                most[rows] = np.minimum(inside[rows], touched[rows] - invalid)

        self._index.map_cases(narrow, list(rows_of))
        result = least >= self._needed
        unsure = np.flatnonzero(~result & (most >= self._needed))
        valid = count_valid(self._reader, cases[unsure], starts[unsure], self._size)
        result[unsure] = valid >= self._needed
        return result

    def valid_points(self, case: int, draws: np.ndarray) -> np.ndarray:
        """Draw points in the cells that hold valid data. See `points_in_cells` for `draws`."""
        return points_in_cells(self._cells(case)[0], self._index.shapes[case], draws)

    def _count_cells(self, case: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The cells with a valid voxel, and running sums of invalid ones; None if all is valid."""
        rows, shape = self._index.samples(case)["invalid"], self._index.shapes[case]
        if not len(rows):
            return None, None
        invalid = np.zeros(ceil_div(shape, self._edge), np.int64)
        flat_cells, counts = rows.T
        invalid.reshape(-1)[flat_cells] = counts
        lengths = [np.minimum(self._edge, n - np.arange(0, n, self._edge)) for n in shape]
        cells = np.argwhere(invalid < math.prod(np.ix_(*lengths)))
        return cells, running_sums(invalid)


def _cell_bytes(arrays: tuple[np.ndarray | None, ...]) -> int:
    return sum(array.nbytes for array in arrays if array is not None)


def voxels_needed(size: Shape, share: float) -> int:
    """Return the fewest voxels that make up this share of a window."""
    return math.ceil(share * math.prod(size) - 1e-9)


def points_in_cells(cells: np.ndarray | None, shape: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return random points in the listed cells of a case, or anywhere in it if none is listed.

    `draws` are `(points, 1 + axes)` uniform numbers: one picks the cell, and the others the voxel.
    """
    if cells is None or not len(cells):
        return (draws[:, 1:] * shape).astype(np.int64)
    edge = CELL_EDGE[len(shape)]
    corners = cells[(draws[:, 0] * len(cells)).astype(np.int64)] * edge
    return np.minimum(corners + (draws[:, 1:] * edge).astype(np.int64), shape - 1)


def count_valid(
    reader: "Reader",
    cases: np.ndarray,
    starts: np.ndarray,
    size: Shape,
    dates: np.ndarray | None = None,
) -> np.ndarray:
    """Count the valid voxels of each window, through a `validity_reader`."""
    counts = np.empty(len(cases), np.int64)
    step = max(1, _CHECK_VOXELS // math.prod(size))
    for rows in (slice(at, at + step) for at in range(0, len(cases), step)):
        valid = np.empty((len(cases[rows]), 1, *size), bool)
        reader.read(cases[rows], starts[rows], [valid], None if dates is None else dates[rows])
        counts[rows] = valid.reshape(len(valid), -1).sum(axis=1)
    return counts


def validity_reader(index: Index) -> "Reader":
    from chunkify.store.read.reader import Reader

    return Reader(index, [validity_output(index, list(range(len(index.schema.fields))))])
