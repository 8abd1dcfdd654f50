"""The cases of an nnU-Net or Medical Segmentation Decathlon data set, from its `dataset.json`."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from chunkify.conversion.find.findings import Search
from chunkify.conversion.find.folds import add_folds
from chunkify.conversion.find.patterns import composed, natural, visible
from chunkify.errors import SourceError, counted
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
    promised: object
    """Its count of the cases."""
    notes: list[str]
    channels: tuple[str, ...]
    classes: dict[int, str]
    ignored: int | None = None
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    region_classes: dict[str, int] = field(default_factory=dict)
    """The class that each region is painted with."""


def read_dataset(path: str) -> DataSet:
    notes: list[str] = []
    described, folder = read_json(path, notes.append), os.path.dirname(path)
    try:
        channels, classes = tuple(_channel_names(described)), _classes(described["labels"])
        painted = map(int, described.get("regions_class_order") or ())
        classes["region_classes"] = dict(zip(classes.get("regions", ()), painted, strict=False))
        cases = _listed_cases(described, folder) or _cases_by_name(described, folder)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        lack = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise SourceError(
            f"{path} is no dataset.json of nnU-Net or the Decathlon: {lack}. Correct it, or give "
            "the files with --image and --label."
        ) from None
    if not cases:
        raise SourceError(f"{path} has no cases in {folder}/imagesTr. Check its file_ending.")
    cases = {composed(case): cases[case] for case in sorted(cases, key=natural)}
    return DataSet(
        path, cases, described.get("numTraining", len(cases)), notes, channels, **classes
    )


def from_dataset(search: Search, dataset: DataSet) -> None:
    folder, count = os.path.dirname(dataset.path), len(dataset.cases)
    search.are_named = True
    for text in dataset.notes:
        search.note(text)
    for case, (images, label) in dataset.cases.items():
        for number, image in enumerate(images):
            search.add(case, "image", f"{number:04}" if len(images) > 1 else "", image)
        search.add(case, "label", "", label)
    if str(dataset.promised) != str(count):
        text = (
            f"numTraining is {dataset.promised} in {dataset.path}, and {count:,} cases were found. "
            "Check that the data set is whole, and correct the number."
        )
        search.question(None, text, "case-count")
    if not is_http(folder) and (tests := visible(join(folder, "imagesTs"))):
        search.note(f"Passed over {counted(len(tests), 'file')} in imagesTs, which have no labels.")
    add_folds(search, folder)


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


def _listed_cases(described: dict[str, Any], folder: str) -> dict[str, tuple[list[str], str]]:
    def path(text: str) -> str:
        return join(folder, os.path.expandvars(text.replace("\\", "/")))

    cases = {
        case: (list(map(path, entry["images"])), path(entry["label"]))
        for case, entry in described.get("dataset", {}).items()
    }
    for entry in described.get("training", ()):
        image = path(entry["image"])
        name = stem(os.path.basename(image))
        if name in cases:
            raise ValueError(f"it lists two images that are called {name}")
        # nnU-Net's first version lists one file for all the channels that it keeps apart.
        start = image.removesuffix(ending := os.path.basename(image).removeprefix(name))
        apart = [f"{start}_{n:04}{ending}" for n in range(len(_channel_names(described)))]
        is_apart = not access.may_exist(image) and access.may_exist(apart[0])
        cases[name] = apart if is_apart else [image], path(entry["label"])
    return cases


def _cases_by_name(described: dict[str, Any], folder: str) -> dict[str, tuple[list[str], str]]:
    """Find cases by their file names. A colour picture is one file with all the channels."""
    ending, images = str(described["file_ending"]), join(folder, "imagesTr")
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
