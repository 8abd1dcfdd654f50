"""A store as users hold it: a read-only mapping of cases."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, cast

import numpy as np

from chunkify.errors import NotFoundError, UsageError, shown, suggestion
from chunkify.geometry.boxes import Patch, parse_extent
from chunkify.store.case import Case
from chunkify.store.format.root import open_index
from chunkify.store.splits import (
    deal_folds,
    fold_blocks,
    given_folds,
    holding_out,
    split_blocks,
    split_bounds,
    split_cases,
)
from chunkify.store.storage.cache import DiskCache
from chunkify.store.storage.locations import open_storage
from chunkify.store.view import View


def open(
    path: str | os.PathLike[str],
    cache: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
) -> Store:
    """Open a store. The result keeps showing the current revision, even after a later update.

    Args:
        path: A folder, or an fsspec URL such as `s3://bucket/ct.zarr`.
        cache: A folder on a local disk that keeps a copy of each shard that is read. Processes
            and stores may share one.
        cache_size: The size limit of the cache, such as `"200GB"`. By default, half of the room
            on its disk.

    Example:
        >>> list(chunkify.open("ct.zarr"))
        ['ct_0', 'ct_1', 'ct_2', 'ct_3']
    """
    if cache is None and cache_size is not None:
        raise UsageError("cache_size= needs cache=. Give it a folder on a local disk.")
    disk_cache = None if cache is None else DiskCache(cache, cache_size)
    return Store(View(open_index(open_storage(path), disk_cache)))


def as_store(store: Store | str | os.PathLike[str]) -> Store:
    """Return a user's `store` argument as a `Store`, opening it if it is a path."""
    if isinstance(store, Store):
        return store
    if isinstance(store, Case):
        raise UsageError(f"Expected a store, not one case. Use store.select({store.name!r}).")
    if not isinstance(store, str | os.PathLike):
        raise UsageError(
            f"Expected a store or its path, not {shown(store)}. Use chunkify.open(path)."
        )
    return open(store)


def as_view(store: Store | str | os.PathLike[str]) -> View:
    """Return the internal `View` of a user's store, or of its path."""
    return as_store(store)._view


class Store(Mapping[str, Case]):
    """A read-only mapping of names to cases. Get one from `chunkify.open` or `chunkify.convert`.

    Example:
        >>> store = chunkify.open("ct.zarr")
        >>> len(store), store.fields, store["ct_0"].shape
        (4, ('image', 'label'), (24, 32, 32))
    """

    def __init__(self, view: View) -> None:
        self._view, self._index = view, view.index

    @property
    def path(self) -> str:
        """The absolute path, or the URL."""
        return self._index.storage.address()

    @property
    def patch(self) -> Patch:
        """The window size that the store was laid out for. None stands for a whole axis."""
        return self._index.schema.patch

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the images, the labels and the targets, in that order."""
        return tuple(spec.name for spec in self._index.schema.fields)

    @property
    def classes(self) -> dict[int, str]:
        """The first label's classes in the whole store, with their names if they have any."""
        labels = self._index.schema.labels
        return self._index.classes(labels[0]) if labels else {}

    @property
    def keypoints(self) -> tuple[str, ...]:
        """The keypoints' names, in order. An unnamed keypoint is called by its position."""
        return self._index.schema.keypoints

    @property
    def regions(self) -> dict[str, tuple[int, ...]]:
        """The regions that an nnU-Net data set names, each with its classes, for `regions=`."""
        return dict(self._index.history.spec.regions)

    def __len__(self) -> int:
        return len(self._view.cases)

    def __iter__(self) -> Iterator[str]:
        return iter(self._view.names)

    def __contains__(self, name: object) -> bool:
        number = self._index.numbers.get(name) if isinstance(name, str) else None
        return number is not None and bool(self._view.contains[number])

    def __getitem__(self, name: str) -> Case:
        return Case(self._index, self._view.number_of(name))

    def select(self, names: str | Iterable[str] | None = None, **attrs: Any) -> Store:
        """Return a view of some of the cases.

        Args:
            names: One case or several, in the order that the view will have.
            attrs: For each attr, the value that a case must have, or a list of such values.

        Example:
            >>> list(chunkify.open("ct.zarr").select(site="north"))
            ['ct_0', 'ct_2']
        """
        cases = self._view.cases
        if names is not None:
            is_single = isinstance(names, str | Case) or not np.iterable(names)
            given = list(cast(Iterable[Any], [names] if is_single else names))
            if any(isinstance(name, Case) for name in given):
                raise UsageError("select takes the names of cases. Give it case.name.")
            cases = np.array(list(map(self._view.number_of, dict.fromkeys(given))), np.int64)
        for key, wanted in attrs.items():
            several = isinstance(wanted, Iterable) and not isinstance(wanted, str)
            accepted = list(wanted) if several else [wanted]
            values = self._index.attr_values(cases, key)
            words = set(map(str, accepted))
            numbers = {value for value in accepted if isinstance(value, Real | np.bool_)}
            keep = [value in numbers or str(value) in words for value in values]
            if not any(keep):
                hint = suggestion(wanted, sorted(set(map(str, values))))
                raise NotFoundError(f"No case of {self.path} has {key}={wanted!r}. {hint}")
            cases = cases[keep]
        return Store(self._view.with_cases(cases))

    def split(
        self,
        *shares: float,
        seed: int = 0,
        group: str | None = None,
        blocks: int | Sequence[int] | None = None,
    ) -> tuple[Store, ...]:
        """Split the store, and return one view for each share.

        A case's side depends only on the seed and its name, so it stays there when cases are
        added, and the shares are approximate. The cases of a DICOM patient, and maps that
        overlap, stay together. All the views are normalised by the first one's statistics.

        Args:
            shares: Two or more fractions, which add up to 1.
            seed: Another seed gives another split.
            group: An attr, such as a site, whose cases stay together. With `"case"`, even the
                cases of one patient or one area may be separated.
            blocks: Cut every case into blocks of this size, and share those instead. A view's
                windows stay inside its own blocks. Georeferenced cases that overlap share their
                blocks on the ground.

        Example:
            >>> train, val = chunkify.open("ct.zarr").split(0.5, 0.5, seed=0)
            >>> len(train) + len(val)
            4
        """
        bounds = split_bounds(shares)
        _check_seed(seed)
        if blocks is None:
            return tuple(map(Store, split_cases(self._view, bounds, int(seed), group)))
        if group or self._view.blocks:
            raise UsageError("Split by blocks once, with all the shares, and without group=.")
        size = parse_extent(blocks, "blocks", self._index.ndim)
        return tuple(map(Store, split_blocks(self._view, bounds, seed, size)))

    def folds(
        self,
        count: int | None = None,
        *,
        seed: int = 0,
        group: str | None = None,
        stratify: str | None = None,
        by: str | None = None,
        blocks: int | Sequence[int] | None = None,
    ) -> list[tuple[Store, Store]]:
        """Return a training and a validation view for each fold. Each case is validated once.

        The folds are as equal as they can be, so adding cases can move the others between folds.

        Args:
            count: The number of folds. By default, 5.
            seed: Another seed gives other folds.
            group: An attr, such as a site, whose cases stay together. With `"case"`, even the
                cases of one patient or one area may be separated.
            stratify: An attr, such as a grade, whose values are spread evenly over the folds.
            by: An attr that already gives each case's fold, instead of `count`, `group` and
                `stratify`. For an nnU-Net data set, `"fold"` gives exactly the splits of its
                `splits_final.json`.
            blocks: Cut every case into blocks of this size, as `split` does, and validate on each
                block once.

        Example:
            >>> [(len(train), len(val)) for train, val in chunkify.open("ct.zarr").folds(2)]
            [(2, 2), (2, 2)]
        """
        view = self._view
        if by and (count is not None or group or stratify):
            raise UsageError("by= gives the folds, so it goes with no count, group or stratify.")
        count = 5 if count is None else count
        if not isinstance(count, int | np.integer) or count < 2:
            raise UsageError(f"count cannot be {count!r}. Give a whole number from 2.")
        _check_seed(seed)
        if blocks is not None:
            if by or group or stratify or view.blocks:
                raise UsageError("Cut into blocks once, and without by=, group= or stratify=.")
            size = parse_extent(blocks, "blocks", self._index.ndim)
            return [(Store(a), Store(b)) for a, b in fold_blocks(view, int(count), seed, size)]
        if by:
            folds = given_folds(view, by)
        else:
            folds = holding_out(deal_folds(view, count, int(seed), group, stratify))
        parts = ([(view.cases[chosen], view.blocks) for chosen in fold] for fold in folds)
        sides = (view.sides(part, view.depth + 1) for part in parts)
        return [(Store(train), Store(val)) for train, val in sides]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._view,)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Store)
            and self._index.revision == other._index.revision
            and self._view.blocks == other._view.blocks
            and np.array_equal(self._view.cases, other._view.cases)
        )

    def __hash__(self) -> int:
        return hash((self._index.revision, len(self)))

    def __repr__(self) -> str:
        return repr(self._view)


def _check_seed(seed: object) -> None:
    if not isinstance(seed, int | np.integer):
        raise UsageError(f"seed cannot be {seed!r}. Give a whole number.")
