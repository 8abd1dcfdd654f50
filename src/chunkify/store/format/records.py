"""The rows of an index's numeric columns, with names for their fields.

On disk a column is a plain array, whose last axis these types describe. Shapes always have three
axes here: a case with fewer gets leading ones.
"""

from collections.abc import Sequence

import numpy as np

from chunkify.geometry.boxes import Shape

PLACE = np.dtype([("unit", "<i8"), ("slot", "<i8")])
"""Where a case is: the number of its unit, and its position among that unit's cases."""

UNIT = np.dtype([("extent", "<i8", 3), ("shard", "<i8", 3), ("cases", "<i8"), ("depth", "<i8")])
"""The shape of a unit's cases and of its shards, its number of cases, and those in one shard."""

ENCODING = np.dtype([("type_code", "<i8"), ("masked", "<i8"), ("chunk", "<i8", 4)])
"""How a unit stores a field. The code is a position in `DTYPES`; a chunk's channels come first."""

BAND = np.dtype([("nodata", "<f8"), ("scale", "<f8"), ("offset", "<f8")])
"""One channel of one case. Its nodata is NaN if it has none."""

CLASS_COUNT = np.dtype([("case", "<i8"), ("number", "<i8"), ("voxels", "<i8")])
"""How much of one class one case has."""


def as_records(plain: np.ndarray, record: np.dtype) -> np.ndarray:
    """View the same bytes with the last axis as one record."""
    return np.ascontiguousarray(plain).view(record)[..., 0]


def as_plain(records: np.ndarray, number: str) -> np.ndarray:
    """Undo `as_records`, for records whose fields all have this type."""
    return records.view(number).reshape(*records.shape, -1)


def in_3d(shape: Sequence[int]) -> Shape:
    return (1,) * (3 - len(shape)) + tuple(shape)
