"""Grids and boxes. Everything is in array order: `z, y, x` or `y, x`."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from chunkify.crs import crs_name, is_in_degrees, nearest_longitudes, same_crs
from chunkify.errors import UsageError, shown

Shape = tuple[int, ...]
Patch = tuple[int | None, ...]
"""A window size, where None takes the whole axis."""
Box = tuple[slice, ...]
Kind = Literal["volume", "raster", "array"]

TOLERANCE = 0.02
"""Two grids are the same if no voxel's centre differs by more than this share of a voxel."""

_DIRECTIONS = ("RL", "AP", "IS")  # The negative and positive ends of the LPS axes.


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the affine from an index in array order to the world position of its centre."""

    shape: Shape
    affine: np.ndarray
    kind: Kind
    crs: str | None = None
    located: bool = True
    """False when the file says nothing of its position, as with `.npy` and most PNG files."""

    @classmethod
    def plain(cls, shape: Sequence[int], kind: Kind = "array") -> Grid:
        """A grid without a position, where world x is the last array axis."""
        affine = np.eye(len(shape) + 1)
        affine[:-1, :-1] = affine[:-1, :-1][::-1]
        return cls(tuple(int(n) for n in shape), affine, kind, located=False)

    @classmethod
    def from_transform(cls, shape: Shape, transform: Sequence[float], crs: str | None) -> Grid:
        """A raster's grid, from rasterio's six coefficients, whose origin is a pixel's corner."""
        a, b, c, d, e, f = transform[:6]
        affine = np.array([[b, a, c + (a + b) / 2], [e, d, f + (d + e) / 2], [0.0, 0.0, 1.0]])
        return cls(shape, affine, "raster", crs)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(np.linalg.norm(self.affine[:-1, :-1], axis=0).tolist())

    @property
    def has_spacing(self) -> bool:
        return self.located or self.kind == "volume"

    @property
    def transform(self) -> tuple[float, ...]:
        """The inverse of `from_transform`, for a grid of two axes."""
        (b, a, x), (e, d, y) = self.affine[:2].tolist()
        return a, b, x - (a + b) / 2, d, e, y - (d + e) / 2

    @property
    def orientation(self) -> str:
        """Where the x, y and z axes point, such as `LPS`; empty for anything but a 3D volume."""
        if self.kind != "volume" or self.ndim != 3:
            return ""
        cosines = (self.affine[:3, :3] / self.spacing)[:, ::-1]
        world = max(itertools.permutations(range(3)), key=lambda p: abs(cosines[p, range(3)]).sum())
        return "".join(_DIRECTIONS[w][int(cosines[w, i] > 0)] for i, w in enumerate(world))

    @property
    def middle(self) -> np.ndarray:
        """Its world position."""
        return self.to_world((np.array(self.shape) - 1) / 2)

    def to_world(self, indexes: np.ndarray) -> np.ndarray:
        """With the axes last."""
        return indexes @ self.affine[:-1, :-1].T + self.affine[:-1, -1]

    def to_indexes(self, world: np.ndarray) -> np.ndarray:
        """The inverse of `to_world`. A longitude counts as it does here, such as from 0 to 360."""
        if is_in_degrees(self.crs):
            world = nearest_longitudes(world, self.middle[0])
        inverse = np.linalg.inv(self.affine)
        return world @ inverse[:-1, :-1].T + inverse[:-1, -1]

    def outline(self, count: int = 17) -> np.ndarray:
        """World points once around the outer edge of a grid of two axes."""
        steps, ends = np.linspace(0, 1, count), (np.zeros(count), np.ones(count))
        rows = np.concatenate([ends[0], steps, ends[1], steps[::-1]])
        columns = np.concatenate([steps, ends[1], steps[::-1], ends[0]])
        return self.to_world(np.stack([rows, columns], axis=1) * self.shape - 0.5)

    def remap(self, shape: Sequence[int], matrix: np.ndarray) -> Grid:
        """The grid whose index `i` lies at this grid's index `matrix @ i`."""
        return replace(self, shape=tuple(int(n) for n in shape), affine=self.affine @ matrix)

    def crop(self, box: Box) -> Grid:
        matrix = np.eye(self.ndim + 1)
        matrix[:-1, -1] = box_start(box)
        return self.remap(box_shape(box), matrix)

    def rescale(self, shape: Sequence[int], steps: Sequence[float]) -> Grid:
        """A grid that starts at the same outer corner, with voxels `steps` times as long."""
        matrix = np.diag([*steps, 1.0])
        matrix[:-1, -1] = (np.asarray(steps) - 1) / 2
        return self.remap(shape, matrix)

    def resize(self, shape: Sequence[int]) -> Grid:
        return self.rescale(shape, [old / new for old, new in zip(self.shape, shape, strict=True)])

    def reorient(self, orientation: str) -> Grid:
        """The same voxels, with the axes flipped and transposed to point as asked."""
        current = self.orientation[::-1]
        matrix, shape = np.diag([0.0, 0, 0, 1]), []
        for axis, letter in enumerate(orientation[::-1]):
            ends = next(pair for pair in _DIRECTIONS if letter in pair)
            old = next(i for i, found in enumerate(current) if found in ends)
            flipped = current[old] != letter
            matrix[old, axis] = -1 if flipped else 1
            matrix[old, 3] = self.shape[old] - 1 if flipped else 0
            shape.append(self.shape[old])
        return self.remap(shape, matrix)

    def __str__(self) -> str:
        text = f"shape {format_shape(self.shape)}"
        if not self.located:
            return f"{text}, no position"
        origin = ", ".join(f"{value:.10g}" for value in self.affine[:-1, -1])
        text += f", spacing {format_shape(self.spacing)}, first voxel at ({origin})"
        frame = crs_name(self.crs) if self.crs else self.orientation
        return f"{text}, {frame}" if frame else text


def is_orientation(code: str) -> bool:
    return len(code) == 3 and all(sum(c in ends for c in code) == 1 for ends in _DIRECTIONS)


def index_map(source: Grid, target: Grid) -> np.ndarray:
    """The matrix from an index of `target` to the index of the same place in `source`."""
    return np.linalg.solve(source.affine, target.affine)


def placement(source: Grid, target: Grid) -> np.ndarray | None:
    """`index_map` as integers, if it only flips, transposes and shifts by whole voxels."""
    if source.ndim != target.ndim or not same_crs(source.crs, target.crs):
        return None
    exact = index_map(source, target)
    rounded = np.rint(exact)
    linear = np.abs(rounded[:-1, :-1])
    if not ((linear.sum(0) == 1).all() and (linear.sum(1) == 1).all()):
        return None
    worst = np.abs((exact - rounded) @ corners(whole(target.shape))).max()
    return rounded.astype(np.int64) if worst <= TOLERANCE else None


def same_grid(a: Grid, b: Grid) -> bool:
    if a is b:
        return True
    if a.shape != b.shape:
        return False
    if a.crs == b.crs and np.array_equal(a.affine, b.affine):
        return True
    matrix = placement(a, b)
    return matrix is not None and np.array_equal(matrix, np.eye(a.ndim + 1))


def mixed_spacings(spacings: np.ndarray) -> bool:
    """Whether `(grids, axes)` spacings differ by enough to matter in training."""
    return len(spacings) > 1 and not np.allclose(spacings, spacings[0], rtol=0.01)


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
    """The first place that is true in an array which holds a box."""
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
    """A size given as `96`, `(32, None)` or `"32,all"`. With `ndim`, one number is repeated."""
    try:
        parts = re.split(r"\s*[,x]\s*", value.strip().lower()) if isinstance(value, str) else value
        edges = tuple(
            None
            if part in (None, "all")
            else int(part)
            if isinstance(part, str)
            else operator.index(part)
            for part in (parts if np.iterable(parts) else [parts])
        )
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
    sums = np.pad(counts.astype(np.int64), [(1, 0)] * counts.ndim)
    for axis in range(sums.ndim):
        sums = sums.cumsum(axis=axis)
    return sums
