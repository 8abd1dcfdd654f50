"""The cases of a `dataset.json`: nnU-Net's, the Decathlon's, or one of MONAI's data lists."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from chunkify.conversion.find.findings import Search
from chunkify.conversion.find.folds import add_folds
from chunkify.conversion.find.manifests import names_from
from chunkify.conversion.find.patterns import composed, natural, visible
from chunkify.errors import SourceError, counted, shown
from chunkify.files import access
from chunkify.files.text import read_json
from chunkify.files.urls import is_http, join
from chunkify.sources.readers import stem


@dataclass(frozen=True)
class DataSet:
    """What a `dataset.json` says."""

    path: str
    cases: dict[str, tuple[list[str], str]]
    """Each case's images and label."""
    stated_count: object
    """The number of cases that it states, as `numTraining`."""
    notes: list[str]
    channels: tuple[str, ...]
    classes: dict[int, str]
    ignored: int | None = None
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    region_classes: dict[str, int] = field(default_factory=dict)
    """The class that each region is painted with."""
    folds: dict[str, object] = field(default_factory=dict)
    """The fold of each training case, if a data list gives them."""
    validation: frozenset[str] = frozenset()


def read_dataset(path: str) -> DataSet:
    notes: list[str] = []
    described = read_json(path, notes.append)
    folder = os.path.dirname(path)
    try:
        is_list = "training" in described  # MONAI's lists need not name channels or classes.
        has_channels = not is_list or described.keys() & {"channel_names", "modality"}
        channels = tuple(_channel_names(described)) if has_channels else ()
        classes = _classes(described.get("labels", {}) if is_list else described["labels"])
        painted = map(int, described.get("regions_class_order") or ())
        classes["region_classes"] = dict(zip(classes.get("regions", ()), painted, strict=False))
        listed = _data_list(described, folder)
        cases = {name: _files(entry, folder, len(channels)) for name, entry in listed.items()}
        for case, entry in described.get("dataset", {}).items():
            cases[case] = [_path(folder, p) for p in entry["images"]], _path(folder, entry["label"])
        cases = cases or _cases_by_name(described, folder)
        folds = {name: entry["fold"] for name, entry in listed.items() if "fold" in entry}
        validation = frozenset(list(listed)[len(described.get("training", ())) :])
        if not all(isinstance(fold, int | str) for fold in folds.values()):
            raise ValueError("a fold must be a whole number")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        lack = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise SourceError(
            f"{path} is no dataset.json of nnU-Net, the Decathlon or MONAI: {lack}. Correct it, "
            "or give the files with --image and --label."
        ) from None
    if not cases:
        raise SourceError(f"{path} has no cases in {folder}/imagesTr. Check its file_ending.")
    cases = {composed(case): cases[case] for case in sorted(cases, key=natural)}
    stated_count = described.get("numTraining", len(cases) - len(validation))
    return DataSet(
        path, cases, stated_count, notes, channels, folds=folds, validation=validation, **classes
    )


def from_dataset(search: Search, dataset: DataSet) -> None:
    folder = os.path.dirname(dataset.path)
    count = len(dataset.cases) - len(dataset.validation)
    search.are_named = True
    for text in dataset.notes:
        search.note(text)
    for case, (images, label) in dataset.cases.items():
        for number, image in enumerate(images):
            search.add(case, "image", f"{number:04}" if len(images) > 1 else "", image)
        search.add(case, "label", "", label)
    if str(dataset.stated_count) not in (str(count), str(len(dataset.cases))):
        text = (
            f"numTraining is {dataset.stated_count} in {dataset.path}, and {count:,} cases were "
            "found. Check that the data set is whole, and correct the number."
        )
        search.question(None, text, "case-count")
    if not is_http(folder) and (tests := visible(join(folder, "imagesTs"))):
        search.note(f"Passed over {counted(len(tests), 'file')} in imagesTs, which have no labels.")
    add_folds(search, dataset.path, dataset.folds, dataset.validation)


def _channel_names(described: dict[str, Any]) -> list[str]:
    """Return unique channel names. nnU-Net names channels by normalisation, so they may repeat."""
    given = (
        described.get("channel_names") or described.get("modality") or described["channel_names"]
    )
    names = [str(given[key]).strip() for key in sorted(given, key=int)]
    if sorted(map(int, given)) != list(range(len(names))) or not all(given.values()):
        raise ValueError("its channels must count from 0, and have a name each")
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}_{at}" for at, name in enumerate(names)]


def _classes(labels: dict[str, Any]) -> dict[str, Any]:
    """Read the Decathlon's numbers with names, or nnU-Net's names with numbers or lists."""
    if all(key.isdecimal() and isinstance(name, str) for key, name in labels.items()):
        return {"classes": {int(key): name for key, name in labels.items()}}
    numbers = {
        name: tuple(sorted(set(map(int, given if isinstance(given, list) else [given]))))
        for name, given in labels.items()
    }
    [ignored] = numbers.pop("ignore", [None])
    classes = {members[0]: name for name, members in numbers.items() if len(members) == 1}
    regions = {name: members for name, members in numbers.items() if members != (0,)}
    has_regions = any(len(members) > 1 for members in numbers.values())
    return {"classes": classes, "ignored": ignored, "regions": regions if has_regions else {}}


def _path(folder: str, text: object) -> str:
    if not isinstance(text, str):
        raise ValueError(f"it has {shown(text)} in place of a file's path")
    return join(folder, os.path.expandvars(text.replace("\\", "/")))


def _data_list(described: dict[str, Any], folder: str) -> dict[str, dict[str, Any]]:
    """Return the entries for training and then for validation, by the names of their cases."""
    entries = [*described.get("training", ()), *described.get("validation", ())]
    if not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("each of its cases needs an image and a label")
    paths = []
    for entry in entries:
        images = [_path(folder, text) for text in _listed(entry["image"])]
        shared = os.path.commonprefix(images)  # noqa: RUF071 (As in `case_t1`, `case_t2`.)
        paths.append(
            images[0] if len(images) == 1 else re.sub(r"[_.-][^_./-]*$|/[^_./-]*$", "", shared)
        )
    names = list(map(composed, names_from(paths)))
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"it lists two images that are called {repeated[0]}")
    return dict(zip(names, entries, strict=True))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _files(entry: dict[str, Any], folder: str, channels: int) -> tuple[list[str], str]:
    images = [_path(folder, text) for text in _listed(entry["image"])]
    # nnU-Net's first version lists one name, and has a numbered file for each channel.
    name = os.path.basename(images[0])
    ending = name.removeprefix(stem(name))
    by_channel = [f"{images[0].removesuffix(ending)}_{n:04}{ending}" for n in range(channels)]
    has_channel_files = (
        by_channel and not access.may_exist(images[0]) and access.may_exist(by_channel[0])
    )
    return by_channel if has_channel_files else images, _path(folder, entry["label"])


def _cases_by_name(described: dict[str, Any], folder: str) -> dict[str, tuple[list[str], str]]:
    """Find cases by their file names. A colour picture is one file with all the channels."""
    ending = str(described["file_ending"])
    images = join(folder, "imagesTr")
    names = (re.fullmatch(rf"(.+)_(\d{{4}}){re.escape(ending)}", name) for name in visible(images))
    files = [(match[1], int(match[2])) for match in names if match]
    count = max((number + 1 for _, number in files), default=0)
    labels = join(folder, "labelsTr")
    labelled = (name.removesuffix(ending) for name in visible(labels) if name.endswith(ending))
    return {
        case: (
            [join(images, f"{case}_{number:04}{ending}") for number in range(count)],
            join(labels, case + ending),
        )
        for case in {*(case for case, _ in files), *labelled}
        if files
    }
