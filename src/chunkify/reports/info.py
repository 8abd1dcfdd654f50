"""A summary of a store from its index, with what may hurt training."""

import math
from collections import Counter
from typing import Any

import numpy as np

from chunkify.errors import listing
from chunkify.geometry.boxes import format_shape, resolve
from chunkify.geometry.crs import crs_name
from chunkify.geometry.grids import mixed_spacings
from chunkify.reports.maps import bounds, zero_borders
from chunkify.spec.dates import format_time
from chunkify.store.format.index import Index
from chunkify.store.format.moments import MAXIMUM, MINIMUM, NONZERO, ZEROS, merge_moments, physical
from chunkify.store.format.root import read_root
from chunkify.store.format.schema import ITEMSIZES, FieldSpec
from chunkify.store.format.units import Layout
from chunkify.store.stats import summarize
from chunkify.store.write.layout import amplification


def summary(index: Index) -> dict[str, Any]:
    """Summarise a store as plain values for JSON. Statistics have scale and offset applied."""
    grids = [index.grid(case) for case in range(len(index))]
    spacings = np.array([grid.spacing for grid in grids if grid.has_spacing])
    shapes = index.shapes
    patch = index.schema.patch
    hints = list(zero_borders(index))
    small = np.flatnonzero((shapes < [edge or 0 for edge in patch]).any(axis=1))
    if len(small):
        hints.append(
            f"Smaller than the patch, so their windows are padded: {_cases(index, small)}."
        )
    if len({resolve(patch, shape) for shape in np.unique(shapes, axis=0)}) > 1:
        hints.append("The cases differ in length where the patch is all. Use --resize or --crop.")
    if mixed_spacings(spacings):
        hints.append(
            "The cases differ in spacing. Convert with --spacing median to make them alike."
        )
    orientations = Counter(grid.orientation for grid in grids if grid.orientation)
    if len(orientations) > 1:
        hints.append(
            "The cases differ in orientation. Convert with --orient "
            f"{orientations.most_common(1)[0][0]}."
        )
    fields = {}
    for at, spec in enumerate(index.schema.fields):
        layout = _usual_layout(index, spec)
        whole = (len(spec.channels), *layout.shape)
        chunks = whole if index.schema.holds_jpegs(at) else layout.encodings[at].chunks
        fields[spec.name] = {
            "role": spec.role.name,
            "has_dates": spec.has_dates,
            "dtypes": [dtype.name for dtype in index.dtypes(at)],
            "nodata": [
                _number(n) for n in np.unique(index.rows.bands(spec)["nodata"]) if not np.isnan(n)
            ],
            "chunks": list(chunks),
            "decoded_per_wanted": amplification(
                chunks[1:], resolve(patch, layout.shape), layout.shape
            ),
            **(_classes if spec.role.holds_classes else _channels)(index, spec, hints),
        }
    layout = _usual_layout(index, index.schema.fields[0])
    return {
        "path": index.storage.url,
        "format": (read_root(index.storage) or {}).get("format"),
        "revision": index.revision,
        "kind": index.schema.kind,
        "case_count": len(index),
        "cases": index.names,
        "dates": _dates(index) if index.schema.has_dates else None,
        "patch": list(patch),
        "shape": _range(shapes),
        "spacing": _range(spacings) if len(spacings) else None,
        "orientations": dict(orientations),
        "crs": sorted(map(crs_name, {grid.crs for grid in grids if grid.crs})),
        "bounds": bounds(grids),
        "attrs": list({name: None for case in range(len(index)) for name in index.attrs(case)}),
        "keypoints": list(index.schema.keypoints),
        "codec": index.schema.codec,
        "shard": list(layout.shard),
        "cases_per_shard": layout.depth,
        "fields": fields,
        "bytes": {
            **sizes(index),
            "uncompressed": sum(_raw_bytes(index, at) for at in range(len(fields))),
        },
        "hints": hints,
    }


def _usual_layout(index: Index, field: FieldSpec) -> Layout:
    """Return the layout of the largest unit that holds a field."""
    numbers = index.units_with(field)
    units = index.units[numbers]
    return index.unit(int(numbers[(units["extent"].prod(axis=1) * units["cases"]).argmax()])).layout


def _raw_bytes(index: Index, field: int) -> int:
    spec = index.schema.fields[field]
    rows = index.rows_with(spec)
    codes = index.encodings["type_code"][index.rows.places["unit"][rows], field]
    voxels = index.rows.shapes[rows].prod(axis=1)
    return int(voxels @ np.take(ITEMSIZES, codes)) * len(spec.channels)


def _dates(index: Index) -> dict[str, Any]:
    times = index.times[len(index) :]
    return {
        "count": len(times),
        "per_case": _range(np.diff(index.first_dates)[:, None]),
        "first": format_time(int(times.min())),
        "last": format_time(int(times.max())),
    }


def sizes(index: Index) -> dict[str, int]:
    sources = sum(index.provenance(row).unshared_size for row in range(len(index.rows)))
    return {"store": int(index.unit_sizes.sum()), "sources": sources}


def span(ends: dict[str, list[float]]) -> str:
    low, high = format_shape(ends["min"]), format_shape(ends["max"])
    return low if low == high else f"{low} to {high}, median {format_shape(ends['median'])}"


def _range(rows: np.ndarray) -> dict[str, list[float]]:
    ordered = np.sort(rows, axis=0).tolist()
    return {"min": ordered[0], "median": ordered[len(ordered) // 2], "max": ordered[-1]}


def _number(value: float) -> float | str | None:
    """Make a float fit for JSON: NaN becomes None, and an infinity becomes text."""
    if math.isnan(value):
        return None
    return float(value) if math.isfinite(value) else str(value)


def _cases(index: Index, cases: np.ndarray) -> str:
    return f"{len(cases):,} of {len(index):,} ({listing((index.names[case] for case in cases), 4)})"


def _channels(index: Index, spec: FieldSpec, hints: list[str]) -> dict[str, Any]:
    """Return the statistics of each channel, and add to `hints`."""
    moments = physical(index.moments(spec), index.bands(spec))
    stats = summarize(merge_moments(moments))
    voxels = index.voxels(spec).sum()
    empty = moments[..., NONZERO] + moments[..., ZEROS] == 0
    for what, found in (
        ("all nodata", empty),
        ("constant", moments[..., MINIMUM] == moments[..., MAXIMUM]),
    ):
        if found.any():
            channels = listing(
                (name for name, hit in zip(spec.channels, found.any(axis=0), strict=True) if hit), 4
            )
            hints.append(
                f"{spec.name} ({channels}) is {what} in "
                f"{_cases(index, np.flatnonzero(found.any(axis=1)))}."
            )
    columns = {
        "mean": stats.mean,
        "std": stats.std,
        "min": stats.min,
        "max": stats.max,
        "valid": stats.count / voxels,
    }
    return {
        "channels": [
            {"name": name, **{key: _number(values[at]) for key, values in columns.items()}}
            for at, name in enumerate(spec.channels)
        ]
    }


def _classes(index: Index, spec: FieldSpec, hints: list[str]) -> dict[str, Any]:
    """Return the counts of each class, and add to `hints`."""
    table = index.class_counts(spec)
    empty = np.setdiff1d(np.arange(len(index)), table["case"][table["number"] != 0])
    if len(empty):
        hints.append(f"{spec.name} is empty in {_cases(index, empty)}.")
    names = index.classes(spec)
    rows = np.searchsorted(list(names), table["number"])
    voxels = np.zeros(len(names), np.int64)
    np.add.at(voxels, rows, table["voxels"])
    cases = np.bincount(rows, minlength=len(names)).tolist()
    total = max(int(voxels.sum()), 1)
    classes: list[dict[str, Any]] = [
        {"number": number, "name": name, "voxels": count, "share": count / total, "cases": found}
        for (number, name), count, found in zip(names.items(), voxels.tolist(), cases, strict=True)
    ]
    numbers = [entry["number"] for entry in classes]
    if numbers and (min(numbers) < 0 or max(numbers) > len(numbers)):
        hints.append(
            f"{spec.name} has {len(numbers)} classes, numbered from {min(numbers)} to "
            f"{max(numbers)}. Size the model by the highest, or renumber with label_map=."
        )
    labelled = sum(entry["share"] for entry in classes if entry["number"] != 0)
    if 0 < labelled < 0.01:
        hints.append(
            f"{spec.name} marks {labelled:.2%} of the voxels, so most random windows miss it. Use "
            "foreground=0.33."
        )
    return {"classes": classes}
