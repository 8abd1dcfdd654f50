"""Storage in a folder."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from chunkify.store.storage.base import SCRATCH, Range


class LocalStorage:
    """A folder. Files are written aside, synced and renamed into place."""

    local = True

    def __init__(self, path: str) -> None:
        self.url = os.path.abspath(os.path.expanduser(path))

    def address(self, key: str = "") -> str:
        return str(Path(self.url, key))

    def size(self, key: str) -> int:
        return os.stat(f"{self.url}/{key}").st_size

    def version(self, key: str) -> str:
        return str(os.stat(f"{self.url}/{key}").st_mtime_ns)

    def read(self, key: str) -> bytes:
        return Path(self.url, key).read_bytes()

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        parts = []
        for key, offset, length in ranges:
            with open(f"{self.url}/{key}", "rb", buffering=0) as file:
                file.seek(offset)
                parts.append(file.read(length))
        return parts

    @contextlib.contextmanager
    def create(self, key: str) -> Iterator[BinaryIO]:
        path = Path(self.url, key)
        temporary = self.scratch() / uuid.uuid4().hex
        try:
            with open(temporary, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _make_folder(path.parent)
            os.replace(temporary, path)
            _sync_folder(path.parent)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise

    def claim(self, key: str, data: bytes) -> None:
        with open(Path(self.url, key), "xb") as file:
            file.write(data)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(Path(self.url, folder)))
        except FileNotFoundError:
            return []

    def files_below(self, folder: str) -> list[str]:
        files = (path for path in Path(self.url, folder).rglob("*") if not path.is_dir())
        return [path.relative_to(self.url).as_posix() for path in files]

    def delete(self, key: str) -> None:
        path = Path(self.url, key)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def scratch(self) -> Path:
        """A folder for unfinished files, on the store's own file system."""
        folder = Path(self.url, SCRATCH)
        _make_folder(folder)
        return folder

    def free_space(self) -> int:
        path = Path(self.url)
        return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Windows cannot open a folder, nor can a user who may not list it.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems.
            raise
    finally:
        os.close(descriptor)
