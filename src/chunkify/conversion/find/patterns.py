"""File patterns with `{case}`, `{channel}`, `{class}`, `{z}`, `*` and `**`."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from chunkify.errors import UsageError, listing, suggestion
from chunkify.sources.readers import is_clutter
from chunkify.store.format.schema import PRIVATE

_PLACEHOLDERS = ("case", "channel", "class", "z")
_MATCHED = {"case": "[^/]+", "z": r"(?<![0-9])[0-9]{1,18}"}
_TOKEN = re.compile(r"(\{\w+\}|\*\*/|\*+|\?)")


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `layer2` before `layer10`."""
    parts = re.split(r"(\d+)", name)
    return [
        (int(part), part) if at % 2 else (0, part.casefold()) for at, part in enumerate(parts)
    ] + [(-1, name)]


def composed(text: str) -> str:
    """One spelling for accents, which macOS stores as separate characters."""
    return unicodedata.normalize("NFC", text)


def visible(folder: str) -> list[str]:
    """The names in a folder, without hidden files and without stores."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    if PRIVATE in names:
        return []
    return sorted((name for name in names if not name.startswith((".", "__MACOSX"))), key=natural)


@dataclass(frozen=True)
class Pattern:
    """An absolute pattern, split into the folder that is spelled out and the rest."""

    text: str
    folder: str
    rest: str

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        folder, rest = os.path.split(text)
        while _TOKEN.search(folder) and not os.path.isdir(folder):
            folder, name = os.path.split(folder)
            rest = f"{name}/{rest}"
        pattern = cls(text, folder, rest)
        unknown = pattern.placeholders - set(_PLACEHOLDERS)
        if unknown:
            name = min(unknown)
            raise UsageError(
                f"{text} has the placeholder {{{name}}}. {suggestion(name, _PLACEHOLDERS)}"
            )
        return pattern

    @property
    def is_literal(self) -> bool:
        return not _TOKEN.search(self.rest) or os.path.lexists(self.text)

    @property
    def placeholders(self) -> set[str]:
        return set() if self.is_literal else set(re.findall(r"\{(\w+)\}", self.rest))

    @property
    def fixed_length(self) -> int:
        """How much of a path the pattern spells out."""
        return len(_TOKEN.sub("", self.text))

    def matches(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each path that matches, with what its placeholders stand for."""
        if self.is_literal:
            if os.path.lexists(self.text):
                yield self.text, {}
            return
        whole = _regex(self.rest)
        for path in dict.fromkeys(_walk(self.folder, self.rest.split("/"))):
            match = whole.fullmatch(
                composed(path[len(self.folder) :].lstrip(os.sep).replace(os.sep, "/"))
            )
            if match and (not is_clutter(os.path.basename(path)) or is_clutter(self.rest)):
                yield path, match.groupdict()

    def fill(self, **values: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), self.text)

    def nothing_found(self) -> str:
        if self.is_literal and os.path.lexists(self.text):
            return f"{self.text} holds no volume, raster or array. Check the path."
        folder = self.folder
        while not os.path.isdir(folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
        found = "does not exist" if self.is_literal else "matches no file"
        held = listing(visible(folder)) or "nothing"
        return f"{self.text} {found}. The folder {folder} holds {held}. Correct the path."


def _regex(pattern: str) -> re.Pattern[str]:
    parts, seen = [], set()
    tokens = _TOKEN.split(composed(pattern))
    for at, token in enumerate(tokens):
        name = token[1:-1]
        if at == len(tokens) - 1:  # The suffix may be in any letter case.
            head, dot, suffix = token.partition(".") if "/" not in token else token.rpartition(".")
            parts.append(re.escape(head + dot) + f"(?i:{re.escape(suffix)})")
        elif at % 2 == 0:
            parts.append(re.escape(token))
        elif not token.startswith("{"):
            parts.append({"**/": "(?:.*/)?", "?": "[^/]"}.get(token, "[^/]*?"))
        elif name in seen:
            parts.append(f"(?P={name})")
        else:
            seen.add(name)
            parts.append(f"(?P<{name}>{_MATCHED.get(name, '[^/]+?')})")
    return re.compile("".join(parts), re.DOTALL)


def _walk(folder: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield folder
    elif parts[0] == "**" and len(parts) > 1:
        yield from _walk(folder, parts[1:])
        for path in (os.path.join(folder, name) for name in visible(folder)):
            if os.path.isdir(path) and not os.path.islink(path):
                yield from _walk(path, parts)
    else:
        regex = _regex(parts[0])
        for name in visible(folder):
            if regex.fullmatch(composed(name)):
                yield from _walk(os.path.join(folder, name), parts[1:])
