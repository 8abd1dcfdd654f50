"""`--mask`: let one source say where another has no data."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Box
from chunkify.sources.ops.combine import joined
from chunkify.sources.ops.values import is_valid
from chunkify.sources.source import Band, Read, Slab, Source, Workspace


def validity(mask: Source, invalid: Sequence[float | str]) -> Source:
    """Return a source that is 1 where there is data, and 0 elsewhere, also beyond its edges.

    The mask's own nodata counts as invalid, unless it is 0: many tools tag a clear sky so.
    """
    bits = sum({1 << int(n.removeprefix("bit")) for n in invalid if isinstance(n, str)})
    if bits and (mask.dtype.kind not in "iu" or bits >> 8 * mask.dtype.itemsize):
        raise SourceError(
            f"{mask.path} holds {mask.dtype}, which lacks such bits. Correct --invalid."
        )
    values = tuple(n for n in invalid if not isinstance(n, str))
    opener = functools.partial(_open_validity, mask, values, bits)
    dtype, bands = np.dtype(np.uint8), (Band(nodata=0),)
    return replace(mask, dtype=dtype, bands=bands, open=opener, masked=False, categorical=True)


def masked_by(source: Source, valid: Source) -> Source:
    """Mask a source by `valid`, which is a `validity` on the same grid."""
    both = joined([source, valid], functools.partial(_open_masked, source, valid))
    return replace(source, open=both.open, memory=both.memory, masked=True).as_intact_as(source)


def _open_validity(
    mask: Source, invalid: tuple[float, ...], bits: int, workspace: Workspace
) -> Read:
    inner = mask.open(workspace)

    def read(box: Box) -> Slab:
        slab = inner(box)
        known = is_valid(mask, slab) | ((slab.data == 0) & slab.full_mask())
        if bits:
            known &= slab.data.astype(f"u{slab.data.itemsize}", copy=False) & bits == 0
        return Slab((known & ~np.isin(slab.data, invalid)).view(np.uint8))

    return read


def _open_masked(source: Source, valid: Source, workspace: Workspace) -> Read:
    values, flags = source.open(workspace), valid.open(workspace)

    def read(box: Box) -> Slab:
        slab = values(box)
        return Slab(slab.data, slab.full_mask() & (flags(box).data != 0))

    return read
