"""The store that a run writes to: what it already holds, and how a run begins and ends there."""

import contextlib
import functools
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from chunkify.conversion.options.declarations import SETTINGS, Settings, flag, option_text
from chunkify.errors import DamagedStoreError, StoreError, UsageError, advice_for
from chunkify.store.format.index import Index
from chunkify.store.format.root import PENDING, read_pending, read_root, readable_revisions
from chunkify.store.format.schema import DATA_FOLDERS, PRIVATE
from chunkify.store.storage.base import Storage, write
from chunkify.store.write.sweep import units_on_disk


@dataclass(frozen=True)
class State:
    """What a run finds at its output."""

    base: Index | None = None
    """The revision to build on."""
    generation: int = 0
    has_root: bool = True
    unlisted: frozenset[tuple[str, str]] = frozenset()
    """The units on disk, if the index that listed them is lost."""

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


@contextlib.contextmanager
def writing(storage: Storage) -> Iterator[None]:
    """Explain a failure of the disk."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot write {storage.url}: {error.strerror or error}. "
            f"{advice_for(error, 'Mend that.')} Then run the same command again: finished shards "
            "are kept."
        ) from error


def check_is_store(storage: Storage) -> None:
    """Only an empty place or a chunkify store is ever written to."""
    is_file = storage.local and os.path.isfile(storage.url)
    names = [] if is_file else [name for name in storage.names("") if not name.startswith(".")]
    if is_file or (names and PRIVATE not in names):
        raise UsageError(
            f"{storage.url} exists and is not a chunkify store, so it is left alone, even with "
            "--overwrite. Choose another output."
        )


def check_outside(storage: Storage, paths: Iterable[str]) -> None:
    root, real_folder = os.path.realpath(storage.url) + os.sep, functools.cache(os.path.realpath)
    for path in paths if storage.local else ():
        if "://" in path:
            continue
        folder, name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        if os.path.join(real_folder(folder), name).startswith(root):
            raise UsageError(
                f"The source {path} lies inside the store {storage.url}. Move it out, or choose "
                "another output."
            )


def read_state(storage: Storage, settings: dict[str, Any], overwrite: bool, repair: bool) -> State:
    pending = read_pending(storage) or {}
    try:
        root = read_root(storage)
    except DamagedStoreError:
        if not (overwrite or repair):
            raise
        root = None
    if overwrite:
        return State(None, next_generation(storage, root, pending))
    if root is None:
        return _without_root(storage, settings, pending, repair)
    try:
        base = Index(storage, root["revision"])
    except DamagedStoreError:
        if not repair:
            raise
        return State(None, root["generation"], unlisted=_finished_units(storage))
    _check_settings(storage, base.history.settings, settings)
    return State(base, root["generation"])


def next_generation(storage: Storage, root: dict[str, Any] | None, pending: dict[str, Any]) -> int:
    """The generation of a run that starts anew. An interrupted one goes on in its own."""
    if root:
        return int(root["generation"]) + 1
    after_lost_root = [index.history.generation + 1 for index in readable_revisions(storage)]
    return max([pending.get("generation", 0), *after_lost_root])


def _without_root(
    storage: Storage, settings: dict[str, Any], pending: dict[str, Any], repair: bool
) -> State:
    """A new store, an unfinished one, or one whose root is lost."""
    if not any(storage.names(folder) for folder in DATA_FOLDERS):
        return State(None, pending.get("generation", 0))
    revisions = readable_revisions(storage)
    # Only the run that makes a store, the first generation, works without a root.
    is_unfinished = pending.get("generation") == 0
    if not is_unfinished and not repair:
        raise DamagedStoreError(
            f"{storage.url} has lost its zarr.json. Run the command that made it with --repair, "
            "or start anew with --overwrite."
        )
    if revisions:
        # Each revision knows the units of those before it.
        base = max(revisions, key=lambda index: (index.history.generation, len(index.units_ever())))
        _check_settings(storage, base.history.settings, settings)
        return State(base, base.history.generation, has_root=False)
    if not pending:
        return State(unlisted=_finished_units(storage))
    _check_settings(storage, pending["settings"], settings)
    return State(None, pending["generation"])


def _finished_units(storage: Storage) -> frozenset[tuple[str, str]]:
    return frozenset((path, token) for path, token in units_on_disk(storage).items() if token)


def _check_settings(storage: Storage, before: dict[str, Any], now: dict[str, Any]) -> None:
    def shown(value: object) -> str:
        if value is None or isinstance(value, bool):
            return "given" if value else "not given"
        return option_text(value)

    if before.get("derived"):
        raise UsageError(
            f"{storage.url} holds a prediction. Choose another output, or use --overwrite."
        )
    defaults = dict.fromkeys(SETTINGS) | Settings().to_json()
    before, now = (
        defaults | before,
        defaults | now,
    )  # An option that is not recorded has its default.
    if _is_moved(before["like"], now["like"]):
        before["like"] = now["like"]
    changes = [
        f"{flag(key)} was {shown(before[key])} and is {shown(value)}"
        for key, value in now.items()
        if _plain(before[key]) != _plain(value)
    ]
    if changes:
        raise UsageError(
            f"{storage.url} was made by a different recipe: {'; '.join(changes)}. Use the same "
            "options, another output, or --overwrite to start anew."
        )


def _is_moved(old: str | None, new: str | None) -> bool:
    """Whether `--like` only moved. What was taken from it is kept in the store."""
    if not old or not new or "://" in old:
        return False
    return not os.path.exists(old) and os.path.basename(old) == os.path.basename(new)


def _plain(value: object) -> object:
    """A size of 8 and one of 8,8,8 are the same."""
    return value[:1] if isinstance(value, list) and len(set(value)) == 1 else value


def begin(storage: Storage, state: State, settings: dict[str, Any], command: str) -> None:
    """Mark the store as being written, and by which command."""
    pending = {"command": command, "settings": settings, "generation": state.generation}
    if read_pending(storage) != pending:
        write(storage, PENDING, json.dumps(pending).encode())
