"""Write a store whose voxels are computed from another store's, such as a prediction."""

import os
from collections.abc import Callable, Sequence

from chunkify.conversion.plan.assembly import CasePlan
from chunkify.conversion.plan.units import make_tasks, plan_units
from chunkify.conversion.recipe import Settings
from chunkify.conversion.write import destination
from chunkify.conversion.write.tasks import run_task
from chunkify.errors import UsageError
from chunkify.progress import Console
from chunkify.store.format.index import History, Index
from chunkify.store.format.root import read_pending, read_root
from chunkify.store.format.schema import Schema
from chunkify.store.storage.locations import open_storage
from chunkify.store.storage.lock import exclusive
from chunkify.store.store import Store
from chunkify.store.write.commit import commit, sweep, tidy

_SETTINGS = {"derived": True}


def write_derived(
    output: str | os.PathLike[str],
    origin: Index,
    schema: Schema,
    cases: Sequence[CasePlan],
    begin: Callable[[Sequence[str]], None],
    overwrite: bool,
    quiet: bool,
) -> Store:
    """Read the cases one by one in this thread, in the order that `begin` is told first.

    An earlier store at `output` stays readable until the new one is whole.
    """
    storage = open_storage(output)
    if os.path.realpath(storage.url) == os.path.realpath(origin.storage.url):
        raise UsageError(f"{storage.url} is the store that is being read. Choose another output.")
    with destination.writing(storage):
        destination.check_is_store(storage)
        with exclusive(storage):
            pending = read_pending(storage)
            if not overwrite and (
                read_root(storage) or (pending and pending["settings"] != _SETTINGS)
            ):
                raise UsageError(
                    f"{storage.url} already exists. Choose another output, or pass overwrite=True."
                )
            destination.begin(storage, destination.State(), _SETTINGS, "the same call of predict")
            plans = plan_units(cases, schema, Settings(), not storage.local, stack=True, salt="")
            tasks = make_tasks(storage, schema, plans, ways=1, skip_bad=False)
            begin([case.name for plan in plans for case in plan.cases])
            with Console(quiet).progress(
                "Predicting", sum(task.nbytes for task in tasks)
            ) as advance:
                for task in tasks:
                    run_task(task, advance)
            records, sizes = destination.finish_units(storage, schema, plans)
            ordered = [records[case.name] for case in cases]
            revision = commit(storage, schema, History(_SETTINGS), ordered, sizes, None)
            sweep(storage, destination.units_of(ordered), revision)
            tidy(storage)
    return Store(Index(storage, revision))
