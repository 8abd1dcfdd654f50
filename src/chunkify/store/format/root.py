"""Which revision of a store is current, and whether a run is writing it."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from chunkify.errors import DamagedStoreError, StoreError, advice_for
from chunkify.store.format.copies import CacheUse
from chunkify.store.format.history import FORMAT, Pending
from chunkify.store.format.index import REVISIONS, Index
from chunkify.store.format.shard import damaged
from chunkify.store.format.units import PRIVATE
from chunkify.store.storage.base import Storage, read_optional
from chunkify.store.storage.cache import DiskCache

PENDING = f"{PRIVATE}/pending.json"
"""Says which command is writing the store. It is removed when the store is committed."""


def read_root(storage: Storage) -> dict[str, Any] | None:
    """Read chunkify's attributes of the root group, if the store was ever committed."""
    data = read_optional(storage, "zarr.json")
    try:
        root = None if data is None else json.loads(data).get("attributes", {}).get("chunkify")
        newer = root is not None and root["format"] > FORMAT
    except (ValueError, AttributeError, KeyError, TypeError):
        raise damaged(storage, "zarr.json", "it is not the JSON that was written") from None
    if root is not None and newer:
        raise StoreError(
            f"{storage.url} has format {root['format']}, and this chunkify reads up to format "
            f"{FORMAT}. Upgrade chunkify."
        )
    return root


def read_pending(storage: Storage) -> Pending | None:
    try:
        return Pending.from_json(json.loads(read_optional(storage, PENDING) or b""))
    except (ValueError, TypeError, KeyError):
        return None


def readable_revisions(storage: Storage) -> list[Index]:
    """Return every revision whose index is whole, whatever the root says."""
    revisions = []
    for name in storage.names(REVISIONS):
        with contextlib.suppress(DamagedStoreError):
            revisions.append(Index(storage, name))
    return revisions


def open_index(storage: Storage, cache: DiskCache | None = None) -> Index:
    """Open the index of the store's current revision."""
    try:
        if root := read_root(storage):
            use = CacheUse.of(cache, storage) if cache else None
            return Index(storage, str(root.get("revision")), use)
        if pending := read_pending(storage):
            raise StoreError(f"{storage.url} is unfinished. Finish it with:\n  {pending.command}")
    except OSError as error:
        advice = advice_for(error, "Check its permissions.")
        raise StoreError(f"Cannot read {storage.url}: {error}. {advice}") from error
    raise StoreError(
        f"There is no chunkify store at {storage.url}. Check the path, or make one with "
        "`chunkify convert`."
    )
