"""Check every byte of a store, and, on request, every voxel against the sources."""

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.options.declarations import ACCEPTABLE
from chunkify.conversion.options.recipe import make_request
from chunkify.conversion.plan import make_plan
from chunkify.conversion.update.diff import stored_records, with_stored_names
from chunkify.conversion.write.stored import difference_from_sources
from chunkify.errors import UsageError, listing
from chunkify.files.runs import one_run
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.reports.zarr_check import check_with_zarr
from chunkify.runtime.progress import Console
from chunkify.runtime.resources import usable_cores
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.index import Index
from chunkify.store.read.check import Damage, check_shared, check_unit, records_by_unit
from chunkify.store.write.state import read_state


@one_run()
def verify(index: Index, sources: bool, console: Console, recipe: str | None = None) -> list[str]:
    """Return one line for each problem. A `recipe` finds the sources, in place of stored paths."""
    plans = _planned(index, recipe, console) if recipe else {}
    index = index.rows  # Each date is checked as a case is.
    if sources and not recipe and any(index.provenance(n).is_hidden for n in range(len(index))):
        raise UsageError(
            f"A table names the cases of {index.storage.url}, so it holds no path of a source. "
            "Give its recipe too, as in `chunkify verify STORE --sources recipe.toml`. The recipe "
            'needs only the table and its columns: manifest = "cases.csv" and image = "scan".'
        )

    def difference(case: int) -> str | None:
        if recipe and index.names[case] not in plans:
            return f"{index.describe([case])}: {recipe} gives no readable source for it."
        return difference_from_sources(index, case, plans.get(index.names[case]))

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
        if from_memory := {case for case in cases if _is_from_memory(index, case)}:
            what = index.describe(sorted(from_memory))
            console.warnings([f"No file can be compared with {what}, from arrays in memory."])
            cases = [case for case in cases if case not in from_memory]
        with (
            thread_pool(usable_cores(), "verify") as pool,
            console.progress("Comparing with sources", len(cases), "cases") as advance,
        ):
            for problem in pool.map(difference, cases):
                if problem:
                    problems.append(problem)
                advance(1)
    return problems


def _planned(index: Index, recipe: str, console: Console) -> dict[str, CasePlan]:
    arguments = {"output": index.storage.address(), "skip_bad": True, "dry_run": True}
    request = make_request(arguments | {"accept": ACCEPTABLE}, recipe)
    plan = make_plan(request, read_state(index.storage, False, False), console)
    return {case.name: case for case in with_stored_names(plan, stored_records(index, plan)).cases}


def _is_from_memory(index: Index, case: int) -> bool:
    return any(path.startswith(ARRAY_PREFIX) for path in index.provenance(case).paths)


def _describe(index: Index, damage: Damage) -> str:
    cases = f" (case {listing(map(repr, damage.cases), 4)})" if damage.cases else ""
    return f"{index.storage.url}/{damage.key}{cases}: {damage.cause}."
