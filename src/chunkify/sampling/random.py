"""Windows at random positions."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from fractions import Fraction
from numbers import Real

import numpy as np

from chunkify.counters import choose, key_of, uniform
from chunkify.errors import ChunkifyWarning, UsageError, check_choice, listing, shown, suggestion
from chunkify.geometry import Shape
from chunkify.sampling.regions import in_view, region_around, regions_of
from chunkify.sampling.validity import Validity
from chunkify.sampling.windows import (
    BoundWindows,
    Size,
    WindowBatch,
    describe,
    shifted_inside,
    window_size,
)
from chunkify.sizes import MIB
from chunkify.store.format.schema import digest
from chunkify.store.format.statistics import class_positions
from chunkify.store.splits import View, filled_attr
from chunkify.threads import sized_cache

_Draw = Callable[[str], np.ndarray]  # One uniform number for each window, by a stream's name.
POSITIONS_CACHE_BYTES = 256 * MIB
_SAME_CASE, _GUIDED, _ATTEMPTS = 8, 24, 400
"""With `min_valid`: the attempts after which a window may change its case, aims at valid cells,
and is given up."""


@dataclass(frozen=True, repr=False)
class RandomWindows:
    """Windows at random positions, drawn anew in each epoch.

    Args:
        count: The windows in an epoch, over all ranks.
        size: The window. By default, the store's patch.
        foreground: The share of the windows that is centred on a labelled voxel.
        class_weights: The chance of each class for those, by number or name. By default, equal.
        background: The class that is no foreground, or None.
        label: The label for `foreground`. By default, the first.
        min_valid: The least share of a window that must be real data.
        weight: `"equal"` makes the cases equally likely, and `"size"` their voxels.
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
        if not isinstance(weights, Mapping) or (
            weights and not (self.foreground and min(weights.values()) >= 0)
        ):
            raise UsageError(
                "class_weights takes classes to weights of 0 or more, as in {1: 3, 2: 1}, and "
                "needs a share in foreground=."
            )
        check_choice("weight", self.weight, ("equal", "size"))

    def __repr__(self) -> str:
        changed = {k: v for k, v in vars(self).items() if v != getattr(RandomWindows, k, None)}
        return describe(self, **changed)

    def _bind(self, view: View) -> BoundWindows:
        size = window_size(view, self.size)
        weights = sorted((str(name), float(w)) for name, w in (self.class_weights or {}).items())
        on_labels = float(self.foreground), weights, self.background, self.label
        anywhere = float(self.min_valid), self.weight, self.seed, bool(self.fixed)
        identity = digest("random", on_labels, anywhere, *filter(None, [self.balance]))
        return BoundWindows(size, int(self.count), _Sampler(self, view, size).take, identity)


class _Sampler:
    def __init__(self, windows: RandomWindows, view: View, size: Shape) -> None:
        self._windows, self._view, self._size = windows, view, size
        self._index = index = view.index
        self._regions = regions = regions_of(view, size)
        weights = (regions.high - regions.low).prod(axis=1).astype(float)
        if windows.weight == "equal":
            weights /= np.bincount(regions.cases, weights)[regions.cases]
        if windows.balance:
            kinds = np.zeros(len(index), int)
            kinds[view.cases] = np.unique(filled_attr(view, windows.balance), return_inverse=True)[
                1
            ]
            weights /= np.bincount(kinds[regions.cases], weights)[kinds[regions.cases]]
        self._region_sums = np.cumsum(weights)
        self._validity = Validity(index, size, windows.min_valid) if windows.min_valid else None
        self._positions = sized_cache(POSITIONS_CACHE_BYTES, _position_bytes)(self._read_positions)
        if windows.foreground:
            self._weigh_classes(np.bincount(regions.cases, weights, len(index)))

    def take(self, indexes: np.ndarray, seed: int, epoch: int) -> WindowBatch:
        windows = self._windows
        seed = int(windows.seed) if windows.seed is not None else 0 if windows.fixed else seed
        key = key_of(seed, 0 if windows.fixed else epoch)
        labelled = _dealt(key, indexes, windows.foreground, int(windows.count))
        cases = np.empty(len(indexes), np.int64)
        starts = np.empty((len(indexes), len(self._size)), np.int64)
        todo = np.arange(len(indexes))
        for attempt in range(_ATTEMPTS):
            for place, rows in (
                (self._on_label, todo[labelled[todo]]),
                (self._anywhere, todo[~labelled[todo]]),
            ):
                if len(rows):
                    cases[rows], starts[rows] = place(
                        functools.partial(_draw, key, attempt, indexes[rows]), attempt
                    )
            if self._validity is not None:
                good = self._validity.enough(cases[todo], starts[todo])
                todo = todo[~(good & in_view(self._view, cases[todo], starts[todo], self._size))]
            if self._validity is None or not len(todo):
                return WindowBatch(cases, starts)
        raise UsageError(
            f"In {_ATTEMPTS} tries, no window of {self._view!r} had "
            f"min_valid={windows.min_valid}. Lower it, or use a smaller size. Padding does not "
            "count as valid."
        )

    def _anywhere(self, draw: _Draw, attempt: int) -> tuple[np.ndarray, np.ndarray]:
        region = choose(draw("case"), self._region_sums)
        regions = self._regions
        cases, low, high = regions.cases[region], regions.low[region], regions.high[region]
        draws = np.stack([draw(f"axis {axis}") for axis in range(len(self._size))], axis=1)
        starts = low + (draws * (high - low - self._size + 1)).astype(np.int64)
        if self._validity is not None and attempt >= _GUIDED:
            draws = np.column_stack([draw("cell"), draws])
            for case in np.unique(cases).tolist():
                rows = cases == case
                starts[rows] = self._centred(case, self._validity.valid_points(case, draws[rows]))
            return cases, starts
        return cases, shifted_inside(starts, self._size, low, high)

    def _on_label(self, draw: _Draw, attempt: int) -> tuple[np.ndarray, np.ndarray]:
        pairs, draws = choose(draw("case"), self._pair_sums), draw("voxel")
        starts = np.empty((len(pairs), len(self._size)), np.int64)
        cases, numbers = self._pairs["case"][pairs], self._pairs["number"][pairs]

        def place(case: int) -> None:
            for number in np.unique(numbers[cases == case]).tolist():
                rows = (cases == case) & (numbers == number)
                positions = self._positions(case)[number]
                chosen = positions[(draws[rows] * len(positions)).astype(np.int64)]
                starts[rows] = self._centred(case, self._points(case, chosen))

        self._index.map_cases(place, np.unique(cases).tolist())
        return cases, starts

    def _centred(self, case: int, points: np.ndarray) -> np.ndarray:
        (low, high), _ = region_around(self._view, case, points, self._size)
        return shifted_inside(points - np.array(self._size) // 2, self._size, low, high)

    def _points(self, case: int, positions: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(positions, self._index.shapes[case]))

    def _read_positions(self, case: int) -> dict[int, np.ndarray]:
        """Each class's sampled positions in this view of a case."""
        found = {
            n: kept
            for n, (_, kept) in class_positions(self._index.samples(case), self._label).items()
        }
        if self._view.blocks is None:
            return found
        return {
            number: kept[region_around(self._view, case, self._points(case, kept), self._size)[1]]
            for number, kept in found.items()
        }

    def _classes_in(self, case: int) -> set[int]:
        return {number for number, kept in self._positions(case).items() if len(kept)}

    def _weigh_classes(self, case_weights: np.ndarray) -> None:
        """The chance of each (case, class): the class's weight, shared among its cases."""
        windows, index = self._windows, self._index
        labels = {spec.name: spec for spec in index.schema.labels}
        self._label = windows.label or next(iter(labels), "label")
        if self._label not in labels:
            raise UsageError(
                f"foreground= needs the label {self._label!r}, which {self._view!r} lacks. "
                "Convert with --label, or drop foreground=."
            )
        classes = index.classes(labels[self._label])
        weights = dict.fromkeys(classes, 1.0)
        if windows.class_weights:
            weights = {_class_number(name, classes): w for name, w in windows.class_weights.items()}
        elif windows.background is not None:
            named = isinstance(windows.background, str)
            weights.pop(
                _class_number(windows.background, classes) if named else int(windows.background),
                None,
            )
        pairs = index.class_counts(labels[self._label])[["case", "number"]]
        wanted = [number for number, weight in weights.items() if weight > 0]
        pairs = pairs[np.isin(pairs["number"], wanted) & (case_weights[pairs["case"]] > 0)]
        if self._view.blocks is not None:
            cases = np.unique(pairs["case"]).tolist()
            present = dict(zip(cases, index.map_cases(self._classes_in, cases), strict=True))
            pairs = pairs[[number in present[case] for case, number in pairs.tolist()]]
        if not len(pairs):  # Every label is empty, so no window can be centred on one.
            warnings.warn(
                f"{self._view!r} has no labelled voxel of the classes "
                f"{listing(wanted) or 'wanted'}, so foreground= has no effect.",
                ChunkifyWarning,
                stacklevel=2,
            )
            self._windows = replace(windows, foreground=0.0, class_weights=None)
            return
        numbers, which = np.unique(pairs["number"], return_inverse=True)
        chances = case_weights[pairs["case"]]
        totals = np.array([weights[n] for n in numbers.tolist()])
        chances *= (totals / np.bincount(which, chances))[which]
        self._pairs, self._pair_sums = pairs, np.cumsum(chances)


def _position_bytes(positions: dict[int, np.ndarray]) -> int:
    return sum(kept.nbytes + 200 for kept in positions.values())  # With each array's own header.


def _dealt(key: int, indexes: np.ndarray, share: float, count: int) -> np.ndarray:
    """Which windows are in a share: one in each run of indexes, so every batch has its part.

    Its place in the run is drawn. Ranks take turns, so a fixed one could always go to one rank.
    """
    most = share > 0.5  # Then it is the others that are dealt.
    rare = Fraction(float(1 - share if most else share)).limit_denominator(100_000)
    if not rare:
        return np.full(len(indexes), most)
    runs = ((indexes + 1) * rare.numerator - 1) // rare.denominator
    low, high = (run * rare.denominator // rare.numerator for run in (runs, runs + 1))
    turns = (uniform(key_of(key, "turn"), runs) * (np.minimum(high, count) - low)).astype(int)
    dealt = indexes == low + turns
    return ~dealt | (runs >= int(count * rare)) if most else dealt  # The share is rounded up.


def _draw(key: int, attempt: int, indexes: np.ndarray, stream: str) -> np.ndarray:
    attempt = 0 if stream == "case" and attempt < _SAME_CASE else attempt
    return uniform(key_of(key, attempt, stream), indexes)


def _class_number(name: int | str, classes: dict[int, str]) -> int:
    numbers = {own: number for number, own in classes.items()} | {str(n): n for n in classes}
    if str(name) not in numbers:
        raise UsageError(f"The label has no class {name!r}. {suggestion(name, numbers)}")
    return numbers[str(name)]
