"""Resample one tile of a volume whose axes are parallel to the new grid's."""

from collections.abc import Sequence

import numpy as np

from chunkify.geometry.boxes import whole
from chunkify.geometry.grids import Grid, index_map
from chunkify.sources.ops import separable
from chunkify.sources.ops.place import blank
from chunkify.sources.source import Slab, Source

_STRAIGHT = 1e-4  # Of a voxel: how far the axes may drift apart over a whole grid.


def parallel_axes(old: Grid, new: Grid) -> list[int] | None:
    """Return the old axis that each new one runs along, or None if they are oblique."""
    linear = np.abs(index_map(old, new)[:-1, :-1])
    order = linear.argmax(axis=0)
    linear[order, range(new.ndim)] = 0
    is_parallel = len(set(order)) == new.ndim and (linear @ new.shape).max() <= _STRAIGHT
    return order.tolist() if is_parallel else None


def resample_tile(
    source: Source, slab: Slab, old: Grid, new: Grid, order: list[int], method: str | None
) -> Slab:
    """Resample a slab on `old`. A voxel is valid if its nearest source voxel is."""
    matrix = index_map(old, new)
    out = blank(source, whole(new.shape))
    axes = [
        separable.Axis(matrix[was, -1], matrix[was, axis], new.shape[axis], old.shape[was])
        for axis, was in enumerate(order)
    ]
    if not all(len(axis.nearest) for axis in axes):  # The tile lies outside the source.
        return out
    inside = tuple(axis.inside for axis in axes)
    for channel, band in enumerate(source.bands):
        values = slab.data[channel].transpose(order)
        mask = None if slab.mask is None else slab.mask[channel].transpose(order)
        if out.mask is not None:
            out.mask[channel][inside] = True if mask is None else separable.nearest(mask, axes)
        holds_classes = source.categorical or band.holds_classes or source.dtype.kind == "b"
        if holds_classes and method == "linear" and not band.holds_classes:
            result = _voted(values, mask, band.nodata, axes)
        elif holds_classes or method == "nearest":
            result = separable.nearest(values, axes)
        else:
            result = _blended(values, mask, band.nodata, axes, method or "linear")
        out.data[channel][inside] = result
    return out


def _known(values: np.ndarray, mask: np.ndarray | None, nodata: float) -> np.ndarray | None:
    """Return where the values are data, or None if all are."""
    tests = [] if mask is None else [mask]
    tests += [] if np.isnan(nodata) else [values != np.float64(nodata)]
    tests += [np.isfinite(values)] if values.dtype.kind == "f" else []
    return None if all(test.all() for test in tests) else np.logical_and.reduce(tests)


def _voted(
    values: np.ndarray, mask: np.ndarray | None, nodata: float, axes: Sequence[separable.Axis]
) -> np.ndarray:
    known = _known(values, mask, nodata)
    nearest = separable.nearest(values, axes)
    result = nearest.copy()
    taps = [axis.taps("linear") for axis in axes]
    separable.vote(values, np.ones(values.shape, bool) if known is None else known, taps, result)
    return result if known is None else np.where(separable.nearest(known, axes), result, nearest)


def _blended(
    values: np.ndarray,
    mask: np.ndarray | None,
    nodata: float,
    axes: Sequence[separable.Axis],
    method: str,
) -> np.ndarray:
    known = _known(values, mask, nodata)
    result = np.empty([len(axis.nearest) for axis in axes], values.dtype)
    if known is None:
        separable.blend(values, [axis.taps(method) for axis in axes], result)
        keeps_nearest = None if np.isnan(nodata) else result == nodata
    else:  # A spline cannot leave voxels out, so beside nodata it is linear too.
        taps = [axis.taps("linear" if method == "cubic" else method) for axis in axes]
        total, weight = np.empty((2, *result.shape))
        separable.blend(np.where(known, values, values.dtype.type(0)), taps, total)
        separable.blend(known.view(np.uint8), taps, weight)
        keeps_nearest = ~separable.nearest(known, axes) | (weight <= 0)
        np.divide(total, weight, out=total, where=~keeps_nearest)
        result[...] = total if values.dtype.kind == "f" else np.floor(total + 0.5, out=total)
        keeps_nearest |= result == nodata
    # A blend that happens to equal nodata would vanish, so it keeps the nearest value too.
    if keeps_nearest is not None and keeps_nearest.any():
        np.copyto(result, separable.nearest(values, axes), where=keeps_nearest)
    return result
