"""Pictures as label maps: by a table of colours, by a threshold, or as the grey that they are."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry.boxes import Box, first_index
from chunkify.sources.ops.combine import in_colour
from chunkify.sources.ops.values import is_valid
from chunkify.sources.source import Band, Read, Slab, Source, Workspace

_Rule = Callable[[Source, Slab, Box], np.ndarray]
"""From a slab of a source to its class numbers."""


def by_colour(source: Source, colours: Mapping[int, int]) -> Source:
    """Map each 0xRRGGBB to its class in `colours`. A lossy file's pixels take the nearest."""
    if len(source.bands) == 3 and source.rgb is None:  # A TIFF or an array need not name them.
        source = replace(source, rgb=[0, 1, 2])
    if source.rgb is None or source.dtype != np.uint8:
        raise SourceError(
            f"{source.path} is no picture of 8-bit colours. Name its classes by number, as in "
            "--classes NAME=1."
        )
    dtype = np.min_scalar_type(max(colours.values()))
    return _classified(in_colour(source), functools.partial(_colours, dict(colours)), dtype)


def thresholded(source: Source, threshold: float) -> Source:
    """Return 1 where a value, or the brightest of a colour's three, is above the threshold."""
    source = (
        in_colour(source) if isinstance(source.rgb, np.ndarray) and source.categorical else source
    )
    return _classified(source, functools.partial(_above, threshold), np.dtype(np.uint8))


def as_grey(source: Source) -> Source:
    """Read a picture in red, green and blue as grey. Any other source stays as it is."""
    if not isinstance(source.rgb, list) or len(source.bands) != 3:
        return source
    opener = functools.partial(_open, source, _grey, source.dtype, source.masked)
    return replace(source, bands=(replace(source.bands[0], name=None),), open=opener, rgb=[0, 0, 0])


def palette_of(source: Source) -> tuple[int, ...]:
    """Return each value's 0xRRGGBB if they are a palette's numbers, without the unused end."""
    if not (source.categorical and isinstance(source.rgb, np.ndarray) and len(source.bands) == 1):
        return ()
    red, green, blue = source.rgb.astype(int)
    return tuple(np.trim_zeros(red << 16 | green << 8 | blue, "b").tolist())


def _classified(source: Source, rule: _Rule, dtype: np.dtype) -> Source:
    """Apply a rule that gives classes. 0 stays a value, as many tools call background nodata."""
    bands = tuple(band if band.nodata else Band() for band in source.bands)
    source = replace(source, bands=bands)
    masked = source.masked or any(band.nodata_declared for band in bands)
    opener = functools.partial(_open, source, rule, dtype, masked)
    changes: dict[str, Any] = {"rgb": None, "segments": None, "class_names": {}}
    source = source.noting(is_lossy=False)
    return replace(source, dtype=dtype, bands=(Band(),), open=opener, masked=masked, **changes)


def _open(source: Source, rule: _Rule, dtype: np.dtype, masked: bool, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        # A colour is nodata only if all three of its values are.
        valid = np.array([is_valid(source, slab).any(axis=0)]) if masked else None
        return Slab(rule(source, Slab(slab.data, valid), box).astype(dtype)[None], valid)

    return read


def _above(threshold: float, source: Source, slab: Slab, box: Box) -> np.ndarray:
    if slab.mask is None and (missing := np.isnan(slab.data).any(axis=0)).any():
        raise SourceError(
            f"{source.path} holds NaN at {first_index(missing, box)}. Declare that as its nodata."
        )
    return slab.data.max(axis=0) > np.float64(threshold)


def _grey(source: Source, slab: Slab, box: Box) -> np.ndarray:
    coloured = (slab.data != slab.data[:1]).any(axis=0) & slab.full_mask()[0]
    if coloured.any():
        raise SourceError(
            f"{source.path} has the colour {_hex(_codes(slab.data)[coloured][0])} at "
            f"{first_index(coloured, box)}, but a label holds class numbers. Name its colours, as "
            "in --classes ground=#000000,crown=#ff0000, or make it 0 and 1 with --threshold N."
        )
    return slab.data[0]


def _colours(colours: dict[int, int], source: Source, slab: Slab, box: Box) -> np.ndarray:
    known, codes = np.array(sorted(colours)), _codes(slab.data)
    if source.origin.is_lossy:
        found, inverse = np.unique(codes, return_inverse=True)
        distances = sum((_level(found, n)[:, None] - _level(known, n)) ** 2 for n in range(3))
        places = np.argmin(distances, axis=1)[inverse.reshape(codes.shape)]
    else:
        places = np.searchsorted(known, codes).clip(max=len(known) - 1)
        unknown = (known[places] != codes) & slab.full_mask()[0]
        if unknown.any():
            others = listing(map(_hex, np.unique(codes[unknown])), 6)
            raise SourceError(
                f"{source.path} has colours that --classes does not name: {others}, first at "
                f"{first_index(unknown, box)}. Add them, as in edge={_hex(codes[unknown][0])}; or, "
                "if its edges were smoothed, save it without that."
            )
    return np.array([colours[code] for code in known.tolist()])[places]


def _codes(data: np.ndarray) -> np.ndarray:
    red, green, blue = data.astype(np.int32)
    return red << 16 | green << 8 | blue


def _level(codes: np.ndarray, channel: int) -> np.ndarray:
    return codes >> 8 * channel & 255


def _hex(code: int) -> str:
    return f"#{int(code):06x}"
