"""How images and targets are read into a batch, and whether its type can hold their values."""

from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np

from chunkify.errors import UsageError, listing, shown
from chunkify.loading.fitting import physical_parameters
from chunkify.loading.normalize import Normalize, kernel_parameters
from chunkify.store.format.index import Index
from chunkify.store.format.moments import MAXIMUM, MINIMUM
from chunkify.store.format.outputs import BFLOAT16, Input, Op, Output, fits
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.series import dates_share_units
from chunkify.store.view import View

_SINGLE = np.dtype("f4")


def image_output(
    view: View,
    field: int,
    images: Sequence[FieldSpec],
    normalize: Normalize | None,
    dtype: np.dtype,
    fill: float,
) -> Output:
    """Return the output for one image. `images` are all that are loaded, itself included."""
    if not isinstance(fill, SupportsFloat):
        raise UsageError(f"image_fill cannot be {shown(fill)}. Give a number, or NaN.")
    index = view.index
    spec = index.schema.fields[field]
    parameters = kernel_parameters(normalize, index, field, images)
    if fill and _keeps_zero(index, field, parameters):
        raise UsageError("With keep_zero, padding is 0 too. Drop image_fill=.")
    source = Input(field, parameters, range(len(spec.channels)))
    if dtype == BFLOAT16 or (dtype.kind == "f" and dtype.itemsize <= 8):
        same_range = _SINGLE if dtype == BFLOAT16 else dtype
        _check_range(index, view.cases, source, same_range, fill)
        _check_class_layers(index, view.cases, spec, dtype)
        return Output(Op.SCALE, (source,), dtype, fill)
    _check_cast(index, source, normalize is not None, dtype, fill)
    return Output(Op.CAST, (source,), dtype, fill)


def target_output(view: View, field: int) -> Output:
    """Return the output for a target: physical values as float32, with NaN for no data."""
    index = view.index
    channels = range(len(index.schema.fields[field].channels))
    source = Input(field, physical_parameters(index, field), channels)
    _check_range(index, view.cases, source, _SINGLE, 0)
    return Output(Op.SCALE, (source,), _SINGLE, np.nan)


def _keeps_zero(index: Index, field: int, parameters: np.ndarray) -> bool:
    """Whether `keep_zero` has made 0 the nodata value."""
    stored = index.plain_parameters(field)["nodata"]
    return not np.array_equal(parameters["nodata"], stored, equal_nan=True)


def _check_cast(
    index: Index, source: Input, is_normalised: bool, dtype: np.dtype, fill: float
) -> None:
    """Refuse a type that is no float, unless it holds the stored values and the fill exactly."""
    spec = index.schema.fields[source.field]
    is_scaled = source.parameters["centre"].any() or (source.parameters["gain"] != 1).any()
    if not is_normalised and (is_scaled or not dates_share_units(index, spec)):
        raise UsageError(
            f"The {'dates' if spec.has_dates else 'cases'} differ in scale or offset, which "
            f"are applied, so dtype={dtype} cannot hold their values. Use a float type, with "
            "or without normalize=."
        )
    stored = index.dtypes(source.field)
    is_exact = dtype.kind in "iu" and all(np.can_cast(kind, dtype) for kind in stored)
    if is_normalised or not is_exact or not fits([fill], dtype):
        raise UsageError(
            f"dtype={dtype} cannot hold "
            f"{'normalised values' if is_normalised else listing(stored)} and "
            f"image_fill={fill}. Use a float type, or a wider one without normalize=."
        )


def _check_range(
    index: Index, cases: np.ndarray, source: Input, dtype: np.dtype, fill: float
) -> None:
    """Refuse a float type in which a value would become infinite."""
    spec = index.schema.fields[source.field]
    limit = float(np.finfo(dtype).max)
    if limit < abs(fill) < np.inf:
        raise UsageError(f"{dtype} cannot hold image_fill={shown(fill)}. Give one up to {limit:g}.")
    extremes = index.moments(spec)[cases][..., [MINIMUM, MAXIMUM]]
    numbers = source.parameters[cases, :, None]
    with np.errstate(over="ignore", invalid="ignore"):
        clipped = np.clip(extremes, numbers["low"], numbers["high"])
        scaled = (clipped - numbers["centre"]) * numbers["gain"]
        values = np.where(
            np.isfinite(extremes), scaled, 0
        )  # A channel without data has no extremes.
        overflows = np.isinf(values.astype(dtype))
    if overflows.any():
        place = tuple(np.argwhere(overflows)[0])
        raise UsageError(
            f"{spec.name} of {index.describe([cases[place[0]]])} reaches {values[place]:g}, and "
            f"{dtype} holds only up to {limit:g}. Scale it with normalize=, or use a wider dtype=."
        )


def _check_class_layers(index: Index, cases: np.ndarray, spec: FieldSpec, dtype: np.dtype) -> None:
    """Refuse a float type that would round the numbers of a class layer."""
    extremes = index.moments(spec)[cases][:, list(spec.class_layers)][..., [MINIMUM, MAXIMUM]]
    highest = np.abs(extremes[np.isfinite(extremes)]).max(initial=0)
    highest_exact = 2 ** (8 if dtype == BFLOAT16 else np.finfo(dtype).nmant + 1)
    if highest > highest_exact:
        raise UsageError(
            f"A class layer of {spec.name} reaches {highest:g}, and this dtype= tells classes "
            f"apart only up to {highest_exact:,}. Use a wider one."
        )
