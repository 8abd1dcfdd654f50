"""Cases and their attrs from CSV tables."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from chunkify.conversion.find.findings import Findings
from chunkify.conversion.find.patterns import composed
from chunkify.conversion.options.declarations import Recipe
from chunkify.errors import listing, without_secrets
from chunkify.files.tables import Table, read_table
from chunkify.files.urls import is_url, name_of
from chunkify.sources.readers import stem


def from_manifest(found: Findings, recipe: Recipe, manifest: str) -> None:
    specs = {name: [c.strip() for c in spec.split(",")] for name, spec in recipe.patterns.items()}
    columns = [column for own in specs.values() for column in own]
    columns += [recipe.keypoints] if recipe.keypoints else []
    table = read_table(
        manifest, [*columns, *filter(None, [recipe.case_column])], found.notes.append
    )
    paths = {column: [_cell_path(table, cell) for cell in table.text(column)] for column in columns}
    case_column = recipe.case_column or table.find("case")
    first_paths = [next(filter(None, row), "") for row in zip(*paths.values(), strict=True)]
    is_optional = next(iter(specs)) in (recipe.settings.optional or ())
    named_by = first_paths if is_optional else paths[columns[0]]
    names = table.text(case_column) if case_column else _names_from(named_by)
    names = [composed(without_secrets(name)) for name in names]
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
        if recipe.keypoints:
            found.keypoint_files[case] = paths[recipe.keypoints][row]
        for name in recipe.settings.optional or ():
            filled = [pair for pair in found.cases[case][name] if pair[1]]
            if not filled or found.roles[name].holds_classes:
                found.cases[case][name] = filled
        needed = [
            key or specs[name][0] for name, pairs in found.cases[case].items() for key, _ in pairs
        ]
        empty = [column for column in columns if not paths[column][row]]
        empty = [column for column in empty if column in (*needed, recipe.keypoints)]
        for column in empty:
            where = f"{manifest}, line {table.lines[row]}"
            found.problems.append(
                (case, f"{where}: {column} is empty. Fill it in, or use --skip-bad.")
            )


def _cell_path(table: Table, cell: str) -> str:
    folder = os.path.dirname(table.path)
    if cell and ("://" in cell or is_url(folder)):
        return name_of(cell if "://" in cell else cell.replace("\\", "/"), folder)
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
    for values in columns.values():  # A column that is not used may hold signed URLs too.
        values[:] = (
            without_secrets(str(own)) if "://" in str(own) else own for own in list(values)
        )
    return [
        {name: values[row] for name, values in columns.items()} for row in range(len(table.rows))
    ]


def cases_named(found: Findings, cells: list[str]) -> Iterator[str | None]:
    """The case that each cell stands for, by its name or by its file's."""
    ends = Counter(name.rpartition("/")[2] for name in found.cases)
    cases = {end: name for name in found.cases if ends[end := name.rpartition("/")[2]] == 1}
    cases |= {name: name for name in found.cases}
    for cell in cells:
        text = composed(cell).replace("\\", "/")
        folders = stem(text).split("/")
        spellings = (text, *("/".join(folders[at:]) for at in range(len(folders))))
        # Only a bare file name may stand for a case in a subfolder.
        known = cases if len(folders) == 1 else found.cases
        yield next((cases[name] for name in spellings if name in known), None)


def add_attrs(found: Findings, path: str, case_column: str | None) -> None:
    table = read_table(path, [case_column] if case_column else [], found.notes.append)
    column = case_column or table.find("case") or table.columns[0]
    rows: dict[str, dict[str, Any]] = {}
    cases = cases_named(found, table.text(column))
    for case, line, attrs in zip(cases, table.lines, _attrs(table, [column]), strict=True):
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
