"""Write the store of a prediction: one task a unit, which takes its cases' bands in order."""

import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from chunkify.conversion.write import destination
from chunkify.errors import UsageError
from chunkify.geometry import Box, box_shape
from chunkify.prediction.heads import FIELD, Head
from chunkify.prediction.stitching import Queue
from chunkify.progress import Console
from chunkify.store.format.index import History, Index
from chunkify.store.format.records import BAND
from chunkify.store.format.root import read_pending, read_root
from chunkify.store.format.schema import CaseHeader, Provenance, Schema, unit_arrays
from chunkify.store.format.statistics import Values
from chunkify.store.splits import View
from chunkify.store.storage.base import Storage
from chunkify.store.storage.locations import open_storage
from chunkify.store.storage.lock import exclusive
from chunkify.store.store import Store
from chunkify.store.write.commit import commit, sweep, tidy
from chunkify.store.write.layout import LayoutRequest
from chunkify.store.write.slabs import shard_files, slab_size_for, slabs_in_order
from chunkify.store.write.units import Member, UnitCases, finish_units, group_into_units, units_of

Bands = Iterator[np.ndarray]
"""One case's blended outputs, as `(channels, rows, ...)` down its first axis."""
Predict = Callable[[Sequence[str]], Iterator[Bands]]
"""The bands of each of these cases, in their order."""

_SETTINGS = {"derived": True}


def write_prediction(
    output: str | os.PathLike[str],
    view: View,
    first_input: str,
    head: Head,
    predict: Predict,
    overwrite: bool,
    quiet: bool,
) -> Store:
    """An earlier store at `output` stays readable until the new one is whole."""
    storage, schema = open_storage(output), replace(view.index.schema, fields=(head.spec,))
    if os.path.realpath(storage.url) == os.path.realpath(view.index.storage.url):
        raise UsageError(f"{storage.url} is the store that is being read. Choose another output.")
    members = _members(view, first_input, head, slow=not storage.local)
    with destination.writing(storage):
        destination.check_is_store(storage)
        with exclusive(storage):
            if not overwrite:
                _check_is_free(storage)
            destination.begin(storage, destination.State(), _SETTINGS, "the same call of predict")
            units = group_into_units(members, may_stack=True, salt="")
            cases = predict([header.name for own in units for header in own.headers])
            total = int(view.shapes.prod(axis=1).sum()) * _voxel_bytes(head)
            with Console(quiet).progress("Predicting", total) as advance:
                for own in units:
                    _write_unit(storage, schema, own, head, cases, advance)
            records, sizes = finish_units(storage, schema, units)
            ordered = [records[name] for name in view.names]
            revision = commit(storage, schema, History(_SETTINGS), ordered, sizes, None)
            sweep(storage, units_of(ordered), revision)
            tidy(storage)
    return Store(View(Index(storage, revision)))


def _check_is_free(storage: Storage) -> None:
    """An interrupted prediction may be replaced, but no other unfinished store."""
    pending = read_pending(storage)
    if read_root(storage) or (pending and pending["settings"] != _SETTINGS):
        raise UsageError(
            f"{storage.url} already exists. Choose another output, or pass overwrite=True."
        )


def _members(view: View, first_input: str, head: Head, slow: bool) -> list[Member]:
    """A prediction has its case's grid and attrs, and is exported as its first input is."""
    index, channels = view.index, len(head.spec.channels)
    run = (uuid.uuid4().hex,)  # In place of files' fingerprints, so that no old shard is taken.
    bands = {FIELD: np.array([(np.nan, 1, 0)] * channels, BAND)}
    members = []
    for case in view.cases.tolist():
        name, grid, before = index.names[case], index.grid(case), index.provenance(case)
        grids = {FIELD: before.grids[first_input]} if first_input in before.grids else {}
        frames = {FIELD: before.frames[first_input]} if first_input in before.frames else {}
        provenance = Provenance({}, grids, run, 0, before.regridded, frames=frames)
        request = LayoutRequest(
            shape=grid.shape,
            patch=index.schema.patch,
            fields=((head.dtype, channels, False),),
            order=tuple(range(grid.ndim)),
            block=(1,) * grid.ndim,
            codec=index.schema.codec,
            slow=slow,
        )
        header = CaseHeader(name, grid, index.attrs(case), provenance, bands)
        members.append(Member(header, name, request))
    return members


def _voxel_bytes(head: Head) -> int:
    return len(head.spec.channels) * head.dtype.itemsize


def _write_unit(
    storage: Storage,
    schema: Schema,
    own: UnitCases,
    head: Head,
    cases: Iterator[Bands],
    advance: Callable[[int], None],
) -> None:
    unit = own.unit
    size = slab_size_for(unit.layout, _voxel_bytes(head))
    current_slot, rows = -1, _Rows(iter(()), head)

    def slabs(box: Box) -> Iterator[tuple[Box, list[Values]]]:
        for part in slabs_in_order(box, size):
            yield part, [rows.read(part)]
            advance(math.prod(box_shape(part)) * _voxel_bytes(head))

    for shard in range(unit.shard_count):
        with shard_files(storage, unit_arrays(schema, unit), shard, schema.codec) as files:
            for slot in unit.slots(shard):
                if slot != current_slot:
                    current_slot, rows = slot, _Rows(next(cases), head)
                files.add_case(slot, slabs(unit.box(shard)))


class _Rows:
    """Serves slabs, which go down the first axis, from a case's bands as they are finished."""

    def __init__(self, bands: Bands, head: Head) -> None:
        self._bands, self._spec = Queue(map(head, bands), axis=1), head.spec
        self._rows, self._held = slice(0, 0), np.empty(0)

    def read(self, box: Box) -> Values:
        if box[0] != self._rows:
            self._rows, self._held = box[0], self._bands.take(box[0].stop - box[0].start)
        data = np.ascontiguousarray(self._held[:, :, *box[1:]])
        return Values(self._spec, data, None, np.full(len(data), np.nan))
