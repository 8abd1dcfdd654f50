"""Resample between grids whose axes are parallel, one axis after the other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chunkify.native.jit import jit

SPLINE_REACH = 12  # Beyond this, a voxel's weight in a cubic spline is below 1e-6.
_POLE = math.sqrt(3) - 2


class Taps(NamedTuple):
    """For each index of the result, the indexes of the source that it is made of."""

    sources: np.ndarray
    weights: np.ndarray


class Axis:
    """Where `count` even steps lie among the `length` voxels of an axis."""

    def __init__(self, start: float, step: float, count: int, length: int) -> None:
        self._places, self._step, self._length = start + step * np.arange(count), step, length
        nearest = np.floor(self._places + 0.5 + 1e-9)  # Halfway takes the later, despite rounding.
        inside = np.flatnonzero((nearest >= 0) & (nearest < length))
        self.inside = slice(int(inside[0]), int(inside[-1]) + 1) if len(inside) else slice(0, 0)
        self.nearest = nearest[self.inside].astype(np.int64)

    def taps(self, method: str) -> Taps:
        """Return the taps of the steps that lie inside."""
        places = self._places[self.inside, None]
        if method == "cubic":
            return self._spline(places)
        count = max(math.ceil(abs(self._step) - 1e-6), 1) if method == "area" else 1
        places = places + abs(self._step) * ((np.arange(count) + 0.5) / count - 0.5)
        counts = ((places >= -0.5) & (places < self._length - 0.5)) | (count == 1)
        places = places.clip(0, self._length - 1)
        before = np.floor(places + 1e-9)
        shares = np.where(places - before < 1e-9, 0, places - before)
        sources = np.hstack([before, before + (shares > 0)]).astype(np.int64)
        weights = np.hstack([(1 - shares) * counts, shares * counts])
        return Taps(sources, weights / np.maximum(counts.sum(axis=1, keepdims=True), 1))

    def _spline(self, places: np.ndarray) -> Taps:
        """Return an interpolating cubic spline's taps, mirrored about the end voxels."""
        sources = np.floor(places).astype(np.int64) + np.arange(1 - SPLINE_REACH, SPLINE_REACH + 1)
        knots = np.floor(places) + np.arange(-1, 3)
        distance = np.abs(places - knots)
        basis = (np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3) / 6
        inverse = math.sqrt(3) * _POLE ** np.abs(sources[:, :, None] - knots[:, None]).astype(int)
        weights = (inverse * basis[:, None]).sum(axis=2)
        period = max(2 * self._length - 2, 1)
        folded = np.abs(sources) % period
        return Taps(np.minimum(folded, period - folded), weights / weights.sum(1, keepdims=True))


def nearest(values: np.ndarray, axes: Sequence[Axis]) -> np.ndarray:
    for number, axis in enumerate(axes):
        values = values.take(axis.nearest, number)
    return values


def blend(values: np.ndarray, taps: Sequence[Taps], out: np.ndarray) -> None:
    """Interpolate into `out`, which is rounded and limited to what its type holds."""
    limits = np.iinfo(out.dtype) if out.dtype.kind in "iu" else np.finfo(out.dtype)
    missing = 3 - values.ndim
    plain = Taps(np.zeros((1, 1), np.int64), np.ones((1, 1)))
    result = out if out.dtype.itemsize != 2 or out.dtype.kind != "f" else np.empty(out.shape, "f4")
    values = np.ascontiguousarray(values, "f4" if values.dtype == np.float16 else None)
    arrays = (array[(None,) * missing] for array in (values, result))
    highest = np.nextafter(float(limits.max), 0) if limits.bits == 64 else float(limits.max)
    _blend(*arrays, *[plain] * missing, *taps, out.dtype.kind != "f", float(limits.min), highest)
    if result is not out:
        out[...] = result


def vote(values: np.ndarray, known: np.ndarray, taps: Sequence[Taps], out: np.ndarray) -> None:
    """Give each voxel of `out` the known class of most weight. The lowest wins a tie."""
    missing = 3 - values.ndim
    plain = Taps(np.zeros((1, 2), np.int64), np.array([[1.0, 0.0]]))
    values, known = np.ascontiguousarray(values), np.ascontiguousarray(known)
    _vote(*(array[(None,) * missing] for array in (values, known, out)), *[plain] * missing, *taps)


@jit
def _blend(
    values: np.ndarray,
    out: np.ndarray,
    on_z: Taps,
    on_y: Taps,
    on_x: Taps,
    is_whole: bool,
    lowest: float,
    highest: float,
) -> None:
    """Sum differences from a first tap, so that a constant stays exactly what it is."""
    _, height, width = values.shape
    rows, plane, row = values.reshape(-1, width), np.empty((height, width)), np.empty(width)
    for z in range(out.shape[0]):
        for y in range(height):
            _sum_rows(plane[y], rows, on_z, z, height, y)
        for y in range(out.shape[1]):
            _sum_rows(row, plane, on_y, y, 1, 0)
            for x in range(out.shape[2]):
                value = first = row[np.uint64(on_x.sources[x, 0])]
                for tap in range(1, on_x.sources.shape[1]):
                    value += (row[np.uint64(on_x.sources[x, tap])] - first) * on_x.weights[x, tap]
                value = np.floor(value + 0.5) if is_whole else value
                out[z, y, x] = lowest if value < lowest else highest if value > highest else value


@jit
def _sum_rows(
    out: np.ndarray, rows: np.ndarray, taps: Taps, index: int, step: int, start: int
) -> None:
    """Blend some of the rows that lie `step` apart from `start` on."""
    first = rows[start + step * taps.sources[index, 0]]
    for x in range(len(out)):
        out[x] = first[x]
    for tap in range(1, taps.sources.shape[1]):
        row, weight = rows[start + step * taps.sources[index, tap]], taps.weights[index, tap]
        for x in range(len(out) if weight else 0):
            out[x] += (np.float64(row[x]) - np.float64(first[x])) * weight


@jit
def _vote(
    values: np.ndarray, known: np.ndarray, out: np.ndarray, on_z: Taps, on_y: Taps, on_x: Taps
) -> None:
    classes, weights = np.empty(8, values.dtype), np.empty(8)
    for z in range(out.shape[0]):
        for y in range(out.shape[1]):
            for x in range(out.shape[2]):
                count = 0
                for corner in range(8):
                    i, j, k = corner >> 2, corner >> 1 & 1, corner & 1
                    place = on_z.sources[z, i], on_y.sources[y, j], on_x.sources[x, k]
                    if known[place]:
                        at = 0
                        while at < count and classes[at] != values[place]:
                            at += 1
                        if at == count:
                            classes[at], weights[at], count = values[place], 0, count + 1
                        weights[at] += on_z.weights[z, i] * on_y.weights[y, j] * on_x.weights[x, k]
                most = 0.0
                for at in range(count):
                    is_tie = weights[at] > most - 1e-9 > 0 and classes[at] < out[z, y, x]
                    if weights[at] > most + 1e-9 or is_tie:
                        out[z, y, x], most = classes[at], weights[at]
