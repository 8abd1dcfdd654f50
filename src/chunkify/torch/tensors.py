"""Batches as tensors, on the CPU or on their way to a device."""

import copy
import dataclasses
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from chunkify.errors import UsageError
from chunkify.loading.batcher import Arrays
from chunkify.store.format.outputs import BFLOAT16
from chunkify.torch.seeding import PrivateGenerator


def numpy_dtype(dtype: Any) -> Any:
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        return BFLOAT16
    return name if isinstance(dtype, torch.dtype) else dtype


def distributed_ranks() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if there is a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def ranks_on_node() -> int:
    """Estimate the ranks on this node, as at most one a GPU: Lightning tells only their total."""
    declared = os.environ.get("WORLD_SIZE", "") if "LOCAL_RANK" in os.environ else ""
    _, ranks = distributed_ranks() or (0, int(declared) if declared.isdigit() else 1)
    return ranks if ranks == 1 else min(ranks, torch.cuda.device_count() or ranks)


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


def best_device(device: str | None) -> torch.device:
    return checked_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))


class Tensors(Arrays):
    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")
        if torch.backends.mps.is_available():  # Lightning moves a whole batch there, by itself.
            self.widest_float = np.dtype("f4")

    def wrap(self, array: np.ndarray) -> Any:
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def address(self, array: Any) -> int | None:
        return array.data_ptr() if array.is_contiguous() else None

    def rows(self, array: Any) -> Sequence[Any]:
        return array.unbind()

    def collate(self, values: list[Any]) -> Any:
        if isinstance(values[0], torch.Tensor):  # Without the subclass, such as MONAI's.
            return self._stack([value.as_subclass(torch.Tensor) for value in values])
        stacked = super().collate(values)
        return torch.from_numpy(stacked) if isinstance(stacked, np.ndarray) else stacked

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        return PrivateGenerator(seed)

    def deliver(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        for batch in batches:
            yield (
                batch
                if self._device.type == "cpu"
                else map_tensors(batch, lambda t: t.to(self._device))
            )

    def _stack(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(tensors)


def map_tensors(value: Any, action: Callable[[torch.Tensor], Any]) -> Any:
    """A batch with `action` applied to every tensor in it, however it is nested."""
    if isinstance(value, torch.Tensor):
        return action(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(item, action) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [item if isinstance(item, str) else map_tensors(item, action) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, map_tensors(getattr(value, field.name), action))
        return changed
    return value
