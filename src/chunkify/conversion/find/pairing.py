"""Pair the files that patterns match, and loose sources, into cases."""

import itertools
import os
from collections.abc import Mapping

from chunkify.conversion.find.channels import chosen_channels
from chunkify.conversion.find.findings import Search
from chunkify.conversion.find.folders import loose_cases
from chunkify.conversion.find.naming import Hits, cases_of_hits
from chunkify.conversion.find.patterns import ATTR, Pattern, composed, natural
from chunkify.conversion.options.request import Request
from chunkify.errors import SourceError, UsageError, listing, suggestion
from chunkify.files import access
from chunkify.files.urls import ARRAY_PREFIX
from chunkify.sources.readers import stem
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.spec.rules import FieldRules, StoreSpec
from chunkify.spec.times import parse_times


def from_patterns(search: Search, request: Request, spec: StoreSpec) -> None:
    """Add the cases of the loose sources and of each field's pattern."""
    patterns = {name: Pattern.parse(text) for name, text in request.patterns.items()}
    hits = {name: _matches(pattern, request) for name, pattern in patterns.items()}
    for name, pattern in patterns.items():
        wrong = pattern.placeholders - {"case", "z", "time", spec.fields[name].role.placeholder}
        wrong = {placeholder for placeholder in wrong if not placeholder.startswith(ATTR)}
        if wrong:
            raise UsageError(
                f"{pattern.text} has {{{min(wrong)}}}. An image stacks files with {{channel}}, and "
                "a label merges them with {class}."
            )
    images = [name for name in patterns if request.roles[name] is IMAGE]
    _settle_double_matches(images, patterns, hits)
    for name, pattern in patterns.items():
        search.times |= _times_in_names(name, pattern, hits[name], spec.fields[name])
    points = Pattern.parse(request.keypoints) if request.keypoints else None
    point_hits = dict(points.matches()) if points else {}
    for name, matched in hits.items():
        hits[name] = {path: values for path, values in matched.items() if path not in point_hits}
    not_images = {*point_hits, *(path for name in hits.keys() - images for path in hits[name])}
    for source in request.sources:
        cases = [
            (name, path) for name, path in loose_cases(search, source) if path not in not_images
        ]
        if not cases:
            search.refuse(None, Pattern.parse(source).nothing_found())
        _add_loose(search, cases, spec.fields["image"])
    cases_of_file = cases_of_hits(search, patterns, hits)
    # A pattern without {case} is shared by the cases that the others find, or makes the only one.
    naming_cases = {name for name, _ in cases_of_file}
    for name in sorted(patterns, key=lambda name: name not in naming_cases):
        if not hits[name]:
            search.refuse(None, patterns[name].nothing_found())
        _add_hits(search, name, patterns[name], hits[name], cases_of_file, spec.fields[name])
    search.cases = dict(sorted(search.cases.items(), key=lambda item: natural(item[0])))
    for name, rules in spec.fields.items():
        if name in search.shared_tiles:
            search.shared_tiles[name] = _in_order(
                search.shared_tiles[name], _ordered_keys(search, name, rules)
            )
        elif name not in patterns or hits[name]:
            _check_field(search, name, patterns.get(name), rules)
    if points:
        pair_keypoints(search, points, point_hits)


def _add_loose(search: Search, files: list[tuple[str, str]], rules: FieldRules) -> None:
    """Make each file a case. Like an nnU-Net data set, `a_0000` and `a_0001` are its channels."""
    channels = len(rules.names_by_position)
    are_channels = {name[-5:] for name, _ in files} == {f"_{n:04}" for n in range(channels)}
    for name, path in files:
        case, _, number = name.rpartition("_") if are_channels else (name, "", "")
        search.add(composed(case), "image", number if channels > 1 else "", path)


def _add_hits(
    search: Search,
    name: str,
    pattern: Pattern,
    hits: Hits,
    cases_of_file: dict[tuple[str, str], list[str]],
    rules: FieldRules,
) -> None:
    """Give a field's files to the cases that their placeholders name, or else to all cases."""
    has_slices = "z" in pattern.placeholders
    others = list(search.cases)
    unnamed_cases = others or [_name_of_only_case(pattern, hits, search.stored_cases)]
    for path, values in sorted(hits.items(), key=lambda hit: int(hit[1].get("z", 0))):
        key = values.get(rules.role.placeholder, "")
        if (name, path) not in cases_of_file and others and pattern.has_wildcard and not has_slices:
            search.shared_tiles.setdefault(name, []).append((key, path))
            continue
        for case in cases_of_file.get((name, path), unnamed_cases):
            z = int(values["z"]) if has_slices else None
            search.add(case, name, key, path, z, may_be_tile=not has_slices)
    if has_slices:
        _check_slices(search, name, pattern, hits)


def _times_in_names(
    name: str, pattern: Pattern, hits: Hits, rules: FieldRules
) -> dict[tuple[str, str], int]:
    """Return the time that `{time}` stands for, by field and path."""
    if "time" not in pattern.placeholders:
        return {}
    if rules.role is LABEL:
        raise UsageError(
            f"{pattern.text} has {{time}}, and all dates share a label. Choose one; or make each "
            "date a case, with {attr:date} in every pattern."
        )
    try:
        times = parse_times({values["time"] for values in hits.values()})
    except ValueError as error:
        path = next(path for path, values in hits.items() if values["time"] == str(error))
        raise SourceError(
            f"{{time}} is {str(error)!r} in {path}, which is no date. Write the year first, as in "
            "2023-06-01 or 20230601T1030; or narrow the pattern, so that {time} is only the date."
        ) from None
    return {(name, path): times[values["time"]] for path, values in hits.items()}


def _matches(pattern: Pattern, request: Request) -> Hits:
    if not pattern.text.startswith(ARRAY_PREFIX):
        return dict(pattern.matches())
    prefix = pattern.fill(case="")
    names = (name for name in request.arrays if name.startswith(prefix))
    return {name: {"case": composed(name.removeprefix(prefix))} for name in names}


def _check_slices(search: Search, name: str, pattern: Pattern, hits: Hits) -> None:
    """Refuse a gap in the slices' numbers, which would move all those after it."""
    for case, files in search.cases.items():
        stacks: dict[tuple[str, int | None], list[int]] = {}
        for key, path in files.get(name, ()):
            time = search.times.get((name, path))
            stacks.setdefault((key, time), []).append(int(hits[path]["z"]))
        for numbers in stacks.values():
            gaps = [after - before for before, after in itertools.pairwise(numbers)]
            if len(set(gaps)) > 1:
                at = gaps.index(max(gaps))
                problem = (
                    f"{pattern.fill(case=case)} goes from slice {numbers[at]} to "
                    f"{numbers[at + 1]}. Add the missing slices, or number them evenly."
                )
                search.refuse(case, problem)


def pair_keypoints(search: Search, pattern: Pattern, hits: Hits) -> None:
    """Give each case the file of keypoints whose placeholders match its own."""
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
    images: list[str], patterns: dict[str, Pattern], hits: dict[str, Hits]
) -> None:
    """Decide who gets a file that both an image's pattern and another field's match.

    The other field does, unless the image's pattern is more specific and has no `{channel}`.
    """
    for image in images:
        for label in patterns.keys() - images:
            exact = patterns[image].fixed_length > patterns[label].fixed_length
            loser = label if exact and "channel" not in patterns[image].placeholders else image
            if patterns[image] != patterns[label]:
                for path in hits[image].keys() & hits[label].keys():
                    del hits[loser][path]


def _name_of_only_case(pattern: Pattern, hits: Hits, stored: Mapping[str, str]) -> str:
    """Name a case after its one file, or else its folder. One that gains files keeps its name."""
    name = os.path.basename(pattern.folder)
    if not pattern.placeholders:
        earlier_names = {stored[path] for path in hits if path in stored}
        if len(hits) == 1:
            name = stem(os.path.basename(next(iter(hits))))
        elif len(earlier_names) == 1:
            return earlier_names.pop()
    return composed(name or "case")


def _placeholder_values(search: Search, case: str) -> dict[str, str]:
    attrs = {ATTR + name: str(value) for name, value in search.attrs.get(case, {}).items()}
    return {"case": case.rpartition("/")[2] if attrs else case, **attrs}


def _ordered_keys(search: Search, name: str, rules: FieldRules) -> list[str]:
    """Return the channels or classes that a field's files stand for, in the order to store."""
    all_files = [search.shared_tiles, *search.cases.values()]
    keys = sorted({key for files in all_files for key, _ in files.get(name, [])}, key=natural)
    channels = () if rules.role is LABEL else chosen_channels(name, rules, keys)
    if channels and channels != rules.channels:
        search.channels[name] = channels
    if channels and any(keys) and set(channels) & set(keys):
        known = set(keys)
        unknown = [channel for channel in channels if channel not in known]
        for missing in unknown[:20]:  # No more are shown, and each hint takes time.
            search.refuse(None, f"No file is the channel {missing!r}. {suggestion(missing, keys)}")
        keys = [channel for channel in channels if channel in known]
    return keys


def _in_order(pairs: list[tuple[str, str]], keys: list[str]) -> list[tuple[str, str]]:
    places = {key: at for at, key in enumerate(keys)}
    return sorted((pair for pair in pairs if pair[0] in places), key=lambda pair: places[pair[0]])


def _check_field(search: Search, name: str, pattern: Pattern | None, rules: FieldRules) -> None:
    """Put each case's files in order, and report those that are missing."""
    keys = _ordered_keys(search, name, rules)
    for case, files in search.cases.items():
        present = dict(files.get(name, []))
        missing_keys = [key for key in keys if key not in present]
        if rules.optional and (not present or rules.is_label):
            pass
        elif not present and keys:
            # A case that has only channels which were not chosen has no file left to name.
            partner = next((pairs[0][1] for pairs in files.values() if pairs), f"Case {case!r}")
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
            problem = (
                f"Case {case!r} lacks {paths}. Add it, or choose with --channels among those that "
                f"{{channel}} matched: {listing(keys)}."
            )
            search.refuse(case, problem)
        files[name] = _in_order(files.get(name, []), keys)
