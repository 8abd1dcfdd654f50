"""Read the headers of many files. The parts of a job array share that work."""

import contextlib
import io
import os
import pickle
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify import __version__
from chunkify.conversion.fields import Fields, read_header
from chunkify.errors import SourceError
from chunkify.files.access import REQUESTS_AT_ONCE
from chunkify.files.urls import is_url
from chunkify.runtime.threads import thread_pool
from chunkify.sources.source import Source
from chunkify.sources.stamps import changed
from chunkify.store.format.schema import digest
from chunkify.store.storage.base import SCRATCH, Storage, read_optional, write

Key = tuple[str, str]
"""A file's field and its path."""
Header = Source | SourceError

_BLOCK, _BLOCKS_A_PART = 256, 4
_QUICK_SECONDS = 5e-4  # A header that takes less waits for no disk, so threads would only compete.
_HEADER_MODULES = ("chunkify.sources.", "chunkify.geometry")
_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
_HEADER_PARTS = {
    *(("builtins", name) for name in ("slice", "range")),
    ("functools", "partial"),
    *(("numpy", name) for name in ("dtype", "ndarray")),
    *((f"{_CORE}.multiarray", name) for name in ("_reconstruct", "scalar")),
    (f"{_CORE}.numeric", "_frombuffer"),
}


@dataclass(frozen=True)
class Sharing:
    """Which of how many parts this run is, from 1, and the store where they meet."""

    storage: Storage
    part: int
    parts: int


class HeaderReader:
    def __init__(
        self, fields: Fields, arrays: Mapping[str, Any], workers: int, sharing: Sharing | None
    ) -> None:
        self._fields, self._arrays, self._workers = fields, arrays, workers
        self._sharing = None if arrays else sharing

    def read(self, keys: Sequence[Key], advance: Callable[[int], None]) -> dict[Key, Header]:
        ways = _BLOCKS_A_PART * self._sharing.parts if self._sharing else 1
        size = max(1, min(_BLOCK, len(keys) // ways))
        blocks = [keys[at : at + size] for at in range(0, len(keys), size)]
        if self._sharing:  # Each part begins elsewhere, and finds the rest done by the others.
            first = len(blocks) * (self._sharing.part - 1) // self._sharing.parts
            blocks = blocks[first:] + blocks[:first]
        found: dict[Key, Header] = {}
        is_quick = False
        threads = (
            REQUESTS_AT_ONCE if any(is_url(path) for _, path in keys) else min(self._workers, 8)
        )
        with thread_pool(threads, "header") as pool:
            for block in blocks:
                name = self._name(block) if self._sharing else ""
                found |= self._shared(name, block)
                missing = [key for key in block if key not in found]
                if missing:
                    began, each = time.perf_counter(), map if is_quick else pool.map
                    found |= zip(missing, each(self._one, missing), strict=True)
                    is_quick = time.perf_counter() - began < len(missing) * _QUICK_SECONDS
                    self._share(name, [found[key] for key in block])
                advance(len(block))
        return {key: found[key] for key in keys}

    def _one(self, key: Key) -> Header:
        try:
            return read_header(self._fields[key[0]], key[1], self._arrays)
        except SourceError as error:
            return error

    def _name(self, block: Sequence[Key]) -> str:
        """A new sidecar changes its folder's time, and so this name."""
        files: list[object] = list(block)
        for folder in sorted({p if os.path.isdir(p) else os.path.dirname(p) for _, p in block}):
            with contextlib.suppress(OSError):
                files.append(os.stat(folder).st_mtime_ns)
        return f"{SCRATCH}/headers-{digest(__version__, repr(self._fields), files)}"

    def _share(self, name: str, headers: list[Header]) -> None:
        if self._sharing:
            sources = [own if isinstance(own, Source) else None for own in headers]
            write(self._sharing.storage, name, zlib.compress(pickle.dumps(sources), 1))

    def _shared(self, name: str, block: Sequence[Key]) -> dict[Key, Header]:
        """What another part has read, of the files that have not changed since."""
        data = self._sharing and read_optional(self._sharing.storage, name)
        if data:
            with contextlib.suppress(Exception):  # Unpickling can raise anything.
                sources = _HeaderUnpickler(io.BytesIO(zlib.decompress(data))).load()
                stale = set(changed(stamp for own in sources if own for stamp in own.stamps))
                return {
                    key: source
                    for key, source in zip(block, sources, strict=True)
                    if source and all(own.identity and own not in stale for own in source.stamps)
                }
        return {}


class _HeaderUnpickler(pickle.Unpickler):
    """Loads only what headers are made of, since others may be able to write to the store."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _HEADER_PARTS:
            return super().find_class(module, name)
        if module.startswith(_HEADER_MODULES) and "." not in name:
            found = super().find_class(module, name)
            if getattr(found, "__module__", None) == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a header")
