"""What a batch says of each window's case: its attrs, and which fields it has."""

from collections.abc import Collection, Sequence

import numpy as np

from chunkify.errors import UsageError, shown, warn
from chunkify.files.columns import Targets, as_targets, is_empty, odd_row
from chunkify.store.format.index import Index


def batch_attrs(
    index: Index, cases: np.ndarray, wanted: bool | str | Sequence[str], taken: Collection[str]
) -> dict[str, Targets]:
    """Return attrs for all of the store's cases, so that text has one number in every view.

    `cases` are the view's, and `taken` the keys that a batch already has.
    """
    if isinstance(wanted, bool):
        columns = _numeric_columns(index, cases) if wanted else {}
    else:
        names = [wanted] if isinstance(wanted, str) else wanted
        columns = {name: index.attr_values(np.arange(len(index)), name) for name in names}
    found = {}
    for name, cells in columns.items():
        if name in taken:
            raise UsageError(
                f"The attr {name!r} has the name of a sample's key. Rename its column, or name "
                "the other attrs in attrs=."
            )
        found[name] = _as_numbers(index, name, cells)
        lacking = np.intersect1d(found[name].empty_rows, cases).astype(int)
        if len(lacking):
            raise UsageError(
                f"The attr {name!r} is empty for {index.describe(lacking)}. Fill it in, or "
                "select other cases."
            )
    return found


def presence(index: Index) -> tuple[list[str], np.ndarray]:
    """Return the names of the fields and of optional labels' classes, and which each case has."""
    rules = index.history.spec.stored_fields
    fields = list(rules)
    optional = [field for field in rules if rules[field].optional]
    classes = [(field, name) for field in optional for name in rules[field].class_numbers or ()]
    rows = [
        [
            *(bool(provenance.files[field]) for field in fields),
            *(name in provenance.segments.get(field, ()) for field, name in classes),
        ]
        for provenance in map(index.provenance, range(len(index)))
    ]
    return [*fields, *(f"{field}:{name}" for field, name in classes)], np.array(rows, bool)


def _as_numbers(index: Index, name: str, cells: list[object]) -> Targets:
    def describe(case: int) -> str:
        return f"The attr {name!r} of {index.describe([case])}"

    return as_targets(cells, describe, index.history.spec.vocabularies.get(name, ()), is_attr=True)


def _numeric_columns(index: Index, cases: np.ndarray) -> dict[str, list[object]]:
    """Return the attrs that are numbers throughout the store. One that nearly is gets a warning."""
    rows = [index.attrs(case) for case in range(len(index))]
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [row.get(name) for row in rows]
        left_out = "so attrs=True leaves it out. Write a number there, or name the attrs you need."
        if any(isinstance(cell, str) for cell in cells):
            case = odd_row(cells)
            if case is not None:
                cell = shown(cells[case])
                warn(f"The attr {name!r} of {index.describe([case])} is {cell}, {left_out}")
        elif not all(map(is_empty, cells)):
            lacking = [case for case in cases.tolist() if is_empty(cells[case])]
            if lacking:
                warn(f"The attr {name!r} is empty for {index.describe(lacking)}, {left_out}")
            else:
                columns[name] = cells
    return columns
