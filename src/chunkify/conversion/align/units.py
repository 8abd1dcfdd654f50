"""The units that files declare for their values, such as kelvin or feet."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from chunkify.conversion.align.assembly import CasePlan
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec, Schema


def declared_units(case: CasePlan, field: FieldSpec) -> Iterator[tuple[str, str]]:
    """Yield each channel for which a case declares a unit, with that unit. Classes have none."""
    source = case.fields.get(field.name)
    if source and len(source.bands) == len(field.channels) and not field.role.holds_classes:
        for channel, band in zip(field.channels, source.bands, strict=True):
            if band.unit and not band.holds_classes:
                yield channel, band.unit


def with_declared_units(
    spec: StoreSpec,
    schema: Schema,
    cases: Sequence[CasePlan],
    unchanged: Collection[str],
    stored: Index | None,
) -> StoreSpec:
    """Give each channel the unit of what stays in the store, or else the cases' commonest."""
    staying = [case for case in cases if case.name in unchanged]
    has_other_cases = bool(stored and set(stored.rows.names) - {case.name for case in cases})
    for field in schema.fields:
        rules = spec.fields[field.name]
        recorded = rules.declared_units if has_other_cases or rules.is_inherited else {}
        units = _commonest(cases, field) | _commonest(staying, field) | recorded
        spec = spec.with_field(field.name, declared_units=units)
    return spec


def _commonest(cases: Sequence[CasePlan], field: FieldSpec) -> dict[str, str]:
    counts = Counter(pair for case in cases for pair in declared_units(case, field))
    return dict(pair for pair, _ in reversed(counts.most_common()))
