"""`regions=`, `as_2d=` and `deep_supervision=`: arrays made from those that are read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.errors import UsageError, shown
from chunkify.geometry.boxes import Shape, ceil_div, format_shape
from chunkify.loading.labels import LabelEncoding
from chunkify.store.format.outputs import Output
from chunkify.store.kernel.reshape import IGNORED, REGIONS_A_TABLE, RESHAPE

Scales = Sequence[float | Sequence[float]]
LEVELS = "label_levels"
_BYTE = np.dtype("u1")
_LONGEST_RUN = 1 << 16  # Whole rows are joined up to so many values, which stay in the cache.


@dataclass(frozen=True, eq=False)
class _Derived:
    """An array that the kernel makes from one that was read."""

    key: str
    source: int
    """The place, among the outputs, of the array that it is made from."""
    shape: Shape
    dtype: np.dtype
    record: np.ndarray
    """Its `RESHAPE`, without the two arrays' addresses."""
    tables: tuple[np.ndarray, ...]
    """What the record points to."""


class Reshaping:
    """The shapes in which a batch's arrays are read, and the arrays that are derived from them."""

    def __init__(
        self,
        outputs: Mapping[str, Output],
        images: Collection[str],
        labels: Mapping[str, LabelEncoding],
        size: Shape,
        as_2d: bool,
        channels_last: bool,
        scales: Scales | None,
        has_transform: bool,
    ) -> None:
        if as_2d and (len(size) != 3 or size[0] % 2 == 0):
            raise UsageError(
                f"as_2d needs a middle slice, and a window of {format_shape(size)} has none. Give "
                "the windows a size such as (5, 256, 256)."
            )
        self._outputs, self._images, self._size = outputs, images, size
        self._as_2d, self._channels_last = as_2d, channels_last
        self.label = next((key for key in labels if key in outputs), "")
        """The key of the first loaded label, from which deep supervision's levels are made."""
        self.scales = None if scales is None else self._checked_scales(scales, size[as_2d:])
        self.derived: list[_Derived] = []
        for key in outputs:
            is_cut = as_2d and size[0] > 1 and key not in (*images, "valid")
            if is_cut or (key in labels and labels[key].regions):
                self.derived.append(self._derive(key, key, labels.get(key), size[as_2d:]))
        # A transform may move the label, so its levels are then made afterwards, by `levels_of`.
        for scale in () if self.scales is None or has_transform else self.scales:
            shape = _scaled(size[as_2d:], scale)
            self.derived.append(self._derive(LEVELS, self.label, labels[self.label], shape))
        self._has_levels = scales is not None and not has_transform
        self._table = np.array([derived.record for derived in self.derived], RESHAPE)

    def shape_of(self, output: Output) -> Shape:
        """Return the shape in which one sample of an output is read."""
        if output.folds_slices:
            return *self._size[1:], output.channels, self._size[0]
        channels, *others = *output.lead_shape, *self._size
        return (*others, channels) if self._channels_last else (channels, *others)

    def channels_first(self, output: Output, array: np.ndarray) -> np.ndarray:
        """View a batch's array, whose samples are as `shape_of` says, with its channels first."""
        if output.folds_slices:
            return array.transpose(0, 3, 4, 1, 2)
        return np.moveaxis(array, -1, 1) if self._channels_last else array

    def table(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Return the kernel's table for contiguous arrays: the outputs', and then the derived."""
        if not self.derived:
            return self._table
        table = self._table.copy()
        table["source"] = [arrays[derived.source].ctypes.data for derived in self.derived]
        table["target"] = [array.ctypes.data for array in arrays[len(self._outputs) :]]
        return table

    def named(self, arrays: Sequence[np.ndarray]) -> dict[str, Any]:
        """Return a job's arrays by their keys in a batch."""
        batch: dict[str, Any] = dict(zip(self._outputs, arrays, strict=False))
        made = list(zip(self.derived, arrays[len(batch) :], strict=True))
        replaced = {derived.key: array for derived, array in made if derived.key != LEVELS}
        for key in batch.keys() - replaced if self._as_2d else ():
            batch[key] = self._slices_as_channels(key, batch[key])
        batch |= replaced
        if self._has_levels:
            smaller = [array for derived, array in made if derived.key == LEVELS]
            batch[LEVELS] = [batch[self.label], *smaller]
        return batch

    def levels_of(self, label: Any) -> list[Any]:
        """Return the levels of one sample's label, which is an array or a tensor."""
        assert self.scales is not None
        first = int(not self._channels_last)
        levels = [label]
        for scale in self.scales:
            shape = label.shape[first:][: len(scale)]
            level = label
            for axis, length in enumerate(_scaled(shape, scale)):
                level = level[*[slice(None)] * (first + axis), _nearest(shape[axis], length)]
            levels.append(level)
        return levels

    def _slices_as_channels(self, key: str, array: np.ndarray) -> np.ndarray:
        """Make each slice of a channel a channel. Only `valid` needs a copy for that."""
        if key == "valid" and self._size[0] > 1:
            return np.asarray(array.all(axis=1 if self._channels_last else 2))
        plane = self._size[1:]
        return array.reshape(len(array), *((*plane, -1) if self._channels_last else (-1, *plane)))

    def _checked_scales(self, scales: Scales, shape: Shape) -> list[tuple[float, ...]]:
        if not self.label:
            raise UsageError("deep_supervision= needs a label. Load one, or drop it.")
        try:
            rows = [tuple(np.broadcast_to(np.array(s, float), len(shape)).tolist()) for s in scales]
            is_valid = all(0 < factor <= 1 for row in rows for factor in row)
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid or not all(min(_scaled(shape, row)) for row in rows):
            raise UsageError(
                f"deep_supervision cannot be {shown(scales)} for a label of {format_shape(shape)}. "
                "Give a list of scales up to 1 that leave at least a voxel, each one number or one "
                "for each axis, as in [0.5, 0.25]."
            )
        return rows

    def _derive(self, key: str, source: str, label: LabelEncoding | None, shape: Shape) -> _Derived:
        """Plan the array `key` of this spatial shape, which is made from the output `source`."""
        output = self._outputs[source]
        record = np.zeros((), RESHAPE)
        before = (1,) * (3 - len(self._size)) + self._size
        after = (1,) * (3 - len(shape)) + shape
        picks = [_nearest(old, new) for old, new in zip(before, after, strict=True)]
        picks[0] = np.array([before[0] // 2]) if self._as_2d else picks[0]
        if after[1:] == before[1:]:  # Planes keep their shape, so rows are joined into longer runs.
            rows = max(
                n
                for n in range(1, before[1] + 1)
                if not before[1] % n and (n == 1 or n * before[2] <= _LONGEST_RUN)
            )
            before, after = ((axes[0], axes[1] // rows, axes[2] * rows) for axes in (before, after))
        tables: list[np.ndarray] = [pick.astype(np.int32) for pick in picks]
        record["picks"] = [
            0 if old == new else table.ctypes.data
            for table, old, new in zip(tables, before, after, strict=True)
        ]
        channels, dtype = output.channels, output.dtype
        if label and label.regions:
            ignored = label.ignored_in_regions
            channels = len(label.regions)
            dtype = _BYTE if ignored is None else dtype
            classes = (
                np.arange(256)
                if output.dtype == _BYTE
                else np.unique([*label.classes, ignored or 0])
            )
            tables += [classes, _region_bits(classes, list(label.regions.values()), ignored)]
            record["tables"] = tables[-1].ctypes.data
            record["class_count"] = len(classes)
            record["classes"] = 0 if output.dtype == _BYTE else classes.ctypes.data
            record["ignored"] = ignored or 0
        record["shape"] = channels, *after
        record["itemsize"], record["target_itemsize"] = output.dtype.itemsize, dtype.itemsize
        record["source_steps"] = self._steps(output.channels, before) * output.dtype.itemsize
        record["target_steps"] = self._steps(channels, after) * dtype.itemsize
        full = (*shape, channels) if self._channels_last else (channels, *shape)
        return _Derived(key, list(self._outputs).index(source), full, dtype, record, tuple(tables))

    def _steps(self, channels: int, shape: Shape) -> np.ndarray:
        """Return the strides, in values, of the sample, channel, slice, row and voxel axes."""
        voxels, *steps = np.cumprod([1, *shape[::-1]])[::-1].tolist()
        if self._channels_last:
            return np.array([channels * voxels, 1, *(channels * step for step in steps)])
        return np.array([channels * voxels, voxels, *steps])


def _scaled(shape: Sequence[int], scale: Sequence[float]) -> Shape:
    return tuple(round(length * factor) for length, factor in zip(shape, scale, strict=True))


def _nearest(old: int, new: int) -> np.ndarray:
    """Return the old index that each new index reads, as torch's `nearest-exact` rounds it."""
    places = (np.arange(new) + 0.5) * float(np.float32(old) / np.float32(new))
    return np.minimum(places.astype(np.float32).astype(np.int64), old - 1)


def _region_bits(classes: np.ndarray, regions: list[list[int]], ignored: int | None) -> np.ndarray:
    """Return lookup tables that give each class one bit for each region that it is in."""
    tables = np.zeros((ceil_div(len(regions), REGIONS_A_TABLE), len(classes)), np.uint8)
    for number, members in enumerate(regions):
        table, bit = divmod(number, REGIONS_A_TABLE)
        tables[table, np.isin(classes, members)] |= 1 << bit
    tables[:, classes == ignored] = IGNORED
    return tables
