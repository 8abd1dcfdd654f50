"""Write again only the files of a store that are damaged."""

from collections.abc import Callable, Mapping, Sequence

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.write.tasks import Task
from chunkify.errors import SourceError, bullets, listing
from chunkify.runtime.progress import Console
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.index import Index
from chunkify.store.read.check import check_unit, records_by_unit
from chunkify.store.write.commit import collect_unit, write_unit_files


def repair(
    index: Index,
    records: Sequence[CaseRecord],
    cases: Mapping[str, CasePlan],
    execute: Callable[[list[Task]], object],
    workers: int,
    console: Console,
) -> None:
    """Rewrite the damaged files of `records`, from the sources of the planned `cases`."""
    groups = records_by_unit(records)
    with thread_pool(workers, "check") as pool:
        reports = dict(
            zip(groups, pool.map(lambda r: check_unit(index, r), groups.values()), strict=True)
        )
    tasks = []
    problems = []
    for unit, damages in reports.items():
        shards = [damage for damage in damages if damage.shard is not None]
        needed = {name for damage in shards for name in damage.cases}
        if gone := sorted(needed - cases.keys()):
            problems.append(
                f"{index.storage.url}/{unit.path} is damaged, and the sources of {listing(gone)} "
                "are gone or unreadable. Bring them back, or remove them and add --prune."
            )
        elif shards:
            pairs = frozenset((damage.array or "", damage.shard or 0) for damage in shards)
            members = {r.slot: cases[r.name].sources for r in groups[unit] if r.name in needed}
            numbers = sorted({shard for _, shard in pairs})
            by_layer: dict[int, list[int]] = {}  # If shards cut slots, a task gets only one slot.
            for shard in numbers:
                by_layer.setdefault(unit.position(shard)[0] * unit.cuts_slots, []).append(shard)
            for run in map(tuple, by_layer.values()):
                tasks.append(Task(index.storage, index.schema, unit, run, members, repair=pairs))
    if problems:
        raise SourceError(bullets(problems))
    execute(tasks)
    for unit, damages in reports.items():
        if any(damage.shard is None for damage in damages):
            statistics, _ = collect_unit(index.storage, index.schema, unit)
            write_unit_files(index.storage, index.schema, groups[unit], statistics)
    damaged = [damage for damages in reports.values() for damage in damages]
    console.notes(
        [f"Repaired {damage.key}: {damage.cause}." for damage in damaged]
        or ["No case was damaged."]
    )
