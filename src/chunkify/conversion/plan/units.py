"""Group cases into units, and cut the units into tasks."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkify.conversion.plan.assembly import CasePlan
from chunkify.conversion.recipe import Settings
from chunkify.conversion.write.tasks import Task
from chunkify.errors import SourceError
from chunkify.geometry import parse_extent
from chunkify.sizes import MIB
from chunkify.sources.source import leading
from chunkify.store.format.schema import Schema, Unit, digest
from chunkify.store.storage.base import Storage
from chunkify.store.write.layout import Request, plan_layout

STACK_FROM = 32
"""This many cases of one shape and type are stacked, if each is within `STACKED_CASE_BYTES`."""
STACKED_CASE_BYTES = 16 * MIB
MAX_CASE_SHARDS = 1_000_000
_STACK_SHARDS = 16  # Short stacks: a case added before the run is done then redoes little.
_TASK_BYTES = 1024 * MIB
_TASKS_PER_WAY = 4


@dataclass(frozen=True)
class UnitPlan:
    unit: Unit
    cases: tuple[CasePlan, ...]


def layout_request(case: CasePlan, schema: Schema, settings: Settings, slow: bool) -> Request:
    lead, ndim = leading(case.sources), case.grid.ndim
    blocks = [source.block or (1,) * ndim for source in case.sources]
    return Request(
        case.grid.shape,
        schema.patch,
        tuple((source.dtype, len(source.bands), source.masked) for source in case.sources),
        lead.order or tuple(range(ndim)),
        tuple(map(max, zip(*blocks, strict=True))),
        schema.codec,
        slow,
        settings.chunks and parse_extent(settings.chunks, "--chunks", ndim),
        settings.shards and parse_extent(settings.shards, "--shards", ndim),
    )


def plan_units(
    cases: Sequence[CasePlan],
    schema: Schema,
    settings: Settings,
    slow: bool,
    stack: bool,
    salt: str,
) -> list[UnitPlan]:
    """Units are named by a digest of all that decides their bytes, so a rerun finds its own."""
    groups: dict[object, list[tuple[CasePlan, Request]]] = {}
    for case in cases:
        request = layout_request(case, schema, settings, slow)
        groups.setdefault((request.shape, request.fields), []).append((case, request))
    plans = []
    for group in groups.values():
        request = group[0][1]
        small = math.prod(request.shape) * request.voxel_bytes <= STACKED_CASE_BYTES
        if stack and small and len(group) >= STACK_FROM and not settings.shards:
            length = plan_layout(request, len(group)).depth * _STACK_SHARDS
            for at in range(0, len(group), length):
                members = tuple(case for case, _ in group[at : at + length])
                plans.append(_unit_plan("stacks/", members, request, len(members), salt))
        else:
            plans += [
                _unit_plan(f"cases/{_folder(case.name)}.", (case,), own, 0, salt)
                for case, own in group
            ]
    return plans


def _unit_plan(
    prefix: str, cases: tuple[CasePlan, ...], request: Request, stack: int, salt: str
) -> UnitPlan:
    layout = plan_layout(request, stack)
    if math.prod(layout.shard_grid) > MAX_CASE_SHARDS:
        raise SourceError(
            f"{cases[0].sources[0].path} has {cases[0].grid}, which would take more than "
            f"{MAX_CASE_SHARDS:,} shards. Check its header, or use --crop or larger --shards."
        )
    members = [(case.name, case.provenance.fingerprints[0]) for case in cases]
    encodings = [(e.dtype.str, e.chunks, e.masked) for e in layout.encodings]
    token = digest(salt, members, layout.shape, layout.shard, layout.depth, encodings)
    return UnitPlan(Unit(prefix + token[:16], token, layout, len(cases)), cases)


def _folder(name: str) -> str:
    """A name that is safe on every file system. The digest after it keeps it unique."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9-]+", "_", plain).strip("_")[:60] or "case"


def make_tasks(
    storage: Storage, schema: Schema, plans: Sequence[UnitPlan], ways: int, skip_bad: bool
) -> list[Task]:
    """Runs of shards, enough of them to keep `ways` workers busy. A stream is one task."""
    sizes = [sum(source.nbytes for case in plan.cases for source in case.sources) for plan in plans]
    target = max(1, min(_TASK_BYTES, sum(sizes) // (_TASKS_PER_WAY * ways)))
    tasks = []
    for plan, size in zip(plans, sizes, strict=True):
        unit, lead = plan.unit, leading(plan.cases[0].sources)
        shards = list(range(unit.shard_count))
        if not unit.stacked and len(shards) > 1:
            order = lead.order or range(len(unit.layout.shape))
            order = order if lead.sequential else order[::-1]  # Else go down each strip of tiles.
            shards.sort(key=lambda shard: [unit.position(shard)[1][axis] for axis in order])
        count = 1 if lead.sequential and not unit.stacked else min(len(shards), -(-size // target))
        for run in np.array_split(shards, count):
            members = {
                slot: plan.cases[slot].sources for shard in run for slot in unit.slots(shard)
            }
            tasks.append(Task(storage, schema, unit, tuple(run.tolist()), members, skip_bad))
    return tasks


def share(tasks: Sequence[Task], part: int, parts: int) -> list[Task]:
    """One part's tasks. Every part deals them out alike: the largest to whoever has least."""
    loads, own = np.zeros(parts, np.int64), []
    for task in sorted(tasks, key=lambda task: -task.nbytes):
        lightest = int(loads.argmin())
        loads[lightest] += task.nbytes
        if lightest == part - 1:
            own.append(task)
    return own
