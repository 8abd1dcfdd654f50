"""Files in the system's temporary folder."""

import contextlib
import errno
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator

from chunkify.errors import StoreError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class LocalCopy:
    """A temporary file for a library that takes only paths. It is deleted with this object."""

    def __init__(self, name: str) -> None:
        self.folder = tempfile.mkdtemp(prefix="chunkify-")
        self.path = os.path.join(self.folder, name)
        weakref.finalize(self, _remove, self.folder, os.getpid())


@contextlib.contextmanager
def needing_room(folder: str | None = None) -> Iterator[None]:
    """Report a full disk as a full TMPDIR, unless the block writes to a given `folder`."""
    try:
        yield
    except Exception as error:
        # SQLite gives a message, but no errno.
        is_full = getattr(error, "errno", None) in _FULL or "disk is full" in str(error)
        if folder is not None or not is_full:
            raise
        raise StoreError(
            f"The temporary folder {tempfile.gettempdir()} is full. Set TMPDIR to a folder with "
            "more room, and run the same command again."
        ) from error


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
