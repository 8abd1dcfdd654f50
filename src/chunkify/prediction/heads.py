"""From a model's blended outputs to the values that are stored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError
from chunkify.loading.label_maps import LabelMap, predicted_label
from chunkify.loading.labels import LabelEncoding, Regions
from chunkify.prediction.device import Array, Device
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec

FIELD = "prediction"


@dataclass(frozen=True)
class Head:
    spec: FieldSpec
    dtype: np.dtype
    apply: Callable[[Array], Array]
    """A function of `(channels, *spatial)` scores, on their device."""

    @property
    def width(self) -> int:
        return len(self.spec.channels)


def score_head(activation: Callable[[Array], Array], width: int, regions: Regions | None) -> Head:
    """Make the head that stores the scores, of which there are `width` after the activation."""
    if regions is not None and len(regions) != width:
        raise UsageError(
            f"regions= names {len(regions)}, and the model gives {width} channels. Give the "
            "regions that it was trained on."
        )
    names = tuple(map(str, regions or (f"c{n}" for n in range(width))))
    return Head(FieldSpec(FIELD, IMAGE, names), np.dtype(np.float32), activation)


def class_head(
    index: Index,
    device: Device,
    scores: Head,
    threshold: float | None,
    label_map: LabelMap | None,
    regions: Regions | None,
) -> Head:
    """Make the head that stores the scores' class, with the training's `label_map` undone.

    Without a threshold that is the likeliest channel's.
    """
    label, class_map = predicted_label(label_map, index)
    encoding = LabelEncoding(index, label, class_map, regions=regions)
    order, learnt = list(range(scores.width)), list(range(max(scores.width, 2)))
    if regions is not None:
        order, learnt = encoding.painting_order()
    numbers = np.array(encoding.stored(learnt))
    numbers = numbers.astype(np.uint8 if 0 <= numbers.min() <= numbers.max() < 256 else np.int32)
    table, is_in_order = device.send(numbers), (numbers == np.arange(len(numbers))).all()

    def renumbered(chosen: Array) -> Array:
        return (device.cast(chosen, table) if is_in_order else table[chosen])[None]

    def choose(block: Array) -> Array:
        values = scores.apply(block)
        if threshold is None:
            return renumbered(device.argmax(values))
        chosen = (values[order[0]] > threshold) * 1
        for rank, channel in enumerate(order[1:], 2):
            chosen[values[channel] > threshold] = rank
        return renumbered(chosen)

    names = {
        number: name
        for number, name in (index.classes(label) if label else {}).items()
        if name != str(number)
    }
    spec = FieldSpec(FIELD, LABEL, (FIELD,), names, palette=label.palette if label else ())
    return Head(spec, numbers.dtype, choose)
