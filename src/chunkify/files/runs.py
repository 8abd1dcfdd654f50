"""The scope of one run, which limits how long file caches and URL secrets are kept."""

import contextlib
from collections.abc import Iterator

from chunkify.files.entries import forget
from chunkify.files.urls import forget_secrets

_running: list[None] = []


@contextlib.contextmanager
def one_run() -> Iterator[None]:
    """Clear the file caches around a block, and forget URL secrets when the last run ends."""
    _running.append(None)
    forget()
    try:
        yield
    finally:
        forget()
        _running.pop()
        if not _running:
            forget_secrets()
