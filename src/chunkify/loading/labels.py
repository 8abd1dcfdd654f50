"""How a label's stored classes appear in a batch, and the way back from a model's numbers."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np

from chunkify.errors import UsageError, listing, shown, suggestion
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Input, Op, Output, fits
from chunkify.store.format.schema import FieldSpec

ClassMap = Mapping[int, int]
Regions = Mapping[str, int | str | Sequence[int | str]]
"""Each region's name, with its classes."""

_BYTE, _LONG = np.dtype("u1"), np.dtype("i8")


class LabelEncoding:
    """The map, the fill and the regions of one label.

    `label` is None for a store without one, as when new scans are predicted.
    """

    def __init__(
        self,
        index: Index,
        label: FieldSpec | None,
        class_map: ClassMap | None = None,
        fill: int | None = None,
        regions: Regions | None = None,
    ) -> None:
        self._index, self.label, self._map, self._given_fill = index, label, class_map, fill
        self.has_channels = label is not None and len(label.channels) > 1
        """Whether each class is a channel of 0 and 1. Those classes count from 1."""
        self.names: dict[int, str] = {}
        """The name of each stored class."""
        if label:
            self.names = (
                dict(enumerate(label.channels, 1)) if self.has_channels else index.classes(label)
            )
        self.numbers = {number: number for number in self.names} | dict(class_map or {})
        """What each stored class is in a batch."""
        self.regions = {} if regions is None else self._numbered(regions)
        """The classes of each region, as a batch numbers them."""

    @property
    def fill(self) -> int:
        """What padding and nodata become."""
        if self._given_fill is not None:
            if not fits([self._given_fill], _LONG):
                raise UsageError(
                    f"label_fill cannot be {shown(self._given_fill)}. Give a whole number."
                )
            return int(self._given_fill)
        if len(nodata := self._nodata()) > 1 and self.label:
            raise UsageError(
                f"The cases' {self.label.name} has several nodata values ({listing(nodata)}). "
                "Choose one with label_fill=."
            )
        return self.numbers.get(nodata[0], nodata[0]) if nodata else 0

    @property
    def ignored_in_regions(self) -> int | None:
        """The fill, if it is no class and so stays in every region's channel."""
        is_meant = self._given_fill is not None or self._nodata()
        return self.fill if is_meant and self.fill not in (0, 1, *self._classes()) else None

    def output(self) -> Output:
        """Return what the read path is asked for."""
        assert self.label is not None
        field = self._index.field_number(self.label.name)
        source = Input(field, self._index.plain_parameters(field), range(len(self.label.channels)))
        dtype = _BYTE if fits([*self._classes(), self.fill], _BYTE) else _LONG
        table = [(number, self.numbers[number]) for number in self.names if self._map is not None]
        return Output(
            Op.CAST, (source,), dtype, self.fill, np.array(table, np.int64) if table else None
        )

    def merged_with_fill(self) -> list[int]:
        """Return the stored classes that a voxel without a label would pass for by default."""
        is_settled = self._given_fill is not None or not set(self._nodata()).isdisjoint(
            self._map or ()
        )
        if is_settled or self.has_channels:
            return []
        fill = self.fill
        return [number for number in self.names if self.numbers[number] == fill]

    def swapped(self, pairs: np.ndarray) -> np.ndarray:
        """Return pairs of stored classes as pairs of channels, or of a batch's numbers."""
        if self.has_channels:
            return pairs - 1
        others = [self.fill, *(self.numbers[n] for n in self.names if n not in pairs)]
        mapped = np.array([sorted(map(self.numbers.__getitem__, pair)) for pair in pairs.tolist()])
        mapped = np.unique(mapped[mapped[:, 0] != mapped[:, 1]], axis=0)
        if self.label and (np.isin(mapped, others).any() or len(np.unique(mapped)) < mapped.size):
            raise UsageError(
                f"In a batch, swap would exchange {mapped.tolist()} of {self.label.name}, whose "
                f"padding is {self.fill}. Give label_fill= and label_map= that keep those classes "
                "apart from it and from all others."
            )
        return np.ascontiguousarray(mapped)

    def stored(self, numbers: Sequence[int]) -> list[int]:
        """Undo the map. Of classes that were merged, the lowest is taken."""
        back = {new: old for old, new in sorted(self.numbers.items(), reverse=True)}
        return [back.get(number, number) for number in numbers]

    def painting_order(self) -> tuple[list[int], list[int]]:
        """Return the regions' channels, largest first, and the background and the class of each.

        A region shows where no smaller one does, so it stands for the lowest class that they lack.
        """
        regions = list(self.regions.values())
        order = sorted(range(len(regions)), key=lambda at: -len(set(regions[at])))
        classes = [0]
        for rank, at in enumerate(order):
            smaller = {number for later in order[rank + 1 :] for number in regions[later]}
            classes.append(min(set(regions[at]) - smaller or regions[at]))
        return order, classes

    def _classes(self) -> list[int]:
        return [0, 1] if self.has_channels else [self.numbers[number] for number in self.names]

    def _nodata(self) -> list[int]:
        values = self._index.bands(self.label)["nodata"] if self.label else np.empty(0)
        return list(map(int, np.unique(values[~np.isnan(values)])))

    def _numbered(self, regions: Regions) -> dict[str, list[int]]:
        by_name = {name: self.numbers[number] for number, name in self.names.items()}

        def number(member: object) -> int:
            if isinstance(member, Integral):
                return int(member)
            if member not in by_name:
                hint = suggestion(member, by_name)
                raise UsageError(f"regions names the class {shown(member)}. {hint}")
            return by_name[str(member)]

        if (
            not isinstance(regions, Mapping)
            or not regions
            or not all(map(np.size, regions.values()))
        ):
            raise UsageError(
                f"regions cannot be {shown(regions)}. Give each a name and its classes, as in "
                "{'whole': (1, 2, 4), 'core': (1, 4)}."
            )
        return {
            name: list(map(number, [members] if isinstance(members, Integral | str) else members))  # type: ignore[arg-type]
            for name, members in regions.items()
        }
