"""One call of `predict` at its output: what is there already, the work, and the commit."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from chunkify.conversion.update.originals import inputs_of
from chunkify.conversion.write import destination
from chunkify.errors import DamagedStoreError, UsageError
from chunkify.prediction.plan import Plan
from chunkify.prediction.tasks import Model, run_tasks
from chunkify.prediction.writing import is_done, share, tasks_of
from chunkify.runtime.progress import Console
from chunkify.runtime.threads import pause
from chunkify.store.format.index import History, Index
from chunkify.store.format.root import read_pending, read_root
from chunkify.store.format.schema import DATA_FOLDERS
from chunkify.store.splits import View
from chunkify.store.storage.base import Storage
from chunkify.store.storage.locations import open_storage
from chunkify.store.storage.lock import BusyError, exclusive
from chunkify.store.store import Store
from chunkify.store.write.commit import commit
from chunkify.store.write.sweep import sweep_all_but, tidy
from chunkify.store.write.units import finish_units

_SETTINGS = {"derived": True}
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Run:
    output: str | os.PathLike[str]
    identity: str | None
    """A digest of the models and the settings, if they can be told from others."""
    resume: bool
    part: tuple[int, int] | None
    overwrite: bool
    quiet: bool
    has_peers: bool
    """Whether other ranks may be making the same call."""


def write_prediction(run: Run, plan: Plan, model: Model) -> Store | None:
    """An earlier store at the output stays readable until the new one is whole."""
    storage = open_storage(run.output)
    if os.path.realpath(storage.url) == os.path.realpath(plan.index.storage.url):
        raise UsageError(f"{storage.url} is the store that is being read. Choose another output.")
    with destination.writing(storage):
        destination.check_is_store(storage)
        if run.part:
            _write(storage, run, plan, model, has_waited=False)
            return None
        with _holding(storage, run.has_peers) as has_waited:
            return Store(View(Index(storage, _write(storage, run, plan, model, has_waited))))


@contextlib.contextmanager
def _holding(storage: Storage, may_wait: bool) -> Iterator[bool]:
    with contextlib.ExitStack() as stack:
        for attempt in itertools.count():
            try:
                stack.enter_context(exclusive(storage))
            except BusyError:
                if not may_wait:
                    raise
                pause(_RETRY_SECONDS)
            else:
                yield attempt > 0
                return


def _write(storage: Storage, run: Run, plan: Plan, model: Model, has_waited: bool) -> str:
    """Returns the revision, unless it is only a part."""
    root, begun = read_root(storage), read_pending(storage) or {}
    pending = begun.get("settings", {})
    identity, schema = run.identity or uuid.uuid4().hex, plan.schema
    is_shared = bool(run.part or (pending.get("run") == identity and pending.get("shared")))
    resume = run.resume or is_shared or has_waited
    if root and resume and _identity_of(storage, root) == identity:
        if not run.part and pending.get("run") == identity:  # It was killed after its commit.
            _clean_up(storage, root["revision"])
        return str(root["revision"])
    if (root or _holds_other_work(storage, begun)) and not run.overwrite:
        raise UsageError(
            f"{storage.url} already exists{', from another model or other settings' * resume}. "
            "Choose another output, or pass overwrite=True."
        )
    if resume and pending.get("run", identity) != identity and not run.overwrite:
        raise UsageError(
            f"{storage.url} was begun with another model or other settings. Go on with those, "
            "choose another output, or pass overwrite=True to start anew."
        )
    state = destination.State(generation=_generation(storage, root, begun))
    settings: dict[str, Any] = {**_SETTINGS, "run": identity, "shared": is_shared}
    destination.begin(storage, state, settings, "the same call of predict, without part=")

    units = plan.units(identity, state.generation, model.footprint.window, not storage.local)
    tasks = list(tasks_of(plan, units))
    tasks = share(tasks, *run.part) if run.part else tasks
    needed = [task for task in tasks if not (resume and is_done(storage, schema, task))]
    run_tasks(storage, plan, model, needed, Console(run.quiet))
    if run.part:
        return ""
    records, sizes = finish_units(storage, schema, units)
    ordered = [records[plan.index.names[case]] for case in plan.coverage.cases.tolist()]
    history = History(_SETTINGS, generation=state.generation)
    inputs = inputs_of(plan.index).handed_on(plan.index.storage, storage)
    revision = commit(storage, schema, history, ordered, sizes, inputs, None)
    _clean_up(storage, revision)
    return revision


def _holds_other_work(storage: Storage, begun: dict[str, Any]) -> bool:
    """Whether a place without a root has anything but a first prediction that was interrupted."""
    if not begun:
        return any(storage.names(folder) for folder in DATA_FOLDERS)
    is_first_prediction = begun["settings"].get("derived") and begun["generation"] == 0
    return not is_first_prediction


def _generation(storage: Storage, root: dict[str, Any] | None, begun: dict[str, Any]) -> int:
    """It is 0 only where nothing is replaced."""
    if root or _holds_other_work(storage, begun):
        return max(1, destination.next_generation(storage, root, begun))
    return 0


def _identity_of(storage: Storage, root: dict[str, Any]) -> str | None:
    with contextlib.suppress(DamagedStoreError):
        return Index(storage, root["revision"]).provenance(0).fingerprints[0]
    return None


def _clean_up(storage: Storage, revision: str) -> None:
    sweep_all_but(storage, revision, Index(storage, revision).units_ever())
    tidy(storage)
