"""A case and its fields, as users index them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.errors import IndexingError, UsageError, listing
from chunkify.geometry.boxes import (
    Box,
    Shape,
    box_at,
    box_shape,
    format_shape,
    parse_extent,
    resolve,
)
from chunkify.geometry.crs import parse_crs
from chunkify.runtime.threads import first_use
from chunkify.store.format.index import Index
from chunkify.store.format.schema import shared_nodata
from chunkify.store.format.statistics import MAXIMUM, MINIMUM, with_zeros
from chunkify.store.read.boxes import READ_VOXELS, read_box


@dataclass(frozen=True, eq=False)
class Stats:
    """The statistics of one field of one case.

    Each array has one number for each channel. They describe the stored values, without nodata.
    """

    count: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    classes: dict[int, int]
    """For a label, the number of voxels in each class."""


def summarize(moments: np.ndarray, classes: dict[int, int] | None = None) -> Stats:
    """Return the `Stats` of `(channels, moments)`. A channel without valid voxels gets NaN."""
    count, mean, m2 = with_zeros(moments)
    values = mean, np.sqrt(m2 / np.maximum(count, 1)), moments[:, MINIMUM], moments[:, MAXIMUM]
    mean, std, low, high = (np.where(count > 0, value, np.nan) for value in values)
    return Stats(count.astype(np.int64), mean, std, low, high, classes or {})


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


class _FieldWithDates(Field):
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


class Case:
    """A patient, scene, chip or recording: named fields on one grid. Get one as `store[name]`.

    Example:
        >>> case = chunkify.open("ct.zarr")["ct_0"]
        >>> case.shape, case.spacing, case.attrs
        ((24, 32, 32), (2.0, 1.0, 1.0), {'site': 'north'})
    """

    def __init__(self, index: Index, number: int, date: int | None = None) -> None:
        self._index, self._number, self._date = index, number, date

    @property
    def name(self) -> str:
        """The case's key in the store."""
        return self._index.names[self._number]

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of its fields."""
        return tuple(spec.name for spec in self._index.schema.fields)

    @property
    def shape(self) -> Shape:
        """Its spatial shape, in `z, y, x` order."""
        return tuple(self._index.shapes[self._number].tolist())

    @property
    def affine(self) -> np.ndarray:
        """The matrix from an index in array order to the world position of that voxel's centre."""
        return self._index.grid(self._number).affine

    @property
    def spacing(self) -> tuple[float, ...]:
        """The length of a voxel along each axis, in world units."""
        return self._index.grid(self._number).spacing

    @property
    def crs(self) -> Any:
        """A `rasterio.crs.CRS`, or None."""
        crs = self._index.grid(self._number).crs
        return parse_crs(crs) if crs else None

    @property
    def transform(self) -> Any:
        """A raster's transform as rasterio gives it; None for other cases."""
        from affine import Affine

        grid = self._index.grid(self._number)
        return Affine(*grid.transform) if grid.kind == "raster" else None

    @property
    def attrs(self) -> dict[str, Any]:
        """Its columns from the manifest, or from `--attrs`."""
        return self._index.attrs(self._number)

    @property
    def keypoints(self) -> np.ndarray:
        """Its keypoints, as `(keypoints, axes)` indexes in array order. A missing one is NaN."""
        return self._index.keypoints[self._number].copy()

    @property
    def times(self) -> np.ndarray:
        """The `datetime64` of each date, oldest first. It is empty if the case has no dates."""
        return self._index.times[self._date_rows].astype("datetime64[s]")

    @property
    def dates(self) -> tuple[Case, ...]:
        """One `Case` for each of its `times`, whose fields have no axis of dates."""
        return tuple(Case(self._index, self._number, row) for row in self._date_rows)

    @property
    def _date_rows(self) -> list[int]:
        return list(self._index.dates_of(self._number)) if self._date is None else [self._date]

    def __getitem__(self, field: str) -> Field:
        number = self._index.field_number(field)
        if not self._index.schema.fields[number].has_dates:
            return Field(self._index, self._number, number)
        if self._date is None:
            return _FieldWithDates(self._index, self._number, number)
        return Field(self._index, self._date, number)

    def __contains__(self, field: object) -> bool:
        return field in self.fields

    def __iter__(self) -> Any:
        return iter(self.fields)

    def read(
        self, start: Sequence[int], size: Sequence[int] | int | None = None
    ) -> dict[str, np.ndarray]:
        """Read a window of every field, as stored.

        Outside the case, a field is padded with its nodata value if all its channels share one,
        and otherwise with 0.

        Args:
            start: The window's first index, which may lie outside the case.
            size: By default, the store's patch.

        Example:
            >>> chunkify.open("ct.zarr")["ct_0"].read((-2, 0, 0), 8)["label"].shape
            (1, 8, 8, 8)
        """
        ndim = self._index.ndim
        patch = self._index.schema.patch
        edges = resolve(patch if size is None else parse_extent(size, "size", ndim), self.shape)
        corner = np.asarray(start)
        if corner.shape != (ndim,) or corner.dtype.kind not in "iu" or abs(corner).max() > 2**40:
            raise UsageError(
                f"start={start} does not fit {self!r}. Give one integer for each axis."
            )
        box = box_at(corner.tolist(), edges)
        return {name: self._read(field, box) for field, name in enumerate(self.fields)}

    def _read(self, field: int, box: Box) -> np.ndarray:
        if not self._index.schema.fields[field].has_dates:
            return read_box(self._index, self._number, field, box)
        dates = [read_box(self._index, row, field, box) for row in self._date_rows]
        return np.stack(dates, axis=1) if self._date is None else dates[0]

    def __repr__(self) -> str:
        return f"<Case {self.name!r}: {format_shape(self.shape)}, fields {listing(self.fields)}>"
