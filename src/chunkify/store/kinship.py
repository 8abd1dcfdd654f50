"""Find the cases that a split must keep together: those of one patient, or of one area."""

from collections.abc import Iterator

import numpy as np

from chunkify.numeric.grouping import links_by
from chunkify.store.format.index import Index
from chunkify.store.ground import Outlines

_SLIVER = 0.02
"""Reprojection alone can make neighbours overlap by this share of the smaller one."""


def same_patient(index: Index, cases: np.ndarray) -> Iterator[tuple[int, int]]:
    """Link the cases of each patient, by their places in `cases`."""
    return links_by(index.provenance(case).patient for case in cases.tolist())


def same_ground(index: Index, cases: np.ndarray) -> Iterator[tuple[int, int]]:
    """Link the maps that overlap, by their places in `cases`."""
    if index.schema.kind != "raster":
        return
    grids = list(map(index.grid, cases.tolist()))
    keys = [grid.crs and (grid.crs, grid.shape, grid.affine.tobytes()) for grid in grids]
    links = list(links_by(keys))
    yield from links
    rows = np.array([row for first, row in links if first == row], np.int64)
    if len(rows) < 2:
        return
    outlines = Outlines([grids[row] for row in rows.tolist()])
    for at, others in outlines.earlier_neighbours():
        shape = np.array(grids[rows[at]].shape)
        low, high = outlines.bounds_in(at, others)
        shared = (np.clip(high, 0, shape) - np.clip(low, 0, shape)).clip(0).prod(axis=1)
        smaller = np.minimum((high - low).prod(axis=1), shape.prod())
        for other in others[shared > _SLIVER * smaller].tolist():
            yield int(rows[other]), int(rows[at])
