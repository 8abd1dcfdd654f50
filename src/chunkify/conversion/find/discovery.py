"""Find the files of each case, and pair those that patterns match."""

import itertools
import os
from collections.abc import Mapping, Sequence

from chunkify.conversion.find.datasets import from_dataset
from chunkify.conversion.find.findings import Findings
from chunkify.conversion.find.folders import loose_cases
from chunkify.conversion.find.manifests import from_manifest
from chunkify.conversion.find.naming import cases_of_hits
from chunkify.conversion.find.patterns import ATTR, Pattern, composed, natural
from chunkify.conversion.options.declarations import Recipe
from chunkify.errors import SourceError, UsageError, advice_for, listing, suggestion
from chunkify.files import access
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.sources.readers import stem


def discover(recipe: Recipe, channels: Mapping[str, Sequence[str]]) -> Findings:
    """`channels` are those that were chosen, for each image field."""
    found = Findings(recipe.roles)
    try:
        if recipe.dataset:
            from_dataset(found, recipe.dataset)
            if recipe.keypoints:
                points = Pattern.parse(recipe.keypoints)
                _pair_keypoints(found, points, dict(points.matches()))
        elif recipe.manifest:
            from_manifest(found, recipe, recipe.manifest)
        else:
            _from_patterns(found, recipe, channels)
    except OSError as error:
        raise SourceError(
            f"Cannot list {error.filename}: {error.strerror}. "
            + advice_for(error, "Check its permissions.")
        ) from error
    return found


def _from_patterns(found: Findings, recipe: Recipe, channels: Mapping[str, Sequence[str]]) -> None:
    patterns = {name: Pattern.parse(text) for name, text in recipe.patterns.items()}
    hits = {name: _matches(pattern, recipe) for name, pattern in patterns.items()}
    for name, pattern in patterns.items():
        wrong = pattern.placeholders - {"case", "z", found.roles[name].placeholder}
        wrong = {own for own in wrong if not own.startswith(ATTR)}
        if wrong:
            raise UsageError(
                f"{pattern.text} has {{{min(wrong)}}}. An image stacks files with {{channel}}, and "
                "a label merges them with {class}."
            )
    _settle_double_matches(recipe, patterns, hits)
    points = Pattern.parse(recipe.keypoints) if recipe.keypoints else None
    point_hits = dict(points.matches()) if points else {}
    for name, own in hits.items():
        hits[name] = {path: values for path, values in own.items() if path not in point_hits}
    no_images = {*point_hits, *(path for name in hits.keys() - recipe.image for path in hits[name])}
    for source in recipe.sources:
        cases = [(name, path) for name, path in loose_cases(found, source) if path not in no_images]
        if not cases:
            found.problems.append((None, Pattern.parse(source).nothing_found()))
        for name, path in cases:
            found.add(composed(name), "image", "", path)
    told = cases_of_hits(found, patterns, hits)
    # A pattern without {case} is shared by the cases that the others find, or makes the only one.
    for name in sorted(
        patterns, key=lambda name: not any((name, path) in told for path in hits[name])
    ):
        if not hits[name]:
            found.problems.append((None, patterns[name].nothing_found()))
        for path, values in sorted(hits[name].items(), key=lambda hit: int(hit[1].get("z", 0))):
            key = values.get(found.roles[name].placeholder, "")
            shared_by = () if (name, path) in told else list(found.cases)
            for case in told.get((name, path), shared_by or [_only_name(patterns[name], path)]):
                found.add(case, name, key, path, int(values["z"]) if "z" in values else None)
        if "z" in patterns[name].placeholders:
            _check_slices(found, name, patterns[name], hits[name])
    found.cases = dict(sorted(found.cases.items(), key=lambda item: natural(item[0])))
    optional = recipe.settings.optional or ()
    for name in found.roles:
        if name not in patterns or hits[name]:
            _check_field(found, name, patterns.get(name), channels.get(name), name in optional)
    if points:
        _pair_keypoints(found, points, point_hits)


def _matches(pattern: Pattern, recipe: Recipe) -> dict[str, dict[str, str]]:
    if not pattern.text.startswith(ARRAY_PREFIX):
        return dict(pattern.matches())
    prefix = pattern.fill(case="")
    names = (name for name in recipe.arrays if name.startswith(prefix))
    return {name: {"case": composed(name.removeprefix(prefix))} for name in names}


def _check_slices(
    found: Findings, name: str, pattern: Pattern, hits: dict[str, dict[str, str]]
) -> None:
    """A slice that is missing would move all those after it."""
    for case, files in found.cases.items():
        for key in dict(files.get(name, ())):
            numbers = [int(hits[path]["z"]) for own, path in files[name] if own == key]
            gaps = [after - before for before, after in itertools.pairwise(numbers)]
            if len(set(gaps)) > 1:
                at = gaps.index(max(gaps))
                problem = (
                    f"{pattern.fill(case=case)} goes from slice {numbers[at]} to "
                    f"{numbers[at + 1]}. Add the missing slices, or number them evenly."
                )
                found.problems.append((case, problem))


def _pair_keypoints(found: Findings, pattern: Pattern, hits: dict[str, dict[str, str]]) -> None:
    if pattern.placeholders - {"case"}:
        raise UsageError(f"{pattern.text} is for keypoints, and can have only {{case}}.")
    by_case: dict[str | None, list[str]] = {}
    for path, values in hits.items():
        by_case.setdefault(values.get("case"), []).append(path)
    for case in found.cases:
        beside = pattern.fill(case=case)  # The name of a case in a subfolder matches no {case}.
        paths = by_case.get(case) or by_case.get(None) or [*filter(access.may_exist, [beside])]
        if len(paths) == 1:
            found.keypoint_files[case] = paths[0]
        elif paths:
            problem = f"{listing(paths)} are all keypoints of case {case!r}. Narrow the pattern."
            found.problems.append((case, problem))
        elif hits:
            problem = f"{beside} is missing. Add it, or leave its case out with --skip-bad."
            found.problems.append((case, problem))
        else:
            found.problems.append((case, pattern.nothing_found()))


def _settle_double_matches(
    recipe: Recipe, patterns: dict[str, Pattern], hits: dict[str, dict[str, dict[str, str]]]
) -> None:
    """A file that both match is the other field's, unless the image's pattern is the more exact."""
    for image in recipe.image:
        for label in patterns.keys() - recipe.image:
            exact = patterns[image].fixed_length > patterns[label].fixed_length
            loser = label if exact and "channel" not in patterns[image].placeholders else image
            if patterns[image] != patterns[label]:
                for path in hits[image].keys() & hits[label].keys():
                    del hits[loser][path]


def _only_name(pattern: Pattern, path: str) -> str:
    name = (
        os.path.basename(pattern.folder) if pattern.placeholders else stem(os.path.basename(path))
    )
    return composed(name or "case")


def _expected(pattern: Pattern, case: str, found: Findings) -> str:
    attrs = {ATTR + name: str(value) for name, value in found.attrs.get(case, {}).items()}
    return pattern.fill(case=case.rpartition("/")[2] if attrs else case, **attrs)


def _check_field(
    found: Findings,
    name: str,
    pattern: Pattern | None,
    channels: Sequence[str] | None,
    is_optional: bool,
) -> None:
    """Put each case's files in order, and report those that are missing."""
    keys = sorted(
        {key for files in found.cases.values() for key, _ in files.get(name, [])}, key=natural
    )
    if channels and any(keys) and set(channels) & set(keys):
        known = set(keys)
        unknown = [channel for channel in channels if channel not in known]
        for missing in unknown[:20]:  # No more are shown, and each hint takes time.
            found.problems.append(
                (None, f"No file is the channel {missing!r}. {suggestion(missing, keys)}")
            )
        keys = [channel for channel in channels if channel in known]
    places = {key: at for at, key in enumerate(keys)}
    for case, files in found.cases.items():
        own = dict(files.get(name, []))
        missing_keys = [key for key in keys if key not in own]
        if is_optional and (not own or found.roles[name].holds_classes):
            pass
        elif not own and keys:
            partner = next(pairs[0][1] for pairs in files.values() if pairs)
            where = (
                f"{_expected(pattern, case, found)} is missing"
                if pattern
                else "no source has that name"
            )
            problem = (
                f"{partner} has no {name}: {where}. Add it, allow that with --optional {name}, "
                "or leave the case out with --skip-bad."
            )
            found.problems.append((case, problem))
        elif missing_keys and found.roles[name].holds_classes:
            found.warnings.append(
                f"Case {case!r} has no mask for {listing(missing_keys)}, so none is labelled there."
            )
        elif missing_keys and pattern:
            paths = listing(pattern.fill(case=case, channel=key) for key in missing_keys)
            problem = f"Case {case!r} lacks {paths}. Add it, or choose channels with --channels."
            found.problems.append((case, problem))
        kept = (pair for pair in files.get(name, []) if pair[0] in places)
        files[name] = sorted(kept, key=lambda pair: places[pair[0]])
