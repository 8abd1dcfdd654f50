"""Read each case's keypoints, and bring them to the grid that it is stored on."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.find.findings import Findings
from chunkify.conversion.find.manifests import cases_named
from chunkify.conversion.options.declarations import Recipe
from chunkify.conversion.scopes import for_field
from chunkify.errors import SourceError, UsageError, counted, listing
from chunkify.files.text import read_text
from chunkify.geometry.boxes import format_shape
from chunkify.geometry.crs import reproject_points, same_crs
from chunkify.geometry.grids import Grid
from chunkify.sources.keypoints import Keypoints, from_table, keypoint_table, read_keypoints
from chunkify.store.format.index import Index

MAX_KEYPOINTS = 10_000
_FITTING = {"xyz": ("xy", "matlab", "index", "world"), "index": ("xy", "matlab", "index")}


def with_keypoints(
    cases: Sequence[CasePlan],
    own_grids: Mapping[str, Grid],
    found: Findings,
    recipe: Recipe,
    base: Index | None,
) -> tuple[list[CasePlan], tuple[str, ...]]:
    """The cases with their keypoints, and the names of all. `own_grids` are the first files'."""
    known = base.schema.keypoints if base else ()
    if not recipe.keypoints:
        if base and known:
            raise UsageError(
                f"{base.storage.url} has keypoints. Give --keypoints as before, or --overwrite."
            )
        return list(cases), ()
    shared = _from_shared_table(found, recipe)
    placed: dict[str, dict[str, np.ndarray]] = {}
    outside = []
    for case in cases:
        try:
            given = _read(case, shared, found, recipe)
            indexes = _as_indexes(given, own_grids[case.name], recipe.keypoint_coords)
            moved = _moved(indexes, own_grids[case.name], case.grid)
            placed[case.name] = dict(zip(_names(given), moved, strict=True))
        except SourceError as error:
            found.problems.append((case.name, str(error)))
            continue
        if (
            recipe.keypoint_coords == "world"
            and case.grid.kind == "volume"
            and given.order != "LPS"
        ):
            found.notes.append("The keypoints are read as LPS. If they are RAS, negate x and y.")
        is_out = ((indexes < -1) | (indexes > own_grids[case.name].shape)).any(axis=1)
        if 2 * is_out.sum() > np.isfinite(indexes).all(axis=1).sum():
            outside.append(case.name)
    names = tuple(dict.fromkeys([*known, *(name for own in placed.values() for name in own)]))
    _check(names, placed, outside, found)
    completed = []
    for case in cases:
        absent = np.full(case.grid.ndim, np.nan)
        rows = [placed.get(case.name, {}).get(name, absent) for name in names]
        completed.append(replace(case, keypoints=np.reshape(rows, (-1, case.grid.ndim))))
    return completed, names


def _from_shared_table(found: Findings, recipe: Recipe) -> dict[str, Keypoints] | None:
    """One table for all cases says in a column whose each point is."""
    paths = set(found.keypoint_files.values())
    if len(paths) != 1 or "{case}" in str(recipe.keypoints):
        return None
    [path], is_alone = paths, len(found.cases) == 1
    is_table = path.lower().endswith((".csv", ".tsv", ".txt"))
    if is_alone and not (is_table and re.search(r"(?i)\bcase\b", read_text(path, lambda _: None))):
        return None
    if not is_table:
        raise UsageError(
            f"{path} would be the keypoints of every case. Put {{case}} in --keypoints, or give "
            "one CSV table with a column 'case'."
        )
    table = keypoint_table(path, found.notes.append)
    column = "case" if table.find("case") else recipe.case_column or "case"
    everything = from_table(table)
    rows: dict[str | None, list[int]] = {}
    for row, case in enumerate(cases_named(found, table.text(column))):
        rows.setdefault(case, []).append(row)
    return {case: everything.some(own) for case, own in rows.items() if case is not None}


def _read(
    case: CasePlan, shared: Mapping[str, Keypoints] | None, found: Findings, recipe: Recipe
) -> Keypoints:
    path = found.keypoint_files[case.name]
    if shared is None:
        names = for_field(recipe.settings.array, "keypoints", [*found.roles, "keypoints"])
        return read_keypoints(path, case.grid.ndim, ",".join(names) or None, found.notes.append)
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
    """In array order, on the grid of the case's first file."""
    points = given.points if given.points.size else np.empty((0, grid.ndim))
    if points.ndim != 2 or points.shape[1] != grid.ndim or np.isinf(points).any():
        raise SourceError(
            f"{given.path} has {format_shape(points.shape)} numbers, and its case has {grid.ndim} "
            f"axes. Give each point {counted(grid.ndim, 'finite number')}."
        )
    points = np.where(np.isnan(points).any(axis=1, keepdims=True), np.nan, points)
    coords = _checked_coords(given, grid, coords) if len(points) else "index"
    if coords == "world":
        return grid.to_indexes(points)
    in_array_order = points if coords == "index" and not given.order else points[:, ::-1]
    return in_array_order - 1 if coords == "matlab" else in_array_order


def _checked_coords(given: Keypoints, grid: Grid, coords: str | None) -> str:
    if given.order is not None and coords not in (None, *_FITTING.get(given.order, ("world",))):
        raise SourceError(
            f"{given.path} does not hold {coords} coordinates. Drop --keypoint-coords."
        )
    is_plain = given.order == "index" or (given.order == "xyz" and not grid.has_spacing)
    coords = coords or ("world" if given.order == "LPS" else "xy" if is_plain else None)
    if coords is None:
        raise UsageError(
            f"{given.path} does not say how its coordinates count. Add --keypoint-coords: xy for "
            "x first and from 0, matlab for x first and from 1, index for array order, or world. "
            "For volumes that is LPS: negate x and y of RAS points, such as nibabel's."
        )
    if coords == "world" and not grid.has_spacing:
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


def _check(
    names: Sequence[str],
    placed: Mapping[str, Mapping[str, np.ndarray]],
    outside: list[str],
    found: Findings,
) -> None:
    if placed and not 0 < len(names) <= MAX_KEYPOINTS:
        raise UsageError(
            f"The cases have {len(names):,} different keypoints, and need 1 to {MAX_KEYPOINTS:,}. "
            "Check --keypoints, and give a keypoint the same name in every case."
        )
    if short := [case for case, own in placed.items() if len(own) < len(names)]:
        lacking = [name for name in names if name not in placed[short[0]]]
        found.warnings.append(
            f"Some keypoints are absent from {listing(short, 3)}: {short[0]} lacks "
            f"{listing(lacking, 4)}. They are matched by name, or else by position, and are NaN "
            "where absent."
        )
    if outside:
        found.warnings.append(
            f"Most keypoints of {listing(outside, 3)} lie outside the image. Check "
            "--keypoint-coords."
        )
