"""Resample scores linearly from the store's grid onto the source's, block by block."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from chunkify.geometry.boxes import (
    Box,
    box_shape,
    box_start,
    corners,
    intersect,
    slab_shape,
    tiles,
    whole,
)
from chunkify.geometry.crs import same_crs
from chunkify.geometry.grids import TOLERANCE, Grid, index_map, placement
from chunkify.prediction.device import Array, Device
from chunkify.sources.ops.resample import indexes_in, source_indexes

_PIECE_VALUES = 1 << 22
_REACH = 0.99  # A new spacing rounds the shape, which can leave out half a voxel at the end.


class _Piece(NamedTuple):
    """Scores on the target's grid."""

    box: Box
    scores: Array
    where: np.ndarray | None = None
    """Which voxels of the box have scores, if not all do."""


class Resampler:
    """Resamples one case's blocks. They must come in order: each needs the faces before it."""

    def __init__(
        self,
        store: Grid,
        target: Grid,
        device: Device,
        has_data: Callable[[Box], np.ndarray] | None,
    ) -> None:
        self._store, self._target, self._device, self._has_data = store, target, device, has_data
        self._faces: dict[tuple[int, ...], Array] = {}
        self._matrix = aligned_map(store, target)

    def rows_for(self, box: Box) -> slice:
        """Return the store's rows that a box of the target needs, which may be none."""
        if self._target is self._store:
            return box[0]
        rows, extent = source_indexes(self._store, self._target, box)[0], self._store.shape[0]
        slack = TOLERANCE if same_crs(self._store.crs, self._target.crs) else 2  # Outlines bend.
        if np.isnan(rows).any():
            return slice(0, extent)
        low, high = math.floor(rows.min() - slack), math.floor(rows.max() + slack) + 2
        return slice(max(0, min(low, extent - 1)), min(extent, max(high, 1)))

    def pieces(self, box: Box, scores: Array) -> Iterator[_Piece]:
        if self._target is self._store:
            yield _Piece(box, scores)
        elif self._has_data is None:
            yield from self._resampled(box, scores)
        else:
            # Voxels without data get no weight. An added channel sums the weights that remain.
            is_real = self._has_data(box)
            scores[:, self._device.send(~is_real)] = 0
            weights = self._device.send(is_real[None].astype(np.float32))
            for piece in self._resampled(box, self._device.join([scores, weights], 0)):
                total = piece.scores[-1:]
                yield piece._replace(scores=piece.scores[:-1] / (total + (total == 0)))

    def _resampled(self, box: Box, scores: Array) -> Iterator[_Piece]:
        if self._matrix is None:
            return self._scattered(box, self._with_faces(box, scores))
        return self._separable(box, self._with_faces(box, scores), self._matrix)

    def _with_faces(self, box: Box, scores: Array) -> Array:
        """Prepend one voxel on each axis, taken from the neighbouring block's last face."""
        for axis in reversed(range(len(box))):
            corner = list(box_start(box))
            lead = (slice(None),) * (axis + 1)
            face = self._faces.pop((axis, *corner), scores[*lead, :1])
            scores = self._device.join([face, scores], axis + 1)
            corner[axis] = box[axis].stop
            if corner[axis] < self._store.shape[axis]:
                self._faces[axis, *corner] = self._device.copy(scores[*lead, -1:])
        return scores

    def _locate(self, places: np.ndarray, part: slice, axis: int) -> tuple[np.ndarray, ...]:
        """For each place: whether this block has it, the voxel before it, and the next's weight."""
        last = self._store.shape[axis] - 1
        inside = (places > -_REACH) & (places < last + _REACH)
        places = np.where(inside, places, 0).clip(0, last)
        after = np.ceil(places).astype(np.int64)
        in_block = inside & (part.start <= after) & (after < part.stop)
        return in_block, after - part.start, (places - after + 1).astype(np.float32)

    def _separable(self, box: Box, scores: Array, matrix: np.ndarray) -> Iterator[_Piece]:
        """Interpolate one axis after another, for grids whose axes are aligned."""
        device = self._device
        order = np.abs(matrix[:-1, :-1]).argmax(axis=1).tolist()
        located, covered = [], []
        for axis, target_axis in enumerate(order):
            places = (
                matrix[axis, target_axis] * np.arange(self._target.shape[target_axis])
                + matrix[axis, -1]
            )
            in_block, before, share = self._locate(places, box[axis], axis)
            if not len(indexes := np.flatnonzero(in_block)):
                return
            located.append((before, share))
            covered.append(slice(int(indexes[0]), int(indexes[-1]) + 1))
        shape = box_shape(tuple(covered))
        back = np.argsort(order).tolist()
        size = slab_shape(shape, (1,) * len(box), _PIECE_VALUES // len(scores))
        for part in tiles(tuple(covered), size):
            values = scores
            for axis, ((before, share), span) in enumerate(zip(located, part, strict=True)):
                weight = device.send(share[span].reshape(-1, *[1] * (len(box) - axis - 1)))
                low, high = (device.take(values, before[span] + n, axis + 1) for n in (0, 1))
                values = low * (1 - weight)
                device.add_product(values, high, weight)
            yield _Piece(
                tuple(part[n] for n in back), device.turn(values, [0, *(n + 1 for n in back)])
            )

    def _scattered(self, box: Box, scores: Array) -> Iterator[_Piece]:
        """Interpolate point by point, for grids that are rotated or in different CRS."""
        grown = tuple(slice(part.start - 2, part.stop + 2) for part in box)
        outline = source_indexes(self._target, self._store, grown)
        ends = zip(np.nanmin(outline, axis=1), np.nanmax(outline, axis=1), strict=True)
        around = tuple(slice(math.floor(low) - 1, math.ceil(high) + 2) for low, high in ends)
        if (area := intersect(around, whole(self._target.shape))) is None:
            return
        size = slab_shape(box_shape(area), (1,) * len(box), _PIECE_VALUES // max(len(scores), 16))
        for part in tiles(area, size):
            indexes = np.mgrid[part].reshape(len(box), -1)
            places = indexes_in(self._store, self._target, indexes)
            located = [self._locate(places[axis], box[axis], axis) for axis in range(len(box))]
            in_block, before, shares = map(np.array, zip(*located, strict=True))
            where = np.asarray(in_block.all(axis=0))
            if not where.any():
                continue
            values = self._device.zeros((len(scores), len(where)))
            for corner in itertools.product((0, 1), repeat=len(box)):
                steps = np.array(corner)[:, None]
                flat = np.ravel_multi_index(tuple(before * where + steps), tuple(scores.shape[1:]))
                weight = self._device.send(np.where(steps, shares, 1 - shares).prod(axis=0))
                taken = self._device.take(scores.reshape(len(scores), -1), flat, 1)
                self._device.add_product(values, taken, weight)
            shape = box_shape(part)
            yield _Piece(part, values.reshape(-1, *shape), where.reshape(shape))


def aligned_map(store: Grid, target: Grid) -> np.ndarray | None:
    """Return `index_map` if each axis of one grid runs along one of the other's; else None."""
    if (exact := placement(store, target)) is not None:
        return exact
    if not same_crs(store.crs, target.crs):
        return None
    matrix = index_map(store, target)
    linear = np.abs(matrix[:-1, :-1])
    aligned = matrix.copy()
    aligned[:-1, :-1] *= linear == linear.max(axis=1, keepdims=True)
    drift = np.abs((matrix - aligned) @ corners(whole(target.shape))).max()
    is_aligned = drift <= TOLERANCE and np.count_nonzero(aligned[:-1, :-1]) == store.ndim
    return aligned if is_aligned else None
