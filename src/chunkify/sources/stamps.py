"""Notice a file that changes between the reading of its header and that of its voxels."""

import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from chunkify.errors import SourceError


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
        status = os.stat(path)
        identity = status.st_ino, status.st_ctime_ns
        return cls(path, status.st_size, status.st_mtime_ns, socket.gethostname(), identity)

    @classmethod
    def of_folder(cls, path: str) -> "Stamp":
        """The total size and the latest time of all the files below it."""
        size = modified = 0
        for folder, _, names in os.walk(path):
            for status in (os.stat(os.path.join(folder, name)) for name in names):
                size, modified = size + status.st_size, max(modified, status.st_mtime_ns)
        return cls(path, size, modified, socket.gethostname(), None)

    def holds(self) -> bool:
        if self.identity is None:
            return True
        try:
            now = Stamp.of(self.path)
        except FileNotFoundError:
            return False
        same_file = now.identity == self.identity or now.host != self.host
        return same_file and (now.size, now.modified) == (self.size, self.modified)


def stamps_of(paths: Iterable[str]) -> tuple[Stamp, ...]:
    """Folders and GDAL's virtual paths have none."""
    files = (path for path in paths if not path.startswith("/vsi") and not os.path.isdir(path))
    return tuple(map(Stamp.of, files))


def check_unchanged(stamps: Iterable[Stamp]) -> None:
    for stamp in stamps:
        if not stamp.holds():
            raise SourceError(
                f"{stamp.path} was changed or removed during this run, so it was not stored. Wait "
                "until nothing writes to it, and run the same command again."
            )
