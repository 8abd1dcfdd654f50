"""Number the DICOM patients, so that a split can keep each on one side.

The numbers follow only from the order of the cases. Every run compares the IDs anew, in memory.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.inspect.parts import reference_of
from chunkify.conversion.update.originals import original_case
from chunkify.errors import SourceError
from chunkify.numeric.grouping import linked_groups, links_by
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.index import Index


def with_patients(
    records: Sequence[CaseRecord], cases: Sequence[CasePlan], base: Index | None
) -> list[CaseRecord]:
    """Give each record its patient's number. `cases` are those whose headers this run read."""
    dates = [record for record in records if record.date]
    records = [record for record in records if not record.date]
    identities = {case.name: _identity(case) for case in cases if not case.date}
    numbers = base.numbers if base else {}
    names = {record.name for record in records}
    new_names = {name for name, identity in identities.items() if identity and name not in numbers}
    if base and new_names:
        for name in names - identities.keys():
            with contextlib.suppress(SourceError):
                identities[name] = _identity(original_case(base, base.numbers[name]))
    rows = [identities.get(record.name) or ("", "", "") for record in records]
    # A tag that is the same in all cases was overwritten by an anonymiser, so use the next one.
    columns = zip(*filter(any, rows), strict=True)
    varying = [at for at, tags in enumerate(columns) if len(set(tags)) > 1]
    keys = [next((row[at] for at in varying if row[at]), "") for row in rows]
    before = {name: base.provenance(numbers[name]) for name in names & numbers.keys() if base}
    earlier = [before[r.name].patient if r.name in before else 0 for r in records]
    groups = linked_groups(len(records), [*links_by(keys), *links_by(earlier)])
    patients = np.where(np.bincount(groups)[groups] > 1, groups + 1, 0).tolist()
    unmatched = new_names | {name for name, old in before.items() if old.is_unmatched}
    unmatched = set() if names <= identities.keys() else unmatched

    def numbered(record: CaseRecord, patient: int) -> CaseRecord:
        known = record.provenance
        is_unmatched = record.name in unmatched
        if (known.patient, known.is_unmatched) == (patient, is_unmatched):
            return record
        return replace(
            record, provenance=replace(known, patient=patient, is_unmatched=is_unmatched)
        )

    return [*map(numbered, records, patients), *dates]


def _identity(case: CasePlan) -> tuple[str, ...]:
    series = reference_of(case.parts).origin.series
    return series.patient if series else ()
