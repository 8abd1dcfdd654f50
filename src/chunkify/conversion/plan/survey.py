"""Check every header before any work, and settle what the store will hold."""

import contextlib
from collections import Counter
from dataclasses import dataclass, replace

from chunkify.conversion.channels import by_field
from chunkify.conversion.find.discovery import discover
from chunkify.conversion.find.findings import Findings
from chunkify.conversion.find.manifests import add_attrs
from chunkify.conversion.options import Recipe
from chunkify.conversion.plan.assembly import Assembler, CasePlan
from chunkify.conversion.plan.cases import read_cases
from chunkify.conversion.plan.doubts import doubts
from chunkify.conversion.plan.fields import Fields, Parts, plan_fields
from chunkify.conversion.plan.joining import default_channel_name, segments_of
from chunkify.conversion.plan.keypoints import with_keypoints
from chunkify.conversion.plan.target import (
    ResolvedSettings,
    check_classes,
    median_spacing,
    number_classes,
    resolve_settings,
)
from chunkify.errors import SourceError, UsageError, bullets, listing
from chunkify.geometry import parse_extent
from chunkify.progress import Console
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec, Schema


@dataclass(frozen=True)
class Survey:
    """The cases that can be converted, and why any others cannot."""

    schema: Schema
    resolved: ResolvedSettings
    cases: list[CasePlan]
    skipped: dict[str, str]


def survey(recipe: Recipe, base: Index | None, workers: int, console: Console) -> Survey:
    settings = recipe.settings
    resolved = (
        ResolvedSettings.from_json(base.history.resolved)
        if base
        else resolve_settings(settings, recipe.image_fields)
    )
    found = discover(recipe, by_field(resolved.channels, recipe.image_fields))
    _check_fields(found, base)
    resolved = resolved.adding(dataset=found.dataset)
    fields = plan_fields(found.roles, settings, resolved)
    usable = read_cases(found, fields, recipe, workers, console)
    if recipe.attrs:
        add_attrs(found, recipe.attrs, recipe.case_column)
        spoiled = {case for case, _ in found.problems}
        usable = {name: parts for name, parts in usable.items() if not spoiled & {name, None}}
    grids = {
        case: next(source.grid for own in parts.values() for _, source in own)
        for case, parts in usable.items()
    }
    if settings.spacing == "median" and grids and not resolved.spacing:
        usual = Counter(grid.ndim for grid in grids.values()).most_common(1)[0][0]
        alike = (grid for grid in grids.values() if grid.ndim == usual)
        resolved = replace(resolved, spacing=median_spacing(alike, settings, resolved))
    resolved = replace(resolved, classes=_classes(usable, fields, recipe, resolved, base is None))
    resolved = resolved.adding(parts=_has_parts(found, recipe))
    resolved, cases = _assembled(
        usable, found, Assembler(fields, settings, resolved, recipe.output)
    )
    cases, keypoints = with_keypoints(cases, grids, found, recipe, base)
    schema = _schema(found, cases, fields, recipe, resolved, base) if cases else None
    schema = schema and replace(schema, keypoints=keypoints)
    skipped = {case: problem for case, problem in found.problems if case is not None}
    cases = [case for case in cases if case.name not in skipped]
    if schema is None or not cases or (found.problems and not recipe.skip_bad):
        problems = list(dict.fromkeys(problem for _, problem in found.problems))
        rest = f"\nWith --skip-bad, the other {len(cases):,} are converted." if cases else ""
        raise SourceError(bullets(problems) + rest)
    console.notes(list(dict.fromkeys(found.notes)))
    console.warnings([*found.warnings, *doubts(cases, schema, resolved, settings)])
    return Survey(schema, resolved, cases, skipped)


def _check_fields(found: Findings, base: Index | None) -> None:
    if base and list(found.roles.items()) != [
        (spec.name, spec.role) for spec in base.schema.fields
    ]:
        raise UsageError(
            f"{base.storage.url} has the fields "
            f"{listing(spec.name for spec in base.schema.fields)}, and this recipe has "
            f"{listing(found.roles)}. Use the same fields, another output, or --overwrite."
        )


def _has_parts(found: Findings, recipe: Recipe) -> bool:
    pairs = (own for files in found.cases.values() for own in files.values())
    return bool(found.members or recipe.arrays or any(len(dict(own)) < len(own) for own in pairs))


def _assembled(
    usable: dict[str, Parts], found: Findings, assembler: Assembler
) -> tuple[ResolvedSettings, list[CasePlan]]:
    """A field that a case lacks takes its type and channels from the first case that has it."""
    blanks = dict(assembler.resolved.added.get("blanks", {}))
    optional = [name for name, plan in assembler.fields.items() if plan.is_optional]
    for name in (name for name in optional if name not in blanks):
        for parts in (parts for parts in usable.values() if parts[name]):
            with contextlib.suppress(SourceError):  # It is reported below.
                own = {key: pairs for key, pairs in parts.items() if pairs}
                case = assembler.assemble("", {key: [] for key in own}, "", own)
                source = case.sources[list(own).index(name)]
                blanks[name] = source.dtype.name, [band.name for band in source.bands]
                break
    assembler = replace(assembler, resolved=assembler.resolved.adding(blanks=blanks))
    cases = []
    for name, parts in usable.items():
        try:
            if unknown := [own for own in optional if not parts[own] and own not in blanks]:
                raise SourceError(
                    f"No case has a usable {unknown[0]}. Check its files, or drop it."
                )
            case = assembler.assemble(name, found.cases[name], found.members.get(name, ""), parts)
            cases.append(replace(case, attrs=case.attrs | found.attrs.get(name, {})))
        except SourceError as error:
            found.problems.append((name, str(error)))
    return assembler.resolved, cases


def _classes(
    usable: dict[str, Parts],
    fields: Fields,
    recipe: Recipe,
    resolved: ResolvedSettings,
    is_new: bool,
) -> dict[str, dict[str, int]]:
    """The numbers of each label whose files name their classes."""
    classes, names, wanted = {}, set(), []
    for name in recipe.label:
        own = [segments_of(key, source) for parts in usable.values() for key, source in parts[name]]
        segments = [segment for part in own for segment in part or ()]
        names |= {segment.name for segment in segments}
        chosen = fields[name].classes
        if any(part is not None for part in own) or (name in resolved.classes and not is_new):
            known = resolved.classes.get(name, {})
            classes[name] = number_classes(known, segments, chosen, recipe.settings)
        # On a label of plain numbers, NAME=N only gives a name.
        wanted += [key for key, n in chosen.items() if n is None or (n and name in classes)]
    if usable and is_new:
        unclaimed = () if recipe.label else recipe.settings.classes or ()
        check_classes([*wanted, *unclaimed], names)
    return classes


def _schema(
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
    for at, (name, role) in enumerate(found.roles.items()):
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
        class_names = dict(base.schema.fields[at].class_names) if base else {}
        if role.holds_classes:
            class_names |= {
                k: v for source in reversed(sources) for k, v in source.class_names.items()
            }
            described = resolved.added.get("dataset", {}).get("classes", {})
            class_names |= {int(number): own for number, own in described.items()}
            class_names |= {n: own for own, n in plans[name].classes.items() if n is not None}
        if name in resolved.classes:
            class_names = {0: "background"} | {
                number: n for n, number in resolved.classes[name].items()
            }
        class_names = {n: own for n, own in class_names.items() if n != plans[name].nodata}
        fields.append(FieldSpec(name, role, channels, class_names))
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
