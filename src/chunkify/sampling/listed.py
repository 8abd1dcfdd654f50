"""Windows that the user lists."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chunkify.errors import UsageError, bullets, listing
from chunkify.geometry.boxes import format_shape
from chunkify.geometry.grids import same_grid
from chunkify.numeric.grouping import rows_by_value
from chunkify.sampling.regions import in_view
from chunkify.sampling.windows import BoundWindows, Size, WindowBatch, describe, window_size
from chunkify.store.format.index import Index
from chunkify.store.format.schema import hidden_path
from chunkify.store.splits import View

_START, _END, _PAD = 0, 1, slice(2, 4)
"""The columns of a record's crop on one axis."""


def listed(view: View, picks: WindowBatch, size: tuple[int, ...]) -> BoundWindows:
    """The windows of a list that belong to a view."""
    kept = picks[in_view(view, picks.cases, picks.starts, size)]
    # By their order among the view's cases, which a store's other cases do not change.
    cases = np.searchsorted(np.sort(view.cases), kept.cases)
    places = np.column_stack([cases, kept.starts]).astype("<i8")
    return BoundWindows(
        size,
        len(kept.cases),
        lambda indexes, seed, epoch: kept[indexes],
        identity=hashlib.blake2b(places.tobytes(), digest_size=16).hexdigest(),
        has_target=kept.target is not None,
    )


def case_numbers(index: Index, names: np.ndarray) -> np.ndarray:
    unique, which = np.unique(names, return_inverse=True)
    everything = View(index)
    return np.array([everything.number_of(str(name)) for name in unique], np.int64)[which]


class ListedWindows:
    """The windows that you list. On a view, those of other cases are left out.

    Args:
        cases: Each window's case, or one case for all.
        starts: Each window's first index, in `z, y, x` order. It may lie outside the case.
        size: The window. By default, the store's patch.

    Example:
        >>> [batch] = chunkify.Loader("ct.zarr", chunkify.ListedWindows("ct_1", [(0, 8, -4)]))
        >>> batch["case"], batch["start"].tolist()
        (['ct_1'], [[0, 8, -4]])
    """

    def __init__(self, cases: str | Sequence[str], starts: ArrayLike, size: Size = None) -> None:
        try:
            self._starts, self._size = np.array(starts, ndmin=1), size
        except ValueError:
            raise UsageError("The starts differ in length. Give one integer an axis.") from None
        self._cases = np.array(
            [cases] * len(self._starts) if isinstance(cases, str) else cases, str
        )
        self._crops: np.ndarray | None = None
        if (
            self._starts.ndim != 2
            or self._starts.dtype.kind not in "iu"
            or len(self._cases) != len(self._starts)
        ):
            raise UsageError(
                "ListedWindows needs one case name and one row of integers for each window."
            )

    @classmethod
    def from_records(cls, records: Iterable[Mapping[str, Any]]) -> ListedWindows:
        """From a list of crops of the source files.

        Args:
            records: Dicts of `image_path`, `z_start`, `z_end` and so on for y and x, and optionally
                `annot_path` and `pad`. Each window is `np.pad(volume[z_start:z_end, ...], pad)`.

        Example:
            >>> crop = dict(z_start=0, z_end=4, y_start=0, y_end=8, x_start=8, x_end=16)
            >>> crop |= dict(image_path="images/ct_0.nrrd", pad=1)
            >>> [batch] = chunkify.Loader("ct.zarr", chunkify.ListedWindows.from_records([crop]))
            >>> batch["image"].shape
            (1, 1, 6, 10, 10)
        """
        paths = []
        crops: list[np.ndarray] = []
        for number, record in enumerate(records):
            try:
                axes = [axis for axis in "zyx" if f"{axis}_start" in record] or ["z"]
                ends = [(record[f"{axis}_start"], record[f"{axis}_end"]) for axis in axes]
                pad = 0 if record.get("pad") is None else record["pad"]
                crop = np.hstack([ends, np.broadcast_to(pad, (len(axes), 2))])
                paths.append(
                    [os.fspath(record["image_path"]), os.fspath(record.get("annot_path") or "")]
                )
                if (crop < 0).any() or (crop % 1).any() or (crops and crop.shape != crops[0].shape):
                    raise ValueError(
                        "its ranges and pad must be whole numbers from 0, on the same axes as the "
                        "others"
                    )
            except (KeyError, TypeError, ValueError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise UsageError(f"Record {number} cannot be used: {cause}. Correct it.") from None
            crops.append(crop.astype(np.int64))
        if not crops:
            raise UsageError("There are no records. Give at least one.")
        windows = cls(np.array(paths), np.array(crops)[..., _START])  # type: ignore[arg-type]
        windows._crops = np.array(crops)
        return windows

    def __repr__(self) -> str:
        return describe(self, count=len(self._starts), size=self._size)

    def _bind(self, view: View) -> BoundWindows:
        index = view.index
        if self._starts.shape[1] != index.ndim:
            raise UsageError(
                f"The windows have {self._starts.shape[1]} axes, and {view!r} has {index.ndim}. "
                "Give one start for each."
            )
        if self._crops is not None:
            return listed(view, *_from_crops(index, self._cases, self._crops))
        picks, size = (
            WindowBatch(case_numbers(index, self._cases), self._starts.astype(np.int64)),
            window_size(view, self._size),
        )
        apart = (
            (picks.starts >= index.shapes[picks.cases]) | (picks.starts <= np.negative(size))
        ).any(axis=1)
        if apart.any():
            raise UsageError(
                f"The windows {listing(np.flatnonzero(apart))} lie wholly outside their cases. "
                "Starts are in z, y, x order."
            )
        return listed(view, picks, size)


def _from_crops(
    index: Index, paths: np.ndarray, crops: np.ndarray
) -> tuple[WindowBatch, tuple[int, ...]]:
    pairs, which = np.unique(paths, axis=0, return_inverse=True)
    cases = np.array(_find_cases(index, pairs.tolist()), np.int64)[which.ravel()]
    crops = crops.copy()
    for case, rows in rows_by_value(cases).items():
        if index.provenance(case).regridded:
            crops[rows] = _turned(crops[rows], index, case)
    starts, margins = crops[..., _START], crops[..., _PAD]
    ends = np.minimum(crops[..., _END], index.shapes[cases])
    sizes = ends - starts + margins.sum(axis=2)
    misfits = (sizes != sizes[0]).any(axis=1) | (ends <= starts).any(axis=1)
    if misfits.any():
        number = int(misfits.argmax())
        raise UsageError(
            f"Record {number} makes a window of {format_shape(sizes[number].tolist())}, and record "
            f"0 one of {format_shape(sizes[0].tolist())}. Each needs a range within its case and a "
            "pad that gives the same size."
        )
    picks = WindowBatch(cases, starts - margins[..., 0], margins=margins if margins.any() else None)
    return picks, tuple(sizes[0].tolist())


def _turned(crops: np.ndarray, index: Index, case: int) -> np.ndarray:
    """Take crops of a case's file to the stored case, which may be flipped and transposed."""
    grid, file = index.grid(case), index.provenance(case).grids.get(index.schema.fields[0].name)
    is_whole = file and not isinstance(index.history.spec.grid.crop, tuple)
    if not (file and is_whole and same_grid(file.turned_to(grid.directions), grid)):
        raise UsageError(
            f"{index.describe([case])} was cropped or resampled, so its file's indexes no longer "
            "apply. Convert it on its own grid."
        )
    turned = np.empty_like(crops)
    for axis, way in enumerate(grid.directions):
        old = [abs(found) for found in file.directions].index(abs(way))
        start, end, before, after = crops[:, old].T
        if file.directions[old] != way:
            length = file.shape[old]
            start, end, before, after = (
                length - np.minimum(end, length),
                length - start,
                after,
                before,
            )
        turned[:, axis] = np.column_stack([start, end, before, after])
    return turned


def _find_cases(index: Index, pairs: list[list[str]]) -> list[int]:
    """The case of each image path and annotation path."""
    by_name: dict[str, list[tuple[str, int]]] = {}
    for case in range(len(index)):
        for path in index.provenance(case).paths:
            by_name.setdefault(os.path.basename(path), []).append((path, case))

    def owners(given: str) -> set[int]:
        path = os.path.normpath(given.replace("\\", "/"))
        known = by_name.get(os.path.basename(path), [])
        for spelling in (os.path.abspath(path), os.path.realpath(path)):
            if hidden := by_name.get(os.path.basename(hidden_path(spelling))):
                return {case for _, case in hidden}
        exact = {
            case for source, case in known if os.path.realpath(source) == os.path.realpath(path)
        }
        return exact or {case for source, case in known if source.endswith(os.sep + path)}

    cases, problems = [], []
    for image, annotation in pairs:
        found = owners(image)
        cases.append(min(found, default=0))
        if len(found) != 1:
            problems.append(
                f"{image} is the source of {len(found)} cases of {index.storage.url}. Give the "
                "path that was converted."
            )
        elif annotation and not found <= owners(annotation):
            problems.append(
                f"{annotation} was not converted with {image}. Convert it as that case's label."
            )
    if problems:
        raise UsageError(bullets(problems))
    return cases
