"""Bring every inspected case to its grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from chunkify.conversion.align.anchors import Anchor
from chunkify.conversion.align.assembly import Assembler, CasePlan
from chunkify.conversion.align.keypoints import Placement, place_keypoints
from chunkify.conversion.diagnostics import Diagnostic, error
from chunkify.conversion.inspect.cases import Inspection
from chunkify.conversion.inspect.parts import Parts
from chunkify.conversion.options.request import Request
from chunkify.errors import SourceError
from chunkify.spec.dates import Date, whole_series
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.index import Index


@dataclass(frozen=True)
class Alignment:
    cases: list[CasePlan]
    keypoints: tuple[str, ...]
    """The names of all the cases' keypoints."""
    diagnostics: tuple[Diagnostic, ...]
    """They include those of the earlier stages. A case holds its own notes and warnings."""


def align_cases(
    inspection: Inspection, spec: StoreSpec, request: Request, base: Index | None
) -> Alignment:
    """Align the cases, and then their dates. `base` is the store that is updated."""
    plans: dict[str, CasePlan] = {}
    diagnostics = list(inspection.diagnostics)

    def anchor_of(name: str, date: Date | None) -> Anchor | None:
        if date:
            return Anchor.of(plans[date.case].provenance, plans[date.case].grid)
        if base is None or not spec.has_dates or name not in base.numbers:
            return None
        return Anchor.of(base.provenance(base.numbers[name]), base.grid(base.numbers[name]))

    dates: dict[str, list[Parts]] = {}
    for name, parts in inspection.parts.items():
        if date := inspection.cases[name].date:
            dates.setdefault(date.case, []).append(parts)
    for name, parts in inspection.parts.items():
        found = inspection.cases[name]
        try:
            if not found.date or found.date.case in plans:
                assembler = Assembler(spec, parts, anchor_of(name, found.date), dates.get(name, ()))
                plans[name] = assembler.plan(name, found, request.output)
        except SourceError as failure:
            diagnostics.append(error(name, str(failure)))
    cases = [plan for plan in plans.values() if not plan.date]
    points = Placement(cases, (), [])
    if request.keypoints:
        known = base.schema.keypoints if base else ()
        undated = {name: found for name, found in inspection.cases.items() if not found.date}
        points = place_keypoints(cases, undated, spec, request, known)
    rows = whole_series(
        [*points.cases, *(plan for plan in plans.values() if plan.date)], spec.has_dates
    )
    return Alignment(rows, points.names, (*diagnostics, *points.diagnostics))


def with_shared_sizes(cases: list[CasePlan]) -> Iterator[CasePlan]:
    """Let a file that many cases are read from count once in the size of the sources."""
    seen: set[str] = set()
    for case in cases:
        sizes = {
            stamp.path: stamp.size for source in case.sources for stamp in source.origin.stamps
        }
        shared = sum(size for path, size in sizes.items() if path in seen)
        seen.update(sizes)
        if shared:
            yield replace(case, provenance=replace(case.provenance, shared_size=shared))
        else:
            yield case
