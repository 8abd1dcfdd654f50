"""From the files that were found to each case's parts. One file may give several cases, or none."""

from collections.abc import Iterator, Mapping

from chunkify.conversion.fields import Fields
from chunkify.conversion.find.findings import Findings
from chunkify.conversion.inspect.headers import Header, HeaderReader, Key, Sharing
from chunkify.conversion.inspect.parts import Parts, parts_of
from chunkify.conversion.options.declarations import Recipe, flag
from chunkify.conversion.scopes import for_field
from chunkify.errors import SourceError
from chunkify.runtime.progress import Console
from chunkify.sources.source import NoImageError, Source
from chunkify.store.storage.locations import open_storage

_REPORTED = ("array", "case_axis", "channel_axis", "series", "alpha", "voxel_size", "burn")


def read_cases(
    found: Findings, fields: Fields, recipe: Recipe, workers: int, console: Console
) -> dict[str, Parts]:
    """Those that have no problem. `found` gains the problems, and the cases as they now are."""
    part = None if recipe.dry_run else recipe.part
    sharing = Sharing(open_storage(recipe.output), *part) if part else None
    keys = list(dict.fromkeys(key for case in found.cases for key in _keys(found, case)))
    with console.progress("Checking headers", len(keys), "files") as advance:
        headers = HeaderReader(fields, recipe.arrays, workers, sharing).read(keys, advance)
    _drop_folders_without_images(found, headers)
    _drop_missing_fields(found, fields, headers)
    if recipe.sources:
        _drop_repeated_sets(found, headers)
    for case in found.cases:
        errors = (headers[key] for key in _keys(found, case))
        found.problems += [(case, str(error)) for error in errors if isinstance(error, SourceError)]
    sources = {key: own for key, own in headers.items() if isinstance(own, Source)}
    _divide(found, sources)
    spoiled, cases = {case for case, _ in found.problems}, {}
    for case, files in found.cases.items():
        if None not in spoiled and case not in spoiled:
            try:
                member = found.members.get(case, "")
                cases[case] = parts_of(
                    files, member, fields, lambda *key: sources[key], recipe.settings
                )
            except SourceError as error:
                found.problems.append((case, str(error)))
    found.warnings += _unused_options(cases, fields, recipe)
    return cases


def _keys(found: Findings, case: str) -> Iterator[Key]:
    files = found.cases[case]
    return ((name, path) for name in found.roles for _, path in files.get(name, ()) if path)


def _drop_folders_without_images(found: Findings, headers: Mapping[Key, Header]) -> None:
    """A search of a tree passes over reports, localisers and the series that were not asked for."""
    empty = {}
    for case in found.cases:
        for key in _keys(found, case):
            if isinstance(headers[key], NoImageError) and key[1] in found.searched:
                empty[case] = str(headers[key])
                found.passed_over.add(key[1])
    if len(empty) < len(found.cases):
        found.cases = {case: files for case, files in found.cases.items() if case not in empty}
        found.problems = [problem for problem in found.problems if problem[0] not in empty]
        found.notes += [f"Passed over: {reason}" for reason in empty.values()]


def _drop_missing_fields(found: Findings, fields: Fields, headers: Mapping[Key, Header]) -> None:
    """A folder or a file may be there and lack the field: all that it holds is the image, say."""
    for case, files in found.cases.items() if len(fields) > 1 else ():
        images = [headers[key] for key in _keys(found, case) if not fields[key[0]].hints.is_label]
        for name, path in list(_keys(found, case)):
            own, plan = headers[name, path], fields[name]
            is_image = plan.hints.is_label and any(_is_same(own, image) for image in images)
            if plan.is_optional and (is_image or isinstance(own, NoImageError)):
                files[name] = [pair for pair in files[name] if pair[1] != path]
            elif is_image:
                problem = (
                    f"{path} gives {name} nothing but the image itself. Add its SEG or RTSTRUCT, "
                    f"name its array with --array {name}:NAME, or give --optional {name}."
                )
                found.problems.append((case, problem))


def _is_same(label: Header, image: Header) -> bool:
    if not isinstance(label, Source) or not isinstance(image, Source):
        return False
    if label.series and image.series:
        all_series = (label.members or {"": label}).values()
        return any(set(own.files) & set(image.files) for own in all_series)
    return label.path == image.path and bool(set(label.arrays) & set(image.arrays))


def _drop_repeated_sets(found: Findings, headers: Mapping[Key, Header]) -> None:
    """Each file of an OME-TIFF set stands for the whole image."""
    seen: dict[frozenset[str], str] = {}
    for case in list(found.cases):
        source = headers.get(next(_keys(found, case), ("", "")))
        if isinstance(source, Source) and source.files:
            first = seen.setdefault(frozenset((source.path, *source.files)), case)
            if first != case:
                del found.cases[case]
                found.notes.append(f"Passed over {source.path}, which is a part of {first!r}.")


def _divide(found: Findings, sources: Mapping[Key, Source]) -> None:
    """A case whose first file has members becomes one case for each."""
    spoiled, cases = {case for case, _ in found.problems}, {}
    for case, files in found.cases.items():
        first = None if case in spoiled else sources.get(next(_keys(found, case), ("", "")))
        if first is None or first.members is None:
            cases[case] = files
            continue
        for member in first.members:
            name = f"{case}/{member}"
            if name in found.cases:
                found.problems.append((name, f"Two cases are called {name!r}. Rename a folder."))
            cases[name], found.members[name] = files, member
            found.attrs[name] = found.attrs.get(case, {})
            if case in found.keypoint_files:
                found.keypoint_files[name] = found.keypoint_files[case]
    found.cases = cases


def _unused_options(cases: Mapping[str, Parts], fields: Fields, recipe: Recipe) -> Iterator[str]:
    """One that no file has a use for; or no file of the field that it names."""
    for option in _REPORTED if cases else ():
        given = recipe.value(option)
        if given is None or (option == "array" and recipe.keypoints):
            continue
        sources = {name: [s for parts in cases.values() for _, s in parts[name]] for name in fields}
        texts = given if option in ("array", "case_axis", "series") else None
        named = [[n] for n in fields if for_field(texts, n, list(fields), is_usual=False)]
        told = [
            name for name in fields if getattr(fields[name].hints, option, True) not in (None, ())
        ]
        for names in [*named, told]:
            own = [source for name in names for source in sources[name]]
            if own and all(option in source.ignored for source in own):
                yield f"{flag(option)} has no effect on {own[0].path} and its like. Drop it."
                break
