"""What `info` says of rasters: where they lie, and whether zeros frame them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from chunkify.errors import StoreError
from chunkify.geometry.boxes import whole
from chunkify.geometry.crs import crs_name, reproject_points
from chunkify.geometry.grids import Grid
from chunkify.store.format.index import Index
from chunkify.store.format.statistics import MAXIMUM, NONZERO, ZEROS
from chunkify.store.read.boxes import read_box

_INSPECTED_CASES = 4


def bounds(grids: Sequence[Grid]) -> dict[str, Any] | None:
    """Around the outer edges of all maps: in their one CRS, or else in longitude and latitude."""
    by_crs: dict[str | None, list[np.ndarray]] = {}
    for grid in (own for own in grids if own.kind == "raster" and own.located):
        by_crs.setdefault(grid.crs, []).append(grid.outline(3))
    outlines = {crs: np.concatenate(own) for crs, own in by_crs.items()}
    if len(outlines) == 1:
        [(crs, points)] = outlines.items()
        name = crs and crs_name(crs)
    elif outlines:
        name = "EPSG:4326"
        points = np.concatenate(
            [reproject_points(own, c, name) for c, own in outlines.items() if c]
        )
    else:
        return None
    ends = *np.nanmin(points, axis=0).tolist(), *np.nanmax(points, axis=0).tolist()
    return {"crs": name, **dict(zip(("left", "bottom", "right", "top"), ends, strict=True))}


def zero_borders(index: Index) -> Iterator[str]:
    """Only the edges of a few cases are read, and only if the statistics show many zeros."""
    for spec in index.schema.images if index.schema.kind == "raster" else ():
        amounts = [n for n in range(len(spec.channels)) if n not in spec.class_layers]
        moments = index.moments(spec)[:, amounts]
        if not amounts or spec.palette:
            continue
        zeros = moments[..., ZEROS].min(axis=1) / index.shapes.prod(axis=1)
        zeros[
            (moments[..., NONZERO].max(axis=1) == 0) | (moments[..., MAXIMUM].max(axis=1) == 1)
        ] = 0
        for case in np.argsort(-zeros, kind="stable")[:_INSPECTED_CASES].tolist():
            if zeros[case] > 0.005 and _edge_share(index, case, spec.name, amounts) > max(
                0.2, min(1.2 * zeros[case], 0.99)
            ):
                yield (
                    f"{spec.name} has a border of zeros in {index.describe([case])}, "
                    f"{zeros[case]:.0%} of it, which counts as data. If it is none, convert with "
                    "--nodata 0."
                )
                break


def _edge_share(index: Index, case: int, field: str, channels: list[int]) -> float:
    """Of the outermost pixels, those that are 0 in all of these channels."""
    rows, columns = whole(index.shapes[case])
    edges = [(slice(at, at + 1), columns) for at in (0, rows.stop - 1)]
    edges += [(rows, slice(at, at + 1)) for at in (0, columns.stop - 1)]
    with contextlib.suppress(StoreError):  # `verify` is for that.
        lines = [read_box(index, case, index.field_number(field), box)[channels] for box in edges]
        return float(np.concatenate([~line.any(axis=0).ravel() for line in lines]).mean())
    return 0.0
