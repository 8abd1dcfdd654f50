"""Put nodata and scales into the values, for the formats that cannot declare them."""

import functools
import math
from dataclasses import replace

import numpy as np

from chunkify.geometry.boxes import Box
from chunkify.sources.ops.values import is_valid
from chunkify.sources.source import Band, Read, Slab, Source, Workspace


def self_explaining(source: Source, unlabelled: int | None) -> Source:
    """Return an image in physical values, with NaN where it has no data.

    Whole numbers without a scale or a mask stay as they are, with any nodata value of their file.
    A label gets `unlabelled` where it is masked.
    """
    if source.categorical:
        if not source.masked or unlabelled is None:
            return source
        dtype = np.result_type(source.dtype, np.min_scalar_type(unlabelled))
        return _rewritten(source, dtype, unlabelled, tuple(Band(b.name) for b in source.bands))
    is_scaled = any((band.scale, band.offset) != (1, 0) for band in source.bands)
    has_odd_floats = source.dtype.kind == "f" and np.nan_to_num(source.nodata).any()
    if not (is_scaled or source.masked or has_odd_floats):
        return source
    dtype = np.result_type(source.dtype, np.float32)
    return _rewritten(source, dtype, math.nan, source.bands)


def with_nodata_class(label: Source, nodata: int) -> Source:
    """Return a label that declares a nodata value, and has that where it was masked."""
    dtype = np.result_type(label.dtype, np.min_scalar_type(nodata))
    filled = _rewritten(label, dtype, nodata, label.bands)
    return replace(filled, bands=tuple(replace(band, nodata=nodata) for band in filled.bands))


def _rewritten(source: Source, dtype: np.dtype, fill: float, bands: tuple[Band, ...]) -> Source:
    opener = functools.partial(_open, replace(source, bands=bands), dtype, fill)
    plain = tuple(Band(band.name, holds_classes=band.holds_classes) for band in bands)
    return replace(source, dtype=dtype, bands=plain, open=opener, masked=False)


def _open(source: Source, dtype: np.dtype, fill: float, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        values = slab.data.astype(dtype)
        for out, stored, band in zip(values, slab.data, source.bands, strict=True):
            if (band.scale, band.offset) != (1, 0) and dtype.kind == "f":
                out[...] = stored * np.float64(band.scale) + band.offset
        values[~is_valid(source, slab)] = fill
        return Slab(values)

    return read
