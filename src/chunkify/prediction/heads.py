"""From a model's blended outputs to the values that are stored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError
from chunkify.loading.label_maps import LabelMap, predicted_label
from chunkify.roles import IMAGE, LABEL
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec

FIELD = "prediction"
Activation = Callable[[np.ndarray], np.ndarray]
"""A function of `(channels, *spatial)` scores."""


@dataclass(frozen=True)
class Head:
    spec: FieldSpec
    activation: Activation | None
    width: int
    """The channels after the activation."""
    numbers: np.ndarray | None = None
    """The class that each of the model's own numbers stands for, if classes are stored."""
    threshold: float | None = None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.numbers is None else self.numbers.dtype

    def __call__(self, band: np.ndarray) -> np.ndarray:
        scores = self.activation(band) if self.activation else band
        if self.numbers is None:
            return scores
        if self.threshold is None:
            return self.numbers[scores.argmax(axis=0)][None]
        return self.numbers[(scores > self.threshold).astype(np.uint8)]


def score_head(index: Index, channels: int, activation: Activation | None) -> Head:
    """Stores the scores of a model with so many channels."""
    trial = np.zeros((channels, *[1] * index.ndim), np.float32)
    width = len(activation(trial)) if activation else channels
    return Head(FieldSpec(FIELD, IMAGE, tuple(f"c{n}" for n in range(width))), activation, width)


def class_head(
    index: Index, scores: Head, threshold: float | None, label_map: LabelMap | None
) -> Head:
    """Stores the class that those scores give, with the training's `label_map` undone."""
    if scores.width == 1 and threshold is None and scores.activation is None:
        raise UsageError(
            "One channel needs a threshold= to become classes: 0 for logits, or "
            "activation='sigmoid'."
        )
    if scores.width > 1 and threshold is not None:
        raise UsageError(
            f"threshold= is for one channel, and the model gives {scores.width}. Use classes=True."
        )
    if scores.width == 1 and threshold is None:
        threshold = 0.5
    known, own_map = predicted_label(label_map, index)
    forward = {number: number for number in known} | dict(own_map)
    # Of merged classes, the lowest comes last and wins.
    back = {new: old for old, new in sorted(forward.items(), reverse=True)}
    numbers = np.array([back.get(number, number) for number in range(max(scores.width, 2))])
    dtype = np.uint8 if 0 <= numbers.min() <= numbers.max() < 256 else np.int32
    names = {number: name for number, name in known.items() if name != str(number)}
    spec = FieldSpec(FIELD, LABEL, (FIELD,), names)
    return Head(spec, scores.activation, scores.width, numbers.astype(dtype), threshold)
