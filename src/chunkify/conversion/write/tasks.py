"""A task reads its sources once and writes whole shards, of every field together."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.conversion.write.fetching import AHEAD_BYTES, fetching
from chunkify.errors import SourceError
from chunkify.files.urls import is_url
from chunkify.geometry.boxes import Box, Shape, box_shape
from chunkify.runtime.sizes import MIB
from chunkify.sources.source import Read, Slab, Source, Workspace, leading
from chunkify.sources.stamps import check_unchanged
from chunkify.store.format.schema import JPEG, Schema
from chunkify.store.format.shard import read_footer
from chunkify.store.format.units import Array, Layout, Unit, unit_arrays, unit_fields
from chunkify.store.storage.base import Storage
from chunkify.store.storage.local import LocalStorage
from chunkify.store.write.gathering import Values
from chunkify.store.write.slabs import shard_files, slab_size_for, slabs_in_order

_BASE_MEMORY = 64 * MIB
_JPEG_RATIO = 6


@dataclass(frozen=True)
class Task:
    """A run of a unit's shards. It can be run again, anywhere, with the same result."""

    storage: Storage
    schema: Schema
    unit: Unit
    shards: tuple[int, ...]
    members: Mapping[int, tuple[Source, ...]]
    """The sources of each slot. A slot without any is left blank."""
    skip_bad: bool = False
    repair: frozenset[tuple[str, int]] | None = None
    """The (array's path, shard) pairs to write again. None writes those that are not finished."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return next(iter(self.members.values()), ())

    def shard_bytes(self, shard: int) -> int:
        return self.unit.voxels(shard) * voxel_bytes(self.sources)

    @property
    def nbytes(self) -> int:
        return sum(map(self.shard_bytes, self.shards))

    @property
    def memory(self) -> int:
        """A generous estimate of the most that the task holds at once."""
        layout = self.unit.layout
        sources = self.sources
        slab = math.prod(slab_size(layout, sources)) * voxel_bytes(sources)
        carried = sum(
            math.prod(source.block[:-1]) * layout.shard[-1] * voxel_bytes([source])
            for source in sources
            if source.block
        )
        stored = self.shard_bytes(self.shards[0]) // (
            _JPEG_RATIO if self.schema.codec == JPEG else 1
        )
        buffered = 0 if self.storage.local else 2 * stored
        buffered += AHEAD_BYTES if any(is_url(source.path) for source in sources) else 0
        return (
            _BASE_MEMORY + 4 * slab + carried + buffered + sum(source.memory for source in sources)
        )


def voxel_bytes(sources: Sequence[Source]) -> int:
    return sum(len(source.bands) * source.dtype.itemsize for source in sources)


def slab_size(layout: Layout, sources: Sequence[Source]) -> Shape:
    if not sources:
        return layout.shard
    return slab_size_for(layout, voxel_bytes(sources), leading(sources).order)


def run_task(
    task: Task, advance: Callable[[int], None] | None = None, stop: threading.Event | None = None
) -> dict[int, str]:
    """Write the task's shards. With `skip_bad`, returns why each bad slot was left out."""
    advance = advance or (lambda amount: None)
    todo = {}
    for shard in task.shards:
        arrays = [a for a in unit_arrays(task.schema, task.unit) if _needed(task, a, shard)]
        if arrays:
            todo[shard] = arrays
        else:
            advance(task.shard_bytes(shard))
    failures: dict[int, str] = {}
    slots = [slot for shard in todo for slot in task.unit.slots(shard) if slot in task.members]
    is_whole = not task.unit.cuts_slots
    with (
        fetching({slot: task.members[slot] for slot in slots if is_whole}) as wait_for,
        _Cursor(task, stop, wait_for) as cursor,
    ):
        try:
            for shard, arrays in todo.items():
                is_last = is_whole or shard == next(reversed(todo))
                failures |= _write_shard(cursor, shard, arrays, is_last, advance)
        except SourceError as error:
            if not task.skip_bad:
                raise
            failures[0] = str(error)
    return failures


def _needed(task: Task, array: Array, shard: int) -> bool:
    if task.repair is not None:
        return (array.path, shard) in task.repair
    try:
        return read_footer(task.storage, array, shard).blanks > 0  # A bad source gets another try.
    except (FileNotFoundError, ValueError):
        return True


class _Cursor(contextlib.ExitStack):
    """Keeps one case's sources open, so that a stream goes on from one shard to the next."""

    def __init__(
        self, task: Task, stop: threading.Event | None, wait_for: Callable[[int], None]
    ) -> None:
        super().__init__()
        self._wait_for = wait_for
        self.task = task
        self._stop = stop
        self._slot = -1
        self._readers: list[Read] = []
        self._kept: dict[int, Any] | None = None if task.unit.cuts_slots else {}
        self.workspace = Workspace()

    @functools.cached_property
    def _scratch(self) -> str | None:
        storage = self.task.storage
        return str(storage.scratch()) if isinstance(storage, LocalStorage) else None

    def read(self, slot: int, box: Box) -> list[Slab]:
        if slot != self._slot:
            self.close()
            self._wait_for(slot)
            self.workspace = self.enter_context(Workspace(self._scratch, self._stop, self._kept))
            self._readers = [source.open(self.workspace) for source in self.task.members[slot]]
            self._slot = slot
        self.workspace.check_running()
        return [read(box) for read in self._readers]


def _write_shard(
    cursor: _Cursor, shard: int, arrays: list[Array], is_last: bool, advance: Callable[[int], None]
) -> dict[int, str]:
    """Write one shard, and return why each slot of a stack that is left blank failed."""
    task = cursor.task
    failures = {}
    size = slab_size(task.unit.layout, task.sources)
    order = leading(task.sources).order if task.sources else ()
    with shard_files(task.storage, arrays, shard, task.schema.chunk_codec) as files:
        for slot in task.unit.slots(shard):
            if slot not in task.members:
                continue
            boxes = list(slabs_in_order(task.unit.box(shard, slot), size, order))
            try:
                files.add_case(slot, _slabs(cursor, slot, boxes, is_last, advance))
            except SourceError as error:
                if not (task.skip_bad and task.unit.stacked):
                    raise
                failures[slot] = str(error)
    return failures


def _slabs(
    cursor: _Cursor, slot: int, boxes: list[Box], is_last: bool, advance: Callable[[int], None]
) -> Iterator[tuple[Box, list[Values]]]:
    """Yield one case's slabs in a shard, and then check that its sources were sound."""
    task = cursor.task
    sources = cursor.task.members[slot]
    with _unchanged(sources):
        for box in boxes:
            fields = zip(
                unit_fields(task.schema, task.unit), cursor.read(slot, box), sources, strict=True
            )
            values = [
                Values(spec, np.ascontiguousarray(slab.data), slab.mask, source.nodata, slab.jpeg)
                for spec, slab, source in fields
            ]
            yield box, values
            advance(math.prod(box_shape(box)) * voxel_bytes(task.sources))
        if is_last:
            cursor.workspace.finish()


@contextlib.contextmanager
def _unchanged(sources: Sequence[Source]) -> Iterator[None]:
    """Raise if a source file changed while the block ran, in place of any other error."""
    try:
        yield
    except Exception:
        check_unchanged(stamp for source in sources for stamp in source.origin.stamps)
        raise
    check_unchanged(stamp for source in sources for stamp in source.origin.stamps)
