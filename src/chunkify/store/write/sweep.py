"""Delete what a store no longer needs. Nothing else removes a store's data.

Two rules guard every deletion. A file must be one that chunkify wrote. And a finished unit, which
some revision may have listed, goes only when the user has asked for it.
"""

import functools
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from chunkify.store.format.index import REVISIONS, index_key
from chunkify.store.format.root import readable_revisions
from chunkify.store.format.units import DATA_FOLDERS, SAMPLES, TOKEN_DIGITS
from chunkify.store.storage.base import Storage

_UNIT_FOLDER = re.compile(rf"(?:cases/[\w-]+\.|stacks/)([0-9a-f]{{{TOKEN_DIGITS}}})")
_DIGEST = re.compile(r"[0-9a-f]{24,32}")
_SHARD = re.compile(r"c(\.\d+)+")
_METADATA = "zarr.json"


def units_on_disk(storage: Storage) -> dict[str, str | None]:
    """Map the folders named like units to their tokens, or to None without a samples file."""
    tokens = {token[:TOKEN_DIGITS]: token for token in storage.names(SAMPLES)}
    paths = (f"{folder}/{name}" for folder in DATA_FOLDERS for name in storage.names(folder))
    matches = filter(None, map(_UNIT_FOLDER.fullmatch, paths))
    return {match[0]: tokens.get(match[1]) for match in matches}


def sweep_unfinished(storage: Storage, needed: Collection[tuple[str, str]]) -> None:
    """Delete the shards that interrupted runs left. `needed` holds (path, token) pairs."""
    needed_paths = {path for path, _ in needed}
    for path, token in units_on_disk(storage).items():
        if path not in needed_paths and token is None:
            _delete_if_only_shards(storage, path)


def sweep_all_but(storage: Storage, revision: str, needed: Collection[tuple[str, str]]) -> None:
    """Delete every other revision and every other unit, as `--prune` and `--overwrite` ask."""

    @functools.cache
    def listed_paths() -> set[str]:
        return {path for index in readable_revisions(storage) for path, _ in index.units_ever()}

    needed_paths = {path for path, _ in needed}
    is_finished = {
        path: token is not None or path in listed_paths()
        for path, token in units_on_disk(storage).items()
        if path not in needed_paths
    }
    _delete_digests(storage, REVISIONS, {index_key(revision)})
    for path, finished in is_finished.items():
        if finished:
            _delete_unit(storage, path)
        else:
            _delete_if_only_shards(storage, path)
    _delete_digests(storage, SAMPLES, {f"{SAMPLES}/{token}" for _, token in needed})


def _delete_digests(storage: Storage, folder: str, needed: Collection[str]) -> None:
    for name in filter(_DIGEST.fullmatch, storage.names(folder)):
        if f"{folder}/{name}" not in needed:
            storage.delete(f"{folder}/{name}")


def _delete_if_only_shards(storage: Storage, path: str) -> None:
    files = list(map(PurePosixPath, storage.files_below(path)))
    if files and all(_SHARD.fullmatch(file.name) for file in files):
        storage.delete(path)


def _delete_unit(storage: Storage, path: str) -> None:
    """Delete a unit, except files that a user added and the Zarr metadata of their folders."""
    files = list(map(PurePosixPath, storage.files_below(path)))
    added = {file for file in files if file.name != _METADATA and not _SHARD.fullmatch(file.name)}
    if not added:
        return storage.delete(path)
    shared_folders = {folder for file in added for folder in file.parents}
    for file in set(files) - added:
        *_, outermost = (part for part in (file, *file.parents) if part not in shared_folders)
        if outermost.name != _METADATA:
            storage.delete(str(outermost))
