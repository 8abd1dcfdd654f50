"""Turn a table's column into the numbers for a batch: measurements, or class numbers."""

import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from chunkify.errors import SourceError, shown, warn
from chunkify.files.tables import MISSING, NUMBER, is_plain_number

_Describe = Callable[[int], str]
"""Names a row's cell for a message, such as `plots.csv, line 4: the target`."""

_MEASUREMENT = re.compile(rf"[<>~\u2248\u2264\u2265$\u20ac\u00a3=\s]*{NUMBER.pattern}\s*\D*")
_AMOUNT = re.compile(r"(?P<number>[-+]?\d{1,15}(\.\d+)?)\s*(?P<unit>[^\d\s.,+-]\D*)")
_CLASS_NAME = re.compile(r"\d*[^\W\d_]\d*|[^\W\d_][\w -]*")  # 3a, 2E5, T1, unknown.
_TIMESTAMP_DIGITS = 16  # Microseconds since 1970.
_MOST_CLASSES = 20  # More distinct whole numbers than this are taken for measurements.


class Targets(NamedTuple):
    values: np.ndarray
    """int64 or float32; or float64, where float32 would lose digits."""
    vocabulary: list[str]
    """The text that each number stands for, if the column is text."""
    empty_rows: list[int]


def as_targets(
    column: Iterable[object], describe: _Describe, known: Sequence[str] = (), is_attr: bool = False
) -> Targets:
    """Number a column. `known` words keep their numbers, and an attr keeps all its digits."""
    cells: list[Any] = column.tolist() if isinstance(column, np.ndarray) else list(column)
    empty = [row for row, cell in enumerate(cells) if is_empty(cell)]
    cells = _without_unit(cells)
    is_text = any(isinstance(cell, str) for cell in cells)
    was_text = any(isinstance(word, str) for word in _without_unit(list(known)))
    if not is_text and not was_text:
        return Targets(_as_numbers(cells, describe, is_attr), [], empty)
    _check_is_text(cells, describe)
    vocabulary = vocabulary_of(cells, known)
    numbers = {word: number for number, word in enumerate(vocabulary)}
    values = np.array([numbers.get(str(cell), -1) for cell in cells], np.int64)
    return Targets(values, vocabulary, empty)


def vocabulary_of(cells: Iterable[object], known: Sequence[str]) -> list[str]:
    """Return the `known` words, followed by the column's other words in alphabetical order."""
    return [*known, *sorted({str(cell) for cell in cells if not is_empty(cell)} - set(known))]


def _without_unit(cells: list[Any]) -> list[Any]:
    """Read a column such as `12 kg`, `9 kg` as numbers, if all its cells have the same unit."""
    words = {cell for cell in cells if isinstance(cell, str)}
    found = {word: _AMOUNT.fullmatch(word) for word in words}
    units = {match["unit"] if match else None for match in found.values()}
    is_mixed = any(not isinstance(cell, str) and not is_empty(cell) for cell in cells)
    if len(units) != 1 or None in units or is_mixed or all(map(_CLASS_NAME.fullmatch, words)):
        return cells
    amounts = {word: match["number"] for word, match in found.items() if match}
    kind = float if any("." in number for number in amounts.values()) else int
    return [kind(amounts[cell]) if isinstance(cell, str) else cell for cell in cells]


def is_empty(cell: object) -> bool:
    return cell is None or cell != cell


def odd_row(cells: list[Any]) -> int | None:
    """Return the row of the first non-number in a column of mostly numbers, or None."""
    words = {row: str(cell) for row, cell in enumerate(cells) if not is_empty(cell)}
    words = {row: word for row, word in words.items() if word.lower() not in MISSING}
    if not any(map(is_plain_number, words.values())):
        return None
    if 2 * sum(bool(_MEASUREMENT.fullmatch(word)) for word in words.values()) < len(words):
        return None
    # Among whole numbers, 007 and 2E5 are identifiers, and make the others identifiers too.
    is_number = is_plain_number if _has_fractions(words.values()) else NUMBER.fullmatch
    return next((row for row, word in words.items() if not is_number(word)), None)


def _has_fractions(words: Iterable[str]) -> bool:
    return any(is_plain_number(word) and re.search("[.,]", word) for word in words)


def _likely_amounts(words: set[str]) -> set[str]:
    """Return the words of a text column that look more like amounts than names or codes."""
    numbers = set(filter(NUMBER.fullmatch, words))
    if numbers == words:
        is_code = all(map(str.isdigit, words)) and len(set(map(len, words))) == 1
        return set() if is_code and max(map(len, words)) < _TIMESTAMP_DIGITS else words
    amounts = {w for w in words if _MEASUREMENT.fullmatch(w) and not _CLASS_NAME.fullmatch(w)}
    if amounts == words or _has_fractions(numbers) or any(word[:1] == "#" for word in words):
        return amounts
    return set()


def _check_is_text(cells: list[Any], describe: _Describe) -> None:
    """Refuse a text column that is really measurements. Only warn of grades such as 2, 3, 3a."""
    words = {str(cell) for cell in cells if not is_empty(cell)}
    row = odd_row(cells)
    if row is None:
        suspects = _likely_amounts(words)
        if suspects:
            row = next(row for row, cell in enumerate(cells) if str(cell) in suspects)
            text = f"{describe(row)} is the text {shown(cells[row])}"
            if not all(map(NUMBER.fullmatch, words)):
                raise SourceError(
                    f"{text}, which may be an amount or a class. Write plain numbers in one unit; "
                    "or, if they are classes, put a letter before each."
                )
            warn(f"{text}, as an ID is, so the column is numbered as classes.")
        return
    message = f"{describe(row)} is {shown(cells[row])}, and most of its column is numbers."
    fix = "Write a plain number there; or, if they are classes, put a letter before each."
    numbers = set(filter(NUMBER.fullmatch, words))
    could_be_classes = (
        len(numbers) <= _MOST_CLASSES
        and not _has_fractions(numbers)
        and all(map(_CLASS_NAME.fullmatch, words - numbers))
    )
    if not could_be_classes:
        raise SourceError(f"{message} {fix}")
    warn(f"{message} The whole column is numbered as classes. {fix}")


def _as_numbers(cells: list[Any], describe: _Describe, is_attr: bool) -> np.ndarray:
    cells = [0 if cell is None else cell for cell in cells]
    whole = all(isinstance(cell, Integral | np.bool_) for cell in cells)
    limit = 2**63 - 1 if whole else float(np.finfo(np.float32).max)
    for row, cell in enumerate(cells):
        if not _fits(cell, limit):
            raise SourceError(
                f"{describe(row)} is {shown(cell)}, which is no number that "
                f"{'int64' if whole else 'float32'} holds. Write a smaller, plain number there."
            )
    if whole:
        return np.array(cells, np.int64)
    exact = np.array(cells)
    if exact.dtype.kind in "biu":  # Rows of whole numbers.
        return exact.astype(np.int64)
    exact = exact.astype(np.float64)
    needs_double = _rounding_matters(exact) or (is_attr and _loses_typed_digits(exact))
    return exact if needs_double else exact.astype(np.float32)


def _fits(cell: Any, limit: float) -> bool:
    if isinstance(cell, list):  # A GeoJSON property may be a row of numbers.
        return all(_fits(part, limit) for part in cell)
    is_number = isinstance(cell, Real | Decimal | np.bool_)
    return is_number and (is_empty(cell) or -limit <= cell <= limit)


def _rounding_matters(exact: np.ndarray) -> bool:
    """Return whether float32 would round a value by 0.5 or more, or by over 0.1% of the range."""
    rounded = exact.astype(np.float32)
    errors = np.nan_to_num(np.abs(rounded - exact))
    worst = np.unravel_index(errors.argmax(), errors.shape)
    if not errors[worst] or float(str(rounded[worst])) == exact[worst]:  # Its digits are kept.
        return False
    spread = np.nanmax(exact) - np.nanmin(exact)
    return bool(errors[worst] >= 0.5 or 0 < spread < 1000 * errors[worst])


def _loses_typed_digits(exact: np.ndarray) -> bool:
    """Return whether float32 changes a column of typed numbers, which have at most 14 digits."""
    values = np.unique(exact[np.isfinite(exact)]).tolist()
    is_typed = all(float(f"{value:.14g}") == value for value in values)
    return is_typed and any(
        v != np.float32(v).item() and float(str(np.float32(v))) != v for v in values
    )
