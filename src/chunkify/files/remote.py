"""Look up, list and read files at URLs, using range requests."""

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
_LONGEST_HOP = 256 << 10  # A shorter jump forwards still counts as reading in order.
_MOST_READ_AHEAD = 8 * MIB
_VERSION_FIELDS = ("ETag", "etag", "Last-Modified", "mtime", "last_modified", "updated", "created")
"""The backends' names for metadata that changes when a file is written, the best first."""

_server = functools.cache(Server)
_entries: Memo[Entry | None] = Memo()
_listings: Memo[dict[str, Entry]] = Memo()
_blocks: Memo[bytes] = Memo(1024)
"""Cached small reads. Several libraries read a header in turn, and each opens the file anew."""


@dataclass(frozen=True, eq=False)
class Download:
    """A whole file in memory. While a reference to this exists, reading it needs no request."""

    entry: Entry
    data: bytes


_downloads: weakref.WeakValueDictionary[str, Download] = weakref.WeakValueDictionary()


def entry(url: str) -> Entry | None:
    """Return a URL's entry as this run first saw it, or None if nothing is there."""
    held = _downloads.get(url)
    return held.entry if held else _entries.get(url, functools.partial(_look_up, url))


def current_entry(url: str) -> Entry | None:
    """Return the entry of what a read would get now: a held download, or the server's file."""
    held = _downloads.get(url)
    return held.entry if held else _request_entry(url)


def may_exist(url: str) -> bool:
    """Whether a guessed URL exists. A refusal means no: some servers refuse missing files."""

    def probe() -> Entry | None:
        try:
            if is_http(url):  # Asking for a missing file's entry takes two requests.
                _request(url, "cat_file", {"start": 0, "end": 1})
            return _look_up(url)
        except (FileNotFoundError, SourceError):
            return None

    return _entries.get(url, probe) is not None


def listing(url: str) -> dict[str, Entry]:
    """Return a folder's entries by name. A web page's links only tell folders from files."""
    return _listings.get(url, functools.partial(_list, url))


def download(url: str, expected: Entry) -> Download | None:
    """Fetch a whole file into memory. Return None if it no longer matches `expected`."""
    data = bytes(_read(url, 0, expected.size))
    if len(data) != expected.size or _request_entry(url) != expected:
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
    """The base of seekable, read-only files of a known size. Subclasses define `bytes_at`."""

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
        """Return from 1 to `count` bytes, beginning at `start`."""
        raise NotImplementedError


class _RangeFile(SizedFile):
    """A remote file read by range requests. Its read-ahead doubles while reads are in order."""

    def __init__(self, url: str, found: Entry) -> None:
        super().__init__(found.size)
        self._url, self._entry = url, found
        self._start, self._data = 0, memoryview(b"")

    def bytes_at(self, start: int, count: int) -> memoryview:
        if not self._start <= start < self._start + len(self._data):
            self._fetch(start, count)
        return self._data[start - self._start :][:count]

    def _fetch(self, start: int, count: int) -> None:
        # Short reads that hop forwards, as over a TIFF's pages, cost less to read through.
        longest_gap = _LONGEST_HOP if count <= _BLOCK else _BLOCK
        follows = 0 <= start - (self._start + len(self._data)) < longest_gap
        length = max(count, min(2 * len(self._data), _MOST_READ_AHEAD) if follows else 0)
        if start % _BLOCK + length <= _BLOCK:  # It lies within one block, which is cached.
            start -= start % _BLOCK
            length = min(_BLOCK, self.size - start)
            key = self._url, self._entry, start
            data = _blocks.get(key, lambda: bytes(self._range(start, length)[:length]))
            self._start, self._data = start, memoryview(data)
        else:
            length = min(max(length, _BLOCK), self.size - start)
            self._start, self._data = start, self._range(start, length)

    def _range(self, start: int, length: int) -> memoryview:
        """Fetch `length` bytes from `start`, or all the rest if the server ignores ranges."""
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
    return _request(url, "cat_file", options, length) if length else b""


def _look_up(url: str) -> Entry | None:
    """Find a URL's entry, if possible in its folder's listing, which also covers its siblings."""
    if not split(url)[1]:
        return FOLDER
    folder, _, name = url.rpartition("/")
    if not is_http(url) and (siblings := _allowed_listing(folder)) is not None:
        return siblings.get(name)
    return _request_entry(url)


def _allowed_listing(folder: str) -> dict[str, Entry] | None:
    """Return a folder's listing, or None if the server refuses it. A refusal is remembered."""

    def is_allowed() -> Entry | None:
        with contextlib.suppress(SourceError):
            listing(folder)
            return FOLDER
        return None

    return listing(folder) if _entries.get(("listed", folder), is_allowed) else None


def _request_entry(url: str) -> Entry | None:
    try:
        info = _request(url, "info")
    except FileNotFoundError:
        return None
    if info.get("mimetype") == "text/html":
        return FOLDER
    if info.get("size") is None:
        raise SourceError(f"The server gives no size for {url}. Copy the file to a disk.")
    return _as_entry(info)


def _list(url: str) -> dict[str, Entry]:
    try:
        return dict(_children(url, _request(url, "ls", {"detail": True}, 4 * MIB)))
    except (FileNotFoundError, NotADirectoryError):
        return {}


def _children(url: str, infos: list[dict[str, Any]]) -> Iterator[tuple[str, Entry]]:
    """Yield a listing's entries without the folder itself, and without links to elsewhere."""
    folder_path = "/" + url.partition("://")[2].rpartition("@")[2]
    key = "/" + split(url)[1]
    for info in infos:
        path = "/" + (unquote(info["name"]) if is_http(url) else info["name"]).strip("/")
        parent, _, name = path.rpartition("/")
        is_child = parent.endswith(key.rstrip("/")) and path not in (folder_path, key)
        is_other_link = is_http(url) and (name == ".." or {"?", "#"} & set(info["name"]))
        if is_child and not is_other_link:
            yield name, _as_entry(info)


def _as_entry(info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return FOLDER
    version = next((str(info[name]).strip('"') for name in _VERSION_FIELDS if info.get(name)), "")
    number = int.from_bytes(hashlib.blake2b(version.encode(), digest_size=7).digest())
    return Entry(int(info["size"] or 0), number if version else 0)


def _request(url: str, method: str, options: Mapping[str, Any] | None = None, size: int = 0) -> Any:
    """Call a method on a URL's server. A refusal fails one source; an outage ends the run."""
    server, key = split(address_of(url))
    try:
        return _server(server).ask(Request(method, key, options or {}, size))
    except RefusedError as error:
        raise SourceError(str(error)) from error
    except FileNotFoundError:
        raise FileNotFoundError(2, "No such file", url) from None
