"""One channel of one tile on another grid: rasters through GDAL, the rest through SimpleITK."""

import math
from typing import Any

import numpy as np

from chunkify.geometry.crs import is_in_degrees, parse_crs, same_crs
from chunkify.geometry.grids import Grid, index_map
from chunkify.sources.gdal import gdal_settings
from chunkify.sources.simple_itk import simple_itk

_GDAL_METHODS = {"linear": "bilinear", "cubic": "cubic", "area": "average"}
_ITK_METHODS = {"nearest": "sitkNearestNeighbor", "linear": "sitkLinear", "cubic": "sitkBSpline"}
_NO_CRS = "EPSG:3857"  # The warper needs a CRS, and any does if both sides have it.
_NEAREST_TOLERANCE, _BLEND_TOLERANCE = 1e-9, 1e-3
"""GDAL's allowed error in pixels, for nearest neighbours and for interpolation."""


def interpolate(
    values: np.ndarray,
    old: Grid,
    new: Grid,
    scales: tuple[float, ...] | None,
    method: str = "linear",
) -> np.ndarray:
    """Interpolate, or without `scales` take the nearest. NaN has no weight, and marks outside."""
    if new.kind == "raster":
        return _warp(values, old, new, scales, method)
    if method == "area":
        return _averaged(values, old, new)
    missing = np.isnan(values)
    if not missing.any():
        return _itk_resample(values, old, new, method if scales else "nearest")
    # A spline cannot leave voxels out, so beside nodata it is linear too.
    total = _itk_resample(np.where(missing, 0, values), old, new, "linear")
    with np.errstate(invalid="ignore", divide="ignore"):
        return total / _itk_resample(1.0 - missing, old, new, "linear")


def _averaged(values: np.ndarray, old: Grid, new: Grid) -> np.ndarray:
    """Average points spread over each new voxel, at least one for each old voxel in it."""
    lengths = np.linalg.norm(index_map(old, new)[:-1, :-1], axis=0)
    counts = np.maximum(np.ceil(lengths - 1e-6), 1).astype(int)
    fine = interpolate(values, old, new.rescale(counts * new.shape, 1 / counts), (1.0,))
    blocks = fine.reshape([n for pair in zip(new.shape, counts, strict=True) for n in pair])
    within = tuple(range(1, blocks.ndim, 2))
    with np.errstate(invalid="ignore"):
        return np.nansum(blocks, axis=within) / (~np.isnan(blocks)).sum(axis=within)


def _warp(
    values: np.ndarray, old: Grid, new: Grid, scales: tuple[float, ...] | None, method: str
) -> np.ndarray:
    import rasterio
    from rasterio.vrt import WarpedVRT
    from rasterio.warp import Resampling, reproject

    # Left alone, GDAL would widen its kernel by each tile's own ratio of sizes.
    options: dict[str, Any] = {"src_nodata": np.nan, "warp_mem_limit": 512}
    options |= {"YSCALE": repr(1 / scales[0]), "XSCALE": repr(1 / scales[1])} if scales else {}
    options["resampling"] = Resampling[_GDAL_METHODS[method]] if scales else Resampling.nearest
    with gdal_settings():
        if same_crs(old.crs, new.crs):
            # Pixel units, away from the identity and from whatever the real CRS wraps around.
            frame = Grid.from_transform(old.shape, (2, 0, 10, 0, -2, -10), _NO_CRS)
            goal = frame.remap(new.shape, index_map(old, new))
            out = np.full(new.shape, np.nan)
            places = {
                f"{end}_{key}": value
                for end, grid in (("src", frame), ("dst", goal))
                for key, value in _place(grid).items()
            }
            reproject(values, out, dst_nodata=np.nan, **places, **options)
            return out
        # Only a VRT takes a tolerance in every version of rasterio.
        tolerance = _BLEND_TOLERANCE if scales else _NEAREST_TOLERANCE
        options |= {"tolerance": tolerance, "nodata": np.nan, **_place(new)}
        if is_in_degrees(old.crs):  # Or GDAL would look only from -180 to 180.
            wkt = parse_crs(old.crs).to_wkt()
            middle = f',EXTENSION["CENTER_LONG","{old.middle[0]}"]]'
            options["src_crs"] = wkt[:-1] + middle if wkt.startswith("GEOGCS") else wkt
        profile = {"driver": "GTiff", "count": 1, "dtype": "float64", **_place(old)}
        with rasterio.MemoryFile() as memory:
            with memory.open(height=old.shape[0], width=old.shape[1], **profile) as file:
                file.write(values, 1)
            with (
                memory.open() as file,
                WarpedVRT(file, height=new.shape[0], width=new.shape[1], **options) as warped,
            ):
                return warped.read(1)


def _place(grid: Grid) -> dict[str, Any]:
    from rasterio import Affine

    return {"crs": parse_crs(grid.crs), "transform": Affine(*grid.transform)}


def _itk_resample(values: np.ndarray, old: Grid, new: Grid, method: str) -> np.ndarray:
    sitk = simple_itk()
    extra = 3 - new.ndim
    matrix = np.eye(4)
    matrix[extra:, extra:] = index_map(old, new)
    # A voxel halfway between two takes the later, despite rounding.
    nudge = 1e-9 if method == "nearest" else 0
    transform = sitk.AffineTransform(
        matrix[2::-1, 2::-1].ravel().tolist(), (matrix[2::-1, 3] + nudge).tolist()
    )
    resampler = sitk.ResampleImageFilter()
    resampler.SetNumberOfThreads(1)
    resampler.SetSize([*new.shape[::-1], *[1] * extra])
    resampler.SetTransform(transform)
    resampler.SetInterpolator(getattr(sitk, _ITK_METHODS[method]))
    resampler.SetDefaultPixelValue(math.nan)
    image = sitk.GetImageFromArray(values.reshape((1,) * extra + old.shape), isVector=False)
    return np.reshape(sitk.GetArrayFromImage(resampler.Execute(image)), new.shape)
