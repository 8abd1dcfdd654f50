"""The windows of a prediction, by their numbers in each case."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from chunkify.prediction.coverage import Coverage
from chunkify.prediction.footprints import Footprint
from chunkify.sampling.windows import WindowBatch
from chunkify.store.format.index import Index


class Batch(NamedTuple):
    places: np.ndarray
    """Each window's row in the model's output, or -1 if it is skipped."""
    windows: WindowBatch
    """Those that are not skipped."""
    ids: np.ndarray
    """A number for each of those windows that is unique in the store. It seeds their draws."""


def batch_of(
    parts: Iterable[tuple[int, range]], index: Index, footprint: Footprint, coverage: Coverage
) -> Batch:
    """Make one batch of some cases, each with a range of its windows in C order."""
    columns = []
    for case, numbers in parts:
        shape = tuple(index.shapes[case].tolist())
        axes = footprint.axes(shape)
        flat = np.arange(numbers.start, numbers.stop)
        places = np.unravel_index(flat, [len(axis.starts) for axis in axes])
        starts = np.transpose([axis.starts[at] for axis, at in zip(axes, places, strict=True)])
        may_skip = np.full(len(flat), footprint.stays_in_window(shape))
        columns.append((np.full(len(flat), case), starts - footprint.margins, flat, may_skip))
    cases, starts, flat, may_skip = map(np.concatenate, zip(*columns, strict=True))
    keep = ~may_skip | coverage.wanted(cases, starts)
    windows = WindowBatch(cases, starts, np.zeros_like(starts) + np.array(footprint.window) // 2)
    ids = cases << 40 | flat
    return Batch(np.where(keep, keep.cumsum() - 1, -1), windows[keep], ids[keep])
