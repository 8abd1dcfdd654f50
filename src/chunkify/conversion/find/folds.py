"""nnU-Net's `splits_final.json`, or the splits of MONAI's data list, as attrs of the cases."""

import os
from collections.abc import Mapping, Set

from chunkify.conversion.find.findings import Search
from chunkify.conversion.find.patterns import composed, natural
from chunkify.errors import SourceError, listing
from chunkify.files import access
from chunkify.files.text import read_json
from chunkify.files.urls import join
from chunkify.store.splits import BOTH, FOLD, LEFT_OUT, SIDES, TRAINED, VALIDATED

_SPLITS = "splits_final.json"
_PREPROCESSED = "nnUNet_preprocessed"
_LETTERS = {
    (True, False): TRAINED,
    (False, True): VALIDATED,
    (True, True): BOTH,
    (False, False): LEFT_OUT,
}


def add_folds(
    search: Search, dataset: str, listed_folds: Mapping[str, object], validation: Set[str]
) -> None:
    """Give each case its fold and, unless the splits are a plain cross-validation, its sides.

    The sides have a letter for each split, which says whether it trains or validates on the case.
    A data list's `validation` cases are one split, or lie outside all of its folds.
    """
    training = search.cases.keys() - validation
    values = sorted(set(listed_folds.values()), key=lambda value: natural(str(value)))
    held_out = [{case for case in training if listed_folds.get(case) == value} for value in values]
    splits = [(training - val, val) for val in held_out or [set(validation)] if val]
    path = dataset if splits else _splits_file(os.path.dirname(dataset))
    if path and not splits:
        splits = _read_splits(path, search)
    if not splits:
        return
    sides = {
        case: "".join(_LETTERS[case in train, case in val] for train, val in splits)
        for case in search.cases
    }
    if leaked := [case for case, letters in sides.items() if BOTH in letters]:
        search.warn(f"A split of {path} both trains and validates on {listing(leaked, 3)}.")
    plain = {
        TRAINED * number + VALIDATED + TRAINED * (len(splits) - number - 1)
        for number in range(len(splits))
    }
    is_cross_validation = len(splits) > 1 and set(sides.values()) == plain
    for case, letters in sides.items():
        folds = [number for number, (_, val) in enumerate(splits) if case in val]
        search.attrs[case] = {FOLD: folds[0]} if len(folds) == 1 else {}
        if not is_cross_validation:
            search.attrs[case][SIDES] = letters
        if validation:
            search.attrs[case]["split"] = "validation" if case in validation else "training"
    search.note(f"The attr {FOLD} is from {path}.")


def _splits_file(folder: str) -> str | None:
    """Find the file beside the data set, or among its preprocessed data, where nnU-Net puts it."""
    beside = join(os.path.dirname(os.path.dirname(folder)), _PREPROCESSED)
    roots = filter(None, (os.environ.get(_PREPROCESSED), beside))
    places = [folder, *(join(root, os.path.basename(folder)) for root in roots)]
    return next(filter(access.may_exist, (join(place, _SPLITS) for place in places)), None)


def _read_splits(path: str, search: Search) -> list[tuple[set[str], set[str]]]:
    splits = []
    try:
        for split in read_json(path, search.note):
            val = set(map(composed, split["val"]))
            splits.append((set(map(composed, split.get("train", search.cases.keys() - val))), val))
    except (KeyError, TypeError):
        raise SourceError(f"{path} is no list of splits with a 'val' each. Correct it.") from None
    return splits
