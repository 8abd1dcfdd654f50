"""A store as users hold it: a read-only mapping of cases, and views of part of it."""

from __future__ import annotations

import itertools
import math
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from chunkify.errors import ChunkifyWarning, NotFoundError, UsageError, listing, suggestion
from chunkify.geometry import Patch, format_shape, parse_extent
from chunkify.store.case import Case
from chunkify.store.format.index import Index
from chunkify.store.format.root import open_index
from chunkify.store.format.schema import digest
from chunkify.store.splits import Blocks
from chunkify.store.storage.locations import open_storage


def open(path: str | os.PathLike[str]) -> Store:
    """Open a store, given as a path or an fsspec URL. It keeps this revision while it is held."""
    return Store(open_index(open_storage(path)))


def as_store(store: Store | str | os.PathLike[str]) -> Store:
    if isinstance(store, Store):
        return store
    if isinstance(store, Case):
        raise UsageError(f"Expected a store, not one case. Use store.select({store.name!r}).")
    if not isinstance(store, str | os.PathLike):
        raise UsageError(f"Expected a store or its path, not {store!r}. Use chunkify.open(path).")
    return open(store)


def parts_of(store: Store) -> tuple[Index, np.ndarray, Blocks | None]:
    """For the layers above: a view's index, its cases' numbers in that, and its blocks."""
    return store._index, store._cases, store._blocks


class Store(Mapping[str, Case]):
    """A read-only mapping of names to cases. Get one from `chunkify.open`."""

    def __init__(
        self,
        index: Index,
        cases: np.ndarray | None = None,
        blocks: Blocks | None = None,
        depth: int = 0,
    ) -> None:
        self._index, self._blocks = index, blocks
        self._depth = depth  # The splits behind this view: each draws anew, even with one seed.
        self._cases = np.arange(len(index)) if cases is None else cases
        self._member = np.zeros(len(index), bool)
        self._member[self._cases] = True

    @property
    def path(self) -> str:
        return self._index.storage.url

    @property
    def patch(self) -> Patch:
        """The window size that the store was laid out for. None is a whole axis."""
        return self._index.schema.patch

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self._index.schema.fields)

    @property
    def classes(self) -> dict[int, str]:
        """The first label's classes in the whole store, with their names if they have any."""
        labels = [spec for spec in self._index.schema.fields if spec.is_label]
        return self._index.classes(labels[0]) if labels else {}

    def __len__(self) -> int:
        return len(self._cases)

    def __iter__(self) -> Iterator[str]:
        return map(self._index.names.__getitem__, self._cases.tolist())

    def __contains__(self, name: object) -> bool:
        number = self._index.numbers.get(name) if isinstance(name, str) else None
        return number is not None and bool(self._member[number])

    def __getitem__(self, name: str) -> Case:
        if name not in self:
            where = self.path if len(self) == len(self._index) else f"This view of {self.path}"
            raise NotFoundError(f"{where} has no case {name!r}. {suggestion(name, self)}")
        return Case(self._index, self._index.numbers[name])

    def select(self, names: str | Iterable[str] | None = None, **attrs: Any) -> Store:
        """The view of the named cases, or of those whose attrs have a value (or one of a list)."""
        cases = self._cases
        if names is not None:
            names = dict.fromkeys([names] if isinstance(names, str) else names)
            cases = np.array([self[name]._number for name in names], np.int64)
        for key, wanted in attrs.items():
            several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
            accepted = list(wanted) if several else [wanted]
            values = attr_values(self._index, cases, key)
            words = set(map(str, accepted))
            numbers = {value for value in accepted if isinstance(value, Real | np.bool_)}
            keep = [value in numbers or str(value) in words for value in values]
            if not any(keep):
                hint = suggestion(wanted, sorted(set(map(str, values))))
                raise NotFoundError(f"No case of {self.path} has {key}={wanted!r}. {hint}")
            cases = cases[keep]
        return Store(self._index, cases, self._blocks, self._depth)

    def split(
        self,
        *shares: float,
        seed: int = 0,
        group: str | None = None,
        blocks: int | Sequence[int] | None = None,
    ) -> tuple[Store, ...]:
        """One view for each share.

        A case's side depends only on the seed and its name, or on its attr `group`, so it stays
        there when cases are added. With `blocks`, every case is cut into blocks of that size
        instead, and a view's windows stay inside its own blocks. Georeferenced cases that
        overlap share their blocks on the ground.
        """
        positive = all(isinstance(share, float) and share > 0 for share in shares)
        if len(shares) < 2 or not positive or not math.isclose(sum(shares), 1, abs_tol=1e-6):
            raise UsageError(f"Cannot split by {shares}. Give shares that add up to 1: 0.8, 0.2.")
        if not isinstance(seed, int | np.integer):
            raise UsageError(f"seed cannot be {seed!r}. Give a whole number.")
        bounds = [0.0, *itertools.accumulate(shares[:-1]), 1.0]
        if blocks is not None:
            if group or self._blocks:
                raise UsageError("Split by blocks once, with all the shares, and without group=.")
            size = parse_extent(blocks, "blocks", self._index.ndim)
            shapes = self._index.shapes[self._cases]
            count = np.maximum(shapes // [n or 1 << 62 for n in size], 1).prod(axis=1).sum()
            if count * min(shares) < 1:
                message = f"With only {count} blocks, a side may be empty. Use smaller blocks=."
                warnings.warn(message, ChunkifyWarning, stacklevel=2)
            members = self._member_bits()
            views = (
                Blocks(size, seed, low, high, tuple(bounds), members)
                for low, high in itertools.pairwise(bounds)
            )
            return tuple(Store(self._index, self._cases, view, self._depth) for view in views)
        keys = attr_values(self._index, self._cases, group) if group else list(self)
        if None in keys:
            case = self._index.describe([self._cases[keys.index(None)]])
            raise UsageError(f"The {group} of {case} is empty. Fill it in and convert again.")

        def sides(seed: int) -> np.ndarray:
            draws = [int(digest(seed, self._depth, str(key))[:13], 16) / 16**13 for key in keys]
            return np.searchsorted(bounds, draws, side="right") - 1

        found = sides(int(seed))
        if len(set(found)) < len(shares):
            better = next((s for s in range(200) if len(set(sides(s))) == len(shares)), None)
            advice = "Use blocks= or select()." if better is None else f"Try seed={better}."
            message = f"With only {len(set(keys))} to split, seed={seed} leaves a side empty."
            warnings.warn(f"{message} {advice}", ChunkifyWarning, stacklevel=2)
        return tuple(
            Store(self._index, self._cases[found == side], self._blocks, self._depth + 1)
            for side in range(len(shares))
        )

    def _member_bits(self) -> bytes | None:
        return None if self._member.all() else zlib.compress(np.packbits(self._member).data)

    def __reduce__(self) -> tuple[Any, ...]:
        steps = np.diff(self._cases, prepend=0).astype("<i4").tobytes()
        return _unpickle, (self._index, zlib.compress(steps), self._blocks, self._depth)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Store)
            and (self._index.revision, self._blocks) == (other._index.revision, other._blocks)
            and np.array_equal(self._cases, other._cases)
        )

    def __hash__(self) -> int:
        return hash((self._index.revision, len(self)))

    def __repr__(self) -> str:
        count = f"{len(self):,} of " * (len(self) != len(self._index)) + f"{len(self._index):,}"
        blocks = f", {self._blocks.high - self._blocks.low:.0%} of blocks" if self._blocks else ""
        return (
            f"<Store {self.path!r}: {count} case{'s' * (len(self._index) != 1)}{blocks}, "
            f"fields {listing(self.fields)}, patch {format_shape(self.patch)}>"
        )


def attr_values(index: Index, cases: np.ndarray, key: str) -> list[Any]:
    """One attr of each case; None where a case lacks it."""
    attrs = [index.attrs(case) for case in cases.tolist()]
    if attrs and not any(key in own for own in attrs):
        hint = suggestion(key, {name for own in attrs for name in own})
        raise NotFoundError(f"The cases of {index.storage.url} have no attr {key!r}. {hint}")
    return [own.get(key) for own in attrs]


def _unpickle(index: Index, steps: bytes, blocks: Blocks | None, depth: int) -> Store:
    cases = np.cumsum(np.frombuffer(zlib.decompress(steps), "<i4"), dtype=np.int64)
    store = Store(index, cases, blocks, depth)
    if blocks and not blocks.bounds:  # Pickled by a release whose views knew only their own side.
        bounds = tuple(sorted({0.0, blocks.low, blocks.high, 1.0}))
        store._blocks = replace(blocks, bounds=bounds, members=store._member_bits())
    return store
