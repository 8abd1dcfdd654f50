"""The adapter for Keras 3, which accepts no plain iterable of batches."""

import collections
import itertools
import random
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from chunkify.errors import MissingExtraError

try:
    from keras import distribution
    from keras.utils import PyDataset
except ImportError as error:
    raise MissingExtraError(
        f"Keras cannot be imported ({error}). Run: pip install keras"
    ) from error


class KerasDataset(PyDataset):
    """A `PyDataset` that reads ahead by itself, since Keras's workers overlap their epochs."""

    def __init__(
        self,
        read: Callable[[int, int], Any],
        length: int,
        take_epoch: Callable[[], int],
        threads: int,
        ahead: int,
    ) -> None:
        """`read(batch_number, epoch)` returns one batch."""
        super().__init__()
        self._read, self._length, self._take_epoch = read, length, take_epoch
        self._threads, self._ahead = threads, ahead
        self._epoch: _Epoch | None = None
        self._may_reorder = False

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Any:
        if not 0 <= number < self._length:
            raise IndexError(number)
        if self._epoch is None:
            self._epoch = _Epoch(self._read, self._take_epoch(), self._length, self._threads)
        return self._epoch.batch(number, self._may_reorder, self._ahead)

    def on_epoch_begin(self) -> None:
        # Processes that share an epoch tell their batches apart by number.
        self._may_reorder = distribution.distribution() is None

    def on_epoch_end(self) -> None:
        if self._epoch is not None:
            self._epoch.close()
        self._epoch, self._may_reorder = None, False


class _Epoch:
    """One epoch's batches. If Keras shuffles, we pick the order, so as to read ahead."""

    def __init__(
        self, read: Callable[[int, int], Any], epoch: int, length: int, threads: int
    ) -> None:
        self._read, self._epoch = read, epoch
        self._pool = ThreadPoolExecutor(threads, "chunkify-keras")
        self._waiting = collections.deque(range(length))
        self._is_shuffled = False
        self._given: dict[int, int] = {}
        """The batch that was returned for each number that Keras asked for."""
        self._reads: dict[int, Future[Any]] = {}

    def batch(self, number: int, may_reorder: bool, ahead: int) -> Any:
        if number in self._given:
            return self._read(self._given[number], self._epoch)
        if number != self._waiting[0] and not self._is_shuffled:
            if not may_reorder:
                return self._read(number, self._epoch)
            self._shuffle()
        for upcoming in itertools.islice(self._waiting, ahead):
            if upcoming not in self._reads:
                self._reads[upcoming] = self._pool.submit(self._read, upcoming, self._epoch)
        self._given[number] = self._waiting.popleft()
        return self._reads.pop(self._given[number]).result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _shuffle(self) -> None:
        rest = list(self._waiting)
        random.Random(self._epoch).shuffle(rest)
        self._waiting = collections.deque(rest)
        self._is_shuffled = True
