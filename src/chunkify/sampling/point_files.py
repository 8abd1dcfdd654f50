"""Columns of points from a CSV file, a vector file, or a mapping of arrays."""

import functools
import json
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.errors import SourceError, UsageError, suggestion
from chunkify.files.runs import one_run
from chunkify.files.tables import read_table
from chunkify.files.text import given_name, read_text
from chunkify.files.urls import is_url, name_of

COORDINATES = ("x", "y", "z", "plane", "row", "col")


@dataclass(frozen=True)
class PointTable:
    """The columns of points, by role. Messages name a point by `word` and its entry in `rows`."""

    origin: str
    columns: dict[str, Any]
    rows: np.ndarray
    word: str
    crs: Any = None


@one_run()
def read_points(points: Any, roles: dict[str, Any], may_be_blank: bool) -> PointTable:
    """Read a table of points. `roles` maps `x`, `target` and so on to a column name or values.

    With `may_be_blank`, an empty coordinate in a CSV file is NaN, and so lies in no case.
    """
    if not isinstance(points, str | os.PathLike):
        columns = {role: _column(points, given) for role, given in roles.items()}
        if len({len(values) for values in columns.values()}) > 1:
            raise UsageError("The points' columns differ in length. Give one value for each point.")
        count = len(next(iter(columns.values()), ()))
        return PointTable("The points", columns, np.arange(count), "row")
    path = given_name(points)
    for role, name in roles.items():
        if not isinstance(name, str):
            raise UsageError(f"{role} cannot be {name!r}. Name one column of {path}.")
    if path.lower().endswith((".geojson", ".json")):
        return _geojson(path, roles)
    if path.lower().endswith((".gpkg", ".shp", ".fgb")):
        return _vectors(path if is_url(path) else name_of(path, os.getcwd()), roles)
    table = read_table(path, list(roles.values()))
    readers = {"case": table.text, "target": table.values}
    numbers = functools.partial(table.numbers, may_be_empty=may_be_blank)
    columns = {role: readers.get(role, numbers)(name) for role, name in roles.items()}
    return PointTable(path, columns, np.array(table.lines), "line")


def _column(points: Any, given: Any) -> Any:
    if not isinstance(given, str):
        if np.ndim(given) != 1:
            raise UsageError(
                f"A column of the points cannot be {given!r}. Give its name, or a list of values."
            )
        return np.asarray(given)
    if points is None or given not in points:
        hint = suggestion(given, map(str, () if points is None else points))
        raise UsageError(f"The points have no column {given!r}. {hint}")
    return np.asarray(points[given])


def _vectors(path: str, roles: dict[str, Any]) -> PointTable:
    """Read points from a vector file. This needs an extra, so GeoJSON has a separate reader."""
    from chunkify.sources.failures import blaming
    from chunkify.sources.vectors import open_layer, read_columns

    with blaming(path):
        layer = open_layer(path, None)
        names = {role: layer.column(roles[role]) for role in roles.keys() - set(COORDINATES)}
        found = read_columns(layer, list(set(names.values())), shapes=True)
    import shapely

    for number, shape in enumerate(found[None]):
        kind = "empty" if shape is None or shape.is_empty else shape.geom_type
        _check_is_point(path, number, kind)
    places, rows = shapely.get_coordinates(found[None], return_index=True)
    columns: dict[str, Any] = dict(zip("xy", places.T, strict=True))
    columns |= {role: found[name][rows] for role, name in names.items()}
    return PointTable(path, columns, rows, "feature", layer.crs)


def _check_is_point(path: str, number: int, kind: str) -> None:
    if kind not in ("Point", "MultiPoint"):
        raise SourceError(
            f"{path}, feature {number}: its geometry is {kind}. Only points can be used."
        )


def _too_deep(path: str) -> SourceError:
    return SourceError(f"{path} is nested more deeply than GeoJSON points are. Export it again.")


def _geojson(path: str, roles: dict[str, Any]) -> PointTable:
    try:
        document = json.loads(read_text(path))
        features = document.get("features", [document])
        crs = (document.get("crs") or {}).get("properties", {}).get("name", "OGC:CRS84")
        rows, places = [], []
        for number, feature in enumerate(features):
            geometry = feature["geometry"] or {"type": "empty"}
            _check_is_point(path, number, geometry["type"])
            coordinates = geometry["coordinates"]
            for x, y, *_ in [coordinates] if geometry["type"] == "Point" else coordinates:
                if isinstance(x, list) or isinstance(y, list):
                    raise _too_deep(path)
                rows.append(number)
                places.append((float(x), float(y)))
    except RecursionError:
        raise _too_deep(path) from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        if isinstance(error, OverflowError) or "integer string" in str(error):
            raise SourceError(f"{path} has a number of hundreds of digits. Correct it.") from None
        raise SourceError(
            f"{path} is not GeoJSON with points ({error!r}). Export it again."
        ) from error
    properties = [features[row].get("properties") or {} for row in rows]
    columns: dict[str, Any] = dict(zip("xy", np.reshape(places, (-1, 2)).T, strict=True))
    for role in roles.keys() - set(COORDINATES):
        if not any(roles[role] in values for values in properties):
            hint = suggestion(roles[role], {name for values in properties for name in values})
            raise SourceError(f"{path} has no property {roles[role]!r}. {hint}")
        columns[role] = [values.get(roles[role]) for values in properties]
    return PointTable(path, columns, np.array(rows), "feature", crs)
