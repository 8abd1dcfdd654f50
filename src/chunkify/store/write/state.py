"""What a run finds at its output: a store, an unfinished one, a damaged one, or nothing."""

from dataclasses import dataclass
from typing import Any

from chunkify.errors import DamagedStoreError
from chunkify.store.format.history import Pending
from chunkify.store.format.index import Index
from chunkify.store.format.root import read_pending, read_root, readable_revisions
from chunkify.store.format.units import DATA_FOLDERS
from chunkify.store.storage.base import Storage
from chunkify.store.write.sweep import units_on_disk


@dataclass(frozen=True)
class State:
    base: Index | None = None
    """The revision to build on."""
    generation: int = 0
    has_root: bool = True
    unlisted: frozenset[tuple[str, str]] = frozenset()
    """The units on disk, if the index that listed them is lost."""
    pending: Pending | None = None
    """The mark of the first run, if that has not finished."""
    has_data: bool = True

    @property
    def revision(self) -> str | None:
        return None if self.base is None else self.base.revision

    @property
    def units(self) -> set[tuple[str, str]]:
        """The path and token of every unit that some revision uses."""
        return set(self.unlisted) if self.base is None else self.base.units_ever()

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each current unit, by its path."""
        if self.base is None:
            return {}
        sizes = self.base.unit_sizes.tolist()
        return {self.base.unit(number).path: size for number, size in enumerate(sizes)}


def read_state(storage: Storage, overwrite: bool, repair: bool) -> State:
    """Find what the output holds. Damage is an error, unless the run overwrites or repairs it."""
    pending = read_pending(storage)
    try:
        root = read_root(storage)
    except DamagedStoreError:
        if not (overwrite or repair):
            raise
        root = None
    if overwrite:
        return State(None, next_generation(storage, root, pending))
    if root is None:
        return _without_root(storage, pending, repair)
    try:
        return State(Index(storage, root["revision"]), root["generation"])
    except DamagedStoreError:
        if not repair:
            raise
        return State(None, root["generation"], unlisted=_finished_units(storage))


def has_data(storage: Storage) -> bool:
    return any(storage.names(folder) for folder in DATA_FOLDERS)


def next_generation(storage: Storage, root: dict[str, Any] | None, pending: Pending | None) -> int:
    """Return the generation of a run that starts anew. An interrupted one keeps its number."""
    if root:
        return int(root["generation"]) + 1
    after_lost_root = [index.history.generation + 1 for index in readable_revisions(storage)]
    return max([pending.generation if pending else 0, *after_lost_root])


def _without_root(storage: Storage, pending: Pending | None, repair: bool) -> State:
    """Tell apart a new store, an unfinished one, and one whose root is lost."""
    if not has_data(storage):
        return State(None, pending.generation if pending else 0, pending=pending, has_data=False)
    # Only the run that makes a store, the first generation, works without a root.
    if not (pending and pending.generation == 0) and not repair:
        raise DamagedStoreError(
            f"{storage.url} has lost its zarr.json. Run the command that made it with --repair, "
            "or start anew with --overwrite."
        )
    if revisions := readable_revisions(storage):
        # Each revision knows the units of those before it.
        base = max(revisions, key=lambda index: (index.history.generation, len(index.units_ever())))
        return State(base, base.history.generation, has_root=False)
    if not pending:
        return State(unlisted=_finished_units(storage))
    return State(None, pending.generation, pending=pending)


def _finished_units(storage: Storage) -> frozenset[tuple[str, str]]:
    return frozenset((path, token) for path, token in units_on_disk(storage).items() if token)
