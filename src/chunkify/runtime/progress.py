"""Notes, warnings and progress, all on stderr."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from chunkify.errors import warn, without_secrets
from chunkify.runtime.sizes import format_size
from chunkify.spelling import spelt

log = logging.getLogger("chunkify")

_SHOWN = 10  # Of many like messages, unless the log level asks for all.
_QUIET_SECONDS, _LINE_SECONDS = 1.0, 5.0


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet

    def notes(self, notes: Sequence[str]) -> None:
        if not self._quiet:
            for note in _abridged(notes):
                print(spelt(without_secrets(note)), file=sys.stderr)

    def warnings(self, messages: Sequence[str]) -> None:
        for message in _abridged(messages):
            warn(message)

    @contextlib.contextmanager
    def progress(self, title: str, total: int, unit: str = "") -> Iterator[Callable[[int], None]]:
        """Show progress as a bar on a terminal, or else as lines. With no unit, it is in bytes."""
        if self._quiet or not total:
            yield lambda amount: None
        elif sys.stderr.isatty():
            with _bar(title, total) as advance:
                yield advance
        else:
            yield _ProgressLines(title, total, unit).advance


def _abridged(messages: Sequence[str]) -> list[str]:
    """Drop repeated messages, and replace those past the limit with their count."""
    unique = list(dict.fromkeys(messages))
    if len(unique) <= _SHOWN or log.isEnabledFor(logging.INFO):
        return unique
    return [
        *unique[:_SHOWN],
        f"... and {len(unique) - _SHOWN:,} more such messages. To see them, run the command with "
        "-v, or set the logger chunkify to INFO.",
    ]


@contextlib.contextmanager
def _bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console as Terminal
    from rich.progress import Progress

    with Progress(console=Terminal(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


class _ProgressLines:
    """Prints a line every few seconds, and one at the end of any step that moves data."""

    def __init__(self, title: str, total: int, unit: str) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._done = 0
        self._next_line_at = time.monotonic() + _QUIET_SECONDS
        self._lock = threading.Lock()

    def advance(self, amount: int) -> None:
        with self._lock:
            self._done += amount
            has_moved_all_bytes = self._done == self._total and not self._unit
            if time.monotonic() >= self._next_line_at or has_moved_all_bytes:
                self._next_line_at = time.monotonic() + _LINE_SECONDS
                total = f"{self._total:,} {self._unit}" if self._unit else format_size(self._total)
                print(f"{self._title}: {self._done / self._total:.0%} of {total}", file=sys.stderr)
