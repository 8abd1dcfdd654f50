"""A Zarr source at a URL or in an archive, read with the same retries and secrets as any other."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from chunkify.files import access
from chunkify.files.urls import join


class FilesStore(Store):
    supports_writes = supports_deletes = supports_partial_writes = False
    supports_listing = True

    def __init__(self, folder: str) -> None:
        super().__init__(read_only=True)
        self._folder = folder

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FilesStore) and other._folder == self._folder

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(access.is_file, join(self._folder, key))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread(access.listing, join(self._folder, prefix)):
            yield name

    def _unsupported(self, *arguments: Any) -> Any:
        raise NotImplementedError

    set = delete = set_partial_values = list = list_prefix = _unsupported  # type: ignore[assignment]

    def _read(self, key: str, wanted: Any) -> bytes | None:
        if (size := self._size(key)) is None:
            return None
        if isinstance(wanted, RangeByteRequest):
            start, end = wanted.start, min(wanted.end, size)
        elif isinstance(wanted, OffsetByteRequest):
            start, end = wanted.offset, size
        elif wanted is None:
            start, end = 0, size
        else:
            start, end = max(0, size - wanted.suffix), size
        return self._range(key, start, end - start) if start < end else b""

    def _size(self, key: str) -> int | None:
        """Return a file's size, or None if it is missing. A subclass may read from elsewhere."""
        path = join(self._folder, key)
        return access.size(path) if access.is_file(path) else None

    def _range(self, key: str, start: int, length: int) -> bytes:
        with access.open_file(join(self._folder, key)) as file:
            file.seek(start)
            return file.read(length)
