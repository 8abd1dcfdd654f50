"""What `info` says of rasters: their bounds, and whether they have a border of zeros."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from chunkify.errors import StoreError
from chunkify.geometry.boxes import whole
from chunkify.geometry.crs import crs_name, reproject_points
from chunkify.geometry.grids import Grid
from chunkify.store.format.index import Index
from chunkify.store.format.moments import MAXIMUM, NONZERO, ZEROS
from chunkify.store.read.boxes import read_box

_INSPECTED_CASES = 4


def bounds(grids: Sequence[Grid]) -> dict[str, Any] | None:
    """Return the bounds of all rasters, in their shared CRS or else in longitude and latitude."""
    by_crs: dict[str | None, list[np.ndarray]] = {}
    for grid in (each for each in grids if each.kind == "raster" and each.located):
        by_crs.setdefault(grid.crs, []).append(grid.outline(3))
    outlines = {crs: np.concatenate(parts) for crs, parts in by_crs.items()}
    if len(outlines) == 1:
        [(crs, points)] = outlines.items()
        name = crs and crs_name(crs)
    elif outlines:
        name = "EPSG:4326"
        points = np.concatenate(
            [reproject_points(outline, crs, name) for crs, outline in outlines.items() if crs]
        )
    else:
        return None
    ends = *np.nanmin(points, axis=0).tolist(), *np.nanmax(points, axis=0).tolist()
    return {"crs": name, **dict(zip(("left", "bottom", "right", "top"), ends, strict=True))}


def zero_borders(index: Index) -> Iterator[str]:
    """Yield a hint for each image with a border of zeros. Only a few cases' edges are read."""
    index = index.rows
    for spec in index.schema.images if index.schema.kind == "raster" else ():
        value_channels = [n for n in range(len(spec.channels)) if n not in spec.class_layers]
        moments = index.moments(spec)[:, value_channels]
        if not value_channels or spec.palette:
            continue
        zeros = moments[..., ZEROS].min(axis=1) / index.shapes.prod(axis=1)
        is_blank = moments[..., NONZERO].max(axis=1) == 0
        is_binary = moments[..., MAXIMUM].max(axis=1) == 1
        zeros[is_blank | is_binary] = 0
        rows = index.rows_with(spec)
        for case in rows[np.argsort(-zeros[rows], kind="stable")[:_INSPECTED_CASES]].tolist():
            # A border has more zeros along the edges than the case has as a whole.
            least = max(0.2, min(1.2 * zeros[case], 0.99))
            if zeros[case] > 0.005 and _edge_share(index, case, spec.name, value_channels) > least:
                yield (
                    f"{spec.name} has a border of zeros in {index.describe([case])}, "
                    f"{zeros[case]:.0%} of it, which counts as data. If it is none, convert with "
                    "--nodata 0."
                )
                break


def _edge_share(index: Index, case: int, field: str, channels: list[int]) -> float:
    """Return the share of the outermost pixels that are 0 in all of these channels."""
    rows, columns = whole(index.shapes[case])
    edges = [(slice(at, at + 1), columns) for at in (0, rows.stop - 1)]
    edges += [(rows, slice(at, at + 1)) for at in (0, columns.stop - 1)]
    with contextlib.suppress(StoreError):  # Reporting damage is the job of `verify`.
        lines = [read_box(index, case, index.field_number(field), box)[channels] for box in edges]
        return float(np.concatenate([~line.any(axis=0).ravel() for line in lines]).mean())
    return 0.0
