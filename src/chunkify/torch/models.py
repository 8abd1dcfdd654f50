"""Torch models as an ensemble: modules, exported programs and TorchScript."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from chunkify.errors import UsageError
from chunkify.prediction.identity import described
from chunkify.prediction.models import Ensemble, Models, main_output
from chunkify.torch.device import TorchDevice
from chunkify.torch.loader import tensors_for
from chunkify.torch.tensors import checked_device, distributed_ranks, ranks_on_node

_TRAINING_FLAGS = ("train", "training")  # The arguments of dropout and of batch normalisation.


class TorchEnsemble(Ensemble):
    def __init__(
        self, given: Models, channels_last: bool, device: str | torch.device | None
    ) -> None:
        is_several = isinstance(given, list | tuple | torch.nn.ModuleList)
        models: Any = given if is_several else [given]
        super().__init__(list(map(_runnable, models)), channels_last)
        self._modules = [model for model in self.models if isinstance(model, torch.nn.Module)]
        weights = {id(model): _first_weight(model) for model in self._modules}
        self._dtypes = {key: weight.dtype for key, weight in weights.items() if weight is not None}
        found = next((weight.device for weight in weights.values() if weight is not None), None)
        place = checked_device(found if device is None else device)
        self.device, self.arrays = TorchDevice(place), tensors_for(place)
        self.ranks, self.ranks_here = distributed_ranks(), ranks_on_node()
        self._batch_sizes = {id(model): _fixed_batch_size(model) for model in self._modules}
        self.batch_size = next(filter(None, self._batch_sizes.values()), None)
        if any(map(_is_fixed_in_training, self._modules)):
            raise UsageError(
                "The model was exported or traced in training mode, so its dropout or batch "
                "normalisation would spoil the result. Call model.eval(), and export it again."
            )

    @property
    def ends_in_sigmoid(self) -> bool:
        return bool(self._modules) and all(map(_ends_in_sigmoid, self._modules))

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
        for name, value in (*model.state_dict().items(), *enumerate(_constants(model))):
            yield str(name).encode() + _bytes_of(value)

    def _run(self, model: Any, inputs: torch.Tensor) -> Any:
        inputs = inputs.to(self._dtypes.get(id(model), inputs.dtype))
        size = self._batch_sizes.get(id(model))
        if size in (None, len(inputs)):
            return model(inputs)
        rows = torch.arange(len(inputs) + -len(inputs) % size, device=inputs.device) % len(inputs)
        return torch.cat([main_output(model(part)) for part in inputs[rows].split(size)])[
            : len(inputs)
        ]


def _runnable(model: Any) -> Any:
    if isinstance(model, DistributedDataParallel):  # It would wait for the other ranks' calls.
        return model.module
    return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def _graph_nodes(model: Any) -> list[Any]:
    """Return the steps of an exported model."""
    return list(model.graph.nodes) if isinstance(model, torch.fx.GraphModule) else []


def _script_nodes(model: Any) -> list[Any]:
    """Return the unconditional steps of a TorchScript model."""
    is_script = isinstance(model, torch.jit.ScriptModule)
    return list(model.inlined_graph.nodes()) if is_script else []


def _constants(model: torch.nn.Module) -> list[torch.Tensor]:
    """Return the tensors that freezing has moved into a model's code."""
    nodes = (node for node in _script_nodes(model) if node.kind() == "prim::Constant")
    values = (node.output().toIValue() for node in nodes)
    return [value for value in values if isinstance(value, torch.Tensor)]


def _first_weight(model: torch.nn.Module) -> torch.Tensor | None:
    weights: list[Any] = [*model.parameters()] or [
        value for value in _constants(model) if value.ndim > 1
    ]
    return next((weight for weight in weights if weight.is_floating_point()), None)


def _fixed_batch_size(model: torch.nn.Module) -> int | None:
    examples = (node.meta.get("val") for node in _graph_nodes(model) if node.op == "placeholder")
    size = getattr(next(examples, None), "shape", [None])[0]
    return size if isinstance(size, int) else None


def _is_fixed_in_training(model: torch.nn.Module) -> bool:
    def is_set(schema: Any, values: list[Any]) -> bool:
        given = dict(zip((argument.name for argument in schema.arguments), values, strict=False))
        if "running_mean" in given and given["running_mean"] is None:
            return False  # Such a layer behaves alike in both modes.
        return given.get("p") != 0 and any(given.get(name) is True for name in _TRAINING_FLAGS)

    exported = (node for node in _graph_nodes(model) if hasattr(node.target, "_schema"))
    calls = [(node.target._schema, list(node.args)) for node in exported]
    for node in _script_nodes(model):
        if "dropout" in node.kind() or node.kind() == "aten::batch_norm":
            constants = (value.node().kind() == "prim::Constant" for value in node.inputs())
            values = [
                v.toIValue() if c else v for v, c in zip(node.inputs(), constants, strict=True)
            ]
            calls += [(torch._C.parse_schema(node.schema()), values)] * ("::" in node.schema())
    return any(is_set(*call) for call in calls)


def _ends_in_sigmoid(model: torch.nn.Module) -> bool:
    if steps := [node for node in _graph_nodes(model) if node.op == "call_function"]:
        return "sigmoid" in str(steps[-1].target)
    if steps := _script_nodes(model):
        return "sigmoid" in steps[-1].kind()
    return isinstance(list(model.modules())[-1], torch.nn.Sigmoid)


def _bytes_of(value: Any) -> bytes:
    if not isinstance(value, torch.Tensor):
        return described(value).encode()
    flat = (value.dequantize() if value.is_quantized else value).detach().cpu().reshape(-1)
    return (
        f"{value.dtype}{value.shape}".encode()
        + flat.contiguous().view(torch.uint8).numpy().tobytes()
    )
