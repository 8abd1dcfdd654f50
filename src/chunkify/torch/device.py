"""Tensors for `chunkify.prediction`, so that stitching stays on the model's device."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch

from chunkify.prediction.device import Device
from chunkify.torch.cuda import on_stream


class TorchDevice(Device):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self._stream = device, None
        if device.type == "cuda":
            self._stream = torch.cuda.current_stream(device)
            self.room = torch.cuda.mem_get_info(device)[0] // 4

    def zeros(self, shape: Sequence[int]) -> torch.Tensor:
        if self.device.type == "cpu":  # NumPy asks for huge pages, which are quicker to touch.
            return torch.from_numpy(np.zeros(shape, np.float32))
        return torch.zeros(tuple(shape), dtype=torch.float32, device=self.device)

    def send(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def fetch(self, array: torch.Tensor) -> np.ndarray:
        # Copy on the stream that computes the values. It is not current in other threads.
        with on_stream(self._stream) if self._stream else contextlib.nullcontext():
            return array.cpu().numpy()

    def as_float(self, values: object) -> torch.Tensor | None:
        if not isinstance(values, torch.Tensor):
            return None
        return values.as_subclass(torch.Tensor).detach().to(self.device, torch.float32)

    def add_product(self, total: torch.Tensor, values: torch.Tensor, weights: torch.Tensor) -> None:
        total.addcmul_(values, weights)

    def join(self, arrays: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
        return torch.cat(list(arrays), axis)

    def take(self, array: torch.Tensor, indexes: np.ndarray, axis: int) -> torch.Tensor:
        return array.index_select(axis, self.send(indexes))

    def flip(self, array: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        return array.flip(tuple(axes))

    def contiguous(self, array: torch.Tensor) -> torch.Tensor:
        return array.contiguous()

    def turn(self, array: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        return array.permute(*axes)

    def cast(self, array: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return array.to(like.dtype)

    def argmax(self, scores: torch.Tensor) -> torch.Tensor:
        if self.device.type == "cpu":
            return torch.from_numpy(super().argmax(scores.numpy()))
        best, channels = scores.max(dim=0)
        return channels.masked_fill_(best.isnan(), -1)

    def softmax(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.softmax(1)

    def sigmoid(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.sigmoid()
