"""How long what is known of files, and the secrets in their URLs, are kept."""

import contextlib
from collections.abc import Iterator

from chunkify.files.entries import forget
from chunkify.files.urls import forget_secrets

_running: list[None] = []


@contextlib.contextmanager
def one_run() -> Iterator[None]:
    """See the files as they are now. Secrets go when the last of this process's runs ends."""
    _running.append(None)
    forget()
    try:
        yield
    finally:
        forget()
        _running.pop()
        if not _running:
            forget_secrets()
