"""A case, as users hold it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkify.errors import UsageError, listing
from chunkify.geometry.boxes import Box, Shape, box_at, format_shape, parse_extent, resolve
from chunkify.geometry.crs import parse_crs
from chunkify.store.field import Field, FieldWithDates
from chunkify.store.format.index import Index
from chunkify.store.read.boxes import read_box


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
            return FieldWithDates(self._index, self._number, number)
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
