"""Windows centred on points."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, UsageError, check_choice, listing, warn
from chunkify.files.columns import as_targets
from chunkify.geometry.boxes import box_start, slab_shape, tiles, whole
from chunkify.sampling.listed import listed
from chunkify.sampling.point_cases import locate_points
from chunkify.sampling.point_files import PointTable, read_points
from chunkify.sampling.windows import EDGES, BoundWindows, Size, centred_on, describe, window_size
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Op
from chunkify.store.read.boxes import read_box
from chunkify.store.view import View


class PointWindows:
    """One window centred on each point.

    Each of `x` to `col`, `target` and `case` names a column of `points`, or is the values itself.

    Args:
        points: A CSV, GeoJSON, GeoPackage or shapefile, or a mapping of columns such as a
            DataFrame.
        x: The first world coordinate, such as the longitude.
        y: The second world coordinate.
        z: The third world coordinate, for volumes.
        plane: The index on the first of three axes. Give indexes or world coordinates, not both.
        row: The index on the second-last axis.
        col: The index on the last axis.
        crs: The CRS of `x` and `y`. By default a vector file's own, or else the store's.
        target: What becomes `batch["target"]`. Text is numbered by its place in `vocabulary`.
        case: Each point's case. By default, the first that has data there.
        size: The window. By default, the store's patch.
        edge: At a case's edge a window is padded (`"pad"`), moved inside (`"shift"`) or left out
            (`"skip"`).
        outside: What to do with points that lie in no case, or name a case that the store lacks:
            raise an `"error"`, or `"drop"` them with a warning.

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
        given = {"x": x, "y": y, "z": z, "plane": plane, "row": row, "col": col}
        given |= {"target": target, "case": case}
        roles = {role: value for role, value in given.items() if value is not None}
        table = read_points(points, roles, may_be_blank=outside == "drop")
        self._table, self._crs = table, crs or table.crs
        self._size, self._edge, self._outside = size, edge, outside
        self._label: tuple[str, int | None] | None = None
        self._targets: np.ndarray | None = None
        self.vocabulary: list[str] = []
        if "target" in table.columns:
            self._targets, self.vocabulary, empty = as_targets(
                table.columns["target"], lambda row: f"{_describe_rows(table, [row])}: the target"
            )
            if empty:
                where = _describe_rows(table, empty)
                raise SourceError(f"{where}: the target is empty. Fill it in, or remove the point.")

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
            label: The label's name. Voxels that are nodata get no window.
            background: A class whose voxels get no window.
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
        index = view.index
        size = window_size(view, self._size)
        if self._label:
            found = [_labelled_voxels(index, case, *self._label) for case in view.cases.tolist()]
            cases, points, targets = map(np.concatenate, zip(*found, strict=True))
        else:
            cases, points = locate_points(index, self._table, self._crs, self._outside == "drop")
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

    def _check_inside(self, view: View, cases: np.ndarray) -> np.ndarray:
        outside = np.flatnonzero(cases < 0)
        if len(outside):
            message = (
                f"{_describe_rows(self._table, outside)}: {len(outside):,} of {len(cases):,} "
                f"points lie outside {view.index.storage.url}."
            )
            if self._outside == "error":
                raise SourceError(
                    f"{message} Check crs= and which column is x, or pass outside='drop'."
                )
            warn(f"{message} They are left out.")
        return cases >= 0


def _describe_rows(table: PointTable, numbers: Any) -> str:
    return f"{table.origin}, {table.word} {listing(table.rows[numbers], 20)}"


def _labelled_voxels(
    index: Index, case: int, label: str, background: int | None
) -> tuple[np.ndarray, ...]:
    """Return the case, the indexes and the class of each labelled voxel of one case."""
    field = index.field_number(label)
    shape = tuple(index.shapes[case].tolist())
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
