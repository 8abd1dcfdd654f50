"""Windows centred on points."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, UsageError, check_choice, listing, warn
from chunkify.files.columns import as_targets
from chunkify.geometry.boxes import box_start, slab_shape, tiles, whole
from chunkify.geometry.crs import is_in_degrees, parse_crs, reproject_points
from chunkify.geometry.grids import Grid
from chunkify.numeric.grouping import BoxFinder, rows_by_value
from chunkify.runtime.threads import cached_property
from chunkify.sampling.dates import validity_for
from chunkify.sampling.listed import case_numbers, listed
from chunkify.sampling.point_files import COORDINATES, PointTable, read_points
from chunkify.sampling.windows import EDGES, BoundWindows, Size, centred_on, describe, window_size
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Op
from chunkify.store.read.boxes import read_box
from chunkify.store.splits import View


class PointWindows:
    """One window centred on each point.

    Each of `x` to `col`, `target` and `case` names a column of `points`, or is the values itself.

    Args:
        points: A CSV, GeoJSON, GeoPackage or shapefile, or a mapping of columns such as a
            DataFrame.
        x: The first world coordinate, such as the longitude.
        y: The second.
        z: The third, for volumes.
        plane: In place of those, the index on the first of three axes.
        row: The index on the last axis but one.
        col: The index on the last axis.
        crs: That of `x` and `y`. By default a vector file's own, or else the store's.
        target: What becomes `batch["target"]`. Text is numbered by its place in `vocabulary`.
        case: Each point's case. By default, the first that has data there.
        size: The window. By default, the store's patch.
        edge: At a case's edge a window is padded (`"pad"`), moved inside (`"shift"`) or left out
            (`"skip"`).
        outside: Points in no case, or in one that the store lacks, are an `"error"`, or with
            `"drop"` a warning.

    Example:
        >>> points = chunkify.PointWindows(
        ...     plane=[4, 9], row=[8, 8], col=[8, 20], case=["ct_0"] * 2, target=["cyst", "bone"]
        ... )
        >>> [batch] = chunkify.Loader("ct.zarr", points, 2)
        >>> batch["target"].tolist(), points.vocabulary
        ([1, 0], ['bone', 'cyst'])
    """

    def __init__(
        self,
        points: Any = None,
        *,
        x: Any = None,
        y: Any = None,
        z: Any = None,
        plane: Any = None,
        row: Any = None,
        col: Any = None,
        crs: Any = None,
        target: Any = None,
        case: Any = None,
        size: Size = None,
        edge: str = "pad",
        outside: str = "error",
    ) -> None:
        check_choice("edge", edge, EDGES)
        check_choice("outside", outside, ("error", "drop"))
        given = dict(
            zip(
                (*COORDINATES, "target", "case"),
                (x, y, z, plane, row, col, target, case),
                strict=True,
            )
        )
        roles = {role: value for role, value in given.items() if value is not None}
        table = read_points(points, roles, may_be_blank=outside == "drop")
        self._table, self._crs = table, crs or table.crs
        self._size, self._edge, self._outside = size, edge, outside
        self._label: tuple[str, int | None] | None = None
        self._targets: np.ndarray | None = None
        self.vocabulary: list[str] = []
        if "target" in table.columns:
            self._targets, self.vocabulary, empty = as_targets(
                table.columns["target"], lambda row: f"{_rows(table, [row])}: the target"
            )
            if empty:
                raise SourceError(
                    f"{_rows(table, empty)}: the target is empty. Fill it in, or remove the point."
                )

    @classmethod
    def from_label(
        cls,
        label: str = "label",
        *,
        background: int | None = None,
        size: Size = None,
        edge: str = "pad",
    ) -> PointWindows:
        """One window on each voxel of a sparse label, whose class becomes `batch["target"]`.

        Args:
            label: The field. Its nodata gets no window.
            background: A class that gets none either.
            size: The window. By default, the store's patch.
            edge: As for `PointWindows`.

        Example:
            >>> points = chunkify.PointWindows.from_label(background=0, size=3)
            >>> next(iter(chunkify.Loader("ct.zarr", points, 2)))["target"].tolist()
            [1, 1]
        """
        windows = cls(size=size, edge=edge)
        windows._label = label, background
        return windows

    def __repr__(self) -> str:
        if self._label:
            return f"PointWindows.from_label({self._label[0]!r})"
        return describe(
            self, count=len(self._table.rows), classes=len(self.vocabulary) or None, size=self._size
        )

    def _bind(self, view: View) -> BoundWindows:
        index, size = view.index, window_size(view, self._size)
        if self._label:
            found = [_labelled(index, case, *self._label) for case in view.cases.tolist()]
            cases, points, targets = map(np.concatenate, zip(*found, strict=True))
        else:
            cases, points = self._locate(index)
            inside = self._check_inside(view, cases)
            cases, points = cases[inside], points[inside]
            targets = None if self._targets is None else self._targets[inside]  # type: ignore[assignment]
        shapes = index.shapes[cases]
        picks = replace(centred_on(cases, points, size, shapes, self._edge), target=targets)
        if self._edge == "skip":
            picks = picks[((picks.starts >= 0) & (picks.starts + size <= shapes)).all(axis=1)]
        bound = listed(view, picks, size)
        if self._label:
            return replace(bound, target_label=self._label[0])
        return replace(bound, target_classes=self._target_classes())

    def _target_classes(self) -> dict[int, str] | None:
        if self._targets is None or self._targets.dtype.kind == "f":
            return None
        numbers = np.unique(self._targets).tolist()
        return dict(enumerate(self.vocabulary)) or {number: str(number) for number in numbers}

    def _locate(self, index: Index) -> tuple[np.ndarray, np.ndarray]:
        """Each point's case (-1 for none) and index.

        The first case that has data there gets a point, or else the first that holds it.
        """
        columns = self._table.columns
        world, indexes = COORDINATES[: index.ndim], COORDINATES[-index.ndim :]
        given = tuple(role for role in COORDINATES if role in columns)
        if given not in (world, indexes):
            raise UsageError(
                f"Points in {index.ndim}D need {'=, '.join(world)}= or else {'=, '.join(indexes)}=."
            )
        if given == indexes and "case" not in columns and len(index) > 1:
            raise UsageError(
                "Indexes do not say which case a point is in. Name a column with case=."
            )
        try:
            values = np.column_stack([columns[role] for role in given]).astype(float)
        except (ValueError, TypeError, OverflowError) as error:
            raise UsageError(f"The points' coordinates must be numbers: {error}.") from None
        named = None
        if "case" in columns:
            names = np.array(columns["case"], str)
            known = np.isin(names, index.names) if self._outside == "drop" else slice(None)
            named = np.full(len(names), -1)
            named[known] = case_numbers(index, names[known])
        cases, points = np.full(len(values), -1), np.zeros(values.shape, np.int64)
        settled = np.zeros(len(values), bool)  # Known to lie on data.
        rows_of = None if named is None else rows_by_value(named)
        in_crs: dict[str | None, _PointIndex] = {}
        validity = functools.cache(lambda: validity_for(View(index), (1,) * index.ndim, 1))
        for case in range(len(index)) if rows_of is None else sorted(rows_of.keys() - {-1}):
            grid = index.grid(case)
            if given == world:
                if grid.crs not in in_crs:
                    in_crs[grid.crs] = _PointIndex(self._project(values, grid), grid.crs)
                point_index = in_crs[grid.crs]
                rows = point_index.near(grid) if rows_of is None else rows_of[case]
                rows = rows[~settled[rows]]
                found = np.floor(grid.to_indexes(point_index.points[rows]) + 0.5 + 1e-9)
            else:
                rows = np.arange(len(values)) if rows_of is None else rows_of[case]
                found = np.floor(values[rows])
            inside = ((found >= 0) & (found < grid.shape)).all(axis=1)
            rows, found = rows[inside], found[inside].astype(np.int64)
            takes = cases[rows] < 0
            if not takes.all():  # Voxels are read only for points that several cases hold.
                shared = rows[~takes]
                settled[shared] = validity().enough(cases[shared], points[shared])
                here = validity().enough(np.full(len(shared), case), found[~takes])
                takes[~takes] = here & ~settled[shared]
                settled[shared] |= here
            cases[rows[takes]], points[rows[takes]] = case, found[takes]
        return cases, points

    def _project(self, values: np.ndarray, grid: Grid) -> np.ndarray:
        if self._crs is None:
            return values
        if grid.crs is None:
            raise UsageError(
                "The points have a CRS, but the store has none. Give its own coordinates, without "
                "crs=."
            )
        try:
            parse_crs(str(self._crs))
        except ValueError as error:
            raise UsageError(
                f"crs cannot be {self._crs!r}: {error}. Give a code such as 4326."
            ) from None
        return reproject_points(values, str(self._crs), grid.crs)

    def _check_inside(self, view: View, cases: np.ndarray) -> np.ndarray:
        outside = np.flatnonzero(cases < 0)
        if len(outside):
            message = (
                f"{_rows(self._table, outside)}: {len(outside):,} of {len(cases):,} "
                f"points lie outside {view.index.storage.url}."
            )
            if self._outside == "error":
                raise SourceError(
                    f"{message} Check crs= and which column is x, or pass outside='drop'."
                )
            warn(f"{message} They are left out.")
        return cases >= 0


class _PointIndex:
    """Points in one CRS, with a spatial index."""

    def __init__(self, points: np.ndarray, crs: str | None) -> None:
        self.points, self._wraps = points, is_in_degrees(crs)

    def near(self, grid: Grid) -> np.ndarray:
        """The rows of all the points in a grid, and of a few around it."""
        corners = grid.to_world(np.array([*itertools.product(*((-1, n) for n in grid.shape))]))
        low, high = corners.min(axis=0), corners.max(axis=0)
        if not self._wraps:
            return self._finder.meeting(low, high)
        turns = np.arange(low[0] // 360, high[0] // 360 + 1)[:3, None] * (360, 0)
        found = [self._finder.meeting(low - turn, high - turn) for turn in turns]
        return np.unique(np.concatenate(found))

    @cached_property
    def _finder(self) -> BoxFinder:
        places = np.where(np.isfinite(self.points), self.points, np.nan)
        if self._wraps:
            places[:, 0] %= 360
        return BoxFinder(places, places)


def _rows(table: PointTable, numbers: Any) -> str:
    return f"{table.origin}, {table.word} {listing(table.rows[numbers], 20)}"


def _labelled(
    index: Index, case: int, label: str, background: int | None
) -> tuple[np.ndarray, ...]:
    field, shape = index.field_number(label), tuple(index.shapes[case].tolist())
    if index.schema.fields[field].has_channel_axis:
        raise UsageError(f"{label!r} is not a label map of one channel. Name such a field.")
    points, targets = [], []
    for box in tiles(whole(shape), slab_shape(shape, (1,) * len(shape), 1 << 24)):
        values, keep = (read_box(index, case, field, box, op=op)[0] for op in (Op.COPY, Op.VALID))
        if background is not None:
            keep &= values != background
        points.append(np.argwhere(keep) + box_start(box))
        targets.append(values[keep].astype(np.int64))
    return np.full(sum(map(len, points)), case), np.concatenate(points), np.concatenate(targets)
