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
        self._modules = [own for own in self.models if isinstance(own, torch.nn.Module)]
        self._channels_last = channels_last

    @property
    def device(self) -> torch.device | None:
        return next((own.device for model in self._modules for own in model.parameters()), None)

    @property
    def ends_in_sigmoid(self) -> bool:
        last = [list(model.modules())[-1] for model in self._modules]
        return bool(last) and all(isinstance(own, torch.nn.Sigmoid) for own in last)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {own: own.training for model in self._modules for own in model.modules()}
        try:
            for model in self._modules:
                model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def probe(self, inputs: torch.Tensor) -> torch.Tensor:
        """What the first model returns, once it is clear that all return that shape."""
        first, *others = (self._call(model, inputs.clone()) for model in self.models)
        for other in (own for own in others if own.shape != first.shape):
            raise UsageError(
                f"One model returns {format_shape(first.shape[1:])}, and another "
                f"{format_shape(other.shape[1:])}. Give only models that agree."
            )
        return first

    def mean(self, inputs: torch.Tensor, footprint: Footprint, axes: Sequence[int]) -> torch.Tensor:
        """Over the models, and over each way to mirror these axes, counted from the end."""
        mirrors = [own for n in range(len(axes) + 1) for own in itertools.combinations(axes, n)]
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
        """Refuse an output of half the size that is the whole window, coarser, not its middle."""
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
        """None if one is a plain function, whose weights cannot be found."""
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
    """Text that is the same in every process, and changes with a function's code or closure."""
    if isinstance(value, types.CodeType):
        return repr([value.co_code.hex(), value.co_names, *map(described, value.co_consts)])
    if isinstance(value, types.FunctionType):
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        plain = [own for own in (*held, *(value.__defaults__ or ())) if isinstance(own, _PLAIN)]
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
