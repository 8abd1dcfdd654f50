"""One call of `predict` at its output: what is there already, the work, and the commit."""

import contextlib
import os
import uuid
from dataclasses import dataclass
from typing import Any

from chunkify.conversion.update.originals import inputs_of
from chunkify.errors import DamagedStoreError, UsageError
from chunkify.numeric.digests import digest
from chunkify.prediction.identity import Identity
from chunkify.prediction.inference import Inference
from chunkify.prediction.plan import Plan
from chunkify.prediction.tasks import run_tasks
from chunkify.prediction.writing import is_done, tasks_of, tasks_of_part
from chunkify.runtime.progress import Console
from chunkify.store.format.history import History, Pending
from chunkify.store.format.index import Index
from chunkify.store.format.root import read_pending, read_root
from chunkify.store.storage.base import Storage
from chunkify.store.storage.locations import open_storage
from chunkify.store.store import Store
from chunkify.store.view import View
from chunkify.store.write.state import has_data, next_generation
from chunkify.store.write.transaction import Revision, Transaction, transaction
from chunkify.store.write.units import finish_units


@dataclass(frozen=True)
class Run:
    output: str | os.PathLike[str]
    identity: Identity | None
    """None for a plain function without a version, whose runs cannot be told apart."""
    resume: bool
    part: tuple[int, int] | None
    overwrite: bool
    quiet: bool
    has_peers: bool
    """Whether other ranks may be making the same call."""


def write_prediction(run: Run, plan: Plan, inference: Inference) -> Store | None:
    """Write the prediction. An earlier store at the output stays readable until this is whole."""
    storage = open_storage(run.output)
    if os.path.realpath(storage.url) == os.path.realpath(plan.index.storage.url):
        raise UsageError(f"{storage.url} is the store that is being read. Choose another output.")
    with transaction(storage) as changes:
        if run.part:
            return _write(changes, run, plan, inference, has_waited=False)
        with changes.locked(run.has_peers) as has_waited:
            return _write(changes, run, plan, inference, has_waited)


def _write(
    changes: Transaction, run: Run, plan: Plan, inference: Inference, has_waited: bool
) -> Store | None:
    """Write the shards that are missing. Unless this is only a part, commit them."""
    storage, schema = changes.storage, plan.schema
    root = read_root(storage)
    pending = read_pending(storage)
    stored = _stored_prediction(storage, root)
    identity, trial = uuid.uuid4().hex, []
    if run.identity:
        earlier = [pending.trial if pending else [], stored.history.trial if stored else []]
        may_resume = run.resume or run.part or has_waited or (pending and pending.is_shared)
        trial = run.identity.settled_trial(earlier if may_resume else [])
        identity = digest(run.identity.digest, trial)
    is_begun = pending is not None and pending.prediction == identity
    is_shared = bool(run.part or (pending and is_begun and pending.is_shared))
    resume = run.resume or is_shared or has_waited
    is_committed = resume and stored and stored.provenance(0).fingerprints[0] == identity
    if stored and is_committed and _is_whole(stored, plan, identity, inference):
        if run.part:
            return None
        if is_begun:  # It was killed after its commit.
            changes.sweep(stored, prune=True)
        return Store(View(stored))
    replaces = not is_committed and (bool(root) or _holds_other_work(storage, pending))
    if replaces and not run.overwrite:
        cause = ", from another model or other settings" if resume else ""
        raise UsageError(
            f"{storage.url} already exists{cause}. Choose another output, or pass overwrite=True."
        )
    if resume and pending and not is_begun and not run.overwrite:
        raise UsageError(
            f"{storage.url} was begun with another model or other settings. Go on with those, "
            "choose another output, or pass overwrite=True to start anew."
        )
    generation = max(1, next_generation(storage, root, pending)) if replaces else 0
    if stored and is_committed:  # Only the shards that it has lost are written.
        generation = stored.history.generation
    command = "the same call of predict, without part="
    changes.begin(
        Pending(command, generation, prediction=identity, is_shared=is_shared, trial=trial)
    )

    units = plan.units(identity, generation, inference.footprint.window, not storage.local)
    tasks = list(tasks_of(plan, units))
    tasks = tasks_of_part(tasks, *run.part) if run.part else tasks
    needed = [task for task in tasks if not (resume and is_done(storage, schema, task))]
    run_tasks(storage, plan, inference, needed, Console(run.quiet))
    if run.part:
        return None
    records, sizes = finish_units(storage, schema, units)
    ordered = [records[plan.index.names[case]] for case in plan.coverage.cases.tolist()]
    inputs = inputs_of(plan.index).handed_on(plan.index.storage, storage)
    revision = Revision(
        schema, History.of_prediction(schema, generation, trial), ordered, sizes, inputs
    )
    return Store(View(changes.commit(revision, replaces=None, prune=True)))


def _holds_other_work(storage: Storage, pending: Pending | None) -> bool:
    """Whether a place without a root has anything but a first prediction that was interrupted."""
    if pending is None:
        return has_data(storage)
    return not (pending.prediction and pending.generation == 0)


def _stored_prediction(storage: Storage, root: dict[str, Any] | None) -> Index | None:
    with contextlib.suppress(DamagedStoreError):
        return Index(storage, root["revision"]) if root else None
    return None


def _is_whole(stored: Index, plan: Plan, identity: str, inference: Inference) -> bool:
    storage, generation = stored.storage, stored.history.generation
    units = plan.units(identity, generation, inference.footprint.window, not storage.local)
    return all(is_done(storage, plan.schema, task) for task in tasks_of(plan, units))
