"""The times of xarray's coordinates, in any calendar."""

import calendar
import contextlib
import re
import warnings
from typing import Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.spec.times import parse_times

_DAY_SECONDS = 86_400
_UNITS_OF_DATES = r"^1?$|year|yyyy|%Y"


def times_of(path: str, array: Any, axis: int) -> tuple[int, ...]:
    """Return an axis's Unix seconds, or its whole numbers. Without either, nothing."""
    import xarray

    name = array.dims[axis]
    if name not in array.coords:
        return ()
    try:
        with warnings.catch_warnings():  # They say that cftime is used.
            warnings.simplefilter("ignore")
            coordinate = xarray.Dataset({"times": array.coords[name].variable.to_base_variable()})
            values = xarray.decode_cf(coordinate)["times"].values
        if values.dtype.kind in "iuf":
            return tuple(_from_numbers(values, str(array.coords[name].attrs.get("units", ""))))
        return tuple(_seconds(values))
    except (ValueError, OverflowError, AttributeError) as error:
        units = array.coords[name].attrs.get("units")
        raise SourceError(
            f"The coordinate {name!r} of {path} cannot be read as dates (its units are {units!r}). "
            "Give each a value, in units such as 'days since 2000-01-01'; or drop the coordinate."
        ) from error


def _from_numbers(values: np.ndarray, units: str) -> list[int]:
    """Read 2023 or 20230601 as a date, and keep other whole numbers. Fractions are only ranked."""
    if not (values % 1 == 0).all():
        return list(values.argsort().argsort().tolist())
    texts = values.astype(np.int64).astype(str).tolist()
    if re.search(_UNITS_OF_DATES, units, re.IGNORECASE):
        with contextlib.suppress(ValueError):
            return list(map(parse_times(texts).__getitem__, texts))
    return list(map(int, texts))


def _seconds(values: np.ndarray) -> list[int]:
    kind = values.dtype.kind
    if kind in "Mm" and not np.isnat(values).any():
        rounded = values + np.timedelta64(500, "ms")
        return list(rounded.astype(f"{kind}8[s]").astype(np.int64).tolist())
    if kind in "SUT" or isinstance(values[0], str):
        texts = values.astype(str).tolist()
        return list(map(parse_times(texts).__getitem__, texts))
    return list(map(_in_our_calendar, values))


def _in_our_calendar(date: Any) -> int:
    """Return the seconds of a `cftime` date. A year that has a 30 February is spread evenly."""
    clock = date.hour * 3600 + date.minute * 60 + date.second
    days = {"360_day": 360, "all_leap": 366}.get(date.calendar)
    if days is None:
        return calendar.timegm((date.year, date.month, date.day, 0, 0, clock))
    within = ((date.dayofyr - 1) * _DAY_SECONDS + clock) * 365 // days
    return calendar.timegm((date.year, 1, 1, 0, 0, within))
