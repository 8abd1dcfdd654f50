"""Read one box of one case, or of one date."""

from __future__ import annotations

import os

import numpy as np

from chunkify.geometry.boxes import Box, box_shape, box_start, relative, slab_shape, tiles
from chunkify.runtime.threads import first_use
from chunkify.store.format.index import Index
from chunkify.store.format.nodata import shared_nodata
from chunkify.store.format.outputs import Input, Op, Output

READ_VOXELS = 1 << 24  # Larger reads go in parts, which bounds the memory of their plans.
_KEPT_READERS = 64


def read_box(
    index: Index, case: int, field: int, box: Box, channels: range | None = None, op: Op = Op.COPY
) -> np.ndarray:
    """Read a box of stored values, padded with nodata or 0; or, for `Op.VALID`, its validity."""
    with first_use:
        from chunkify.store.read.reader import Reader  # It imports numba, which opening need not.

    index = index.rows
    spec = index.schema.fields[field]
    channels = channels or range(len(spec.channels))
    layout = index.unit_of(case).layout
    dtype, fill = np.dtype(bool), 0.0
    if op is Op.COPY:
        dtype = layout.encodings[field].dtype
        fill = shared_nodata(index.bands(spec)[case], dtype) or 0
    key = os.getpid(), field, channels, op, dtype, fill
    if (reader := index.readers.get(key)) is None:
        if len(index.readers) > _KEPT_READERS:
            index.readers.clear()
        source = Input(field, index.plain_parameters(field), channels)
        reader = index.readers[key] = Reader(index, [Output(op, (source,), dtype, fill)])
    out = np.empty((reader.outputs[0].channels, *box_shape(box)), dtype)
    size = slab_shape(box_shape(box), layout.step, READ_VOXELS // len(channels))
    for part in tiles(box, size) if out.size > READ_VOXELS else [box]:
        reader.read([case], [box_start(part)], [out[None, :, *relative(part, box)]])
    return out
