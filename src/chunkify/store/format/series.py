"""Convert between the rows of a case's dates and the case's own row, which pools them."""

import numpy as np

from chunkify.store.format.index import Index
from chunkify.store.format.moments import has_values, merge_moments, physical
from chunkify.store.format.schema import FieldSpec


def pooled_dates(bands: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a case's bands and moments from those of its dates.

    A channel keeps the scale and offset that its dates share. Otherwise it is in physical values.
    """
    has_data = has_values(moments)
    pooled = bands[has_data.argmax(axis=0), np.arange(bands.shape[1])]
    is_other = (bands["scale"] != pooled["scale"]) | (bands["offset"] != pooled["offset"])
    differs = (is_other & has_data).any(axis=0)
    pooled["scale"][differs], pooled["offset"][differs] = 1, 0
    pooled["nodata"][(bands["nodata"] != pooled["nodata"]).any(axis=0)] = np.nan
    return pooled, merge_moments(np.where(differs[:, None], physical(moments, bands), moments))


def parameters_by_row(index: Index, field: FieldSpec, by_case: np.ndarray) -> np.ndarray:
    """Extend the cases' read parameters to their dates.

    They are adjusted for each date's scale and offset, so that equal physical values give equal
    results.
    """
    if not field.has_dates or index is index.rows:
        return by_case
    parameters = by_case[index.owners]
    row_bands = index.rows.bands(field)
    case_bands = row_bands[index.owners]
    ratio = case_bands["scale"] / row_bands["scale"]
    shift = (case_bands["offset"] - row_bands["offset"]) / row_bands["scale"]
    ends = [parameters[name] * ratio + shift for name in ("low", "high")]
    parameters["low"], parameters["high"] = np.sort(ends, axis=0)
    parameters["centre"] = parameters["centre"] * ratio + shift
    parameters["gain"] /= ratio
    uses_stored_nodata = np.isnan(parameters["nodata"]) | (
        parameters["nodata"] == case_bands["nodata"]
    )
    parameters["nodata"][uses_stored_nodata] = row_bands["nodata"][uses_stored_nodata]
    return parameters


def dates_share_units(index: Index, field: FieldSpec) -> bool:
    """Return whether each date that has data has its case's scale and offset."""
    if not field.has_dates:
        return True
    units = index.rows.bands(field)[["scale", "offset"]]
    has_data = has_values(index.rows.moments(field))
    return not ((units != units[index.owners]) & has_data).any()
