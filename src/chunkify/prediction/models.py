"""One or several models, with mirroring, as one function from a batch to its mean output."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from chunkify.errors import UsageError, listing, shown
from chunkify.geometry.boxes import Shape, format_shape
from chunkify.loading.batcher import Arrays
from chunkify.prediction.device import Array, Device
from chunkify.prediction.footprints import Footprint

Function = Callable[[Any], Any]
Models = Function | Sequence[Function]


class Ensemble:
    """Functions from NumPy to NumPy, such as Keras models. `chunkify.torch` has a subclass."""

    def __init__(self, given: Models, channels_last: bool) -> None:
        self.models: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not self.models or not all(map(callable, self.models)):
            raise UsageError(f"model cannot be {shown(given)}. Give a model, or a list of them.")
        self.device = Device()
        self.arrays = Arrays()
        self._channels_last = channels_last
        self.ranks: tuple[int, int] | None = None
        """This process's rank and the number of ranks, if it is one of several."""
        self.ranks_here = 1
        self.takes_dates = False
        self.batch_size: int | None = None
        """The batch size that the models were exported for, if they take no other."""

    @property
    def ends_in_sigmoid(self) -> bool:
        last = (getattr(model, "layers", [None])[-1] for model in self.models)
        names = (getattr(getattr(layer, "activation", None), "__name__", "") for layer in last)
        return all(name == "sigmoid" for name in names)

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def weights_digest(self) -> str | None:
        """Return a digest of the models' weights, or None if one is a plain function."""
        if not all(map(self._has_weights, self.models)):
            return None
        content = hashlib.blake2b(digest_size=16)
        for part in itertools.chain(*map(self._weights, self.models)):
            content.update(part)
        return content.hexdigest()

    def probe(self, inputs: Array) -> list[Array]:
        """Return each model's output, after checking that all have one shape."""
        copy = self.device.copy
        first, *others = (copy(self._call(model, copy(inputs))) for model in self.models)
        for other in (output for output in others if output.shape != first.shape):
            raise UsageError(
                f"One model returns {format_shape(first.shape[1:])}, and another "
                f"{format_shape(other.shape[1:])}. Give only models that agree."
            )
        return [first, *others]

    def mean(
        self, inputs: Array, footprint: Footprint, axes: Sequence[int], swapped: np.ndarray | None
    ) -> Array:
        """Average the output over the models, and over all mirrors of `axes`.

        `axes` count from the end. `swapped` is the order of the output's channels when an odd
        number of axes is mirrored.
        """
        device = self.device
        shape = (-1, footprint.channels, *footprint.returned)
        mirrors = [part for n in range(len(axes) + 1) for part in itertools.combinations(axes, n)]
        count = len(mirrors) * len(self.models)
        if count == 1:
            return _enlarged(
                self._call(self.models[0], inputs).reshape(shape), footprint.output, device
            )
        total = device.zeros((len(inputs), *shape[1:]))
        for model, mirror in itertools.product(self.models, mirrors):
            # `flip` always copies, so a model that changes its input spoils no other's.
            result = self._call(model, device.flip(inputs, mirror)).reshape(shape)
            if swapped is not None and len(mirror) % 2:
                result = device.take(result, swapped, 1)
            total += device.flip(result, mirror) if mirror else result
        total /= count
        return _enlarged(total, footprint.output, device)

    def _has_weights(self, model: Any) -> bool:
        return hasattr(model, "get_weights")

    def _weights(self, model: Any) -> Iterator[bytes]:
        return (np.asarray(weight).tobytes() for weight in model.get_weights())

    def _run(self, model: Any, inputs: Array) -> Any:
        if hasattr(model, "state_dict") and not hasattr(model, "predict_on_batch"):
            raise UsageError("This is a torch model. Use predict or predictions of chunkify.torch.")
        return getattr(model, "predict_on_batch", model)(inputs)

    def _call(self, model: Any, inputs: Array) -> Array:
        device = self.device
        spatial = range(2, inputs.ndim)
        if self._channels_last:
            inputs = device.contiguous(device.turn(inputs, (0, *spatial, 1)))
        result = device.as_float(main_output(self._run(model, inputs)))
        if result is None or result.shape[:1] != inputs.shape[:1]:
            raise UsageError(
                "The model must return an array of its input's kind with a row for each window, "
                "or a list that begins with one. Wrap it in a function that does."
            )
        is_map = inputs.ndim - self.takes_dates <= result.ndim <= inputs.ndim
        if self._channels_last and is_map:
            result = device.turn(result, (0, result.ndim - 1, *range(1, result.ndim - 1)))
        return result


def main_output(result: Any) -> Any:
    """Return the first of a list of outputs; or of a dict, the only one or `"out"`."""
    if isinstance(result, Mapping):
        if len(result) != 1 and "out" not in result:
            raise UsageError(
                f"The model returns a dict of {listing(result)}. Wrap it in a function that "
                "returns the one to predict."
            )
        return main_output(result["out"] if "out" in result else next(iter(result.values())))
    return main_output(result[0]) if isinstance(result, list | tuple) and result else result


def _enlarged(scores: Array, shape: Shape, device: Device) -> Array:
    """Interpolate a coarser output linearly, one axis after the other."""
    for axis, length in enumerate(shape, 2):
        if (count := scores.shape[axis]) == length:
            continue
        places = ((np.arange(length) + 0.5) * count / length - 0.5).clip(0, count - 1)
        # A strided model that turns 513 voxels into 65 keeps the first and the last in place.
        if length % count and (length - 1) % (count - 1) == 0:
            places = np.linspace(0, count - 1, length)
        before = np.floor(places).astype(np.int64)
        share = (places - before).astype(np.float32).reshape(-1, *[1] * (scores.ndim - axis - 1))
        after = device.take(scores, np.minimum(before + 1, count - 1), axis)
        scores = device.take(scores, before, axis) * device.send(1 - share)
        device.add_product(scores, after, device.send(share))
    return scores
