"""Cases and their attrs from CSV tables."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from chunkify.conversion.diagnostics import Diagnostic, error, note, warning
from chunkify.conversion.find.channels import chosen_channels
from chunkify.conversion.find.findings import Search
from chunkify.conversion.find.patterns import composed
from chunkify.conversion.options.request import Request
from chunkify.errors import listing, without_secrets
from chunkify.files.tables import Table, read_table
from chunkify.files.urls import is_url, name_of
from chunkify.sources.readers import has_source_suffix, stem
from chunkify.spec.rules import StoreSpec


def from_manifest(search: Search, request: Request, spec: StoreSpec, manifest: str) -> None:
    specs = {name: [*map(str.strip, text.split(","))] for name, text in request.patterns.items()}
    columns = [column for listed in specs.values() for column in listed]
    columns += [request.keypoints] if request.keypoints else []
    table = read_table(manifest, [*columns, *filter(None, [request.case_column])], search.note)
    paths = {column: [_cell_path(table, cell) for cell in table.text(column)] for column in columns}
    case_column = request.case_column or table.find("case")
    first_paths = [next(filter(None, row), "") for row in zip(*paths.values(), strict=True)]
    is_optional = next(iter(spec.fields.values())).optional
    search.are_named = bool(case_column)
    for name, listed in specs.items():
        channels = chosen_channels(name, spec.fields[name], listed if len(listed) > 1 else ())
        if channels != spec.fields[name].channels:
            search.channels[name] = channels
    named_by = first_paths if is_optional else paths[columns[0]]
    names = table.text(case_column) if case_column else names_from(named_by)
    names = [composed(without_secrets(name)) for name in names]
    unused = _columns_of_paths(table, columns) if case_column else []
    if unused:
        search.note(f"{listing(unused)} of {manifest} holds paths, and is kept as no attr.")
    attrs = _attrs(table, [*columns, *unused, *filter(None, [case_column])])
    lines_of: dict[str, list[int]] = {}
    for name, line in zip(names, table.lines, strict=True):
        lines_of.setdefault(name, []).append(line)
    for name, case_lines in lines_of.items():
        if len(case_lines) > 1 or not name:
            lines = listing(case_lines)
            what = f"all name the case {name!r}" if name else "the case has no name"
            search.refuse(
                name,
                f"{manifest}, line {lines}: {what}. Give each row its own name, with "
                "--case-column.",
            )
    for row, case in enumerate(names):
        search.attrs[case] = attrs[row]
        search.cases[case] = {
            name: [(column if len(listed) > 1 else "", paths[column][row]) for column in listed]
            for name, listed in specs.items()
        }
        if request.keypoints:
            search.keypoint_files[case] = paths[request.keypoints][row]
        for name in (name for name, rules in spec.fields.items() if rules.optional):
            filled = [pair for pair in search.cases[case][name] if pair[1]]
            if not filled or spec.fields[name].is_label:
                search.cases[case][name] = filled
        needed = [
            key or specs[name][0] for name, pairs in search.cases[case].items() for key, _ in pairs
        ]
        empty = [column for column in columns if not paths[column][row]]
        empty = [column for column in empty if column in (*needed, request.keypoints)]
        for column in empty:
            where = f"{manifest}, line {table.lines[row]}"
            search.refuse(case, f"{where}: {column} is empty. Fill it in, or use --skip-bad.")


def _columns_of_paths(table: Table, used: Sequence[str]) -> list[str]:
    """Return the other columns that name files, which might tell a patient's name too."""

    def folders(column: str) -> set[str]:
        return {os.path.dirname(cell.replace("\\", "/")) for cell in table.text(column)} - {""}

    known = set().union(*map(folders, used))
    taken = set(map(table.find, used))
    return [
        column
        for column in table.columns
        if column not in taken
        if any("/" in cell and has_source_suffix(cell) for cell in table.text(column))
        or known & folders(column)
    ]


def _cell_path(table: Table, cell: str) -> str:
    folder = os.path.dirname(table.path)
    if cell and ("://" in cell or is_url(folder)):
        return name_of(cell if "://" in cell else cell.replace("\\", "/"), folder)
    spellings = [os.path.join(folder, text) for text in (cell.replace("\\", "/"), cell)]
    path = next(
        (p for p in (*spellings, composed(spellings[0])) if os.path.lexists(p)), spellings[0]
    )
    return os.path.normpath(path) if cell else ""


def names_from(paths: list[str]) -> list[str]:
    """Name cases by their files; or, where those repeat, by their folders; or else by both."""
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
            without_secrets(str(value)) if "://" in str(value) else value for value in list(values)
        )
    return [
        {name: values[row] for name, values in columns.items()} for row in range(len(table.rows))
    ]


def cases_named(names: Collection[str], cells: list[str]) -> Iterator[str | None]:
    """Yield the case that each cell stands for, by its name or by its file's."""
    ends = Counter(name.rpartition("/")[2] for name in names)
    cases = {end: name for name in names if ends[end := name.rpartition("/")[2]] == 1}
    exact = {name: name for name in names}
    cases |= exact
    for cell in cells:
        text = composed(cell).replace("\\", "/")
        folders = stem(text).split("/")
        spellings = (text, *("/".join(folders[at:]) for at in range(len(folders))))
        # Only a bare file name may stand for a case in a subfolder.
        known = cases if len(folders) == 1 else exact
        yield next((cases[name] for name in spellings if name in known), None)


def read_attrs(
    paths: Sequence[str], names: Collection[str], case_column: str | None
) -> tuple[dict[str, dict[str, Any]], list[Diagnostic]]:
    """Return each case's attrs from all the tables, which must agree where they share a column."""
    attrs: dict[str, dict[str, Any]] = {}
    diagnostics: list[Diagnostic] = []
    for path in paths:
        for case, row in _rows_by_case(path, names, case_column, diagnostics).items():
            known = attrs.setdefault(case, {})
            row = {
                key: value for key, value in row.items() if value is not None or key not in known
            }
            if clashes := [key for key in row if known.get(key) not in (None, row[key])]:
                problem = (
                    f"{path} gives case {case!r} another {clashes[0]!r} than an earlier table "
                    "does. Correct one, or rename the column."
                )
                diagnostics.append(error(case, problem))
            known |= row
    return attrs, diagnostics


def _rows_by_case(
    path: str, names: Collection[str], case_column: str | None, diagnostics: list[Diagnostic]
) -> dict[str, dict[str, Any]]:
    wanted = [case_column] if case_column else []
    table = read_table(path, wanted, lambda text: diagnostics.append(note(text)))
    column = case_column or table.find("case") or table.columns[0]
    rows: dict[str, dict[str, Any]] = {}
    cases = list(cases_named(names, table.text(column))) or [None]
    # A first row that names no case may hold units, which would make text of all the numbers.
    body = table.some(range(cases[0] is None, len(cases)))
    cases = cases[len(cases) - len(body.rows) :]
    for case, line, attrs in zip(cases, body.lines, _attrs(body, [column]), strict=True):
        if case is not None and rows.setdefault(case, attrs) != attrs:
            problem = f"{path}, line {line}: a second row for case {case!r}. Remove one."
            diagnostics.append(error(case, problem))
    if names and not rows:
        problem = (
            f"No row of {path} names a case: its column {column!r} has "
            f"{listing(table.text(column), 3)}, and the cases are {listing(names, 3)}. Write those "
            "names in it, or choose another column with --case-column."
        )
        diagnostics.append(error(None, problem))
    elif missing := [case for case in names if case not in rows]:
        diagnostics.append(
            warning(f"{path} has no row for {listing(missing)}, so their attrs are empty.")
        )
    return rows
