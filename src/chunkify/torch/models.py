"""Torch models as an ensemble: modules, exported programs and TorchScript."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from chunkify.errors import UsageError
from chunkify.geometry.boxes import round_up
from chunkify.prediction.identity import described
from chunkify.prediction.models import Ensemble, Models, main_output
from chunkify.torch.cuda import tensors_for
from chunkify.torch.device import TorchDevice
from chunkify.torch.introspection import (
    ends_in_sigmoid,
    first_weight,
    fixed_batch_size,
    frozen_constants,
    is_fixed_in_training,
)
from chunkify.torch.tensors import checked_device, distributed_ranks, ranks_on_node


class TorchEnsemble(Ensemble):
    def __init__(
        self, given: Models, channels_last: bool, device: str | torch.device | None
    ) -> None:
        is_several = isinstance(given, list | tuple | torch.nn.ModuleList)
        models: Any = given if is_several else [given]
        super().__init__(list(map(_runnable, models)), channels_last)
        self._modules = [model for model in self.models if isinstance(model, torch.nn.Module)]
        weights = {id(model): first_weight(model) for model in self._modules}
        self._dtypes = {key: weight.dtype for key, weight in weights.items() if weight is not None}
        found = next((weight.device for weight in weights.values() if weight is not None), None)
        place = checked_device(found if device is None else device)
        self.device = TorchDevice(place)
        self.arrays = tensors_for(place)
        self.ranks = distributed_ranks()
        self.ranks_here = ranks_on_node()
        self._batch_sizes = {id(model): fixed_batch_size(model) for model in self._modules}
        self.batch_size = next(filter(None, self._batch_sizes.values()), None)
        if any(map(is_fixed_in_training, self._modules)):
            raise UsageError(
                "The model was exported or traced in training mode, so its dropout or batch "
                "normalisation would spoil the result. Call model.eval(), and export it again."
            )

    @property
    def ends_in_sigmoid(self) -> bool:
        return bool(self._modules) and all(map(ends_in_sigmoid, self._modules))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        layers = (layer for model in self._modules for layer in model.modules())
        modes = {layer: layer.training for layer in layers if hasattr(layer, "training")}
        try:
            for model in self._modules:
                with contextlib.suppress(NotImplementedError):  # An exported one has no modes.
                    model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _has_weights(self, model: Any) -> bool:
        return isinstance(model, torch.nn.Module)

    def _weights(self, model: Any) -> Iterator[bytes]:
        yield described(model).encode()
        for name, value in (*model.state_dict().items(), *enumerate(frozen_constants(model))):
            yield str(name).encode() + _bytes_of(value)

    def _run(self, model: Any, inputs: torch.Tensor) -> Any:
        inputs = inputs.to(self._dtypes.get(id(model), inputs.dtype))
        size = self._batch_sizes.get(id(model))
        if size is None or size == len(inputs):
            return model(inputs)
        # The model takes only batches of `size`, so windows are repeated to fill the last one.
        rows = torch.arange(round_up(len(inputs), size), device=inputs.device) % len(inputs)
        outputs = [main_output(model(part)) for part in inputs[rows].split(size)]
        return torch.cat(outputs)[: len(inputs)]


def _runnable(model: Any) -> Any:
    if isinstance(model, DistributedDataParallel):  # It would wait for the other ranks' calls.
        return model.module
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def _bytes_of(value: Any) -> bytes:
    if not isinstance(value, torch.Tensor):
        return described(value).encode()
    flat = (value.dequantize() if value.is_quantized else value).detach().cpu().reshape(-1)
    return (
        f"{value.dtype}{value.shape}".encode()
        + flat.contiguous().view(torch.uint8).numpy().tobytes()
    )
