"""Check every header before any work, and settle what the store will hold."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from chunkify.conversion.align.assembly import Assembler, CasePlan
from chunkify.conversion.align.grids import (
    ResolvedSettings,
    check_classes,
    finest_spacing,
    median_spacing,
    number_classes,
    resolve_settings,
)
from chunkify.conversion.align.joining import segments_of
from chunkify.conversion.align.keypoints import with_keypoints
from chunkify.conversion.align.schema import store_schema
from chunkify.conversion.channels import by_field, with_channels
from chunkify.conversion.checks.cases import doubts
from chunkify.conversion.fields import Fields, plan_fields
from chunkify.conversion.find.discovery import discover
from chunkify.conversion.find.findings import Findings
from chunkify.conversion.find.manifests import add_attrs
from chunkify.conversion.inspect.cases import read_cases
from chunkify.conversion.inspect.parts import Parts
from chunkify.conversion.options.declarations import Recipe
from chunkify.errors import SourceError, UsageError, bullets, listing
from chunkify.runtime.progress import Console
from chunkify.spec.roles import IMAGE, MASK
from chunkify.store.format.index import Index
from chunkify.store.format.schema import Schema


@dataclass(frozen=True)
class Survey:
    """The cases that can be converted, and why any others cannot."""

    schema: Schema
    resolved: ResolvedSettings
    cases: list[CasePlan]
    skipped: dict[str, str]
    findings: Findings


def survey(recipe: Recipe, base: Index | None, workers: int, console: Console) -> Survey:
    settings = recipe.settings
    resolved = (
        ResolvedSettings.from_json(base.history.resolved)
        if base
        else resolve_settings(settings, with_channels(recipe.roles))
    )
    found = discover(recipe, by_field(resolved.channels, with_channels(recipe.roles)))
    _check_fields(found, base, resolved)
    resolved = resolved.adding(dataset=found.dataset, mask=bool(recipe.mask))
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
    if isinstance(settings.spacing, str) and grids and not resolved.spacing:
        resolved = replace(resolved, spacing=_spacing(usable, recipe, resolved))
    resolved = replace(resolved, classes=_classes(usable, fields, recipe, resolved, base is None))
    resolved = resolved.adding(parts=_has_parts(found, recipe))
    resolved, cases = _assembled(
        usable, found, Assembler(fields, settings, resolved, recipe.output)
    )
    cases, keypoints = with_keypoints(cases, grids, found, recipe, base)
    schema = store_schema(found, cases, fields, recipe, resolved, base) if cases else None
    schema = schema and replace(schema, keypoints=keypoints)
    skipped = {case: problem for case, problem in found.problems if case is not None}
    cases = list(_with_shared_sizes([case for case in cases if case.name not in skipped]))
    if schema is None or not cases or (found.problems and not recipe.skip_bad):
        problems = list(dict.fromkeys(problem for _, problem in found.problems))
        rest = f"\nWith --skip-bad, the other {len(cases):,} are converted." if cases else ""
        raise SourceError(bullets(problems) + rest)
    console.notes(list(dict.fromkeys(found.notes)))
    console.warnings([*found.warnings, *doubts(cases, schema, resolved, settings)])
    return Survey(schema, resolved, cases, skipped, found)


def _check_fields(found: Findings, base: Index | None, resolved: ResolvedSettings) -> None:
    if base is None:
        return
    roles = [(spec.name, spec.role) for spec in base.schema.fields]
    roles += [(MASK.name, MASK)] if resolved.added.get("mask") else []
    if list(found.roles.items()) != roles:
        raise UsageError(
            f"{base.storage.url} has the fields {listing(dict(roles))}, and this recipe has "
            f"{listing(found.roles)}. Use the same fields, another output, or --overwrite."
        )


def _spacing(
    usable: dict[str, Parts], recipe: Recipe, resolved: ResolvedSettings
) -> tuple[float, ...]:
    """What `median` or `finest` comes to."""
    cases = [
        [s.grid for name in parts if recipe.roles[name] == IMAGE for _, s in parts[name]]
        or [next(s.grid for own in parts.values() for _, s in own)]
        for parts in usable.values()
    ]
    usual = Counter(grids[0].ndim for grids in cases).most_common(1)[0][0]
    cases = [grids for grids in cases if grids[0].ndim == usual]
    if recipe.settings.spacing == "finest":
        return finest_spacing(cases, recipe.settings, resolved)
    return median_spacing((grids[0] for grids in cases), recipe.settings, resolved)


def _with_shared_sizes(cases: list[CasePlan]) -> Iterator[CasePlan]:
    """A file that many cases are read from counts once in the size of the sources."""
    seen: set[str] = set()
    for case in cases:
        sizes = {stamp.path: stamp.size for source in case.sources for stamp in source.stamps}
        shared = sum(size for path, size in sizes.items() if path in seen)
        seen.update(sizes)
        provenance = replace(case.provenance, shared_size=shared) if shared else None
        yield replace(case, provenance=provenance) if provenance else case


def _has_parts(found: Findings, recipe: Recipe) -> bool:
    pairs = (own for files in found.cases.values() for own in files.values())
    return bool(found.members or recipe.arrays or any(len(dict(own)) < len(own) for own in pairs))


def _assembled(
    usable: dict[str, Parts], found: Findings, assembler: Assembler
) -> tuple[ResolvedSettings, list[CasePlan]]:
    """A field that a case lacks takes its type and channels from the first case that has it."""
    blanks = dict(assembler.resolved.added.get("blanks", {}))
    optional = [n for n, plan in assembler.fields.items() if plan.is_optional and plan.role != MASK]
    for name in (name for name in optional if name not in blanks):
        for parts in (parts for parts in usable.values() if parts[name]):
            with contextlib.suppress(SourceError):  # It is reported below.
                own = {
                    key: pairs
                    for key, pairs in parts.items()
                    if pairs or assembler.fields[key].role == MASK
                }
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
