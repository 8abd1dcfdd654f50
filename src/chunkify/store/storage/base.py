"""The files of a store, on a local disk or behind an fsspec URL."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol

from chunkify.store.format.units import PRIVATE

Range = tuple[str, int, int]
"""A key, an offset and a length."""

Data = bytes | memoryview

SCRATCH = f"{PRIVATE}/scratch"


class Storage(Protocol):
    """Files by key. A missing one is a FileNotFoundError, and a write is all or nothing."""

    url: str
    """Where the store is, without secrets."""
    local: bool

    def address(self, key: str = "") -> str:
        """The path or URL by which another program opens a key, with the user's secrets."""

    def size(self, key: str) -> int: ...

    def version(self, key: str) -> str:
        """Text that changes when the file is written again, as far as the storage tells."""

    def read(self, key: str) -> bytes: ...

    def read_ranges(self, ranges: Sequence[Range]) -> Sequence[Data]:
        """The bytes of each range; fewer than asked where the file ends early."""

    def create(self, key: str) -> AbstractContextManager[BinaryIO]:
        """A file that appears under `key`, durably, when the block ends without an error."""

    def claim(self, key: str, data: bytes) -> None:
        """Write a file, or raise FileExistsError if another writer came first."""

    def names(self, folder: str) -> list[str]: ...

    def files_below(self, folder: str) -> list[str]:
        """The keys of all the files in a folder and in its subfolders."""

    def delete(self, key: str) -> None:
        """Remove a file or a whole folder, if it is there."""


def write(storage: Storage, key: str, data: bytes) -> None:
    with storage.create(key) as file:
        file.write(data)


def read_optional(storage: Storage, key: str) -> bytes | None:
    try:
        return storage.read(key)
    except (FileNotFoundError, NotADirectoryError):
        return None
