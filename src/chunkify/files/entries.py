"""What is known of a file without reading it, and memos that last for one run."""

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
    """A number that changes when the file does. 0 if the server tells nothing of that."""
    is_folder: bool = False


FOLDER = Entry(0, 0, is_folder=True)


class Memo(Generic[T]):
    """Results by key, each made once however many threads ask. Failures are not kept."""

    def __init__(self, most: float = float("inf")) -> None:
        self._results: cachetools.LRUCache[object, Future[T]] = cachetools.LRUCache(most)
        self._lock = threading.Lock()
        _MEMOS.append(self)

    def get(self, key: object, make: Callable[[], T]) -> T:
        own: Future[T] = Future()
        with self._lock:
            found = self._results.setdefault(key, own)
        if found is own:
            try:
                own.set_result(make())
            except BaseException as error:
                with self._lock:
                    self._results.pop(key, None)
                own.set_exception(error)
        return found.result()

    def clear(self) -> None:
        with self._lock:
            self._results.clear()


def forget() -> None:
    """Let a run see the files as they are now, and let go of its copies."""
    for memo in _MEMOS:
        memo.clear()
