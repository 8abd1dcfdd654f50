"""Compute the statistics of a slab while it is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkify.files.jpeg import Jpeg
from chunkify.geometry.boxes import Box, Shape, box_shape, box_start, ceil_div
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.store.format.moments import NO_MOMENTS
from chunkify.store.format.nodata import valid_values
from chunkify.store.format.schema import FieldSpec
from chunkify.store.format.statistics import (
    CELL_EDGE,
    SHARD_SAMPLES,
    class_arrays,
    samples_per_class,
    spread,
)

_RUN_BLOCK = 1 << 20
_START, _LENGTH, _CLASS = range(3)
"""The columns of runs."""


@dataclass(frozen=True)
class Values:
    """A field's `(channels, *spatial)` values in a slab, with what marks them invalid."""

    spec: FieldSpec
    data: np.ndarray
    mask: np.ndarray | None
    nodata: np.ndarray
    jpeg: Jpeg | None = None
    """The JPEG file that decodes to `data`, if that file is stored instead."""


def gather(fields: Sequence[Values], box: Box, shape: Shape) -> dict[str, np.ndarray]:
    """Compute the statistics of one slab of a case."""
    found: dict[str, np.ndarray] = {}
    images = [field for field in fields if field.spec.role == IMAGE]
    labels = [field for field in fields if field.spec.role == LABEL]
    invalid: np.ndarray | None = None
    for field in (field for field in fields if not field.spec.role.holds_classes):
        rows = []
        for channel in range(len(field.data)):
            row, valid = _channel_moments(field, channel)
            rows.append(row)
            if valid is not None and (field.spec.role == IMAGE or field is fields[0]):
                invalid = ~valid if invalid is None else invalid | ~valid
        found[f"{field.spec.name}/moments"] = np.array(rows)
        if field.jpeg:
            found[f"{field.spec.name}/jpeg"] = np.array(
                [len(field.jpeg.data), field.jpeg.turn], "<i8"
            )
    for field in labels:
        runs = _runs(field)
        found |= _classes(field.spec.name, runs, box, shape)
        if field is labels[0]:
            found |= _foreground(images, runs, math.prod(box_shape(box)))
            if not images and (valid := _valid(field, 0)) is not None:
                invalid = ~valid
    found["invalid"] = _invalid_cells(invalid, box, shape)
    return found


def _valid(field: Values, channel: int) -> np.ndarray | None:
    """Mark a channel's valid voxels, or return None if all of them are."""
    valid = valid_values(field.data[channel], float(field.nodata[channel]))
    if field.mask is not None:
        valid = field.mask[channel] if valid is None else valid & field.mask[channel]
    return None if valid is None or valid.all() else valid


def _channel_moments(field: Values, channel: int) -> tuple[list[float], np.ndarray | None]:
    """Return a channel's row of moments, and its valid voxels as `_valid` gives them."""
    from chunkify.store.kernel.moments import moments

    values = field.data[channel].reshape(-1)
    valid = None
    low, high = float(values.min()), float(values.max())
    if (
        field.mask is not None
        or not math.isfinite(high - low)
        or low <= field.nodata[channel] <= high
    ):
        valid = _valid(field, channel)
    if valid is not None:
        values = values[valid.reshape(-1)]
        if not values.size:
            return NO_MOMENTS, valid
        low, high = float(values.min()), float(values.max())
    count, mean, m2 = moments(values)
    return [count, mean, m2, values.size - count, low, high], valid


def _runs(field: Values) -> np.ndarray:
    """Encode a label's valid voxels as `(start, length, class)` rows: most runs are long."""
    found = []
    layers = len(field.data)
    maps = [*field.data] if layers == 1 else [field.data.any(axis=0), *field.data]
    valid = None if field.mask is None else field.mask[0].reshape(-1)
    for layer, values in enumerate(maps):
        flat = values.reshape(-1)
        for at in range(0, flat.size, _RUN_BLOCK):
            block = flat[at : at + _RUN_BLOCK]
            change = block[1:] != block[:-1]
            if valid is not None:
                change |= np.diff(valid[at : at + _RUN_BLOCK])
            starts = np.concatenate([[0], np.flatnonzero(change) + 1])
            runs = np.stack(
                [starts + at, np.diff(starts, append=block.size), block[starts]],
                1,
                dtype=np.int64,
                casting="unsafe",
            )
            keep = runs[:, _CLASS] != field.nodata[0]
            if valid is not None:
                keep &= valid[starts + at]
            if layers > 1:  # Channel k is class k + 1, and class 0 is where no channel is set.
                keep &= (runs[:, _CLASS] != 0) == (layer != 0)
                runs[:, _CLASS] = layer
            found.append(runs[keep])
    return np.concatenate(found)


def _sample_runs(runs: np.ndarray, most: int) -> tuple[int, np.ndarray]:
    """Return the number of voxels in some runs, and the flat indexes of at most `most` of them."""
    ends = np.cumsum(runs[:, _LENGTH])
    total = int(ends[-1]) if len(ends) else 0
    ranks = spread(total, min(most, total))
    run = np.searchsorted(ends, ranks, side="right")
    return total, runs[run, _START] + ranks - (ends[run] - runs[run, _LENGTH])


def _classes(name: str, runs: np.ndarray, box: Box, shape: Shape) -> dict[str, np.ndarray]:
    """Count each class in a slab, and sample its positions as flat indexes in the case."""
    most = min(max(math.prod(box_shape(box)) // 2048, 32), SHARD_SAMPLES)
    runs = runs[np.argsort(runs[:, _CLASS], kind="stable")]
    rows = []
    groups = np.split(runs, np.flatnonzero(np.diff(runs[:, _CLASS])) + 1) if len(runs) else []
    for group in groups:
        count, local = _sample_runs(group, samples_per_class(most, len(groups)))
        index = (
            np.array(np.unravel_index(local, box_shape(box))) + np.array(box_start(box))[:, None]
        )
        rows.append((int(group[0, _CLASS]), count, np.ravel_multi_index(tuple(index), shape)))
    return class_arrays(name, rows)


def _foreground(images: list[Values], runs: np.ndarray, voxels: int) -> dict[str, np.ndarray]:
    """Sample image values at labelled voxels, as `(samples, channels)`; NaN if invalid."""
    channels = max(1, sum(len(field.data) for field in images))
    most = min(max(voxels // (256 * channels), 32), SHARD_SAMPLES)
    total, places = _sample_runs(runs[runs[:, _CLASS] != 0], most)
    found = {"foreground": np.array([total])}
    for field in images:
        picked = field.data.reshape(len(field.data), -1)[:, places]
        values = picked.astype(np.result_type(picked.dtype, np.float32))
        values[(values == field.nodata[:, None]) | ~np.isfinite(values)] = np.nan
        if field.mask is not None:
            values[~field.mask.reshape(len(field.mask), -1)[:, places]] = np.nan
        found[f"{field.spec.name}/foreground"] = values.T
    return found


def _invalid_cells(invalid: np.ndarray | None, box: Box, shape: Shape) -> np.ndarray:
    """Return `(flat cell, count of invalid voxels)` rows, for the cells that have any."""
    if invalid is None:
        return np.empty((0, 2), np.int64)
    edge = CELL_EDGE[len(shape)]
    counts = invalid.view(np.uint8)
    for axis, part in reversed(list(enumerate(box))):
        cuts = np.maximum(np.arange(-(part.start % edge), part.stop - part.start, edge), 0)
        counts = np.add.reduceat(counts, cuts, axis=axis, dtype=np.uint16)
    local = np.nonzero(counts)
    cells = tuple(index + part.start // edge for index, part in zip(local, box, strict=True))
    flat = np.ravel_multi_index(cells, [ceil_div(n, edge) for n in shape])
    return np.stack([flat, counts[local]], axis=1)
