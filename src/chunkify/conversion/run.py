"""One run of a recipe, from the checks to the commit."""

import collections
import contextlib
import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from chunkify.conversion.align.aligner import describe_placement
from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.checks.cases import lost_classes
from chunkify.conversion.checks.pictures import smoothed_labels
from chunkify.conversion.options.declarations import Recipe
from chunkify.conversion.survey import Survey, survey
from chunkify.conversion.update.originals import displaced_files, inputs_of
from chunkify.conversion.write import destination, forecast
from chunkify.conversion.write.destination import State
from chunkify.conversion.write.execution import check_memory, execute, memory_budget
from chunkify.conversion.write.repair import repair
from chunkify.conversion.write.stored import difference_from_sources
from chunkify.conversion.write.tasks import Task
from chunkify.conversion.write.units import UnitPlan, make_tasks, plan_units, share
from chunkify.errors import SourceError, UsageError, bullets, listing
from chunkify.files.urls import is_url
from chunkify.runtime.progress import Console
from chunkify.runtime.resources import usable_cores
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.index import History, Index
from chunkify.store.format.inputs import Inputs
from chunkify.store.format.root import open_index
from chunkify.store.format.schema import CaseRecord, digest
from chunkify.store.splits import View
from chunkify.store.storage.base import SCRATCH, Storage
from chunkify.store.storage.locations import open_storage
from chunkify.store.storage.lock import exclusive
from chunkify.store.store import Store
from chunkify.store.write.commit import commit
from chunkify.store.write.sweep import sweep_all_but, sweep_unfinished, tidy
from chunkify.store.write.units import UnitCases, finish_units, units_of

_SHOWN_CLASHES = 3
_WAITING_WORKERS = 8
_TINY_BYTES = 16 << 10  # Such a case is all Python, so threads would only compete.


@dataclass(frozen=True)
class Outcome:
    """What a run did. A dry run has only a `plan`, and a part has no store yet."""

    store: Store | None = None
    plan: str = ""
    converted: int = 0
    skipped: dict[str, str] = field(default_factory=dict)


def run(recipe: Recipe) -> Outcome:
    storage = open_storage(recipe.output)
    with destination.writing(storage):
        destination.check_is_store(storage)
        job = _Job(recipe, storage)
        if recipe.dry_run:
            return Outcome(plan=job.describe(), skipped=job.found.skipped)
        job.check()
        if recipe.part:
            destination.begin(storage, job.state, job.settings, recipe.command())
            job.execute(job.tasks)
            return Outcome(skipped=job.found.skipped)
        with exclusive(storage):
            # The plan was made without the lock, so that a wrong call leaves nothing behind.
            if _version(job.read_state()) != _version(job.state):
                job = _Job(recipe, storage)
            try:
                outcome = job.complete()
                return _with_sources_compared(job, outcome) if recipe.repair else outcome
            finally:
                with contextlib.suppress(OSError):
                    storage.delete(SCRATCH)


def _with_sources_compared(job: "_Job", outcome: Outcome) -> Outcome:
    """Convert again the cases whose files changed without a change of their size or time."""
    index = open_index(job.storage)
    cases = [case for case in job.found.cases if case.name not in outcome.skipped]

    def differs(case: CasePlan) -> bool:
        return difference_from_sources(index, index.numbers[case.name], case) is not None

    stale = set()
    with (
        thread_pool(job.workers, "compare") as pool,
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
    recipe = replace(job.recipe, repair=False, overwrite=False)
    found = replace(job.found, cases=cases, skipped=outcome.skipped)
    again = _Job(recipe, job.storage, found, frozenset(stale)).complete()
    return replace(again, converted=min(outcome.converted + again.converted, len(cases)))


def _version(state: State) -> tuple[object, int]:
    return state.revision, state.generation


class _Job:
    """A recipe, compared with what the store already holds."""

    def __init__(
        self,
        recipe: Recipe,
        storage: Storage,
        found: Survey | None = None,
        stale: frozenset[str] = frozenset(),
    ) -> None:
        """`stale` are cases to convert although their files look unchanged."""
        self.stale = stale
        self.recipe, self.storage, self.console = recipe, storage, Console(recipe.quiet)
        self.settings = recipe.settings.to_json()
        self.workers = recipe.workers or usable_cores()
        self.state = self.read_state()
        self.replacing = recipe.overwrite and bool(storage.names(""))
        base = self.state.base
        self.found: Survey = found or survey(recipe, base, self.workers, self.console)
        self.old = {base.names[n]: base.record(n) for n in range(len(base))} if base else {}
        cases = self.found.cases
        destination.check_outside(storage, (p for case in cases for p in case.provenance.paths))
        self.new = [self._with_attrs(case) for case in cases if not self._is_unchanged(case)]
        if not recipe.prune:
            self._check_absent()
            self._check_displaced()
        salt = digest(self.settings, self.found.resolved.to_json(), self.state.generation)
        if stale:  # Their files' sizes and times would give their new units the old names.
            salt = digest(salt, self.state.revision)
        slow = recipe.settings.slow_storage or not storage.local
        self.plans = plan_units(
            self.new, self.found.schema, recipe.settings, slow, recipe.stack == "auto", salt
        )
        # Parts must cut the work alike, whatever machines they are on.
        ways = 4 * recipe.part[1] if recipe.part else 64 if recipe.scheduler else self.workers
        self.tasks = make_tasks(storage, self.found.schema, self.plans, ways, recipe.skip_bad)
        if recipe.part:
            self.tasks = share(self.tasks, *recipe.part)
        self._report_placements()

    def read_state(self) -> State:
        return destination.read_state(
            self.storage, self.settings, self.recipe.overwrite, self.recipe.repair
        )

    def describe(self) -> str:
        kept = len(self.old.keys() - {case.name for case in self.new})
        return forecast.describe_plan(self.found.schema, self.plans, self.tasks, kept)

    def check(self) -> None:
        if not self.recipe.scheduler:
            check_memory(self.tasks, memory_budget(self.recipe.memory))
        self.console.notes(forecast.memory_notes(self.tasks))
        if self.plans:
            schema = self.found.schema
            forecast.check_size(self.storage, schema, self.plans, self.console, self.replacing)

    def execute(self, tasks: Sequence[Task]) -> list[dict[int, str]]:
        cases = sum(len(task.members) for task in tasks)
        are_tiny = sum(task.nbytes for task in tasks) < cases * _TINY_BYTES and self.storage.local
        workers = 1 if are_tiny else self.workers
        if any(is_url(source.path) for task in tasks for source in task.sources):
            # A stack fetches ahead. Other tasks wait for the network, and leave a core to others.
            are_stacks = all(task.unit.stacked for task in tasks)
            workers = self.workers if are_stacks else max(self.workers, _WAITING_WORKERS)
        workers = self.recipe.workers or workers
        return execute(tasks, workers, self.recipe.memory, self.recipe.scheduler, self.console)

    def complete(self) -> Outcome:
        storage, state, recipe = self.storage, self.state, self.recipe
        if state.unlisted:
            self.console.warnings(
                [
                    f"The index of {storage.url} is lost, and is made again from the sources. "
                    "Cases whose sources are gone are not in it, and named classes may get other "
                    "numbers: check them with `chunkify info`."
                ]
            )
        else:
            destination.begin(storage, state, self.settings, recipe.command())
        skipped = dict(self.found.skipped)
        done = [UnitCases(plan.unit, plan.headers) for plan in self._convert(skipped)]
        kept = self._kept_records(skipped)
        written, sizes = finish_units(storage, self.found.schema, done)
        self.console.warnings(lost_classes(self.new, written, self.workers))
        self.console.warnings(list(smoothed_labels(self.new, written, self.found.schema)))
        if recipe.repair and state.base:
            # Only now: a stack's shard is written without the cases that have been replaced.
            sound = {case.name: case for case in self.found.cases if self._is_unchanged(case)}
            staying = [record for name, record in kept.items() if name not in written]
            repair(state.base, staying, sound, self.execute, self.workers, self.console)
        sizes |= state.sizes
        order = dict.fromkeys([*kept, *(case.name for case in self.new)])
        records = [
            written.get(name) or kept[name] for name in order if name in written or name in kept
        ]
        if not records:
            raise SourceError(bullets(list(skipped.values())))
        current = units_of(records)
        retired = [] if recipe.prune else sorted(state.units - current)
        history = History(self.settings, self.found.resolved.to_json(), state.generation, retired)
        inputs = Inputs.of(self._input_paths(), storage)
        if state.base and kept.keys() - {case.name for case in self.found.cases}:
            inputs = inputs.joined(inputs_of(state.base))
        replaces = state.revision if state.has_root else None
        revision = commit(storage, self.found.schema, history, records, sizes, inputs, replaces)
        if recipe.prune or recipe.overwrite:
            sweep_all_but(storage, revision, current)
        else:
            sweep_unfinished(storage, current | set(retired))
        tidy(storage)
        return Outcome(
            Store(View(Index(storage, revision))), converted=len(written), skipped=skipped
        )

    def _input_paths(self) -> set[str]:
        """The files on a disk that this run reads. A folder stands for the files in it."""
        findings = self.found.findings
        named = {*findings.paths_of(findings.cases), *findings.keypoint_files.values()}
        named |= {self.recipe.settings.like or ""} - {""}
        beside = {path for case in self.found.cases for path in case.files} - named
        beside = {path for path in beside if os.path.dirname(path) not in named}
        return {path for path in named | beside if "://" not in path}

    def _is_unchanged(self, case: CasePlan) -> bool:
        old = self.old.get(case.name)
        return (
            old is not None
            and case.name not in self.stale
            and bool(set(old.provenance.fingerprints) & set(case.provenance.fingerprints))
        )

    def _with_attrs(self, case: CasePlan) -> CasePlan:
        """A run that names no table leaves a case the attrs that it has, also under a new name."""
        base = self.state.base
        if self.recipe.attrs or self.recipe.manifest or not base:
            return case
        old = self._old_by_files.get(digest(case.provenance.files)) or self.old.get(case.name)
        if old is None or not old.attrs:
            return case
        first_field = next(iter(old.provenance.files.values()), [])
        displaced = displaced_files(base, base.numbers[old.name], case) if self.recipe.prune else []
        if any(path in displaced for _, path in first_field):
            self.console.warnings(
                [f"{case.name!r} is now another case, and has no attrs. Give them with --attrs."]
            )
            return case
        return replace(case, attrs=old.attrs | case.attrs)

    @functools.cached_property
    def _old_by_files(self) -> dict[str, CaseRecord]:
        """Files that several cases share tell nothing."""
        keys = [digest(record.provenance.files) for record in self.old.values()]
        uses = collections.Counter(keys)
        return {
            key: old for key, old in zip(keys, self.old.values(), strict=True) if uses[key] == 1
        }

    def _check_absent(self) -> None:
        """A case under a new name would be stored twice, and could be on both sides of a split."""
        absent = {
            digest(self.old[name].provenance.files): name for name in self._gone(self.found.skipped)
        }
        if not absent:
            return
        for case in self.new:
            if before := absent.get(digest(case.provenance.files)):
                raise UsageError(
                    f"{self.storage.url} has {case.sources[0].path} as the case {before!r}, and "
                    f"this run calls it {case.name!r}. Keep the old names with --case-column, or "
                    "drop them with --prune."
                )
        names = listing(absent.values(), 4)
        self.console.notes([f"No source was found for {names}. They stay until --prune."])

    def _check_displaced(self) -> None:
        """Files of the same name from another folder must not take the place of a case."""
        base = self.state.base
        problems: list[str] = []
        for case in self.new:
            if base and case.name in self.old and len(problems) < _SHOWN_CLASHES:
                earlier = displaced_files(base, base.numbers[case.name], case)
                if earlier:
                    added = min(case.files - set(self.old[case.name].provenance.paths))
                    problems.append(f"{case.name!r} is from {earlier[0]}, and this run has {added}")
        if problems:
            raise UsageError(
                f"{self.storage.url} has other cases of the same names: {'; '.join(problems)}. To "
                "keep both, choose another output, or convert the folder that holds both with "
                "--prune, which puts the subfolders into the names. To replace them, add --prune, "
                "which also drops the cases that this run does not find."
            )

    def _report_placements(self) -> None:
        uses = collections.Counter(p for case in self.found.cases for p in {*case.provenance.paths})
        notes = [note for case in self.new for note in case.notes]
        losses: list[str] = []
        for label in (label for case in self.new for label in case.placed):
            with contextlib.suppress(SourceError):  # The conversion reports it, or skips the case.
                message, outside = describe_placement(label, uses[label.source.path] > 1)
                (losses if outside else notes).append(message)
        self.console.notes(list(dict.fromkeys(notes)))
        self.console.warnings(losses)

    def _gone(self, skipped: Collection[str]) -> list[str]:
        """The stored cases whose sources this run did not meet.

        A file that it met and could not read may hold any number of cases, under any names.
        """
        unread = self.found.findings.paths_of(skipped) | self.found.findings.passed_over
        planned = {case.name for case in self.found.cases}

        def may_be_skipped(name: str, record: CaseRecord) -> bool:
            first_field = next(filter(None, record.provenance.files.values()), [])
            is_member_of = name.removesuffix(f"/{record.provenance.member}")
            return (
                name in skipped
                or is_member_of in skipped
                or any(path in unread for _, path in first_field)
            )

        return [
            name
            for name, record in self.old.items()
            if name not in planned and not may_be_skipped(name, record)
        ]

    def _kept_records(self, skipped: Collection[str]) -> dict[str, CaseRecord]:
        """The old records that stay unless replaced, with today's attrs, paths and keypoints."""
        present = {case.name: case for case in self.found.cases}
        pruned = set(self._gone(skipped) if self.recipe.prune else ())
        kept = {}
        for name, record in self.old.items():
            case = present.get(name)
            if case and self._is_unchanged(case):
                attrs = self._with_attrs(case).attrs
                kept[name] = replace(
                    record, attrs=attrs, provenance=case.provenance, keypoints=case.keypoints
                )
            elif name not in pruned:
                kept[name] = record
        return kept

    def _convert(self, skipped: dict[str, str]) -> list[UnitPlan]:
        """Run the tasks. Adds the cases that failed to `skipped`, and returns the other units."""
        plans = {plan.unit.path: plan for plan in self.plans}
        failed = set()
        for task, failures in zip(self.tasks, self.execute(self.tasks), strict=True):
            for slot, message in failures.items():
                skipped[plans[task.unit.path].cases[slot].name] = message
                failed.add(task.unit.path)
        return [plan for plan in self.plans if plan.unit.stacked or plan.unit.path not in failed]
