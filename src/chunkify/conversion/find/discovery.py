"""Find the files of each case, and pair those that patterns match."""

import itertools
import os

from chunkify.conversion.find.channels import chosen_channels
from chunkify.conversion.find.datasets import DataSet, from_dataset
from chunkify.conversion.find.findings import Findings, Search
from chunkify.conversion.find.folders import loose_cases
from chunkify.conversion.find.manifests import from_manifest
from chunkify.conversion.find.naming import cases_of_hits
from chunkify.conversion.find.patterns import ATTR, Pattern, composed, natural
from chunkify.conversion.options.request import Request
from chunkify.errors import SourceError, UsageError, advice_for, listing, suggestion
from chunkify.files import access
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.sources.readers import stem
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.spec.rules import FieldRules, StoreSpec


def find(request: Request, spec: StoreSpec, dataset: DataSet | None) -> Findings:
    """Find the files of each case, from a data set, a manifest, or patterns and loose sources."""
    search = Search()
    try:
        if dataset:
            from_dataset(search, dataset)
            if request.keypoints:
                points = Pattern.parse(request.keypoints)
                _pair_keypoints(search, points, dict(points.matches()))
        elif request.manifest:
            from_manifest(search, request, spec, request.manifest)
        else:
            _from_patterns(search, request, spec)
    except OSError as error:
        raise SourceError(
            f"Cannot list {error.filename}: {error.strerror}. "
            + advice_for(error, "Check its permissions.")
        ) from error
    return search.findings(list(spec.fields))


def _from_patterns(search: Search, request: Request, spec: StoreSpec) -> None:
    patterns = {name: Pattern.parse(text) for name, text in request.patterns.items()}
    hits = {name: _matches(pattern, request) for name, pattern in patterns.items()}
    for name, pattern in patterns.items():
        wrong = pattern.placeholders - {"case", "z", spec.fields[name].role.placeholder}
        wrong = {placeholder for placeholder in wrong if not placeholder.startswith(ATTR)}
        if wrong:
            raise UsageError(
                f"{pattern.text} has {{{min(wrong)}}}. An image stacks files with {{channel}}, and "
                "a label merges them with {class}."
            )
    images = [name for name in patterns if request.roles[name] is IMAGE]
    _settle_double_matches(images, patterns, hits)
    points = Pattern.parse(request.keypoints) if request.keypoints else None
    point_hits = dict(points.matches()) if points else {}
    for name, matched in hits.items():
        hits[name] = {path: values for path, values in matched.items() if path not in point_hits}
    no_images = {*point_hits, *(path for name in hits.keys() - images for path in hits[name])}
    for source in request.sources:
        cases = [
            (name, path) for name, path in loose_cases(search, source) if path not in no_images
        ]
        if not cases:
            search.refuse(None, Pattern.parse(source).nothing_found())
        for name, path in cases:
            search.add(composed(name), "image", "", path)
    told = cases_of_hits(search, patterns, hits)
    # A pattern without {case} is shared by the cases that the others find, or makes the only one.
    for name in sorted(
        patterns, key=lambda name: not any((name, path) in told for path in hits[name])
    ):
        if not hits[name]:
            search.refuse(None, patterns[name].nothing_found())
        for path, values in sorted(hits[name].items(), key=lambda hit: int(hit[1].get("z", 0))):
            key = values.get(spec.fields[name].role.placeholder, "")
            shared_by = () if (name, path) in told else list(search.cases)
            for case in told.get((name, path), shared_by or [_only_name(patterns[name], path)]):
                search.add(case, name, key, path, int(values["z"]) if "z" in values else None)
        if "z" in patterns[name].placeholders:
            _check_slices(search, name, patterns[name], hits[name])
    search.cases = dict(sorted(search.cases.items(), key=lambda item: natural(item[0])))
    for name, rules in spec.fields.items():
        if name not in patterns or hits[name]:
            _check_field(search, name, patterns.get(name), rules)
    if points:
        _pair_keypoints(search, points, point_hits)


def _matches(pattern: Pattern, request: Request) -> dict[str, dict[str, str]]:
    if not pattern.text.startswith(ARRAY_PREFIX):
        return dict(pattern.matches())
    prefix = pattern.fill(case="")
    names = (name for name in request.arrays if name.startswith(prefix))
    return {name: {"case": composed(name.removeprefix(prefix))} for name in names}


def _check_slices(
    search: Search, name: str, pattern: Pattern, hits: dict[str, dict[str, str]]
) -> None:
    """Refuse a gap in the slices' numbers, which would move all those after it."""
    for case, files in search.cases.items():
        for key in dict(files.get(name, ())):
            numbers = [int(hits[path]["z"]) for channel, path in files[name] if channel == key]
            gaps = [after - before for before, after in itertools.pairwise(numbers)]
            if len(set(gaps)) > 1:
                at = gaps.index(max(gaps))
                problem = (
                    f"{pattern.fill(case=case)} goes from slice {numbers[at]} to "
                    f"{numbers[at + 1]}. Add the missing slices, or number them evenly."
                )
                search.refuse(case, problem)


def _pair_keypoints(search: Search, pattern: Pattern, hits: dict[str, dict[str, str]]) -> None:
    placeholders = sorted(pattern.placeholders)
    if any(name != "case" and not name.startswith(ATTR) for name in placeholders):
        raise UsageError(f"{pattern.text} is for keypoints, and can have only {{case}} and attrs.")
    by_values: dict[tuple[str | None, ...], list[str]] = {}
    for path, values in hits.items():
        by_values.setdefault(tuple(map(values.get, placeholders)), []).append(path)
    for case in search.cases:
        values = _placeholder_values(search, case) if pattern.attrs else {"case": case}
        beside = pattern.fill(**values)  # The name of a case in a subfolder matches no {case}.
        paths = by_values.get(tuple(map(values.get, placeholders)))
        paths = paths or [*filter(access.may_exist, [beside])]
        if len(paths) == 1:
            search.keypoint_files[case] = paths[0]
        elif paths:
            problem = f"{listing(paths)} are all keypoints of case {case!r}. Narrow the pattern."
            search.refuse(case, problem)
        elif hits:
            problem = f"{beside} is missing. Add it, or leave its case out with --skip-bad."
            search.refuse(case, problem)
        else:
            search.refuse(case, pattern.nothing_found())


def _settle_double_matches(
    images: list[str], patterns: dict[str, Pattern], hits: dict[str, dict[str, dict[str, str]]]
) -> None:
    """Give a file that an image and another field match to the other, unless it is less exact."""
    for image in images:
        for label in patterns.keys() - images:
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


def _placeholder_values(search: Search, case: str) -> dict[str, str]:
    attrs = {ATTR + name: str(value) for name, value in search.attrs.get(case, {}).items()}
    return {"case": case.rpartition("/")[2] if attrs else case, **attrs}


def _check_field(search: Search, name: str, pattern: Pattern | None, rules: FieldRules) -> None:
    """Put each case's files in order, and report those that are missing."""
    keys = sorted(
        {key for files in search.cases.values() for key, _ in files.get(name, [])}, key=natural
    )
    channels = () if rules.role is LABEL else chosen_channels(name, rules, keys)
    if channels and channels != rules.channels:
        search.channels[name] = channels
    if channels and any(keys) and set(channels) & set(keys):
        known = set(keys)
        unknown = [channel for channel in channels if channel not in known]
        for missing in unknown[:20]:  # No more are shown, and each hint takes time.
            search.refuse(None, f"No file is the channel {missing!r}. {suggestion(missing, keys)}")
        keys = [channel for channel in channels if channel in known]
    places = {key: at for at, key in enumerate(keys)}
    for case, files in search.cases.items():
        present = dict(files.get(name, []))
        missing_keys = [key for key in keys if key not in present]
        if rules.optional and (not present or rules.is_label):
            pass
        elif not present and keys:
            partner = next(pairs[0][1] for pairs in files.values() if pairs)
            where = (
                f"{pattern.fill(**_placeholder_values(search, case))} is missing"
                if pattern
                else "no source has that name"
            )
            problem = (
                f"{partner} has no {name}: {where}. Add it, allow that with --optional {name}, "
                "or leave the case out with --skip-bad."
            )
            search.refuse(case, problem)
        elif missing_keys and rules.is_label:
            if wanted := [key for key in missing_keys if key in (rules.chosen_classes or keys)]:
                problem = (
                    f"Case {case!r} has no mask for {listing(wanted)}, which would be learnt as "
                    "background. Add one, empty if the class is absent; or give --optional "
                    f"{name}, and let the loss follow the batch's `present`."
                )
                search.question(case, problem)
        elif missing_keys and pattern:
            paths = listing(pattern.fill(case=case, channel=key) for key in missing_keys)
            problem = f"Case {case!r} lacks {paths}. Add it, or choose channels with --channels."
            search.refuse(case, problem)
        kept = (pair for pair in files.get(name, []) if pair[0] in places)
        files[name] = sorted(kept, key=lambda pair: places[pair[0]])
