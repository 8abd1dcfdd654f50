"""A task reads its sources once and writes whole shards, of every field together."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry import Box, Shape, box_shape, box_start, slab_shape, tiles, whole
from chunkify.sizes import MIB
from chunkify.sources.source import Read, Slab, Source, Workspace, leading
from chunkify.sources.stamps import check_unchanged
from chunkify.store.format.schema import Array, Layout, Schema, Unit, unit_arrays
from chunkify.store.format.shard import read_tail
from chunkify.store.format.statistics import SHARD_SAMPLES, Statistics, Values, gather, merge
from chunkify.store.storage.base import Storage
from chunkify.store.storage.local import LocalStorage
from chunkify.store.write.commit import encode_shard_statistics
from chunkify.store.write.shard_writer import ShardWriter

_SLAB_BYTES = 8 * MIB  # Small enough to stay in the processor's cache from reading to encoding.
_BASE_MEMORY = 64 * MIB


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
    repair: frozenset[tuple[int, int]] | None = None
    """The (array, shard) pairs to write again. None writes those that are not finished."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return next(iter(self.members.values()), ())

    def shard_bytes(self, shard: int) -> int:
        voxels = math.prod(box_shape(self.unit.box(shard))) * len(self.unit.slots(shard))
        return voxels * voxel_bytes(self.sources)

    @property
    def nbytes(self) -> int:
        return sum(map(self.shard_bytes, self.shards))

    @property
    def memory(self) -> int:
        """A generous estimate of the most that the task holds at once."""
        layout, sources = self.unit.layout, self.sources
        slab = math.prod(slab_size(layout, sources)) * voxel_bytes(sources)
        carried = sum(
            math.prod(source.block[:-1]) * layout.shard[-1] * voxel_bytes([source])
            for source in sources
            if source.block
        )
        buffered = 0 if self.storage.local else 2 * self.shard_bytes(self.shards[0])
        return (
            _BASE_MEMORY + 4 * slab + carried + buffered + sum(source.memory for source in sources)
        )


def voxel_bytes(sources: Sequence[Source]) -> int:
    return sum(len(source.bands) * source.dtype.itemsize for source in sources)


def slab_size(layout: Layout, sources: Sequence[Source]) -> Shape:
    """Whole cross-sections of a shard, at least one chunk thick."""
    if not sources:
        return layout.shard
    order = leading(sources).order or tuple(range(len(layout.shape)))
    section = math.prod(layout.shard) // layout.shard[order[0]] * layout.step[order[0]]
    voxels = max(section, _SLAB_BYTES // voxel_bytes(sources))
    return slab_shape(layout.shard, layout.step, voxels, order)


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
    with _Cursor(task, stop) as cursor:
        try:
            for shard, arrays in todo.items():
                last = shard == next(reversed(todo))
                _write_shard(task, shard, arrays, cursor, last, failures, advance)
        except SourceError as error:
            if not task.skip_bad:
                raise
            failures[0] = str(error)
    return failures


def _needed(task: Task, array: Array, shard: int) -> bool:
    if task.repair is not None:
        return (array.number, shard) in task.repair
    try:
        return read_tail(task.storage, array, shard).blanks > 0  # A bad source gets another try.
    except (FileNotFoundError, ValueError):
        return True


class _Cursor(contextlib.ExitStack):
    """Keeps one case's sources open, so that a stream goes on from one shard to the next."""

    def __init__(self, task: Task, stop: threading.Event | None) -> None:
        super().__init__()
        self._task, self._stop, self._slot = task, stop, -1
        self._readers: list[Read] = []
        self.workspace = Workspace()

    def read(self, slot: int, box: Box) -> list[Slab]:
        if slot != self._slot:
            self.close()
            storage = self._task.storage
            scratch = str(storage.scratch()) if isinstance(storage, LocalStorage) else None
            self.workspace = self.enter_context(Workspace(scratch, self._stop))
            self._readers = [source.open(self.workspace) for source in self._task.members[slot]]
            self._slot = slot
        self.workspace.check_running()
        return [read(box) for read in self._readers]


def _write_shard(
    task: Task,
    shard: int,
    arrays: list[Array],
    cursor: _Cursor,
    last: bool,
    failures: dict[int, str],
    advance: Callable[[int], None],
) -> None:
    unit, box = task.unit, task.unit.box(shard)
    slots: list[Statistics | None] = []
    with contextlib.ExitStack() as files:
        writers = [
            ShardWriter(
                files.enter_context(task.storage.create(array.key(shard))),
                array,
                shard,
                task.schema.codec,
            )
            for array in arrays
        ]
        for slot in unit.slots(shard):
            slots.append(None)
            if slot not in task.members:
                continue
            try:
                with _unchanged(task.members[slot]):
                    parts = []
                    size, order = slab_size(unit.layout, task.sources), leading(task.sources).order
                    for part in slabs_in_order(box, size, order):
                        slabs = cursor.read(slot, part)
                        parts.append(_write_slab(task, slot, part, slabs, arrays, writers))
                        advance(math.prod(box_shape(part)) * voxel_bytes(task.sources))
                    if last or unit.stacked:
                        cursor.workspace.finish()
                slots[-1] = merge(parts, SHARD_SAMPLES)
            except SourceError as error:
                if not (task.skip_bad and unit.stacked):
                    raise
                failures[slot] = str(error)
        blanks = sum(found is None for found in slots)
        for array, writer in zip(arrays, writers, strict=True):
            writer.finish(encode_shard_statistics(slots) if array.number == 0 else b"", blanks)


@contextlib.contextmanager
def _unchanged(sources: Sequence[Source]) -> Iterator[None]:
    """Refuse what the block read if a file has changed. That also explains any failure in it."""
    try:
        yield
    except Exception:
        check_unchanged(stamp for source in sources for stamp in source.stamps)
        raise
    check_unchanged(stamp for source in sources for stamp in source.stamps)


def slabs_in_order(box: Box, size: Shape, order: Shape) -> Iterator[Box]:
    """A box's slabs, counted from its own corner, in the source's order."""
    corner = box_start(box)
    parts = tiles(whole(box_shape(box)), size)
    for part in sorted(parts, key=lambda part: [part[axis].start for axis in order]):
        yield tuple(slice(p.start + at, p.stop + at) for p, at in zip(part, corner, strict=True))


def _write_slab(
    task: Task,
    slot: int,
    box: Box,
    slabs: list[Slab],
    arrays: list[Array],
    writers: list[ShardWriter],
) -> Statistics:
    values = [
        Values(spec, np.ascontiguousarray(slab.data), slab.mask, source.nodata)
        for spec, slab, source in zip(task.schema.fields, slabs, task.members[slot], strict=True)
    ]
    for array, writer in zip(arrays, writers, strict=True):
        at = array.number // 2
        writer.add(
            slot, box_start(box), slabs[at].full_mask() if array.is_mask else values[at].data
        )
    return gather(values, box, task.unit.layout.shape)
