"""What can be learnt about a module, an exported program or TorchScript without running it."""

from typing import Any

import torch

_TRAINING_FLAGS = ("train", "training")  # The arguments of dropout and of batch normalisation.


def _graph_nodes(model: Any) -> list[Any]:
    """Return the steps of an exported model."""
    return list(model.graph.nodes) if isinstance(model, torch.fx.GraphModule) else []


def _script_nodes(model: Any) -> list[Any]:
    """Return the unconditional steps of a TorchScript model."""
    is_script = isinstance(model, torch.jit.ScriptModule)
    return list(model.inlined_graph.nodes()) if is_script else []


def frozen_constants(model: torch.nn.Module) -> list[torch.Tensor]:
    """Return the tensors that freezing has moved into a model's code."""
    nodes = (node for node in _script_nodes(model) if node.kind() == "prim::Constant")
    values = (node.output().toIValue() for node in nodes)
    return [value for value in values if isinstance(value, torch.Tensor)]


def first_weight(model: torch.nn.Module) -> torch.Tensor | None:
    weights: list[Any] = [*model.parameters()] or [
        value for value in frozen_constants(model) if value.ndim > 1
    ]
    return next((weight for weight in weights if weight.is_floating_point()), None)


def fixed_batch_size(model: torch.nn.Module) -> int | None:
    """Return the batch size of an exported model, if it takes no other."""
    examples = (node.meta.get("val") for node in _graph_nodes(model) if node.op == "placeholder")
    size = getattr(next(examples, None), "shape", [None])[0]
    return size if isinstance(size, int) else None


def is_fixed_in_training(model: torch.nn.Module) -> bool:
    """Whether a model was exported or traced with dropout or batch normalisation switched on."""

    def is_in_training(schema: Any, values: list[Any]) -> bool:
        given = dict(zip((argument.name for argument in schema.arguments), values, strict=False))
        if "running_mean" in given and given["running_mean"] is None:
            return False  # Such a layer behaves alike in both modes.
        return given.get("p") != 0 and any(given.get(name) is True for name in _TRAINING_FLAGS)

    exported = (node for node in _graph_nodes(model) if hasattr(node.target, "_schema"))
    calls = [(node.target._schema, list(node.args)) for node in exported]
    for node in _script_nodes(model):
        has_modes = "dropout" in node.kind() or node.kind() == "aten::batch_norm"
        if has_modes and "::" in node.schema():
            values = [
                value.toIValue() if value.node().kind() == "prim::Constant" else value
                for value in node.inputs()
            ]
            calls.append((torch._C.parse_schema(node.schema()), values))
    return any(is_in_training(*call) for call in calls)


def ends_in_sigmoid(model: torch.nn.Module) -> bool:
    if steps := [node for node in _graph_nodes(model) if node.op == "call_function"]:
        return "sigmoid" in str(steps[-1].target)
    if steps := _script_nodes(model):
        return "sigmoid" in steps[-1].kind()
    return isinstance(list(model.modules())[-1], torch.nn.Sigmoid)
