"""What a model's channels stand for, and the way back to the stored classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.augment.swaps import exchanged, numbered_pairs
from chunkify.errors import UsageError, listing, suggestion
from chunkify.loading.label_maps import checked_map, names_fields
from chunkify.loading.labels import ClassMap, numbered_regions
from chunkify.prediction.options import Options
from chunkify.spec.rules import Legend
from chunkify.store.format.index import Index
from chunkify.store.preparation import legends_of


@dataclass(frozen=True)
class Answer:
    """The label that a model learnt, as its loader gave it."""

    name: str
    legend: Legend
    class_map: ClassMap
    regions: dict[str, list[int]]
    """The classes of each channel, as the loader numbered them. Empty if channels are classes."""
    swap: Any

    @property
    def numbers(self) -> dict[int, int]:
        """What each stored class was in a batch."""
        return {number: number for number in self.legend.classes} | dict(self.class_map)

    def with_regions(self, regions: Any) -> "Answer":
        by_name = {name: self.numbers[number] for number, name in self.legend.classes.items()}
        return replace(self, regions=numbered_regions(regions, by_name))

    def stored(self, learnt: list[int]) -> list[int]:
        """Undo the map. Of classes that were merged, the lowest is taken."""
        back = {new: old for old, new in sorted(self.numbers.items(), reverse=True)}
        return [back.get(number, number) for number in learnt]

    def painting(self) -> tuple[list[int], list[int]]:
        """Return the order in which the regions are painted, and the stored classes from 0 on.

        Unless the data set gives an order, the largest region is painted first. A region then stays
        visible where no smaller one covers it, so it stands for its lowest class that they lack.
        """
        regions = list(self.regions.values())
        legend = self.legend
        stated = [set(legend.regions[name]) for name in legend.region_classes]
        given = list(map(set, regions))
        if len(stated) == len(given) and all(members in given for members in stated):
            return list(map(given.index, stated)), [0, *legend.region_classes.values()]
        order = sorted(range(len(regions)), key=lambda at: -len(given[at]))
        classes = [0]
        for rank, at in enumerate(order):
            smaller = {number for later in order[rank + 1 :] for number in regions[later]}
            classes.append(min(given[at] - smaller or regions[at]))
        return order, self.stored(classes)

    def mirrored_channels(self, width: int) -> np.ndarray | None:
        """Return the channels in the order that a mirror gives them, if it changes any."""
        if not np.size(np.array(self.swap, object)):
            return None
        names = self.legend.classes or {number: str(number) for number in range(width)}
        stored = numbered_pairs(self.name or "the model's classes", self.swap, names).tolist()
        pairs = np.array([[self.numbers.get(number, number) for number in pair] for pair in stored])
        meanings = list(self.regions.values()) or [[number] for number in range(width)]
        before = list(map(set, meanings))
        after = [set(exchanged(np.array(members), pairs).tolist()) for members in meanings]
        if not all(members in before for members in after):
            raise UsageError(
                f"A mirror exchanges the classes {pairs.tolist()}, and the model's {width} "
                "channels do not hold both of each pair. Correct swap=, or leave mirror= out."
            )
        return np.array(list(map(before.index, after)))


def answer_of(index: Index, options: Options, width: int) -> Answer:
    """Find what a model of `width` channels learnt, from the options, the setup and the store."""
    setup = options.setup
    legends = setup._preparation.legends if setup else legends_of(index)
    if setup and not options.label_map:
        name, legend = setup._samples.answer, setup._legend
        class_map = setup._samples.label_map.get(name, {}) if options.label_map is None else {}
    else:
        name, class_map = _mapped_label(options.label_map, legends)
        legend = legends.get(name, setup._legend if setup else Legend())
    swap = options.swap.get(name, ()) if isinstance(options.swap, Mapping) else options.swap
    swap = swap if swap is not None else setup._samples.swap if setup else ()
    answer = Answer(name, legend, class_map, {}, swap)
    if options.regions:
        return answer.with_regions(options.regions)
    if width != len(legend.regions) or (options.regions is not None and not legend.has_channels):
        return answer
    if not legend.has_channels and width == len({0, *answer.numbers.values()}):
        if not options.classes:
            return answer
        raise UsageError(
            f"The model's {width} channels may be the data set's regions, or its classes. Give "
            "setup=; or regions=store.regions, or regions={} for classes."
        )
    return answer.with_regions(legend.regions)


def _mapped_label(label_map: Any, legends: Mapping[str, Legend]) -> tuple[str, ClassMap]:
    """Return the label that a map is for, by default the first, and the map itself."""
    if not label_map:
        return next(iter(legends), ""), {}
    if names_fields(label_map):
        if len(label_map) > 1:
            raise UsageError(
                f"label_map has maps for {listing(label_map)}. Give only that of the label which "
                "the model predicts."
            )
        [(name, class_map)] = label_map.items()
        if legends and name not in legends:
            hint = suggestion(name, legends)
            raise UsageError(f"label_map names {name!r}, which is no label. {hint}")
        return name, checked_map(class_map)
    class_map = checked_map(label_map)
    shared = {name: len(class_map.keys() & legend.classes) for name, legend in legends.items()}
    names = [name for name, count in shared.items() if count == max(shared.values())]
    if any(legends[name].classes != legends[names[0]].classes for name in names):
        raise UsageError(
            f"label_map fits each of {listing(names)}. Name the label that the model predicts, as "
            f"in label_map={{{names[0]!r}: {{...}}}}."
        )
    return next(iter(names), ""), class_map
