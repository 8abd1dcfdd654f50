"""Notice a file that changes between the reading of its header and that of its voxels."""

import errno
import hashlib
import json
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.entries import Entry
from chunkify.files.urls import is_url, join
from chunkify.runtime.threads import thread_pool

_MANY_REQUESTS = 16


@dataclass(frozen=True)
class Stamp:
    """The state of a file at one moment."""

    path: str
    size: int
    modified: int
    host: str
    identity: tuple[int, int] | None
    """The inode and the time of its last change, which other machines may see differently.

    None for what is too costly to check again: a folder of chunks, or an array in memory.
    """

    @classmethod
    def of(cls, path: str) -> "Stamp":
        if not access.is_plain(path):
            found = access.entry(path)
            if found is None:
                raise FileNotFoundError(errno.ENOENT, "No such file", path)
            return cls(path, found.size, found.version, "", (0, 0))
        status = os.stat(path)
        identity = status.st_ino, status.st_ctime_ns
        return cls(path, status.st_size, status.st_mtime_ns, socket.gethostname(), identity)

    @classmethod
    def of_folder(cls, path: str, expected: Iterable[str]) -> "Stamp":
        """Stamp all the files below a folder, or the `expected` keys if it cannot be listed."""
        if not access.is_plain(path):
            paths = list(access.files_below(path)) or [join(path, key) for key in expected]
            with thread_pool(access.REQUESTS_AT_ONCE, "stamp") as pool:
                entries = list(pool.map(access.entry, paths))
            by_key = [
                (name[len(path) :], entry) for name, entry in zip(paths, entries, strict=True)
            ]
            version = hashlib.blake2b(json.dumps(by_key).encode(), digest_size=7).digest()
            size = sum(entry.size for entry in entries if entry)
            return cls(path, size, int.from_bytes(version), "", None)
        size = modified = 0
        for folder, _, names in os.walk(path):
            for status in (os.stat(os.path.join(folder, name)) for name in names):
                size += status.st_size
                modified = max(modified, status.st_mtime_ns)
        return cls(path, size, modified, socket.gethostname(), None)

    @property
    def entry(self) -> Entry:
        return Entry(self.size, self.modified)

    def holds(self) -> bool:
        """Whether the file is still in this state."""
        if self.identity is None:
            return True
        if not self.host:  # It is at a URL, or in an archive.
            return access.entry(self.path, current=True) == self.entry
        try:
            now = Stamp.of(self.path)
        except FileNotFoundError:
            return False
        same_file = now.identity == self.identity or now.host != self.host
        return same_file and (now.size, now.modified) == (self.size, self.modified)


def stamps_of(paths: Iterable[str]) -> tuple[Stamp, ...]:
    """Return the files' stamps. Folders and GDAL's virtual paths have none."""
    files = (path for path in paths if not path.startswith("/vsi") and not access.is_folder(path))
    return tuple(map(Stamp.of, files))


def changed(stamps: Iterable[Stamp]) -> list[Stamp]:
    distinct = list(dict.fromkeys(stamps))
    if sum(is_url(stamp.path) for stamp in distinct) < _MANY_REQUESTS:
        return [stamp for stamp in distinct if not stamp.holds()]
    with thread_pool(access.REQUESTS_AT_ONCE, "stamp") as pool:
        holding = list(pool.map(Stamp.holds, distinct))
    return [stamp for stamp, holds in zip(distinct, holding, strict=True) if not holds]


def check_unchanged(stamps: Iterable[Stamp]) -> None:
    if found := changed(stamps):
        raise SourceError(
            f"{found[0].path} was changed or removed during this run, so it was not stored. Wait "
            "until nothing writes to it, and run the same command again."
        )
