"""A bounded folder of whole files, which the processes of a node share.

A file's name must say all that decides its content, and its readers must check it. So a file
needs no sync, and may be removed at any moment.
"""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from chunkify.errors import UsageError, warn
from chunkify.runtime.sizes import parse_size
from chunkify.runtime.threads import POLL_SECONDS, pause
from chunkify.store.storage.base import Data
from chunkify.store.storage.local import LocalStorage

T = TypeVar("T")
_IsWanted = Callable[[str], bool] | None
"""Says whether a file must be kept when room is made for a new one."""

_FOLDER = "chunkify-cache"  # Nothing outside it is counted or removed.
_PARTIAL = ".part"
_SPARE = 0.05  # Making room frees this extra share, so that the folder is seldom listed.
_FULL_SECONDS = 60.0  # After finding the cache full, a process adds nothing for this long.
_STUCK_SECONDS = 30.0


class _StuckError(OSError):
    """A lock whose holder is suspended, or is waiting out an outage."""


class _Entry(NamedTuple):
    used: float
    size: int
    name: str


class DiskCache:
    """A size-limited cache of files, whose names are hexadecimal digests.

    Room is made only by removing files that nobody has used since this cache was opened. Readers
    that do not fit together therefore never take turns at replacing each other's files.
    """

    def __init__(self, folder: str | os.PathLike[str], size: int | str | None) -> None:
        if not isinstance(folder, str | os.PathLike) or not folder or "://" in os.fspath(folder):
            raise UsageError(f"cache cannot be {folder!r}. Give a folder on a local disk.")
        self.files = LocalStorage(os.path.join(folder, _FOLDER, "files"))
        self._folder = Path(self.files.url)
        self._ledger = self._folder.with_name("used")
        self._opened = time.time()
        self._full_at = -math.inf
        self._has_warned = False
        self.limit = 0 if size is None else parse_size(size)
        try:
            with self._lock("ledger"):
                used = self._read_ledger()
                if size is None:
                    self.limit = (shutil.disk_usage(self._folder).free + self._count_bytes()) // 2
                if used > self.limit:
                    self._write_ledger(self._evict(self.limit, None, math.inf))
        except OSError as error:
            raise UsageError(
                f"Cannot keep a cache in {os.fspath(folder)}: {error.strerror or error}. Give "
                "cache= a folder that you may write to."
            ) from error

    def has(self, name: str) -> bool:
        """Whether the cache has a file. Asking marks it as recently used."""
        now = time.time()  # A file system's own clock is coarser than the one in `_opened`.
        try:
            os.utime(self._folder / name, (now, now))
        except PermissionError:  # Another user's file.
            return os.access(self._folder / name, os.R_OK)
        except OSError:
            return False
        return True

    def add(
        self,
        name: str,
        fetch: Callable[[], tuple[int, Iterable[Data]]],
        is_wanted: _IsWanted,
    ) -> bool:
        """Keep a file, unless another process just did. Returns whether the cache has it.

        `fetch` gives its size and its parts, which are taken only if there is room. It must not
        raise OSError.
        """
        if time.time() - self._full_at < _FULL_SECONDS:
            return False
        partial = self._folder / f"{name}{_PARTIAL}"
        try:
            with self._lock(name):
                if self.has(name):
                    return True
                size, parts = fetch()
                try:
                    if not self._reserve(partial, size, is_wanted):
                        return False
                    with open(partial, "r+b") as file:
                        file.writelines(parts)
                    with self._lock("ledger"):  # Whoever is counting must see one of its names.
                        partial.replace(self._folder / name)
                finally:
                    partial.unlink(missing_ok=True)
            self._lock_file(name).unlink(missing_ok=True)  # Whoever waits for it finds the file.
        except _StuckError:
            return False
        except OSError as error:
            self._full_at = time.time()
            self._warn_once(error)
        return self.has(name)

    def through(
        self,
        name: str,
        read: Callable[[], bytes],
        parse: Callable[[bytes], T],
        is_wanted: _IsWanted,
    ) -> T:
        """Read and parse a small file through the cache. `parse` raises ValueError for damage."""
        label = name.encode()
        if self.has(name):
            with contextlib.suppress(OSError, ValueError):
                kept = self.files.read(name)
                if kept.startswith(label):
                    return parse(kept.removeprefix(label))
            self.discard(name)
        data = read()
        value = parse(data)
        self.add(name, lambda: (len(label) + len(data), (label, data)), is_wanted)
        return value

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()

    def _reserve(self, partial: Path, size: int, is_wanted: _IsWanted) -> bool:
        """Make the file at its full size, so that whoever counts the folder counts it."""
        if size > self.limit:
            return False
        with self._lock("ledger"):
            used = self._read_ledger()
            if used + size > self.limit:
                used = self._count_bytes()
            if used + size > self.limit:
                used = self._evict(int(self.limit * (1 - _SPARE)) - size, is_wanted, self._opened)
            if used + size > self.limit:
                self._full_at = time.time()
                return False
            self._write_ledger(used + size)  # First, so that a kill leaves it too high.
            with open(partial, "wb") as file:
                file.truncate(size)
        return True

    def _evict(self, goal: int, is_wanted: _IsWanted, used_before: float) -> int:
        """Remove the files that were used longest ago. Returns the bytes that are left."""
        entries = sorted(self._entries())
        total = sum(entry.size for entry in entries)
        for entry in entries:
            if entry.name.endswith(_PARTIAL):
                total -= entry.size * self._discard_if_abandoned(entry.name)
        for entry in entries:
            if total <= goal or entry.used >= used_before:
                break
            if not entry.name.endswith(_PARTIAL) and not (is_wanted and is_wanted(entry.name)):
                (self._folder / entry.name).unlink(missing_ok=True)
                total -= entry.size
        return total

    def _discard_if_abandoned(self, name: str) -> bool:
        lock = self._lock(name.removesuffix(_PARTIAL), wait=False)
        with contextlib.suppress(_StuckError, FileNotFoundError), lock:
            (self._folder / name).unlink()
            return True
        return False

    def _entries(self) -> list[_Entry]:
        entries = []
        for file in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                entries.append(_Entry(status.st_mtime, status.st_size, file.name))
        return entries

    def _count_bytes(self) -> int:
        return sum(entry.size for entry in self._entries())

    def _read_ledger(self) -> int:
        """The recorded bytes in the folder, which may be too high but never too low."""
        try:
            return int(self._ledger.read_bytes())
        except (FileNotFoundError, ValueError):
            return self._count_bytes()

    def _write_ledger(self, used: int) -> None:
        self._ledger.write_bytes(b"%d" % used)

    @contextlib.contextmanager
    def _lock(self, name: str, wait: bool = True) -> Iterator[None]:
        """A lock that the system drops when its process dies.

        It is waited for as long as its holder keeps writing the file of that name.
        """
        import filelock

        self._folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._lock_file(name))
        progressed = time.time()
        while True:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=0)
                break
            with contextlib.suppress(FileNotFoundError):
                progressed = max(progressed, os.path.getmtime(self._folder / f"{name}{_PARTIAL}"))
            if not wait or time.time() - progressed > _STUCK_SECONDS:
                raise _StuckError("another process holds it and does nothing")
            pause(POLL_SECONDS / 10)
        try:
            yield
        finally:
            lock.release()

    def _lock_file(self, name: str) -> Path:
        return self._folder.with_name("locks") / name

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"Cannot add to the cache in {self._folder.parent}: {error.strerror or error}. "
                "Reading goes on from the store. Free some space, or lower cache_size=."
            )
