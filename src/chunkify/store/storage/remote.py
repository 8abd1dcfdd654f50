"""Storage behind an fsspec URL: object stores and HTTP."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, BinaryIO

from chunkify.errors import StoreError, warn, without_secrets
from chunkify.files.urls import is_http, split
from chunkify.network.connection import Request, connect, is_s3
from chunkify.network.outages import RefusedError
from chunkify.network.server import Server
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import pause
from chunkify.store.storage.base import Data, Range, read_optional

_SINGLE_PUT = {"chunksize": 2 << 30}  # An interrupted multipart upload would leave parts behind.
_UNKNOWN_SIZE = 4 * MIB
_VERSION_FIELDS = ("LastModified", "Last-Modified", "ETag", "mtime", "last_modified", "created")
"""What different backends call the things that change when a file is written."""
_SETTLE_SECONDS = 1.0


class RemoteStorage:
    """A store at a URL. A request that fails is tried again for as long as an outage may last."""

    local = False

    def __init__(self, address: str) -> None:
        """Open an address. Its query, such as a container's token, goes with every request."""
        location, query = address, ""
        if is_http(address):
            location, _, query = address.partition("#")[0].partition("?")
        self._location = location.rstrip("/")
        self._query = query and f"?{query}"
        self.url = without_secrets(self._location)
        origin, self._folder = split(self._location)
        if "::" in self._folder or "::" in origin or origin.endswith("://"):
            origin, self._folder = self._location, ""  # Chained, or without a host.
        self._server = Server(origin)  # All stores on it share its connections.

    def address(self, key: str = "") -> str:
        return f"{self._location}/{key}".rstrip("/") + self._query

    def size(self, key: str) -> int:
        size = self._ask("info", key).get("size")
        if size is None:
            raise StoreError(f"The server gives no size for {self.url}/{key}. Use another server.")
        return int(size)

    def version(self, key: str) -> str:
        info = self._ask("info", key)
        return repr([str(info[name]) for name in _VERSION_FIELDS if name in info])

    def read(self, key: str) -> bytes:
        return self._ask("cat_file", key, size=_UNKNOWN_SIZE)

    def read_ranges(self, ranges: Sequence[Range]) -> list[Data]:
        parts = self._server.ask_all(
            [
                Request(
                    "cat_file", self._path(key), {"start": offset, "end": offset + length}, length
                )
                for key, offset, length in ranges
            ]
        )
        for number, (_, offset, length) in enumerate(ranges):
            if len(parts[number]) > length:
                warn(
                    f"The server of {self.url} ignores range requests and sends whole files, which "
                    "is very slow. Use a server that honours them, or copy the store to a disk."
                )
                parts[number] = parts[number][offset : offset + length]
        return parts

    @contextlib.contextmanager
    def create(self, key: str) -> Iterator[BinaryIO]:
        buffer = io.BytesIO()
        yield buffer
        self._put(key, buffer.getvalue(), "overwrite")

    def claim(self, key: str, data: bytes) -> None:
        """Write a file unless another writer came first. `data` must be unique to this writer."""
        if read_optional(self, key) is not None:
            raise FileExistsError(key)
        if not self._put_unless_there(key, data):
            # The last writer wins, so give one that came at the same moment time to arrive.
            pause(_SETTLE_SECONDS)
        if read_optional(self, key) != data:
            raise FileExistsError(key)

    def names(self, folder: str) -> list[str]:
        try:
            paths = self._ask("ls", folder, {"detail": False}, _UNKNOWN_SIZE)
        except FileNotFoundError:
            return []
        folder_path = self._backend_path(folder)
        return sorted(
            p.rstrip("/").rpartition("/")[2] for p in paths if p.rstrip("/") != folder_path
        )

    def files_below(self, folder: str) -> list[str]:
        return [key for key, is_folder in self._find(folder).items() if not is_folder]

    def delete(self, key: str) -> None:
        # Not with `rm`, which takes a path such as `v[1].zarr` for a glob.
        has_folders = not connect(self._server.url).is_object_store
        # A folder comes after all that it holds.
        for found, is_folder in sorted(self._find(key).items(), reverse=True):
            if has_folders or not is_folder:
                with contextlib.suppress(FileNotFoundError):
                    self._ask("rmdir" if is_folder else "rm_file", found)

    def _find(self, key: str) -> dict[str, bool]:
        """A key and all the keys below it, each with whether it is a folder."""
        path = self._backend_path(key)
        options = {"withdirs": True, "detail": True}
        try:
            found = self._ask("find", key, options, _UNKNOWN_SIZE)
        except FileNotFoundError:
            return {}
        if not isinstance(found, Mapping):  # For a file, adlfs gives a list and no details.
            found = {name: {"type": "file"} for name in found}
        return {
            f"{key}{name.removeprefix(path)}".strip("/"): details["type"] == "directory"
            for name, details in found.items()
            if name == path or name.startswith(f"{path}/")
        }

    def _put_unless_there(self, key: str, data: bytes) -> bool:
        """Create a file, and return whether the server enforces "only if absent". Some do not."""
        try:
            self._put(key, data, "create")
            self._put(key, data, "create")  # This must fail now.
        except FileExistsError:  # Also if the reply was lost, and the request sent again.
            return True
        except RefusedError as error:
            if error.status == HTTPStatus.PRECONDITION_FAILED:
                return True
            self._put(key, data, "overwrite")
        return False

    def _put(self, key: str, data: bytes, mode: str) -> None:
        options = {"mode": mode, **(_SINGLE_PUT if is_s3(self.url) else {})}
        self._ask("pipe_file", key, options, len(data), (data,))

    def _ask(self, method: str, key: str, *details: Any, **named: Any) -> Any:
        return self._server.ask(Request(method, self._path(key), *details, **named))

    def _path(self, key: str) -> str:
        """What the server calls a key of the store."""
        return f"{self._folder}/{key}".strip("/") + self._query

    def _backend_path(self, key: str) -> str:
        return connect(self._server.url).path(self._path(key))
