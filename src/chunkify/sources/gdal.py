"""GDAL, set up so that it fails loudly, and so that it reads URLs and archives through `files`."""

import atexit
import contextlib
import contextvars
import functools
import io
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from chunkify.files import access
from chunkify.files.urls import is_http, join
from chunkify.runtime.sizes import MIB
from chunkify.sources.failures import GDALS_PREFIX, blaming

_CACHE_BYTES = 64 * MIB  # Readers keep the rows that they need again themselves.
_SETTINGS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Look for sidecars by name, in folders of any size.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # That shortcut reads a truncated file without an error.
    "GTIFF_IGNORE_READ_ERRORS": "NO",
}
_ANCHOR = "anchor.vrt"
_ANCHOR_TEXT = b'<VRTDataset rasterXSize="1" rasterYSize="1"><VRTRasterBand band="1"/></VRTDataset>'
_NEVER_NEEDED = re.compile(
    r"((?i:(?<!\.aux)\.xml|\.(ovr|aux|imd|rpb|rpc|pvl|txt|dim|pass|tab))|\.(MSK|WLD|(?!RAW)[A-Z]{2,4}W))$"
)
"""Of the forty sidecars that GDAL looks for, those that are not worth a request each."""

_mount_lock = threading.Lock()
_closing_lock = threading.RLock()
_thread = threading.local()
_cache_lock = threading.Lock()
_cache_sizes: list[int] = []
"""The size that each open `_small_cache` found on entry. The first is the user's own."""


@contextlib.contextmanager
def _small_cache() -> Iterator[None]:
    """Shrink GDAL's cache. Threads share it, so the last to leave restores the user's size."""
    from rasterio.env import get_gdal_config, set_gdal_config

    with _cache_lock:
        _cache_sizes.append(get_gdal_config("GDAL_CACHEMAX"))
        set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)
    try:
        yield
    finally:
        with _cache_lock:
            set_gdal_config("GDAL_CACHEMAX", _cache_sizes.pop())


@contextlib.contextmanager
def gdal_settings() -> Iterator[None]:
    """Apply our settings. Unlike `rasterio.Env`, a thread may leave these blocks in any order."""
    import rasterio

    # catch_warnings is not safe in threads, and a raster without a position is ordinary here.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    state = vars(_thread)
    if not state.get("blocks"):
        with contextlib.ExitStack() as stack:
            stack.enter_context(_small_cache())
            stack.enter_context(rasterio.Env(**_SETTINGS))
            state["settings"] = stack.pop_all()
    state["blocks"] = state.get("blocks", 0) + 1
    try:
        yield
    finally:
        state["blocks"] -= 1
        if not state["blocks"]:
            state["settings"].close()


def gdal_name(path: str) -> str:
    """Return the name by which GDAL opens a file in this thread."""
    if access.is_plain(path):
        return path
    with _mount_lock:
        anchor, context = _mount()
    if not hasattr(_thread, "is_mounted"):
        _thread.is_mounted = True
        for variable, registered in context.items():
            variable.set(variable.get({}) | registered)
    _thread.named, _thread.found = path, set()
    return anchor.name.removesuffix(_ANCHOR) + path


@contextlib.contextmanager
def dataset(name: str, **options: str) -> Iterator[Any]:
    """Open a data set. Data sets are closed one at a time.

    rasterio keeps the GIL while it waits for GDAL's own lock. A VRT that is being closed has that
    lock, and needs the GIL to close the files that it read through Python.
    """
    import rasterio

    file = rasterio.open(name, **options)
    try:
        yield file
    finally:
        with _closing_lock:
            file.close()


def files_found() -> set[str]:
    """Return the files that GDAL has looked for and found since this thread's last `gdal_name`."""
    return set(_thread.found)


def plain_name(name: str) -> str:
    """Return the path behind a name from `gdal_name`."""
    return GDALS_PREFIX.sub("", name)


@contextlib.contextmanager
def raising_failures() -> Iterator[None]:
    """Raise the error that `_keeping_failure` kept during the block, if there is one."""
    try:
        yield
    finally:
        if failure := vars(_thread).pop("failure", None):
            raise failure


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Report any failure of a block that uses GDAL as an error that names `path`."""
    with blaming(path), raising_failures():
        yield


@functools.cache
def _mount() -> tuple[Any, contextvars.Context]:
    """Register one opener for all files and threads. It lasts as long as its data set.

    rasterio adds a file system to GDAL for each `opener=`, and removes it again. That is not safe
    while other threads are in GDAL.
    """
    import rasterio
    from rasterio.abc import FileContainer

    context = contextvars.Context()
    files = type("Files", (_Files, FileContainer), {})()
    with gdal_settings():
        anchor = context.run(rasterio.open, _ANCHOR, opener=files)
    atexit.register(context.run, anchor.close)  # It can be closed only where it was opened.
    return anchor, context


@contextlib.contextmanager
def _keeping_failure() -> Iterator[None]:
    """Keep an error from GDAL, which would take it for a missing file or tile."""
    try:
        yield
    except BaseException as error:
        vars(_thread).setdefault("failure", error)


class _Files:
    """What rasterio asks of a file system."""

    def open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        if path == _ANCHOR:
            return io.BytesIO(_ANCHOR_TEXT)
        if self.isfile(path):
            with _keeping_failure():
                return _File(access.open_file(join(path, "")))
        raise FileNotFoundError(path)

    def isfile(self, path: str) -> bool:
        is_guess = is_http(path) and ".zip/" not in path.lower() and path != _thread.named
        if is_guess and _NEVER_NEEDED.search(path):
            return False
        with _keeping_failure():
            if access.may_exist(join(path, "")):
                _thread.found.add(path)
                return True
        return False

    def size(self, path: str) -> int:
        return access.size(join(path, ""))

    def isdir(self, path: str) -> bool:
        return False

    def ls(self, path: str) -> list[str]:
        return []

    def mtime(self, path: str) -> int:
        return 0

    def rm(self, path: str) -> None:
        raise PermissionError(path)


class _File(contextlib.closing[Any]):
    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._file = file
        self.seek, self.tell = file.seek, file.tell

    def __enter__(self) -> "_File":
        return self

    def read(self, count: int = -1) -> bytes:
        with _keeping_failure():
            return self._file.read(count)
        return b""
