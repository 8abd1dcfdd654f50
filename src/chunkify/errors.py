"""The exceptions and the warning that chunkify raises, and helpers for their messages."""

import difflib
import errno
import re
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from numbers import Integral

from chunkify.spelling import spelt

_URL_CREDENTIALS = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s]*@"  # With a password.
    r"|(?:(?<=http://)|(?<=https://))(?!query-)[^/\s]+@"  # On the web, a token may stand alone.
)
_URL_QUERY = re.compile(r"(://[^\n?]+(?=\?[^\s=]+=)|https?://[^\s?]+)\?\S*[^\s.,:'\")]")


class ChunkifyError(Exception):
    """The base of every error that chunkify raises."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(
            *(without_secrets(arg) if isinstance(arg, str) else arg for arg in arguments)
        )

    def __str__(self) -> str:
        return spelt(str(self.args[0]) if self.args else "")  # KeyError's would add quotes.


class UsageError(ChunkifyError, ValueError):
    """A wrong call: an unknown option, or a value that cannot work."""


class NotFoundError(UsageError, KeyError):
    """A case, field or column that does not exist."""


class IndexingError(UsageError, IndexError):
    """An index that is out of range, or that is not NumPy basic indexing."""


class MissingExtraError(ChunkifyError, ImportError):
    """An optional package that is not installed."""


class SourceError(ChunkifyError):
    """An input file that cannot be used as it is."""


class StoreError(ChunkifyError):
    """A store that cannot be opened or written."""


class DamagedStoreError(StoreError):
    """A file of a store that is missing, or that is not what was written."""


class TransformError(ChunkifyError):
    """A failure in the user's transform. The original exception is its `__cause__`."""


class ChunkifyWarning(UserWarning):
    """Something that works, but is probably not what was meant."""


def missing_extra(need: str, extra: str) -> MissingExtraError:
    """Make the error for a missing package. `need` says what needs it, and `extra` has it."""
    return MissingExtraError(f"{need}. In chunkify's folder, run: pip install '.[{extra}]'")


def warn(message: str) -> None:
    """Issue a `ChunkifyWarning`. Python shows each text once for each place that issues it."""
    warnings.warn(spelt(without_secrets(message)), ChunkifyWarning, stacklevel=2)


def without_secrets(text: str) -> str:
    """Remove passwords and queries from the URLs in a text, since messages end up in logs."""
    return _URL_QUERY.sub(r"\1", _URL_CREDENTIALS.sub("", text))


class _ShortRepr(reprlib.Repr):
    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(without_secrets(text), level)  # Before a cut can hide a URL.


def shown(value: object) -> str:
    """Format a user's value for a message, cut short however long or deeply nested it is."""
    short = _ShortRepr()
    short.maxstring = short.maxother = 200
    try:
        return short.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "so large a number"


def advice_for(error: OSError, usual: str) -> str:
    """Return the advice for an OS error: `usual`, unless file descriptors ran out."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "The file is not at fault: raise the limit with `ulimit -n`, or use fewer threads."
    return usual


def listing(items: Iterable[object], limit: int = 8) -> str:
    """Join items with commas, and count those past the limit."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit:,} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in `1 case` or `1,200 cases`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def suggestion(name: object, options: Iterable[str]) -> str:
    """A sentence that offers the option nearest to a mistyped name, or else lists the options."""
    known = {option.casefold(): option for option in options}
    near = difflib.get_close_matches(str(name).casefold(), list(known)[:20_000], n=1)
    if near:
        return f"Did you mean {known[near[0]]!r}?"
    return f"The choices are: {listing(known.values())}." if known else "There are none."


def check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that is not one of an option's choices."""
    if value not in choices:
        hint = suggestion(value if isinstance(value, str) else "", choices)
        raise UsageError(f"{option} cannot be {shown(value)}. {hint}")


def check_count(option: str, value: object, most: int) -> None:
    """Refuse a value that is not a whole number from 1 to `most`."""
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise UsageError(
            f"{option} cannot be {shown(value)}. Give a whole number from 1 to {most:,}."
        )


def bullets(problems: Sequence[str], limit: int = 20) -> str:
    """Join all the problems that a check found into one message, as a bulleted list."""
    if len(problems) == 1:
        return problems[0]
    lines = [f"  - {problem}" for problem in problems[:limit]]
    if len(problems) > limit:
        lines.append(f"  ... and {len(problems) - limit:,} more")
    return "\n".join([f"{len(problems):,} problems:", *lines])
