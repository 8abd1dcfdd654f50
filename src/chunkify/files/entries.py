"""A file's size and version, and caches that last for one run."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

import cachetools

T = TypeVar("T")
_MEMOS: list["Memo"] = []


class Entry(NamedTuple):
    size: int
    version: int
    """A number that changes when the file does. 0 if the server reports no version."""
    is_folder: bool = False


FOLDER = Entry(0, 0, is_folder=True)


class Memo(Generic[T]):
    """A cache that computes each result once, however many threads ask. Failures are not kept."""

    def __init__(self, most: float = float("inf")) -> None:
        self._results: cachetools.LRUCache[object, Future[T]] = cachetools.LRUCache(most)
        self._lock = threading.Lock()
        _MEMOS.append(self)

    def get(self, key: object, make: Callable[[], T]) -> T:
        future: Future[T] = Future()
        with self._lock:
            cached = self._results.setdefault(key, future)
        if cached is future:
            try:
                future.set_result(make())
            except BaseException as error:
                with self._lock:
                    self._results.pop(key, None)
                future.set_exception(error)
        return cached.result()

    def clear(self) -> None:
        with self._lock:
            self._results.clear()


def forget() -> None:
    """Clear every cache, so that files are looked up afresh and local copies are deleted."""
    for memo in _MEMOS:
        memo.clear()
