"""What all kinds of windows have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import Patch, Shape, format_shape, parse_extent, resolve
from chunkify.store.view import View

Size = int | str | Sequence[int | None] | None
EDGES = ("pad", "shift", "skip")
"""What a centred window does at a case's edge."""


@dataclass(frozen=True)
class WindowBatch:
    """Windows, one a row. `cases` are numbers in the store's index."""

    cases: np.ndarray
    starts: np.ndarray
    center: np.ndarray | None = None
    target: np.ndarray | None = None
    margins: np.ndarray | None = None
    """`(windows, axes, 2)`: voxels at each end that are padding, whatever the case has there."""
    dates: np.ndarray | None = None
    """The index's rows of each window's dates. A loader adds these."""
    augmented: np.ndarray | None = None
    """How each is augmented, as the kernel's records. A loader adds these."""

    def __getitem__(self, rows: Any) -> WindowBatch:
        columns = vars(self).items()
        return replace(
            self, **{name: column[rows] for name, column in columns if column is not None}
        )

    @staticmethod
    def joined(parts: Sequence[WindowBatch]) -> WindowBatch:
        names = [name for name, column in vars(parts[0]).items() if column is not None]
        return WindowBatch(
            **{name: np.concatenate([vars(part)[name] for part in parts]) for name in names}
        )


@dataclass(frozen=True)
class BoundWindows:
    """Windows bound to one view of a store, so that their size and count are known."""

    size: Shape
    count: int
    take: Callable[[np.ndarray, int, int], WindowBatch]
    """The windows at some indexes, given a seed for windows without their own, and the epoch."""
    identity: str
    """A digest of what decides them, besides the size and the view. Saved states hold it."""
    overlapping: bool = False
    """Whether neighbours in order share chunks."""
    changes_by_epoch: bool = False
    """Whether they are drawn anew, so that nothing is lost by leaving a few out."""
    has_target: bool = False
    target_label: str = ""
    """The label whose classes the targets are, if they were read from one."""
    target_classes: Mapping[int, str] | None = None
    """The names of other targets that may be classes, by number."""
    context: Shape | None = None
    """The size of the box around each that augmentation may read, if it is limited."""
    whole_axes: tuple[int, ...] = ()
    """The axes on which a window spans its case, where cases differ. `size` is the largest."""

    @property
    def patch(self) -> Patch:
        return tuple(None if axis in self.whole_axes else n for axis, n in enumerate(self.size))


class Windows(Protocol):
    def _bind(self, view: View) -> BoundWindows: ...


def bind(windows: Windows, view: View) -> BoundWindows:
    if not hasattr(windows, "_bind") or isinstance(windows, type):
        raise UsageError(f"Expected windows such as chunkify.RandomWindows(1000), not {windows!r}.")
    if not len(view.cases):
        raise UsageError(f"{view!r} has no cases. Split with another seed, or select others.")
    bound = windows._bind(view)
    if not bound.count:
        raise UsageError(f"{windows!r} gives no window in {view!r}. Check the size and the split.")
    return bound


def _window_edges(view: View, size: Size) -> Patch:
    """The size asked for, or the patch."""
    return view.index.schema.patch if size is None else parse_extent(size, "size", view.index.ndim)


def size_range(view: View, size: Size) -> tuple[Shape, Shape]:
    """The smallest and the largest that a window is in any case."""
    edges, shapes = _window_edges(view, size), view.shapes
    return resolve(edges, shapes.min(axis=0)), resolve(edges, shapes.max(axis=0))


def window_size(view: View, size: Size) -> Shape:
    """The window's size, which must be the same in every case."""
    edges = _window_edges(view, size)
    low, high = size_range(view, size)
    if low != high:
        raise UsageError(
            f"A window of {format_shape(edges)} is {format_shape(low)} in one case and "
            f"{format_shape(high)} in another. Give the windows a size=, or convert with --resize."
        )
    return low


def shifted_inside(starts: np.ndarray, size: Shape, low: Any, high: np.ndarray) -> np.ndarray:
    """Move windows into `[low, high)`. A range shorter than the window is centred in it."""
    spare = high - low - size
    return np.where(
        spare < 0, low - np.abs(spare) // 2, np.clip(starts, low, np.maximum(high - size, low))
    )


def centred_on(
    cases: np.ndarray, points: np.ndarray, size: Shape, shapes: np.ndarray, edge: str
) -> WindowBatch:
    starts = points - np.array(size) // 2
    if edge == "shift":
        starts = shifted_inside(starts, size, 0, shapes)
    return WindowBatch(cases, starts, points - starts)


def describe(windows: object, **values: object) -> str:
    """Return a repr that looks like a call, without the arguments that are None."""
    given = (f"{name}={value!r}" for name, value in values.items() if value is not None)
    return f"{type(windows).__name__}({', '.join(given)})"
