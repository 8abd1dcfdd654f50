"""Check what a header declares, and make a grid of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from chunkify.errors import SourceError
from chunkify.geometry.boxes import Shape
from chunkify.geometry.grids import Grid
from chunkify.sources.failures import unreadable

MOST_CASES, MOST_CHANNELS = 10_000_000, 1_000_000
"""The limits for one file."""
_MOST_HEADER_BYTES = 16 << 20


def stored_dtype(path: str, dtype: np.dtype) -> np.dtype:
    """Return the native-order type that a store keeps for a file's type."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        kinds = {"c": "complex numbers", "O": "Python objects", "V": "structured records"}
        raise SourceError(
            f"{path} holds {kinds.get(dtype.kind, dtype.name)}, and a store holds only integers, "
            "floats of up to 64 bits and booleans. Save each part as a plain array."
        )
    return np.dtype(f"{dtype.kind}{dtype.itemsize}")


def checked_shape(path: str, shape: Shape) -> Shape:
    if not 1 <= len(shape) <= 3 or min(shape) < 1:
        raise SourceError(
            f"{path} has the spatial shape {shape}. A case needs 1 to 3 axes, none of them empty."
        )
    return shape


def check_count(path: str, count: int, most: int, things: str) -> None:
    if count > most:
        raise SourceError(
            f"{path} would give {count:,} {things}, and the limit is {most:,}. Check its header "
            "and which axis is which, or save it in parts."
        )


def header_lines(path: str, file: BinaryIO) -> Iterator[bytes]:
    """Yield the lines of a text header. The file's position stays just after the latest one."""
    left = _MOST_HEADER_BYTES
    while line := file.readline(left):
        left -= len(line)
        if not left:
            raise unreadable(path, f"its header does not end within {_MOST_HEADER_BYTES >> 20} MiB")
        yield line


def checked_grid(path: str, grid: Grid) -> Grid:
    checked_shape(path, grid.shape)
    linear = grid.affine[:-1, :-1]
    is_finite = np.isfinite(grid.affine).all()
    if not is_finite or abs(np.linalg.det(linear)) <= 1e-6 * math.prod(grid.spacing):
        raise SourceError(
            f"{path} has no usable geometry: its axes are {linear.T.tolist()}. Correct the "
            "spacing and directions in its header."
        )
    return grid


def volume_grid(shape: Shape, directions: np.ndarray, origin: np.ndarray) -> Grid:
    """Make a grid from one direction a column, in array order.

    A plane gets two world axes: the two of x, y and z that are nearest to it, projected onto it.
    """
    ndim = len(shape)
    affine = np.eye(ndim + 1)
    linear = np.asarray(directions, float)
    if len(linear) > ndim and linear[ndim:].any() and np.isfinite(linear).all():
        projection = linear @ np.linalg.pinv(linear)
        nearest = np.sort(np.argsort(-projection.diagonal().round(6), kind="stable")[:ndim])
        basis, signs = np.linalg.qr(projection[:, nearest])
        frame = (basis * np.sign(signs.diagonal())).T
        linear, origin = frame @ linear, frame @ origin
    affine[:-1, :-1], affine[:-1, -1] = linear[:ndim], origin[:ndim]
    return Grid(tuple(int(n) for n in shape), affine + 0.0, "volume")


def spaced_grid(shape: Shape, spacing: Sequence[float]) -> Grid:
    """Make a grid with a spacing in millimetres, in array order, but without a position."""
    affine = Grid.plain(shape).affine @ np.diag([*spacing, 1.0])
    return Grid(tuple(shape), affine, "volume", located=False)
