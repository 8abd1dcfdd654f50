"""Find the stored cases that an update has just converted again, from renamed files."""

from collections.abc import Iterable, Mapping, Sequence

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.write.stored import difference_from_sources
from chunkify.files import access
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.store.format.index import Index
from chunkify.store.format.schema import CaseRecord, digest


def renamed_cases(
    index: Index,
    gone: Iterable[CaseRecord],
    new: Sequence[CasePlan],
    written: Mapping[str, CaseRecord],
) -> dict[str, str]:
    """Map each case whose files have vanished to the new case that has all its voxels."""
    successors: dict[str, list[CasePlan]] = {}
    for case in new:
        if case.name in written and case.name not in index.numbers:
            successors.setdefault(_summary(written[case.name]), []).append(case)
    renamed = {}
    for record in gone if successors else ():
        alike = successors.get(_summary(record), [])
        if not alike or not _has_vanished(record):
            continue
        number = index.numbers[record.name]
        same = next((c for c in alike if not difference_from_sources(index, number, c)), None)
        if same:
            alike.remove(same)
            renamed[record.name] = same.name
    return renamed


def _summary(record: CaseRecord) -> str:
    totals = [values.tolist() for values in record.totals.values()]
    return digest(record.grid.shape, record.grid.affine.round(3).tolist(), totals)


def _has_vanished(record: CaseRecord) -> bool:
    paths = record.provenance.paths
    if record.provenance.is_hidden:
        return True
    return any(not path.startswith(ARRAY_PREFIX) and not access.exists(path) for path in paths)
