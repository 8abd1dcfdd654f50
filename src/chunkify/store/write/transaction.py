"""How `convert` and `predict` change a store: lock, begin, commit, sweep."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from chunkify.errors import StoreError, UsageError, advice_for
from chunkify.runtime.threads import pause
from chunkify.store.format import metadata
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.history import FORMAT, History, Pending
from chunkify.store.format.index import Index, index_key
from chunkify.store.format.inputs import Inputs
from chunkify.store.format.root import PENDING, read_root
from chunkify.store.format.schema import Schema
from chunkify.store.format.units import PRIVATE
from chunkify.store.storage.base import SCRATCH, Storage, read_optional, write
from chunkify.store.storage.lock import BusyError, exclusive
from chunkify.store.write.commit import write_changed
from chunkify.store.write.index_writer import encode_index
from chunkify.store.write.sweep import sweep_all_but, sweep_unfinished

_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Revision:
    """All that a commit makes visible. `sizes` has each unit's bytes, by its path."""

    schema: Schema
    history: History
    records: Sequence[CaseRecord]
    sizes: dict[str, int]
    inputs: Inputs


@dataclass(frozen=True)
class Transaction:
    """A change to a store. Parts of a job only `begin`; the run that commits holds the lock."""

    storage: Storage

    @contextlib.contextmanager
    def locked(self, may_wait: bool = False) -> Iterator[bool]:
        """Hold the store's lock, and yield whether this run had to wait for it."""
        with contextlib.ExitStack() as stack:
            for attempt in itertools.count():
                try:
                    stack.enter_context(exclusive(self.storage))
                except BusyError:
                    if not may_wait:
                        raise
                    pause(_RETRY_SECONDS)
                else:
                    stack.callback(self._delete_scratch)
                    yield attempt > 0
                    return

    def begin(self, pending: Pending) -> None:
        """Mark the store as being written, and by which command."""
        mark = json.dumps(pending.to_json()).encode()
        if read_optional(self.storage, PENDING) != mark:
            write(self.storage, PENDING, mark)

    def commit(self, revision: Revision, replaces: str | None, prune: bool) -> Index:
        """Write the index, swap the root to name it, and sweep. All shards are on disk by now."""
        storage = self.storage
        name, data = encode_index(**vars(revision))
        write_changed(storage, {**metadata.shared_documents(), index_key(name): data})
        if replaces is not None and (read_root(storage) or {}).get("revision") != replaces:
            raise StoreError(
                f"Another run changed {storage.url} meanwhile. Run this command again."
            )
        root = metadata.root_document(name, revision.history.generation, FORMAT)
        write_changed(storage, {"zarr.json": root})
        index = Index(storage, name)
        self.sweep(index, prune)
        return index

    def sweep(self, index: Index, prune: bool) -> None:
        """Remove what unfinished runs left, and with `prune` all that the index does not list."""
        if prune:
            sweep_all_but(self.storage, index.revision, index.units_ever())
        else:
            sweep_unfinished(self.storage, index.units_ever())
        self.storage.delete(PENDING)

    def _delete_scratch(self) -> None:
        with contextlib.suppress(OSError):
            self.storage.delete(SCRATCH)


@contextlib.contextmanager
def transaction(storage: Storage) -> Iterator[Transaction]:
    """Refuse a place that holds anything but a store, and explain any failure of the disk."""
    try:
        is_file = storage.local and os.path.isfile(storage.url)
        names = [] if is_file else [name for name in storage.names("") if not name.startswith(".")]
        if is_file or (names and PRIVATE not in names):
            raise UsageError(
                f"{storage.url} exists and is not a chunkify store, so it is left alone, even with "
                "--overwrite. Choose another output."
            )
        yield Transaction(storage)
    except OSError as error:
        raise StoreError(
            f"Cannot write {storage.url}: {error.strerror or error}. "
            f"{advice_for(error, 'Mend that.')} Then run the same command again: finished shards "
            "are kept."
        ) from error
