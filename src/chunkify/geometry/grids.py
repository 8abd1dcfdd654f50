"""Grids: where voxels lie in the world, and how two grids relate."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from chunkify.geometry.boxes import Box, Shape, box_shape, box_start, corners, format_shape, whole
from chunkify.geometry.crs import crs_name, is_in_degrees, nearest_longitudes, same_crs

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
    is_calibrated: bool = False
    """Whether a picture without a position gives its pixels' size, which is in millimetres."""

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
        return self.located or self.is_calibrated or self.kind == "volume"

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
        ends = (_DIRECTIONS[abs(way) - 1][way > 0] for way in self.directions)
        return "".join(ends)[::-1]

    @property
    def directions(self) -> tuple[int, ...]:
        """For each axis, the nearest world axis, counted from 1, and negative if it runs back."""
        cosines = (self.affine[:-1, :-1] / self.spacing)[:, ::-1]
        axes = range(self.ndim)
        world = max(itertools.permutations(axes), key=lambda p: abs(cosines[p, axes]).sum())
        return tuple((w + 1) * (1 if cosines[w, i] > 0 else -1) for i, w in enumerate(world))[::-1]

    @property
    def middle(self) -> np.ndarray:
        """The world position of the grid's centre."""
        return self.to_world((np.array(self.shape) - 1) / 2)

    def to_world(self, indexes: np.ndarray) -> np.ndarray:
        """The world positions of indexes, whose coordinates are on the last axis."""
        return indexes @ self.affine[:-1, :-1].T + self.affine[:-1, -1]

    def to_indexes(self, world: np.ndarray) -> np.ndarray:
        """The inverse of `to_world`. Longitudes are wrapped to the grid's range, as 0 to 360."""
        if is_in_degrees(self.crs):
            world = nearest_longitudes(world, self.middle[0])
        inverse = np.linalg.inv(self.affine)
        return world @ inverse[:-1, :-1].T + inverse[:-1, -1]

    def outline(self, count: int = 17) -> np.ndarray:
        """World points once around the outer edge of a grid of two axes."""
        steps = np.linspace(0, 1, count)
        zeros, ones = np.zeros(count), np.ones(count)
        rows = np.concatenate([zeros, steps, ones, steps[::-1]])
        columns = np.concatenate([steps, ones, steps[::-1], zeros])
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
        ways = {
            letter: (axis + 1) * sign
            for axis, ends in enumerate(_DIRECTIONS)
            for letter, sign in zip(ends, (-1, 1), strict=True)
        }
        return self.turned_to([ways[letter] for letter in reversed(orientation)])

    def turned_to(self, directions: Sequence[int]) -> Grid:
        """The same voxels, flipped and transposed to have these `directions`."""
        current = self.directions
        if current == tuple(directions):
            return self
        matrix = np.diag([*[0.0] * self.ndim, 1])
        shape = []
        for axis, way in enumerate(directions):
            old = [abs(found) for found in current].index(abs(way))
            flipped = current[old] != way
            matrix[old, axis] = -1 if flipped else 1
            matrix[old, -1] = self.shape[old] - 1 if flipped else 0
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
