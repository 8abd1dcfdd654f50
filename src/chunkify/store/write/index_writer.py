"""Encode the index of a revision."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from chunkify.geometry.grids import Grid
from chunkify.store.format.cases import CaseRecord, Provenance
from chunkify.store.format.history import History
from chunkify.store.format.inputs import Inputs
from chunkify.store.format.moments import NO_MOMENTS
from chunkify.store.format.packing import pack, ragged
from chunkify.store.format.records import BAND, ENCODING, PLACE, UNIT, as_plain, in_3d
from chunkify.store.format.schema import DTYPES, JPEG, FieldSpec, Schema
from chunkify.store.format.series import pooled_dates
from chunkify.store.format.units import Encoding, Unit

_OMITTED_IF_EMPTY = (
    "member",
    "frames",
    "segments",
    "shared_size",
    "predicted_from",
    "patient",
    "is_unmatched",
    "crop",
    "reference",
)


def encode_index(
    schema: Schema,
    history: History,
    records: Sequence[CaseRecord],
    sizes: dict[str, int],
    inputs: Inputs,
) -> tuple[str, bytes]:
    """Return an index's revision and bytes. `sizes` has each unit's bytes on disk, by its path."""
    cases = [record for record in records if not record.date]
    case_numbers = {record.name: number for number, record in enumerate(cases)}
    dates = {(case_numbers[r.date.case], r.date.time): r for r in records if r.date}
    records = [*cases, *(dates[key] for key in sorted(dates))]
    units = list({record.unit.path: record.unit for record in records}.values())
    unit_numbers = {unit.path: number for number, unit in enumerate(units)}
    crs_numbers: dict[str | None, int] = {}

    def grid_json(grid: Grid) -> list[Any]:
        crs = crs_numbers.setdefault(grid.crs, len(crs_numbers))
        row = [grid.shape, grid.affine[:-1].tolist(), grid.kind, crs, grid.located]
        return [*row, True] if grid.is_calibrated else row

    def provenance_json(provenance: Provenance) -> dict[str, Any]:
        grids = {name: grid_json(grid) for name, grid in provenance.grids.items()}
        used = {key: v for key, v in vars(provenance).items() if v or key not in _OMITTED_IF_EMPTY}
        single_grids = {
            key: grid_json(grid) for key, grid in used.items() if isinstance(grid, Grid)
        }
        return used | {"grids": grids} | single_grids

    def texts(name: str, values: Sequence[object]) -> dict[str, np.ndarray]:
        return ragged(name, [json.dumps(value).encode() for value in values])

    columns = {
        "names": np.frombuffer(json.dumps([r.name for r in cases]).encode(), np.uint8),
        "places": _integers([(unit_numbers[r.unit.path], r.slot) for r in records], PLACE),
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
        columns |= _field_columns(spec, records)
    if dates:
        columns["dates"] = np.array(sorted(dates), "<i8")
        no_times = np.empty(0, "<i8")
        columns |= ragged("slot times", [no_times if u.times is None else u.times for u in units])
    if any(unit.shapes is not None for unit in units):
        no_shapes = np.empty((0, len(schema.patch)), "<i8")
        columns |= ragged(
            "slot shapes", [no_shapes if u.shapes is None else u.shapes for u in units]
        )
    if schema.codec == JPEG:
        rows = [[field.jpeg or (0, 0) for field in unit.layout.encodings] for unit in units]
        columns["jpeg rows"] = np.array(rows, "<i8")
        for key in (f"{spec.name}/jpeg" for spec in schema.images):
            columns[key] = np.stack([record.totals[key] for record in records])
    if schema.keypoints:
        columns["keypoints"] = _keypoints(schema, cases)
    header = {
        "schema": schema.to_json(),
        "history": history.to_json(),
        "crs": list(crs_numbers),
        "inputs_origin": inputs.origin,
    }
    data = pack({"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **columns})
    return hashlib.blake2b(data, digest_size=12).hexdigest(), data


def _field_columns(spec: FieldSpec, records: Sequence[CaseRecord]) -> dict[str, np.ndarray]:
    """Return a field's bands and totals. A row whose unit lacks the field has blank ones."""
    name = spec.name
    width = len(spec.channels)
    no_bands = np.array([(np.nan, 1, 0)] * width, BAND)
    no_totals = (
        np.empty((0, 2), "<i8") if spec.role.holds_classes else np.array([NO_MOMENTS] * width)
    )
    bands = np.stack([record.bands.get(name, no_bands) for record in records])
    totals = [record.totals.get(name, no_totals) for record in records]
    date_rows: dict[str, list[int]] = {}
    for row, record in enumerate(records if spec.has_dates else ()):
        if record.date:
            date_rows.setdefault(record.date.case, []).append(row)
    for case, rows in enumerate(date_rows.values()):
        bands[case], totals[case] = pooled_dates(bands[rows], np.stack([totals[n] for n in rows]))
    columns = {f"{name}/bands": as_plain(bands, "<f8")}
    if spec.role.holds_classes:
        return columns | ragged(f"{name}/classes", totals)
    return columns | {f"{name}/moments": np.stack(totals)}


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
