"""Stitch a model's outputs together, and yield each block of a case as soon as it is finished.

Blocks and the order of sums depend only on the case and the windows. So a voxel gets the same
bits, whichever rows of the case are asked for.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from chunkify.geometry.boxes import Box, Shape, box_shape, ceil_div, whole
from chunkify.prediction.device import Array, Device
from chunkify.prediction.footprints import Axis, Footprint
from chunkify.prediction.spool import Spool
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import sized_cache

_Blocks = Iterator[tuple[Box, Array]]
"""Boxes of a case with their `(channels, *box)` scores, each after those at lower indexes."""

_SIGMA = 1 / 8  # Of the output's edge, as in nnU-Net and MONAI.
_BLOCK_VALUES = 1 << 22
_WEIGHT_BYTES = 64 * MIB


class Stitcher(Protocol):
    def windows_for(self, rows: slice) -> range:
        """Return the numbers, in C order, of the windows that these rows of the case need."""

    def add(self, rows: slice, numbers: range, outputs: Array, places: np.ndarray) -> _Blocks:
        """Add outputs, and yield finished blocks. `places` is each window's row, -1 if skipped."""


class _Overlap(NamedTuple):
    """The overlap of one window and one block on one axis."""

    block: int
    in_block: slice
    in_output: slice


class _Cuts:
    """One axis, cut into blocks."""

    def __init__(self, axis: Axis, length: int, edge: int) -> None:
        self.edge, self.count = edge, len(axis.starts)
        self.parts = [slice(at, min(at + edge, axis.extent)) for at in range(0, axis.extent, edge)]
        self.overlaps = [list(self._overlaps(int(at), length, axis.extent)) for at in axis.starts]
        self.first = np.searchsorted(axis.starts + length, [p.start for p in self.parts], "right")
        self.last = np.searchsorted(axis.starts, [p.stop for p in self.parts]) - 1
        """With `first`, the range of windows that touch each block."""
        distinct, kinds = np.unique(_weights(axis, length), axis=0, return_inverse=True)
        self.weights = distinct
        self.kinds = kinds.ravel().tolist()
        """For each window, its row of `weights`. Windows with equal weights share one."""

    def _overlaps(self, start: int, length: int, extent: int) -> Iterator[_Overlap]:
        first = max(start, 0) // self.edge
        stop = ceil_div(min(start + length, extent), self.edge)
        for block in range(first, stop):
            part = self.parts[block]
            low, high = max(start, part.start), min(start + length, part.stop)
            in_block = slice(low - part.start, high - part.start)
            yield _Overlap(block, in_block, slice(low - start, high - start))


class _Blender:
    """Sums outputs with Gaussian weights, on the device."""

    def __init__(self, footprint: Footprint, shape: Shape, device: Device, spool: Spool) -> None:
        self._channels, self._device, self._spool = footprint.channels, device, spool
        axes = footprint.axes(shape)
        edges = _block_shape(axes, footprint)
        self._cuts = list(map(_Cuts, axes, footprint.output, edges))
        self._counts = [cuts.count for cuts in self._cuts]
        cache = sized_cache(_WEIGHT_BYTES, lambda weights: weights.nbytes)
        self._weights = cache(self._make_weights)

    def windows_for(self, rows: slice) -> range:
        layers = self._layers(rows)
        cuts = self._cuts[0]
        across = math.prod(self._counts[1:])
        return range(cuts.first[layers[0]] * across, (cuts.last[layers[-1]] + 1) * across)

    def add(self, rows: slice, numbers: range, outputs: Array, places: np.ndarray) -> _Blocks:
        layers = self._layers(rows)
        windows = np.transpose(np.unravel_index(numbers, self._counts))
        for window, place in zip(windows.tolist(), places.tolist(), strict=True):
            along = list(zip(self._cuts, window, strict=True))
            weights = self._weights(*(cuts.kinds[at] for cuts, at in along))
            for overlaps in itertools.product(*(cuts.overlaps[at] for cuts, at in along)):
                block, in_block, in_output = zip(*overlaps, strict=True)
                if block[0] not in layers:
                    continue
                box = tuple(cuts.parts[at] for cuts, at in zip(self._cuts, block, strict=True))
                total = self._spool.take(block)
                if total is None:
                    total = self._device.zeros((self._channels, *box_shape(box)))
                if place >= 0:
                    values = outputs[place][:, *in_output]
                    self._device.add_product(total[:, *in_block], values, weights[in_output])
                if due := self._next_window(block, window):
                    self._spool.put(block, total, due)
                else:
                    yield box, total

    def _layers(self, rows: slice) -> range:
        return range(rows.start // self._cuts[0].edge, ceil_div(rows.stop, self._cuts[0].edge))

    def _next_window(self, block: Shape, window: list[int]) -> Shape:
        """Return the next window that touches a block, or () if this was the last."""
        for axis in reversed(range(len(block))):
            if window[axis] < self._cuts[axis].last[block[axis]]:
                rest = (self._cuts[n].first[block[n]] for n in range(axis + 1, len(block)))
                return *window[:axis], window[axis] + 1, *rest
        return ()

    def _make_weights(self, *kinds: int) -> Array:
        lines = np.ix_(*(cuts.weights[at] for cuts, at in zip(self._cuts, kinds, strict=True)))
        return functools.reduce(lambda a, b: a * b, map(self._device.send, lines))


class _Spreader:
    """Stitches a model with one output per window: each voxel takes the nearest window's."""

    def __init__(self, footprint: Footprint, shape: Shape, device: Device, spool: Spool) -> None:
        self._channels, self._device, self._shape = footprint.channels, device, shape
        axes = footprint.axes(shape)
        self._counts = [len(axis.starts) for axis in axes]
        self._nearest = [
            np.minimum((np.arange(axis.extent) + axis.step // 2) // axis.step, count - 1)
            for axis, count in zip(axes, self._counts, strict=True)
        ]
        rows = min(footprint.window[0], _BLOCK_VALUES // (self._channels * math.prod(shape[1:])))
        self._windows_a_layer = math.prod(self._counts[1:])
        self._windows_a_block = max(1, rows // axes[0].step) * self._windows_a_layer
        self._answers: list[Array] = []

    def windows_for(self, rows: slice) -> range:
        first, last = (
            self._nearest[0][[rows.start, rows.stop - 1]]
            * self._windows_a_layer
            // self._windows_a_block
        )
        return range(
            first * self._windows_a_block,
            min((last + 1) * self._windows_a_block, math.prod(self._counts)),
        )

    def add(self, rows: slice, numbers: range, outputs: Array, places: np.ndarray) -> _Blocks:
        answers = self._device.zeros((1, self._channels))  # For those that were skipped.
        if outputs is not None:
            answers = self._device.join([answers, outputs.reshape(len(outputs), -1)], 0)
        wanted = self.windows_for(rows)
        at, stop = max(numbers.start, wanted.start), min(numbers.stop, wanted.stop)
        while at < stop:
            first = at // self._windows_a_block * self._windows_a_block
            end = min(first + self._windows_a_block, wanted.stop)
            block_places = places[at - numbers.start : min(end, stop) - numbers.start]
            self._answers.append(self._device.take(answers, block_places + 1, 0))
            at += len(block_places)
            if at == end:
                yield self._block(first // self._windows_a_layer, end // self._windows_a_layer)

    def _block(self, first: int, stop: int) -> tuple[Box, Array]:
        answers = self._device.join(self._answers, 0)
        self._answers = []
        scores = answers.T.reshape(self._channels, stop - first, *self._counts[1:])
        rows = slice(*np.searchsorted(self._nearest[0], [first, stop]).tolist())
        for axis, nearest in enumerate([self._nearest[0][rows] - first, *self._nearest[1:]], 1):
            scores = self._device.take(scores, nearest, axis)
        return (rows, *whole(self._shape[1:])), scores


def stitcher_for(footprint: Footprint, shape: Shape, device: Device, spool: Spool) -> Stitcher:
    return (_Spreader if footprint.is_one_answer else _Blender)(footprint, shape, device, spool)


def _block_shape(axes: tuple[Axis, ...], footprint: Footprint) -> list[int]:
    """Choose blocks of whole steps, thin on the first axis, since a layer waits in memory."""
    halves = (
        max(1, n // 2 // axis.step) * axis.step
        for axis, n in zip(axes, footprint.output, strict=True)
    )
    edges = [min(half, axis.extent) for half, axis in zip(halves, axes, strict=True)]
    for at in reversed(range(1, len(axes))):
        room = _BLOCK_VALUES // (footprint.channels * math.prod(edges))
        edges[at] = min(edges[at] * max(1, room), axes[at].extent)
    return edges


def _weights(axis: Axis, length: int) -> np.ndarray:
    """Return each window's Gaussian weights, scaled to add up to 1 at every voxel."""
    bell = np.exp(-0.5 * ((np.arange(length) - (length - 1) / 2) / (length * _SIGMA)) ** 2)
    places = (axis.starts - axis.starts[0])[:, None] + np.arange(length)
    total = np.bincount(places.ravel(), np.tile(bell, len(places)))
    return (bell / total[places]).astype(np.float32)
