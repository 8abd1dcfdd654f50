"""Labelled voxels, drawn at random.

A store keeps a sample of each class's positions, which may be as few as 32. Each stands for its
neighbourhood: a draw takes one of them, reads the label in the small cell around it, and takes any
voxel of that class there.
"""

import math
from typing import NamedTuple

import numpy as np

from chunkify.geometry.boxes import Shape, box_shape, box_start, slab_shape, tiles
from chunkify.numeric.grouping import rows_by_value
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import sized_cache
from chunkify.sampling.regions import Regions, region_around
from chunkify.store.format.outputs import Input, Op, Output
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.statistics import class_positions
from chunkify.store.view import View

POSITIONS_CACHE_BYTES = 256 * MIB
_LEAST_CELL_EDGE = 16
_CELL_EDGES = (1, 4096, 64, 16)
"""A cell's largest edge, by the number of axes on which the window is over one voxel long."""
_FEW_POSITIONS = 32
"""If a view's blocks hold fewer of a class's sampled positions, the blocks are searched for it."""
_READ_VALUES = 1 << 20


class _Sample(NamedTuple):
    positions: np.ndarray
    """Flat indexes in the case."""
    is_complete: bool
    """Whether these are all the voxels of the class."""


class LabelledVoxels:
    """Draws voxels of one label's classes, within a view."""

    def __init__(self, view: View, regions: Regions, label: FieldSpec, size: Shape) -> None:
        from chunkify.store.read.reader import Reader

        self._view, self._regions, self._label, self._size = view, regions, label, size
        self._index = index = view.index
        edge = _CELL_EDGES[sum(length > 1 for length in size)]
        self._cell = tuple(1 if n == 1 else min(max(n, _LEAST_CELL_EDGE), edge) for n in size)
        field = index.field_number(label.name)
        classes = index.classes(label)
        is_small = all(0 <= number < 255 for number in classes)
        self._dtype = np.dtype("u1" if is_small else "i8")
        no_class = 255 if is_small else -(2**63)
        source = Input(field, index.plain_parameters(field), range(len(label.channels)))
        self._reader = Reader(index, [Output(Op.CAST, (source,), self._dtype, no_class)])
        self._samples = sized_cache(POSITIONS_CACHE_BYTES, _sample_bytes)(self._read_samples)

    def classes_in(self, case: int) -> set[int]:
        return {number for number, sample in self._samples(case).items() if len(sample.positions)}

    def draw(self, cases: np.ndarray, numbers: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Draw a voxel's index for each case and class, from two uniform numbers each."""
        points = np.empty((len(cases), len(self._size)), np.int64)
        is_complete = np.empty(len(cases), bool)
        rows_of = rows_by_value(cases)

        def take_sampled(case: int) -> None:
            for number, among in rows_by_value(numbers[rows_of[case]]).items():
                rows, sample = rows_of[case][among], self._samples(case)[number]
                chosen = (draws[rows, 0] * len(sample.positions)).astype(np.int64)
                points[rows] = self._points(case, sample.positions[chosen])
                is_complete[rows] = sample.is_complete

        self._index.map_cases(take_sampled, list(rows_of))
        sampled = points.copy()
        todo = np.flatnonzero(~is_complete)
        at_once = max(1, _READ_VALUES // (math.prod(self._cell) * len(self._label.channels)))
        for at in range(0, len(todo), at_once):
            rows = todo[at : at + at_once]
            points[rows] = self._in_cells(cases[rows], numbers[rows], points[rows], draws[rows, 1])
        if self._view.blocks is not None:  # A cell may reach into another view's block.
            for case, rows in rows_of.items():
                strayed = rows[~self._is_in_view(case, points[rows])]
                points[strayed] = sampled[strayed]
        return points

    def _in_cells(
        self, cases: np.ndarray, numbers: np.ndarray, points: np.ndarray, draws: np.ndarray
    ) -> np.ndarray:
        corners = points - points % self._cell
        matches = _is_class(self._read(cases, corners, self._cell), numbers)
        found = np.flatnonzero(matches)
        bounds = np.searchsorted(found, np.arange(len(cases) + 1) * matches.shape[1])
        chosen = found[bounds[:-1] + (draws * np.diff(bounds)).astype(np.int64)]
        return corners + np.column_stack(np.unravel_index(chosen % matches.shape[1], self._cell))

    def _read(self, cases: np.ndarray, starts: np.ndarray, shape: Shape) -> np.ndarray:
        """Read boxes of the label, as `(boxes, channels, voxels)`."""
        values = np.empty((len(cases), len(self._label.channels), *shape), self._dtype)
        self._reader.read(cases, starts, [values])
        return values.reshape(*values.shape[:2], -1)

    def _read_samples(self, case: int) -> dict[int, _Sample]:
        stored = class_positions(self._index.samples(case), self._label.name)
        samples = {n: _Sample(kept, len(kept) == count) for n, (count, kept) in stored.items()}
        if self._view.blocks is None:
            return samples
        steps = {}
        for number, (positions, is_complete) in samples.items():
            inside = positions[self._is_in_view(case, self._points(case, positions))]
            samples[number] = _Sample(inside, is_complete)
            if len(inside) < _FEW_POSITIONS and not is_complete:
                steps[number] = max(1, stored[number][0] // (len(positions) * _FEW_POSITIONS))
        return samples | (self._search(case, steps) if steps else {})

    def _search(self, case: int, steps: dict[int, int]) -> dict[int, _Sample]:
        """Scan the view's blocks, and keep every `steps[n]`-th voxel of each class `n`."""
        found: dict[int, list[np.ndarray]] = {n: [np.empty(0, np.int64)] for n in steps}
        chunk = self._index.unit_of(case).layout.step
        shape = self._index.shapes[case]
        for low, high in zip(*self._regions.of_case(case), strict=True):
            slab = slab_shape(tuple((high - low).tolist()), chunk, _READ_VALUES)
            for box in tiles(tuple(map(slice, low.tolist(), high.tolist())), slab):
                start = np.array(box_start(box))
                size = box_shape(box)
                values = self._read(np.array([case]), start[None], size)
                for number, step in steps.items():
                    flat = np.flatnonzero(_is_class(values, np.array([number])))[::step]
                    points = np.array(np.unravel_index(flat, size)) + start[:, None]
                    found[number].append(np.ravel_multi_index(tuple(points), shape))
        return {n: _Sample(np.concatenate(parts), steps[n] == 1) for n, parts in found.items()}

    def _is_in_view(self, case: int, points: np.ndarray) -> np.ndarray:
        return region_around(self._view, case, points, self._size)[1]

    def _points(self, case: int, positions: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(positions, self._index.shapes[case]))


def _is_class(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return which voxels have their row's class.

    In a label of several channels, channel k is class k + 1, and class 0 is where none is set.
    """
    if values.shape[1] == 1:
        return values[:, 0] == numbers[:, None].astype(values.dtype)
    matches = values[np.arange(len(values)), numbers - 1] == 1
    matches[numbers == 0] = ~values[numbers == 0].any(axis=1)
    return matches


def _sample_bytes(samples: dict[int, _Sample]) -> int:
    return sum(sample.positions.nbytes + 200 for sample in samples.values())  # With its header.
