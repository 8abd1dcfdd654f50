"""Show the flags in a message, such as `--nodata 0`, as arguments when Python is the caller."""

import contextlib
import re
from collections.abc import Iterator

_SWITCHES = ("align", "dry-run", "overwrite", "prune", "repair", "skip-bad", "slow-storage")
_TAKE_ANY_WORD = ("accept", "categorical", "optional")
"""Flags whose value may be any word, such as a field's name, but for the `_VERBS`."""
_VERBS = ("was", "cannot", "has", "is")
_CHOICES = (
    *("apply", "ignore", "jpeg", "small", "nonzero", "median", "finest", "channel", "channels"),
    *("mask", "first", "last", "linear", "xy", "matlab", "index", "world", "lps", "ras", "auto"),
)
"""After other flags, only these words are values. Any other continues the sentence."""
_COMMAND = r"`[^`\n]*`|chunkify convert .*"
_FLAG = r"(?<![^\s(])--(?P<flag>[a-z]+(?:-[a-z]+)*)(?![\w/]|\.\w)"
_VALUE = r"(?: (?P<value>'[^'\n]*'|(?!--[a-z]|\()\S*[^\s.,;:)]))?"
_MENTION = re.compile(f"{_COMMAND}|{_FLAG}{_VALUE}")
_commands_running: list[object] = []


@contextlib.contextmanager
def with_flags() -> Iterator[None]:
    """Leave the flags in all messages, while a command runs."""
    _commands_running.append(None)
    try:
        yield
    finally:
        _commands_running.pop()


def spelt(message: str) -> str:
    """Spell a message for its reader: outside a command, `--nodata 0` becomes `nodata=0`."""
    return message if _commands_running else _MENTION.sub(_as_argument, message)


def _as_argument(mention: re.Match[str]) -> str:
    flag, following = mention["flag"], mention["value"] or ""
    if flag is None:  # A whole command stays as it is typed.
        return mention[0]
    name = flag.replace("-", "_")
    is_prose = following.isalpha() and following.islower() and following not in _CHOICES
    if flag in _SWITCHES:
        return f"{name}=True {following}".rstrip()
    if not following or following in _VERBS or (is_prose and flag not in _TAKE_ANY_WORD):
        return f"{name}= {following}".rstrip()
    is_literal = re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?|N|'.*'", following)
    return f"{name}={following if is_literal else repr(following)}"
