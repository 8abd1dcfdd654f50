"""The statistics of a field, as users get them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chunkify.store.format.moments import MAXIMUM, MINIMUM, with_zeros


@dataclass(frozen=True, eq=False)
class Stats:
    """The statistics of one field of one case.

    Each array has one number for each channel. They describe the stored values, without nodata.
    """

    count: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    classes: dict[int, int]
    """For a label, the number of voxels in each class."""


def summarize(moments: np.ndarray, classes: dict[int, int] | None = None) -> Stats:
    """Return the `Stats` of `(channels, moments)`. A channel without valid voxels gets NaN."""
    count, mean, m2 = with_zeros(moments)
    values = mean, np.sqrt(m2 / np.maximum(count, 1)), moments[:, MINIMUM], moments[:, MAXIMUM]
    mean, std, low, high = (np.where(count > 0, value, np.nan) for value in values)
    return Stats(count.astype(np.int64), mean, std, low, high, classes or {})
