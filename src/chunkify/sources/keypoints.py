"""Keypoints as their files give them: CSV, JSON, `.npy`, `.mat`, and Slicer's markups."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from chunkify.errors import SourceError, listing, missing_extra, shown, suggestion
from chunkify.files import access
from chunkify.files.tables import MISSING, NUMBER, Table, read_table
from chunkify.files.text import Note, read_json, read_text
from chunkify.sources.failures import blaming

_NAME_KEYS = ("name", "label", "keypoint", "landmark")
_CASE_KEYS = ("filename", "file", "image", "image_id", "image_name", "path")
_AXIS_KEYS = {"xyz": ("x", "y", "z"), "index": ("col", "row", "slice")}
"""The keys that may hold a point, each from the last axis of the array to the first."""
_AXES_ADVICE = "Give each point a row or a record, with its axes named x, y and z, or row and col."
_FLAG_KEYS = ("v", "vis", "visible", "visibility")
_ABSENT = ("0", "0.0", "0,0", "false", "no")
_FCSV_STATUS, _DEFINED = 14, "2"
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label"


class Keypoints(NamedTuple):
    path: str
    points: np.ndarray
    """One a row. NaN marks one that is absent."""
    names: tuple[str, ...] | None = None
    order: str | None = None
    """What the file says of its columns: `xyz`, `index` (also x first), `LPS`, or nothing."""

    def some(self, rows: list[int]) -> "Keypoints":
        names = self.names and tuple(self.names[row] for row in rows)
        return self._replace(points=self.points[rows], names=names)


def read_keypoints(path: str, ndim: int, array: str | None, note: Note) -> Keypoints:
    """Read a file of keypoints. `array` chooses among several in one file."""
    suffix = os.path.splitext(path)[1].lower()
    with blaming(path):
        if suffix in (".csv", ".tsv", ".txt"):
            return _from_text(path, ndim, note)
        if suffix == ".fcsv":
            return _from_fcsv(path, read_text(path, note))
        if suffix == ".json":
            return _from_json(path, read_json(path, note), ndim, array)
        if suffix == ".npy":
            points = np.load(io.BytesIO(access.read_start(path)))
            return Keypoints(path, _as_rows(path, points, ndim))
        if suffix == ".mat":
            return _from_mat(path, ndim, array)
    raise SourceError(
        f"{path} is no format for keypoints. Save them as .csv, .json, .npy or .mat, or as "
        "Slicer's .mrk.json or .fcsv."
    )


def keypoint_table(path: str, note: Note, case_column: str | None = None) -> Table:
    """Read a table whose header names the axes, wherever it stands."""
    text = read_text(path, lambda _: None)
    if is_from_deeplabcut(text):
        return _deeplabcut_table(path, text)
    words = set(re.findall(r"\w+", text.lower()))
    if first := re.search(r'(?im)(?:^|[,;\t])[" ]*([^,;\t"\n]+[_ .-]x)[" \r]*[,;\t]', text):
        table = read_table(path, [first[1]], note)
        if not table.find("x"):
            return _with_a_row_a_point(table, case_column)
    if "x" not in words and not {"row", "col"} <= words:
        raise SourceError(f"{path} does not say which columns are the axes. {_AXES_ADVICE}")
    keys = _AXIS_KEYS["xyz" if "x" in words else "index"]
    is_named = bool(words & {*_NAME_KEYS, "case"})  # Or else an empty row holds a point's place.
    return read_table(path, [key for key in keys[:2] if key in words], note, not is_named)


def _with_a_row_a_point(table: Table, case_column: str | None) -> Table:
    """Reshape a table with a row for each case, and columns such as `nose_x` and `nose_y`."""
    stems = [column[:-1] for column in table.columns if re.fullmatch(r"(?i).+[_ .-]x", column)]
    keys = [
        key for key in ("x", "y", "z", *_FLAG_KEYS) if key in "xy" or table.find(stems[0] + key)
    ]
    is_alone = len(table.rows) == 1 and len(table.columns) == len(stems) * len(keys)
    cases = [""] if is_alone else table.text(column_of_cases(table, case_column))
    columns = {stem[:-1]: [table.text(stem + key) for key in keys] for stem in stems}
    rows = [
        [case, name, *(cells[row] for cells in by_key)]
        for row, case in enumerate(cases)
        for name, by_key in columns.items()
    ]
    lines = [line for line in table.lines for _ in columns]
    return Table(table.path, ["case", "name", *keys], rows, lines)


def column_of_cases(table: Table, given: str | None) -> str:
    """Return the column that says whose points a row has."""
    if column := next(filter(table.find, ("case", *filter(None, [given]), *_CASE_KEYS)), None):
        return column
    raise SourceError(
        f"{table.path} has no column 'case'. Name the one that tells the cases apart with "
        f"--case-column. It has {listing(table.columns)}."
    )


def is_from_deeplabcut(text: str) -> bool:
    return bool(re.match(r'"?scorer"?[,;\t]', text))


def _deeplabcut_table(path: str, text: str) -> Table:
    """Turn DeepLabCut's table, with a row for each picture, into one with a row for each point."""
    separator = re.findall(r"[,;\t]", text)[0]
    rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
    coords_row = next((at for at, row in enumerate(rows) if row[:1] == ["coords"]), None)
    if coords_row is None:
        raise SourceError(f"{path} lacks DeepLabCut's row of coords. Save it again from there.")
    axes = rows[coords_row]
    x_columns = [at for at, axis in enumerate(axes) if axes[at : at + 2] == ["x", "y"]]
    names = {at: "_".join(row[at] for row in rows[1:coords_row]) for at in x_columns}
    cells, lines = [], []
    for line, row in enumerate(rows[coords_row + 1 :], coords_row + 2):
        row = [cell.strip() for cell in row] + [""] * len(axes)
        for at in x_columns if any(row) else ():
            cells.append(["/".join(row[: x_columns[0]]), names[at], row[at], row[at + 1]])
            lines.append(line)
    return Table(path, ["case", "name", "x", "y"], cells, lines)


def from_table(table: Table) -> Keypoints:
    order = "xyz" if table.find("x") else "index"
    axes = [table.numbers(key, may_be_empty=True) for key in _AXIS_KEYS[order] if table.find(key)]
    names = next((tuple(table.text(key)) for key in _NAME_KEYS if table.find(key)), None)
    points = np.transpose(axes)
    for key in filter(table.find, _FLAG_KEYS):
        points[[flag.lower() in _ABSENT for flag in table.text(key)]] = np.nan
    return Keypoints(str(table.path), points, names, order)


def _without_flags(rows: np.ndarray, ndim: int) -> np.ndarray:
    """Apply and drop a last column of COCO's flags, in which 0 marks a point as absent."""
    if rows.ndim != 2 or rows.shape[1] != ndim + 1 or not np.isin(rows[:, -1], (0, 1, 2)).all():
        return rows
    return np.where(rows[:, -1:] == 0, np.nan, rows[:, :-1])


def _from_text(path: str, ndim: int, note: Note) -> Keypoints:
    """Read keypoints from text with a header, or bare numbers as from `np.savetxt` or MATLAB."""
    lines = read_text(path, lambda _: None).splitlines()
    lines = [line.strip(" ") for line in lines if line.strip(" ") and not line.startswith("#")]
    between = r" *; *" if any(";" in line for line in lines) else r" *[,\t] *| +"
    rows = [re.split(between, line) for line in lines]
    if rows[:1] in ([["0", "1"]], [["0", "1", "2"]]):  # As pandas writes an array.
        raise SourceError(
            f"The first line of {path} may be a point, or the numbers of the columns. Begin the "
            "file with a header that names them, such as x,y."
        )
    if all(NUMBER.fullmatch(cell) or cell.lower() in MISSING for row in rows for cell in row):
        numbers = [[_number(cell.replace(",", ".")) for cell in row] for row in rows]
        return Keypoints(path, _without_flags(_numeric(path, numbers), ndim))
    table = keypoint_table(path, note)
    if table.find("case") and len(set(table.text("case"))) > 1:
        raise SourceError(f"{path} has several cases. Name it in --keypoints without {{case}}.")
    return from_table(table)


def _number(cell: str) -> float:
    return np.nan if cell.lower() in MISSING else float(cell)


def _from_fcsv(path: str, text: str) -> Keypoints:
    comments = dict(re.findall(r"^#\s*(\w+)\s*=\s*(.*?)\s*$", text, re.MULTILINE))
    columns = comments.get("columns", _FCSV_COLUMNS).split(",")
    # Slicer may put a row's last two cells on a line of their own.
    text = re.sub(r"\s*[\r\n],(\d,\d)\s*$", r",\1", text, flags=re.MULTILINE)
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    rows, points = [], []
    for cells in csv.reader(lines):
        rows.append(row := dict(zip(columns, cells, strict=False)))
        if not row.keys() >= set("xyz"):
            raise SourceError(f"{path} has a line without a point: {shown(cells)}. Remove it.")
        is_placed = cells[_FCSV_STATUS : _FCSV_STATUS + 1] in ([], [""], [_DEFINED])
        points.append([_number(row[axis]) if is_placed else np.nan for axis in "xyz"])
    system = comments.get("CoordinateSystem", "RAS")  # Older versions wrote only that.
    return _from_slicer(path, points, [row.get("label") or "" for row in rows], system)


def _from_slicer(path: str, points: list[Any], names: list[str], system: str) -> Keypoints:
    signs = {"LPS": 1, "1": 1, "RAS": (-1, -1, 1), "0": (-1, -1, 1)}
    if system not in signs:
        raise SourceError(f"{path} has the coordinate system {system}. Save it in LPS or RAS.")
    lps = _numeric(path, points).reshape(-1, 3) * np.array(signs[system])
    return Keypoints(path, lps, tuple(names) if all(names) else None, "LPS")


def _from_json(path: str, data: Any, ndim: int, array: str | None) -> Keypoints:
    if isinstance(data, Mapping):
        if "markups" in data:
            return _from_markups(path, data["markups"], array)
        if {"x", "y"} <= _with_lower_keys(data).keys():
            return _from_axis_lists(path, _with_lower_keys(data))
        data = {key: value for key, value in data.items() if not isinstance(value, str)}
        if not all(map(_is_point, data.values())):
            lists = {key: value for key, value in data.items() if _holds_points(value)}
            data = _chosen(path, lists, array)
    keys = tuple(data) if isinstance(data, Mapping) else None
    items = [_with_lower_keys(item) for item in (data.values() if keys else data)]
    if any(isinstance(item, Mapping) for item in items):
        return _from_records(path, items, keys)
    listed = [[None] * ndim if item is None else item for item in items]
    if not keys:
        return Keypoints(path, _as_rows(path, listed, ndim))
    return Keypoints(path, _without_flags(_numeric(path, listed), ndim), keys)


def _from_markups(path: str, markups: list[Any], array: str | None) -> Keypoints:
    """Read the control points of one of Slicer's markups."""
    by_name = {markup.get("name", str(n)): markup for n, markup in enumerate(markups)}
    markup = _chosen(path, by_name, array)
    marks = markup.get("controlPoints", [])
    points = [
        mark["position"] if mark.get("positionStatus", "defined") == "defined" else [None] * 3
        for mark in marks
    ]
    names = [mark.get("label", "") for mark in marks]
    return _from_slicer(path, points, names, markup.get("coordinateSystem", "LPS"))


def _from_axis_lists(path: str, data: Mapping[str, Any]) -> Keypoints:
    """Read JSON such as `{"x": [1, 2], "y": [3, 4]}`."""
    columns = _numeric(path, [data[key] for key in _AXIS_KEYS["xyz"] if key in data])
    rows = np.atleast_2d(columns.T)
    for key in data.keys() & set(_FLAG_KEYS):
        rows[[str(flag).lower() in _ABSENT for flag in np.ravel(data[key])]] = np.nan
    return Keypoints(path, rows, None, "xyz")


def _from_records(path: str, items: list[Any], names: tuple[str, ...] | None) -> Keypoints:
    """Read points such as `{"x": 1, "y": 3}`. Without `names`, each may hold its own name."""
    first = next(item for item in items if isinstance(item, Mapping))
    order = "xyz" if "x" in first else "index"
    axes = [key for key in _AXIS_KEYS[order] if key in first]
    if not axes or any(
        item and (not isinstance(item, Mapping) or set(axes) - set(item)) for item in items
    ):
        raise SourceError(f"Some point of {path} lacks an axis. {_AXES_ADVICE}")
    listed = [[item[axis] if _is_present(item) else None for axis in axes] for item in items]
    key = next((key for key in _NAME_KEYS if all(item and key in item for item in items)), None)
    if key and not names:
        names = tuple("" if item[key] is None else str(item[key]).strip() for item in items)
    return Keypoints(path, _numeric(path, listed), names, order)


def _is_present(record: Any) -> bool:
    return bool(record) and not any(str(record.get(key)).lower() in _ABSENT for key in _FLAG_KEYS)


def _with_lower_keys(item: Any) -> Any:
    return {k.lower(): v for k, v in item.items()} if isinstance(item, Mapping) else item


def _is_point(value: Any) -> bool:
    if isinstance(value, Mapping):
        return not isinstance(_with_lower_keys(value).get("x", value.get("col", [])), list)
    numbers = isinstance(value, list) and all(isinstance(n, int | float | None) for n in value)
    return value is None or numbers


def _holds_points(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, Mapping) else value
    return isinstance(items, list) and any(items) and all(map(_is_point, items))


def _from_mat(path: str, ndim: int, array: str | None) -> Keypoints:
    try:
        from scipy.io import loadmat
    except ImportError as error:
        raise missing_extra(f"{path} needs SciPy", "mat") from error
    try:
        variables = dict(
            _variables(loadmat(io.BytesIO(access.read_start(path)), simplify_cells=True))
        )
    except NotImplementedError:
        raise SourceError(f"{path} is of version 7.3. Save it with save(..., '-v7').") from None
    fitting = {name: v for name, v in variables.items() if v.ndim <= 2 and ndim in v.shape}
    if variables and not fitting and not array:
        raise SourceError(
            f"{path} has {listing(variables)}, and none holds points of {ndim} numbers. Save them "
            "as one array, with a point in each row."
        )
    points = _chosen(path, variables if array else fitting, array)
    if points.shape == (ndim, ndim):
        raise SourceError(
            f"{path} has {ndim} x {ndim} numbers, so its rows or its columns may be the points. "
            "Save them as CSV, with one point a row."
        )
    return Keypoints(path, _as_rows(path, points, ndim))


def _variables(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield the numeric arrays, with a struct's as `struct.field`."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _variables(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
            yield prefix + name, value


def _chosen(path: str, choices: Mapping[str, Any], array: str | None) -> Any:
    if array is not None and array in choices:
        return choices[array]
    if array and choices:
        raise SourceError(f"{path} has no {shown(array)}. {suggestion(array, choices)}")
    if len(choices) > 1:
        raise SourceError(f"{path} has {listing(choices)}. Choose the keypoints with --array.")
    if not choices:
        raise SourceError(f"{path} has no list of points. Save one, with a point in each row.")
    return next(iter(choices.values()))


def _numeric(path: str, rows: Any) -> np.ndarray:
    try:
        return np.array(rows, float)
    except (TypeError, ValueError):
        raise SourceError(
            f"The points of {path} are not all lists of equally many numbers. Give each one number "
            "an axis, or null or NaN if it is absent."
        ) from None


def _as_rows(path: str, points: Any, ndim: int) -> np.ndarray:
    """Return one point a row. An array may have a point in each column, or be a single point."""
    rows = _without_flags(np.atleast_2d(np.squeeze(_numeric(path, points))), ndim)
    if not rows.size:
        return np.empty((0, ndim))
    return rows.T if rows.shape[-1] != ndim and len(rows) == ndim else rows
