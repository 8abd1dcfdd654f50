"""Encode the index of a revision."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from chunkify.geometry import Grid, Shape
from chunkify.store.format.index import History, in_3d
from chunkify.store.format.packing import pack, ragged
from chunkify.store.format.schema import DTYPES, CaseRecord, Encoding, Provenance, Schema


def encode_index(
    schema: Schema, history: History, records: Sequence[CaseRecord], sizes: dict[str, int]
) -> tuple[str, bytes]:
    """An index's revision and bytes. `sizes` holds each unit's bytes on disk, by its path."""
    units = list({record.unit.path: record.unit for record in records}.values())
    numbers = {unit.path: number for number, unit in enumerate(units)}
    systems: dict[str | None, int] = {}

    def grid_json(grid: Grid) -> list[Any]:
        crs = systems.setdefault(grid.crs, len(systems))
        return [grid.shape, grid.affine[:-1].tolist(), grid.kind, crs, grid.located]

    def provenance_json(provenance: Provenance) -> dict[str, Any]:
        grids = {name: grid_json(grid) for name, grid in provenance.grids.items()}
        return {**vars(provenance), "grids": grids}

    def texts(name: str, values: Sequence[object]) -> dict[str, np.ndarray]:
        return ragged(name, [json.dumps(value).encode() for value in values])

    columns = {
        "names": np.frombuffer(json.dumps([r.name for r in records]).encode(), np.uint8),
        "places": np.array([(numbers[r.unit.path], r.slot) for r in records], "<i8"),
        **texts("grids", [grid_json(record.grid) for record in records]),
        **texts("attrs", [record.attrs for record in records]),
        **texts("provenance", [provenance_json(record.provenance) for record in records]),
        **texts("unit names", [(unit.path, unit.token) for unit in units]),
        "unit sizes": np.array([sizes[unit.path] for unit in units], "<i8"),
        "units": np.array(
            [
                (*in_3d(u.layout.shape), *in_3d(u.layout.shard), u.count, u.layout.depth)
                for u in units
            ],
            "<i8",
        ),
        "encodings": np.array(
            [[_encoding_row(encoding) for encoding in unit.layout.encodings] for unit in units],
            "<i8",
        ),
    }
    for spec in schema.fields:
        totals = [record.totals[spec.name] for record in records]
        columns[f"{spec.name}/bands"] = np.stack([record.bands[spec.name] for record in records])
        if spec.is_label:
            columns |= ragged(f"{spec.name}/classes", totals)
        else:
            columns[f"{spec.name}/moments"] = np.stack(totals)
    header = {"schema": asdict(schema), "history": asdict(history), "crs": list(systems)}
    data = pack({"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **columns})
    return hashlib.blake2b(data, digest_size=12).hexdigest(), data


def _encoding_row(encoding: Encoding) -> Shape:
    channels, *edges = encoding.chunks
    return (DTYPES.index(encoding.dtype), encoding.masked, channels, *in_3d(edges))
