"""From a path or a URL to its storage."""

from __future__ import annotations

import os

from chunkify.files.urls import with_slashes
from chunkify.store.storage.base import Storage
from chunkify.store.storage.local import LocalStorage


def open_storage(location: str | os.PathLike[str]) -> Storage:
    url = os.fspath(location).removeprefix("file://")
    if "://" not in url:
        return LocalStorage(with_slashes(os.path.expanduser(url)))
    from chunkify.store.storage.remote import RemoteStorage

    return RemoteStorage(url)
