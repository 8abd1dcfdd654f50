"""Files at URLs: their entries, their folders, and their bytes by ranges."""

import contextlib
import functools
import hashlib
import io
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from chunkify.errors import SourceError, warn
from chunkify.files.entries import FOLDER, Entry, Memo
from chunkify.files.urls import address_of, is_http, split
from chunkify.network.connection import Request
from chunkify.network.outages import RefusedError
from chunkify.network.server import Server
from chunkify.runtime.sizes import MIB

_BLOCK = 16 << 10  # Most headers fit in one.
_LONGEST_GUESS = 8 * MIB
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "mtime", "last_modified", "updated", "created")
"""What different backends call the things that change when a file is written, the best first."""

_server = functools.cache(Server)
_entries: Memo[Entry | None] = Memo()
_listings: Memo[dict[str, Entry]] = Memo()
_blocks: Memo[bytes] = Memo(1024)
"""A header is read by several libraries in turn, each of which opens the file anew."""


@dataclass(frozen=True, eq=False)
class Download:
    """A whole file. While someone holds this, reading the file needs no request."""

    entry: Entry
    data: bytes


_downloads: weakref.WeakValueDictionary[str, Download] = weakref.WeakValueDictionary()


def entry(url: str) -> Entry | None:
    """As this run first saw it."""
    held = _downloads.get(url)
    return held.entry if held else _entries.get(url, functools.partial(_look_up, url))


def current_entry(url: str) -> Entry | None:
    """That of the bytes which a read gets now."""
    held = _downloads.get(url)
    return held.entry if held else _ask_entry(url)


def may_exist(url: str) -> bool:
    """For a guessed name. A server that keeps its listings secret refuses what it lacks."""

    def probe() -> Entry | None:
        if is_http(url):  # Asking for a missing file's entry takes two requests.
            _ask(url, "cat_file", {"start": 0, "end": 1})
        return _look_up(url)

    def quietly() -> Entry | None:
        try:
            return probe()
        except (FileNotFoundError, SourceError):
            return None

    return _entries.get(url, quietly) is not None


def listing(url: str) -> dict[str, Entry]:
    """A folder's entries by name. Those from a web page's links tell only what is a folder."""
    return _listings.get(url, functools.partial(_list, url))


def download(url: str, expected: Entry) -> Download | None:
    """None if the file is no longer as expected."""
    data = bytes(_read(url, 0, expected.size))
    if len(data) != expected.size or _ask_entry(url) != expected:
        return None
    return _downloads.setdefault(url, Download(expected, data))


def open_url(url: str) -> io.BufferedIOBase:
    if held := _downloads.get(url):
        return io.BytesIO(held.data)
    found = entry(url)
    if found is None or found.is_folder:
        raise FileNotFoundError(2, "No such file", url)
    return io.BufferedReader(_RangeFile(url, found))


class SizedFile(io.RawIOBase):
    """A file of a known size, for reading."""

    def __init__(self, size: int) -> None:
        self.size, self.position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, (0, self.position, self.size)[whence] + offset)
        return self.position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self.size - self.position)
        if count <= 0:
            return 0
        data = self.bytes_at(self.position, count)
        memoryview(buffer).cast("B")[: len(data)] = data
        self.position += len(data)
        return len(data)

    def bytes_at(self, start: int, count: int) -> bytes | memoryview:
        """At least one of them."""
        raise NotImplementedError


class _RangeFile(SizedFile):
    """Asks for more and more ahead, for as long as it is read in order."""

    def __init__(self, url: str, found: Entry) -> None:
        super().__init__(found.size)
        self._url, self._entry = url, found
        self._start, self._data = 0, memoryview(b"")

    def bytes_at(self, start: int, count: int) -> memoryview:
        if not self._start <= start < self._start + len(self._data):
            self._fetch(start, count)
        return self._data[start - self._start :][:count]

    def _fetch(self, start: int, count: int) -> None:
        follows = 0 <= start - (self._start + len(self._data)) < _BLOCK
        length = max(count, min(2 * len(self._data), _LONGEST_GUESS) if follows else 0)
        if length <= _BLOCK and not start % _BLOCK + length > _BLOCK:
            start -= start % _BLOCK
            length = min(_BLOCK, self.size - start)
            key = self._url, self._entry, start
            data = _blocks.get(key, lambda: bytes(self._range(start, length)[:length]))
            self._start, self._data = start, memoryview(data)
        else:
            length = min(max(length, _BLOCK), self.size - start)
            self._start, self._data = start, self._range(start, length)

    def _range(self, start: int, length: int) -> memoryview:
        """It may go on past `length`."""
        data = memoryview(_read(self._url, start, length))
        if len(data) == self.size > length:
            warn(
                f"{split(self._url)[0]} ignores range requests and sends whole files, which is "
                "slow. Use a server that honours them, or copy the files to a disk."
            )
            return data[start:]
        if len(data) != length:
            raise SourceError(
                f"{self._url} is no longer {self.size:,} bytes long. Wait until nothing writes to "
                "it, and run the same command again."
            )
        return data


def _read(url: str, start: int, length: int) -> bytes | memoryview:
    options = {"start": start, "end": start + length}
    return _ask(url, "cat_file", options, length) if length else b""


def _look_up(url: str) -> Entry | None:
    """One listing answers for a folder's files, and for all the sidecars that they might have."""
    if not split(url)[1]:
        return FOLDER
    folder, _, name = url.rpartition("/")
    if not is_http(url) and (siblings := _allowed_listing(folder)) is not None:
        return siblings.get(name)
    return _ask_entry(url)


def _allowed_listing(folder: str) -> dict[str, Entry] | None:
    def is_allowed() -> Entry | None:
        with contextlib.suppress(SourceError):
            listing(folder)
            return FOLDER
        return None

    return listing(folder) if _entries.get(("listed", folder), is_allowed) else None


def _ask_entry(url: str) -> Entry | None:
    try:
        info = _ask(url, "info")
    except FileNotFoundError:
        return None
    if info.get("mimetype") == "text/html":
        return FOLDER
    if info.get("size") is None:
        raise SourceError(f"The server gives no size for {url}. Copy the file to a disk.")
    return _as_entry(info)


def _list(url: str) -> dict[str, Entry]:
    try:
        return dict(_children(url, _ask(url, "ls", {"detail": True}, 4 * MIB)))
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _children(url: str, infos: list[dict[str, Any]]) -> Iterator[tuple[str, Entry]]:
    own = "/" + url.partition("://")[2].rpartition("@")[2]
    key = "/" + split(url)[1]
    for info in infos:
        path = "/" + (unquote(info["name"]) if is_http(url) else info["name"]).strip("/")
        parent, _, name = path.rpartition("/")
        is_child = parent.endswith(key.rstrip("/")) and path not in (own, key)
        is_other_link = is_http(url) and (name == ".." or {"?", "#"} & set(info["name"]))
        if is_child and not is_other_link:
            yield name, _as_entry(info)


def _as_entry(info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return FOLDER
    version = next((str(info[name]).strip('"') for name in _VERSION_FIELDS if info.get(name)), "")
    number = int.from_bytes(hashlib.blake2b(version.encode(), digest_size=7).digest())
    return Entry(int(info["size"] or 0), number if version else 0)


def _ask(url: str, method: str, options: Mapping[str, Any] | None = None, size: int = 0) -> Any:
    """A refusal is the fault of one source. An outage is not, and ends the run."""
    server, key = split(address_of(url))
    try:
        return _server(server).ask(Request(method, key, options or {}, size))
    except RefusedError as error:
        raise SourceError(str(error)) from error
    except FileNotFoundError:
        raise FileNotFoundError(2, "No such file", url) from None
