"""What an update converts, keeps and drops. These functions read no file and change nothing."""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.diagnostics import Diagnostic, note, warning
from chunkify.conversion.find.attrs import overlaid
from chunkify.conversion.options.request import Request
from chunkify.conversion.plan import Plan
from chunkify.errors import UsageError, listing
from chunkify.numeric.digests import digest
from chunkify.store.format.cases import CaseRecord, Provenance, hidden_path
from chunkify.store.format.index import Index

_Records = Mapping[str, CaseRecord]
Displaced = Mapping[str, Sequence[str]]
"""For a case, its earlier files that still exist and differ from those that take their place."""


@dataclass(frozen=True)
class UpdatePlan:
    new: list[CasePlan]
    """The cases to convert."""
    kept: dict[str, CaseRecord]
    """The records that stay unless a new case replaces them, with this run's attrs and paths."""
    unchanged: dict[str, CasePlan]
    gone: dict[str, CaseRecord]
    """The records whose sources this run did not find."""
    diagnostics: list[Diagnostic]

    def records(self, written: _Records) -> list[CaseRecord]:
        """Return the cases after the run. One whose file failed to convert is not pruned."""
        unwritten = (case for case in self.new if case.name not in written)
        failed = {path for case in unwritten for path in case.provenance.paths}
        spared = {
            name: record
            for name, record in self.gone.items()
            if not failed.isdisjoint(_first_paths(record.provenance))
        }
        converted = {case.name: written[case.name] for case in self.new if case.name in written}
        return list((self.kept | spared | converted).values())


def stored_records(index: Index | None, plan: Plan) -> dict[str, CaseRecord]:
    """Return a store's records, with this run's paths in place of their digests."""
    records = list(map(index.rows.record, range(len(index.rows)))) if index else []
    if any(record.provenance.is_hidden for record in records):
        paths = {*plan.unread, *(path for case in plan.cases for path in case.provenance.paths)}
        known = {hidden_path(path): path for path in paths}
        records = [with_paths(record, lambda path: known.get(path, path)) for record in records]
    return {record.name: record for record in records}


def with_paths(record: CaseRecord, change: Callable[[str], str]) -> CaseRecord:
    return replace(record, provenance=record.provenance.with_paths(change))


def with_stored_names(plan: Plan, stored: _Records) -> Plan:
    """Give cases their stored names, where added files have changed the names from paths."""
    if plan.are_named or not stored or plan.spec.has_dates:
        return plan
    by_files = _by_files(stored.values())
    taken = {case.name for case in plan.cases}
    uses = collections.Counter(_files_key(case) for case in plan.cases)

    def named(case: CasePlan) -> CasePlan:
        key = _files_key(case)
        is_free = key in by_files and uses[key] == 1 and by_files[key].name not in taken
        return replace(case, name=by_files[key].name) if is_free else case

    return replace(plan, cases=list(map(named, plan.cases)))


def is_unchanged(case: CasePlan, stored: _Records) -> bool:
    fingerprints = stored[case.name].provenance.fingerprints if case.name in stored else ()
    return not set(fingerprints).isdisjoint(case.provenance.fingerprints)


def diff(
    stored: _Records, plan: Plan, request: Request, displaced: Displaced, same: Collection[str]
) -> UpdatePlan:
    """Compare the planned cases with the stored ones. Those that are the `same` are kept."""
    by_files = _by_files(stored.values())
    gone = _gone(stored, plan)
    diagnostics = []

    def attrs_of(case: CasePlan) -> dict[str, Any]:
        """Return a case's attrs. Without a table it keeps its stored ones, even if renamed."""
        old = stored and (by_files.get(_files_key(case)) or stored.get(case.name))
        if not old or not old.attrs or request.attrs or request.manifest:
            return case.attrs
        if set(_first_paths(old.provenance)).isdisjoint(displaced.get(old.name, ())):
            return overlaid(old.attrs, case.attrs)
        problem = f"{case.name!r} is now another case, and has no attrs. Give them with --attrs."
        diagnostics.append(warning(problem))
        return case.attrs

    unchanged = {case.name: case for case in plan.cases if case.name in same}
    new = [replace(case, attrs=attrs_of(case)) for case in plan.cases if case.name not in unchanged]
    kept = {name: record for name, record in stored.items() if not (request.prune and name in gone)}
    for name, case in unchanged.items():
        kept[name] = replace(
            stored[name], attrs=attrs_of(case), provenance=case.provenance, keypoints=case.keypoints
        )
    if not request.prune:
        _refuse_renamed(new, gone.values(), request.output)
        _refuse_displaced(new, stored, displaced, request.output)
        if gone:
            diagnostics.append(
                note(
                    f"No source was found for {listing(gone, 4)}. They stay until --prune, unless "
                    "renamed."
                )
            )
    return UpdatePlan(new, kept, unchanged, gone, diagnostics)


def _files_key(case: CasePlan | CaseRecord) -> str:
    return digest(case.provenance.files, case.provenance.member, case.date and [case.date.time])


def _first_paths(provenance: Provenance) -> list[str]:
    """Return the paths of the first field that has files."""
    return [path for _, path in next(filter(None, provenance.files.values()), [])]


def _by_files(records: Iterable[CaseRecord]) -> dict[str, CaseRecord]:
    """Index the stored cases by their source files, skipping files that several cases share."""
    keyed = [(_files_key(record), record) for record in records]
    uses = collections.Counter(key for key, _ in keyed)
    return {key: record for key, record in keyed if uses[key] == 1}


def _gone(stored: _Records, plan: Plan) -> dict[str, CaseRecord]:
    """Return the stored cases whose sources this run did not find.

    A file that it found and could not read may hold any number of cases, under any names.
    """
    met = {*plan.skipped, *(case.name for case in plan.cases)}
    return {
        name: record
        for name, record in stored.items()
        if name not in met
        and not (record.date and record.date.case in plan.skipped)
        and name.removesuffix(f"/{record.provenance.member}") not in plan.skipped
        and plan.unread.isdisjoint(_first_paths(record.provenance))
    }


def _refuse_renamed(new: Sequence[CasePlan], gone: Iterable[CaseRecord], store: str) -> None:
    """Refuse a case under a second name, which could end on both sides of a split."""
    names = {_files_key(record): record.name for record in gone}
    for case in new if names else ():
        if before := names.get(_files_key(case)):
            raise UsageError(
                f"{store} has {case.path} as the case {before!r}, and this run calls it "
                f"{case.name!r}. Keep the old names with --case-column, or drop them with --prune."
            )


def _refuse_displaced(
    new: Sequence[CasePlan], stored: _Records, displaced: Displaced, store: str
) -> None:
    """Refuse files of the same name from another folder in the place of a case."""
    problems = [
        f"{case.name!r} is from {displaced[case.name][0]}, and this run has "
        f"{min(case.files - set(stored[case.name].provenance.paths))}"
        for case in new
        if case.name in displaced
    ]
    if problems:
        raise UsageError(
            f"{store} has other cases of the same names: {'; '.join(problems)}. To keep both, "
            "choose another output, or convert the folder that holds both, which puts the "
            "subfolders into the new names. To replace them, add --prune, which also drops the "
            "cases that this run does not find."
        )
