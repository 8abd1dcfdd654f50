"""Read CSV files as spreadsheets save them."""

import contextlib
import csv
import functools
import io
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chunkify.errors import SourceError, bullets, suggestion
from chunkify.files.text import Note, print_note, read_text

_Value = str | int | float | None

_MOST_COLUMNS = 100_000
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_IDENTIFIER = re.compile(r"[+-]?(0\d.*|\d{16,})")  # Identifiers, which a number would change.
_BARE_EXPONENT = re.compile(r"\d+E\d+")  # Spreadsheets write 2.00E+05, and people 2e5.
_IN_THOUSANDS = {
    decimal: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{decimal}]\d+)?")
    for decimal, group in (",.", ".,")
}
"""By the decimal mark, a number that has the other mark between its thousands."""
_SPACED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?")
_TOTAL = re.compile(r"(grand )?totals?|totale|totaal|summe?|gesamt(summe|ergebnis)?|ergebnis")
_SEPARATORS = ",;\t|"
_HEADER_ROWS = 30  # How far down a header may stand.


class _Row(NamedTuple):
    line: int
    cells: list[str]
    text: list[str]
    """Its lines in the file: several, if a quoted cell has line breaks."""


@dataclass(frozen=True)
class Table:
    """A header and rows of text. `lines` holds each row's line in the file, for messages."""

    path: str
    columns: list[str]
    rows: list[list[str]]
    lines: list[int]

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        """Each column's position, by its exact name and its folded name. The first one wins."""
        folded = {_folded_name(name): at for at, name in reversed(list(enumerate(self.columns)))}
        return folded | {name: at for at, name in enumerate(self.columns)}

    def find(self, column: str) -> str | None:
        """Return a column's name as the file spells it, or None if there is no such column."""
        at = self._positions.get(column, self._positions.get(_folded_name(column)))
        return None if at is None else self.columns[at]

    def text(self, column: str) -> list[str]:
        found = self.find(column)
        if found is None:
            hint = suggestion(column, self.columns)
            raise SourceError(f"{self.path} has no column {column!r}. {hint}")
        at = self._positions[found]
        return [row[at] for row in self.rows]

    def some(self, rows: Sequence[int]) -> "Table":
        """Return a table of only these rows."""
        cells, lines = [self.rows[row] for row in rows], [self.lines[row] for row in rows]
        return Table(self.path, self.columns, cells, lines)

    def numbers(self, column: str, may_be_empty: bool = False) -> list[float]:
        """Parse a column in which every cell is a number. With `may_be_empty`, gaps become NaN."""
        cells = self._ungrouped(column)
        if may_be_empty:
            cells = ["nan" if cell.lower() in MISSING else cell for cell in cells]
        problems = [
            f"{self.path}, line {line}: {column} is {cell!r}. Write a plain number there."
            for cell, line in zip(cells, self.lines, strict=True)
            if not NUMBER.fullmatch(cell) and not (may_be_empty and cell == "nan")
        ]
        if problems:
            raise SourceError(bullets(problems))
        return self._decimals(column, cells)

    def values(self, column: str) -> list[_Value]:
        """Return a column as numbers if every cell is one, else as text. Empty cells are None."""
        cells = self._ungrouped(column)
        given = [cell for cell in cells if cell.lower() not in MISSING]
        if not given or not all(map(is_plain_number, given)) or _are_identifiers(given):
            return [cell or None for cell in self.text(column)]
        whole = all(cell.lstrip("+-").isdigit() for cell in given)
        numbers = iter(map(int, given) if whole else self._decimals(column, given))
        return [None if cell.lower() in MISSING else next(numbers) for cell in cells]

    @functools.cached_property
    def _decimal_marks(self) -> set[str]:
        """The marks that some column of numbers proves to be decimal marks, as 1,5 does."""
        marks = set()
        for cells in zip(*self.rows, strict=True):
            given = {_in_plain_digits(cell) for cell in cells if cell.lower() not in MISSING}
            found = [_decimal_mark(cell) for cell in given]
            marks |= set() if None in found else set(filter(None, found))
        return marks

    def _ungrouped(self, column: str) -> list[str]:
        """Return a column without separators of thousands, if the table tells which they are."""
        cells = list(map(_in_plain_digits, self.text(column)))
        for mark, other in (",.", ".,"):
            is_grouped = _IN_THOUSANDS[mark].fullmatch
            marked = [cell for cell in cells if other in cell]
            if marked and all(map(is_grouped, marked)) and self._decimal_marks == {mark}:
                return [cell.replace(other, "") for cell in cells]
        return cells

    def _decimals(self, column: str, cells: list[str]) -> list[float]:
        commas = [cell for cell in cells if "," in cell]
        grouped = all(map(_IN_THOUSANDS["."].fullmatch, commas))
        if commas and (
            (grouped and self._decimal_marks != {","}) or any("." in cell for cell in cells)
        ):
            raise SourceError(
                f"{self.path}: {commas[0]!r} in column {column!r} may hold a decimal comma or a "
                "thousands separator. Save the column with decimal points and no separators."
            )
        return [float(cell.replace(",", ".")) for cell in cells]


def _in_plain_digits(cell: str) -> str:
    """Return a number without full-width digits, and without spaces between its thousands."""
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell)
    return text.replace(" ", "") if _SPACED_THOUSANDS.fullmatch(text) else text


def _decimal_mark(cell: str) -> str | None:
    """Return a number's decimal mark; '' if it has none or is ambiguous; None for no number."""
    plain = {mark for mark in ",." if mark in cell} if NUMBER.fullmatch(cell) else None
    grouped = {mark for mark in ",." if _IN_THOUSANDS[mark].fullmatch(cell)}
    if plain is None:
        return next((mark if mark in cell else "" for mark in grouped), None)
    return "" if grouped else "".join(plain)


def is_plain_number(cell: str) -> bool:
    """Whether a cell is a number, and not an identifier such as 007."""
    return bool(NUMBER.fullmatch(cell)) and not _IDENTIFIER.fullmatch(cell)


def _are_identifiers(cells: list[str]) -> bool:
    """Whether numeric cells are ids or wells such as 1204 and 2E5, and not 1e3 and 1e5."""
    others = [cell for cell in cells if not cell.isdigit()]
    return bool(others) and all(map(_BARE_EXPONENT.fullmatch, others))


def read_table(
    path: str,
    wanted: Sequence[str],
    note: Note = print_note,
    keep_empty: bool = False,
) -> Table:
    """Read a table whose header is the first row that names the `wanted` columns.

    With `keep_empty`, a row of empty cells between two others counts as a row.
    """
    lines = io.StringIO(read_text(path, note), newline="").readlines()
    lines = ["\n" if line.startswith("```") else line for line in lines]  # As pasted from Markdown.
    keys = {_folded_name(name) for name in wanted}
    guesses = [_likeliest_header(lines, separator, keys) for separator in _SEPARATORS]
    guess = max(guesses, key=lambda guess: guess.rank)
    if guess.width > _MOST_COLUMNS:
        raise SourceError(
            f"{path} has {guess.width:,} columns, and the limit is {_MOST_COLUMNS:,}. Remove those "
            "that are not needed."
        )
    rows = list(_rows(path, lines, guess.separator))
    for row in rows:
        if len(row.text) > 1 or row is rows[-1]:
            _check_quotes(path, row, guess)
    if len(rows) < guess.row + 2:
        raise SourceError(f"{path} has no rows under a header. Add one row for each item.")
    header = rows[guess.row].cells
    body = [row for row in rows[guess.row + 1 :] if row.cells != header]
    if keep_empty and body:
        every_row = _rows(path, lines, guess.separator, keep_empty=True)
        within = range(rows[guess.row].line + 1, body[-1].line + 1)
        body = [row for row in every_row if row.line in within and row.cells != header]
    if len(body) > 1 and _is_total(body[-1]):
        note(f"{path}, line {body.pop().line} is a total, and is left out.")
    return _checked_table(path, header, body, wanted)


def _checked_table(path: str, header: list[str], body: list[_Row], wanted: Sequence[str]) -> Table:
    """Make a table of the named columns. Refuse missing or repeated columns, and surplus cells."""
    named = [at for at, name in enumerate(header) if name]
    columns = [header[at] for at in named]
    problems = [
        f"{path} has {count} columns named {name!r}. Rename all but one."
        for name, count in Counter(columns).items()
        if count > 1
    ]
    problems += [
        f"{path}, line {row.line}: more cells than the header has. Quote cells that hold a "
        "separator."
        for row in body
        if any(row.cells[named[-1] + 1 :])
    ]
    padded = (row.cells + [""] * len(header) for row in body)
    cells = [[row[at] for at in named] for row in padded]
    table = Table(os.fspath(path), columns, cells, [row.line for row in body])
    for name in wanted:
        table.text(name)  # It raises if the column is missing.
    if problems:
        raise SourceError(bullets(problems))
    return table


def _is_total(row: _Row) -> bool:
    """Whether a row holds only a word such as "Total", followed by numbers."""
    first, *others = list(filter(None, row.cells)) or [""]
    has_total_word = _TOTAL.fullmatch(first.casefold().rstrip(": "))
    return bool(has_total_word) and None not in map(_decimal_mark, others)


class _HeaderGuess(NamedTuple):
    """A guess at the header: which row it is under a separator, and how well it fits."""

    separator: str
    row: int
    wanted_columns: int
    width: int
    spaced: bool = False
    """Whether a space follows its separators."""
    fits: bool = False
    """Whether it has several cells, and most of the rows below it have as many."""
    is_worded: bool = False
    """Whether none of its cells is a number."""

    @property
    def rank(self) -> tuple[int, ...]:
        return self.wanted_columns, self.fits, self.fits and self.is_worded, self.width, -self.row


def _likeliest_header(lines: list[str], separator: str, keys: set[str]) -> _HeaderGuess:
    best = _HeaderGuess(separator, 0, -1, 0)
    rows: list[_Row] = []
    # Under a wrong separator a wide row is one overlong cell, which is no fault of the file.
    with contextlib.suppress(SourceError):
        rows.extend(itertools.islice(_rows("", lines, separator), _HEADER_ROWS))
    for at, row in enumerate(rows):
        found = len(keys & set(map(_folded_name, row.cells)))
        width = sum(map(bool, row.cells))
        follows_title = found == best.wanted_columns and best.width < min(2, width)
        if found > best.wanted_columns or follows_title:
            alike = sum(len(below.cells) == len(row.cells) for below in rows[at + 1 :])
            fits = width > 1 and 2 * alike > len(rows) - at - 1
            spaced = f"{separator} " in row.text[0]
            is_worded = not any(map(NUMBER.fullmatch, row.cells))
            best = _HeaderGuess(separator, at, found, width, spaced, fits, is_worded)
    return best


def _rows(path: str, lines: list[str], separator: str, keep_empty: bool = False) -> Iterator[_Row]:
    """Parse lines into rows, skipping blank ones."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            row = _Row(start + 1, [cell.strip() for cell in cells], lines[start : reader.line_num])
            start = reader.line_num
            if any(row.cells) or (keep_empty and len(cells) > 1):
                yield row
    except csv.Error as error:
        if reader.line_num > start + 1:
            raise _unclosed_quote(path, start + 1) from error
        raise SourceError(
            f"{path}, line {start + 1}: a cell has more than {csv.field_size_limit():,} "
            "characters, which is the limit. Shorten it, or remove its column."
        ) from error


def _check_quotes(path: str, row: _Row, header: _HeaderGuess) -> None:
    """Refuse a row in which a stray quote has swallowed the cells or the rows after it.

    The whole file is not read strictly, since a cell such as `"big" oak` loses nothing.
    """
    separator = header.separator
    unspaced = [re.sub(rf'" +(?=[{separator}\r\n]|$)', '"', line) for line in row.text]
    try:
        cells = next(csv.reader(unspaced, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if len(row.text) > 1 or "end of data" in str(error):
            raise _unclosed_quote(path, row.line) from error
        return
    # A second stray quote, as in 5", closes the first, and the lines after it are whole rows.
    # Prose is told from a row by the space after its commas, unless the header has those too.
    between_cells = re.escape(separator) + ("" if header.spaced else "(?! )")
    counts = [len(re.findall(between_cells, line)) for line in row.text[1:]]
    within = [len(re.findall(between_cells, c)) for c in cells if re.search("[\r\n]", c)]
    if header.width > 1 and min(max(counts, default=0), max(within, default=0)) >= header.width - 1:
        raise _unclosed_quote(path, row.line)


def _unclosed_quote(path: str, line: int) -> SourceError:
    return SourceError(
        f'{path}, line {line}: a quote (") opens a cell and is not closed in its row, so all that '
        "follows would be lost in that cell. Close the quote on that line, or remove it."
    )


def _folded_name(name: str) -> str:
    """Normalise a column's name, so that case, spaces, hyphens and underscores do not matter."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
