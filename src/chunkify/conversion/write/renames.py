"""Find the stored cases that an update has just converted again, from renamed files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.write.stored import difference_from_sources
from chunkify.files import access
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.numeric.digests import digest
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.index import Index
from chunkify.store.format.moments import MAXIMUM, MINIMUM


def renamed_cases(
    index: Index,
    gone: Iterable[CaseRecord],
    new: Sequence[CasePlan],
    written: Mapping[str, CaseRecord],
) -> dict[str, str]:
    """Map each case whose image's files have vanished to the case that now has that image."""
    if index.schema.has_dates:
        return {}
    successors: dict[str, list[CasePlan]] = {}
    for case in new:
        if case.name in written:
            successors.setdefault(_summary(written[case.name]), []).append(case)
    renamed = {}
    for record in gone if successors else ():
        alike = successors.get(_summary(record), [])
        if not alike or not _may_have_vanished(record):
            continue
        number = index.numbers[record.name]
        images = (replace(case, fields=dict([*case.fields.items()][:1])) for case in alike)
        if same := next((c for c in images if not difference_from_sources(index, number, c)), None):
            alike[:] = [case for case in alike if case.name != same.name]
            renamed[record.name] = same.name
    return renamed


def _summary(record: CaseRecord) -> str:
    """Return a digest that equal images share, to find candidates without reading voxels."""
    totals = next(iter(record.totals.values())).tolist()
    return digest(record.grid.shape, record.grid.affine.round(3).tolist(), totals)


def _may_have_vanished(record: CaseRecord) -> bool:
    """Whether the files of a case's first field are gone, or may be since its paths are hidden.

    A blank case with hidden paths does not count, as it would match any other blank one.
    """
    totals = next(iter(record.totals.values()))
    is_image = totals.dtype.kind == "f"
    is_blank = (totals[:, MINIMUM] >= totals[:, MAXIMUM]).all() if is_image else len(totals) < 2
    if record.provenance.is_hidden:
        return not is_blank
    paths = [path for _, path in next(iter(record.provenance.files.values()), [])]
    return any(not path.startswith(ARRAY_PREFIX) and not access.exists(path) for path in paths)
