"""Coordinate reference systems, as WKT or as a user names them."""

import functools
import json
import re
from typing import Any

import numpy as np

FULL_TURN = 360.0


@functools.lru_cache(maxsize=256)
def parse_crs(crs: Any) -> Any:
    """A `rasterio.crs.CRS`. rasterio is imported only when a CRS is really needed."""
    import rasterio
    from rasterio.crs import CRS

    with rasterio.Env():  # Without it, GDAL prints its own errors.
        return CRS.from_user_input(int(crs) if str(crs).isdigit() else crs)


def same_crs(a: str | None, b: str | None) -> bool:
    if a == b or a is None or b is None:
        return a == b
    return bool(parse_crs(a) == parse_crs(b) or _horizontal(a) == _horizontal(b))


@functools.lru_cache(maxsize=256)
def crs_code(crs: str) -> str | None:
    """`EPSG:32629` or the like, if the CRS is exactly one that an authority lists."""
    authority = parse_crs(crs).to_authority(confidence_threshold=100)
    return ":".join(authority) if authority else None


def crs_name(crs: str) -> str:
    return crs_code(crs) or crs.split('"')[1]


def reproject_points(points: np.ndarray, source: str, target: str) -> np.ndarray:
    """Rows of `(x, y)` in another CRS; NaN for a point that has no place there."""
    import rasterio.warp

    source_crs, target_crs = parse_crs(source), parse_crs(target)

    def project(part: np.ndarray) -> np.ndarray:
        try:
            return np.transpose(rasterio.warp.transform(source_crs, target_crs, *part.T))
        except Exception:  # One impossible point fails them all, with a private exception.
            halves = np.array_split(part, 2)
            return np.vstack([*map(project, halves)]) if len(part) > 1 else part * np.nan

    with rasterio.Env():
        projected = project(points)
    return np.where(np.isfinite(projected), projected, np.nan)


@functools.lru_cache(maxsize=256)
def is_in_degrees(crs: str | None) -> bool:
    """Whether a CRS, given as WKT, is geographic and in degrees. It does not import rasterio."""
    kinds = set(re.findall(r"\b(GEOG|PROJ)CR?S\[", crs or ""))
    return kinds == {"GEOG"} and '"degree"' in str(crs).lower()


def nearest_longitudes(points: np.ndarray, middle: Any) -> np.ndarray:
    """`(x, y)` points, each moved by whole turns to within half a turn of a longitude."""
    moved = np.array(points, float)
    moved[..., 0] += FULL_TURN * np.round((middle - moved[..., 0]) / FULL_TURN)
    return moved


@functools.lru_cache(maxsize=256)
def _horizontal(crs: str) -> Any:
    """Return a CRS without its vertical part, which does not move a pixel."""
    import rasterio
    from rasterio.crs import CRS

    with rasterio.Env():
        described = parse_crs(crs).to_dict(projjson=True)
        if "components" in described:
            return CRS.from_user_input(json.dumps(described["components"][0]))
        axes = described.get("coordinate_system", {}).get("axis", [])
        if len(axes) < 3 or described["type"] != "GeographicCRS":
            return parse_crs(crs)
        del axes[2:]
        described.pop("id", None)
        return CRS.from_user_input(json.dumps(described))


def unit_of(crs: str | None) -> str | None:
    """Return the name of a CRS's unit, such as metre."""
    return parse_crs(crs).units_factor[0] if crs else None
