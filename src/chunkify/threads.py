"""Pools of threads, waits that end when their work is called off, and a shared cache."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import cachetools

_ENTRY_BYTES = 1024  # About what Python's own objects add to a cached value.
POLL_SECONDS = 0.05

_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())
"""Any of these calls off the work of the current thread."""
_exiting = threading.Event()
# Python joins the threads of every pool before it runs `atexit`. This hook comes before both.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


def sized_cache(limit: int, size_of: Callable[[Any], int]) -> Callable[..., Any]:
    """A decorator that keeps the latest results, up to `limit` bytes, and always the last one."""
    cache: Any = cachetools.LRUCache(limit, lambda value: min(limit, size_of(value) + _ENTRY_BYTES))
    return cachetools.cached(cache, lock=threading.Lock())


@contextlib.contextmanager
def thread_pool(workers: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Leaving the block, as on an error or Ctrl-C, waits only for the work that has begun.

    Such work ends at its next `pause` or `check_stopped`.
    """
    stop, process = threading.Event(), os.getpid()
    stops = (*_stops.get(), stop, _exiting)
    pool = ThreadPoolExecutor(workers, f"chunkify-{name}", _stops.set, (stops,))
    try:
        yield pool
    finally:
        if os.getpid() == process:  # In a forked child, its locks may be held for ever.
            stop.set()
            pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def until(stop: threading.Event) -> Iterator[None]:
    """A block that is left, without an error, if it is still waiting when the event is set."""
    token = _stops.set((*_stops.get(), stop))
    try:
        yield
    except CancelledError:
        if not stop.is_set():
            raise
    finally:
        _stops.reset(token)


def check_stopped() -> None:
    stopped = [stop for stop in _stops.get() if stop.is_set()]
    if _exiting in stopped:
        raise SystemExit  # It ends a thread without a word.
    if stopped:
        raise CancelledError


def pause(seconds: float) -> None:
    """Sleep, unless this thread's work is called off."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_stopped()
        time.sleep(min(left, POLL_SECONDS))
