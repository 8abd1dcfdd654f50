"""Vectors as a label: their classes, and whether they fit their image."""

import contextlib
import os
import re
import sqlite3
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from chunkify.errors import SourceError, shown
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.sources.ops.burn import Shapes, class_name, in_degrees, search_boxes
from chunkify.sources.source import Origin, Segment, Source
from chunkify.sources.vectors import Bounds, open_layer, read_columns
from chunkify.spec.rules import FieldRules

VECTOR_SUFFIXES = (".geojson", ".gpkg", ".shp", ".fgb", ".json")


def is_vectors(path: str, rules: FieldRules) -> bool:
    """Detect vectors. A GeoPackage may be a raster; a folder or archive may hold one shapefile."""
    if access.is_folder(path):
        return rules.is_label and len(_shapefiles(path)) == 1
    if path.lower().endswith(".gpkg"):
        return not _is_raster(path)
    return path.lower().endswith(VECTOR_SUFFIXES)


def inspect_vectors(path: str, rules: FieldRules) -> Shapes:
    if not rules.is_label:
        raise SourceError(f"{path} holds vectors, and no pixels. Give it with --label or --mask.")
    file = _shapefiles(path)[0] if access.is_folder(path) else path
    layer = open_layer(file, ",".join(rules.array) or None)
    column = layer.column(rules.burn) if rules.burn and layer.bounds else None
    files = (file, *(join(os.path.dirname(file), name) for name in layer.companions))
    shapes = Shapes(path, layer, column, origin=Origin(files=files))
    if not column:
        return shapes
    values = _distinct(file, column, read_columns(layer, [column])[column])
    if values.dtype.kind == "O" or rules.overlap == "channels":  # Channels need names.
        names = sorted(set(map(class_name, values)))
        return replace(shapes, highest=None, segments=tuple(map(Segment, names)))
    return replace(shapes, highest=int(values.max()), is_signed=bool(values.min() < 0))


def _shapefiles(folder: str) -> list[str]:
    names = (name for name in access.listing(folder) if not name.startswith("."))
    return [join(folder, name) for name in names if name.lower().endswith(".shp")]


def _is_raster(path: str) -> bool:
    with access.on_disk(path) as local:
        address = f"{Path(local).absolute().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            kinds = database.execute("SELECT data_type FROM gpkg_contents").fetchall()
    return bool({"tiles", "2d-gridded-coverage"} & {kind for (kind,) in kinds})


def _distinct(path: str, column: str, values: np.ndarray) -> np.ndarray:
    """Return the distinct values, as text or integers. Text of only digits counts as numbers."""
    if values.dtype.kind == "O":
        distinct = np.array(list(set(values.tolist())), object)
        bad = [text for text in distinct if not isinstance(text, str) or not text.strip()]
        if not bad and all(re.fullmatch(r"0|[1-9][0-9]{0,17}", text.strip()) for text in distinct):
            return distinct.astype(np.int64)
    else:
        distinct = np.unique(values)
        is_number = distinct.dtype.kind in "biuf"
        bad = [n for n in distinct.tolist() if not (is_number and abs(n) < 2**53 and n % 1 == 0)]
    if bad:
        is_empty = bad[0] != bad[0] or not str(bad[0] or "").strip()
        raise SourceError(
            f"{path}: a shape's {column!r} is {'empty' if is_empty else shown(bad[0])}. Give each "
            "a class name or a whole number, or drop --burn to burn 1."
        )
    return distinct


def placed_on(shapes: Shapes, images: Sequence[Source]) -> Shapes:
    """Check that shapes can lie on a case's first image, and note how they do."""
    layer = shapes.layer
    if not images:
        raise SourceError(f"{layer.path} has no pixels of its own. Give an --image to burn it on.")
    grid, notes = images[0].grid, []
    if grid.kind != "raster":
        raise SourceError(
            f"{images[0].path} is no map or picture, so {layer.path} cannot lie on it."
        )
    if layer.bounds and grid.crs and not layer.crs:
        notes.append(f"{layer.path} has no CRS, so it is taken to be in that of its image.")
    elif layer.bounds and grid.crs and in_degrees(layer) and not _fits_degrees(layer.bounds):
        raise SourceError(
            f"{layer.path} counts as longitude and latitude, and reaches "
            f"{max(layer.bounds, key=abs):g}. Name its true CRS, as with ogr2ogr -a_srs EPSG:N."
        )
    elif layer.bounds and not grid.crs:
        units = "map units" if grid.located else "pixels from its top left corner"
        notes.append(f"{images[0].path} has no CRS, so {layer.path} is read as {units}.")
    shapes = replace(shapes, pixel=grid.spacing) if grid.is_calibrated else shapes
    misses = bool(layer.bounds) and not any(search_boxes(layer, shapes.frame(grid)))
    return replace(shapes, misses=misses).noting(notes=tuple(notes))


def _fits_degrees(bounds: Bounds) -> bool:
    return bool((np.abs(bounds) <= np.array([360, 90, 360, 90]) + 1e-6).all())
