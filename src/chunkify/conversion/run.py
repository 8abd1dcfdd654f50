"""One run of a request: plan it, compare it with the store, write, and commit."""

import functools
import itertools
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.checks.label_values import check_stored_classes
from chunkify.conversion.diagnostics import Level, show
from chunkify.conversion.find.attrs import overlaid
from chunkify.conversion.options.request import Request
from chunkify.conversion.plan import Plan, make_plan
from chunkify.conversion.update.diff import (
    Displaced,
    diff,
    is_unchanged,
    stored_records,
    with_paths,
    with_stored_names,
)
from chunkify.conversion.update.originals import displaced_files, inputs_of
from chunkify.conversion.update.patients import with_patients
from chunkify.conversion.write import forecast
from chunkify.conversion.write.dry_run import describe_plan
from chunkify.conversion.write.execution import check_memory, execute, memory_budget
from chunkify.conversion.write.renames import renamed_cases
from chunkify.conversion.write.repair import repair
from chunkify.conversion.write.stored import difference_from_sources
from chunkify.conversion.write.tasks import Task
from chunkify.conversion.write.units import UnitPlan, make_tasks, plan_units, share
from chunkify.errors import SourceError, UsageError, bullets, listing
from chunkify.files.urls import is_url
from chunkify.numeric.digests import digest
from chunkify.runtime.progress import Console
from chunkify.runtime.threads import thread_pool
from chunkify.spec.dates import whole_series
from chunkify.store.format.cases import CaseRecord, hidden_path
from chunkify.store.format.history import History, Pending
from chunkify.store.format.inputs import Inputs
from chunkify.store.format.root import open_index
from chunkify.store.storage.base import Storage
from chunkify.store.storage.locations import open_storage
from chunkify.store.store import Store
from chunkify.store.view import View
from chunkify.store.write.state import read_state
from chunkify.store.write.transaction import Revision, Transaction, transaction
from chunkify.store.write.units import UnitCases, finish_units

_SHOWN_CLASHES = 3
_WAITING_WORKERS = 8
_WAYS_PER_PART = 4
_WAYS_ON_A_CLUSTER = 64
_TINY_BYTES = 16 << 10  # Smaller cases spend their time in Python, where threads do not help.


@dataclass(frozen=True)
class Outcome:
    """What a run did. A dry run has only a `plan`, and a part has no store yet."""

    store: Store | None = None
    plan: str = ""
    converted: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    converted_dates: int = 0


def run(request: Request) -> Outcome:
    with transaction(open_storage(request.output)) as changes:
        job = _Job(request, changes)
        if request.dry_run:
            return Outcome(plan=job.describe(), skipped=job.plan.skipped)
        job.check_room()
        if request.part:
            job.begin()
            job.execute(job.tasks)
            return Outcome(skipped=job.plan.skipped)
        with changes.locked():
            # The plan was made without the lock, so that a wrong call leaves nothing behind.
            now = read_state(changes.storage, request.overwrite, request.repair)
            if (now.revision, now.generation) != (job.state.revision, job.state.generation):
                job = _Job(request, changes)
            outcome = job.complete()
            return _with_sources_compared(job, outcome) if request.repair else outcome


def _with_sources_compared(job: "_Job", outcome: Outcome) -> Outcome:
    """Convert again the cases whose files changed without a change of their size or time."""
    index = open_index(job.storage).rows
    cases = [
        case
        for case in job.plan.cases
        if case.name in index.numbers and case.name not in outcome.skipped
    ]

    def differs(case: CasePlan) -> bool:
        return difference_from_sources(index, index.numbers[case.name], case) is not None

    stale = set()
    with (
        thread_pool(job.request.threads, "compare") as pool,
        job.console.progress("Comparing with sources", len(cases), "cases") as advance,
    ):
        for case, is_stale in zip(cases, pool.map(differs, cases), strict=True):
            advance(1)
            if is_stale:
                stale.add(case.name)
    if not stale:
        return outcome
    job.console.notes(
        [f"The sources of {listing(sorted(stale))} changed, and are converted again."]
    )
    request = replace(job.request, repair=False, overwrite=False)
    plan = replace(job.plan, cases=cases, skipped=outcome.skipped, diagnostics=[])
    again = _Job(request, job.changes, plan, stale).complete()
    case_count = int(index.first_dates[0])  # The rows of the dates follow those of the cases.
    return replace(again, converted=min(outcome.converted + again.converted, case_count))


class _Job:
    """A request, compared with what the store already holds and cut into tasks."""

    def __init__(
        self,
        request: Request,
        changes: Transaction,
        plan: Plan | None = None,
        stale: Collection[str] = (),
    ) -> None:
        self.request = request
        self.changes = changes
        self.storage = changes.storage
        self.console = Console(request.quiet)
        self.state = read_state(self.storage, request.overwrite, request.repair)
        plan = plan or make_plan(request, self.state, self.console)
        self._stored = stored_records(self.state.base, plan)
        self.plan = plan = with_stored_names(plan, self._stored)
        show(plan.diagnostics, self.console)
        _check_outside(
            self.storage, (path for case in plan.cases for path in case.provenance.paths)
        )
        same = self._unchanged().difference(stale)
        self.update = diff(self._stored, plan, request, self._displaced(same), same)
        new = self.update.new
        notes = [found for case in new for found in case.diagnostics if found.level is Level.NOTE]
        show([*self.update.diagnostics, *notes], self.console)
        # A stale case's files have the same sizes and times, so the revision renames its unit.
        salt = digest(plan.spec.to_json(), self.state.generation, stale and self.state.revision)
        layout = plan.spec.layout
        is_slow = layout.slow_storage or not self.storage.local
        self.units = plan_units(new, plan.schema, layout, is_slow, request.stack == "auto", salt)
        # Parts must cut the work alike, whatever machines they are on.
        if request.part:
            ways = _WAYS_PER_PART * request.part[1]
        else:
            ways = _WAYS_ON_A_CLUSTER if request.scheduler else request.threads
        tasks = make_tasks(self.storage, plan.schema, self.units, ways, request.skip_bad)
        self.tasks = share(tasks, *request.part) if request.part else tasks

    def describe(self) -> str:
        stored = {name for name, record in self._stored.items() if not record.date}
        kept = len(stored - {case.name for case in self.update.new})
        return describe_plan(self.plan.schema, self.units, self.tasks, kept)

    def check_room(self) -> None:
        if not self.request.scheduler:
            check_memory(self.tasks, memory_budget(self.request.memory))
        self.console.notes(forecast.memory_notes(self.tasks))
        if self.units:
            is_replacing = self.request.overwrite and bool(self.storage.names(""))
            forecast.check_size(
                self.storage, self.plan.schema, self.units, self.console, is_replacing
            )

    def begin(self) -> None:
        command = self.request.command()
        generation = self.state.generation
        self.changes.begin(Pending(command, generation, self.plan.resolved, self._like))

    def execute(self, tasks: Sequence[Task]) -> list[dict[int, str]]:
        request = self.request
        cases = sum(len(task.members) for task in tasks)
        are_tiny = sum(task.nbytes for task in tasks) < cases * _TINY_BYTES and self.storage.local
        workers = 1 if are_tiny else request.threads
        if any(is_url(source.path) for task in tasks for source in task.sources):
            # A stack downloads ahead. Other tasks wait for the network, so more of them can run.
            are_stacks = all(task.unit.stacked for task in tasks)
            workers = request.threads if are_stacks else max(request.threads, _WAITING_WORKERS)
        workers = request.workers or workers
        return execute(tasks, workers, request.memory, request.scheduler, self.console)

    def complete(self) -> Outcome:
        """Convert the new cases, and commit them together with those that stay."""
        storage = self.storage
        state = self.state
        request = self.request
        schema = self.plan.schema
        new = self.update.new
        kept = self.update.kept
        if state.unlisted:
            self.console.warnings(
                [
                    f"The index of {storage.url} is lost, and is made again from the sources. "
                    "Cases whose sources are gone are not in it, and named classes may get other "
                    "numbers: check them with `chunkify info`."
                ]
            )
        else:
            self.begin()
        units, failures = self._convert()
        skipped = self.plan.skipped | failures
        done = [UnitCases(planned.unit, planned.headers) for planned in units]
        written, sizes = finish_units(storage, schema, done)
        if request.repair and state.base:
            # After converting, so that a stack's shard leaves out the cases just replaced.
            staying = [record for name, record in kept.items() if name not in written]
            sound = self.update.unchanged
            repair(state.base.rows, staying, sound, self.execute, request.threads, self.console)
        records = self._records(written)
        if not records:
            raise SourceError(bullets(list(skipped.values())))
        check_stored_classes(records, new, schema, self.plan.spec)
        current = {(record.unit.path, record.unit.token) for record in records}
        retired = [] if request.prune else sorted(state.units - current)
        history = History(self.plan.spec, self._like, False, state.generation, retired)
        revision = Revision(schema, history, records, sizes | state.sizes, self._inputs())
        replaces = state.revision if state.has_root else None
        index = self.changes.commit(revision, replaces, request.prune or request.overwrite)
        dates = sum(record.date is not None for record in written.values())
        return Outcome(
            Store(View(index)),
            converted=len(written) - dates,
            skipped=skipped,
            converted_dates=dates,
        )

    def _records(self, written: dict[str, CaseRecord]) -> list[CaseRecord]:
        """Return the records to commit, without renamed cases or paths that may name a patient."""
        base = self.state.base
        update = self.update
        request = self.request
        gone = update.gone.values()
        renamed = renamed_cases(base, gone, update.new, written) if base else {}
        for old, name in renamed.items():
            if update.gone[old].provenance.is_hidden and not request.prune:
                raise UsageError(
                    f"{self.storage.url} has the image of {name!r} already, as the case {old!r}. "
                    "List both in the table to keep both, or drop the old one with --prune."
                )
            self.console.notes([f"The case {old!r} is now {name!r}, which has the same image."])
            if not (request.attrs or request.manifest):
                attrs = overlaid(update.gone[old].attrs, written[name].attrs)
                written = written | {name: replace(written[name], attrs=attrs)}
        records = [record for record in update.records(written) if record.name not in renamed]
        records = whole_series(records, self.plan.spec.has_dates)
        records = with_patients(records, self.plan.cases, base) if records else []
        is_pseudonymous = request.manifest and self.plan.are_named
        return (
            [with_paths(record, hidden_path) for record in records] if is_pseudonymous else records
        )

    @property
    def _like(self) -> str | None:
        """The `--like` to record: this run's, or the earlier one unless this recipe is whole."""
        earlier = self.state.base.history if self.state.base else self.state.pending
        is_whole_recipe = "patch" in self.request.rules
        return self.request.like or (earlier.like if earlier and not is_whole_recipe else None)

    def _unchanged(self) -> set[str]:
        """Return the names of the stored cases and dates whose files have not changed.

        A file with an axis of dates changes whenever it gains a date, so its voxels are compared.
        """
        base = self.state.base
        stored = self._stored
        spec = self.plan.spec
        same = {case.name for case in self.plan.cases if is_unchanged(case, stored)}
        if base is None or all(rules.time_axis is None for rules in spec.fields.values()):
            return same
        unsure = [
            case
            for case in self.plan.cases
            if case.name in stored and case.name not in same
            if case.provenance.files == stored[case.name].provenance.files
        ]
        kept: dict[int, Any] = {}
        with self.console.progress("Comparing with sources", len(unsure), "dates") as advance:
            for case in unsure:
                if not difference_from_sources(base, base.rows.numbers[case.name], case, kept):
                    same.add(case.name)
                advance(1)
        return same

    def _displaced(self, same: Collection[str]) -> Displaced:
        """Find the stored cases whose names this run gives to other files."""
        if self.state.base is None:
            return {}
        base = self.state.base.rows
        stored = self._stored
        changed = (
            case for case in self.plan.cases if case.name in stored and case.name not in same
        )

        def displaced(case: CasePlan) -> list[str]:
            number = base.numbers[case.name]
            before = stored[case.name].provenance
            if not base.provenance(number).is_hidden:
                return displaced_files(base, number, case)
            has_other_files = before.is_hidden and not case.files <= set(before.paths)
            differs = has_other_files and difference_from_sources(base, number, case)
            return ["other files"] if differs else []

        files = ((case.name, displaced(case)) for case in changed)
        most = None if self.request.prune else _SHOWN_CLASHES  # Each may read whole files.
        return dict(itertools.islice(((name, paths) for name, paths in files if paths), most))

    def _inputs(self) -> Inputs:
        inputs = Inputs.of(self.plan.inputs, self.storage)
        base = self.state.base
        has_others = self.update.kept.keys() - {case.name for case in self.plan.cases}
        return inputs.joined(inputs_of(base)) if base and has_others else inputs

    def _convert(self) -> tuple[list[UnitPlan], dict[str, str]]:
        """Run the tasks. Return the units that were written, and why any cases failed."""
        units = {planned.unit.path: planned for planned in self.units}
        failures: dict[str, str] = {}
        for task, by_slot in zip(self.tasks, self.execute(self.tasks), strict=True):
            cases = units[task.unit.path].cases
            failures |= {cases[slot].name: message for slot, message in by_slot.items()}
        written = [
            planned
            for planned in self.units
            if planned.unit.stacked or planned.cases[0].name not in failures
        ]
        return written, failures


def _check_outside(storage: Storage, paths: Iterable[str]) -> None:
    """Refuse a source that lies inside the store."""
    root = os.path.realpath(storage.url) + os.sep
    real_folder = functools.cache(os.path.realpath)
    for path in (path for path in paths if storage.local and "://" not in path):
        folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        if os.path.join(real_folder(folder), name).startswith(root):
            raise UsageError(
                f"The source {path} lies inside the store {storage.url}. Move it out, or choose "
                "another output."
            )
