"""Read the headers of many files. The parts of a job array share that work."""

import contextlib
import io
import itertools
import os
import pickle
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify import __version__
from chunkify.errors import SourceError
from chunkify.files.access import REQUESTS_AT_ONCE
from chunkify.files.urls import ARRAY_PREFIX, is_url
from chunkify.numeric.digests import digest
from chunkify.runtime.threads import thread_pool
from chunkify.sources.ops.values import nonzero_extent
from chunkify.sources.readers import inspect, inspect_array
from chunkify.sources.source import Content, MultiCase, Source
from chunkify.sources.stamps import changed
from chunkify.spec.roles import MASK
from chunkify.spec.rules import StoreSpec
from chunkify.store.storage.base import SCRATCH, Storage, read_optional, write

Key = tuple[str, str]
"""A file's field and its path."""
Header = Content | SourceError
Headers = Mapping[Key, Header]

_BLOCK_FILES = 256
_BLOCKS_PER_PART = 4
_QUICK_SECONDS = 5e-4  # A header that takes less waits for no disk, so threads would only compete.
_HEADER_MODULES = ("chunkify.sources.", "chunkify.geometry.")
_CORE = "numpy.core" if np.__version__.startswith("1.") else "numpy._core"
_HEADER_GLOBALS = {
    *(("builtins", name) for name in ("slice", "range")),
    ("functools", "partial"),
    *(("numpy", name) for name in ("dtype", "ndarray")),
    *((f"{_CORE}.multiarray", name) for name in ("_reconstruct", "scalar")),
    (f"{_CORE}.numeric", "_frombuffer"),
}


def read_header(spec: StoreSpec, name: str, path: str, arrays: Mapping[str, Any]) -> Content:
    """Read the header of one of a field's files, or of one of the `arrays` in memory."""
    rules = spec.fields[name]
    if path.startswith(ARRAY_PREFIX) and path not in arrays:
        raise SourceError(f"{path} was an array in memory, so no file has its voxels.")
    content = inspect_array(path, arrays[path], rules) if path in arrays else inspect(path, rules)
    if spec.grid.crop == "nonzero" and rules.role is not MASK and isinstance(content, Source):
        return content.noting(extent=nonzero_extent(content))  # Here, so that parts share it.
    return content


def first_source(header: Header) -> Source | None:
    """Return a header's pixels, or those of its first case. Shapes and errors have none."""
    source = header.first if isinstance(header, MultiCase) else header
    return source if isinstance(source, Source) else None


@dataclass(frozen=True)
class Sharing:
    """The store through which parts share headers, and this part's number, counted from 1."""

    storage: Storage
    part: int
    parts: int


class HeaderReader:
    """Reads headers in blocks, on threads while that helps. A bad file gives its error."""

    def __init__(
        self, spec: StoreSpec, arrays: Mapping[str, Any], workers: int, sharing: Sharing | None
    ) -> None:
        self._spec = spec
        self._arrays = arrays
        self._workers = workers
        self._sharing = None if arrays else sharing

    def read(self, keys: Sequence[Key], advance: Callable[[int], None]) -> dict[Key, Header]:
        ways = _BLOCKS_PER_PART * self._sharing.parts if self._sharing else 1
        size = max(1, min(_BLOCK_FILES, len(keys) // ways))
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
                    began = time.perf_counter()
                    mapped = map if is_quick else pool.map
                    found |= zip(missing, mapped(self._header, missing), strict=True)
                    is_quick = time.perf_counter() - began < len(missing) * _QUICK_SECONDS
                    self._share(name, [found[key] for key in block])
                advance(len(block))
        return {key: found[key] for key in keys}

    def _header(self, key: Key) -> Header:
        try:
            return read_header(self._spec, *key, self._arrays)
        except SourceError as error:
            return error

    def _name(self, block: Sequence[Key]) -> str:
        """Name a block's shared file. A new sidecar changes its folder's time, and so the name."""
        files: list[object] = list(block)
        for folder in sorted({p if os.path.isdir(p) else os.path.dirname(p) for _, p in block}):
            with contextlib.suppress(OSError):
                files.append(os.stat(folder).st_mtime_ns)
        return f"{SCRATCH}/headers-{digest(__version__, self._spec.to_json(), files)}"

    def _share(self, name: str, headers: list[Header]) -> None:
        if self._sharing:
            sources = [header if isinstance(header, Content) else None for header in headers]
            write(self._sharing.storage, name, zlib.compress(pickle.dumps(sources), 1))

    def _shared(self, name: str, block: Sequence[Key]) -> dict[Key, Header]:
        """Return what another part has read, of the files that have not changed since."""
        data = self._sharing and read_optional(self._sharing.storage, name)
        if data:
            with contextlib.suppress(Exception):  # Unpickling can raise anything.
                sources = _HeaderUnpickler(io.BytesIO(zlib.decompress(data))).load()
                stamps = [source.origin.stamps if source else () for source in sources]
                stale = set(changed(itertools.chain(*stamps)))
                return {
                    key: source
                    for key, source, states in zip(block, sources, stamps, strict=True)
                    if source and all(stamp.identity and stamp not in stale for stamp in states)
                }
        return {}


class _HeaderUnpickler(pickle.Unpickler):
    """Loads only what headers are made of, since others may be able to write to the store."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _HEADER_GLOBALS:
            return super().find_class(module, name)
        if module.startswith(_HEADER_MODULES) and "." not in name:
            found = super().find_class(module, name)
            if getattr(found, "__module__", None) == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a header")
