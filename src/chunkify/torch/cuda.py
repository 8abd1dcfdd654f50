"""Batches on their way to a GPU: filled in pinned memory, and copied while the model computes."""

import collections
import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from chunkify.torch.tensors import Tensors, map_tensors

_AHEAD = 1
"""The batches that wait on the device, besides the one that the loop has."""


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """The device's one stream for copies. It is reused, since torch pools memory per stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Use a stream. `torch.cuda.stream` alone would open a context on the thread's current GPU."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class _Copy(NamedTuple):
    source: Any
    """The pinned batch. Its memory must not serve another until the copy is done."""
    batch: Any
    done: torch.cuda.Event


class CudaTensors(Tensors):
    def __init__(self, device: torch.device) -> None:
        # Each thread has its own current device, so look it up now, in the user's thread.
        number = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", number))

    def allocate(self, size: int) -> np.ndarray:
        return self._pinned((size,), torch.uint8).numpy()

    def send(self, batch: Any) -> Any:
        """Pin the tensors that a transform or `collate_fn` made. Pinned ones are not copied."""
        with torch.cuda.device(self._device):
            return map_tensors(
                batch, lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor
            )

    def deliver(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        copies: collections.deque[_Copy] = collections.deque()
        failure = None
        try:
            try:
                for batch in batches:
                    copies.append(self._start(batch))
                    if len(copies) > _AHEAD:
                        yield self._finish(copies.popleft())
            except Exception as error:  # The batches before it still go to the loop.
                failure = error
            while copies:
                yield self._finish(copies.popleft())
            if failure:
                raise failure
        finally:
            for copy in copies:
                copy.done.synchronize()

    def _start(self, batch: Any) -> _Copy:
        stream = _copy_stream(self._device)
        with on_stream(stream):
            sent = map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True))
            return _Copy(batch, sent, stream.record_event())

    def _finish(self, copy: _Copy) -> Any:
        """Wait for a copy and return its batch. It began a step ago, independent of the model."""
        copy.done.synchronize()
        stream = torch.cuda.current_stream(self._device)
        map_tensors(copy.batch, lambda tensor: tensor.record_stream(stream))
        return copy.batch

    def _stack(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        first = tensors[0]
        if not all(
            tensor.is_cpu and tensor.dtype == first.dtype and not tensor.requires_grad
            for tensor in tensors
        ):
            return torch.stack(tensors)
        return torch.stack(tensors, out=self._pinned((len(tensors), *first.shape), first.dtype))

    def _pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.device(self._device):
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def tensors_for(device: torch.device) -> Tensors:
    return (CudaTensors if device.type == "cuda" else Tensors)(device)
