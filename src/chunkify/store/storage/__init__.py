"""Where the files are: a folder or a URL, and the lock on it."""

from chunkify.store.storage.local import LocalStorage

__all__ = ["LocalStorage"]  # Pickled stores name it here.
