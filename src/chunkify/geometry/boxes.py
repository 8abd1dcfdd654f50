"""Shapes and boxes of voxels, and the sizes that users give."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from chunkify.errors import UsageError, shown

Shape = tuple[int, ...]
Patch = tuple[int | None, ...]
"""A window size, where None takes the whole axis."""
Box = tuple[slice, ...]


def ceil_div(a: Any, b: Any) -> Any:
    """`a / b` rounded up, exactly, for integers and arrays of them."""
    return -(-a // b)


def round_up(n: Any, step: Any) -> Any:
    return ceil_div(n, step) * step


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, int(n)) for n in shape)


def box_at(start: Iterable[Any], size: Iterable[int]) -> Box:
    return tuple(slice(at, at + n) for at, n in zip(start, size, strict=True))


def box_shape(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def box_start(box: Box) -> Shape:
    return tuple(part.start for part in box)


def corners(box: Box) -> np.ndarray:
    """The indexes of a box's corner voxels, one a column, with a last row of ones."""
    ends = [(part.start, part.stop - 1) for part in box]
    return np.array(list(itertools.product(*ends, (1,)))).T


def first_index(where: np.ndarray, box: Box) -> Shape:
    """The index of the first true value of `where`, an array that covers `box`."""
    index = np.unravel_index(where.argmax(), where.shape)
    return tuple(np.add(index, box_start(box)).tolist())


def intersect(a: Box, b: Box) -> Box | None:
    box = tuple(
        slice(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(a, b, strict=True)
    )
    return box if all(part.start < part.stop for part in box) else None


def relative(box: Box, outer: Box) -> Box:
    """Where `box` lies in an array that holds `outer`."""
    return tuple(
        slice(p.start - q.start, p.stop - q.start) for p, q in zip(box, outer, strict=True)
    )


def tiles(box: Box, size: Sequence[int]) -> Iterator[Box]:
    """Cut a box at the multiples of `size`, in C order."""
    cuts = [
        [
            slice(max(at, part.start), min(at + step, part.stop))
            for at in range(part.start - part.start % step, part.stop, step)
        ]
        for part, step in zip(box, size, strict=True)
    ]
    return itertools.product(*cuts)


def slab_shape(shape: Shape, unit: Shape, voxels: int, order: Sequence[int] = ()) -> Shape:
    """The largest block of whole `unit`s within `voxels` that is contiguous in a file's order.

    `order` lists the axes from slowest to fastest. The block is at least one unit.
    """
    block = list(unit)
    for axis in reversed(order or range(len(shape))):
        needed = ceil_div(shape[axis], unit[axis])
        fitting = max(1, voxels // int(np.prod(block, dtype=object)))
        pieces = ceil_div(needed, fitting)
        block[axis] *= ceil_div(needed, pieces)
        if pieces > 1:
            break
    return tuple(block)


def parse_extent(value: Any, option: str, ndim: int | None = None) -> Patch:
    """Parse a size such as `96`, `(32, None)` or `"32,all"`. With `ndim`, one number repeats."""
    try:
        parts = re.split(r"\s*[,x]\s*", value.strip().lower()) if isinstance(value, str) else value
        edges = tuple(map(_parse_edge, parts if np.iterable(parts) else [parts]))
    except (TypeError, ValueError):
        edges = ()
    if not 1 <= len(edges) <= 3 or not all(edge is None or 0 < edge < 2**31 for edge in edges):
        raise UsageError(
            f"{option} cannot be {shown(value)}. Give 1 to 3 positive whole numbers below 2^31 "
            "in z,y,x order, such as 96 or 7,7 or 32,all."
        )
    if ndim is not None and len(edges) not in (1, ndim):
        raise UsageError(
            f"{option} has {len(edges)} axes, but the data has {ndim}. Give one number, or one for "
            "each axis: slices of a volume are 1,256,256."
        )
    return edges * ndim if ndim and len(edges) == 1 else edges


def _parse_edge(edge: Any) -> int | None:
    if edge in (None, "all"):
        return None
    return int(edge) if isinstance(edge, str) else operator.index(edge)


def resolve(size: Patch, shape: Sequence[int]) -> Shape:
    """A size with its `all` axes filled in."""
    return tuple(int(n if edge is None else edge) for edge, n in zip(size, shape, strict=True))


def format_shape(shape: Sequence[float | None]) -> str:
    return " x ".join(
        "all" if n is None else f"{n:.6g}" if isinstance(n, float) else str(n) for n in shape
    )


def box_sums(sums: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The sum of an array over each box from `first` up to `last`, from its `running_sums`."""
    total = np.zeros(len(first), np.int64)
    for corner in itertools.product((True, False), repeat=sums.ndim):
        total += (-1) ** corner.count(True) * sums[tuple(np.where(corner, first, last).T)]
    return total


def running_sums(counts: np.ndarray) -> np.ndarray:
    """Return a summed-area table, in which each entry is the sum of all the counts before it."""
    sums = np.pad(counts.astype(np.int64), [(1, 0)] * counts.ndim)
    for axis in range(sums.ndim):
        sums = sums.cumsum(axis=axis)
    return sums
