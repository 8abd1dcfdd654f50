"""Find the files of each case, from folders, patterns or a manifest. No file is opened here."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chunkify.conversion.patterns import Pattern, composed, natural, visible
from chunkify.conversion.recipe import Recipe
from chunkify.errors import SourceError, UsageError, advice_for, listing, suggestion
from chunkify.sources.dicom_files import is_dicom
from chunkify.sources.formats import has_source_suffix, is_clutter, stem
from chunkify.tables import Table, read_table

Files = dict[str, list[tuple[str, str]]]
"""For each field, its paths, each with the channel or class that it stands for, or else ''."""


@dataclass
class Findings:
    """The cases that were found, and all that is wrong with them."""

    roles: dict[str, Any]
    cases: dict[str, Files] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[tuple[str | None, str]] = field(default_factory=list)
    """Each with the case that it spoils, or None if it spoils the whole run."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    _paths: dict[tuple[str, str, str], str] = field(default_factory=dict)
    """The path that was added for each case, field and key."""

    def add(self, case: str, name: str, key: str, path: str) -> None:
        other = self._paths.get((case, name, key))
        if other is None:
            self._paths[case, name, key] = path
            self.cases.setdefault(case, {}).setdefault(name, []).append((key, path))
        elif other != path:
            problem = (
                f"Two files are both the {f'{name} {key}'.strip()} of case {case!r}: {other} and "
                f"{path}. Rename one, or tell them apart with {{case}} or {{channel}} in the "
                "pattern."
            )
            self.problems.append((case, problem))


def discover(recipe: Recipe, channels: Mapping[str, Sequence[str]]) -> Findings:
    """`channels` are those that were chosen, for each image field."""
    found = Findings(
        dict.fromkeys(recipe.image_fields, "image") | dict.fromkeys(recipe.label, "label")
    )
    try:
        if recipe.manifest:
            _from_manifest(found, recipe, recipe.manifest)
        else:
            _from_patterns(found, recipe, channels)
    except OSError as error:
        raise SourceError(
            f"Cannot list {error.filename}: {error.strerror}. "
            + advice_for(error, "Check its permissions.")
        ) from error
    if recipe.attrs:
        _add_attrs(found, recipe.attrs, recipe.case_column)
    return found


def _from_patterns(found: Findings, recipe: Recipe, channels: Mapping[str, Sequence[str]]) -> None:
    patterns = {name: Pattern.parse(text) for name, text in (recipe.image | recipe.label).items()}
    hits = {name: dict(pattern.matches()) for name, pattern in patterns.items()}
    for name, pattern in patterns.items():
        wrong = "channel" if name in recipe.label else "class"
        if wrong in pattern.placeholders:
            raise UsageError(
                f"{pattern.text} has {{{wrong}}}. An image stacks files with {{channel}}, and a "
                "label merges them with {class}."
            )
    _settle_double_matches(recipe, patterns, hits)
    labels = {path for name in recipe.label for path in hits[name]}
    for source in recipe.sources:
        cases = [(name, path) for name, path in _loose_cases(found, source) if path not in labels]
        if not cases:
            found.problems.append((None, Pattern.parse(source).nothing_found()))
        for name, path in cases:
            found.add(composed(name), "image", "", path)
    # A pattern without {case} is shared by the cases that the others find, or makes the only one.
    for name in sorted(patterns, key=lambda name: "case" not in patterns[name].placeholders):
        if not hits[name]:
            found.problems.append((None, patterns[name].nothing_found()))
        for path, values in hits[name].items():
            cases_of = [values["case"]] if "case" in values else list(found.cases)
            for case in cases_of or [_only_name(patterns[name], path)]:
                found.add(case, name, values.get("channel") or values.get("class") or "", path)
    found.cases = dict(sorted(found.cases.items(), key=lambda item: natural(item[0])))
    for name in found.roles:
        if name not in patterns or hits[name]:
            _check_field(found, name, patterns.get(name), channels.get(name))


def _settle_double_matches(
    recipe: Recipe, patterns: dict[str, Pattern], hits: dict[str, dict[str, dict[str, str]]]
) -> None:
    """A file that both match is the label's, unless the image's pattern is the more exact."""
    for image in recipe.image:
        for label in recipe.label:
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


def _loose_cases(found: Findings, source: str) -> Iterator[tuple[str, str]]:
    pattern = Pattern.parse(source)
    if pattern.placeholders:
        raise UsageError(f"{source} has a placeholder. Give it as --image '{source}'.")
    for path, _ in pattern.matches():
        name = os.path.relpath(path, pattern.folder).replace(os.sep, "/")
        if os.path.isdir(path):
            yield from _folder_cases(found, path, "" if pattern.is_literal else f"{name}/")
        elif not is_clutter(os.path.basename(path)) or path.endswith(".hdr"):
            yield stem(name), path


def _folder_cases(found: Findings, folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    series = False
    for name in visible(folder):
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            if not os.path.realpath(folder + os.sep).startswith(
                os.path.realpath(path) + os.sep
            ) and not os.path.samefile(folder, path):
                yield from _folder_cases(found, path, f"{prefix}{name}/")
        elif has_source_suffix(name):
            yield prefix + stem(name), path
        elif not is_clutter(name) and not series:
            if series := is_dicom(path):
                yield prefix.rstrip("/") or os.path.basename(folder), folder
            else:
                found.notes.append(f"Passed over {path}. To convert it, name it or use a pattern.")


def _check_field(
    found: Findings, name: str, pattern: Pattern | None, channels: Sequence[str] | None
) -> None:
    """Put each case's files in order, and report those that are missing."""
    keys = sorted(
        {key for files in found.cases.values() for key, _ in files.get(name, [])}, key=natural
    )
    is_label = found.roles[name] == "label"
    if channels and not is_label and any(keys) and set(channels) & set(keys):
        known = set(keys)
        for missing in [channel for channel in channels if channel not in known][:20]:
            found.problems.append(
                (None, f"No file is the channel {missing!r}. {suggestion(missing, keys)}")
            )
        keys = [channel for channel in channels if channel in known]
    for case, files in found.cases.items():
        own = dict(files.get(name, []))
        missing_keys = [key for key in keys if key not in own]
        if not own and keys:
            partner = next(pairs[0][1] for pairs in files.values() if pairs)
            where = (
                f"{pattern.fill(case=case)} is missing" if pattern else "no source has that name"
            )
            problem = (
                f"{partner} has no {name}: {where}. Add it, or leave the case out with --skip-bad."
            )
            found.problems.append((case, problem))
        elif missing_keys and is_label:
            found.warnings.append(
                f"Case {case!r} has no mask for {listing(missing_keys)}, so none is labelled there."
            )
        elif missing_keys and pattern:
            paths = listing(pattern.fill(case=case, channel=key) for key in missing_keys)
            problem = f"Case {case!r} lacks {paths}. Add it, or choose channels with --channels."
            found.problems.append((case, problem))
        files[name] = [(key, own[key]) for key in keys if key in own]


def _from_manifest(found: Findings, recipe: Recipe, manifest: str) -> None:
    specs = {
        name: [c.strip() for c in spec.split(",")]
        for name, spec in (recipe.image | recipe.label).items()
    }
    columns = [column for own in specs.values() for column in own]
    table = read_table(
        manifest, [*columns, *filter(None, [recipe.case_column])], found.notes.append
    )
    paths = {column: [_cell_path(table, cell) for cell in table.text(column)] for column in columns}
    case_column = recipe.case_column or table.find("case")
    names = table.text(case_column) if case_column else _names_from(paths[columns[0]])
    names = [composed(name) for name in names]
    attrs = _attrs(table, [*columns, *filter(None, [case_column])])
    lines_of: dict[str, list[int]] = {}
    for name, line in zip(names, table.lines, strict=True):
        lines_of.setdefault(name, []).append(line)
    for name, own_lines in lines_of.items():
        if len(own_lines) > 1 or not name:
            lines = listing(own_lines)
            what = f"all name the case {name!r}" if name else "the case has no name"
            found.problems.append(
                (
                    name,
                    f"{manifest}, line {lines}: {what}. Give each row its own name, with "
                    "--case-column.",
                )
            )
    for row, case in enumerate(names):
        found.attrs[case] = attrs[row]
        found.cases[case] = {
            name: [(column if len(own) > 1 else "", paths[column][row]) for column in own]
            for name, own in specs.items()
        }
        for column in (column for column in columns if not paths[column][row]):
            where = f"{manifest}, line {table.lines[row]}"
            found.problems.append(
                (case, f"{where}: {column} is empty. Fill it in, or use --skip-bad.")
            )


def _cell_path(table: Table, cell: str) -> str:
    folder = os.path.dirname(table.path)
    spellings = [os.path.join(folder, text) for text in (cell.replace("\\", "/"), cell)]
    path = next(
        (p for p in (*spellings, composed(spellings[0])) if os.path.lexists(p)), spellings[0]
    )
    return os.path.normpath(path) if cell else ""


def _names_from(paths: list[str]) -> list[str]:
    """The files' names; or, where those repeat, their folders'; or else both."""
    stems = [stem(os.path.basename(path)) for path in paths]
    folders = [os.path.basename(os.path.dirname(path)) for path in paths]
    distinct = len(set(paths))
    for names in (stems, folders):
        if len(set(names)) == distinct:
            return names
    return [f"{folder}/{name}" for folder, name in zip(folders, stems, strict=True)]


def _attrs(table: Table, used: list[str]) -> list[dict[str, Any]]:
    taken = {table.find(column) for column in used}
    columns = {name: table.values(name) for name in table.columns if name not in taken}
    return [
        {name: values[row] for name, values in columns.items()} for row in range(len(table.rows))
    ]


def _add_attrs(found: Findings, path: str, case_column: str | None) -> None:
    table = read_table(path, [case_column] if case_column else [], found.notes.append)
    column = case_column or table.find("case") or table.columns[0]
    rows: dict[str, dict[str, Any]] = {}
    ends = Counter(name.rpartition("/")[2] for name in found.cases)
    cases = {end: name for name in found.cases if ends[end := name.rpartition("/")[2]] == 1}
    cases |= {name: name for name in found.cases}
    for cell, line, attrs in zip(
        table.text(column), table.lines, _attrs(table, [column]), strict=True
    ):
        text = composed(cell).replace("\\", "/")
        folders = stem(text).split("/")
        spellings = (text, *("/".join(folders[at:]) for at in range(len(folders))))
        # Only a bare file name may stand for a case in a subfolder.
        known = cases if len(folders) == 1 else found.cases
        case = next((cases[name] for name in spellings if name in known), None)
        if case is not None and rows.setdefault(case, attrs) != attrs:
            found.problems.append(
                (case, f"{path}, line {line}: a second row for case {case!r}. Remove one.")
            )
    if found.cases and not rows:
        found.problems.append(
            (
                None,
                f"No row of {path} names a case: its column {column!r} has "
                f"{listing(table.text(column), 3)}, and the cases are {listing(found.cases, 3)}. "
                "Write those names in it, or choose another column with --case-column.",
            )
        )
    elif missing := [case for case in found.cases if case not in rows]:
        found.warnings.append(
            f"{path} has no row for {listing(missing)}, so their attrs are empty."
        )
    for case, attrs in rows.items():
        found.attrs[case] = found.attrs.get(case, {}) | attrs
