"""Seed torch's random functions for one sample, without touching the global generator."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = frozenset(
    (
        *("rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal", "poisson"),
        *("binomial", "_standard_gamma", "_sample_dirichlet"),
        *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "geometric_"),
        "log_normal_",
    )
)
_LIKE = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
"""These take a generator only in recent versions of torch; their in-place forms always do."""
_DROPOUTS = {"dropout": 0, "dropout1d": 1, "dropout2d": 2, "dropout3d": 3}
"""With the number of last axes that are dropped together."""
_RANDOM = _TAKE_A_GENERATOR | _LIKE.keys() | _DROPOUTS.keys()


class PrivateGenerator(TorchFunctionMode):
    """Makes torch's random functions on the CPU use a seeded generator, in this thread only."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generator: torch.Generator | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name not in _RANDOM or kwargs.get("generator") is not None or not _on_cpu(args, kwargs):
            return func(*args, **kwargs)
        self._generator = self._generator or torch.Generator("cpu").manual_seed(self._seed)
        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        if name in _LIKE:
            return _like(_LIKE[name], self._generator, *args, **kwargs)
        if name in _DROPOUTS:
            return _dropout(_DROPOUTS[name], self._generator, *args, **kwargs)
        return func(*args, **kwargs, generator=self._generator)


def _on_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.get_default_device())
    return torch.device(device).type == "cpu"


def _like(
    fill: str, generator: torch.Generator, input: torch.Tensor, *bounds: Any, **options: Any
) -> torch.Tensor:
    bounds += tuple(options.pop(name) for name in ("low", "high") if name in options)
    requires_grad = options.pop("requires_grad", False)
    result = getattr(torch.empty_like(input, **options), fill)(*bounds, generator=generator)
    return result.requires_grad_(requires_grad)


def _dropout(
    whole_axes: int,
    generator: torch.Generator,
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,  # The name in `torch.dropout`.
) -> torch.Tensor:
    if not (training and train and p):
        return input
    drawn = 2 if whole_axes == 2 else input.ndim - whole_axes  # dropout2d always assumes a batch.
    shape = (*input.shape[:drawn], *[1] * (input.ndim - drawn))
    keep = input.new_empty(shape).bernoulli_(1 - p, generator=generator) / (1 - p or 1)
    return input.mul_(keep) if inplace else input * keep
