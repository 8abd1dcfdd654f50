"""What an array's attributes say of its values, by the CF conventions.

The values stay packed. Unpacking would make floats of integers, and double the store.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.geometry.boxes import Box
from chunkify.sources.formats.axes import ArrayHeader
from chunkify.sources.ops.values import as_held
from chunkify.sources.source import Band, Workspace


@dataclass(frozen=True)
class _Missing:
    """Further missing values and a valid range, which are turned into the one nodata value."""

    nodata: float
    others: tuple[float, ...]
    low: float
    high: float

    def replaced(self, values: np.ndarray) -> np.ndarray:
        is_missing = np.isin(values, self.others) | (values < self.low) | (values > self.high)
        return np.where(is_missing, values.dtype.type(self.nodata), values)


def with_attributes(
    header: ArrayHeader, attributes: Mapping[str, Any], default_fill: Sequence[float] = ()
) -> ArrayHeader:
    """Apply an array's sign, scale, offset and missing values.

    `default_fill` is what its format puts where nothing was written.
    """
    if header.dtype.kind not in "iuf":
        return header
    stored = header.dtype
    dtype = _signed_as_declared(stored, attributes)
    scale = next(iter(_numbers(attributes, "scale_factor").tolist()), 0) or 1.0
    offset = next(iter(_numbers(attributes, "add_offset").tolist()), 0.0)
    declared = [
        number
        for name in ("_FillValue", "missing_value")
        for number in _as_stored(_numbers(attributes, name), stored, dtype)
    ]
    if "_FillValue" not in attributes and dtype == stored:
        declared += default_fill
    held = (as_held(n, dtype) if math.isfinite(n) else n for n in declared)
    fills = list(dict.fromkeys(n for n in held if not math.isnan(n)))
    low, high = _valid_range(attributes, stored, dtype, scale, offset)
    nodata = fills[0] if fills else _value_outside(low, high, dtype)
    is_limited = (low, high) != (-math.inf, math.inf)
    can_mark = dtype.kind == "f" or not math.isnan(nodata)
    has_others = can_mark and (len(fills) > 1 or is_limited)
    missing = _Missing(nodata, tuple(fills[1:]), low, high) if has_others else None
    is_declared = bool(declared) or has_others
    unit = _text(attributes, "units")
    band = Band(None, nodata, float(scale), float(offset), is_declared, unit=unit)
    if missing is None and dtype == stored:
        return replace(header, band=band)
    opener = functools.partial(_open, header.open, dtype, missing)
    return replace(header, dtype=dtype, band=band, open=opener)


def _signed_as_declared(dtype: np.dtype, attributes: Mapping[str, Any]) -> np.dtype:
    word = _text(attributes, "_Unsigned").lower()
    kind = {"true": "u", "false": "i"}.get(word, dtype.kind)
    return dtype if dtype.kind in ("f", kind) else np.dtype(f"{kind}{dtype.itemsize}")


def _text(attributes: Mapping[str, Any], name: str) -> str:
    words = np.ravel(attributes.get(name, ())).tolist()
    texts = (word.decode(errors="replace") if isinstance(word, bytes) else word for word in words)
    return " ".join(map(str, texts)).strip()


def _numbers(attributes: Mapping[str, Any], name: str) -> np.ndarray:
    numbers = np.ravel(attributes.get(name, ()))
    return numbers if numbers.dtype.kind in "iuf" else np.empty(0)


def _as_stored(numbers: np.ndarray, stored: np.dtype, dtype: np.dtype) -> list[float]:
    """Give an attribute the sign of its array's values, as with -1 for an unsigned 255."""
    is_wrapped = stored != dtype and numbers.dtype.kind in "iu"
    return list((numbers.astype(dtype) if is_wrapped else numbers).tolist())


def _valid_range(
    attributes: Mapping[str, Any], stored: np.dtype, dtype: np.dtype, scale: float, offset: float
) -> tuple[float, float]:
    """Return the lowest and the highest valid value. Floats for packed integers are unpacked."""
    both = _numbers(attributes, "valid_range")
    ends = [_numbers(attributes, "valid_min"), _numbers(attributes, "valid_max")]
    ends = [both[:1], both[1:]] if len(both) == 2 else ends
    low, high = (
        (_as_stored(end, stored, dtype) or [unlimited])[0]
        for end, unlimited in zip(ends, (-math.inf, math.inf), strict=True)
    )
    if dtype.kind == "f":
        return float(dtype.type(low)), float(dtype.type(high))
    if any(end.size and end.dtype.kind == "f" for end in ends):
        low, high = sorted(float(np.rint((end - offset) / scale)) for end in (low, high))
    return (low, high) if low <= high else (-math.inf, math.inf)


def _value_outside(low: float, high: float, dtype: np.dtype) -> float:
    """Return an integer outside a valid range. NaN if the type has none, or is a float's."""
    if dtype.kind == "f":
        return math.nan
    limits = np.iinfo(dtype)
    if limits.min < low:
        return limits.min
    return limits.max if limits.max > high else math.nan


def _open(
    open_stored: Callable[[Workspace], Callable[[Box], Any]],
    dtype: np.dtype,
    missing: _Missing | None,
    workspace: Workspace,
) -> Callable[[Box], np.ndarray]:
    stored = open_stored(workspace)

    def read(box: Box) -> np.ndarray:
        values = np.asarray(stored(box)).astype(dtype, copy=False)
        return missing.replaced(values) if missing else values

    return read
