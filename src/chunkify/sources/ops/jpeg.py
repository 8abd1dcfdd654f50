"""`--codec jpeg`: an image as the JPEG that is stored for it."""

import functools
import math
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.jpeg import Jpeg
from chunkify.geometry.boxes import Box, format_shape, whole
from chunkify.sources.ops.values import nodata_as_mask
from chunkify.sources.source import Read, Slab, Source, Workspace, blaming

_MOST_PIXELS, _LONGEST_EDGE = 200_000_000, 65_500
_HEADER_BYTES = 2048


def as_jpeg(source: Source) -> Source:
    """Return the values that a store of JPEGs will give. A slab of all of them has its JPEG too."""
    shape = source.grid.shape
    has_classes = source.categorical or any(band.holds_classes for band in source.bands)
    if (
        len(shape) != 2
        or source.dtype != np.uint8
        or len(source.bands) not in (1, 3)
        or has_classes
    ):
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
    opener, memory = functools.partial(_open, source), source.memory + 3 * source.nbytes
    return replace(source, open=opener, block=(), order=(), memory=memory).as_intact_as(source)


def jpeg_bytes(source: Source) -> tuple[int, int]:
    """Return the likely size of a source's JPEG, and the most that it can be."""
    if source.is_intact_jpeg:
        [size] = {stamp.size for stamp in source.origin.stamps if stamp.path == source.path}
        return size, size
    padded = len(source.bands) * math.prod(edge + 16 for edge in source.grid.shape)
    return source.nbytes // 6 + _HEADER_BYTES, 2 * padded + _HEADER_BYTES


def _open(source: Source, workspace: Workspace) -> Read:
    everything, origin = whole(source.grid.shape), source.origin
    is_needed = source.masked or not source.is_intact_jpeg
    before = source.open(workspace)(everything) if is_needed else None
    with blaming(source.path):
        if before is None or source.is_intact_jpeg:
            jpeg = Jpeg(
                access.read_start(source.path), origin.orientation if origin.is_turned else 1
            )
        else:
            jpeg = Jpeg.of(before.data)
        pixels = jpeg.pixels(len(source.bands))
        if pixels.shape[1:] != source.grid.shape:
            raise ValueError("its size is not that of its header")
    slab = Slab(pixels, None if before is None else before.mask, jpeg)

    def read(box: Box) -> Slab:
        return slab if box == everything else slab[:, *box]

    return read
