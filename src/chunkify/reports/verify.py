"""Check every byte of a store, and, on request, every voxel against the sources."""

from chunkify.conversion.write.stored import difference_from_sources
from chunkify.errors import listing
from chunkify.files.runs import one_run
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.reports.zarr_check import check_with_zarr
from chunkify.runtime.progress import Console
from chunkify.runtime.resources import usable_cores
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.index import Index
from chunkify.store.read.check import Damage, check_shared, check_unit, records_by_unit


@one_run()
def verify(index: Index, sources: bool, console: Console) -> list[str]:
    """One line for each problem."""
    groups = records_by_unit([index.record(case) for case in range(len(index))]).values()
    damages = check_shared(index)
    with (
        thread_pool(usable_cores(), "verify") as pool,
        console.progress("Checking files", len(index), "cases") as advance,
    ):
        for records, found in zip(
            groups,
            pool.map(lambda rows: check_unit(index, rows) or check_with_zarr(index, rows), groups),
            strict=True,
        ):
            damages += found
            advance(len(records))
    problems = [_describe(index, damage) for damage in damages]
    if sources:
        damaged = {name for damage in damages if damage.shard is not None for name in damage.cases}
        cases = [case for case, name in enumerate(index.names) if name not in damaged]
        if unfiled := {case for case in cases if _is_from_memory(index, case)}:
            what = index.describe(sorted(unfiled))
            console.warnings([f"No file can be compared with {what}, from arrays in memory."])
            cases = [case for case in cases if case not in unfiled]
        with (
            thread_pool(usable_cores(), "verify") as pool,
            console.progress("Comparing with sources", len(cases), "cases") as advance,
        ):
            for problem in pool.map(lambda case: difference_from_sources(index, case), cases):
                problems += [problem] if problem else []
                advance(1)
    return problems


def _is_from_memory(index: Index, case: int) -> bool:
    return any(path.startswith(ARRAY_PREFIX) for path in index.provenance(case).paths)


def _describe(index: Index, damage: Damage) -> str:
    cases = f" (case {listing(map(repr, damage.cases), 4)})" if damage.cases else ""
    return f"{index.storage.url}/{damage.key}{cases}: {damage.cause}."
