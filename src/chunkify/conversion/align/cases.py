"""Bring every inspected case to its grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from chunkify.conversion.align.assembly import Assembler, CasePlan
from chunkify.conversion.align.keypoints import Placement, place_keypoints
from chunkify.conversion.diagnostics import Diagnostic, error
from chunkify.conversion.inspect.cases import Inspection
from chunkify.conversion.options.request import Request
from chunkify.errors import SourceError
from chunkify.spec.rules import StoreSpec


@dataclass(frozen=True)
class Alignment:
    cases: list[CasePlan]
    keypoints: tuple[str, ...]
    """The names of all."""
    diagnostics: tuple[Diagnostic, ...]
    """Those of the earlier stages too. Each case has its notes and warnings itself."""


def align_cases(
    inspection: Inspection, spec: StoreSpec, request: Request, known_keypoints: tuple[str, ...]
) -> Alignment:
    cases, diagnostics = [], list(inspection.diagnostics)
    for name, parts in inspection.parts.items():
        try:
            cases.append(Assembler(spec, parts).plan(name, inspection.cases[name], request.output))
        except SourceError as failure:
            diagnostics.append(error(name, str(failure)))
    points = Placement(cases, (), [])
    if request.keypoints:
        points = place_keypoints(cases, inspection.cases, spec, request, known_keypoints)
    return Alignment(points.cases, points.names, (*diagnostics, *points.diagnostics))


def with_shared_sizes(cases: list[CasePlan]) -> Iterator[CasePlan]:
    """Let a file that many cases are read from count once in the size of the sources."""
    seen: set[str] = set()
    for case in cases:
        sizes = {
            stamp.path: stamp.size for source in case.sources for stamp in source.origin.stamps
        }
        shared = sum(size for path, size in sizes.items() if path in seen)
        seen.update(sizes)
        yield (
            replace(case, provenance=replace(case.provenance, shared_size=shared))
            if shared
            else case
        )
