"""What a picture's values mean: as colours, or as classes by a table or by a threshold."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry.boxes import Box, first_index, whole
from chunkify.sources.ops.combine import in_colour, pick
from chunkify.sources.ops.values import is_valid, open_whole
from chunkify.sources.source import Band, Read, Slab, Source, Workspace

_WIDENING = 257  # It takes 255 to 65,535.
_RINGING = 48  # How far JPEG moves values, away from an edge.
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
    return _classified(
        in_colour(source), functools.partial(_classes_by_colour, dict(colours)), dtype
    )


def thresholded(source: Source, threshold: float) -> Source:
    """Return 1 where a value, or the brightest of a colour's three, is above the threshold."""
    if isinstance(source.rgb, np.ndarray) and source.categorical:
        source = in_colour(source)
    return _classified(source, functools.partial(_is_above, threshold), np.dtype(np.uint8))


def as_grey(source: Source) -> Source:
    """Read a picture in red, green and blue as grey. Any other source stays as it is."""
    if not isinstance(source.rgb, list) or len(source.bands) != 3:
        return source
    opener = functools.partial(_open, source, _grey, source.dtype, source.masked)
    return replace(source, bands=(replace(source.bands[0], name=None),), open=opener, rgb=[0, 0, 0])


def as_shown(source: Source) -> Source:
    """Give a picture with a palette, or of few bits, the 8-bit colours or greys that it shows."""
    if not isinstance(source.rgb, np.ndarray):
        return source
    is_grey = (source.rgb == source.rgb[0]).all()
    shown = pick(in_colour(source), [0] if is_grey else [0, 1, 2])
    rgb = [0, 0, 0] if is_grey else [0, 1, 2]
    return replace(shown, bands=(Band(),) * len(shown.bands), rgb=rgb)


def white_of(source: Source) -> int | None:
    """Return the value of white, if the source is a picture of 8 or 16 bits, and no map."""
    is_picture = isinstance(source.rgb, list) and not source.grid.located
    return {"uint8": 255, "uint16": 65535}.get(source.dtype.name) if is_picture else None


def in_16_bits(source: Source) -> Source:
    """Widen a picture of 8 bits, so that white stays white. Any other source stays as it is."""
    if white_of(source) != 255:
        return source
    bands = tuple(replace(band, nodata=band.nodata * _WIDENING) for band in source.bands)
    opener = functools.partial(_open_widened, source)
    return replace(source, dtype=np.dtype(np.uint16), bands=bands, open=opener)


def two_toned(source: Source) -> Source:
    """Read a lossy mask of black and one bright colour as 0 and 1. Any other cannot be read."""
    checked = replace(source, open=functools.partial(_open_two_tones, source))
    return thresholded(checked, 127)


def _open_widened(source: Source, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        return Slab(slab.data.astype(np.uint16) * _WIDENING, slab.mask)

    return read


def _open_two_tones(source: Source, workspace: Workspace) -> Read:
    read = open_whole(source, workspace)
    data = read(whole(source.grid.shape)).data
    levels = np.digitize(data, (_RINGING, 256 - _RINGING)).astype(np.uint8)  # Dark, mid or bright.
    tones = np.tensordot(3 ** np.arange(len(levels), dtype=np.uint8), levels, 1)
    is_flat = np.ones(data.shape[1:], bool)
    for axis, shift in itertools.product(range(is_flat.ndim), (-2, -1, 1, 2)):
        is_flat &= tones == np.roll(tones, shift, axis)
    has_mid_tone = (levels[:, is_flat] == 1).any()
    if has_mid_tone or 0 < data.max() < 128 or np.count_nonzero(np.unique(tones[is_flat])) > 1:
        raise SourceError(
            f"{source.path} is a JPEG with other tones than black and one bright colour, so its "
            "classes cannot be told from its noise. Name its colours with --classes "
            "NAME=#RRGGBB, or make it 0 and 1 with --threshold N."
        )
    return read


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
    return replace(
        source.noting(is_lossy=False),
        dtype=dtype,
        bands=(Band(),),
        open=opener,
        masked=masked,
        rgb=None,
        segments=None,
        class_names={},
    )


def _open(source: Source, rule: _Rule, dtype: np.dtype, masked: bool, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        # A colour is nodata only if all three of its values are.
        valid = np.array([is_valid(source, slab).any(axis=0)]) if masked else None
        return Slab(rule(source, Slab(slab.data, valid), box).astype(dtype)[None], valid)

    return read


def _is_above(threshold: float, source: Source, slab: Slab, box: Box) -> np.ndarray:
    if slab.mask is None and (missing := np.isnan(slab.data).any(axis=0)).any():
        raise SourceError(
            f"{source.path} holds NaN at {first_index(missing, box)}. Declare that as its nodata."
        )
    return slab.data.max(axis=0) > np.float64(threshold)


def _grey(source: Source, slab: Slab, box: Box) -> np.ndarray:
    coloured = (slab.data != slab.data[:1]).any(axis=0) & slab.full_mask()[0]
    if coloured.any():
        raise SourceError(
            f"{source.path} has the colour {_hex(_rgb_codes(slab.data)[coloured][0])} at "
            f"{first_index(coloured, box)}, but a label holds class numbers. Name its colours, as "
            "in --classes ground=#000000,crown=#ff0000, or make it 0 and 1 with --threshold N."
        )
    return slab.data[0]


def _classes_by_colour(colours: dict[int, int], source: Source, slab: Slab, box: Box) -> np.ndarray:
    known, codes = np.array(sorted(colours)), _rgb_codes(slab.data)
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


def _rgb_codes(data: np.ndarray) -> np.ndarray:
    red, green, blue = data.astype(np.int32)
    return red << 16 | green << 8 | blue


def _level(codes: np.ndarray, channel: int) -> np.ndarray:
    return codes >> 8 * channel & 255


def _hex(code: int) -> str:
    return f"#{int(code):06x}"
