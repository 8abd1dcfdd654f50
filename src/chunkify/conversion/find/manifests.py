"""The cases of a manifest: a table with a row for each case, and columns of paths."""

import os
from collections.abc import Sequence

from chunkify.conversion.find.attrs import attrs_by_row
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
    columns_of = {
        name: [*map(str.strip, text.split(","))] for name, text in request.patterns.items()
    }
    columns = [column for listed in columns_of.values() for column in listed]
    columns += [request.keypoints] if request.keypoints else []
    table = read_table(manifest, [*columns, *filter(None, [request.case_column])], search.note)
    paths = {column: [_cell_path(table, cell) for cell in table.text(column)] for column in columns}
    case_column = request.case_column or table.find("case")
    first_paths = [next(filter(None, row), "") for row in zip(*paths.values(), strict=True)]
    is_optional = next(iter(spec.fields.values())).optional
    search.are_named = bool(case_column)
    for name, listed in columns_of.items():
        channels = chosen_channels(name, spec.fields[name], listed if len(listed) > 1 else ())
        if channels != spec.fields[name].channels:
            search.channels[name] = channels
    named_by = first_paths if is_optional else paths[columns[0]]
    names = table.text(case_column) if case_column else names_from(named_by)
    names = [composed(without_secrets(name)) for name in names]
    unused = _columns_of_paths(table, columns) if case_column else []
    if unused:
        search.note(f"{listing(unused)} of {manifest} holds paths, and is kept as no attr.")
    attrs = attrs_by_row(table, [*columns, *unused, *filter(None, [case_column])])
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
            for name, listed in columns_of.items()
        }
        if request.keypoints:
            search.keypoint_files[case] = paths[request.keypoints][row]
        for name in (name for name, rules in spec.fields.items() if rules.optional):
            filled = [pair for pair in search.cases[case][name] if pair[1]]
            if not filled or spec.fields[name].is_label:
                search.cases[case][name] = filled
        needed = [
            key or columns_of[name][0]
            for name, pairs in search.cases[case].items()
            for key, _ in pairs
        ]
        empty = [column for column in columns if not paths[column][row]]
        empty = [column for column in empty if column in (*needed, request.keypoints)]
        for column in empty:
            where = f"{manifest}, line {table.lines[row]}"
            search.refuse(case, f"{where}: {column} is empty. Fill it in, or use --skip-bad.")


def _columns_of_paths(table: Table, used: Sequence[str]) -> list[str]:
    """Return the unused columns that hold paths. Those may name a patient, so are no attrs."""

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
