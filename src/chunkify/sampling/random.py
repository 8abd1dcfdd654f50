"""Windows at random positions."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from numbers import Real

import numpy as np

from chunkify.errors import UsageError, listing, shown, suggestion, warn
from chunkify.geometry.boxes import Shape
from chunkify.numeric.counters import choose, key_of, uniform
from chunkify.numeric.digests import digest
from chunkify.numeric.grouping import rows_by_value
from chunkify.sampling.dates import validity_for
from chunkify.sampling.foreground import LabelledVoxels
from chunkify.sampling.regions import in_view, region_around, regions_of
from chunkify.sampling.windows import (
    BoundWindows,
    Size,
    WindowBatch,
    describe,
    shifted_inside,
    window_size,
)
from chunkify.store.format.schema import FieldSpec
from chunkify.store.splits import filled_attr
from chunkify.store.view import View

_Draw = Callable[[str], np.ndarray]  # One uniform number for each window, by a stream's name.
_WEIGHTS = ("equal", "size")

# With `min_valid`, a window is drawn again until it has enough data. After so many attempts:
_SAME_CASE = 8  # it may move to another case,
_GUIDED = 24  # it is aimed at cells that have data,
_ATTEMPTS = 400  # and the search fails.


@dataclass(frozen=True, repr=False)
class RandomWindows:
    """Windows at random positions, drawn anew in each epoch.

    Args:
        count: The windows in an epoch, over all ranks.
        size: The window. By default, the store's patch.
        foreground: The share of the windows that is centred on a labelled voxel.
        class_weights: How often such a window is centred on each class, by number or name. By
            default, all classes are equally likely.
        background: The class that does not count as foreground, or None.
        label: The label for `foreground`. By default, the first. With `balance`, each value of
            the attr takes the first label that has foreground in its cases.
        min_valid: The least share of a window that must be real data.
        weight: `"equal"` makes the cases equally likely, and `"size"` their voxels. Any other
            name is an attr that has each case's weight, from 0.
        balance: An attr, such as a species, each of whose values is made equally likely.
        seed: With one, a window depends only on it, the epoch and the window's index.
        fixed: Give the same windows in every epoch.

    Example:
        >>> windows = chunkify.RandomWindows(8, foreground=1.0)
        >>> all(batch["label"].any() for batch in chunkify.Loader("ct.zarr", windows))
        True
    """

    count: int
    _: KW_ONLY
    size: Size = None
    foreground: float = 0.0
    class_weights: Mapping[int | str, float] | None = None
    background: int | str | None = 0
    label: str | None = None
    min_valid: float = 0.0
    weight: str = "equal"
    balance: str | None = None
    seed: int | None = None
    fixed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.count, int | np.integer) or not 1 <= self.count < 2**63:
            raise UsageError(
                f"count cannot be {shown(self.count)}. Give the number of windows an epoch, from 1 "
                "to below 2^63."
            )
        for name in ("foreground", "min_valid"):
            if not isinstance(share := getattr(self, name), Real) or not 0 <= share <= 1:  # type: ignore[operator]
                raise UsageError(f"{name} cannot be {shown(share)}. Give a share from 0 to 1.")
        weights = {} if self.class_weights is None else self.class_weights
        try:
            is_valid = isinstance(weights, Mapping) and min(weights.values(), default=0) >= 0
        except TypeError:
            is_valid = False
        if not is_valid or (weights and not self.foreground):
            raise UsageError(
                "class_weights takes classes to weights of 0 or more, as in {1: 3, 2: 1}, and "
                "needs a share in foreground=."
            )
        if not isinstance(self.weight, str):
            raise UsageError(
                f"weight cannot be {shown(self.weight)}. Give 'equal', 'size', or the name of an "
                "attr that has each case's weight."
            )

    def __repr__(self) -> str:
        changed = {k: v for k, v in vars(self).items() if v != getattr(RandomWindows, k, None)}
        return describe(self, **changed)

    def _bind(self, view: View) -> BoundWindows:
        size = window_size(view, self.size)
        weights = sorted((str(name), float(w)) for name, w in (self.class_weights or {}).items())
        on_labels = float(self.foreground), weights, self.background, self.label
        anywhere = float(self.min_valid), self.weight, self.seed, bool(self.fixed)
        given = None if self.weight in _WEIGHTS else _attr_weights(view, self.weight)
        identity = digest("random", on_labels, anywhere, *filter(None, [self.balance, given]))
        take = _Sampler(self, view, size, given).take
        return BoundWindows(size, int(self.count), take, identity, changes_by_epoch=not self.fixed)


class _WeightedChoice:
    """Draws rows by their weights, each from the group that is asked for."""

    def __init__(self, weights: np.ndarray, groups: np.ndarray) -> None:
        self._rows = np.argsort(groups, kind="stable")
        self._groups = groups[self._rows]
        self._sums = np.concatenate([[0], np.cumsum(weights[self._rows])])

    def draw(self, draws: np.ndarray, groups: np.ndarray) -> np.ndarray:
        first, stop = (np.searchsorted(self._groups, groups, side) for side in ("left", "right"))
        targets = self._sums[first] + draws * (self._sums[stop] - self._sums[first])
        return self._rows[np.minimum(np.searchsorted(self._sums, targets, "right"), stop) - 1]


class _Sampler:
    """Draws the windows. Each one's group (its value of `balance`) is kept across retries."""

    def __init__(
        self, windows: RandomWindows, view: View, size: Shape, case_weights: list[float] | None
    ) -> None:
        self._windows, self._view, self._size = windows, view, size
        self._index = index = view.index
        by_case = np.ones(len(index))
        if case_weights is not None:  # Cases of no weight are left out, so that none can be drawn.
            by_case[view.cases] = np.divide(case_weights, max(case_weights))
            self._view = view = view.with_cases(view.cases[by_case[view.cases] > 0])
        self._regions = regions = regions_of(view, size)
        weights = (regions.high - regions.low).prod(axis=1).astype(float)
        if windows.weight != "size":
            weights /= np.bincount(regions.cases, weights)[regions.cases]
            weights *= by_case[regions.cases]
        self._groups, self._group_names = np.zeros(len(index), int), np.zeros(1)
        if windows.balance:
            values = filled_attr(view, windows.balance)
            self._group_names, self._groups[view.cases] = np.unique(values, return_inverse=True)
        region_groups = self._groups[regions.cases]
        if windows.balance:
            weights /= np.bincount(region_groups, weights)[region_groups]
        self._region_sums = np.cumsum(weights)
        self._among_regions = _WeightedChoice(weights, region_groups)
        self._validity = validity_for(view, size, windows.min_valid) if windows.min_valid else None
        self._voxels: list[LabelledVoxels] = []
        self._label_of_group = np.full(len(self._group_names), -1)
        """A place in `_voxels`, or -1 for a group without foreground."""
        if windows.foreground:
            self._weigh_classes(np.bincount(regions.cases, weights, len(index)))

    def take(self, indexes: np.ndarray, seed: int, epoch: int) -> WindowBatch:
        windows = self._windows
        if windows.fixed:
            seed = epoch = 0
        key = key_of(seed if windows.seed is None else int(windows.seed), epoch)
        first_regions = choose(_draw(key, 0, indexes, "case"), self._region_sums)
        groups = self._groups[self._regions.cases[first_regions]]
        labelled = _is_foreground_window(key, indexes, windows.foreground, int(windows.count))
        labelled &= self._label_of_group[groups] >= 0
        cases = np.empty(len(indexes), np.int64)
        starts = np.empty((len(indexes), len(self._size)), np.int64)
        todo = np.arange(len(indexes))
        for attempt in range(_ATTEMPTS):
            if len(rows := todo[labelled[todo]]):
                draw = functools.partial(_draw, key, attempt, indexes[rows])
                cases[rows], starts[rows] = self._on_label(draw, groups[rows])
            if len(rows := todo[~labelled[todo]]):
                draw = functools.partial(_draw, key, attempt, indexes[rows])
                regions = first_regions[rows]
                if attempt >= _SAME_CASE:
                    regions = self._among_regions.draw(draw("case"), groups[rows])
                cases[rows], starts[rows] = self._anywhere(draw, regions, attempt)
            if self._validity is not None:
                good = self._validity.enough(cases[todo], starts[todo])
                todo = todo[~(good & in_view(self._view, cases[todo], starts[todo], self._size))]
            if self._validity is None or not len(todo):
                return WindowBatch(cases, starts)
        group = f" with {windows.balance}={self._group_names[groups[todo[0]]]}"
        raise UsageError(
            f"In {_ATTEMPTS} tries, no window of {self._view!r}{group if windows.balance else ''} "
            f"had min_valid={windows.min_valid}. Lower it, or use a smaller size. Padding does not "
            "count as valid." + " Each of a sample's dates needs it." * self._index.schema.has_dates
        )

    def _anywhere(
        self, draw: _Draw, region: np.ndarray, attempt: int
    ) -> tuple[np.ndarray, np.ndarray]:
        regions = self._regions
        cases, low, high = regions.cases[region], regions.low[region], regions.high[region]
        draws = np.stack([draw(f"axis {axis}") for axis in range(len(self._size))], axis=1)
        starts = low + (draws * (high - low - self._size + 1)).astype(np.int64)
        if self._validity is not None and attempt >= _GUIDED:
            draws = np.column_stack([draw("cell"), draws])
            for case, rows in rows_by_value(cases).items():
                starts[rows] = self._validity.valid_points(case, draws[rows])
            return cases, self._centred(cases, starts)
        return cases, shifted_inside(starts, self._size, low, high)

    def _on_label(self, draw: _Draw, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        stream = "class" if self._windows.balance else "case"  # "case" chose the group.
        pairs = self._pairs[self._among_pairs.draw(draw(stream), groups)]
        cases = pairs["case"]
        draws = np.column_stack([draw("voxel"), draw("neighbour")])
        points = np.empty((len(pairs), len(self._size)), np.int64)
        for label, rows in rows_by_value(self._label_of_group[groups]).items():
            points[rows] = self._voxels[label].draw(cases[rows], pairs["number"][rows], draws[rows])
        return cases, self._centred(cases, points)

    def _centred(self, cases: np.ndarray, points: np.ndarray) -> np.ndarray:
        low, high = np.zeros_like(points), self._index.shapes[cases]
        if self._view.blocks is not None:
            for case, rows in rows_by_value(cases).items():
                (low[rows], high[rows]), _ = region_around(
                    self._view, case, points[rows], self._size
                )
        return shifted_inside(points - np.array(self._size) // 2, self._size, low, high)

    def _weigh_classes(self, case_weights: np.ndarray) -> None:
        """Set the chance of each (case, class): the class's weight, split among a group's cases."""
        pairs, chances = [], []
        labels = self._labels()
        for label in labels:
            needs_label = (case_weights > 0) & (self._label_of_group[self._groups] < 0)
            if not needs_label.any():
                break
            self._voxels.append(LabelledVoxels(self._view, self._regions, label, self._size))
            weights = self._class_weights(label, labels)
            found = self._pairs_of(label, list(weights), needs_label)
            groups, shares = self._groups[found["case"]], case_weights[found["case"]]
            self._label_of_group[groups] = len(self._voxels) - 1
            kinds = np.column_stack([groups, found["number"]])
            kind = np.unique(kinds, axis=0, return_inverse=True)[1].reshape(-1)
            totals = np.array([weights[number] for number in found["number"].tolist()])
            pairs.append(found)
            chances.append(shares * totals / np.bincount(kind, shares)[kind])
        self._pairs = np.concatenate(pairs)
        self._among_pairs = _WeightedChoice(
            np.concatenate(chances), self._groups[self._pairs["case"]]
        )
        if not len(self._pairs):
            wanted = listing(self._class_weights(labels[0], labels)) or "wanted"
            warn(
                f"{self._view!r} has no labelled voxel of the classes {wanted}, so foreground= has "
                "no effect."
            )

    def _labels(self) -> list[FieldSpec]:
        """The labels that foreground may come from, the preferred one first."""
        windows = self._windows
        labels = list(self._index.schema.labels)
        if windows.label:
            labels = [spec for spec in labels if spec.name == windows.label]
        if not labels:
            raise UsageError(
                f"foreground= needs the label {windows.label or 'label'!r}, which {self._view!r} "
                "lacks. Convert with --label, or drop foreground=."
            )
        return labels if windows.balance else labels[:1]

    def _class_weights(self, label: FieldSpec, labels: list[FieldSpec]) -> dict[int, float]:
        """The weights of a label's foreground classes. Each name must be in one of `labels`."""
        windows = self._windows
        numbers = _numbers_by_name(self._index.classes(label))
        known = [name for spec in labels for name in _numbers_by_name(self._index.classes(spec))]
        background = [windows.background] if isinstance(windows.background, str) else []
        for name in windows.class_weights or background:
            if str(name) not in known:
                raise UsageError(f"The label has no class {name!r}. {suggestion(name, known)}")
        if windows.class_weights:
            given = {str(name): weight for name, weight in windows.class_weights.items()}
            return {numbers[name]: w for name, w in given.items() if w > 0 and name in numbers}
        unwanted = numbers.get(background[0]) if background else windows.background
        return {number: 1.0 for number in numbers.values() if number != unwanted}

    def _pairs_of(self, label: FieldSpec, wanted: list[int], needs_label: np.ndarray) -> np.ndarray:
        """The view's (case, class) pairs of the wanted classes, in the cases that need a label."""
        pairs = self._index.class_counts(label)[["case", "number"]]
        pairs = pairs[np.isin(pairs["number"], wanted) & needs_label[pairs["case"]]]
        if self._view.blocks is None:
            return pairs
        cases = np.unique(pairs["case"]).tolist()
        classes = self._index.map_cases(self._voxels[-1].classes_in, cases)
        present = dict(zip(cases, classes, strict=True))
        return pairs[np.array([number in present[case] for case, number in pairs.tolist()], bool)]


def _attr_weights(view: View, attr: str) -> list[float]:
    rows = list(map(view.index.attrs, view.cases.tolist()))
    if not any(attr in row for row in rows):
        hint = suggestion(attr, {*_WEIGHTS, *(name for row in rows for name in row)})
        raise UsageError(f"weight takes 'equal', 'size' or an attr, and {attr!r} is none. {hint}")
    weights = [row.get(attr) for row in rows]
    for case, weight in zip(view.cases.tolist(), weights, strict=True):
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UsageError(
                f"The {attr} of {view.index.describe([case])} is "
                f"{'empty' if weight is None else shown(weight)}, which is no weight. Give it a "
                "number from 0, and convert again."
            )
    if not any(weights):
        raise UsageError(f"The {attr} of every case of {view!r} is 0. Give some a weight.")
    return np.array(weights, float).tolist()


def _is_foreground_window(key: int, indexes: np.ndarray, share: float, count: int) -> np.ndarray:
    """Which windows are foreground: one in each run of indexes, so every batch gets its share.

    The position within a run is random. Ranks take indexes in turn, so a fixed position could
    always fall to the same rank.
    """
    is_majority = share > 0.5  # Then the other windows are picked instead.
    rare = Fraction(float(1 - share if is_majority else share)).limit_denominator(100_000)
    if not rare:
        return np.full(len(indexes), is_majority)
    runs = ((indexes + 1) * rare.numerator - 1) // rare.denominator
    low, high = (run * rare.denominator // rare.numerator for run in (runs, runs + 1))
    offsets = (uniform(key_of(key, "turn"), runs) * (np.minimum(high, count) - low)).astype(int)
    is_picked = indexes == low + offsets
    if not is_majority:
        return is_picked
    return ~is_picked | (runs >= int(count * rare))  # The share of foreground is rounded up.


def _draw(key: int, attempt: int, indexes: np.ndarray, stream: str) -> np.ndarray:
    attempt = 0 if stream in ("case", "class") and attempt < _SAME_CASE else attempt
    return uniform(key_of(key, attempt, stream), indexes)


def _numbers_by_name(classes: dict[int, str]) -> dict[str, int]:
    return {name: number for number, name in classes.items()} | {str(n): n for n in classes}
