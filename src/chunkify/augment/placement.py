"""Draw the spatial steps for many windows at once, and describe the samples to the kernel."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from chunkify.augment.kernel import bends
from chunkify.augment.kernel.tables import (
    INTO_BOX,
    INTO_MIRRORED_ROWS,
    INTO_TURNED_ROWS,
    INTO_WINDOW,
    SAMPLE,
)
from chunkify.augment.pipeline import Pipeline
from chunkify.augment.spatial import Elastic, Flip, Frame, ResizedCrop, Rotate, SpatialStep
from chunkify.errors import UsageError
from chunkify.geometry.boxes import Shape, ceil_div
from chunkify.native.processor import LINE
from chunkify.numeric.counters import scramble, uniform
from chunkify.store.format.index import Index
from chunkify.store.format.moments import NONZERO, ZEROS
from chunkify.store.format.records import in_3d

_SLACK = 1e-3  # In voxels. It exceeds the rounding error of the kernel's float32.
_LINE_FLOATS = LINE // 4
_AXIS_ORDERS = np.array([*itertools.permutations(range(3))])


class Sites(NamedTuple):
    """Windows, one a row, each with the box of its case that may be read for it."""

    cases: np.ndarray
    starts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    lacks_dates: np.ndarray | bool = False


class _Drawn(NamedTuple):
    linear: np.ndarray
    centre: np.ndarray
    """Where in the case the window's centre is."""
    bend: np.ndarray
    mirrored: np.ndarray
    cropped: np.ndarray


class Placer:
    """Draws a pipeline's spatial steps, for windows of one size in one store."""

    def __init__(self, pipeline: Pipeline, index: Index, size: Shape, zeros_are_gaps: bool) -> None:
        self._index, self._size = index, np.array(size)
        spatial = [(n, step) for n, step in enumerate(pipeline) if isinstance(step, SpatialStep)]
        self._steps = sorted(spatial, key=lambda pair: not isinstance(pair[1], ResizedCrop))
        self.bend_scale = np.ones(3)
        for _, step in spatial:
            if isinstance(step, Elastic):
                self.bend_scale[-len(size) :] = step._per_axis("scale", len(size))
        self._metric = functools.cache(self._case_metric)
        self._body_steps = functools.cache(self._case_body_steps)
        counted = [NONZERO] if zeros_are_gaps else [NONZERO, ZEROS]
        fields = [spec for spec in index.schema.fields if spec.role.interpolated]
        self._has_nodata = np.full(len(index), not fields)
        for spec in fields:
            least = index.moments(spec)[..., counted].sum(axis=2).min(axis=1)
            self._has_nodata |= least < index.voxels(spec)

    def place(self, sites: Sites, seeds: np.ndarray) -> np.ndarray:
        """A `SAMPLE` for each window, which depends only on that window and its seed."""
        drawn = self._draw(sites, seeds)
        half = (self._size - 1) / 2
        linear, bend = drawn.linear, drawn.bend
        corner = drawn.centre - linear @ half
        # A quarter turn of an oblong window can land between voxels, and is moved half a voxel.
        is_exact = (linear == np.rint(linear)).all(axis=(1, 2)) & ~bend.any(axis=1)
        is_exact &= (np.abs(linear).sum(axis=2) == 1).all(axis=1)
        is_exact &= (corner % 0.5 == 0).all(axis=1)
        corner[is_exact] = np.floor(corner[is_exact])
        smoothing = np.linalg.norm(linear, axis=2) * drawn.cropped[:, None]
        reach = _apply(np.abs(linear), half + bend) + np.maximum(np.ceil(smoothing) - 1, 0)
        reach += _SLACK * ~is_exact[:, None]
        middle = corner + linear @ half
        first = np.floor(middle - reach).astype(np.int64)
        last = np.ceil(middle + reach).astype(np.int64) + 1
        low, high = np.clip(first, sites.low, sites.high), np.clip(last, sites.low, sites.high)
        is_cut = ((low != first) | (high != last)).any(axis=1)
        # The read pads what lies past the case, but knows no other bounds.
        shapes = self._index.shapes[sites.cases]
        cut_by_case = (low == np.clip(first, 0, shapes)) & (high == np.clip(last, 0, shapes))
        is_direct = is_exact & cut_by_case.all(axis=1)
        low[is_direct], high[is_direct] = first[is_direct], last[is_direct]
        is_empty = (low >= high).any(axis=1)
        low[is_empty], high[is_empty] = -1, 0  # One voxel of padding.

        samples = np.zeros(len(seeds), SAMPLE)
        axes = slice(3 - len(half), 3)
        samples["case"] = sites.cases
        samples["seed"] = seeds
        samples["mirrored"] = drawn.mirrored
        along_rows = linear[:, -1, -1]
        reordered = np.where(along_rows < 0, INTO_MIRRORED_ROWS, INTO_TURNED_ROWS)
        direct_way = np.where(along_rows > 0, INTO_WINDOW, reordered)
        samples["way"] = np.where(is_direct, direct_way, INTO_BOX)
        samples["is_padded"] = is_padded = is_empty | (is_direct & is_cut)
        samples["has_nodata"] = has_nodata = (
            self._has_nodata[sites.cases] | is_padded | sites.lacks_dates
        )
        samples["has_gaps"] = is_cut | has_nodata
        samples["size"] = 1
        samples["matrix"][:, :, :3] = np.eye(3)
        samples["low"][:, axes], samples["size"][:, axes] = low, high - low
        samples["matrix"][:, axes, axes] = linear
        samples["matrix"][:, axes, 3] = corner - low
        samples["smoothing"][:, axes] = smoothing
        samples["bend"][:, axes] = bend
        samples["strides"] = box_strides(samples)
        return samples

    def matrices(self, samples: np.ndarray) -> np.ndarray:
        """The affines from each window's indexes to its case's, without the elastic part."""
        axes = slice(3 - len(self._size), None)
        full = np.zeros((len(samples), 4, 4))
        full[:, :3] = samples["matrix"]
        full[:, 3, 3] = 1
        full[:, :3, 3] += samples["low"]
        return full[:, axes, axes] + 0.0  # A copy, without negative zeros.

    def in_windows(self, samples: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Map `(samples, points, axes)` indexes of the cases to indexes of the windows."""
        ndim = len(self._size)
        matrices = self.matrices(samples)
        inverses = np.linalg.inv(matrices[:, :-1, :-1])
        moved = (points - matrices[:, None, :-1, -1]) @ inverses.swapaxes(1, 2)
        rows = np.flatnonzero(samples["bend"].any(axis=1))
        if len(rows):
            points_3d = np.pad(moved[rows], ((0, 0), (0, 0), (3 - ndim, 0)))
            bends.unbend(
                samples[rows], np.array(in_3d(self._size.tolist())), self.bend_scale, points_3d
            )
            moved[rows] = points_3d[..., -ndim:]
        return moved

    def nearest_in_windows(self, samples: np.ndarray, voxels: np.ndarray) -> np.ndarray:
        """The index in each window that is nearest to one voxel of its case."""
        moved = self.in_windows(samples, voxels[:, None])[:, 0]
        return np.floor(moved + 0.5).astype(np.int64)

    def _draw(self, sites: Sites, seeds: np.ndarray) -> _Drawn:
        count, ndim = sites.starts.shape
        linear = np.tile(np.eye(ndim), (count, 1, 1))
        centre = sites.starts + (self._size - 1) / 2
        flags = np.zeros((2, count), bool)
        drawn = _Drawn(linear, centre, np.zeros((count, ndim)), *flags)
        to_middle = (sites.low + sites.high - 1) / 2 - centre
        extent = sites.high - sites.low
        for stream, step in self._steps:
            draws = uniform(
                scramble(seeds, np.array([stream]))[:, None], np.arange(1 + step._draws)
            )
            rows = np.flatnonzero(step._chosen(draws[:, 0]))
            before = metric = linear[rows]
            if isinstance(step, Rotate):
                worlds = np.reshape([*map(self._metric, sites.cases[rows].tolist())], before.shape)
                metric = before.swapaxes(1, 2) @ worlds @ before
            meets_depth = _apply(np.abs(before).swapaxes(1, 2), extent[rows] > 1) > 0
            is_thin = (self._size == 1) | ~meets_depth
            frame = Frame(self._size, metric, to_middle[rows], extent[rows], is_thin)
            if isinstance(step, Flip) and step._body_axes:
                frame = frame._replace(body_axes=self._body_axes(sites.cases[rows], before))
            move = step._move(frame, draws[rows, 1:])
            if move.offset is not None:
                centre[rows] += _apply(before, move.offset)
            if move.linear is not None:
                linear[rows] = before @ move.linear
            if isinstance(step, Elastic):
                drawn.bend[rows] = step._amplitudes(self._size)
            elif isinstance(step, ResizedCrop):
                drawn.cropped[rows] = True
            elif isinstance(step, Flip) and step._swaps and move.linear is not None:
                drawn.mirrored[rows] ^= np.linalg.det(move.linear) < 0
        return drawn

    def _body_axes(self, cases: np.ndarray, linear: np.ndarray) -> np.ndarray:
        """For each window, the axis that runs most nearly along each of the world's."""
        steps = np.array([*map(self._body_steps, cases.tolist())]) @ linear
        cosines = np.abs(steps) / np.linalg.norm(steps, axis=1, keepdims=True)
        return _AXIS_ORDERS[cosines[:, range(3), _AXIS_ORDERS].sum(axis=2).argmax(axis=1)]

    def _case_body_steps(self, case: int) -> np.ndarray:
        grid = self._index.grid(case)
        if not (grid.orientation and grid.located):
            raise UsageError(
                f"{self._index.describe([case])} is no 3D volume with a position, so it has no "
                "anatomical axes. Give Flip its axes by number."
            )
        return grid.affine[:3, :3]

    def _case_metric(self, case: int) -> np.ndarray:
        """The dot products, in world units, of one-voxel steps along a case's axes."""
        steps = self._index.grid(case).affine[:-1, :-1]
        return steps.T @ steps


def box_strides(samples: np.ndarray) -> np.ndarray:
    """The channel, slice and row strides of each sample's box.

    They are an odd number of cache lines, so that rows do not evict each other. A box that is
    smoothed stays contiguous, since it is filtered as one array.
    """
    depth, height, width = samples["size"].T
    is_packed = (samples["smoothing"] > 1).any(axis=1) | (width < _LINE_FLOATS)
    pitch = np.where(is_packed, width, (ceil_div(width, _LINE_FLOATS) | 1) * _LINE_FLOATS)
    plane = pitch * np.where(is_packed, height, height | 1)
    channel = (ceil_div(plane * depth, LINE) | 1) * LINE
    return np.column_stack([channel, plane * (depth > 1), pitch * (height > 1)])


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each matrix by its vector."""
    return (matrices @ vectors[..., None])[..., 0]
