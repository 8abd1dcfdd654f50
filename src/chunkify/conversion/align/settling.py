"""Complete a spec with what only the cases can tell. A later run keeps what the first one found."""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from chunkify.conversion.align.assembly import Assembler
from chunkify.conversion.align.conventions import with_conventions
from chunkify.conversion.align.grids import target_grid
from chunkify.conversion.find.patterns import natural
from chunkify.conversion.inspect.parts import Part, Parts, reference_of, segments_of, sources_of
from chunkify.errors import SourceError, UsageError, suggestion
from chunkify.geometry.grids import Grid
from chunkify.sources.ops.class_names import folded, spellings
from chunkify.sources.ops.resample import scales_between
from chunkify.sources.source import Segment
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.spec.rules import FieldRules, StoreSpec


def settle(spec: StoreSpec, cases: Collection[Parts], stored: Sequence[Grid]) -> StoreSpec:
    """Find the orientation, the spacing, the classes' numbers, and the form of each field.

    `stored` has the grids of the cases that the store already holds.
    """
    if not cases:
        return spec
    is_new = not stored
    if not (spec.grid.directions or spec.grid.orient or spec.grid.frame or spec.grid.crs):
        spec = spec.with_grid(directions=_directions(cases, stored))
    if is_new:
        spec = with_conventions(spec, cases)
    if isinstance(spec.grid.spacing, str) and not spec.grid.found_spacing:
        spec = spec.with_grid(found_spacing=_spacing(spec, cases))
    spec = _with_class_numbers(spec, cases, is_new)
    for name, rules in spec.stored_fields.items():
        if rules.optional and not rules.blank:
            spec = spec.with_field(name, blank=_blank(name, spec, cases))
    return spec


def _directions(cases: Collection[Parts], stored: Sequence[Grid]) -> tuple[int, ...] | None:
    """Return the commonest directions of the cases' axes, or None if a store has several."""
    grids = stored or [reference_of(parts).grid for parts in cases]
    by_axes = {grid.affine[:-1, :-1].tobytes(): grid for grid in grids}
    known = {axes: grid.directions for axes, grid in by_axes.items()}
    counts = Counter(known[grid.affine[:-1, :-1].tobytes()] for grid in grids if grid.located)
    return None if not counts or (stored and len(counts) > 1) else counts.most_common(1)[0][0]


def _spacing(spec: StoreSpec, cases: Collection[Parts]) -> tuple[float, ...]:
    """Return what `median` or `finest` comes to, in the units and axes that the cases will have."""
    images = [name for name, role in spec.roles.items() if role is IMAGE]
    grids = [
        [source.grid for name in images for source in sources_of(parts[name])]
        or [reference_of(parts).grid]
        for parts in cases
    ]
    [(usual_ndim, _)] = Counter(files[0].ndim for files in grids).most_common(1)
    targets = [
        (target_grid(files[0], spec.grid), files) for files in grids if files[0].ndim == usual_ndim
    ]
    if spec.grid.spacing == "median":
        return tuple(np.median([target.spacing for target, _ in targets], axis=0).tolist())
    finest = np.min([_finest(target, files) for target, files in targets], axis=0)
    return tuple(float(f"{length:.12g}") for length in finest)


def _finest(target: Grid, files: Sequence[Grid]) -> np.ndarray:
    scales = [
        scales_between(target, grid)
        for grid in files
        if grid.located and bool(grid.crs) == bool(target.crs) and grid.ndim == target.ndim
    ]
    return np.min(scales or [(1.0,)], axis=0) * np.array(target.spacing)


def _with_class_numbers(spec: StoreSpec, cases: Collection[Parts], is_new: bool) -> StoreSpec:
    names: set[str] = set()
    wanted = []
    for name, rules in spec.fields.items():
        if rules.role is not LABEL:
            continue
        by_file = [part.segments for parts in cases for part in parts[name]]
        segments = [segment for listed in by_file for segment in listed or ()]
        names |= {segment.name for segment in segments}
        was_named = rules.class_numbers is not None and not (is_new and by_file)
        is_named = was_named or any(listed is not None for listed in by_file)
        distinct = _one_spelling([parts[name] for parts in cases], rules)
        spec = spec.with_field(name, class_numbers=_numbers(rules, distinct) if is_named else None)
        # On a label of plain numbers, NAME=N only gives a name.
        chosen = {} if rules.is_inherited else rules.chosen_classes
        wanted += [key for key, number in chosen.items() if number is None or (number and is_named)]
    for name in wanted if is_new else ():
        if folded(name) not in set(map(folded, names)):
            hint = suggestion(name, names) if names else "To name a number, write NAME=N."
            raise SourceError(f"--classes names {name!r}, but no label has it. {hint}")
    return spec


def _one_spelling(labels: Sequence[Sequence[Part]], rules: FieldRules) -> list[Segment]:
    """Return all the cases' segments, each under the known or else the commonest spelling."""
    by_case = [segments_of(parts) for parts in labels]
    counts = Counter(segment.name for segments in by_case for segment in segments)
    known = rules.class_numbers or {name: n for n, name in rules.class_names.items()}
    usual = {folded(name): name for name, _ in reversed(counts.most_common())}
    for name in known:
        usual.pop(folded(name), None)
    lenient = replace(rules, class_numbers=known | dict.fromkeys(usual.values(), -1))
    meant = functools.cache(lambda names: spellings(names, lenient))
    distinct = []
    for segments in by_case:
        names = meant(frozenset(segment.name for segment in segments))
        distinct += [replace(found, name=names.get(found.name, found.name)) for found in segments]
    return distinct


def _numbers(rules: FieldRules, segments: Sequence[Segment]) -> dict[str, int]:
    """Number classes by name. A known class keeps its number, and a new one its value if free."""
    is_by_position = rules.overlap == "channels"
    if rules.classes:
        chosen = enumerate(rules.chosen_classes.items(), 1)
        given = {name: number or at for at, (name, number) in chosen if number != 0}
        first_names = {number: name for name, number in reversed(given.items())}
        given = {name: number for name, number in given.items() if first_names[number] == name}
        if is_by_position and list(given.values()) != list(range(1, len(given) + 1)):
            raise UsageError(
                "With --overlap channels, classes count from 1 in order. Drop the numbers."
            )
        return given
    named_before = {name: number for number, name in rules.class_names.items() if number > 0}
    numbers = dict(named_before if rules.class_numbers is None else rules.class_numbers)
    taken = set(numbers.values())
    for segment in () if is_by_position else segments:
        value = segment.value or 0
        if value > 0 and value not in taken and segment.name not in numbers:
            numbers[segment.name] = value
            taken.add(value)
    names = list(dict.fromkeys(segment.name for segment in segments))
    if all(segment.value is None for segment in segments):
        names.sort(key=natural)
    unnumbered = [name for name in names if name not in numbers]
    numbers |= {name: n for n, name in enumerate(unnumbered, max(taken, default=0) + 1)}
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def _blank(
    name: str, spec: StoreSpec, cases: Collection[Parts]
) -> tuple[str, tuple[str | None, ...]] | None:
    """Return the type and the channels of an optional field, from the first case that has it."""
    for parts in (parts for parts in cases if parts[name]):
        with contextlib.suppress(SourceError):  # It is reported when the case is aligned.
            source = Assembler(spec, parts).field(name)
            return source.dtype.name, tuple(band.name for band in source.bands)
    return None
