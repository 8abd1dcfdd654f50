"""Pools of threads, waits that end when their work is called off, and caches safe to fork."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import cachetools

_ENTRY_BYTES = 1024  # About what Python's own objects add to a cached value.
MOST_THREADS = 1024
"""The most that a user may ask for."""
POLL_SECONDS = 0.05

_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())
"""Any of these calls off the work of the current thread."""
_exiting = threading.Event()
# Python joins the threads of every pool before it runs `atexit`. This hook comes before both.
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]


first_use = threading.RLock()
"""Held while code is imported or compiled for a read. Forks wait, or the child would hang."""
_cache_lock = threading.Lock()


def hold_across_forks(*locks: Any) -> None:
    """Make forks wait until no other thread holds these locks, which are taken in this order."""
    if hasattr(os, "register_at_fork"):
        for lock in reversed(locks):  # The hooks before a fork run from the last to the first.
            os.register_at_fork(
                before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
            )


hold_across_forks(first_use, _cache_lock)

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """`cached_property` without Python 3.11's lock, which a forked child may inherit held."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = contextlib.nullcontext()


def sized_cache(limit: int, size_of: Callable[[Any], int]) -> Callable[..., Any]:
    """A decorator that keeps the latest results, up to `limit` bytes, and always the last one."""
    cache: Any = cachetools.LRUCache(limit, lambda value: min(limit, size_of(value) + _ENTRY_BYTES))
    return cachetools.cached(cache, lock=_cache_lock)


@contextlib.contextmanager
def thread_pool(workers: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """A thread pool that drops its queued work when the block is left, as on an error or Ctrl-C.

    Work that has begun is waited for, and ends at its next `pause` or `check_stopped`.
    """
    stop = threading.Event()
    process = os.getpid()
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
    """Leave the block, without an error, if it is still waiting when `stop` is set."""
    token = _stops.set((*_stops.get(), stop))
    try:
        yield
    except CancelledError:
        if not stop.is_set():
            raise
    finally:
        _stops.reset(token)


def check_stopped() -> None:
    """Raise if this thread's work was called off."""
    stopped = [stop for stop in _stops.get() if stop.is_set()]
    if _exiting in stopped:
        raise SystemExit  # This ends a thread without a traceback.
    if stopped:
        raise CancelledError


def pause(seconds: float) -> None:
    """Sleep, unless this thread's work is called off."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_stopped()
        time.sleep(min(left, POLL_SECONDS))
