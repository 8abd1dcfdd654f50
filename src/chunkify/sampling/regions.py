"""The boxes that a view's windows stay in: whole cases, or its blocks of a spatial split."""

import itertools
from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry import Shape, format_shape, resolve
from chunkify.sampling.counters import key_of, permute, uniform
from chunkify.store.view import Blocks, Store, parts_of


@dataclass(frozen=True)
class Regions:
    """One box a row, from `low` up to `high`."""

    cases: np.ndarray
    low: np.ndarray
    high: np.ndarray


def regions_of(store: Store, size: Shape) -> Regions:
    index, cases, blocks = parts_of(store)
    if blocks is None:
        return Regions(cases, np.zeros_like(index.shapes[cases]), index.shapes[cases])
    parts = []
    for case in cases.tolist():
        shape = index.shapes[case]
        edge, own = _own_blocks(blocks, index.names[case], shape, size)
        places = np.argwhere(own)
        high = np.where(places + 1 == own.shape, shape, (places + 1) * edge)
        parts.append((np.full(len(places), case), places * edge, high))
    regions = Regions(*map(np.concatenate, zip(*parts, strict=True)))
    if not len(regions.cases):
        raise UsageError(f"{store!r} has no block. Split with smaller blocks=.")
    return regions


def in_view(store: Store, cases: np.ndarray, starts: np.ndarray, size: Shape) -> np.ndarray:
    """Which windows are in one of the view's cases, and touch no block of another view."""
    index, own_cases, blocks = parts_of(store)
    keep = np.isin(cases, own_cases)
    if blocks is not None:
        for case in np.unique(cases[keep]).tolist():
            rows = np.flatnonzero(cases == case)
            edge, own = _own_blocks(blocks, index.names[case], index.shapes[case], size)
            for corner in itertools.product(*((0, n - 1) for n in size)):
                places = np.clip((starts[rows] + corner) // edge, 0, np.array(own.shape) - 1)
                keep[rows] &= own[tuple(places.T)]
    return keep


def block_around(store: Store, case: int, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the block, or else the case, that each point of a case lies in."""
    index, _, blocks = parts_of(store)
    shape = index.shapes[case]
    edge = shape if blocks is None else np.array(resolve(blocks.size, shape))
    last = np.maximum(shape // edge, 1) - 1
    places = np.minimum(points // edge, last)
    return places * edge, np.where(places == last, shape, (places + 1) * edge)


def _own_blocks(
    blocks: Blocks, name: str, shape: np.ndarray, size: Shape
) -> tuple[np.ndarray, np.ndarray]:
    """The blocks' size, and which are this view's. The last on an axis takes the remainder."""
    edge = np.array(resolve(blocks.size, shape.tolist()))
    counts = np.maximum(shape // edge, 1)
    if ((edge < size) & (counts > 1)).any():
        raise UsageError(
            f"Blocks of {format_shape(blocks.size)} cannot hold windows of {format_shape(size)}. "
            "Split with larger blocks=."
        )
    key, total = key_of(blocks.seed, name), int(counts.prod())
    ranks = (permute(key, np.arange(total), total) + uniform(key, np.zeros(1))) / total
    return edge, ((blocks.low <= ranks) & (ranks < blocks.high)).reshape(counts)
