"""One process's connection to a URL, on which no request takes for ever."""

import asyncio
import concurrent.futures
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from chunkify.errors import StoreError
from chunkify.threads import POLL_SECONDS, check_stopped

CONNECTIONS = 64
SILENCE_SECONDS = 12.0
"""How long a server may say nothing."""
_SLOWEST_RATE = 50_000  # Bytes a second. A transfer that only trickles has stalled too.
NOT_SENT = object()
"""The answer to a request that was held back because another one failed."""


@dataclass(frozen=True)
class Request:
    """A call of one of fsspec's methods, on a key of the store."""

    method: str
    key: str
    options: Mapping[str, Any] = field(default_factory=dict)
    size: int = 0
    """About how many bytes it moves."""
    arguments: tuple[Any, ...] = ()
    """What follows the path, where backends differ in its name."""


class Connection:
    def __init__(self, url: str) -> None:
        import fsspec

        try:
            self._files, root = fsspec.url_to_fs(
                url, skip_instance_cache=True, use_listings_cache=False, **_settings(url)
            )
        except (ImportError, ValueError) as error:
            raise StoreError(
                f"Cannot use {url}: {error}. For s3:// and http:// install the s3 "
                "extra: pip install '.[s3]' in chunkify's folder."
            ) from error
        self._root = root.rstrip("/")
        self.is_object_store = self._files.async_impl
        """Then its folders are only the beginnings of names."""
        if is_s3(url):
            self._files.retries = 1  # It counts tries. Failures are retried in one place only.

    def path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def send(self, requests: Sequence[Request]) -> list[Any]:
        """Each request's answer, or its exception. They run at once where the backend can."""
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
        # They share the line, so each may take as long as all of them.
        seconds = 3 * SILENCE_SECONDS + sum(own.size for own in requests) / _SLOWEST_RATE
        answers: list[Any] = [None] * len(requests)
        waiting = enumerate(requests)

        async def take_turns() -> None:
            for number, request in waiting:
                try:
                    async with asyncio.timeout(seconds):
                        answers[number] = await self._start(f"_{request.method}", request)
                except Exception as error:
                    answers[number] = error
                    if not isinstance(error, FileNotFoundError):
                        # The rest would fail as slowly, and can wait for the next try.
                        for rest, _ in waiting:
                            answers[rest] = NOT_SENT

        await asyncio.gather(*(take_turns() for _ in requests[:CONNECTIONS]))
        return answers


def connect(url: str) -> Connection:
    """Each process makes its own, since none survives a fork."""
    return _connection(os.getpid(), url)


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


@functools.cache
def _connection(process: int, url: str) -> Connection:
    return Connection(url)


def _settings(url: str) -> dict[str, Any]:
    """Timeouts and limits for a backend. What the user has set in fsspec's configuration wins."""
    import fsspec.config

    if is_s3(url):
        botocore = {
            "max_pool_connections": CONNECTIONS,
            "connect_timeout": SILENCE_SECONDS,
            "read_timeout": SILENCE_SECONDS,
            "retries": {"total_max_attempts": 1},
        }
        chosen = fsspec.config.apply_config(fsspec.get_filesystem_class("s3"), {})
        # With more concurrency, reading a whole file would first ask for its size.
        return {"config_kwargs": botocore | chosen.get("config_kwargs", {}), "max_concurrency": 1}
    if url.startswith(("http://", "https://")):
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        chosen = fsspec.config.apply_config(fsspec.get_filesystem_class("http"), {})
        return {"client_kwargs": {"timeout": timeout} | chosen.get("client_kwargs", {})}
    return {}
