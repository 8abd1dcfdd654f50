"""Storage behind an fsspec URL: object stores and HTTP."""

import contextlib
import io
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

from chunkify.errors import ChunkifyWarning, StoreError

T = TypeVar("T")

_PAUSES = (0.1, 0.4, 1.6)  # Seconds before each retry.
_CONCURRENT_READS = 64
_SINGLE_PUT = {"chunksize": 2 << 30}  # An interrupted multipart upload would leave parts behind.
_filesystems: dict[tuple[int, str], tuple[Any, str]] = {}


class RemoteStorage:
    """A store at a URL. Each process makes its own connection, since none survives a fork."""

    local = False

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def size(self, key: str) -> int:
        size = self._call(key, lambda fs, path: fs.size(path))
        if size is None:
            raise StoreError(f"The server gives no size for {self.url}/{key}. Use another server.")
        return int(size)

    def read(self, key: str) -> bytes:
        return self._call(key, lambda fs, path: fs.cat_file(path))

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        fs, root = self._connect()
        options = {"batch_size": _CONCURRENT_READS} if fs.async_impl else {}
        answers = fs.cat_ranges(
            [f"{root}/{key}" for key, _, _ in ranges],
            [offset for _, offset, _ in ranges],
            [offset + length for _, offset, length in ranges],
            on_error="return",
            **options,
        )
        return [self._settle(*wanted, data) for wanted, data in zip(ranges, answers, strict=True)]

    @contextlib.contextmanager
    def create(self, key: str) -> Iterator[BinaryIO]:
        buffer = io.BytesIO()
        yield buffer
        self._put(key, buffer.getvalue(), "overwrite")

    def claim(self, key: str, data: bytes) -> None:
        self._put(key, data, "create")

    def names(self, folder: str) -> list[str]:
        try:
            paths = self._call(folder, lambda fs, path: fs.ls(path, detail=False))
        except FileNotFoundError:
            return []
        own = f"{self._connect()[1]}/{folder}".rstrip("/")
        return sorted(p.rstrip("/").rpartition("/")[2] for p in paths if p.rstrip("/") != own)

    def delete(self, key: str) -> None:
        def remove(fs: Any, path: str) -> None:
            # Not with `fs.rm`, which takes a path such as `v[1].zarr` for a glob.
            found = fs.find(path, withdirs=True, detail=True)
            for name in sorted(found, reverse=True):  # A folder comes after all that it holds.
                if name != path and not name.startswith(f"{path}/"):
                    continue
                with contextlib.suppress(FileNotFoundError):  # Object stores have no folders.
                    (fs.rmdir if found[name]["type"] == "directory" else fs.rm_file)(name)

        with contextlib.suppress(FileNotFoundError):
            self._call(key, remove)

    def _put(self, key: str, data: bytes, mode: str) -> None:
        options = _SINGLE_PUT if self.url.startswith("s3") else {}

        def put(fs: Any, path: str) -> None:
            try:
                fs.pipe_file(path, data, mode=mode, **options)
            except OSError as error:  # Servers word a failed condition in different ways.
                if mode == "create" and fs.exists(path):
                    raise FileExistsError(path) from error
                raise

        self._call(key, put)

    def _settle(self, key: str, offset: int, length: int, data: bytes | Exception) -> bytes:
        """Retry a range that failed, and notice a server that ignored the range."""
        if isinstance(data, Exception):
            data = self._call(
                key, lambda fs, path: fs.cat_file(path, start=offset, end=offset + length)
            )
        if len(data) > length:
            warnings.warn(
                f"The server of {self.url} ignores range requests and sends whole files, which "
                "is very slow. Use a server that honours them, or copy the store to a disk.",
                ChunkifyWarning,
                stacklevel=1,
            )
            return data[offset : offset + length]
        return data

    def _connect(self) -> tuple[Any, str]:
        key = os.getpid(), self.url
        if key not in _filesystems:
            import fsspec

            try:
                fs, root = fsspec.url_to_fs(
                    self.url, skip_instance_cache=True, use_listings_cache=False
                )
            except (ImportError, ValueError) as error:
                raise StoreError(
                    f"Cannot use {self.url}: {error}. For s3:// and http:// install the s3 "
                    "extra: pip install '.[s3]' in chunkify's folder."
                ) from error
            _filesystems[key] = fs, root.rstrip("/")
        return _filesystems[key]

    def _call(self, key: str, action: Callable[[Any, str], T]) -> T:
        fs, root = self._connect()
        pauses = list(_PAUSES)
        while True:
            try:
                return action(fs, f"{root}/{key}".rstrip("/"))
            except FileExistsError:
                raise
            except Exception as error:  # Each backend has exceptions of its own.
                # The HTTP backend calls every failure of a HEAD request "not found".
                cause = error.__cause__ if self.url.startswith("http") else None
                if isinstance(error, FileNotFoundError) and (
                    cause is None or getattr(cause, "status", None) == 404
                ):
                    raise
                if not pauses or isinstance(error, PermissionError | NotImplementedError):
                    raise StoreError(
                        f"Cannot reach {self.url}/{key}: {cause or error!r}. Check the address, "
                        "the credentials and the network. HTTP stores can only be read."
                    ) from error
                time.sleep(pauses.pop(0))
