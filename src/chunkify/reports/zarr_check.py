"""Have zarr-python read each array, as a user's other tools would, and compare."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from chunkify.conversion.write.stored import differences, stored_source
from chunkify.errors import ChunkifyError
from chunkify.geometry.boxes import Box, Shape, box_shape
from chunkify.sources.formats.zarr_store import FilesStore
from chunkify.sources.source import Slab, Workspace
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.index import Index
from chunkify.store.format.units import Array, unit_arrays
from chunkify.store.read.check import Damage
from chunkify.store.read.jpegs import stored_jpegs
from chunkify.store.storage.base import Storage

_OTHER_VALUES = "zarr-python reads other values from it than chunkify does"


def check_with_zarr(index: Index, records: Sequence[CaseRecord]) -> list[Damage]:
    """Compare a few chunks of each array of a unit whose every byte was found sound.

    That is enough to show that the metadata describes them, and zarr-python is far slower.
    """
    record = records[-1]
    arrays = unit_arrays(index.schema, record.unit)
    damages = []
    for field, spec in enumerate(index.schema.fields):
        field_arrays = [array for array in arrays if array.field == spec]
        if field_arrays and (cause := _disagreement(index, record, field, field_arrays)):
            names = tuple(record.name for record in records)
            damages.append(Damage(f"{field_arrays[0].path}/zarr.json", cause, names))
    return damages


def _disagreement(index: Index, record: CaseRecord, field: int, arrays: list[Array]) -> str | None:
    """Say how zarr-python misreads a field's `arrays` (values, then any mask), or return None."""
    source = stored_source(index, index.numbers[record.name], field)
    with Workspace() as workspace:
        read = source.open(workspace)
        expected = [(box, read(box)) for box in _probes(record.grid.shape, record.unit.layout.step)]
    try:
        opened = [_open(index, array) for array in arrays]
        if arrays[0].jpeg:
            [jpeg] = stored_jpegs(index, field, np.array([index.numbers[record.name]]))
            is_same = opened[0][record.slot, : len(jpeg.data)].tobytes() == jpeg.data
            return None if is_same else _OTHER_VALUES
        for box, slab in expected:
            key = tuple(arrays[0].axes(record.slot, slice(None), *box))
            values, *masks = (np.reshape(array[key], (-1, *box_shape(box))) for array in opened)
            zarr_slab = Slab(values, masks[0] != 0 if masks else None)
            if values.dtype != source.dtype or differences(source, slab, zarr_slab).any():
                return _OTHER_VALUES
    except (OSError, ChunkifyError):
        raise
    except Exception as error:  # zarr and its codecs raise many kinds.
        return f"zarr-python cannot read it ({error!r})"
    return None


def _open(index: Index, array: Array) -> Any:
    storage = index.storage
    store = Path(storage.url) if storage.local else _RemoteStore(storage)
    return zarr.open_array(store, path=array.path, mode="r", zarr_format=3)


class _RemoteStore(FilesStore):
    """Reads through our storage, since zarr's would not send the token or outlast an outage."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage.url)
        self._storage = storage

    def _size(self, key: str) -> int | None:
        try:
            return self._storage.size(key)
        except FileNotFoundError:
            return None

    def _range(self, key: str, start: int, length: int) -> bytes:
        [data] = self._storage.read_ranges([(key, start, length)])
        return bytes(data)


def _probes(shape: Shape, step: Shape) -> Iterator[Box]:
    """Yield the boxes of the chunks in a case's middle and at its far corner."""
    middle, corner = [n // 2 for n in shape], [n - 1 for n in shape]
    for voxel in (middle, corner):
        yield tuple(
            slice(at - at % edge, min(at - at % edge + edge, n))
            for at, edge, n in zip(voxel, step, shape, strict=True)
        )
