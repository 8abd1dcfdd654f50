"""The disk cache of compiled functions: one checked file for each version of a function.

numba's own cache keeps an index and numbered files of code, and writes them without a lock.
Processes that compile at once can pair one's index with another's code, and a later run then
reads int16 with the code for uint16. Here a file's name says all that decides its content, so
writers of one name write the same code, and there is no index.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

_PACKAGE = Path(__file__).parent.parent
_SHARED_SOURCES = (
    "native/*.py",
    "store/kernel/*.py",
    "store/format/frames.py",
    "store/format/outputs.py",
    "store/format/schema.py",
)
"""What compiled functions call or take constants from, besides their own folder."""
_CHECKSUM_BYTES = 16


class CheckedCache:
    """A replacement for a numba function's disk cache.

    It relies on numba's private names. If it fails, as when they change, the function is compiled.
    """

    cache_path = None

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._source = Path(inspect.getfile(function))
        self._name = f"{self._source.stem}.{function.__name__}"
        # A set prints in another order in each process.
        self._options = {k: sorted(v) if isinstance(v, set) else v for k, v in options.items()}

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception):
            context.refresh()
            name = self._file_name(signature, context.codegen())
            for folder in _folders(self._source):
                if (compiled := _load(folder / name, context)) is not None:
                    return compiled
        _print_compiling_notice()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            from numba.core import serialize

            if compiled.library.has_dynamic_globals:  # Its addresses hold only in this process.
                return
            name = self._file_name(signature, compiled.codegen)
            code = serialize.dumps(compiled._reduce())
            for folder in _folders(self._source):
                with contextlib.suppress(OSError):
                    return _write_whole(folder / name, _checksum(name.encode() + code) + code)

    def flush(self) -> None:
        """Do nothing: files are named by their content, so none is ever outdated."""

    def _file_name(self, signature: Any, codegen: Any) -> str:
        from numba.core import sigutils

        config: Any = numba.config
        identity = (
            str(tuple(sigutils.normalize_signature(signature)[0])),
            self._options,
            _sources_digest(self._source.parent),
            codegen.magic_tuple(),  # The system, the processor and its features.
            (sys.version, numba.__version__, llvmlite.__version__, np.__version__),
            (str(config.OPT), config.BOUNDSCHECK),
        )
        return f"{self._name}-{_checksum(repr(identity).encode()).hex()}.nbc"


def _load(path: Path, context: Any) -> Any:
    from numba.core import compiler

    with contextlib.suppress(Exception):  # Unpickling can raise anything.
        data = path.read_bytes()
        checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum == _checksum(path.name.encode() + code):
            return compiler.CompileResult._rebuild(context, *pickle.loads(code))
    return None


@functools.cache
def _print_compiling_notice() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("chunkify is compiling its kernel. That is done only once.", file=sys.stderr)


def _checksum(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_CHECKSUM_BYTES).digest()


@functools.cache
def _sources_digest(folder: Path) -> bytes:
    shared = (path for pattern in _SHARED_SOURCES for path in sorted(_PACKAGE.glob(pattern)))
    paths = dict.fromkeys([*sorted(folder.glob("*.py")), *shared])
    return _checksum(b"".join(path.read_bytes() for path in paths))


def _write_whole(path: Path, data: bytes) -> None:
    """Write a file atomically. A crash may still leave a partial one, which fails its checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _folders(source: Path) -> Iterator[Path]:
    """Where entries are looked for, and written, in order of preference."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen, "chunkify")
    else:
        yield source.parent / "__pycache__"
    if not chosen or not os.access(chosen, os.W_OK):
        from numba.misc.appdirs import AppDirs

        yield Path(AppDirs("chunkify", appauthor=False).user_cache_dir)
        yield from _private_temporary_folder()


def _private_temporary_folder() -> Iterator[Path]:
    """Yield a temporary folder, unless someone else could write to it: the cache is code."""
    try:
        folder = Path(tempfile.gettempdir(), f"chunkify-kernel-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except (OSError, AttributeError):  # Windows has no getuid.
        return
    if status.st_uid == os.getuid() and not status.st_mode & 0o022:
        yield folder
