"""The statistics of a case: moments, class counts, sampled positions and a map of valid data.

Statistics are a dict of arrays. Those of slabs merge into those of a shard, and those of
shards into a case's, always in the layout's order, so the result does not depend on who did
the work.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from chunkify.files.jpeg import Jpeg
from chunkify.geometry.boxes import Box, Shape, box_shape, box_start, ceil_div
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.store.format.schema import FieldSpec

Statistics = Mapping[str, np.ndarray]

NONZERO, MEAN, M2, ZEROS, MINIMUM, MAXIMUM = range(6)
"""The columns of moments. The first three leave zeros out."""
NO_MOMENTS = [0.0, 0.0, 0.0, 0.0, math.inf, -math.inf]

CELL_EDGE = {1: 256, 2: 32, 3: 16}
"""The edge of a cell of the validity map, by the number of axes."""

SHARD_SAMPLES, CASE_SAMPLES = 4096, 16384
"""The most samples of each kind that are kept for a shard, and for a case."""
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


def merge(parts: Sequence[Statistics], limit: int) -> Statistics:
    """Merge the statistics of disjoint boxes, keeping at most `limit` samples of each kind."""
    if len(parts) == 1:
        return parts[0]
    merged = {"invalid": _sum_by_key(np.concatenate([part["invalid"] for part in parts]))}
    for key in parts[0]:
        name, _, kind = key.partition("/")
        if kind == "moments":
            merged[key] = merge_moments(np.stack([part[key] for part in parts]))
        elif kind == "foreground":
            counted = [(int(part["foreground"][0]), part[key]) for part in parts]
            merged[key] = _thin(counted, limit)
            merged["foreground"] = np.array([sum(count for count, _ in counted)])
        elif kind == "classes":
            by_class: dict[int, list[tuple[int, np.ndarray]]] = {}
            for part in parts:
                for number, counted_positions in class_positions(part, name).items():
                    by_class.setdefault(number, []).append(counted_positions)
            most = _per_class(limit, len(by_class))
            merged |= _class_arrays(
                name,
                [
                    (number, sum(count for count, _ in counted), _thin(counted, most))
                    for number, counted in sorted(by_class.items())
                ],
            )
    return merged


def class_positions(statistics: Statistics, label: str) -> dict[int, tuple[int, np.ndarray]]:
    """Return each class's voxel count and a sample of its flat indexes in the case."""
    table, positions = statistics[f"{label}/classes"], statistics[f"{label}/positions"]
    _, _, kept_counts = table.T
    ends = np.cumsum(kept_counts).tolist()
    return {
        number: (count, positions[end - kept : end])
        for (number, count, kept), end in zip(table.tolist(), ends, strict=True)
    }


def pool(count: np.ndarray, mean: np.ndarray, m2: np.ndarray) -> tuple[np.ndarray, ...]:
    """Pool the count, mean and sum of squared deviations of groups along the first axis."""
    total = count.sum(axis=0)
    # Measured from one of the means, so that equal means give exactly no deviation.
    base = np.take_along_axis(mean, count.argmax(axis=0)[None], axis=0)[0]
    centre = base + (count * (mean - base)).sum(axis=0) / np.maximum(total, 1)
    return total, centre, (m2 + count * (mean - centre) ** 2).sum(axis=0)


def merge_moments(moments: np.ndarray) -> np.ndarray:
    """Merge moments along the first axis."""
    columns = np.moveaxis(moments, -1, 0)
    extremes = columns[MINIMUM].min(axis=0), columns[MAXIMUM].max(axis=0)
    return np.stack([*pool(*columns[:3]), columns[ZEROS].sum(axis=0), *extremes], axis=-1)


def has_values(moments: np.ndarray) -> np.ndarray:
    """Return whether each row of moments counts any valid voxel."""
    return moments[..., NONZERO] + moments[..., ZEROS] > 0


def with_zeros(moments: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the count, mean and sum of squared deviations over all valid voxels."""
    columns = np.moveaxis(moments, -1, 0)
    nothing = np.zeros_like(columns[ZEROS])
    return pool(*np.stack([columns[:3], np.stack([columns[ZEROS], nothing, nothing])], axis=1))


def physical(moments: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Apply scale and offset to moments. Zeros are no longer counted separately."""
    count, mean, m2 = with_zeros(moments)
    scale, offset = bands["scale"], bands["offset"]
    ends = np.stack([moments[..., MINIMUM], moments[..., MAXIMUM]]) * scale + offset
    low, high = np.where(scale < 0, ends[::-1], ends)
    return np.stack([count, mean * scale + offset, m2 * scale**2, 0 * count, low, high], axis=-1)


def valid_values(data: np.ndarray, nodata: float) -> np.ndarray | None:
    """Mark values that are finite and not nodata; None if type and nodata rule nothing out."""
    valid = np.isfinite(data) if data.dtype.kind == "f" else None
    if not math.isnan(nodata):
        other = data != (nodata if data.dtype.kind == "f" or data.itemsize == 8 else int(nodata))
        valid = other if valid is None else valid & other
    return valid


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


def _spread(total: int, count: int) -> np.ndarray:
    """Pick `count` distinct numbers below `total`: one from each equal part, unevenly placed."""
    bounds = np.arange(count + 1) * total // max(count, 1)
    jitter = np.arange(1, count + 1) * 0.6180339887498949 % 1
    return bounds[:-1] + (np.diff(bounds) * jitter).astype(np.int64)


def _sample_runs(runs: np.ndarray, most: int) -> tuple[int, np.ndarray]:
    """Return the number of voxels in some runs, and the flat indexes of at most `most` of them."""
    ends = np.cumsum(runs[:, _LENGTH])
    total = int(ends[-1]) if len(ends) else 0
    ranks = _spread(total, min(most, total))
    run = np.searchsorted(ends, ranks, side="right")
    return total, runs[run, _START] + ranks - (ends[run] - runs[run, _LENGTH])


def _per_class(limit: int, classes: int) -> int:
    """Return how many samples a class keeps. More than eight classes share the room of eight."""
    return max(32, limit * 8 // max(classes, 8))


def _classes(name: str, runs: np.ndarray, box: Box, shape: Shape) -> dict[str, np.ndarray]:
    """Count each class in a slab, and sample its positions as flat indexes in the case."""
    most = min(max(math.prod(box_shape(box)) // 2048, 32), SHARD_SAMPLES)
    runs = runs[np.argsort(runs[:, _CLASS], kind="stable")]
    rows = []
    groups = np.split(runs, np.flatnonzero(np.diff(runs[:, _CLASS])) + 1) if len(runs) else []
    for group in groups:
        count, local = _sample_runs(group, _per_class(most, len(groups)))
        index = (
            np.array(np.unravel_index(local, box_shape(box))) + np.array(box_start(box))[:, None]
        )
        rows.append((int(group[0, _CLASS]), count, np.ravel_multi_index(tuple(index), shape)))
    return _class_arrays(name, rows)


def _class_arrays(name: str, rows: list[tuple[int, int, np.ndarray]]) -> dict[str, np.ndarray]:
    table = np.array([(number, count, len(kept)) for number, count, kept in rows], np.int64)
    positions = np.concatenate([np.empty(0, np.int64), *(kept for _, _, kept in rows)])
    return {f"{name}/classes": table.reshape(-1, 3), f"{name}/positions": positions}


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


def _thin(counted: Sequence[tuple[int, np.ndarray]], limit: int) -> np.ndarray:
    """Draw one even sample from the samples of parts, each of which stands for `count` voxels."""
    total = sum(count for count, _ in counted)
    rate = min([limit / max(total, 1)] + [len(kept) / count for count, kept in counted if count])
    bounds = np.ceil(np.cumsum([0] + [count for count, _ in counted]) * rate - 1e-9).astype(int)
    return np.concatenate(
        [
            kept[_spread(len(kept), min(share, len(kept)))]
            for (_, kept), share in zip(counted, np.diff(bounds), strict=True)
        ]
    )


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


def _sum_by_key(rows: np.ndarray) -> np.ndarray:
    cells, counts = rows.T
    keys, which = np.unique(cells, return_inverse=True)
    return np.stack([keys, np.bincount(which, counts, len(keys)).astype(np.int64)], axis=1)
