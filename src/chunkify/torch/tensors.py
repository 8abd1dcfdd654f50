"""Batches as tensors, on the CPU or on their way to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from chunkify.errors import UsageError
from chunkify.loading.batcher import Arrays
from chunkify.loading.transforms import Sample
from chunkify.torch.seeding import OwnGenerator


def numpy_dtype(dtype: Any) -> tuple[Any, torch.dtype | None]:
    """The type to read images as, and the one to cast them to if NumPy lacks it."""
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        return "float32", torch.bfloat16
    return name if isinstance(dtype, torch.dtype) else dtype, None


def checked_device(device: str | torch.device | None) -> torch.device:
    try:
        found = torch.device("cpu" if device is None else device)
    except RuntimeError as error:
        raise UsageError(
            f"device cannot be {device!r}. Give one such as 'cuda' or 'cpu'."
        ) from error
    if found.type == "cuda" and not torch.cuda.is_available():
        raise UsageError("device='cuda' needs a GPU and a CUDA build of PyTorch. Use device='cpu'.")
    return found


class Tensors(Arrays):
    def __init__(self, cast: torch.dtype | None = None, device: torch.device | None = None) -> None:
        self._cast, self._device = cast, device or torch.device("cpu")

    def wrap(self, array: np.ndarray, is_image: bool = False) -> Any:
        tensor = torch.from_numpy(array)
        return tensor.to(self._cast) if is_image and self._cast else tensor

    def address(self, array: Any) -> int | None:
        return array.data_ptr() if array.is_contiguous() else None

    def rows(self, array: Any) -> Sequence[Any]:
        return array.unbind()

    def collate(self, values: list[Any]) -> Any:
        if isinstance(values[0], torch.Tensor):  # Without the subclass, such as MONAI's.
            return torch.stack([value.as_subclass(torch.Tensor) for value in values])
        stacked = super().collate(values)
        return torch.from_numpy(stacked) if isinstance(stacked, np.ndarray) else stacked

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        return OwnGenerator(seed)

    def receive(self, batch: Any) -> Sample:
        return batch if self._device.type == "cpu" else _each(batch, lambda t: t.to(self._device))


class CudaTensors(Tensors):
    """Worker threads fill pinned memory and copy it on a side stream, while the model computes."""

    def __init__(self, cast: torch.dtype | None, device: torch.device) -> None:
        # The current device is a matter of each thread, so it is looked up here, in the user's.
        number = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(cast, torch.device("cuda", number))
        self._stream = torch.cuda.Stream(self._device)

    def allocate(self, size: int) -> np.ndarray:
        with torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def send(self, batch: Sample) -> Any:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            sent = _each(batch, lambda tensor: tensor.to(self._device, non_blocking=True))
        self._stream.synchronize()  # Only now may the host's memory be used for another batch.
        return sent

    def receive(self, batch: Any) -> Sample:
        stream = torch.cuda.current_stream(self._device)
        _each(batch, lambda tensor: tensor.record_stream(stream))
        return batch


def _each(value: Any, action: Callable[[torch.Tensor], Any]) -> Any:
    """A batch with `action` applied to every tensor in it, however it is nested."""
    if isinstance(value, torch.Tensor):
        return action(value)
    if isinstance(value, Mapping):
        return {key: _each(item, action) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [item if isinstance(item, str) else _each(item, action) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, _each(getattr(value, field.name), action))
        return changed
    return value
