"""Group cases into units, and cut the units into tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.write.tasks import Task
from chunkify.geometry.boxes import ceil_div, parse_extent
from chunkify.runtime.sizes import MIB
from chunkify.sources.ops.jpeg import jpeg_bytes
from chunkify.sources.source import leading
from chunkify.spec.rules import LayoutRules
from chunkify.store.format.cases import CaseHeader
from chunkify.store.format.schema import Schema
from chunkify.store.format.units import Unit
from chunkify.store.storage.base import Storage
from chunkify.store.write.layout import ELSEWHERE, JpegSize, LayoutRequest
from chunkify.store.write.units import Member, group_into_units

_TASK_BYTES = 1024 * MIB
_TASKS_PER_WAY = 4


@dataclass(frozen=True)
class UnitPlan:
    unit: Unit
    headers: tuple[CaseHeader, ...]
    cases: tuple[CasePlan, ...]


def _layout_request(
    case: CasePlan, schema: Schema, rules: LayoutRules, slow: bool
) -> LayoutRequest:
    ndim = case.grid.ndim
    sources = [case.fields.get(spec.name) for spec in schema.fields]
    blocks = [(1,) * ndim, *(source.block for source in case.sources if source.block)]
    jpegs = tuple(
        JpegSize(*jpeg_bytes(source)) if source and schema.holds_jpegs(at) else None
        for at, source in enumerate(sources)
    )
    return LayoutRequest(
        case.grid.shape,
        schema.patch,
        tuple((s.dtype, len(s.bands), s.masked) if s else ELSEWHERE for s in sources),
        (case.sources and leading(case.sources).order) or tuple(range(ndim)),
        tuple(np.max(blocks, axis=0).tolist()),
        schema.chunk_codec,
        slow,
        rules.chunks and parse_extent(rules.chunks, "--chunks", ndim),
        rules.shards and parse_extent(rules.shards, "--shards", ndim),
        jpegs=jpegs if any(jpegs) else (),
    )


def plan_units(
    cases: Sequence[CasePlan],
    schema: Schema,
    rules: LayoutRules,
    slow: bool,
    stack: bool,
    salt: str,
) -> list[UnitPlan]:
    members = [
        Member(case.header(), case.path, _layout_request(case, schema, rules, slow))
        for case in cases
    ]
    by_name = {case.name: case for case in cases}
    return [
        UnitPlan(unit, headers, tuple(by_name[header.name] for header in headers))
        for unit, headers in group_into_units(members, stack and not rules.shards, salt)
    ]


def make_tasks(
    storage: Storage, schema: Schema, plans: Sequence[UnitPlan], ways: int, skip_bad: bool
) -> list[Task]:
    """Cut the units into runs of shards, enough for `ways` workers. A stream is one task."""
    sizes = [sum(source.nbytes for case in plan.cases for source in case.sources) for plan in plans]
    target = max(1, min(_TASK_BYTES, sum(sizes) // (_TASKS_PER_WAY * ways)))
    tasks = []
    for plan, size in zip(plans, sizes, strict=True):
        unit = plan.unit
        for run in _runs(plan, ceil_div(size, target)) if size else ():
            members = {
                slot: plan.cases[slot].sources for shard in run for slot in unit.slots(shard)
            }
            tasks.append(Task(storage, schema, unit, tuple(run.tolist()), members, skip_bad))
    return tasks


def _runs(plan: UnitPlan, count: int) -> Iterator[np.ndarray]:
    """Cut a unit's shards into about `count` runs, each in its files' order."""
    unit = plan.unit
    shards = np.arange(plan.unit.shard_count)
    if not unit.cuts_slots:
        yield from np.array_split(shards, min(len(shards), count))
        return
    for case, of_case in zip(plan.cases, np.split(shards, unit.count), strict=True):
        lead = leading(case.sources)
        order = lead.order or range(len(unit.layout.shape))
        order = order if lead.sequential else order[::-1]  # Else go down each strip of tiles.
        ordered = sorted(
            of_case, key=lambda shard: [unit.position(shard)[1][axis] for axis in order]
        )
        parts = 1 if lead.sequential else min(len(of_case), ceil_div(count, unit.count))
        yield from np.array_split(ordered, parts)


def share(tasks: Sequence[Task], part: int, parts: int) -> list[Task]:
    """Return one part's tasks. Every part assigns them alike: the largest to the least loaded."""
    loads = np.zeros(parts, np.int64)
    assigned = []
    for task in sorted(tasks, key=lambda task: -task.nbytes):
        lightest = int(loads.argmin())
        loads[lightest] += task.nbytes
        if lightest == part - 1:
            assigned.append(task)
    return assigned
