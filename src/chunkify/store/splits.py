"""Views of a store: some of its cases, or some blocks of them, and how a split deals those."""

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
    bounds: tuple[float, ...] = ()
    """The ends of all the split's sides."""
    members: bytes | None = None
    """The cases that were split, as compressed bits, unless they were the whole store."""

    @property
    def side(self) -> int:
        return self.bounds.index(self.low)

    def cases(self, count: int) -> np.ndarray:
        """The cases that were split, of the `count` in the store."""
        if self.members is None:
            return np.arange(count)
        return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(self.members), np.uint8)))


class View:
    """What the layers above know of a `Store`: the index, and which part of it is meant."""

    def __init__(
        self,
        index: Index,
        cases: np.ndarray | None = None,
        blocks: Blocks | None = None,
        depth: int = 0,
    ) -> None:
        self.index, self.blocks = index, blocks
        self.cases = np.arange(len(index)) if cases is None else cases
        """Their numbers in the index, in the view's order."""
        self.depth = depth
        """The splits behind this view. Each draws anew, even with one seed."""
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
        """The cases in the form of `Blocks.members`."""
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
    """Where each side's part of the range from 0 to 1 begins and ends."""
    positive = all(isinstance(share, float) and share > 0 for share in shares)
    if len(shares) < 2 or not positive or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise UsageError(f"Cannot split by {shares}. Give shares that add up to 1: 0.8, 0.2.")
    return (0.0, *itertools.accumulate(shares[:-1]), 1.0)


def split_cases(view: View, bounds: Sequence[float], seed: int, group: str | None) -> list[View]:
    """Each case goes where the hash of its name, or of its group, falls."""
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
    """Each case's fold. Groups go, the largest first, to the fold that has fewest of their kind."""
    keys = filled_attr(view, group) if group else view.names
    kinds = filled_attr(view, stratify) if stratify else [""] * len(keys)
    members: dict[str, list[int]] = {}
    for at, key in enumerate(keys):
        members.setdefault(key, []).append(at)
    if len(members) < count:
        what = counted(len(members), "group" if group else "case")
        raise UsageError(f"{count} folds cannot be made of {what}. Use fewer.")
    _, strata = np.unique(kinds, return_inverse=True)
    folds, held = np.empty(len(keys), int), np.zeros((count, strata.max() + 1), int)
    for key in sorted(members, key=lambda key: (-len(members[key]), digest(seed, view.depth, key))):
        own = strata[members[key]]
        fold = np.lexsort((held.sum(axis=1), held[:, own].sum(axis=1), held.any(axis=1)))[0]
        folds[members[key]] = fold
        np.add.at(held[fold], own, 1)
    return folds


def given_folds(view: View, attr: str) -> np.ndarray:
    """Each case's fold, counted in the order of the attr's values; -1 where it has none."""
    values = view.index.attr_values(view.cases, attr)
    lacking = view.cases[[own is None for own in values]]
    if len(lacking):
        warn(f"The {attr} of {view.index.describe(lacking)} is empty, so it is always trained on.")
    known = sorted(
        {own for own in values if own is not None}, key=lambda own: (isinstance(own, str), own)
    )
    if len(known) < 2:
        raise UsageError(f"{attr} has {counted(len(known), 'value')}, and folds need two or more.")
    numbers = {value: number for number, value in enumerate(known)}
    return np.array([numbers.get(own, -1) for own in values])


def filled_attr(view: View, attr: str) -> list[str]:
    values = view.index.attr_values(view.cases, attr)
    if None in values:
        case = view.index.describe([view.cases[values.index(None)]])
        raise UsageError(f"The {attr} of {case} is empty. Fill it in and convert again.")
    return list(map(str, values))


def split_blocks(view: View, bounds: tuple[float, ...], seed: int, size: Patch) -> list[View]:
    """Every view has every case. `sampling.blocks` finds its blocks when they are needed."""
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
