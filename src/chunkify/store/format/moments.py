"""The moments of a channel: its count, mean, spread and extremes, in a form that merges."""

import math

import numpy as np

NONZERO, MEAN, M2, ZEROS, MINIMUM, MAXIMUM = range(6)
"""The columns of moments. The first three leave zeros out."""
NO_MOMENTS = [0.0, 0.0, 0.0, 0.0, math.inf, -math.inf]


def pool(count: np.ndarray, mean: np.ndarray, m2: np.ndarray) -> tuple[np.ndarray, ...]:
    """Pool the count, mean and sum of squared deviations of groups along the first axis."""
    total = count.sum(axis=0)
    # Measured from one of the means, so that equal means give exactly no deviation.
    base = np.take_along_axis(mean, count.argmax(axis=0)[None], axis=0)[0]
    centre = base + (count * (mean - base)).sum(axis=0) / np.maximum(total, 1)
    return total, centre, (m2 + count * (mean - centre) ** 2).sum(axis=0)


def merge_moments(moments: np.ndarray) -> np.ndarray:
    """Merge moments along the first axis."""
    columns = np.moveaxis(moments, -1, 0)
    extremes = columns[MINIMUM].min(axis=0), columns[MAXIMUM].max(axis=0)
    return np.stack([*pool(*columns[:3]), columns[ZEROS].sum(axis=0), *extremes], axis=-1)


def has_values(moments: np.ndarray) -> np.ndarray:
    """Return whether each row of moments counts any valid voxel."""
    return moments[..., NONZERO] + moments[..., ZEROS] > 0


def with_zeros(moments: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the count, mean and sum of squared deviations over all valid voxels."""
    columns = np.moveaxis(moments, -1, 0)
    nothing = np.zeros_like(columns[ZEROS])
    return pool(*np.stack([columns[:3], np.stack([columns[ZEROS], nothing, nothing])], axis=1))


def physical(moments: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Apply scale and offset to moments. Zeros are no longer counted separately."""
    count, mean, m2 = with_zeros(moments)
    scale, offset = bands["scale"], bands["offset"]
    ends = np.stack([moments[..., MINIMUM], moments[..., MAXIMUM]]) * scale + offset
    low, high = np.where(scale < 0, ends[::-1], ends)
    return np.stack([count, mean * scale + offset, m2 * scale**2, 0 * count, low, high], axis=-1)
