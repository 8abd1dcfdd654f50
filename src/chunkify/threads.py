"""Pools of threads, and a cache that they can share."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cachetools

_ENTRY_BYTES = 1024  # About what Python's own objects add to a cached value.


def sized_cache(limit: int, size_of: Callable[[Any], int]) -> Callable[..., Any]:
    """A decorator that keeps the latest results, up to `limit` bytes, and always the last one."""
    cache: Any = cachetools.LRUCache(limit, lambda value: min(limit, size_of(value) + _ENTRY_BYTES))
    return cachetools.cached(cache, lock=threading.Lock())


@contextlib.contextmanager
def thread_pool(workers: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Leaving the block, as on an error or Ctrl-C, waits only for the work that has begun."""
    pool, process = ThreadPoolExecutor(workers, f"chunkify-{name}"), os.getpid()
    try:
        yield pool
    finally:
        if os.getpid() == process:  # In a forked child, its locks may be held for ever.
            pool.shutdown(cancel_futures=True)
