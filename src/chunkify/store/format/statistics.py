"""The statistics of a case: moments, class counts, sampled positions and a map of valid data.

Statistics are a dict of arrays. Those of slabs merge into those of a shard, and those of
shards into a case's, always in the layout's order, so the result does not depend on who did
the work.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from chunkify.store.format.moments import merge_moments

Statistics = Mapping[str, np.ndarray]


CELL_EDGE = {1: 256, 2: 32, 3: 16}
"""The edge of a cell of the validity map, by the number of axes."""

SHARD_SAMPLES, CASE_SAMPLES = 4096, 16384
"""The most samples of each kind that are kept for a shard, and for a case."""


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
            most = samples_per_class(limit, len(by_class))
            merged |= class_arrays(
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


def spread(total: int, count: int) -> np.ndarray:
    """Pick `count` distinct numbers below `total`: one from each equal part, unevenly placed."""
    bounds = np.arange(count + 1) * total // max(count, 1)
    jitter = np.arange(1, count + 1) * 0.6180339887498949 % 1
    return bounds[:-1] + (np.diff(bounds) * jitter).astype(np.int64)


def samples_per_class(limit: int, classes: int) -> int:
    """Return how many samples a class keeps. More than eight classes share the room of eight."""
    return max(32, limit * 8 // max(classes, 8))


def class_arrays(name: str, rows: list[tuple[int, int, np.ndarray]]) -> dict[str, np.ndarray]:
    table = np.array([(number, count, len(kept)) for number, count, kept in rows], np.int64)
    positions = np.concatenate([np.empty(0, np.int64), *(kept for _, _, kept in rows)])
    return {f"{name}/classes": table.reshape(-1, 3), f"{name}/positions": positions}


def _thin(counted: Sequence[tuple[int, np.ndarray]], limit: int) -> np.ndarray:
    """Draw one even sample from the samples of parts, each of which stands for `count` voxels."""
    total = sum(count for count, _ in counted)
    rate = min([limit / max(total, 1)] + [len(kept) / count for count, kept in counted if count])
    bounds = np.ceil(np.cumsum([0] + [count for count, _ in counted]) * rate - 1e-9).astype(int)
    return np.concatenate(
        [
            kept[spread(len(kept), min(share, len(kept)))]
            for (_, kept), share in zip(counted, np.diff(bounds), strict=True)
        ]
    )


def _sum_by_key(rows: np.ndarray) -> np.ndarray:
    cells, counts = rows.T
    keys, which = np.unique(cells, return_inverse=True)
    return np.stack([keys, np.bincount(which, counts, len(keys)).astype(np.int64)], axis=1)
