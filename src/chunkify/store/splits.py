"""Split a view into sides or folds, by its cases or by blocks of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from chunkify.errors import UsageError, counted, warn
from chunkify.geometry.boxes import Patch
from chunkify.numeric.digests import digest
from chunkify.numeric.grouping import linked_groups, links_by
from chunkify.store.kinship import same_ground, same_patient
from chunkify.store.view import Blocks, View

_EACH_CASE = "case"
_MOST_DEALS = 1000
FOLD, SIDES = "fold", "fold_sides"
"""The attrs that hold nnU-Net's splits."""
TRAINED, VALIDATED, BOTH, LEFT_OUT = "t", "v", "b", "-"
"""A case's `SIDES` attr has one of these letters for each split."""
_Folds = list[tuple[np.ndarray, np.ndarray]]
"""For each fold, which of a view's cases it trains on, and which it validates on."""


def split_bounds(shares: Sequence[float]) -> tuple[float, ...]:
    """Check the shares, and return the boundaries between them, from 0 to 1."""
    positive = all(isinstance(share, float) and share > 0 for share in shares)
    if len(shares) < 2 or not positive or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise UsageError(f"Cannot split by {shares}. Give shares that add up to 1: 0.8, 0.2.")
    return (0.0, *itertools.accumulate(shares[:-1]), 1.0)


def split_cases(view: View, bounds: Sequence[float], seed: int, group: str | None) -> list[View]:
    """Split a view's cases into sides, by the hash of each one's name or group."""
    keys = _group_keys(view, group)
    count = len(bounds) - 1
    # 13 hexadecimal digits are the 52 bits of a float.
    draws = np.array([int(digest(seed, view.depth, key)[:13], 16) / 16**13 for key in keys])
    leaders = _first_linked_cases(view, keys, group, np.diff(bounds))
    firsts = np.unique(leaders)
    if len(firsts) < count:
        what = counted(len(firsts), "group" if group else "case")
        raise UsageError(f"{count} sides cannot be made of {what}. Split with blocks=.")
    sides = np.searchsorted(bounds, draws, side="right") - 1
    for empty in set(range(count)) - set(sides[firsts].tolist()):
        spare = firsts[np.bincount(sides[firsts])[sides[firsts]] > 1]
        middle = (bounds[empty] + bounds[empty + 1]) / 2
        sides[spare[np.abs(draws[spare] - middle).argmin()]] = empty
    parts = [(view.cases[sides[leaders] == side], view.blocks) for side in range(count)]
    return view.sides(parts, view.depth + 1)


def deal_folds(
    view: View, count: int, seed: int, group: str | None, stratify: str | None
) -> np.ndarray:
    """Return each case's fold.

    Linked cases are dealt as one group only if the plain deal would separate some of them.
    """
    keys = _group_keys(view, group)
    if len(set(keys)) < count:
        what = counted(len(set(keys)), "group" if group else "case")
        raise UsageError(f"{count} folds cannot be made of {what}. Use fewer.")
    kinds = filled_attr(view, stratify) if stratify else [""] * len(keys)
    strata = np.unique(kinds, return_inverse=True)[1]
    folds = _deal_groups(keys, strata, count, (seed, view.depth))
    leaders = _first_linked_cases(view, keys, group, np.full(count, 1 / count))
    if (folds == folds[leaders]).all():
        return folds
    return _deal_groups([keys[leader] for leader in leaders], strata, count, (seed, view.depth))


def _deal_groups(
    keys: list[str], strata: np.ndarray, count: int, salt: tuple[int, int]
) -> np.ndarray:
    """Deal the groups of equal keys, largest first, to the fold where their strata are rarest."""
    members: dict[str, list[int]] = {}
    for at, key in enumerate(keys):
        members.setdefault(key, []).append(at)
    folds = np.empty(len(keys), int)
    counts = np.zeros((count, strata.max() + 1), int)
    for key in sorted(members, key=lambda key: (-len(members[key]), digest(*salt, key))):
        group_strata = strata[members[key]]
        fold = np.lexsort(
            (counts.sum(axis=1), counts[:, group_strata].sum(axis=1), counts.any(axis=1))
        )[0]
        folds[members[key]] = fold
        np.add.at(counts[fold], group_strata, 1)
    return folds


def _group_keys(view: View, group: str | None) -> list[str]:
    """Return each case's value of the attr `group`, or else its name."""
    return filled_attr(view, group) if group and group != _EACH_CASE else view.names


def _first_linked_cases(
    view: View, keys: list[str], group: str | None, shares: np.ndarray
) -> np.ndarray:
    """For each case, return the position in the view of the oldest case that it must stay with.

    Cases are linked by their key, their patient and their ground. If those links leave too little
    to split, only the keys count when `group` is given, and otherwise the split is refused.
    """
    order = np.argsort(view.cases)  # By age, so that new cases follow the old ones.

    def linked(*links: Iterable[tuple[int, int]]) -> np.ndarray:
        by_key = links_by((keys[at],) for at in order.tolist())
        return order[linked_groups(len(keys), itertools.chain(by_key, *links))][np.argsort(order)]

    by_key_alone = linked()
    if group == _EACH_CASE:
        return by_key_alone
    unmatched = [case for case in view.cases.tolist() if view.index.provenance(case).is_unmatched]
    if unmatched and not group:
        raise UsageError(
            f"{view.index.describe(unmatched)} came when earlier cases' files could not be read, "
            "so their patients may be the same. Update the store once with all its sources, or "
            f"name the patients' attr with group=; group={_EACH_CASE!r} lets any two cases part."
        )
    ground = list(same_ground(view.index, view.cases[order]))
    leaders = linked(same_patient(view.index, view.cases[order]), ground)
    sizes = np.unique(leaders, return_counts=True)[1]
    is_lopsided = bool(ground) and 1 - sizes.max() / len(keys) < (1 - shares.max()) / 2
    if (leaders == by_key_alone).all() or not (len(sizes) < len(shares) or is_lopsided):
        return leaders
    if group:
        return by_key_alone
    cause = "overlap on the ground" if ground else "are of the same patients"
    fix = "Split with blocks=, or" if ground else "Make fewer parts, or"
    raise UsageError(
        f"So many cases of {view!r} {cause} that they cannot be kept on separate sides. {fix} say "
        f"what may be parted with group=, such as a date, or group={_EACH_CASE!r} for every case."
    )


def holding_out(numbers: np.ndarray) -> _Folds:
    """Return the folds that each validate on the cases with their number, and train on the rest."""
    return [(numbers != fold, numbers == fold) for fold in range(numbers.max() + 1)]


def given_folds(view: View, attr: str) -> _Folds:
    """Return a fold for each of an attr's values, or nnU-Net's splits if they are listed."""
    sides = [view.index.attrs(case).get(SIDES) for case in view.cases.tolist()]
    if attr == FOLD and any(sides):
        splits = itertools.zip_longest(
            *(str(letters or "") for letters in sides), fillvalue=LEFT_OUT
        )
        return [(np.isin(s, [TRAINED, BOTH]), np.isin(s, [VALIDATED, BOTH])) for s in splits]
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
    return holding_out(np.array([numbers.get(value, -1) for value in values]))


def filled_attr(view: View, attr: str) -> list[str]:
    """Return an attr of each case as text. Refuse a case that lacks it."""
    values = view.index.attr_values(view.cases, attr)
    if None in values:
        case = view.index.describe([view.cases[values.index(None)]])
        raise UsageError(f"The {attr} of {case} is empty. Fill it in and convert again.")
    return list(map(str, values))


def split_blocks(view: View, bounds: tuple[float, ...], seed: int, size: Patch) -> list[View]:
    """Split by spatial blocks. Each view has every case; `sampling.blocks` finds its blocks."""
    blocks = _deal_blocks(view, bounds, seed, size)
    ends = itertools.pairwise(bounds)
    parts = [(view.cases, replace(blocks, low=low, high=high)) for low, high in ends]
    return view.sides(parts, view.depth)


def fold_blocks(view: View, count: int, seed: int, size: Patch) -> list[list[View]]:
    """Deal the blocks into folds. Return the training and the validation view of each."""
    dealt = _deal_blocks(view, tuple(n / count for n in range(count + 1)), seed, size)
    cut = 1 - 1 / count
    folds = []
    for fold in range(count):
        blocks = replace(dealt, bounds=(0.0, cut, 1.0), shift=(fold + 1) / count)
        sides = replace(blocks, high=cut), replace(blocks, low=cut)
        folds.append(view.sides([(view.cases, side) for side in sides], view.depth))
    return folds


def _deal_blocks(view: View, bounds: tuple[float, ...], seed: int, size: Patch) -> Blocks:
    """Return the first deal from a seed that leaves no side empty."""
    members = view.member_bits()
    wanted = len(bounds) - 1

    def fills_all(blocks: Blocks) -> bool:
        seen: set[int] = set()
        for name, shape in zip(view.names, view.shapes, strict=True):
            seen.update(np.unique(blocks.sides(name, shape)[1]).tolist())
            if len(seen) == wanted:
                return True
        return False

    seeds = (seed, *(int(seed) + (attempt << 40) for attempt in range(1, _MOST_DEALS)))
    deals = (Blocks(size, other, 0, 1, bounds, members) for other in seeds)
    blocks = next(filter(fills_all, deals), None)
    if blocks is None:
        raise UsageError(f"{view!r} has too few blocks for {wanted} sides. Use smaller blocks=.")
    return blocks
