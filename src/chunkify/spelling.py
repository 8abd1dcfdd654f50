"""Messages are written with the command's flags. In Python they are shown with arguments."""

import contextlib
import re
from collections.abc import Iterator

_SWITCHES = ("align", "dry-run", "overwrite", "prune", "repair", "skip-bad", "slow-storage")
_TAKE_ANY_WORD = ("accept", "categorical", "optional")
_CHOICES = (
    *("apply", "ignore", "jpeg", "small", "nonzero", "median", "finest", "channel", "channels"),
    *("mask", "first", "last", "linear", "xy", "matlab", "index", "world", "lps", "ras", "auto"),
)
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
    """Return a message for whoever called: `--nodata 0` is `nodata=0` in Python."""
    return message if _commands_running else _MENTION.sub(_as_argument, message)


def _as_argument(mention: re.Match[str]) -> str:
    flag, following = mention["flag"], mention["value"] or ""
    if flag is None:  # A whole command stays as it is typed.
        return mention[0]
    name = flag.replace("-", "_")
    is_prose = following.isalpha() and following.islower() and following not in _CHOICES
    if flag in _SWITCHES or not following or (is_prose and flag not in _TAKE_ANY_WORD):
        return f"{name}={'True' * (flag in _SWITCHES)} {following}".rstrip()
    is_literal = re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?|N|'.*'", following)
    return f"{name}={following if is_literal else repr(following)}"
