"""From a model's blended outputs to the values that are stored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError
from chunkify.loading.label_maps import LabelMap, predicted_label
from chunkify.loading.reshaping import Regions, numbered_regions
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
    """Stores the scores, of which there are `width` after the activation."""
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
    """Stores the class that those scores give, with the training's `label_map` undone.

    Without a threshold that is the likeliest channel's.
    """
    label, own_map = predicted_label(label_map, index)
    known = index.classes(label) if label else {}
    forward = {number: number for number in known} | dict(own_map)
    # Of merged classes, the lowest comes last and wins.
    back = {new: old for old, new in sorted(forward.items(), reverse=True)}
    order, learnt = list(range(scores.width)), list(range(max(scores.width, 2)))
    if regions is not None:
        by_name = {name: forward[number] for number, name in known.items()}
        order, learnt = _painting_order(list(numbered_regions(regions, by_name).values()))
    numbers = np.array([back.get(number, number) for number in learnt])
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

    names = {number: name for number, name in known.items() if name != str(number)}
    spec = FieldSpec(FIELD, LABEL, (FIELD,), names, palette=label.palette if label else ())
    return Head(spec, numbers.dtype, choose)


def _painting_order(regions: list[list[int]]) -> tuple[list[int], list[int]]:
    """The channels from the largest region down, and the background and the class of each.

    A region shows where no smaller one does, so it stands for the lowest class that they lack.
    """
    order = sorted(range(len(regions)), key=lambda at: -len(set(regions[at])))
    classes = [0]
    for rank, at in enumerate(order):
        smaller = {number for later in order[rank + 1 :] for number in regions[later]}
        classes.append(min(set(regions[at]) - smaller or regions[at]))
    return order, classes
