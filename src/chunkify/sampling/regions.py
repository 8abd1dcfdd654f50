"""The boxes that a view's windows stay in: whole cases, or its blocks of a spatial split."""

from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import Shape, format_shape
from chunkify.numeric.grouping import rows_by_value
from chunkify.runtime.threads import cached_property
from chunkify.sampling.blocks import Boxes, SplitBlocks
from chunkify.sampling.windows import WindowBatch
from chunkify.store.format.index import Index
from chunkify.store.view import Blocks, View

_KEPT_SPLITS = 16


@dataclass(frozen=True)
class Regions:
    """The boxes that windows stay in, one a row, from `low` up to `high`."""

    cases: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def of_case(self, case: int) -> Boxes:
        rows = self._rows.get(case, np.empty(0, np.int64))
        return self.low[rows], self.high[rows]

    @cached_property
    def _rows(self) -> dict[int, np.ndarray]:
        return rows_by_value(self.cases)


def regions_of(view: View, size: Shape) -> Regions:
    index, cases, blocks = view.index, view.cases, view.blocks
    if blocks is None:
        return Regions(cases, np.zeros_like(index.shapes[cases]), index.shapes[cases])
    split, parts = _split_blocks(index, blocks), []
    for case in cases.tolist():
        low, high = split.boxes(case, blocks.side, size)
        sides = range(len(blocks.bounds) - 1)
        if not len(low) and not any(len(split.boxes(case, side, size)[0]) for side in sides):
            raise UsageError(
                f"{index.describe([case])} would get no window on any side: it overlaps other "
                f"cases, whose blocks are too small for windows of {format_shape(size)} in it. "
                "Split with larger blocks=."
            )
        parts.append((np.full(len(low), case), low, high))
    regions = Regions(*map(np.concatenate, zip(*parts, strict=True)))
    if not len(regions.cases):
        raise UsageError(f"{view!r} has no block. Split with smaller blocks=.")
    return regions


def in_view(view: View, cases: np.ndarray, starts: np.ndarray, size: Shape) -> np.ndarray:
    """Which windows are in one of the view's cases, and touch no block of another view."""
    index, view_cases, blocks = view.index, view.cases, view.blocks
    keep = np.isin(cases, view_cases)
    if blocks is not None:
        split = _split_blocks(index, blocks)
        for case, rows in rows_by_value(cases).items():
            if keep[rows[0]]:
                keep[rows] = split.holds(case, blocks.side, starts[rows], size)
    return keep


def region_around(
    view: View, case: int, points: np.ndarray, size: Shape
) -> tuple[Boxes, np.ndarray]:
    """The block, or else the case, around each point, and whether that is one of the view's."""
    index, blocks = view.index, view.blocks
    if blocks is None:
        return (np.zeros_like(points), index.shapes[case]), np.ones(len(points), bool)
    return _split_blocks(index, blocks).around(case, blocks.side, points, size)


def readable_around(view: View, windows: WindowBatch, size: Shape) -> Boxes:
    """The box that each window may be augmented from.

    It is the whole case, less any voxel on another side of a split or in a record's padding.
    """
    starts = windows.starts
    shapes = view.index.shapes[windows.cases]
    margins = np.zeros((1, 1, 2), int) if windows.margins is None else windows.margins
    if view.blocks is None and windows.margins is None:
        return np.zeros_like(shapes), shapes
    low = np.clip(starts + margins[..., 0], 0, shapes)
    high = np.clip(starts + size - margins[..., 1], 0, shapes)
    # A window that lies in one block may read all of that block. Any other stays in its own box.
    unpadded = np.flatnonzero(~np.broadcast_to(margins.any(axis=(1, 2)), len(starts)))
    for case, among in rows_by_value(windows.cases[unpadded]).items():
        rows = unpadded[among]
        (first, last), is_in_view = region_around(view, case, low[rows], size)
        inside = (is_in_view & (high[rows] <= last).all(axis=1))[:, None]
        low[rows] = np.where(inside, first, low[rows])
        high[rows] = np.where(inside, last, high[rows])
    return low, high


def within_context(boxes: Boxes, windows: WindowBatch, size: Shape, context: Shape) -> Boxes:
    """Cut each window's box down to the `context` around it."""
    first = windows.starts + np.array(size) // 2 - np.array(context) // 2
    return np.clip(first, *boxes), np.clip(first + context, *boxes)


def _split_blocks(index: Index, blocks: Blocks) -> SplitBlocks:
    """The cached `SplitBlocks` that all sides of a split share, since finding overlaps is slow."""
    key = blocks.size, repr(blocks.seed), blocks.bounds, blocks.members, blocks.shift
    split = index.splits.get(key)
    if split is None:
        if len(index.splits) >= _KEPT_SPLITS:
            index.splits.clear()
        split = index.splits[key] = SplitBlocks(index, blocks)
    return split
