"""One process's connection to a server, on which every request has a timeout."""

import asyncio
import concurrent.futures
import functools
import os
import re
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlsplit

from chunkify.errors import StoreError
from chunkify.network.ranges import RangeClient
from chunkify.network.signing import Signer
from chunkify.runtime.threads import POLL_SECONDS, check_stopped

_CONNECTIONS = 64
SILENCE_SECONDS = 12.0
"""How long a server may say nothing."""
_FIRST_RATE, _SLOWEST_RATE = 1_000_000, 15_000
"""Bytes a second that a transfer must reach. Each timeout lowers that, for a slow network."""
_LISTING_SECONDS = 3600
"""For all the pages of a bucket's listing. Each page is still held to `SILENCE_SECONDS`."""
_MOST_MISSES = 8
"""After this many failures without one success, the range client is no longer tried."""
_LEGAL_IN_URL = "!$%&'()*+,/:;=?@[]|^"
_INSTALL = "For s3:// and http:// install the s3 extra: pip install '.[s3]' in chunkify's folder."
_S3_ADDRESS_AND_KEYS = {"anon", "endpoint_url", "key", "profile", "secret", "token"}
_ROUTE_VARIABLES = (
    *("AWS_ENDPOINT_URL", "AWS_PROFILE", "AWS_ACCESS_KEY_ID"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
)

NOT_SENT = object()
"""The answer to a request that was held back because another one failed."""


@dataclass(frozen=True)
class Request:
    """A call of one of fsspec's methods, on a key of a server. On the web it may have a query."""

    method: str
    key: str
    options: Mapping[str, Any] = field(default_factory=dict)
    size: int = 0
    """About how many bytes it moves."""
    arguments: tuple[Any, ...] = ()
    """Positional arguments after the path, for those that backends give different names."""


class Connection:
    def __init__(self, url: str) -> None:
        import fsspec

        self._files, root = fsspec.url_to_fs(
            url, skip_instance_cache=True, use_listings_cache=False, **_settings(url)
        )
        self._root = root.rstrip("/")
        self.is_object_store = self._files.async_impl
        """If so, its folders are only prefixes of keys."""
        if is_s3(url):
            self._files.retries = 1  # It counts tries. Failures are retried in one place only.
        self._is_http = _is_http(url)
        self._signer = Signer(self._files) if is_s3(url) else None
        self._range_client = (
            RangeClient(_CONNECTIONS, SILENCE_SECONDS) if _allows_direct_reads(url) else None
        )
        self._addresses: dict[str, str] = {}
        self._has_read_directly = False
        self._direct_failures = 0
        self._rate = _FIRST_RATE

    def path(self, key: str) -> str:
        if not self._is_http:
            return f"{self._root}/{key}".rstrip("/")
        # A signature covers a URL as it is spelt, so only what cannot be sent is changed.
        legal = quote(key, _LEGAL_IN_URL, errors="surrogateescape")
        return f"{self._root}/{re.sub('%(?![0-9a-fA-F]{2})', '%25', legal)}"

    def send(self, requests: Sequence[Request]) -> list[Any]:
        """Send requests, at once where the backend can. Returns each one's answer or exception."""
        if not self._files.async_impl:
            return [self._call(request) for request in requests]
        future = asyncio.run_coroutine_threadsafe(self._call_all(requests), self._files.loop)
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                check_stopped()
        finally:
            future.cancel()
        return future.result()

    def _start(self, method: str, request: Request) -> Any:
        path = self.path(request.key)
        return getattr(self._files, method)(path, *request.arguments, **request.options)

    def _call(self, request: Request) -> Any:
        check_stopped()
        try:
            return self._start(request.method, request)
        except Exception as error:  # Each backend has exceptions of its own.
            return error

    async def _call_all(self, requests: Sequence[Request]) -> list[Any]:
        rate = self._rate
        seconds = 3 * SILENCE_SECONDS + sum(request.size for request in requests) / rate
        if not self._is_http and any(request.method in ("ls", "find") for request in requests):
            seconds = _LISTING_SECONDS
        answers: list[Any] = [TimeoutError()] * len(requests)
        waiting = enumerate(requests)

        async def send_waiting() -> None:
            for number, request in waiting:
                try:
                    answers[number] = await self._answer(request)
                except Exception as error:
                    answers[number] = error
                    if not isinstance(error, FileNotFoundError):
                        # The rest would fail as slowly, and can wait for the next try.
                        for rest, _ in waiting:
                            answers[rest] = NOT_SENT

        try:
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(send_waiting() for _ in requests[:_CONNECTIONS]))
        except TimeoutError:
            self._rate = min(self._rate, max(rate // 4, _SLOWEST_RATE))
        return answers

    async def _answer(self, request: Request) -> Any:
        """Send one request. A range goes through the range client, with fsspec as the fallback."""
        is_range = request.options.keys() == {"start", "end"} and request.size
        if self._signer:
            await self._signer.listen()
        if not (self._range_client and is_range) or (
            self._signer and not self._signer.has_answered
        ):
            return await self._start(f"_{request.method}", request)
        client = self._range_client  # Another request may drop it while this one waits.
        try:
            data = await client.read(await self._address(request.key), **request.options)
        except Exception as error:
            if self._has_read_directly and isinstance(error, OSError):
                raise  # The network failed, as it would for fsspec.
        else:
            self._has_read_directly = True
            return data
        self._addresses.pop(request.key, None)  # Its signature may have expired.
        data = await self._start(f"_{request.method}", request)
        self._direct_failures += 1
        if self._direct_failures >= _MOST_MISSES and not self._has_read_directly:
            self._range_client = None  # This server needs more than that client can do.
        return data

    async def _address(self, key: str) -> str:
        """A URL that needs no further credentials. It is signed once, for all of its ranges."""
        if key not in self._addresses:
            path = self.path(key)
            self._addresses[key] = await self._signer.url(path) if self._signer else path
        return self._addresses[key]


def connect(url: str) -> Connection:
    """This process's cached connection to a server. A connection does not survive a fork."""
    import fsspec

    try:
        backend = fsspec.get_filesystem_class(url.partition(":")[0])
        return _connection(os.getpid(), url, backend, *map(os.environ.get, _ROUTE_VARIABLES))
    except Exception as error:  # Each backend has exceptions of its own.
        advice = _INSTALL if isinstance(error, ImportError) else "Check the address."
        raise StoreError(f"Cannot use {url}: {str(error).rstrip('.')}. {advice}") from None


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


@functools.cache
def _connection(process: int, url: str, *route: object) -> Connection:
    """Connect once for each process and `route`, which are only the cache's key."""
    return Connection(url)


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _allows_direct_reads(url: str) -> bool:
    """Whether the range client can be used: there is no proxy, and no custom fsspec setting."""
    if not (is_s3(url) or _is_http(url)):
        return False
    return not _has_proxy(url) and not _configured(url).keys() - _S3_ADDRESS_AND_KEYS


def _has_proxy(url: str) -> bool:
    is_exempt = _is_http(url) and urllib.request.proxy_bypass(urlsplit(url).hostname or "")
    return bool(urllib.request.getproxies().keys() & {"http", "https"}) and not is_exempt


def _configured(url: str) -> dict[str, Any]:
    import fsspec.config

    backend = fsspec.get_filesystem_class(url.partition("://")[0])
    return fsspec.config.apply_config(backend, {})


def _settings(url: str) -> dict[str, Any]:
    """Timeouts and limits for a backend. What the user has set in fsspec's configuration wins."""
    if is_s3(url):
        botocore = {
            "max_pool_connections": _CONNECTIONS,
            "connect_timeout": SILENCE_SECONDS,
            "read_timeout": SILENCE_SECONDS,
            "retries": {"total_max_attempts": 1},
        }
        if not url.split("/")[2].endswith("--x-s3"):  # Directory buckets sign in their own way.
            botocore["signature_version"] = "s3v4"  # Signed URLs would get the retired version 2.
        botocore |= _configured(url).get("config_kwargs", {})
        # With more concurrency, reading a whole file would first ask for its size.
        return {"config_kwargs": botocore, "max_concurrency": 1}
    if _is_http(url):
        import aiohttp

        session: dict[str, Any] = {
            "timeout": aiohttp.ClientTimeout(
                sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS
            ),
            "headers": {"Accept-Encoding": "identity"},  # Or sizes and ranges are of packed bytes.
            "requote_redirect_url": False,
            "trust_env": _has_proxy(url),
        }
        configured = _configured(url).get("client_kwargs", {})
        session["headers"] |= configured.get("headers", {})
        session |= {name: value for name, value in configured.items() if name != "headers"}
        return {"client_kwargs": session, "encoded": True}
    return {}
