"""File patterns with placeholders such as `{case}` and `{attr:NAME}`, and with `*` and `**`."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from chunkify.errors import UsageError, listing, suggestion
from chunkify.files import access
from chunkify.files.urls import is_http, is_url, join, split
from chunkify.sources.formats.zarr import is_zarr
from chunkify.sources.readers import is_clutter
from chunkify.spec.times import DATE
from chunkify.store.format.units import PRIVATE

_PLACEHOLDERS = ("case", "channel", "class", "time", "z")
_PLACEHOLDER_REGEXES = {"case": "[^/]+", "z": r"(?<![0-9])[0-9]{1,18}"}
_REGEXES_WITH_TIME: tuple[dict[str, str], ...] = (
    {"case": "[^/]+?", "time": DATE},
    {"time": _PLACEHOLDER_REGEXES["z"]},
    {},
)
"""`{time}` is tried as a date, then as a number, then as any text, which an error then quotes."""
ATTR = "attr:"
_PLACEHOLDER = re.compile(r"\{((?:attr:)?\w+)\}")
_TOKEN = re.compile(r"(\{(?:attr:)?\w+\}|\*\*/|\*+|\?)")


def natural(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts `layer2` before `layer10`."""
    parts = re.split(r"(\d+)", name)
    return [
        (int(part), part) if at % 2 else (0, part.casefold()) for at, part in enumerate(parts)
    ] + [(-1, name)]


def composed(text: str) -> str:
    """Compose accents, which macOS stores as separate characters, so names have one spelling."""
    return unicodedata.normalize("NFC", text)


def visible(folder: str) -> list[str]:
    """Return the names in a folder, without hidden files and without stores."""
    names = access.listing(folder)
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
        while _TOKEN.search(folder) and (is_url(folder) or not os.path.isdir(folder)):
            folder, name = os.path.split(folder)
            rest = f"{name}/{rest}"
        if is_url(text) and not split(text)[1]:  # A whole bucket.
            folder, rest = text, ""
        pattern = cls(text, folder, rest)
        unknown = pattern.placeholders - {*_PLACEHOLDERS, *(ATTR + attr for attr in pattern.attrs)}
        if unknown:
            name = min(unknown)
            raise UsageError(
                f"{text} has the placeholder {{{name}}}. {suggestion(name, _PLACEHOLDERS)} "
                f"To keep that text with the case, write {{attr:{name}}}."
            )
        return pattern

    @property
    def is_literal(self) -> bool:
        return not _TOKEN.search(self.rest) or os.path.lexists(self.text)

    @property
    def placeholders(self) -> set[str]:
        return set() if self.is_literal else set(_PLACEHOLDER.findall(self.rest))

    @property
    def attrs(self) -> list[str]:
        names = () if self.is_literal else _PLACEHOLDER.findall(self.rest)
        return [name.removeprefix(ATTR) for name in dict.fromkeys(names) if name.startswith(ATTR)]

    @property
    def has_wildcard(self) -> bool:
        return not self.is_literal and any(sign in self.rest for sign in "*?")

    @property
    def fixed_length(self) -> int:
        """How much of a path the pattern spells out."""
        return len(_TOKEN.sub("", self.text))

    def matches(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each path that matches, with what its placeholders stand for."""
        access.check_not_in_other_archive(self.text)
        if self.is_literal:
            if access.exists(self.text) or is_zarr(self.text):
                yield self.text, {}
            return
        ways = _REGEXES_WITH_TIME if "time" in self.placeholders else [{}]
        regexes = [_regex(self.rest, way) for way in ways]
        paths = dict.fromkeys(_walk(self.folder, self.rest.split("/")))
        for path in paths:
            rest = composed(path[len(self.folder) :].lstrip(os.sep).replace(os.sep, "/"))
            match = next(filter(None, (regex.fullmatch(rest) for regex in regexes)), None)
            is_wanted = not is_clutter(os.path.basename(path)) or is_clutter(self.rest)
            if match and is_wanted and not self._is_unpacked_too(path, paths):
                values = match.groupdict().items()
                yield path, {key.replace("attr_", ATTR, 1): value for key, value in values}

    def _is_unpacked_too(self, path: str, matched: Collection[str]) -> bool:
        """Return whether a path is in an archive, and also matched unpacked beside it."""
        member = re.fullmatch(r"(.*)/([^/]*)\.zip/(.*)", path, re.IGNORECASE | re.DOTALL)
        if member is None:
            return False
        folder, name, inside = member.groups()
        return f"{folder}/{name}/{inside}" in matched or f"{folder}/{inside}" in matched

    def fill(self, **values: str) -> str:
        return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), self.text)

    def nothing_found(self) -> str:
        if is_http(self.text) and not self.is_literal and not access.listing(self.folder):
            return f"The server does not list {self.folder}. Name its files in a --manifest."
        if self.is_literal and access.exists(self.text):
            return f"{self.text} holds no volume, raster or array. Check the path."
        folder = self.folder
        while (
            not is_url(folder)
            and not access.is_folder(folder)
            and folder != os.path.dirname(folder)
        ):
            folder = os.path.dirname(folder)
        found = "does not exist" if self.is_literal else "matches no file"
        if is_http(self.text) and self.is_literal:
            return f"{self.text} {found}. Correct the address."
        held = listing(visible(folder)) or "nothing"
        return f"{self.text} {found}. The folder {folder} holds {held}. Correct the path."


def _regex(pattern: str, matched: Mapping[str, str]) -> re.Pattern[str]:
    parts = []
    seen = set()
    tokens = _TOKEN.split(composed(pattern))
    for at, token in enumerate(tokens):
        name = token[1:-1].replace(ATTR, "attr_")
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
            parts.append(
                f"(?P<{name}>{matched.get(name) or _PLACEHOLDER_REGEXES.get(name, '[^/]+?')})"
            )
    return re.compile("".join(parts), re.DOTALL)


def _walk(folder: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield folder
    elif parts[0] == "**" and len(parts) > 1:
        yield from _walk(folder, parts[1:])
        is_folder = access.listing(folder)
        below = [join(folder, name) for name in visible(folder) if is_folder[name]]
        access.list_ahead(below)
        for path in below:
            if not os.path.islink(path):
                yield from _walk(path, parts)
    else:
        regex = _regex(parts[0], {})
        paths = [join(folder, name) for name in visible(folder) if regex.fullmatch(composed(name))]
        if parts[1:] and is_url(folder):
            is_folder = access.listing(folder)
            paths = [p for p in paths if is_folder[os.path.basename(p)] or access.is_archive(p)]
            access.list_ahead(paths)
        for path in paths:
            yield from _walk(path, parts[1:])
