"""`--codec jpeg`: an image as the JPEG that is stored for it."""

import functools
import math
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.jpeg import Jpeg
from chunkify.geometry.boxes import Box, format_shape, whole
from chunkify.sources.failures import blaming
from chunkify.sources.ops.values import nodata_as_mask
from chunkify.sources.source import Read, Slab, Source, Workspace

_MOST_PIXELS = 200_000_000
_LONGEST_EDGE = 65_500
_HEADER_BYTES = 2048


def as_jpeg(source: Source) -> Source:
    """Return the values that a store of JPEGs will give. A slab of all of them has its JPEG too."""
    shape = source.grid.shape
    has_classes = source.categorical or any(band.holds_classes for band in source.bands)
    is_picture = len(shape) == 2 and source.dtype == np.uint8 and len(source.bands) in (1, 3)
    if has_classes or not is_picture:
        raise SourceError(
            f"{source.path} has {len(source.bands)} x {format_shape(shape)} "
            f"{'classes' if has_classes else source.dtype}, and a JPEG holds a picture of 8-bit "
            "grey or RGB. Drop --codec jpeg."
        )
    if math.prod(shape) > _MOST_PIXELS or max(shape) > _LONGEST_EDGE:
        raise SourceError(
            f"{source.path} has {format_shape(shape)} pixels. A JPEG is decoded whole, so the "
            f"limit is {_MOST_PIXELS:,} pixels and an edge of {_LONGEST_EDGE:,}. Drop --codec jpeg."
        )
    if not (source.is_intact_jpeg or np.isnan(source.nodata).all()):
        source = nodata_as_mask(source)  # Encoding would move values on and off it.
    opener = functools.partial(_open, source)
    memory = source.memory + 3 * source.nbytes
    return replace(source, open=opener, block=(), order=(), memory=memory).as_intact_as(source)


def jpeg_bytes(source: Source) -> tuple[int, int]:
    """Return the likely size of a source's JPEG, and the most that it can be."""
    if source.is_intact_jpeg:
        [size] = {stamp.size for stamp in source.origin.stamps if stamp.path == source.path}
        return size, size
    padded = len(source.bands) * math.prod(edge + 16 for edge in source.grid.shape)
    return source.nbytes // 6 + _HEADER_BYTES, 2 * padded + _HEADER_BYTES


def _open(source: Source, workspace: Workspace) -> Read:
    everything = whole(source.grid.shape)
    needs_original = source.masked or not source.is_intact_jpeg
    original = source.open(workspace)(everything) if needs_original else None
    with blaming(source.path):
        if original is None or source.is_intact_jpeg:
            turn = source.origin.orientation if source.origin.is_turned else 1
            jpeg = Jpeg(access.read_start(source.path), turn)
        else:
            jpeg = Jpeg.of(original.data)
        pixels = jpeg.pixels(len(source.bands))
        if pixels.shape[1:] != source.grid.shape:
            raise ValueError("its size is not that of its header")
    slab = Slab(pixels, None if original is None else original.mask, jpeg)

    def read(box: Box) -> Slab:
        return slab if box == everything else slab[:, *box]

    return read
