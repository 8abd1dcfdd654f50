"""One or several models, with mirroring, as one function from a batch to its mean output."""

import contextlib
import hashlib
import itertools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from chunkify.errors import UsageError, shown
from chunkify.geometry.boxes import format_shape
from chunkify.prediction.footprints import Footprint

_PLAIN = (int, float, str)

Function = Callable[[torch.Tensor], Any]


class Ensemble:
    def __init__(self, given: Function | Sequence[Function], channels_last: bool) -> None:
        is_several = isinstance(given, list | tuple | torch.nn.ModuleList)
        self.models: list[Any] = list(given) if is_several else [given]  # type: ignore[arg-type]
        if not self.models or not all(map(callable, self.models)):
            raise UsageError(f"model cannot be {shown(given)}. Give a model, or a list of them.")
        self._modules = [model for model in self.models if isinstance(model, torch.nn.Module)]
        self._channels_last = channels_last

    @property
    def device(self) -> torch.device | None:
        return next(
            (weight.device for model in self._modules for weight in model.parameters()), None
        )

    @property
    def ends_in_sigmoid(self) -> bool:
        last = [list(model.modules())[-1] for model in self._modules]
        return bool(last) and all(isinstance(layer, torch.nn.Sigmoid) for layer in last)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {layer: layer.training for model in self._modules for layer in model.modules()}
        try:
            for model in self._modules:
                model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def probe(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the first model's output, after checking that all models return its shape."""
        first, *others = (self._call(model, inputs.clone()) for model in self.models)
        for other in (output for output in others if output.shape != first.shape):
            raise UsageError(
                f"One model returns {format_shape(first.shape[1:])}, and another "
                f"{format_shape(other.shape[1:])}. Give only models that agree."
            )
        return first

    def mean(self, inputs: torch.Tensor, footprint: Footprint, axes: Sequence[int]) -> torch.Tensor:
        """Average the output over the models and all mirrors of `axes`, counted from the end."""
        mirrors = [
            subset for n in range(len(axes) + 1) for subset in itertools.combinations(axes, n)
        ]
        count, shape = len(mirrors) * len(self.models), (-1, footprint.channels, *footprint.output)
        if count == 1:
            return self._call(self.models[0], inputs).reshape(shape)
        total = None
        for model, mirror in itertools.product(self.models, mirrors):
            # `flip` always copies, so a model that changes its input spoils no other's.
            result = self._call(model, inputs.flip(mirror)).reshape(shape).flip(mirror)
            total = result if total is None else total.add_(result)
        assert total is not None
        return total.div_(count)

    def check_is_cropped(self, inputs: torch.Tensor, footprint: Footprint) -> None:
        """Refuse a smaller output that is the whole window downsampled, and not its middle."""
        ratio, rest = divmod(footprint.window[-1], footprint.output[-1])
        if rest or ratio == 1 or footprint.output[-1] <= ratio:
            return
        values = np.random.default_rng(0).standard_normal(inputs.shape, np.float32)
        noise = torch.from_numpy(values).to(inputs.device)
        before, after = (self.mean(noise.roll(n, -1), footprint, ()) for n in (0, ratio))
        coarser, cropped = ((after[..., n:] - before[..., :-n]).abs().mean() for n in (1, ratio))
        if coarser < cropped / 2:
            raise UsageError(
                f"The model returns its window {ratio} times coarser. Enlarge its output, as with "
                "torch.nn.functional.interpolate."
            )

    def weights_digest(self) -> str | None:
        """A digest of the models and their weights, or None if one is a plain function."""
        if len(self._modules) < len(self.models):
            return None
        content = hashlib.blake2b(digest_size=16)
        for model in self._modules:
            content.update(described(model).encode())
            for name, value in model.state_dict().items():
                content.update(name.encode() + _bytes_of(value))
        return content.hexdigest()

    def _call(self, model: Function, inputs: torch.Tensor) -> torch.Tensor:
        result = model(inputs.movedim(1, -1).contiguous() if self._channels_last else inputs)
        result = result[0] if isinstance(result, list | tuple) and result else result
        if not isinstance(result, torch.Tensor) or result.shape[:1] != inputs.shape[:1]:
            raise UsageError(
                "The model must return a tensor with a row for each window, or a list that begins "
                "with one. Wrap it in a function that does."
            )
        if self._channels_last and result.ndim == inputs.ndim:
            result = result.movedim(-1, 1)
        return result.as_subclass(torch.Tensor).detach().to(inputs.device, torch.float32)


def described(value: Any) -> str:
    """Describe a value alike in every process. For a function, this covers its code and closure."""
    if isinstance(value, types.CodeType):
        return repr([value.co_code.hex(), value.co_names, *map(described, value.co_consts)])
    if isinstance(value, types.FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        plain = [item for item in (*held, *(value.__defaults__ or ())) if isinstance(item, _PLAIN)]
        return described(value.__code__) + repr(plain)
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _bytes_of(value: Any) -> bytes:
    if not isinstance(value, torch.Tensor):
        return described(value).encode()
    flat = (value.dequantize() if value.is_quantized else value).detach().cpu().reshape(-1)
    return (
        f"{value.dtype}{value.shape}".encode()
        + flat.contiguous().view(torch.uint8).numpy().tobytes()
    )
