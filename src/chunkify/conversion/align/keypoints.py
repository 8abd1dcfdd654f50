"""Read each case's keypoints, and bring them to the grid that it is stored on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.diagnostics import Diagnostic, ambiguity, error, note
from chunkify.conversion.find.attrs import cases_named
from chunkify.conversion.find.findings import FoundCase
from chunkify.conversion.inspect.parts import reference_of
from chunkify.conversion.options.request import Request
from chunkify.errors import SourceError, UsageError, counted, listing
from chunkify.files.text import Note, read_text
from chunkify.geometry.boxes import format_shape
from chunkify.geometry.crs import reproject_points, same_crs
from chunkify.geometry.grids import Grid
from chunkify.sources.keypoints import (
    Keypoints,
    column_of_cases,
    from_table,
    is_from_deeplabcut,
    keypoint_table,
    read_keypoints,
)
from chunkify.spec.rules import StoreSpec

_MOST_KEYPOINTS = 10_000
_COORDS_BY_ORDER = {
    "xyz": ("xy", "matlab", "index", "world", "lps", "ras"),
    "index": ("xy", "matlab", "index"),
}
_IN_THE_WORLD = ("world", "lps", "ras")


class Placement(NamedTuple):
    cases: list[CasePlan]
    names: tuple[str, ...]
    diagnostics: list[Diagnostic]


def place_keypoints(
    cases: Sequence[CasePlan],
    found: Mapping[str, FoundCase],
    spec: StoreSpec,
    request: Request,
    known: tuple[str, ...],
) -> Placement:
    """Give each case its keypoints. `known` are the names that the store already has."""
    diagnostics: list[Diagnostic] = []

    def add_note(text: str) -> None:
        diagnostics.append(note(text))

    shared = _from_shared_table(found, request, add_note)
    placed: dict[str, dict[str, np.ndarray]] = {}
    outside = []
    unnamed = []
    for case in cases:
        path = str(found[case.name].keypoints)
        grid = reference_of(case.parts).grid
        try:
            given = _read(case, path, shared, spec, add_note)
            indexes = _as_indexes(given, grid, request.keypoint_coords)
            placed[case.name] = dict(
                zip(_names(given), _moved(indexes, grid, case.grid), strict=True)
            )
        except SourceError as failure:
            diagnostics.append(error(case.name, str(failure)))
            continue
        is_nifti = "qform_code" in reference_of(case.parts).origin.frame
        if request.keypoint_coords == "world" and is_nifti and given.order != "LPS":
            text = (
                f"{path} may be in RAS, as NIfTI is, or in LPS, as ITK gives points. Say which "
                "with --keypoint-coords ras or --keypoint-coords lps."
            )
            diagnostics.append(ambiguity(case.name, text))
        present = indexes[np.isfinite(indexes).all(axis=1)]
        if 2 * (strays := _count_outside(present, grid)) > len(present):
            outside.append(case.name)
            if strays == len(present) or not _count_outside(present[:, ::-1], grid):
                diagnostics.append(_stray(case.name, path))
        if len(indexes) and not given.names:
            unnamed.append(case.name)
    if 2 * len(outside) > len(cases):
        diagnostics += (_stray(case, str(found[case].keypoints)) for case in outside)
    fullest_first = sorted(placed.values(), key=len, reverse=True)
    names = tuple(dict.fromkeys([*known, *(name for points in fullest_first for name in points)]))
    completed = []
    for case in cases:
        absent = np.full(case.grid.ndim, np.nan)
        rows = [placed.get(case.name, {}).get(name, absent) for name in names]
        completed.append(replace(case, keypoints=np.reshape(rows, (-1, case.grid.ndim))))
    return Placement(completed, names, [*diagnostics, *_check_counts(names, placed, unnamed)])


def _count_outside(indexes: np.ndarray, grid: Grid) -> int:
    return int(((indexes < -1) | (indexes > grid.shape)).any(axis=1).sum())


def _stray(case: str, path: str) -> Diagnostic:
    text = f"Most keypoints of {case!r} in {path} lie outside the image. Check --keypoint-coords."
    return ambiguity(case, text, "stray-keypoints")


def _from_shared_table(
    found: Mapping[str, FoundCase], request: Request, add_note: Note
) -> dict[str, Keypoints] | None:
    """Return each case's points if one table has those of all, with a column for the case."""
    paths = {case.keypoints for case in found.values() if case.keypoints}
    if len(paths) != 1 or re.search(r"\{(case|attr:\w+)\}", str(request.keypoints)):
        return None
    [path] = paths
    is_alone = len(found) == 1
    is_table = path.lower().endswith((".csv", ".tsv", ".txt"))
    text = read_text(path, lambda _: None) if is_table else ""
    if is_alone and not (re.search(r"(?i)\bcase\b", text) or is_from_deeplabcut(text)):
        return None
    if not is_table:
        raise UsageError(
            f"{path} would be the keypoints of every case. Put {{case}} in --keypoints, or give "
            "one CSV table with a column 'case'."
        )
    table = keypoint_table(path, add_note, request.case_column)
    column = column_of_cases(table, request.case_column)
    everything = from_table(table)
    rows: dict[str | None, list[int]] = {}
    for row, case in enumerate(cases_named(found, table.text(column))):
        rows.setdefault(case, []).append(row)
    return {case: everything.some(numbers) for case, numbers in rows.items() if case is not None}


def _read(
    case: CasePlan,
    path: str,
    shared: Mapping[str, Keypoints] | None,
    spec: StoreSpec,
    add_note: Note,
) -> Keypoints:
    if shared is None:
        return read_keypoints(path, case.grid.ndim, ",".join(spec.keypoint_array) or None, add_note)
    if case.name not in shared:
        raise SourceError(
            f"{path} has no row for case {case.name!r}. Add one, with empty coordinates if it has "
            "no keypoints, or leave the case out with --skip-bad."
        )
    return shared[case.name]


def _names(given: Keypoints) -> Sequence[str]:
    names = given.names or [str(number) for number in range(len(given.points))]
    if len(set(names)) < len(names) or not all(names):
        raise SourceError(
            f"{given.path} repeats or lacks a name among a case's keypoints ({listing(names)}). "
            "Give each its own, or remove all names to count them by position."
        )
    return names


def _as_indexes(given: Keypoints, grid: Grid, coords: str | None) -> np.ndarray:
    """Return the points in array order, on the grid of the case's first file."""
    points = given.points if given.points.size else np.empty((0, grid.ndim))
    if points.ndim != 2 or points.shape[1] != grid.ndim or np.isinf(points).any():
        raise SourceError(
            f"{given.path} has {format_shape(points.shape)} numbers, and its case has {grid.ndim} "
            f"axes. Give each point {counted(grid.ndim, 'finite number')}."
        )
    points = np.where(np.isnan(points).any(axis=1, keepdims=True), np.nan, points)
    coords = _checked_coords(given, grid, coords) if len(points) else "index"
    if coords == "ras" and given.order != "LPS":  # Slicer's files say which they are in.
        points = points * [-1, -1, 1][: grid.ndim]
    if coords in _IN_THE_WORLD:
        return grid.to_indexes(points)
    in_array_order = points if coords == "index" and not given.order else points[:, ::-1]
    return in_array_order - 1 if coords == "matlab" else in_array_order


def _checked_coords(given: Keypoints, grid: Grid, coords: str | None) -> str:
    if given.order is not None and coords not in (
        None,
        *_COORDS_BY_ORDER.get(given.order, _IN_THE_WORLD),
    ):
        raise SourceError(
            f"{given.path} does not hold {coords} coordinates. Drop --keypoint-coords."
        )
    is_picture = not grid.located and grid.kind != "volume"
    is_plain = given.order == "index" or (given.order == "xyz" and is_picture)
    coords = coords or ("world" if given.order == "LPS" else "xy" if is_plain else None)
    if coords is None:
        raise UsageError(
            f"{given.path} does not say how its coordinates count. Add --keypoint-coords: xy for "
            "x first and from 0, matlab for x first and from 1, index for array order, world for "
            "a map's units, or lps or ras for a patient's millimetres."
        )
    if coords in ("lps", "ras") and grid.kind == "raster":
        raise SourceError(
            f"The case of {given.path} is no volume. Drop --keypoint-coords {coords}."
        )
    if coords in _IN_THE_WORLD and not grid.has_spacing:
        raise SourceError(
            f"The case of {given.path} has no position in the world. Give its keypoints in pixels, "
            "with --keypoint-coords xy."
        )
    return coords


def _moved(indexes: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    if source is target:
        return indexes
    world = source.to_world(indexes)
    if source.crs and target.crs and not same_crs(source.crs, target.crs):
        present = np.isfinite(world).all(axis=1)
        world[present] = reproject_points(world[present], source.crs, target.crs)
    return target.to_indexes(world)


def _check_counts(
    names: Sequence[str],
    placed: Mapping[str, Mapping[str, np.ndarray]],
    unnamed: Sequence[str],
) -> Iterator[Diagnostic]:
    if placed and not 0 < len(names) <= _MOST_KEYPOINTS:
        raise UsageError(
            f"The cases have {len(names):,} different keypoints, and need 1 to "
            f"{_MOST_KEYPOINTS:,}. Check --keypoints, and give a keypoint the same name in every "
            "case."
        )
    for case in (case for case in unnamed if len(placed[case]) < len(names)):
        text = (
            f"{case!r} has {len(placed[case])} keypoints without names, and another case has "
            f"{len(names)}. They would be matched by position, with NaN for the last. Name them, "
            "or leave the cells of absent ones empty."
        )
        yield ambiguity(case, text, "uneven-keypoints")
    if short := [case for case, points in placed.items() if len(points) < len(names)]:
        yield note(f"Some keypoints are absent from {listing(short, 3)}, and are NaN there.")
