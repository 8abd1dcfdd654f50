"""How a label's stored classes appear in a batch."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from numbers import Integral

import numpy as np

from chunkify.errors import UsageError, shown, suggestion
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Input, Op, Output, fits, plain_parameters
from chunkify.store.format.schema import FieldSpec

ClassMap = Mapping[int, int]
Regions = Mapping[str, int | str | Sequence[int | str]]
"""Each region's name, with its classes."""

_BYTE, _LONG = np.dtype("u1"), np.dtype("i8")
_BACKGROUND = re.compile(
    r"0|bg|back.?ground.*|none|other|no[nt]?[ _-].*|ground|clear", re.IGNORECASE
)


class LabelEncoding:
    """The map, the fill and the regions of one label."""

    def __init__(
        self,
        index: Index,
        label: FieldSpec,
        class_map: ClassMap | None = None,
        fill: int | None = None,
        regions: Regions | None = None,
    ) -> None:
        if fill is not None and not fits([fill], _LONG):
            raise UsageError(f"label_fill cannot be {shown(fill)}. Give a whole number.")
        self._index, self.label, self.class_map = index, label, class_map
        self._given_fill = None if fill is None else int(fill)
        self.has_channels = len(label.channels) > 1
        """Whether each class is a channel of 0 and 1. Those classes count from 1."""
        self.names = (
            dict(enumerate(label.channels, 1)) if self.has_channels else index.classes(label)
        )
        """The name of each stored class."""
        self.numbers = {number: number for number in self.names} | dict(class_map or {})
        """What each stored class is in a batch."""
        by_name = {name: self.numbers[number] for number, name in self.names.items()}
        self.regions = {} if regions is None else numbered_regions(regions, by_name)
        """The classes of each region, as a batch numbers them."""
        self.ignore_index = shared_ignore_index([self], fill)
        """The value of unlabelled voxels. Labels that are loaded together share it."""

    @property
    def fill(self) -> int:
        """What nodata becomes: `label_fill`, its number in `label_map`, or else `ignore_index`."""
        if self._given_fill is not None:
            return self._given_fill
        mapped = {self.numbers[value] for value in self.nodata if value in (self.class_map or ())}
        return min(mapped, default=self.ignore_index)

    @property
    def is_renumbered(self) -> bool:
        return any(self.numbers[number] != number for number in self.names)

    @cached_property
    def nodata(self) -> list[int]:
        """The stored values that mean no label."""
        values = self._index.bands(self.label)["nodata"]
        found = list(map(int, np.unique(values[~np.isnan(values)])))
        return [value for value in found if value or not self._has_tagged_background]

    @property
    def classes(self) -> list[int]:
        """The numbers that classes have in a batch."""
        if self.has_channels:
            return [0, 1]
        stored = [*self.names, 0] if self._has_tagged_background else self.names
        return [self.numbers.get(number, number) for number in stored]

    @property
    def ignored_in_regions(self) -> int | None:
        """The value of unlabelled voxels in each region's channel, or None if they need none."""
        occurs = self._paddings.any() or self._given_fill is not None
        return self.fill if occurs and self.fill not in (0, 1, *self.classes) else None

    def output(self) -> Output:
        """Return what the read path is asked for."""
        field = self._index.field_number(self.label.name)
        parameters = self._index.plain_parameters(field)
        stored = set(self.names)
        if self._has_tagged_background:
            parameters = plain_parameters(
                np.where(parameters["nodata"], parameters["nodata"], np.nan)
            )
            stored.add(0)
        source = Input(field, parameters, range(len(self.label.channels)))
        paddings = self._paddings
        fill = self.fill if paddings.any() or self._given_fill is not None else 0
        dtype = _BYTE if fits([*self.classes, fill], _BYTE) else _LONG
        table = [(n, self.numbers.get(n, n)) for n in sorted(stored) if self.class_map is not None]
        classes = np.array(table, np.int64) if table else None
        is_uniform = (paddings == fill).all()
        return Output(
            Op.CAST, (source,), dtype, fill, classes, paddings=None if is_uniform else paddings
        )

    @cached_property
    def _has_tagged_background(self) -> bool:
        """Whether 0 is tagged as nodata, as many tools do, though it is a mask's background."""
        if 0 in self._index.history.spec.fields[self.label.name].nodata:
            return False
        is_tagged = (self._index.bands(self.label)["nodata"] == 0).any()
        return bool(is_tagged and (len(self.names) <= 1 or 0 in self.names))

    @property
    def _paddings(self) -> np.ndarray:
        """Each case's padding: 0 if it is fully labelled and 0 is background, or else the fill."""
        is_background = self._given_fill is None and not self.nodata and self._pads_with_zero()
        if not is_background:
            return np.full(len(self._index), self.fill, np.int64)
        return np.where(self._is_labelled_throughout(), 0, self.fill).astype(np.int64)

    def _is_labelled_throughout(self) -> np.ndarray:
        """Return, for each case, whether every voxel has a class."""
        index, label = self._index, self.label
        if self.has_channels or self._has_tagged_background:
            # The class counts of such a label do not add up to the case's voxels.
            field = index.field_number(label.name)
            is_masked = index.encodings["masked"][index.places["unit"], field]
            return np.asarray(is_masked == 0)
        counts = index.class_counts(label)
        labelled = np.bincount(counts["case"], counts["voxels"], len(index))
        return np.asarray(labelled == index.shapes.prod(axis=1))

    def _pads_with_zero(self) -> bool:
        """Whether 0 in a batch means background, and so can stand for padding."""
        if self.has_channels or self._has_tagged_background:
            return True
        if 0 not in self.names:  # A map of the classes 10 and 20 has no background.
            is_map = self._index.schema.kind == "raster" and len(self.names) > 1
            return not is_map and 0 not in self.classes
        is_map = self._index.schema.kind == "raster" and self._index.grid(0).crs is not None
        is_named_otherwise = is_map and not _BACKGROUND.fullmatch(self.names[0])
        return self.numbers[0] == 0 and not is_named_otherwise

    def swapped(self, pairs: np.ndarray) -> np.ndarray:
        """Return pairs of stored classes as pairs of channels, or of a batch's numbers."""
        if self.has_channels:
            return pairs - 1
        others = [
            *set(self._paddings.tolist()),
            *(self.numbers[n] for n in self.names if n not in pairs),
        ]
        mapped = np.array([sorted(map(self.numbers.__getitem__, pair)) for pair in pairs.tolist()])
        mapped = np.unique(mapped[mapped[:, 0] != mapped[:, 1]], axis=0)
        if np.isin(mapped, others).any() or len(np.unique(mapped)) < mapped.size:
            raise UsageError(
                f"In a batch, swap would exchange {mapped.tolist()} of {self.label.name}, whose "
                f"padding is {self._paddings.min()}. Give label_fill= and label_map= that keep "
                "those classes apart from it and from all others."
            )
        return np.ascontiguousarray(mapped)


def numbered_regions(regions: Regions, by_name: Mapping[str, int]) -> dict[str, list[int]]:
    """Return each region's classes as numbers."""

    def number(member: object) -> int:
        if isinstance(member, Integral):
            return int(member)
        if member not in by_name:
            hint = suggestion(member, by_name)
            raise UsageError(f"regions names the class {shown(member)}. {hint}")
        return by_name[str(member)]

    if not isinstance(regions, Mapping) or not regions or not all(map(np.size, regions.values())):
        raise UsageError(
            f"regions cannot be {shown(regions)}. Give each a name and its classes, as in "
            "{'whole': (1, 2, 4), 'core': (1, 4)}."
        )
    return {
        name: list(map(number, [members] if isinstance(members, Integral | str) else members))  # type: ignore[arg-type]
        for name, members in regions.items()
    }


def shared_ignore_index(labels: Collection[LabelEncoding], fill: int | None) -> int:
    """Return the first that is no class of: `label_fill`, the labels' nodata, 255, -100, -101..."""
    taken = {number for label in labels for number in label.classes}
    nodata = {value for label in labels for value in label.nodata}
    if any(label.regions or label.has_channels or not label.nodata for label in labels):
        taken |= {0, 1}
    preferred = [] if fill is None else [int(fill)]
    if len(nodata) == 1:
        preferred += nodata
    candidates = itertools.chain(preferred, [255], itertools.count(-100, -1))
    return next(number for number in candidates if number not in taken)
