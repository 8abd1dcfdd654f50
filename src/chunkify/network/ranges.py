"""Ranges over HTTP, received straight into their own memory.

Training asks for thousands of ranges a second. aiohttp and botocore spend more processor time on
each than decoding it takes. This client knows only the plain answer, status 206 with the bytes
that were asked for, and leaves every other to them.
"""

import asyncio
import collections
import functools
import re
import ssl
from urllib.parse import SplitResult, urlsplit

import numpy as np

_HEAD_BYTES = 4096
_HEAD_END = re.compile(rb"\r\n\r\n")
_IDLE_BUFFER = memoryview(bytearray(1))  # Enough to notice bytes that come unasked.
_OTHER_FRAMING = re.compile(rb"\n(transfer|content)-encoding:")


class UnusualAnswerError(Exception):
    """An answer that this client cannot handle, so another client must ask again."""


class RangeClient:
    """Reads ranges on one event loop. `silence` is how many seconds a server may say nothing."""

    def __init__(self, connections: int, silence: float) -> None:
        self._slots = asyncio.Semaphore(connections)
        self._silence = silence
        self._idle: dict[str, list[_HttpConnection]] = collections.defaultdict(list)

    async def read(self, url: str, start: int, end: int) -> memoryview:
        """Read the bytes from `start` up to `end`. `url` must be percent-encoded."""
        address, head = _request_head(url)
        async with self._slots:
            idle = self._idle[address.netloc]
            while idle and idle[-1].transport.is_closing():
                idle.pop()
            connection = idle.pop() if idle else await self._connect(address)
            try:
                data = await connection.ask(head, start, end)
            except BaseException:
                connection.transport.abort()
                raise
            idle.append(connection)
        return data

    async def _connect(self, address: SplitResult) -> "_HttpConnection":
        is_secure = address.scheme == "https"
        async with asyncio.timeout(self._silence):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: _HttpConnection(self._silence),
                address.hostname or "",
                address.port or (443 if is_secure else 80),
                ssl=_tls() if is_secure else None,
            )
        return connection


class _HttpConnection(asyncio.BufferedProtocol):
    """A connection, with one request at a time. It ends after a silence, in use or not."""

    def __init__(self, silence: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._silence = silence
        self._buffer = _IDLE_BUFFER  # It receives both the head and the body.
        self._filled = 0
        self._body_start = 0  # It stays 0 until the whole head has arrived.
        self._length = 0
        self._is_last = False  # Whether the server closes the connection after this answer.
        self._answer: asyncio.Future[memoryview] | None = None
        self._expected: tuple[bytes, ...] = ()
        self._heard_at = self._loop.time()

    def ask(self, head: bytes, start: int, end: int) -> asyncio.Future[memoryview]:
        span = b"%d-%d" % (start, end - 1)
        self._length = length = end - start
        self._expected = b"\ncontent-range:bytes%s/" % span, b"\ncontent-length:%d\r" % length
        self._buffer = np.empty(_HEAD_BYTES + length, np.uint8).data
        self._heard_at = self._loop.time()
        self._answer = answer = self._loop.create_future()
        self.transport.write(b"%sRange: bytes=%s\r\n\r\n" % (head, span))
        return answer

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport
        self._watch_for_silence()

    def connection_lost(self, error: Exception | None) -> None:
        self._end_request(error or ConnectionResetError("the server hung up"))

    def get_buffer(self, size_hint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, count: int) -> None:
        if self._answer is None:  # Nobody asked for these bytes.
            return self.transport.abort()
        self._heard_at = self._loop.time()
        self._filled += count
        try:
            self._body_start = self._body_start or self._read_head()
        except UnusualAnswerError as error:
            return self._end_request(error)
        surplus = self._filled - self._body_start - self._length
        if self._body_start and surplus >= 0:
            self._end_request(UnusualAnswerError() if surplus else None)

    def _read_head(self) -> int:
        """Check the answer's head and return its length, or 0 if it has not all arrived."""
        end = _HEAD_END.search(self._buffer, 0, min(self._filled, _HEAD_BYTES))
        if end is None:
            if self._filled >= _HEAD_BYTES:
                raise UnusualAnswerError
            return 0
        head = bytes(self._buffer[: end.end()]).lower().replace(b" ", b"")
        is_as_asked = all(field in head for field in self._expected)
        if not head.startswith(b"http/1.1206") or not is_as_asked or _OTHER_FRAMING.search(head):
            raise UnusualAnswerError
        self._is_last = b"\nconnection:close" in head
        return end.end()

    def _watch_for_silence(self) -> None:
        deadline = self._heard_at + self._silence
        if self._loop.time() >= deadline:
            self._end_request(TimeoutError())
        elif not self.transport.is_closing():
            self._loop.call_at(deadline, self._watch_for_silence)

    def _end_request(self, error: Exception | None) -> None:
        answer = self._answer
        body = self._buffer[self._body_start : self._filled]
        self._answer = None
        self._buffer = _IDLE_BUFFER
        self._filled = self._body_start = 0
        if error or self._is_last:
            self.transport.abort()
        if answer is None or answer.cancelled():
            return
        if error:
            answer.set_exception(error)
        else:
            answer.set_result(body)


@functools.lru_cache(maxsize=4096)
def _request_head(url: str) -> tuple[SplitResult, bytes]:
    address = urlsplit(url)
    if address.username:
        raise UnusualAnswerError
    target = "/" + url.split("/", 3)[3]
    head = f"GET {target} HTTP/1.1\r\nHost: {address.netloc}\r\nUser-Agent: chunkify\r\n"
    head += "Accept-Encoding: identity\r\n"
    return address, head.encode()


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
