"""The documents that let other tools open a store: Zarr v3, OME-Zarr and georeferencing."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkify.geometry.crs import crs_code
from chunkify.geometry.grids import Grid
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.store.format import frames
from chunkify.store.format.cases import CaseRecord
from chunkify.store.format.moments import MAXIMUM, MINIMUM
from chunkify.store.format.nodata import shared_nodata
from chunkify.store.format.schema import Schema
from chunkify.store.format.units import DATA_FOLDERS, PRIVATE, Array, is_ome, unit_arrays

_Json = dict[str, Any]

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
_TIME = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian", "axis": "T"}
_PROJ = {"uuid": "f17cb550-5864-4468-aeb7-f3180cfb622f", "name": "proj"}
_SPATIAL = {"uuid": "689b58e2-cf7b-45e0-9fff-9cfc0883d6b4", "name": "spatial"}


def root_document(revision: str, generation: int, format: int) -> bytes:
    attributes = {"format": format, "revision": revision, "generation": generation}
    return _group({"chunkify": attributes})


def shared_documents() -> dict[str, bytes]:
    """Return the groups above the units. The private folder is an empty array: tools skip it."""
    documents = {f"{folder}/zarr.json": _group({}) for folder in DATA_FOLDERS}
    private = _array([0], [1], np.dtype("u1"), 0, [_BYTES], ["none"], {})
    return {**documents, f"{PRIVATE}/zarr.json": private}


def unit_documents(schema: Schema, records: Sequence[CaseRecord]) -> dict[str, bytes]:
    """Return the files, other than shards, of the unit that holds these cases."""
    record = records[0]
    unit, grid = record.unit, record.grid
    arrays = unit_arrays(schema, unit)
    has_one_grid = unit.has_dates or not unit.stacked
    is_georeferenced = schema.kind == "raster" and grid.located and has_one_grid
    documents = {
        f"{array.path}/zarr.json": _data_array(schema, array, records, is_georeferenced)
        for array in arrays
    }
    attributes: _Json = {}
    if has_one_grid:
        case = record.date.case if record.date else record.name
        attributes["chunkify"] = {"case": case, "affine": grid.affine.tolist()}
    if unit.times is not None:
        documents |= _plain_array(f"{unit.path}/time", unit.times, ["time"], _TIME)
    if is_georeferenced:
        documents |= _coordinates(unit.path, grid)
    if unit.shapes is not None:
        documents |= _plain_array(f"{unit.path}/case.shape", unit.shapes, ["case", "axis"], {})
    if is_ome(schema, unit):
        values = [array for array in arrays if not array.is_mask]
        images = [array for array in values if array.field.role == IMAGE]
        labels = [array for array in values if array.field.role == LABEL]
        if images:  # Only the first, since a label can belong to only one multiscale image.
            first = images[0]
            attributes |= _ome(multiscales=[_multiscale(schema, first, first.field.name, grid)])
        if labels:
            names = [array.field.name for array in labels]
            documents[f"{unit.path}/labels/zarr.json"] = _group(_ome(labels=names))
        for array in labels:
            label = {"image-label": {}, "multiscales": [_multiscale(schema, array, "0", grid)]}
            documents[f"{unit.path}/labels/{array.field.name}/zarr.json"] = _group(_ome(**label))
    return {**documents, f"{unit.path}/zarr.json": _group(attributes)}


def _dump(document: _Json) -> bytes:
    return json.dumps({"zarr_format": 3, **document}, indent=1, allow_nan=False).encode()


def _group(attributes: _Json) -> bytes:
    return _dump({"node_type": "group", "attributes": attributes})


def _array(
    shape: list[int],
    chunks: list[int],
    dtype: np.dtype,
    fill: object,
    codecs: list[Any],
    names: list[str],
    attributes: _Json,
) -> bytes:
    return _dump(
        {
            "node_type": "array",
            "shape": shape,
            "data_type": dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": fill,
            "codecs": codecs,
            "dimension_names": names,
            "attributes": attributes,
        }
    )


def _axis_names(schema: Schema, array: Array) -> list[str]:
    # xarray needs one size for each name, and fields differ in their channels.
    channel = "c" if array.field_number == 0 else f"c_{array.field.name}"
    channel = f"byte_{array.field.name}" if array.jpeg else channel
    lead = "time" if array.unit.has_dates else "case"
    return array.axes(lead, channel, *"zyx"[-len(schema.patch) :])


def _data_array(
    schema: Schema, array: Array, records: Sequence[CaseRecord], is_georeferenced: bool
) -> bytes:
    layout = array.unit.layout
    channels = array.jpeg[1] if array.jpeg else len(array.field.channels)
    blosc = {
        "cname": "zstd" if schema.codec == "small" else "lz4",
        "clevel": 5,
        "shuffle": "shuffle",
        "typesize": array.dtype.itemsize,
        "blocksize": 0,
    }
    sharding = {
        "chunk_shape": array.axes(1, *array.chunks),
        "codecs": [_BYTES, {"name": "blosc", "configuration": blosc}, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "end",
    }
    attributes: _Json = {"channels": list(array.field.channels)}
    if is_georeferenced:
        attributes |= _georeferencing(records[0].grid)
    return _array(
        array.axes(array.unit.count, channels, *layout.shape),
        array.axes(layout.depth, channels, *layout.shard),
        array.dtype,
        _fill_value(schema, array, records[0]),
        [{"name": "sharding_indexed", "configuration": sharding}],
        _axis_names(schema, array),
        attributes,
    )


def _fill_value(schema: Schema, array: Array, record: CaseRecord) -> object:
    """Choose Zarr's fill value. GDAL takes it for nodata, so a raster's must be no real value."""
    dtype = array.dtype
    name = array.field.name
    if dtype.kind == "b":
        return False
    if array.is_mask or array.unit.stacked:
        return 0
    nodata = shared_nodata(record.bands[name], dtype)
    if nodata is not None and math.isfinite(nodata):
        return nodata
    if schema.kind != "raster":
        return 0
    if dtype.kind == "f":
        return "NaN"
    totals = record.totals[name]
    limits = np.iinfo(dtype)
    if array.field.role.holds_classes:
        classes = {number for number, _ in totals.tolist()}
        unused = (value for value in range(limits.max, limits.min, -1) if value not in classes)
        return next(unused, limits.min)
    used = set(totals[:, [MINIMUM, MAXIMUM]].ravel().tolist())
    top_used, bottom_used = float(limits.max) in used, float(limits.min) in used
    return limits.min if top_used and not bottom_used else limits.max


def _ome(**content: Any) -> _Json:
    return {"ome": {"version": "0.5", **content}}


def _multiscale(schema: Schema, array: Array, path: str, grid: Grid) -> _Json:
    unit = {"unit": "millimeter"} if grid.kind == "volume" and grid.located else {}
    axes = [
        {"name": name, "type": "space", **unit}
        if name in "zyx"
        else {"name": name, "type": "channel"}
        for name in _axis_names(schema, array)
    ]
    transformations = [
        {"type": "scale", "scale": array.axes(1.0, 1.0, *grid.spacing)},
        {"type": "translation", "translation": array.axes(0.0, 0.0, *grid.affine[-2::-1, -1])},
    ]
    dataset = {"path": path, "coordinateTransformations": transformations}
    return {"name": array.field.name, "axes": axes, "datasets": [dataset]}


def _georeferencing(grid: Grid) -> _Json:
    attributes: _Json = {
        "grid_mapping": "spatial_ref",
        "coordinates": "spatial_ref",
        "spatial:dimensions": ["y", "x"],
        "spatial:transform": list(grid.transform),
        "zarr_conventions": [_PROJ, _SPATIAL] if grid.crs else [_SPATIAL],
    }
    if grid.crs:
        code = crs_code(grid.crs)
        attributes["_CRS"] = {"wkt": grid.crs}
        attributes |= {"proj:code": code} if code else {"proj:wkt2": grid.crs}
    return attributes


def _coordinates(path: str, grid: Grid) -> dict[str, bytes]:
    a, b, c, d, e, f = grid.transform
    reference = {"GeoTransform": " ".join(map(repr, (c, a, b, f, d, e)))}
    if grid.crs:
        reference["crs_wkt"] = grid.crs
    documents = {
        f"{path}/spatial_ref/zarr.json": _array([], [], np.dtype("i8"), 0, [_BYTES], [], reference)
    }
    if b == 0 and d == 0:
        for name, count, corner, step in (("y", grid.shape[0], f, e), ("x", grid.shape[1], c, a)):
            centres = corner + step * (np.arange(count, dtype="<f8") + 0.5)
            documents |= _plain_array(f"{path}/{name}", centres, [name], {"axis": name.upper()})
    return documents


def _plain_array(
    path: str, values: np.ndarray, names: list[str], attributes: _Json
) -> dict[str, bytes]:
    """Return the files of a small array of one chunk."""
    shape = list(values.shape)
    fill = "NaN" if values.dtype.kind == "f" else 0
    document = _array(shape, shape, values.dtype, fill, [_BYTES, _CRC], names, attributes)
    chunk = values.tobytes() + frames.checksum(values.tobytes())
    return {f"{path}/c{'.0' * values.ndim}": chunk, f"{path}/zarr.json": document}
