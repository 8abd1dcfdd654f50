"""Read a stored field as a `Source`, and compare it with its source files."""

from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.update.originals import original_case
from chunkify.conversion.write.tasks import slab_size
from chunkify.errors import ChunkifyError, StoreError
from chunkify.geometry.boxes import Box, box_start, whole
from chunkify.geometry.grids import same_grid
from chunkify.sources.source import Band, Origin, Read, Slab, Source, Workspace, leading
from chunkify.store.format.index import Index
from chunkify.store.format.nodata import valid_values
from chunkify.store.format.outputs import Op
from chunkify.store.read.boxes import read_box
from chunkify.store.write.slabs import slabs_in_order


def stored_source(index: Index, case: int, field: int, channels: range | None = None) -> Source:
    """Return a field of a case, or of a date."""
    spec = index.schema.fields[field]
    index = index.rows
    channels = channels or range(len(spec.channels))
    encoding = index.unit_of(case).layout.encodings[field]
    rows = index.bands(spec)[case].tolist()

    def open_field(workspace: Workspace) -> Read:
        def read(box: Box) -> Slab:
            valid = (read_box(index, case, field, box, range(n, n + 1), Op.VALID) for n in channels)
            mask = np.concatenate([*valid]) if encoding.masked else None
            return Slab(read_box(index, case, field, box, channels), mask)

        return read

    bands = tuple(
        replace(Band(spec.channels[n], *rows[n]), holds_classes=n in spec.class_layers)
        for n in channels
    )
    colours = [[code >> shift & 255 for code in spec.palette] for shift in (16, 8, 0)]
    return Source(
        f"{index.storage.url} ({index.describe([case])})",
        index.grid(case),
        encoding.dtype,
        bands,
        open_field,
        masked=encoding.masked,
        categorical=not spec.role.interpolated or bool(spec.palette),
        rgb=np.array(colours, np.uint8) if spec.palette else None,
        class_names=spec.class_names,
        origin=Origin(frame=index.provenance(case).frames.get(spec.name, {})),
    )


def difference_from_sources(
    index: Index, case: int, plan: CasePlan | None = None, kept: dict[int, Any] | None = None
) -> str | None:
    """Return how a case first differs from `plan`, by default its own files, or None.

    In `kept`, a reader leaves what the next dates need, if one thread compares them in order.
    """
    try:
        found = _first_difference(index, case, plan or original_case(index, case), kept)
    except ChunkifyError as error:
        if type(error) is StoreError:  # The store could not be read, which is no difference.
            raise
        found = str(error)
    return found and f"{index.describe([case])}: {found}"


def _first_difference(
    index: Index, case: int, plan: CasePlan, kept: dict[int, Any] | None
) -> str | None:
    if not plan.fields:
        return None
    layout = index.unit_of(case).layout
    names = list(plan.fields)
    pairs = [(stored_source(index, case, index.field_number(n)), plan.fields[n]) for n in names]
    for old, new in pairs:
        if not same_grid(old.grid, new.grid) or not _same_bands(old, new):
            return f"the grid, type or bands of {new.path} are no longer those stored."
    size = slab_size(layout, plan.sources)
    order = leading(plan.sources).order
    with Workspace(kept=kept) as workspace:
        readers = [(old.open(workspace), new.open(workspace)) for old, new in pairs]
        for box in slabs_in_order(whole(plan.grid.shape), size, order):
            for at, (read_old, read_new) in enumerate(readers):
                source = plan.sources[at]
                different = differences(source, read_old(box), read_new(box))
                if different.any():
                    channel, *voxel = np.argwhere(different)[0].tolist()
                    place = (channel, *np.add(voxel, box_start(box)).tolist())
                    return f"{names[at]} differs from {source.path} at {place}."
        workspace.finish()
    return None


def _same_bands(old: Source, new: Source) -> bool:
    before, now = ([(b.nodata, b.scale, b.offset) for b in source.bands] for source in (old, new))
    has_room = old.dtype == new.dtype and (old.masked or not new.masked)
    return has_room and np.array_equal(before, now, equal_nan=True)


def differences(source: Source, stored: Slab, read: Slab) -> np.ndarray:
    """Return where two slabs differ, in their bits or in which voxels are valid."""
    bits = f"u{source.dtype.itemsize}"
    different = stored.data.view(bits) != np.ascontiguousarray(read.data, source.dtype).view(bits)
    for channel, band in enumerate(source.bands if stored.mask is not None else ()):
        valid = valid_values(read.data[channel], band.nodata)
        mask = read.full_mask()[channel]
        different[channel] |= stored.full_mask()[channel] != (
            mask if valid is None else mask & valid
        )
    return different
