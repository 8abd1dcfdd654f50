"""The file operations that readers need, for paths, URLs and members of zip archives alike.

An archive counts as a folder, so that `scans.zip/a.nii` is one of its members.
"""

import contextlib
import io
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from typing import IO, Any

from chunkify.errors import SourceError
from chunkify.files import remote
from chunkify.files.archives import Archive
from chunkify.files.entries import FOLDER, Entry, Memo
from chunkify.files.temporary import LocalCopy, needing_room
from chunkify.files.urls import is_url, join
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import thread_pool

REQUESTS_AT_ONCE = 32
_ZIP = re.compile(r"\.zip(?=[/\\]|$)", re.IGNORECASE)
_OTHER_ARCHIVE = re.compile(r"\.(tar(\.\w{2,3})?|tgz|7z|rar)(?=[/\\]|$)", re.IGNORECASE)
_MEMBER_START = MIB  # How much of a member is unpacked into memory when it is opened.

_archives: Memo[Archive] = Memo(64)
_copies: Memo[LocalCopy] = Memo(16)


def is_plain(path: str) -> bool:
    """Whether a path is on a disk: neither a URL nor in a zip archive."""
    return not is_url(path) and (".zip" not in path.lower() or _in_archive(path) is None)


def entry(path: str, current: bool = False) -> Entry | None:
    """Return a path's size and version, or None if it is missing. `current` skips the cache."""
    if inside := _in_archive(path):
        archive, member = inside
        if current and is_url(archive) and _direct_entry(archive, True) != _direct_entry(archive):
            return None
        return _archive(archive).entry(member) if member else FOLDER
    return _direct_entry(path, current)


def exists(path: str) -> bool:
    return os.path.lexists(path) if is_plain(path) else entry(path) is not None


def may_exist(path: str) -> bool:
    """Like `is_file`, for a guessed name such as a sidecar's: a refusal counts as missing."""
    if is_url(path) and not _in_archive(path) and not remote.may_exist(path):
        return False
    return is_file(path)


def is_file(path: str) -> bool:
    found = entry(path)
    return found is not None and not found.is_folder


def is_special(path: str) -> bool:
    """Whether it is a named pipe, a device or a socket, whose reading might never end."""
    return not (os.path.isfile(path) or os.path.isdir(path)) and os.path.exists(path)


def check_not_special(path: str) -> None:
    if is_special(path):
        raise SourceError(f"{path} is a named pipe or a device. Save its data in an ordinary file.")


def check_not_in_other_archive(path: str) -> None:
    for found in _OTHER_ARCHIVE.finditer(path):
        if is_file(archive := path[: found.end()]):
            raise SourceError(
                f"{archive} is an archive that cannot be read in parts. Unpack it, or pack its "
                "files into a zip archive."
            )


def is_folder(path: str) -> bool:
    return entry(path) == FOLDER


def is_archive(path: str) -> bool:
    return path.lower().endswith(".zip") and _in_archive(path) == (path, "")


def leads_back(folder: str) -> bool:
    """Whether a folder is a symbolic link to one of its own ancestors."""
    parent = os.path.realpath(os.path.dirname(folder)) + os.sep
    return os.path.islink(folder) and parent.startswith(os.path.realpath(folder) + os.sep)


def size(path: str) -> int:
    return os.path.getsize(path) if is_plain(path) else _file_entry(path).size


def listing(folder: str) -> dict[str, bool]:
    """Map each name in a folder to whether it is a subfolder. An archive counts as a file."""
    if inside := _in_archive(folder):
        entries = _archive(inside[0]).folders.get(inside[1], {})
    elif is_url(folder):
        entries = remote.listing(folder)
    else:
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(folder) as items,
        ):
            return {item.name: _is_folder(item) for item in items}
        return {}
    return {name: found.is_folder for name, found in entries.items()}


def list_ahead(folders: Iterable[str]) -> None:
    """Fetch many remote listings in parallel, and cache them for later calls of `listing`."""
    if urls := [folder for folder in folders if is_url(folder) and not _ZIP.search(folder)]:
        with thread_pool(REQUESTS_AT_ONCE, "list") as pool:
            list(pool.map(listing, urls))


def files_below(folder: str) -> Iterator[str]:
    paths = {
        join(folder, name): is_subfolder for name, is_subfolder in sorted(listing(folder).items())
    }
    list_ahead(path for path, is_subfolder in paths.items() if is_subfolder)
    for path, is_subfolder in paths.items():
        yield from files_below(path) if is_subfolder else [path]


def open_file(path: str) -> Any:
    """Open a file as a seekable binary stream."""
    inside = _in_archive(path)
    if not inside or not inside[1]:
        return _open_direct(path)
    found = _file_entry(path)
    with _archive(inside[0]).open(inside[1]) as stream:
        start = stream.read(_MEMBER_START + 1)
    if len(start) == found.size:
        return io.BytesIO(start)
    return io.BufferedReader(_Member(path, start))


def read_start(path: str, count: int = -1) -> bytes:
    """Read the first `count` bytes of a file, or by default all of it."""
    with open_file(path) as file:
        return bytes(file.read(count))


@contextlib.contextmanager
def on_disk(path: str, companions: Iterable[str] = ()) -> Iterator[str]:
    """Yield a local path to the file, copying it and its `companions` beside it if need be."""
    if is_plain(path):
        yield path
    else:
        copy = _local_copy(path, tuple(companions))
        yield copy.path


class _Member(remote.SizedFile):
    """A large archive member. Its start is in memory, and a read past that unpacks a copy."""

    def __init__(self, path: str, start: bytes) -> None:
        super().__init__(size(path))
        self._path, self._start = path, start
        self._unpacked: tuple[LocalCopy, IO[bytes]] | None = None

    def bytes_at(self, start: int, count: int) -> bytes:
        if start + count <= len(self._start):
            return self._start[start : start + count]
        if self._unpacked is None:
            copy = _local_copy(self._path, ())
            self._unpacked = copy, open(copy.path, "rb")  # noqa: SIM115
        _, file = self._unpacked  # The copy is held only so that it is not deleted.
        file.seek(start)
        return file.read(count)

    def close(self) -> None:
        if self._unpacked:
            self._unpacked[1].close()
        self._unpacked = None
        super().close()


def _local_copy(path: str, companions: tuple[str, ...]) -> LocalCopy:
    @needing_room()
    def make() -> LocalCopy:
        copy = LocalCopy(os.path.basename(path))
        for name in (os.path.basename(path), *companions):
            target = os.path.normpath(os.path.join(copy.folder, name))
            if target.startswith(copy.folder + os.sep):  # A header may name any path.
                os.makedirs(os.path.dirname(target), exist_ok=True)
                with (
                    _open_for_copying(join(os.path.dirname(path), name)) as source,
                    open(target, "wb") as to,
                ):
                    shutil.copyfileobj(source, to, 8 * MIB)
        return copy

    return _copies.get((path, _file_entry(path), companions), make)


def _open_for_copying(path: str) -> Any:
    _file_entry(path)  # It raises if the file is missing.
    inside = _in_archive(path)
    return _archive(inside[0]).open(inside[1]) if inside else _open_direct(path)


def _is_folder(item: os.DirEntry[str]) -> bool:
    return os.path.isdir(item.path) if item.is_symlink() else item.is_dir()  # Links may loop.


def _file_entry(path: str) -> Entry:
    found = entry(path)
    if found is None or found.is_folder:
        raise FileNotFoundError(2, "No such file or directory", path)
    return found


def _open_direct(path: str) -> Any:
    if is_url(path):
        return remote.open_url(path)
    check_not_special(path)
    return open(path, "rb")


def _direct_entry(path: str, current: bool = False) -> Entry | None:
    """Look up a path or URL without looking inside archives."""
    if is_url(path):
        return remote.current_entry(path) if current else remote.entry(path)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return FOLDER if stat.S_ISDIR(status.st_mode) else Entry(status.st_size, status.st_mtime_ns)


def _in_archive(path: str) -> tuple[str, str] | None:
    """Split a path into archive and member ('' for the archive itself); None if not in one."""
    for found in _ZIP.finditer(path):
        archive = path[: found.end()]
        if _direct_entry(archive) not in (None, FOLDER):
            return archive, path[found.end() :].replace("\\", "/").strip("/")
    return None


def _archive(path: str) -> Archive:
    key = path, _direct_entry(path), os.getpid()
    return _archives.get(key, lambda: Archive(path, _open_direct(path)))
