"""From a model's blended outputs to the values that are stored."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError
from chunkify.prediction.answers import Answer
from chunkify.prediction.device import Array, Device
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.store.format.schema import FieldSpec

FIELD = "prediction"


@dataclass(frozen=True)
class Head:
    """The last step of a prediction, and the field that it fills."""

    spec: FieldSpec
    dtype: np.dtype
    apply: Callable[[Array], Array]
    """A function of `(channels, *spatial)` scores, on their device."""
    undefined: int | None = None
    """What a head of classes gives where a score is NaN."""

    @property
    def width(self) -> int:
        return len(self.spec.channels)

    def check(self, values: np.ndarray, case: str) -> None:
        """Refuse classes that were chosen among scores that are NaN."""
        if self.undefined is not None and (values == self.undefined).any():
            raise UsageError(
                f"The model gives NaN in {case}, where no class can then be chosen. Check its "
                "weights, and that the windows are normalised as in training. A 16-bit model may "
                "overflow: try it in float32."
            )


def score_head(activation: Callable[[Array], Array], width: int, answer: Answer) -> Head:
    """Make the head that stores the scores, of which there are `width` after the activation."""
    if answer.regions and len(answer.regions) != width:
        raise UsageError(
            f"regions= names {len(answer.regions)}, and the model gives {width} channels. Give the "
            "regions that it was trained on."
        )
    names = tuple(map(str, answer.regions or (f"c{n}" for n in range(width))))
    return Head(FieldSpec(FIELD, IMAGE, names), np.dtype(np.float32), activation)


def class_head(
    device: Device, scores: Head, threshold: float | None, answer: Answer, as_learnt: bool
) -> Head:
    """Make the head that stores classes: by a threshold, or else the likeliest channel.

    With `as_learnt`, classes keep the numbers and regions that the model learnt. Without it, the
    training's `label_map` and regions are undone, which gives the numbers of the stored label.
    """
    if as_learnt and answer.regions and threshold is not None:
        return _region_head(device, scores, threshold)
    order, numbers = list(range(scores.width)), list(range(max(scores.width, 2)))
    if answer.regions:
        order, numbers = answer.painting()
    elif not as_learnt:
        numbers = answer.stored(numbers)
    undefined = next(n for n in itertools.count(255, -1) if n not in numbers)
    is_byte = 0 <= min(*numbers, undefined) <= max(numbers) < 256
    table = np.array([*numbers, undefined], np.uint8 if is_byte else np.int32)
    needs_table = not is_byte or undefined != 255 or numbers != list(range(len(numbers)))
    sent = device.send(table)

    def choose(block: Array) -> Array:
        values = scores.apply(block)
        chosen = device.argmax(values) if threshold is None else _painted(values, order, threshold)
        return (sent[chosen] if needs_table else device.cast(chosen, sent))[None]

    names = {number: name for number, name in answer.legend.classes.items() if name != str(number)}
    spec = FieldSpec(FIELD, LABEL, (FIELD,), names, palette=answer.legend.palette)
    return Head(spec, table.dtype, choose, undefined)


def _painted(values: Array, order: list[int], threshold: float) -> Array:
    """Return the rank, from 1, of the last channel above the threshold; or -1 where any is NaN."""
    chosen = (values[order[0]] > threshold) * 1
    for rank, channel in enumerate(order[1:], 2):
        chosen[values[channel] > threshold] = rank
    chosen[(values != values).any(0)] = -1
    return chosen


def _region_head(device: Device, scores: Head, threshold: float) -> Head:
    """Make the head that stores one channel of 0 and 1 for each region."""
    byte = device.send(np.zeros(1, np.uint8))

    def choose(block: Array) -> Array:
        values = scores.apply(block)
        chosen = device.cast(values > threshold, byte)
        chosen[values != values] = 255
        return chosen

    return Head(FieldSpec(FIELD, LABEL, scores.spec.channels), np.dtype(np.uint8), choose, 255)
