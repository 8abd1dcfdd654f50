"""What a DICOM file, a folder or a tree of folders gives: one series, several, or a label."""

import os
from collections import Counter
from collections.abc import Sequence

from chunkify.errors import SourceError, listing
from chunkify.files import access
from chunkify.sources.failures import NoImageError
from chunkify.sources.formats.dicom.files import DicomFile, files_below, files_in, read_file
from chunkify.sources.formats.dicom.labels import read_contours
from chunkify.sources.formats.dicom.series import series_source
from chunkify.sources.source import Content, MultiCase, Source
from chunkify.sources.stamps import stamps_of
from chunkify.spec.rules import FieldRules


def inspect_dicom(path: str, rules: FieldRules) -> Content:
    """Inspect a file or folder. Subfolders count only for a label, or if it has no images."""
    is_folder = access.is_folder(path)
    files = files_in(path) if is_folder else [read_file(path)]
    if is_folder and (rules.is_label or not any(file.is_image for file in files)):
        files += files_below(path)
    if not files:
        raise SourceError(
            f"{path} is a folder without DICOM files. For its other files, give a pattern such as "
            f"'{os.path.basename(path)}/{{case}}.nii.gz', or '.../{{z}}.png' for one file a slice."
        )
    chosen = [file for file in files if file.matches(rules.series)]
    if rules.is_label and (labels := [file for file in chosen if file.is_label]):
        return read_contours(path, labels, rules)
    images = [file for file in chosen if file.is_image and not (is_folder and file.is_localiser)]
    if not images:
        raise NoImageError(_why_no_image(path, files, rules))
    groups = _by_series(images)
    members = {name: _stamped(series_source(path, group, rules)) for name, group in groups.items()}
    kept = set(images)
    notes = _passed_over(path, [file for file in chosen if file not in kept])
    first_name, first = next(iter(members.items()))
    members[first_name] = first = first.noting(notes=(*first.origin.notes, *notes))
    return MultiCase(path, members) if len(members) > 1 else first


def _stamped(series: Source) -> Source:
    """Stamp a series with its own files, so that it changes only when they do."""
    return series.noting(stamps=stamps_of(series.origin.files))


def _by_series(images: Sequence[DicomFile]) -> dict[str, list[DicomFile]]:
    """Group files by series number. An image without a position (a radiograph) stands alone."""
    groups: dict[tuple[str, str], list[DicomFile]] = {}
    for file in images:
        is_placed = file.tiles or any(
            n in file.tags for n in ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence")
        )
        groups.setdefault((file.series, "" if is_placed else file.path), []).append(file)
    numbers = Counter(group[0].text("SeriesNumber") for group in groups.values())
    names: dict[str, list[DicomFile]] = {}
    for (series, alone), group in groups.items():
        number = group[0].text("SeriesNumber")
        stem = os.path.splitext(os.path.basename(alone))[0]
        name = number if number and numbers[number] == 1 else "_".join(filter(None, (series, stem)))
        names[name if name not in names else f"{name}_{len(names)}"] = group
    return names


def _listed(files: Sequence[DicomFile]) -> str:
    return listing(dict.fromkeys(repr(file.describe()) for file in files))


def _why_no_image(path: str, files: Sequence[DicomFile], rules: FieldRules) -> str:
    if rules.series:
        return f"No series of {path} has {listing(rules.series)}. It holds {_listed(files)}."
    if any(file.is_label for file in files):
        return f"{path} holds a label ({_listed(files)}) and no image. Give it with --label."
    if localisers := [file.path for file in files if file.is_image and file.is_localiser]:
        return f"{path} holds only localisers. To convert one, name its file: {localisers[0]}"
    return f"{path} holds no image, but only {_listed(files)}. Choose another source."


def _passed_over(path: str, others: Sequence[DicomFile]) -> tuple[str, ...]:
    others = [file for file in others if not file.is_label]
    if not others:
        return ()
    return (f"Passed over {_listed(others)} in {path}: no image, or a localiser.",)
