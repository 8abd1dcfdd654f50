"""Stack sources on one grid as channels, and pick channels from a source."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry.boxes import Box, box_shape
from chunkify.sources.source import Band, Read, Slab, Source, Workspace, leading

RGB = ("red", "green", "blue")


def common_dtype(dtypes: Sequence[np.dtype], what: str) -> np.dtype:
    """Return the type that holds every value of these types."""
    common = np.result_type(*set(dtypes))
    if common.kind == "f" and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes):
        raise SourceError(
            f"{what} has channels of the types {listing(sorted(set(map(str, dtypes))))}, and no "
            "one type holds them all. Save them in one type, or make them separate fields."
        )
    return common


def joined(
    sources: Sequence[Source], opener: Callable[[Workspace], Read], **changes: Any
) -> Source:
    """Return a source that `opener` makes from several, which it reads side by side."""
    return replace(
        leading(sources),
        open=opener,
        masked=any(source.masked for source in sources),
        memory=sum(source.memory for source in sources),
        **changes,
    )


def stack(sources: Sequence[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    dtype = common_dtype(
        [source.dtype for source in sources], f"{sources[0].path} with its partners"
    )
    bands = tuple(band for source in sources for band in source.bands)
    return joined(
        sources, functools.partial(_open_stack, tuple(sources), dtype), dtype=dtype, bands=bands
    )


def _open_stack(sources: tuple[Source, ...], dtype: np.dtype, workspace: Workspace) -> Read:
    readers = [source.open(workspace) for source in sources]
    ends = np.cumsum([len(source.bands) for source in sources]).tolist()

    def read(box: Box) -> Slab:
        data = np.empty((ends[-1], *box_shape(box)), dtype)
        mask = None
        for reader, end in zip(readers, ends, strict=True):
            slab = reader(box)
            data[end - len(slab.data) : end] = slab.data
            if slab.mask is not None:
                mask = np.ones(data.shape, bool) if mask is None else mask
                mask[end - len(slab.data) : end] = slab.mask
        return Slab(data, mask)

    return read


def pick(source: Source, channels: Sequence[int]) -> Source:
    if list(channels) == list(range(len(source.bands))):
        return source
    opener = functools.partial(_open_picked, source, list(channels))
    return replace(source, bands=tuple(source.bands[n] for n in channels), open=opener)


def _open_picked(source: Source, channels: list[int], workspace: Workspace) -> Read:
    read = source.open(workspace)
    return lambda box: read(box)[(channels,)]


def in_colour(source: Source) -> Source:
    """Return a picture as red, green and blue, also if it is grey or has a palette."""
    if source.rgb is None:
        return source
    if isinstance(source.rgb, list):
        source = pick(source, source.rgb).as_intact_as(source)
    else:
        source = replace(
            source,
            bands=(Band(),) * 3,
            open=functools.partial(_open_palette, source, source.rgb),
            masked=source.masked or source.bands[0].nodata_declared,
            categorical=False,
        )
    bands = (replace(band, name=name) for band, name in zip(source.bands, RGB, strict=True))
    return replace(source, bands=tuple(bands))


def _open_palette(source: Source, palette: np.ndarray, workspace: Workspace) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        valid = slab.full_mask() & (slab.data != source.bands[0].nodata)
        data = palette[:, slab.data[0]]
        return Slab(data, None if valid.all() else np.broadcast_to(valid, data.shape))

    return read
