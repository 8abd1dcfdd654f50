"""CSV files as spreadsheets save them."""

import codecs
import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chunkify.errors import SourceError, bullets, suggestion

Value = str | int | float | None
_Rows = list[tuple[int, list[str]]]

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_CODE = re.compile(r"[+-]?0\d.*|\d{16,}")  # Identifiers, which a number would change.
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class Table:
    """A header and rows of text. `lines` holds each row's line in the file, for messages."""

    path: Path
    columns: list[str]
    rows: list[list[str]]
    lines: list[int]

    def find(self, column: str) -> str | None:
        """A column's name as the file spells it."""
        matches = (name for name in self.columns if _fold(name) == _fold(column))
        return column if column in self.columns else next(matches, None)

    def text(self, column: str) -> list[str]:
        found = self.find(column)
        if found is None:
            hint = suggestion(column, self.columns)
            raise SourceError(f"{self.path} has no column {column!r}. {hint}")
        at = self.columns.index(found)
        return [row[at] for row in self.rows]

    def numbers(self, column: str) -> list[float]:
        """A column in which every cell must be a number."""
        cells = self.text(column)
        problems = [
            f"{self.path}, line {line}: {column} is {cell!r}. Write a plain number there."
            for cell, line in zip(cells, self.lines, strict=True)
            if not _NUMBER.fullmatch(cell)
        ]
        if problems:
            raise SourceError(bullets(problems))
        return self._decimals(column, cells)

    def values(self, column: str) -> list[Value]:
        """A column as numbers if all its cells are, else as text. Empty cells are None."""
        cells = self.text(column)
        given = [cell for cell in cells if cell.lower() not in _MISSING]
        if not given or not all(_NUMBER.fullmatch(c) and not _CODE.fullmatch(c) for c in given):
            return [cell or None for cell in cells]
        whole = all(cell.lstrip("+-").isdigit() for cell in given)
        numbers = iter(map(int, given) if whole else self._decimals(column, given))
        return [None if cell.lower() in _MISSING else next(numbers) for cell in cells]

    def _decimals(self, column: str, cells: list[str]) -> list[float]:
        commas = [cell for cell in cells if "," in cell]
        grouped = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
        if commas and (grouped or any("." in cell for cell in cells)):
            raise SourceError(
                f"{self.path}: {commas[0]!r} in column {column!r} may hold a decimal comma or a "
                "thousands separator. Save the column with decimal points and no separators."
            )
        return [float(cell.replace(",", ".")) for cell in cells]


def as_targets(values: Iterable[object]) -> tuple[np.ndarray, list[str], list[int]]:
    """A column as int64 or float32, the vocabulary that numbers its text, and its empty rows."""
    cells = values.tolist() if isinstance(values, np.ndarray) else list(values)
    empty = [row for row, cell in enumerate(cells) if cell is None or cell != cell]
    if any(isinstance(cell, str) for cell in cells):
        vocabulary = sorted({str(cell) for cell in cells if cell is not None and cell == cell})
        numbers = {word: number for number, word in enumerate(vocabulary)}
        return np.array([numbers.get(str(cell), -1) for cell in cells], np.int64), vocabulary, empty
    array = np.array([0 if cell is None else cell for cell in cells])
    return array.astype(np.float32 if array.dtype.kind == "f" else np.int64), [], empty


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file in UTF-8, UTF-16 or the Windows code page, with or without a BOM."""
    try:
        raw = Path(path).read_bytes()
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if utf16 else ("utf-8-sig", "cp1252"):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.rstrip("\x1a")
    raise SourceError(f"{path} is not a text file. Save it as text (CSV for a table) in UTF-8.")


def read_table(path: str | os.PathLike[str], wanted: Sequence[str]) -> Table:
    """Read a table whose header is the first row that names the `wanted` columns."""
    text = read_text(path)
    keys = {_fold(name) for name in wanted}
    _, rows = max((_from_header(_rows(path, text, d), keys) for d in ",;\t|"), key=lambda n: n[0])
    if len(rows) < 2:
        raise SourceError(f"{path} has no rows under a header. Add one row for each item.")
    (_, header), *body = rows
    named = [at for at, name in enumerate(header) if name]
    columns = [header[at] for at in named]
    problems = [
        f"{path} has {count} columns named {name!r}. Rename all but one."
        for name, count in Counter(columns).items()
        if count > 1
    ]
    problems += [
        f"{path}, line {line}: more cells than the header has. Quote cells that hold a separator."
        for line, cells in body
        if any(cells[named[-1] + 1 :])
    ]
    body = [(line, cells) for line, cells in body if cells != header]
    padded = [cells + [""] * len(header) for _, cells in body]
    table = Table(
        Path(path), columns, [[row[at] for at in named] for row in padded], [n for n, _ in body]
    )
    for name in wanted:
        table.text(name)
    if problems:
        raise SourceError(bullets(problems))
    return table


def _from_header(rows: _Rows, keys: set[str]) -> tuple[tuple[int, int], _Rows]:
    """The rows from the likeliest header on, scored by its wanted columns and its width."""
    best, first = (-1, 0), 0
    for at, (_, cells) in enumerate(rows[:30]):
        score = len(keys & set(map(_fold, cells))), sum(map(bool, cells))
        if score > best and (score[0] > best[0] or best[1] < 2):
            best, first = score, at
    return best, rows[first:]


def _rows(path: object, text: str, delimiter: str) -> _Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise SourceError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return [(line, cells) for line, cells in rows if any(cells)]


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
