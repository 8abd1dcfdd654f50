"""Windows that the user lists."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chunkify.errors import UsageError, listing
from chunkify.sampling.crop_records import START, parse_records, windows_of_crops
from chunkify.sampling.regions import in_view
from chunkify.sampling.windows import BoundWindows, Size, WindowBatch, describe, window_size
from chunkify.store.format.index import Index
from chunkify.store.view import View


def listed(view: View, picks: WindowBatch, size: tuple[int, ...]) -> BoundWindows:
    """The windows of a list that belong to a view."""
    kept = picks[in_view(view, picks.cases, picks.starts, size)]
    # The digest numbers cases within the view, so that adding cases to the store keeps it.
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
            self._starts = np.array(starts, ndmin=1)
            self._size = size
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
        """Make windows from a list of crops, whose indexes are those of the source files.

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
        paths, crops = parse_records(records)
        windows = cls(paths, crops[..., START])  # type: ignore[arg-type]
        windows._crops = crops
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
            return listed(view, *windows_of_crops(index, self._cases, self._crops))
        picks = WindowBatch(case_numbers(index, self._cases), self._starts.astype(np.int64))
        size = window_size(view, self._size)
        misses_axis = (picks.starts >= index.shapes[picks.cases]) | (picks.starts + size <= 0)
        is_outside = misses_axis.any(axis=1)
        if is_outside.any():
            raise UsageError(
                f"The windows {listing(np.flatnonzero(is_outside))} lie wholly outside their "
                "cases. Starts are in z, y, x order."
            )
        return listed(view, picks, size)
