"""A field of a case, which users index like an array."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from chunkify.errors import IndexingError, UsageError, listing
from chunkify.geometry.boxes import Shape, box_shape, format_shape
from chunkify.runtime.threads import first_use
from chunkify.store.format.index import Index
from chunkify.store.format.nodata import shared_nodata
from chunkify.store.read.boxes import READ_VOXELS, read_box
from chunkify.store.stats import Stats, summarize


class Field:
    """One field of a case, seen as `(channels, *spatial)`. Get one as `case[name]`.

    Index it like a NumPy array, with integers and slices, for the values as they are stored.
    A field with dates is `(channels, dates, *spatial)`.

    Example:
        >>> chunkify.open("ct.zarr")["ct_0"]["image"][0, 0, 0, :3]
        array([-1000, -1000, -1000], dtype=int16)
    """

    def __init__(self, index: Index, row: int, field: int) -> None:
        index = index.rows  # The row is a case, or one of its dates.
        self._index, self._row, self._field = index, row, field
        self._spec = index.schema.fields[field]
        self._slot = index.places["slot"][row]
        self._array = index.array(index.unit_of(row), field)
        self._bands = index.bands(self._spec)[row]

    @property
    def name(self) -> str:
        """The field's key in the case, and in a batch."""
        return self._spec.name

    @property
    def shape(self) -> Shape:
        """The number of channels, and then the case's shape."""
        return (len(self.channels), *self._index.shapes[self._row].tolist())

    @property
    def dtype(self) -> np.dtype:
        """The stored type."""
        return self._array.dtype

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels' names."""
        return self._spec.channels

    @property
    def chunks(self) -> Shape:
        """The shape of a chunk, which is the unit of decoding, with the channels first."""
        return self.shape if self._array.jpeg else self._array.chunks

    @property
    def path(self) -> str:
        """The path or URL of the plain Zarr array."""
        return self._index.storage.address(self._array.path)

    @property
    def stack_index(self) -> int | None:
        """Its index on the first axis of the Zarr array, if that stacks several cases or dates.

        Otherwise it is None. For a field with dates, ask one of `case.dates`.
        """
        return int(self._slot) if self._array.unit.stacked else None

    @property
    def jpeg(self) -> bytes | None:
        """The stored JPEG file, if the store was made with `--codec jpeg`. Otherwise None."""
        if not self._array.jpeg:
            return None
        with first_use:
            from chunkify.store.read.jpegs import stored_jpegs  # It imports numba.
        return stored_jpegs(self._index, self._field, np.array([self._row]))[0].data

    @property
    def nodata(self) -> tuple[float | None, ...]:
        """Each channel's value for no data, or None."""
        return tuple(shared_nodata(band, self.dtype) for band in self._bands[:, None])

    @property
    def scale(self) -> tuple[float, ...]:
        """Each channel's scale. A physical value is `stored * scale + offset`."""
        return tuple(self._bands["scale"].tolist())

    @property
    def offset(self) -> tuple[float, ...]:
        """Each channel's offset. See `scale`."""
        return tuple(self._bands["offset"].tolist())

    @property
    def stats(self) -> Stats:
        """Each channel's `count`, `mean`, `std`, `min` and `max`, and a label's `classes`."""
        table = self._index.totals(self._spec, self._row)
        if not self._spec.role.holds_classes:
            return summarize(table)
        values, counts = table.T.astype(float)
        mean = values @ counts / max(counts.sum(), 1)
        extremes = values.min(initial=math.inf), values.max(initial=-math.inf)
        moments = [counts.sum(), mean, (values - mean) ** 2 @ counts, 0, *extremes]
        return summarize(np.array([moments]), dict(table.tolist()))

    def __getitem__(self, key: Any) -> Any:
        wanted, axes_key = _ranges(key, self.shape, repr(self))
        if not all(wanted):
            return np.empty([len(axis) for axis in wanted], self.dtype)[axes_key]
        channels, *spatial = (range(min(a[0], a[-1]), max(a[0], a[-1]) + 1) for a in wanted)
        steps = tuple(slice(None, None, axis.step) for axis in wanted)
        box = tuple(slice(axis.start, axis.stop) for axis in spatial)
        if all(axis.step == 1 for axis in wanted):
            return read_box(self._index, self._row, self._field, box, channels)[axes_key]
        # With steps, the box can be far larger than the result: read it a few rows at a time.
        out = np.empty([len(axis) for axis in wanted], self.dtype)
        row_voxels = len(channels) * math.prod(box_shape(box[1:])) * abs(wanted[1].step)
        count = max(1, READ_VOXELS // row_voxels)
        for at in range(0, len(wanted[1]), count):
            rows = wanted[1][at : at + count]
            part = (slice(min(rows), max(rows) + 1), *box[1:])
            data = read_box(self._index, self._row, self._field, part, channels)
            out[:, at : at + count] = data[steps]
        return out[axes_key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return (
            f"<Field {self.name!r} of {self._index.names[self._index.owners[self._row]]!r}: "
            f"{format_shape(self.shape)} {self.dtype}, channels {listing(self.channels, 5)}>"
        )


class FieldWithDates(Field):
    """A field with an axis of dates. For properties that differ by date, see `case.dates`."""

    def __init__(self, index: Index, case: int, field: int) -> None:
        self._dates = index.dates_of(case)
        super().__init__(index, self._dates[-1], field)
        self._owner = case

    @property
    def shape(self) -> Shape:
        channels, *spatial = super().shape
        return channels, len(self._dates), *spatial

    @property
    def dtype(self) -> np.dtype:
        units = np.unique(self._index.places["unit"][self._dates]).tolist()
        return np.result_type(
            *(self._index.unit(n).layout.encodings[self._field].dtype for n in units)
        )

    @property
    def stack_index(self) -> None:
        return None

    @property
    def nodata(self) -> tuple[float | None, ...]:
        self._check_shared("nodata")
        return super().nodata

    @property
    def scale(self) -> tuple[float, ...]:
        self._check_shared("scale")
        return super().scale

    @property
    def offset(self) -> tuple[float, ...]:
        self._check_shared("offset")
        return super().offset

    @property
    def stats(self) -> Stats:
        return summarize(self._index.moments(self._spec)[self._owner])

    def __getitem__(self, key: Any) -> Any:
        (channels, dates, *spatial), axes_key = _ranges(key, self.shape, repr(self))
        out = np.empty([len(axis) for axis in (channels, dates, *spatial)], self.dtype)
        part = tuple(map(_as_slice, (channels, *spatial)))
        for at, date in enumerate(dates if out.size else ()):
            out[:, at] = Field(self._index, self._dates[date], self._field)[part]
        return out[axes_key]

    def _check_shared(self, name: str) -> None:
        values = self._index.bands(self._spec)[name][self._dates]
        if not np.array_equal(values[1:], values[:-1], equal_nan=True):
            raise UsageError(
                f"The dates of {self.name} differ in {name}. Ask one of them, as in "
                f"case.dates[0][{self.name!r}].{name}."
            )


def _ranges(key: Any, shape: Shape, what: str) -> tuple[list[range], tuple[Any, ...]]:
    """Parse a basic index into a range per axis, and a key that then adds and drops axes."""
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = [at for at, part in enumerate(parts) if part is Ellipsis]
    missing = len(shape) - sum(part is not None and part is not Ellipsis for part in parts)
    if len(dots) > 1 or missing < 0:
        raise IndexingError(f"Too many indexes for {what}. Its axes are channels, then space.")
    at = dots[0] if dots else len(parts)
    parts[at : at + 1] = [slice(None)] * missing
    wanted: list[range] = []
    for part in parts:
        if part is None:
            continue
        axis = range(shape[len(wanted)])
        try:
            if isinstance(part, bool | np.bool_):
                raise TypeError
            wanted.append(
                axis[part] if isinstance(part, slice) else range(axis[part], axis[part] + 1)
            )
        except (TypeError, ValueError, IndexError):
            raise IndexingError(
                f"{part!r} cannot index axis {len(wanted)} of {what}. Use an integer within the "
                "axis, or a slice."
            ) from None
    return wanted, tuple(map(_axis_key, parts))


def _as_slice(axis: range) -> slice:
    """Convert a range. One that runs backwards past 0 has a negative stop, unlike its slice."""
    return slice(axis.start, axis.stop if axis.stop >= 0 else None, axis.step)


def _axis_key(part: Any) -> Any:
    """Return the index that adds an axis for None, keeps it for a slice, and else drops it."""
    if part is None:
        return None
    return slice(None) if isinstance(part, slice) else 0
