"""What a stage of a conversion has to tell the user."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from chunkify.errors import counted
from chunkify.runtime.progress import Console


class Level(Enum):
    NOTE = auto()
    WARNING = auto()
    AMBIGUITY = auto()
    """The result may be wrong. It is an error in a case that is about to be converted."""
    ERROR = auto()


@dataclass(frozen=True)
class Diagnostic:
    level: Level
    text: str
    case: str | None = None
    """The case that an error leaves out. An error without a case stops the whole run."""
    kind: str = ""
    """Of the warnings of one kind, only the first is shown. `--accept` lifts ambiguities by it."""


def note(text: str) -> Diagnostic:
    return Diagnostic(Level.NOTE, text)


def warning(text: str, kind: str = "") -> Diagnostic:
    return Diagnostic(Level.WARNING, text, kind=kind)


def error(case: str | None, text: str) -> Diagnostic:
    return Diagnostic(Level.ERROR, text, case)


def ambiguity(case: str | None, text: str, kind: str = "") -> Diagnostic:
    """Make an ambiguity. Give a `kind` for `--accept` only if no other option settles it."""
    advice = f" If that is meant, add --accept {kind}." if kind else ""
    return Diagnostic(Level.AMBIGUITY, text + advice, case, kind)


def decided(
    diagnostics: Iterable[Diagnostic], accepted: Collection[str], unchanged: Collection[str | None]
) -> Iterator[Diagnostic]:
    """Make each ambiguity an error, unless it is accepted or its case is stored already."""
    for found in diagnostics:
        if found.level is not Level.AMBIGUITY:
            yield found
        elif found.kind not in accepted and found.case not in unchanged:
            yield replace(found, level=Level.ERROR)


def errors(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [diagnostic for diagnostic in diagnostics if diagnostic.level is Level.ERROR]


def spoiled(diagnostics: Iterable[Diagnostic]) -> set[str | None]:
    """Return the cases that have an error, with None if the whole run has one."""
    return {diagnostic.case for diagnostic in errors(diagnostics)}


def show(diagnostics: Sequence[Diagnostic], console: Console) -> None:
    """Print the notes and issue the warnings, each once."""
    notes = [found.text for found in diagnostics if found.level is Level.NOTE]
    console.notes(list(dict.fromkeys(notes)))
    by_kind: dict[str, list[Diagnostic]] = {}
    for found in (found for found in diagnostics if found.level is Level.WARNING):
        by_kind.setdefault(found.kind or found.text, []).append(found)
    warnings = []
    for alike in by_kind.values():
        others = len({found.case for found in alike}) - 1
        rest = f" The same holds for {counted(others, 'other case')}." if others else ""
        warnings.append(alike[0].text + rest)
    console.warnings(warnings)
