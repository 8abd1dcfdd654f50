"""The form in which Keras 3 takes batches: it accepts no plain iterable."""

from collections.abc import Callable
from typing import Any

from chunkify.errors import MissingExtraError

try:
    from keras.utils import PyDataset
except ImportError as error:
    raise MissingExtraError(
        f"Keras cannot be imported ({error}). Run: pip install keras"
    ) from error


class KerasDataset(PyDataset):
    """Keras asks for batches by number, from its own threads."""

    def __init__(
        self, batch: Callable[[int, int], Any], length: int, epoch: int, threads: int
    ) -> None:
        super().__init__(workers=threads, max_queue_size=2 * threads)
        self._batch, self._length, self._epoch = batch, length, epoch

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, number: int) -> Any:
        if not 0 <= number < self._length:
            raise IndexError(number)
        return self._batch(number, self._epoch)

    def on_epoch_end(self) -> None:
        self._epoch += 1
