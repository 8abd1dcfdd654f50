"""What all the cases have in common, and which of them depart from that."""

from collections import Counter

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.align.grids import ResolvedSettings
from chunkify.conversion.align.joining import default_channel_name
from chunkify.conversion.checks.pictures import palette_of
from chunkify.conversion.fields import FieldPlan, Fields
from chunkify.conversion.find.findings import Findings
from chunkify.conversion.options.declarations import Recipe
from chunkify.errors import UsageError, listing, suggestion
from chunkify.geometry.boxes import parse_extent
from chunkify.sources.source import Source
from chunkify.spec.roles import MASK
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec, Schema


def store_schema(
    found: Findings,
    cases: list[CasePlan],
    plans: Fields,
    recipe: Recipe,
    resolved: ResolvedSettings,
    base: Index | None,
) -> Schema:
    """The store's schema. A case that departs from it, or from most of the others, is a problem."""
    kind, ndim = Counter((case.grid.kind, case.grid.ndim) for case in cases).most_common(1)[0][0]
    if base:
        kind, ndim = base.schema.kind, base.ndim
    in_colour = " (for photographs: red,green,blue)" if kind == "raster" else ""
    fields = []
    for at, (name, role) in enumerate(pair for pair in found.roles.items() if pair[1] != MASK):
        sources = [case.sources[at] for case in cases]
        own = [tuple(band.name or name for band in source.bands) for source in sources]
        channels = base.schema.fields[at].channels if base else Counter(own).most_common(1)[0][0]
        places = {channel: at for at, channel in enumerate(channels)}
        for case, source, names in zip(cases, sources, own, strict=True):
            # Bands described by date or by file are named differently in each case, which is fine.
            keyed = role.holds_classes or any(key for key, _ in found.cases[case.name][name])
            moved = names != channels and any(places.get(n, i) != i for i, n in enumerate(names))
            if len(names) != len(channels) or moved or (keyed and names != channels):
                found.problems.append(
                    (
                        case.name,
                        f"{source.path} gives {name} the channels {listing(names)}, and the other "
                        f"cases have {listing(channels)}. Make them alike, or choose with "
                        f"--channels{in_colour}.",
                    )
                )
        if not base and len({names for names in own if len(names) == len(channels)}) > 1:
            channels = tuple(default_channel_name(sources[0], n) for n in range(len(channels)))
        before = base.schema.fields[at] if base else FieldSpec(name, role, channels)
        layers = {n for own in sources for n, band in enumerate(own.bands) if band.holds_classes}
        fields.append(
            FieldSpec(
                name,
                role,
                channels,
                _class_names(before, sources, plans[name], resolved),
                before.class_layers or tuple(sorted(layers)),
                before.palette or _palette(sources, plans[name]),
            )
        )
    if not base and recipe.settings.categorical:
        _check_class_layers(fields, plans, cases)
    for case in cases:
        if (case.grid.kind, case.grid.ndim) != (kind, ndim):
            found.problems.append(
                (
                    case.name,
                    f"{case.sources[0].path} is a {case.grid.ndim}D {case.grid.kind}, and the "
                    f"store is of {ndim}D {kind}s. Convert it into a store of its own.",
                )
            )
    return Schema(
        kind, parse_extent(resolved.patch, "--patch", ndim), recipe.settings.codec, tuple(fields)
    )


def _class_names(
    before: FieldSpec, sources: list[Source], plan: FieldPlan, resolved: ResolvedSettings
) -> dict[int, str]:
    names = dict(before.class_names)
    if before.name in resolved.classes:
        names = {0: "background"} | {n: own for own, n in resolved.classes[before.name].items()}
    elif plan.role.holds_classes:
        names |= {n: own for source in reversed(sources) for n, own in source.class_names.items()}
        described = resolved.added.get("dataset", {}).get("classes", {})
        names |= {int(number): own for number, own in described.items()}
        names |= {n: own for own, n in plan.classes.items() if n is not None}
    return {n: own for n, own in names.items() if n != plan.nodata}


def _palette(sources: list[Source], plan: FieldPlan) -> tuple[int, ...]:
    if plan.colours:
        first = {number: colour for colour, number in reversed(plan.colours.items())}
        return tuple(first[number] for number in sorted(first))
    return max(map(palette_of, sources), key=len)


def _check_class_layers(fields: list[FieldSpec], plans: Fields, cases: list[CasePlan]) -> None:
    images = [(at, spec) for at, spec in enumerate(fields) if spec.role.normalised]
    known = set()
    for at, spec in images:
        source = cases[0].sources[at]
        places = (default_channel_name(source, n) for n in range(len(source.bands)))
        known |= {spec.name, *spec.channels, *places, *(band.name for band in source.bands)}
    for name in (name for plan in plans.values() for name in plan.class_layers):
        if name not in known:
            hint = suggestion(name, [own for _, spec in images for own in spec.channels])
            raise UsageError(f"--categorical names {name!r}, which is no image's channel. {hint}")
