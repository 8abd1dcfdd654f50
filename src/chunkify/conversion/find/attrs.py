"""The attrs of cases: read them from tables, and join new ones with old ones."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from chunkify.conversion.diagnostics import Diagnostic, error, note, warning
from chunkify.conversion.find.patterns import composed
from chunkify.errors import listing, without_secrets
from chunkify.files.tables import Table, read_table
from chunkify.sources.readers import stem
from chunkify.store.splits import FOLD, SIDES


def attrs_by_row(table: Table, used: list[str]) -> list[dict[str, Any]]:
    """Return each row's values in the columns that are not `used` for something else."""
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
    for case, line, attrs in zip(cases, body.lines, attrs_by_row(body, [column]), strict=True):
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


def overlaid(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Join a case's attrs. A new fold or new sides replace both of the old ones."""
    outdated = (FOLD, SIDES) if FOLD in new or SIDES in new else ()
    return {name: value for name, value in old.items() if name not in outdated} | dict(new)
