"""Decode a JPEG at a half, a quarter or an eighth of its size, where a crop shrinks it anyway."""

import numpy as np

from chunkify.augment.placement import box_strides
from chunkify.files.jpeg import TURNS
from chunkify.store.format.index import Index

_SHORTEST_EDGE = 64  # The decoder tells its scales apart by the shapes that they give.
_RUNS_BACK = np.array(
    [(False, False)]
    + [
        (across < 0, down < 0) if exchanged else (down < 0, across < 0)
        for exchanged, down, across in TURNS.values()
    ]
)
"""By EXIF orientation, whether the upright picture's rows and columns begin at the file's end."""


def at_smaller_scales(
    samples: np.ndarray, index: Index, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the samples with their boxes in pixels of the reduced pictures, and the factors."""
    shapes = index.shapes[samples["case"]]
    turns = np.array([index.jpegs(image)[samples["case"], 1] for image in index.schema.images])
    linear, corner = samples["matrix"][:, 1:, 1:3], samples["matrix"][:, 1:, 3]
    half = (size[1:] - 1) / 2
    middle = samples["low"][:, 1:] + corner + linear @ half
    reach = np.abs(linear) @ half
    # The last pixel of a smaller picture may reach past the edge, where a window must have a gap.
    is_inside = ((middle - reach >= -0.5) & (middle + reach <= shapes - 0.5)).all(axis=1)
    is_plain = ~(samples["has_nodata"].astype(bool) | samples["bend"].any(axis=1))
    may_shrink = (
        is_inside
        & is_plain
        & (shapes.min(axis=1) >= _SHORTEST_EDGE)
        & (turns == turns[0]).all(axis=0)
    )
    most = np.where(may_shrink, samples["smoothing"][:, 1:].min(axis=1), 1)
    shrinks = 2 ** np.log2(most.clip(1, 8)).astype(np.int64)
    if (shrinks == 1).all():
        return samples, shrinks
    factors = shrinks[:, None]
    samples = samples.copy()
    low = samples["low"][:, 1:] + (-shapes % factors) * _RUNS_BACK[turns[0]]
    samples["size"][:, 1:] = -(-(low + samples["size"][:, 1:]) // factors) - low // factors
    samples["low"][:, 1:] = low // factors
    samples["matrix"][:, 1:, 1:3] /= factors[..., None]
    moved = (corner + low + 0.5) / factors - 0.5 - low // factors
    samples["matrix"][:, 1:, 3] = np.where(factors > 1, moved, corner)
    samples["smoothing"][:, 1:] /= factors
    samples["strides"] = box_strides(samples)
    return samples, shrinks
