"""What a nodata value means for stored values."""

import math

import numpy as np


def valid_values(data: np.ndarray, nodata: float) -> np.ndarray | None:
    """Mark values that are finite and not nodata; None if type and nodata rule nothing out."""
    valid = np.isfinite(data) if data.dtype.kind == "f" else None
    if not math.isnan(nodata):
        other = data != (nodata if data.dtype.kind == "f" or data.itemsize == 8 else int(nodata))
        valid = other if valid is None else valid & other
    return valid


def shared_nodata(bands: np.ndarray, dtype: np.dtype) -> float | None:
    """Return the nodata value, as the type holds it, if all channels have the same."""
    value = float(bands["nodata"][0])
    if not (bands["nodata"] == value).all():
        return None
    return min(int(value), np.iinfo(dtype).max) if dtype.kind in "iu" else value
