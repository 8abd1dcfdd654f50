"""`Flip(swap=)`: which keypoints and classes change places in a mirror."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chunkify.augment.pipeline import Pipeline
from chunkify.augment.spatial import Flip
from chunkify.errors import UsageError, listing, shown, suggestion

Names = Mapping[int, str]
"""The keypoints, or one label's classes, by number."""


def swaps_by_key(
    pipeline: Pipeline, fields: Mapping[str, Names], columns: Mapping[str, Names]
) -> dict[str, np.ndarray]:
    """The pairs of stored numbers that a mirror exchanges, for each key that has any.

    `columns` are the keys with one value for each window. A pair of numbers applies to a column
    only if it is given under that column's key.
    """
    known = {**columns, **fields}
    given = [step.swap for step in pipeline if isinstance(step, Flip) and step._swaps]
    if not given:
        return {}
    if any(repr(swap) != repr(given[0]) for swap in given):
        raise UsageError("The Flips differ in swap=. Give each of them the same pairs.")
    by_key: dict[str, list[list[Any]]] = {}
    if isinstance(given[0], Mapping):
        for key, pairs in given[0].items():
            if key not in known:
                hint = suggestion(key, known)
                raise UsageError(f"swap names {shown(key)}, which is no label or keypoints. {hint}")
            by_key[key] = _as_pairs(pairs)
    else:
        for pair in _as_pairs(given[0]):
            is_named = all(isinstance(name, str) for name in pair)
            for key in _keys_for_pair(pair, known if is_named else fields):
                by_key.setdefault(key, []).append(pair)
    return {key: _numbered(key, pairs, known[key]) for key, pairs in by_key.items()}


def numbered_pairs(key: str, pairs: Any, names: Names) -> np.ndarray:
    """Return pairs of names or numbers as numbers."""
    return _numbered(key, _as_pairs(pairs), names)


def exchanged(values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A copy in which each number of a pair has become the other."""
    result = values.copy()
    for first, second in pairs.tolist():
        result[values == first], result[values == second] = second, first
    return result


def _as_pairs(pairs: Any) -> list[list[Any]]:
    table = np.array(pairs, object)
    if table.size and (table.ndim != 2 or table.shape[1] != 2):
        raise UsageError(f"swap cannot be {shown(pairs)}. Give a list of pairs, as in [(1, 2)].")
    return table.tolist()


def _keys_for_pair(pair: list[Any], known: Mapping[str, Names]) -> list[str]:
    """The keys that a pair applies to. Names may fit several keys, but numbers only one."""
    owners = [key for key, names in known.items() if None not in _numbers(pair, names)]
    if not owners:
        choices = "; ".join(f"{key} has {listing(names.values())}" for key, names in known.items())
        raise UsageError(
            f"swap has {tuple(pair)}, which is no pair of keypoints or of a label's classes. Use "
            f"their names or stored numbers: {choices or 'this loader has neither'}."
        )
    if len(owners) > 1 and not all(isinstance(item, str) for item in pair):
        raise UsageError(
            f"swap has {tuple(pair)}, which fits each of {listing(owners)}. Give the pairs by key, "
            f"as in swap={{{owners[0]!r}: [{tuple(pair)}]}}."
        )
    return owners


def _numbered(key: str, pairs: list[list[Any]], names: Names) -> np.ndarray:
    numbers = [number for pair in pairs for number in _numbers(pair, names)]
    if None in numbers or len(set(numbers)) < len(numbers):
        raise UsageError(
            f"swap cannot be {shown(pairs)} for {key}. Name each of these at most once: "
            f"{listing(names.values())}."
        )
    return np.array(numbers, np.int64).reshape(-1, 2)


def _numbers(pair: list[Any], names: Names) -> list[int | None]:
    found: dict[Any, int] = {name: n for n, name in names.items()} | {n: n for n in names}
    return [found.get(item) if isinstance(item, str | int | np.integer) else None for item in pair]
