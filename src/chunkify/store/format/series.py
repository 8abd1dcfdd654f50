"""A case's row stands for all its dates. These functions lead from them to it, and back."""

import numpy as np

from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.statistics import NONZERO, ZEROS, merge_moments, physical


def pooled_dates(bands: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a case's bands and moments from those of its dates.

    A channel keeps the scale and offset that its dates share. Otherwise it is in physical values.
    """
    has_data = moments[..., NONZERO] + moments[..., ZEROS] > 0
    pooled = bands[has_data.argmax(axis=0), np.arange(bands.shape[1])]
    is_other = (bands["scale"] != pooled["scale"]) | (bands["offset"] != pooled["offset"])
    differs = (is_other & has_data).any(axis=0)
    pooled["scale"][differs], pooled["offset"][differs] = 1, 0
    pooled["nodata"][(bands["nodata"] != pooled["nodata"]).any(axis=0)] = np.nan
    return pooled, merge_moments(np.where(differs[:, None], physical(moments, bands), moments))


def parameters_by_row(index: Index, field: FieldSpec, by_case: np.ndarray) -> np.ndarray:
    """Give each date the read parameters that do to its values what its case's would."""
    if not field.has_dates or index is index.rows:
        return by_case
    parameters, own = by_case[index.owners], index.rows.bands(field)
    case = own[index.owners]
    ratio, shift = case["scale"] / own["scale"], (case["offset"] - own["offset"]) / own["scale"]
    ends = [parameters[name] * ratio + shift for name in ("low", "high")]
    parameters["low"], parameters["high"] = np.sort(ends, axis=0)
    parameters["centre"] = parameters["centre"] * ratio + shift
    parameters["gain"] /= ratio
    is_plain = np.isnan(parameters["nodata"]) | (parameters["nodata"] == case["nodata"])
    parameters["nodata"][is_plain] = own["nodata"][is_plain]
    return parameters


def dates_share_units(index: Index, field: FieldSpec) -> bool:
    """Return whether each date that has data has its case's scale and offset."""
    if not field.has_dates:
        return True
    units = index.rows.bands(field)[["scale", "offset"]]
    has_data = index.rows.moments(field)[..., [NONZERO, ZEROS]].any(axis=-1)
    return not ((units != units[index.owners]) & has_data).any()
