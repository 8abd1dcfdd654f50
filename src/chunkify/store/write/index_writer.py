"""Encode the index of a revision."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkify.geometry.grids import Grid
from chunkify.store.format.history import History
from chunkify.store.format.inputs import Inputs
from chunkify.store.format.packing import pack, ragged
from chunkify.store.format.records import ENCODING, PLACE, UNIT, as_plain, in_3d
from chunkify.store.format.schema import (
    DTYPES,
    JPEG,
    CaseRecord,
    Encoding,
    Provenance,
    Schema,
    Unit,
)

_SELDOM_USED = (
    "member",
    "frames",
    "segments",
    "shared_size",
    "predicted_from",
    "patient",
    "is_unmatched",
    "crop",
)


def encode_index(
    schema: Schema,
    history: History,
    records: Sequence[CaseRecord],
    sizes: dict[str, int],
    inputs: Inputs,
) -> tuple[str, bytes]:
    """Return an index's revision and bytes. `sizes` has each unit's bytes on disk, by its path."""
    units = list({record.unit.path: record.unit for record in records}.values())
    numbers = {unit.path: number for number, unit in enumerate(units)}
    systems: dict[str | None, int] = {}

    def grid_json(grid: Grid) -> list[Any]:
        crs = systems.setdefault(grid.crs, len(systems))
        row = [grid.shape, grid.affine[:-1].tolist(), grid.kind, crs, grid.located]
        return [*row, True] if grid.is_calibrated else row

    def provenance_json(provenance: Provenance) -> dict[str, Any]:
        grids = {name: grid_json(grid) for name, grid in provenance.grids.items()}
        used = {key: v for key, v in vars(provenance).items() if v or key not in _SELDOM_USED}
        crop = {"crop": grid_json(provenance.crop)} if provenance.crop else {}
        return used | {"grids": grids} | crop

    def texts(name: str, values: Sequence[object]) -> dict[str, np.ndarray]:
        return ragged(name, [json.dumps(value).encode() for value in values])

    columns = {
        "names": np.frombuffer(json.dumps([r.name for r in records]).encode(), np.uint8),
        "places": _integers([(numbers[r.unit.path], r.slot) for r in records], PLACE),
        **texts("grids", [grid_json(record.grid) for record in records]),
        **texts("attrs", [record.attrs for record in records]),
        **texts("provenance", [provenance_json(record.provenance) for record in records]),
        **texts("unit names", [(unit.path, unit.token) for unit in units]),
        "inputs": inputs.digests,
        "unit sizes": np.array([sizes[unit.path] for unit in units], "<i8"),
        "units": _integers([_unit_row(unit) for unit in units], UNIT),
        "encodings": _integers(
            [[_encoding_row(field) for field in unit.layout.encodings] for unit in units], ENCODING
        ),
    }
    for spec in schema.fields:
        totals = [record.totals[spec.name] for record in records]
        bands = np.stack([record.bands[spec.name] for record in records])
        columns[f"{spec.name}/bands"] = as_plain(bands, "<f8")
        if spec.role.holds_classes:
            columns |= ragged(f"{spec.name}/classes", totals)
        else:
            columns[f"{spec.name}/moments"] = np.stack(totals)
    if any(unit.shapes is not None for unit in units):
        none = np.empty((0, len(schema.patch)), "<i8")
        columns |= ragged("slot shapes", [none if u.shapes is None else u.shapes for u in units])
    if schema.codec == JPEG:
        rows = [[field.jpeg or (0, 0) for field in unit.layout.encodings] for unit in units]
        columns["jpeg rows"] = np.array(rows, "<i8")
        for key in (f"{spec.name}/jpeg" for spec in schema.images):
            columns[key] = np.stack([record.totals[key] for record in records])
    if schema.keypoints:
        columns["keypoints"] = _keypoints(schema, records)
    header = {
        "schema": schema.to_json(),
        "history": history.to_json(),
        "crs": list(systems),
        "inputs_origin": inputs.origin,
    }
    data = pack({"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **columns})
    return hashlib.blake2b(data, digest_size=12).hexdigest(), data


def _keypoints(schema: Schema, records: Sequence[CaseRecord]) -> np.ndarray:
    points = np.full((len(records), len(schema.keypoints), len(schema.patch)), np.nan, "<f8")
    for row, record in zip(points, records, strict=True):
        if record.keypoints is not None:
            row[: len(record.keypoints)] = record.keypoints
    return points


def _integers(rows: list[Any], record: np.dtype) -> np.ndarray:
    return as_plain(np.array(rows, record), "<i8")


def _unit_row(unit: Unit) -> tuple[Any, ...]:
    return in_3d(unit.layout.shape), in_3d(unit.layout.shard), unit.count, unit.layout.depth


def _encoding_row(encoding: Encoding) -> tuple[Any, ...]:
    channels, *edges = encoding.chunks
    return DTYPES.index(encoding.dtype), encoding.masked, (channels, *in_3d(edges))
