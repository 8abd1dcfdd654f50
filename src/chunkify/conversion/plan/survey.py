"""Check every header before any work, and settle what the store will hold."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from chunkify.conversion.channels import by_field
from chunkify.conversion.find.discovery import discover
from chunkify.conversion.find.findings import Findings
from chunkify.conversion.options import Recipe, Settings
from chunkify.conversion.plan.assembly import (
    CasePlan,
    assemble,
    default_channel_name,
    hints_for,
    segments_of,
)
from chunkify.conversion.plan.headers import HeaderReader, Sharing
from chunkify.conversion.plan.keypoints import with_keypoints
from chunkify.conversion.plan.target import (
    ResolvedSettings,
    check_classes,
    median_spacing,
    number_classes,
    resolve_settings,
)
from chunkify.errors import SourceError, UsageError, bullets, listing
from chunkify.geometry import format_shape, mixed_spacings, parse_extent, resolve
from chunkify.progress import Console
from chunkify.roles import LABEL, Role
from chunkify.sources.source import Source
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec, Schema
from chunkify.store.storage.locations import open_storage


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
    part = None if recipe.dry_run else recipe.part
    sharing = Sharing(open_storage(recipe.output), *part) if part else None
    reader = HeaderReader(hints_for(settings, resolved), workers, sharing)
    headers = _read_headers(found, reader, console)
    spoiled = {case for case, _ in found.problems}
    usable = {name: files for name, files in found.cases.items() if name not in spoiled}
    if None in spoiled:
        usable = {}
    first_field, first_role = next(iter(found.roles.items()))
    grids = {case: headers[first_role, own[first_field][0][1]].grid for case, own in usable.items()}
    if settings.spacing == "median" and grids and not resolved.spacing:
        usual = Counter(grid.ndim for grid in grids.values()).most_common(1)[0][0]
        resolved = replace(
            resolved,
            spacing=median_spacing(
                (g for g in grids.values() if g.ndim == usual), settings, resolved
            ),
        )
    resolved = replace(
        resolved, classes=_classes(found, usable, headers, recipe, resolved, base is None)
    )
    cases = []
    for name, files in usable.items():
        try:
            case = assemble(
                name,
                files,
                found.roles,
                lambda *key: headers[key],
                settings,
                resolved,
                recipe.output,
            )
            cases.append(replace(case, attrs=found.attrs.get(name, {})))
        except SourceError as error:
            found.problems.append((name, str(error)))
    cases, keypoints = with_keypoints(cases, grids, found, recipe, base)
    schema = _schema(found, cases, recipe, resolved, base) if cases else None
    schema = schema and replace(schema, keypoints=keypoints)
    skipped = {case: problem for case, problem in found.problems if case is not None}
    cases = [case for case in cases if case.name not in skipped]
    if schema is None or not cases or (found.problems and not recipe.skip_bad):
        problems = list(dict.fromkeys(problem for _, problem in found.problems))
        rest = f"\nWith --skip-bad, the other {len(cases):,} are converted." if cases else ""
        raise SourceError(bullets(problems) + rest)
    console.notes(list(dict.fromkeys(found.notes)))
    mixed = [*_mixed_grids(cases, resolved, settings), *_mixed_images(cases, schema)]
    mixed += _mixed_channels(schema, resolved)
    console.warnings(found.warnings + mixed)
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


def _read_headers(
    found: Findings, reader: HeaderReader, console: Console
) -> dict[tuple[Role, str], Source]:
    users: dict[tuple[Role, str], list[str]] = {}
    for case, files in found.cases.items():
        for name, pairs in files.items():
            for _, path in pairs:
                users.setdefault((found.roles[name], path), []).append(case)
    keys = [key for key in users if key[1]]
    headers = {}
    with console.progress("Checking headers", len(keys), "files") as advance:
        for key, result in reader.read(keys, advance).items():
            if isinstance(result, SourceError):
                found.problems += [(case, str(result)) for case in users[key]]
            else:
                headers[key] = result
    return headers


def _classes(
    found: Findings,
    usable: dict[str, dict[str, list[tuple[str, str]]]],
    headers: dict[tuple[Role, str], Source],
    recipe: Recipe,
    resolved: ResolvedSettings,
    is_new: bool,
) -> dict[str, dict[str, int]]:
    classes, names = {}, set()
    for name in recipe.label:
        own = [
            segments_of(key, headers[LABEL, path])
            for files in usable.values()
            for key, path in files[name]
        ]
        segments = [segment for part in own for segment in part or ()]
        names |= {segment.name for segment in segments}
        if any(part is not None for part in own) or (name in resolved.classes and not is_new):
            classes[name] = number_classes(
                resolved.classes.get(name, {}), segments, recipe.settings
            )
    if usable and is_new:
        check_classes(recipe.settings.classes or (), names)
    return classes


def _schema(
    found: Findings,
    cases: list[CasePlan],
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
        if name in resolved.classes:
            class_names = {0: "background"} | {
                number: n for n, number in resolved.classes[name].items()
            }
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


def _mixed_grids(
    cases: list[CasePlan], resolved: ResolvedSettings, settings: Settings
) -> list[str]:
    located = [case.grid for case in cases if case.grid.has_spacing]
    spacings = np.array([grid.spacing for grid in located])
    orientations = [code for code, _ in Counter(g.orientation for g in located).most_common()]
    differences, options = [], []
    if not resolved.resize and mixed_spacings(spacings):
        ends = (format_shape(end.tolist()) for end in (spacings.min(axis=0), spacings.max(axis=0)))
        differences.append("spacing (from {} to {})".format(*ends))
        options.append("--spacing median")
    if len(orientations) > 1:
        differences.append(f"orientation ({listing(orientations)})")
        options.append(f"--orient {orientations[0]}")
    where = f" in the recipe of {settings.like}" if settings.like else ""
    fix = f"{' '.join(options)}{where} makes them alike."
    message = f"The cases differ in {' and '.join(differences)}. {fix}"
    return [message] if differences else []


def _mixed_images(cases: list[CasePlan], schema: Schema) -> Iterator[str]:
    sizes = sorted({resolve(schema.patch, case.grid.shape) for case in cases})
    if len(sizes) > 1:
        yield (
            f"A patch of {format_shape(schema.patch)} is {format_shape(sizes[0])} in one case and "
            f"{format_shape(sizes[-1])} in another, so they cannot share a batch. Use --resize or "
            "--crop, or give the windows a size=."
        )
    palettes = [case.sources[0].path for case in cases if case.sources[0].categorical]
    if 0 < len(palettes) < len(cases):
        yield (
            f"{listing(palettes, 3)} will be stored as a palette's numbers, unlike the other "
            "images. For its colours, give --channels red,green,blue."
        )


def _mixed_channels(schema: Schema, resolved: ResolvedSettings) -> Iterator[str]:
    """A second image, such as a later date, that was not given the first one's channels."""
    images = schema.images
    chosen = by_field(resolved.channels, [spec.name for spec in images])
    for other in images[1:]:
        first = images[0]
        if other.name in chosen or other.channels == first.channels:
            continue
        has_them = set(first.channels) <= set(other.channels)
        if has_them and (first.name in chosen or len(first.channels) == len(other.channels)):
            yield (
                f"{first.name} has the channels {listing(first.channels)}, and {other.name} has "
                f"{listing(other.channels)}. To make them alike, add --channels "
                f"{other.name}:{','.join(first.channels)} and --overwrite."
            )
