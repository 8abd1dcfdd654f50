"""Keep one voxel of each class that is too small for a label's grid."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from chunkify.files.entries import Memo
from chunkify.geometry.boxes import Box, Shape, box_at, box_start
from chunkify.geometry.grids import Grid
from chunkify.runtime.sizes import MIB
from chunkify.sources.ops.resample import indexes_in
from chunkify.sources.ops.values import class_counts, is_valid, open_whole, slabs_of
from chunkify.sources.source import Read, Slab, Source, Workspace

_FindPlaces = Callable[[Collection[int]], dict[int, np.ndarray]]
"""Takes the classes that a label has. Returns where each lost class lay, as rows of indexes."""
_Marks = list[tuple[Shape, int]]
"""Voxels, each with the class that it gets."""

_HELD_BYTES = 128 * MIB  # A label up to this size is made once, and not again to find its classes.
_MOST_POINTS = 4096  # Of one class in one slab.
_marks: Memo[_Marks] = Memo(64)
"""The tasks that share a case search it once."""


@dataclass(frozen=True, eq=False)
class _Keeper:
    """A label and its search. Its identity is the key under which the marks are cached."""

    label: Source
    places: _FindPlaces


def keeping_classes(label: Source, places: _FindPlaces) -> Source:
    """Return the label with one voxel of each class that it has lost, which `places` finds."""
    opener = functools.partial(_open, _Keeper(label, places))
    return replace(label, open=opener, memory=label.memory + 2 * min(label.nbytes, _HELD_BYTES))


def places_in(finer: Source, grid: Grid, present: Collection[int]) -> dict[int, np.ndarray]:
    """Find where on `grid` the classes of `finer` lie that are no longer `present`."""
    lost = [number for number in class_counts(finer) if number and number not in present]
    found: dict[int, list[np.ndarray]] = {number: [] for number in lost}
    for box, slab in slabs_of(finer) if lost else ():
        valid = is_valid(finer, slab)
        for number in lost:
            holds = slab.data[number - 1] if len(slab.data) > 1 else slab.data[0] == number
            voxels = np.argwhere((holds != 0) & valid[0])[:_MOST_POINTS] + box_start(box)
            points = indexes_in(grid, finer.grid, voxels.T).T if len(voxels) else voxels
            # A new spacing rounds the shape, which can leave out half a voxel at the end.
            found[number].append(points[((points > -1) & (points < grid.shape)).all(axis=1)])
    return {number: np.concatenate(points) for number, points in found.items()}


def _open(keeper: _Keeper, workspace: Workspace) -> Read:
    label = keeper.label
    inner = open_whole(label, workspace) if label.nbytes <= _HELD_BYTES else label.open(workspace)
    opened = replace(label, open=lambda _: inner)
    marks = _marks.get(keeper, lambda: _find_marks(opened, inner, keeper.places))

    def read(box: Box) -> Slab:
        slab, corner = inner(box), box_start(box)
        for voxel, number in marks:
            if all(part.start <= at < part.stop for at, part in zip(voxel, box, strict=True)):
                slab = Slab(slab.data.copy(), None if slab.mask is None else slab.mask.copy())
                place = np.subtract(voxel, corner).tolist()
                channel, value = (number - 1, 1) if len(slab.data) > 1 else (0, number)
                slab.data[channel, *place] = value
                if slab.mask is not None:
                    slab.mask[:, *place] = True
        return slab

    return read


def _find_marks(label: Source, read: Read, places: _FindPlaces) -> _Marks:
    """Choose a voxel for each lost class. It never takes the last voxel of another class."""
    counts = class_counts(label)
    marks = {}
    for number, points in sorted(places(set(counts)).items()):
        for voxel in _candidates(points, label.grid.shape):
            values = read(box_at(voxel, [1] * len(voxel))).data.ravel().tolist()
            replaced = values[0] if len(values) == 1 else 0
            if voxel not in marks and (not replaced or counts[replaced] != 1):
                counts[replaced] -= 1
                marks[voxel] = number
                break
    return list(marks.items())


def _candidates(points: np.ndarray, shape: Shape) -> Iterator[Shape]:
    """Yield the voxels that hold the points, the fullest first, and then those beside them."""
    last = np.array(shape) - 1
    voxels, counts = np.unique(np.rint(points).clip(0, last), axis=0, return_counts=True)
    voxels = voxels[np.argsort(-counts, kind="stable")].astype(int)
    for step in itertools.product((0, -1, 1), repeat=len(shape)):
        yield from map(tuple, (voxels + step).clip(0, last).tolist())
