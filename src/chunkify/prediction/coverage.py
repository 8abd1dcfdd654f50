"""The voxels that get a prediction: those where any input has data, within the view's blocks."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.geometry.boxes import (
    Box,
    Shape,
    box_shape,
    box_start,
    intersect,
    relative,
    slab_shape,
    tiles,
)
from chunkify.geometry.grids import Grid
from chunkify.numeric.grouping import rows_by_value
from chunkify.sampling.dates import usable_dates, validity_for
from chunkify.sampling.regions import regions_of
from chunkify.sources.ops.resample import regrid_back
from chunkify.sources.source import Band, Read, Slab, Source, Workspace
from chunkify.store.format.moments import NONZERO, ZEROS
from chunkify.store.format.outputs import Input, Op, Output
from chunkify.store.read.reader import Reader
from chunkify.store.view import View

_READ_VALUES = 1 << 23


class Coverage:
    """Finds the voxels to predict. Unlike for `valid`, one valid channel or date is enough."""

    def __init__(self, view: View, inputs: Sequence[str], window: Shape) -> None:
        self._index, self._window = view.index, window
        index = view.index
        fields = [view.index.field_number(name) for name in inputs]
        specs = [index.schema.fields[field] for field in fields]
        self._outputs = [
            Output(
                Op.SCALE,
                (Input(field, index.plain_parameters(field), range(len(spec.channels))),),
                np.dtype("f4"),
                np.nan,
            )
            for field, spec in zip(fields, specs, strict=True)
            if not spec.role.holds_classes
        ]
        self._channels = max(1, sum(output.channels for output in self._outputs))
        self._has_gaps = np.full(len(index), bool(self._outputs))
        for spec in (spec for spec in specs if not spec.role.holds_classes):
            most = index.moments(spec)[..., [NONZERO, ZEROS]].sum(axis=2).max(axis=1)
            self._has_gaps &= most < index.voxels(spec)
        has_dates = any(spec.has_dates for spec in specs)
        self._dates = usable_dates(index, view.times) if has_dates and view.times else None
        self._regions = regions_of(view, (1,) * index.ndim) if view.blocks else None
        self.is_partial = self._regions is not None
        """Whether the view has only some blocks of its cases."""
        self.cases = view.cases[np.isin(view.cases, (self._regions or view).cases)]
        self._validity = validity_for(view, window, 1 / math.prod(window))

    def wanted(self, cases: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return a mask of the windows that hold at least one voxel to predict."""
        keep = np.ones(len(cases), bool)
        for case, rows in rows_by_value(cases).items() if self._regions else ():
            low, high = self._boxes(case)
            window_starts = starts[rows, None]
            # A voxel beside a block has weight in it when the scores are resampled.
            touches = (window_starts <= high) & (low <= window_starts + self._window)
            keep[rows] = touches.all(axis=2).any(axis=1)
        uncertain = np.flatnonzero(keep & self._has_gaps[cases])
        if len(uncertain):
            uncertain = uncertain[~self._validity.enough(cases[uncertain], starts[uncertain])]
        count = max(1, _READ_VALUES // (self._channels * math.prod(self._window)))
        for rows in (uncertain[at : at + count] for at in range(0, len(uncertain), count)):
            found = self._read_has_data(cases[rows], starts[rows], self._window)
            keep[rows] = found.reshape(len(rows), -1).any(axis=1)
        return keep

    def mask(self, case: int, target: Grid | None) -> Source | None:
        """Return a mask of the voxels to predict, on `target` or the store's grid. None if all."""
        index = self._index
        opener = functools.partial(self._open, case)
        source = Source(index.storage.url, index.grid(case), np.dtype(bool), (Band(),), opener)
        source = replace(source, categorical=True)
        source = source if target is None else regrid_back(source, target, index.crop(case))
        return source if self._has_gaps[case] or self._regions or source.masked else None

    def has_data(self, case: int) -> Callable[[Box], np.ndarray] | None:
        """Return a function that finds the voxels with data in a box. None if all have some."""
        return functools.partial(self._data_in, case) if self._has_gaps[case] else None

    def in_blocks(self, case: int, box: Box) -> np.ndarray:
        """Return which voxels of a box belong to the view."""
        covered = np.full(box_shape(box), not self._regions)
        for low, high in zip(*self._boxes(case), strict=True) if self._regions else ():
            if shared := intersect(tuple(map(slice, low, high)), box):
                covered[relative(shared, box)] = True
        return covered

    def _data_in(self, case: int, box: Box) -> np.ndarray:
        found = np.ones(box_shape(box), bool)
        size = slab_shape(box_shape(box), (1,) * len(box), _READ_VALUES // self._channels)
        for part in tiles(box, size) if self._has_gaps[case] else ():
            [in_part] = self._read_has_data([case], [box_start(part)], box_shape(part))
            found[relative(part, box)] = in_part
        return found

    def _boxes(self, case: int) -> tuple[np.ndarray, np.ndarray]:
        assert self._regions is not None
        return self._regions.of_case(case)

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader(self._index, self._outputs)

    def _read_has_data(
        self, cases: Sequence[int] | np.ndarray, starts: Any, size: Shape
    ) -> np.ndarray:
        """Return which voxels of some boxes have data in any channel, on any usable date."""
        cases, starts = np.asarray(cases), np.asarray(starts)
        if self._dates is None:
            return self._read_has_data_on(cases, starts, size, None)
        firsts, counts = (column[cases] for column in self._dates)
        found = np.zeros((len(cases), *size), bool)
        rows = np.arange(len(cases))
        for place in itertools.count():
            rows = rows[(place < counts[rows]) & ~found[rows].reshape(len(rows), -1).all(axis=1)]
            if not len(rows):
                break
            found[rows] |= self._read_has_data_on(
                cases[rows], starts[rows], size, firsts[rows, None] + place
            )
        return found

    def _read_has_data_on(
        self, cases: np.ndarray, starts: np.ndarray, size: Shape, dates: np.ndarray | None
    ) -> np.ndarray:
        arrays = [np.empty((len(cases), out.channels, *size), out.dtype) for out in self._outputs]
        self._reader.read(cases, starts, arrays, dates)
        return ~np.all([np.isnan(array).all(axis=1) for array in arrays], axis=0)

    def _open(self, case: int, _: Workspace) -> Read:
        return lambda box: Slab((self.in_blocks(case, box) & self._data_in(case, box))[None])
