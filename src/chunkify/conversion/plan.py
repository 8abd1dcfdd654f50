"""The stages from a request to the cases that can be converted. Each is a function of the last."""

import os
from dataclasses import dataclass

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.align.cases import align_cases, with_shared_sizes
from chunkify.conversion.align.schema import store_schema
from chunkify.conversion.align.settling import settle
from chunkify.conversion.align.units import with_declared_units
from chunkify.conversion.checks.all import check
from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, Level, decided, errors, spoiled
from chunkify.conversion.find.datasets import read_dataset
from chunkify.conversion.find.discovery import find
from chunkify.conversion.inspect.cases import Inspection, inspect_cases
from chunkify.conversion.options.request import Request
from chunkify.conversion.resolve.resolution import resolve
from chunkify.conversion.resolve.vocabularies import with_vocabularies
from chunkify.errors import SourceError, UsageError, bullets, counted
from chunkify.runtime.progress import Console
from chunkify.spec.dates import whole_series
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.cases import Provenance
from chunkify.store.format.index import Index
from chunkify.store.format.schema import Schema
from chunkify.store.write.state import State


@dataclass(frozen=True)
class Plan:
    """The cases that can be converted, and why any others cannot."""

    resolved: StoreSpec
    """The spec as the options gave it, without what was then found in the cases."""
    spec: StoreSpec
    schema: Schema
    cases: list[CasePlan]
    are_named: bool
    """Whether the user named the cases. Otherwise their names follow from their paths."""
    skipped: dict[str, str]
    unread: set[str]
    """The files and folders that were found, but gave no usable case."""
    inputs: set[str]
    """The files on a disk that the run reads. A folder stands for the files in it."""
    diagnostics: list[Diagnostic]


def make_plan(request: Request, state: State, console: Console) -> Plan:
    """Check every header before any work, and settle what the store will hold."""
    stored = state.base and state.base.schema
    if stored and stored.keypoints and not request.keypoints:
        raise UsageError(
            f"{request.output} has keypoints. Give --keypoints as before, or --overwrite."
        )
    dataset = read_dataset(request.dataset) if request.dataset else None
    spec = resolved = resolve(request, state, dataset)
    origins = list(map(state.base.provenance, range(len(state.base.rows)))) if state.base else []
    stored_cases = _cases_by_path(state.base, origins) if state.base else {}
    findings = find(request, spec, dataset, stored_cases)
    for name, channels in findings.channels.items():
        spec = spec.with_field(name, channels=channels)
    inspection = inspect_cases(findings, spec, request, not stored, console)
    grids = [state.base.grid(case) for case in range(len(state.base))] if state.base else []
    spec = settle(inspection.spec, inspection.parts.values(), grids)
    alignment = align_cases(inspection, spec, request, state.base)
    if not alignment.cases:
        raise _refusal(list(alignment.diagnostics), 0)
    schema = store_schema(alignment, spec, stored or None)
    spec = with_vocabularies(spec, state.base, [case.attrs for case in alignment.cases])
    unchanged = _unchanged(alignment.cases, origins)
    fresh = [case for case in alignment.cases if case.name not in unchanged]
    spec = with_declared_units(spec, schema, alignment.cases, unchanged, state.base)
    subject = Subject(alignment.cases, fresh, schema, spec, request, not stored, stored_cases)
    of_cases = (found for case in alignment.cases for found in case.diagnostics)
    earlier = [
        *alignment.diagnostics,
        *(found for found in of_cases if found.level is not Level.NOTE),
    ]
    # With nothing to convert, the ambiguities of the whole run do not matter either.
    exempt = {*unchanged, *([] if fresh else [None])}
    diagnostics = list(decided([*earlier, *check(subject)], request.accept, exempt))

    bad = spoiled(diagnostics)
    cases = [case for case in alignment.cases if not bad & {case.name, None}]
    cases = whole_series(cases, spec.has_dates)
    if not cases or (bad and not request.skip_bad):
        raise _refusal(diagnostics, sum(case.date is None for case in cases))
    skipped = {found.case: found.text for found in errors(diagnostics) if found.case is not None}
    unread = {path for name in skipped for _, path in inspection.cases[name].paths}
    return Plan(
        resolved,
        spec,
        schema,
        list(with_shared_sizes(cases)),
        findings.are_named,
        skipped,
        unread | inspection.passed_over,
        _inputs(inspection, cases, request),
        diagnostics,
    )


def _cases_by_path(index: Index, origins: list[Provenance]) -> dict[str, str]:
    """Return a stored case's name for each source file. `origins` has those of all rows."""
    owners = (index.names[case] for case in index.rows.owners.tolist())
    rows = zip(origins, owners, strict=True)
    return {path: name for origin, name in rows for path in origin.paths}


def _unchanged(cases: list[CasePlan], origins: list[Provenance]) -> set[str]:
    """Return the names of the cases whose files a store already holds."""
    stored = {fingerprint for origin in origins for fingerprint in origin.fingerprints}
    return {case.name for case in cases if not stored.isdisjoint(case.provenance.fingerprints)}


def _refusal(diagnostics: list[Diagnostic], sound_cases: int) -> SourceError:
    problems = list(dict.fromkeys(found.text for found in errors(diagnostics)))
    rest = f"\nWith --skip-bad, the rest is converted: {counted(sound_cases, 'case')}."
    return SourceError(bullets(problems) + (rest if sound_cases else ""))


def _inputs(inspection: Inspection, cases: list[CasePlan], request: Request) -> set[str]:
    """Return the local files that a run reads, leaving out those inside a named folder."""
    found = inspection.cases.values()
    named = {path for case in found for _, path in case.paths}
    named |= set(filter(None, [request.like, *(case.keypoints for case in found)]))
    beside = {path for case in cases for path in case.files if os.path.dirname(path) not in named}
    return {path for path in named | beside if "://" not in path}
