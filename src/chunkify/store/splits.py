"""Views of a store, which hold some of its cases or blocks, and the splits that make them."""

from __future__ import annotations

import itertools
import math
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chunkify.errors import (
    ChunkifyWarning,
    NotFoundError,
    UsageError,
    counted,
    listing,
    suggestion,
    warn,
)
from chunkify.geometry.boxes import Patch, format_shape
from chunkify.store.format.index import Index
from chunkify.store.format.schema import digest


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

    @property
    def side(self) -> int:
        return self.bounds.index(self.low)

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
    ) -> None:
        self.index, self.blocks = index, blocks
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
        return View(self.index, cases, self.blocks, self.depth)

    def member_bits(self) -> bytes | None:
        """Return the cases as compressed bits for `Blocks.members`, or None if it has them all."""
        return None if self.contains.all() else zlib.compress(np.packbits(self.contains).data)

    def __repr__(self) -> str:
        schema, content = self.index.schema, counted(len(self.index), "case")
        if len(self.cases) != len(self.index):
            content = f"{len(self.cases):,} of {content}"
        if self.blocks:
            content += f", {self.blocks.high - self.blocks.low:.0%} of blocks"
        return (
            f"<Store {self.index.storage.url!r}: {content}, fields "
            f"{listing(spec.name for spec in schema.fields)}, patch {format_shape(schema.patch)}>"
        )


def split_bounds(shares: Sequence[float]) -> tuple[float, ...]:
    """Check the shares, and return the boundaries between them, from 0 to 1."""
    positive = all(isinstance(share, float) and share > 0 for share in shares)
    if len(shares) < 2 or not positive or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise UsageError(f"Cannot split by {shares}. Give shares that add up to 1: 0.8, 0.2.")
    return (0.0, *itertools.accumulate(shares[:-1]), 1.0)


def split_cases(view: View, bounds: Sequence[float], seed: int, group: str | None) -> list[View]:
    """Split a view's cases into sides, by the hash of each one's name or group."""
    keys = filled_attr(view, group) if group else view.names

    def sides(seed: int) -> np.ndarray:
        # 13 hexadecimal digits are the 52 bits of a float.
        draws = [int(digest(seed, view.depth, str(key))[:13], 16) / 16**13 for key in keys]
        return np.searchsorted(bounds, draws, side="right") - 1

    found, count = sides(seed), len(bounds) - 1
    if len(set(found)) < count:
        better = next((other for other in range(200) if len(set(sides(other))) == count), None)
        advice = "Use blocks= or select()." if better is None else f"Try seed={better}."
        message = f"With only {len(set(keys))} to split, seed={seed} leaves a side empty."
        warnings.warn(f"{message} {advice}", ChunkifyWarning, stacklevel=3)
    return [
        View(view.index, view.cases[found == side], view.blocks, view.depth + 1)
        for side in range(count)
    ]


def deal_folds(
    view: View, count: int, seed: int, group: str | None, stratify: str | None
) -> np.ndarray:
    """Return each case's fold. Groups go, largest first, where their strata are rarest."""
    keys = filled_attr(view, group) if group else view.names
    kinds = filled_attr(view, stratify) if stratify else [""] * len(keys)
    members: dict[str, list[int]] = {}
    for at, key in enumerate(keys):
        members.setdefault(key, []).append(at)
    if len(members) < count:
        what = counted(len(members), "group" if group else "case")
        raise UsageError(f"{count} folds cannot be made of {what}. Use fewer.")
    _, strata = np.unique(kinds, return_inverse=True)
    folds, counts = np.empty(len(keys), int), np.zeros((count, strata.max() + 1), int)
    for key in sorted(members, key=lambda key: (-len(members[key]), digest(seed, view.depth, key))):
        group_strata = strata[members[key]]
        fold = np.lexsort(
            (counts.sum(axis=1), counts[:, group_strata].sum(axis=1), counts.any(axis=1))
        )[0]
        folds[members[key]] = fold
        np.add.at(counts[fold], group_strata, 1)
    return folds


def given_folds(view: View, attr: str) -> np.ndarray:
    """Return each case's fold, as the rank of its attr's value; -1 where it has none."""
    values = view.index.attr_values(view.cases, attr)
    lacking = view.cases[[value is None for value in values]]
    if len(lacking):
        warn(f"The {attr} of {view.index.describe(lacking)} is empty, so it is always trained on.")
    known = sorted(
        {value for value in values if value is not None},
        key=lambda value: (isinstance(value, str), value),
    )
    if len(known) < 2:
        raise UsageError(f"{attr} has {counted(len(known), 'value')}, and folds need two or more.")
    numbers = {value: number for number, value in enumerate(known)}
    return np.array([numbers.get(value, -1) for value in values])


def filled_attr(view: View, attr: str) -> list[str]:
    values = view.index.attr_values(view.cases, attr)
    if None in values:
        case = view.index.describe([view.cases[values.index(None)]])
        raise UsageError(f"The {attr} of {case} is empty. Fill it in and convert again.")
    return list(map(str, values))


def split_blocks(view: View, bounds: tuple[float, ...], seed: int, size: Patch) -> list[View]:
    """Split by spatial blocks. Each view has every case; `sampling.blocks` finds its blocks."""
    edges = [edge or 1 << 62 for edge in size]  # An `all` axis is one block.
    count = np.maximum(view.shapes // edges, 1).prod(axis=1).sum()
    if count * np.diff(bounds).min() < 1 - 1e-9:
        message = f"With only {count} blocks, a side may be empty. Use smaller blocks=."
        warnings.warn(message, ChunkifyWarning, stacklevel=3)
    members = view.member_bits()
    return [
        View(view.index, view.cases, Blocks(size, seed, low, high, bounds, members), view.depth)
        for low, high in itertools.pairwise(bounds)
    ]
