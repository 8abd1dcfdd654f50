"""Errors that name the file which could not be read."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from chunkify.errors import ChunkifyError, SourceError

GDALS_PREFIX = re.compile(r"/vsiriopener_\w+/")
"""What GDAL puts before the name of a file that it reads through Python."""
_NOT_THE_FILES_FAULT = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
)


class NoImageError(SourceError):
    """A folder that a search may pass over: nothing in it is an image that was asked for."""


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Turn whatever a format's library raises into an error that names the file."""
    try:
        yield
    except (ChunkifyError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            raise
        if isinstance(error, FileNotFoundError):
            raise SourceError(
                f"{error.filename or path} does not exist. Check the path."
            ) from error
        cause = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        if os.strerror(errno.EMFILE) in str(error):  # GDAL and ITK pass on only the words.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), path) from error
        raise unreadable(path, GDALS_PREFIX.sub("", cause[-1]).rstrip(". ")) from error


def unreadable(path: str, cause: str) -> SourceError:
    return SourceError(f"{path} cannot be read: {cause}. Copy or export the file again.")
