"""A prediction's shards: which are still needed, and writing one."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chunkify.geometry.boxes import Box, box_shape, relative
from chunkify.prediction.plan import Plan
from chunkify.sources.source import Workspace
from chunkify.store.format.cases import CaseHeader
from chunkify.store.format.schema import Schema
from chunkify.store.format.shard import read_footer
from chunkify.store.format.units import Unit, unit_arrays
from chunkify.store.storage.base import Storage
from chunkify.store.write.gathering import Values
from chunkify.store.write.slabs import shard_files, slab_size_for, slabs_in_order
from chunkify.store.write.units import UnitCases


@dataclass(frozen=True, eq=False)
class Task:
    unit: Unit
    headers: tuple[CaseHeader, ...]
    shard: int
    rank: int
    """Its place among the unit's shards, in the order of the windows."""

    def box(self, slot: int) -> Box:
        return self.unit.box(self.shard, slot)

    @functools.cached_property
    def slots(self) -> range:
        return self.unit.slots(self.shard)

    @property
    def voxels(self) -> int:
        return self.unit.voxels(self.shard)


class Fragment(NamedTuple):
    """A part of a shard."""

    slot: int
    box: Box
    where: np.ndarray | None
    """Which voxels of the box have values, if not all do."""


def tasks_of(plan: Plan, units: Sequence[UnitCases]) -> Iterator[Task]:
    for unit, headers in units:
        order = plan.order(plan.index.numbers[headers[0].name])
        shards = range(unit.shard_count)
        places = {n: (unit.position(n)[0], [unit.position(n)[1][a] for a in order]) for n in shards}
        for rank, shard in enumerate(sorted(shards, key=places.__getitem__)):
            yield Task(unit, headers, shard, rank)


def tasks_of_part(tasks: Sequence[Task], part: int, parts: int) -> list[Task]:
    """Return one part's tasks. Neighbours stay together, since parts repeat windows at a seam."""
    sizes = np.array([task.voxels for task in tasks], float)
    middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
    return [task for task, at in zip(tasks, middles, strict=True) if int(at * parts) == part - 1]


def is_done(storage: Storage, schema: Schema, task: Task) -> bool:
    try:
        for array in unit_arrays(schema, task.unit):
            read_footer(storage, array, task.shard)
    except (FileNotFoundError, ValueError):
        return False
    return True


def write_shard(
    storage: Storage,
    plan: Plan,
    task: Task,
    fragments: Sequence[tuple[Fragment, Callable[[], np.ndarray]]],
) -> None:
    head, schema = plan.head, plan.schema
    size = slab_size_for(task.unit.layout, head.width * head.dtype.itemsize)
    by_slot = {
        slot: [*pairs] for slot, pairs in itertools.groupby(fragments, lambda pair: pair[0].slot)
    }

    def slabs(slot: int) -> Iterator[tuple[Box, list[Values]]]:
        held = task.box(slot)
        data = np.zeros((head.width, *box_shape(held)), head.dtype)
        for fragment, fetch in by_slot.pop(slot, ()):
            where = True if fragment.where is None else fragment.where
            np.copyto(data[:, *relative(fragment.box, held)], fetch(), where=where)
        case = plan.index.numbers[task.headers[slot].name]
        source = plan.coverage.mask(case, plan.other_grid(case))
        with Workspace() as workspace:
            read_mask = source.open(workspace) if source else None
            for box in slabs_in_order(held, size):
                values = np.ascontiguousarray(data[:, *relative(box, held)])
                mask = None
                if read_mask:
                    found = read_mask(box)
                    mask = np.broadcast_to(found.data & found.full_mask(), values.shape)
                    if plan.coverage.is_partial or head.spec.role.holds_classes:
                        values = np.where(mask, values, 0)
                head.check(values, plan.index.describe([case]))
                yield box, [Values(head.spec, values, mask, np.full(head.width, np.nan))]

    with shard_files(storage, unit_arrays(schema, task.unit), task.shard, schema.codec) as files:
        for slot in task.slots:
            files.add_case(slot, slabs(slot))
