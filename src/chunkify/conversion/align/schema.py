"""What all the cases of a store have in common."""

from collections import Counter
from collections.abc import Sequence

from chunkify.conversion.align.cases import Alignment
from chunkify.geometry.boxes import parse_extent
from chunkify.sources.ops.channels import default_channel_name
from chunkify.sources.ops.colours import palette_of
from chunkify.sources.source import Source
from chunkify.spec.rules import FieldRules, StoreSpec
from chunkify.store.format.schema import FieldSpec, Schema


def store_schema(alignment: Alignment, spec: StoreSpec, stored: Schema | None) -> Schema:
    """Return the stored schema with any new names, or else what most of the cases have."""
    cases = alignment.cases
    [((kind, ndim), _)] = Counter((case.grid.kind, case.grid.ndim) for case in cases).most_common(1)
    if stored:
        kind, ndim = stored.kind, len(stored.patch)
    fields = []
    for at, (name, rules) in enumerate(spec.stored_fields.items()):
        sources = [case.fields[name] for case in cases if name in case.fields]
        before = stored.fields[at] if stored else _new_field(name, rules, sources)
        layers = {
            n for source in sources for n, band in enumerate(source.bands) if band.holds_classes
        }
        fields.append(
            FieldSpec(
                name,
                rules.role,
                before.channels,
                _class_names(before, sources, rules),
                before.class_layers or tuple(sorted(layers)),
                before.palette or _palette(sources, rules),
                rules.has_dates,
            )
        )
    patch = parse_extent(spec.layout.patch, "--patch", ndim)
    return Schema(kind, patch, spec.layout.codec, tuple(fields), alignment.keypoints)


def channel_names(name: str, source: Source) -> tuple[str, ...]:
    return tuple(band.name or name for band in source.bands)


def usual_channels(name: str, sources: Sequence[Source]) -> tuple[str, ...]:
    return Counter(channel_names(name, source) for source in sources).most_common(1)[0][0]


def _new_field(name: str, rules: FieldRules, sources: Sequence[Source]) -> FieldSpec:
    channels = usual_channels(name, sources)
    spellings = {channel_names(name, source) for source in sources}
    if sum(len(names) == len(channels) for names in spellings) > 1:  # As when named by date.
        channels = tuple(default_channel_name(sources[0], at) for at in range(len(channels)))
    return FieldSpec(name, rules.role, channels)


def _class_names(before: FieldSpec, sources: Sequence[Source], rules: FieldRules) -> dict[int, str]:
    names = dict(before.class_names)
    if rules.class_numbers is not None:
        names = {0: "background"} | {number: name for name, number in rules.class_numbers.items()}
    elif rules.is_label:
        for source in reversed(sources):
            names |= source.class_names
        names |= rules.class_names
        names |= {
            number: name
            for name, number in reversed(rules.chosen_classes.items())
            if number is not None
        }
    return {number: name for number, name in names.items() if number not in rules.nodata}


def _palette(sources: Sequence[Source], rules: FieldRules) -> tuple[int, ...]:
    if rules.colours:
        first = {number: colour for colour, number in reversed(rules.colours.items())}
        return tuple(first[number] for number in sorted(first))
    return rules.palette or max(map(palette_of, sources), key=len)
