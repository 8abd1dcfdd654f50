"""`ListedWindows.from_records`: from crops of source files to windows of stored cases."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from chunkify.errors import UsageError, bullets
from chunkify.geometry.boxes import format_shape
from chunkify.geometry.grids import same_grid
from chunkify.numeric.grouping import rows_by_value
from chunkify.sampling.windows import WindowBatch
from chunkify.store.format.cases import hidden_path
from chunkify.store.format.index import Index

START, _END, _PAD = 0, 1, slice(2, 4)
"""The columns of a record's crop on one axis."""


def parse_records(records: Iterable[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Return each record's image and annotation paths, and the crops as `(records, axes, 4)`."""
    paths = []
    crops: list[np.ndarray] = []
    for number, record in enumerate(records):
        try:
            axes = [axis for axis in "zyx" if f"{axis}_start" in record] or ["z"]
            ends = [(record[f"{axis}_start"], record[f"{axis}_end"]) for axis in axes]
            pad = 0 if record.get("pad") is None else record["pad"]
            crop = np.hstack([ends, np.broadcast_to(pad, (len(axes), 2))])
            paths.append(
                [os.fspath(record["image_path"]), os.fspath(record.get("annot_path") or "")]
            )
            if (crop < 0).any() or (crop % 1).any() or (crops and crop.shape != crops[0].shape):
                raise ValueError(
                    "its ranges and pad must be whole numbers from 0, on the same axes as the "
                    "others"
                )
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"Record {number} cannot be used: {cause}. Correct it.") from None
        crops.append(crop.astype(np.int64))
    if not crops:
        raise UsageError("There are no records. Give at least one.")
    return np.array(paths), np.array(crops)


def windows_of_crops(
    index: Index, paths: np.ndarray, crops: np.ndarray
) -> tuple[WindowBatch, tuple[int, ...]]:
    """Return the windows of parsed records, and the size that they share."""
    pairs, which = np.unique(paths, axis=0, return_inverse=True)
    cases = np.array(_find_cases(index, pairs.tolist()), np.int64)[which.ravel()]
    crops = crops.copy()
    for case, rows in rows_by_value(cases).items():
        if index.provenance(case).regridded:
            crops[rows] = _reoriented(crops[rows], index, case)
    starts, margins = crops[..., START], crops[..., _PAD]
    ends = np.minimum(crops[..., _END], index.shapes[cases])
    sizes = ends - starts + margins.sum(axis=2)
    misfits = (sizes != sizes[0]).any(axis=1) | (ends <= starts).any(axis=1)
    if misfits.any():
        number = int(misfits.argmax())
        raise UsageError(
            f"Record {number} makes a window of {format_shape(sizes[number].tolist())}, and record "
            f"0 one of {format_shape(sizes[0].tolist())}. Each needs a range within its case and a "
            "pad that gives the same size."
        )
    picks = WindowBatch(cases, starts - margins[..., 0], margins=margins if margins.any() else None)
    return picks, tuple(sizes[0].tolist())


def _reoriented(crops: np.ndarray, index: Index, case: int) -> np.ndarray:
    """Convert crops of a case's file to the stored axes, which may be flipped and transposed."""
    grid = index.grid(case)
    file = index.provenance(case).grids.get(index.schema.fields[0].name)
    is_whole = file and not isinstance(index.history.spec.grid.crop, tuple)
    if not (file and is_whole and same_grid(file.turned_to(grid.directions), grid)):
        raise UsageError(
            f"{index.describe([case])} was cropped or resampled, so its file's indexes no longer "
            "apply. Convert it on its own grid."
        )
    turned = np.empty_like(crops)
    for axis, direction in enumerate(grid.directions):
        file_axis = [abs(found) for found in file.directions].index(abs(direction))
        start, end, before, after = crops[:, file_axis].T
        if file.directions[file_axis] != direction:
            length = file.shape[file_axis]
            start, end = length - np.minimum(end, length), length - start
            before, after = after, before
        turned[:, axis] = np.column_stack([start, end, before, after])
    return turned


def _find_cases(index: Index, pairs: list[list[str]]) -> list[int]:
    """The case of each image path and annotation path."""
    by_name: dict[str, list[tuple[str, int]]] = {}
    for case in range(len(index)):
        for path in index.provenance(case).paths:
            by_name.setdefault(os.path.basename(path), []).append((path, case))

    def owners(given: str) -> set[int]:
        path = os.path.normpath(given.replace("\\", "/"))
        known = by_name.get(os.path.basename(path), [])
        for spelling in (os.path.abspath(path), os.path.realpath(path)):
            if hidden := by_name.get(os.path.basename(hidden_path(spelling))):
                return {case for _, case in hidden}
        exact = {
            case for source, case in known if os.path.realpath(source) == os.path.realpath(path)
        }
        return exact or {case for source, case in known if source.endswith(os.sep + path)}

    cases, problems = [], []
    for image, annotation in pairs:
        found = owners(image)
        cases.append(min(found, default=0))
        if len(found) != 1:
            problems.append(
                f"{image} is the source of {len(found)} cases of {index.storage.url}. Give the "
                "path that was converted."
            )
        elif annotation and not found <= owners(annotation):
            problems.append(
                f"{annotation} was not converted with {image}. Convert it as that case's label."
            )
    if problems:
        raise UsageError(bullets(problems))
    return cases
