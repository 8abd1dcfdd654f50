"""The units that files declare for their values, such as kelvin or feet."""

from collections import Counter
from collections.abc import Iterator, Sequence

from chunkify.conversion.align.assembly import CasePlan
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.schema import FieldSpec, Schema


def declared_units(case: CasePlan, field: FieldSpec) -> Iterator[tuple[str, str]]:
    """Yield each channel for which a case declares a unit, with that unit."""
    bands = case.fields[field.name].bands if field.name in case.fields else ()
    for channel, band in zip(field.channels, bands, strict=False):
        if band.unit:
            yield channel, band.unit


def with_declared_units(spec: StoreSpec, schema: Schema, cases: Sequence[CasePlan]) -> StoreSpec:
    """Give each channel that has no unit yet the commonest one of these cases."""
    for field in schema.fields:
        units = dict(spec.fields[field.name].declared_units)
        counts = Counter(pair for case in cases for pair in declared_units(case, field))
        for (channel, unit), _ in counts.most_common():
            units.setdefault(channel, unit)
        spec = spec.with_field(field.name, declared_units=units)
    return spec
