"""A view of a store, which holds some of its cases or blocks."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.errors import NotFoundError, counted, listing, suggestion
from chunkify.geometry.boxes import Patch, format_shape, resolve
from chunkify.numeric.counters import key_of, permute, uniform
from chunkify.spec.dates import Times
from chunkify.store.format.index import Index


@dataclass(frozen=True)
class Blocks:
    """A view's part of a spatial split: the blocks whose seeded rank is in `[low, high)`."""

    size: Patch
    seed: int
    low: float
    high: float
    bounds: tuple[float, ...]
    """The boundaries of all the split's sides, from 0 to 1."""
    members: bytes | None = None
    """The cases that were split, as compressed bits, unless they were the whole store."""
    shift: float = 0.0
    """This is subtracted from each rank, modulo 1. The folds of one split differ only in it."""

    @property
    def side(self) -> int:
        return self.bounds.index(self.low)

    def sides(self, name: str, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges of a case's blocks, and the side of each block."""
        edge = np.array(resolve(self.size, shape.tolist()))
        counts = np.maximum(shape // edge, 1)
        key = key_of(self.seed, name)
        total = int(counts.prod())
        ranks = (permute(key, np.arange(total), total) + uniform(key, np.zeros(1))) / total
        ranks = (ranks - self.shift) % 1 % 1  # Just below 0, the first % rounds up to 1.
        sides = np.searchsorted(self.bounds, ranks, side="right") - 1
        return edge, sides.astype(np.int32).reshape(counts)

    def cases(self, count: int) -> np.ndarray:
        """Return the numbers of the cases that were split, in a store of `count` cases."""
        if self.members is None:
            return np.arange(count)
        return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(self.members), np.uint8)))


class View:
    """The internal form of a `Store`: its index, and the cases and blocks that are selected."""

    def __init__(
        self,
        index: Index,
        cases: np.ndarray | None = None,
        blocks: Blocks | None = None,
        depth: int = 0,
        training: View | None = None,
        times: Times | None = None,
    ) -> None:
        self.index, self.blocks = index, blocks
        self.times = times
        """Which dates a loader takes. It is set only on the view that the windows are bound to."""
        self.training = training
        """The first side of the split that led here, whose statistics all its sides use."""
        self.cases = np.arange(len(index)) if cases is None else cases
        """The cases' numbers in the index, in the view's order."""
        self.depth = depth
        """How many splits led to this view. It is hashed in, so that nested splits differ."""
        self.contains = np.zeros(len(index), bool)
        self.contains[self.cases] = True

    @property
    def names(self) -> list[str]:
        return [self.index.names[case] for case in self.cases.tolist()]

    @property
    def shapes(self) -> np.ndarray:
        return self.index.shapes[self.cases]

    def number_of(self, name: str) -> int:
        number = self.index.numbers.get(name) if isinstance(name, str) else None
        if number is None or not self.contains[number]:
            path = self.index.storage.url
            where = path if len(self.cases) == len(self.index) else f"This view of {path}"
            raise NotFoundError(f"{where} has no case {name!r}. {suggestion(name, self.names)}")
        return number

    def with_cases(self, cases: np.ndarray) -> View:
        return View(self.index, cases, self.blocks, self.depth, self.training, self.times)

    def with_times(self, times: Times | None) -> View:
        return View(self.index, self.cases, self.blocks, self.depth, self.training, times)

    def sides(self, parts: Sequence[tuple[np.ndarray, Blocks | None]], depth: int) -> list[View]:
        """Make the views of a split. Those within a held-out view keep its training view."""
        training = self.training
        is_held_out = training is not None and not (
            training.blocks == self.blocks and training.contains[self.cases].all()
        )
        training = training if is_held_out else View(self.index, *parts[0], depth)
        return [View(self.index, cases, blocks, depth, training) for cases, blocks in parts]

    def __reduce__(self) -> tuple[Any, ...]:
        steps = np.diff(self.cases, prepend=0).astype("<i4")  # Mostly ones, which compress.
        packed = zlib.compress(steps.tobytes())
        return _unpickle, (self.index, packed, self.blocks, self.depth, self.training)

    def member_bits(self) -> bytes | None:
        """Return the cases as compressed bits for `Blocks.members`, or None if it has them all."""
        return None if self.contains.all() else zlib.compress(np.packbits(self.contains).data)

    def __repr__(self) -> str:
        schema = self.index.schema
        content = counted(len(self.index), "case")
        if len(self.cases) != len(self.index):
            content = f"{len(self.cases):,} of {content}"
        if self.blocks:
            content += f", {self.blocks.high - self.blocks.low:.0%} of blocks"
        return (
            f"<Store {self.index.storage.url!r}: {content}, fields "
            f"{listing(spec.name for spec in schema.fields)}, patch {format_shape(schema.patch)}>"
        )


def _unpickle(index: Index, steps: bytes, *others: Any) -> View:
    cases = np.cumsum(np.frombuffer(zlib.decompress(steps), "<i4"), dtype=np.int64)
    return View(index, cases, *others)
