"""Everything that GDAL reads, through rasterio."""

import contextlib
import functools
import math
import os
import threading
import warnings
import xml.etree.ElementTree as ElementTree
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry import Box, Grid, Shape, relative, round_up
from chunkify.sizes import MIB
from chunkify.sources.formats.raster_lengths import check_length
from chunkify.sources.ops.combine import RGB, common_dtype
from chunkify.sources.source import (
    Band,
    Hints,
    Read,
    Slab,
    Source,
    Workspace,
    blaming,
    checked_grid,
    stored_dtype,
)

_CACHE_BYTES = 64 * MIB  # Readers keep the rows that they need again themselves.
_ANIMATED = ("PNG", "GIF", "WEBP")
_SETTINGS = {
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # Look for sidecars by name, in folders of any size.
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # That shortcut reads a truncated file without an error.
    "GTIFF_IGNORE_READ_ERRORS": "NO",
}


@dataclass(frozen=True)
class _Raster:
    """What is read from a file. Bands count from 1, as in GDAL."""

    path: str
    name: str
    """What GDAL opens."""
    bands: tuple[int, ...]
    dtype: np.dtype
    block_height: int
    has_mask: bool
    alpha: int | None
    doubt_alpha: bool
    opening: dict[str, str]
    """The driver, and its options."""


_cache_lock = threading.Lock()
_cache_sizes: list[int] = []  # What each block under way found. The first is the user's own.


@contextlib.contextmanager
def _small_cache() -> Iterator[None]:
    """GDAL has one cache for all threads, so the last to leave gives the user's size back."""
    from rasterio.env import get_gdal_config, set_gdal_config

    with _cache_lock:
        _cache_sizes.append(get_gdal_config("GDAL_CACHEMAX"))
        set_gdal_config("GDAL_CACHEMAX", _CACHE_BYTES)
    try:
        yield
    finally:
        with _cache_lock:
            set_gdal_config("GDAL_CACHEMAX", _cache_sizes.pop())


@contextlib.contextmanager
def gdal_settings() -> Iterator[None]:
    import rasterio

    # catch_warnings is not safe in threads, and a raster without a position is ordinary here.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    with _small_cache(), rasterio.Env(**_SETTINGS):
        yield


@contextlib.contextmanager
def opened_raster(path: str, name: str = "") -> Iterator[Any]:
    """`name` is GDAL's for one of several rasters in the file."""
    import rasterio

    with open(path, "rb"):  # The system's error for a missing file is clearer than GDAL's.
        pass
    with gdal_settings(), rasterio.open(name or path) as file:
        yield file


def netcdf_variables(path: str) -> dict[str, str]:
    """GDAL's name for each variable that it can read as a raster."""
    with opened_raster(path) as file:
        if file.count:
            return {file.tags(1).get("NETCDF_VARNAME", ""): path}
        names = (name.rpartition(":")[2].lstrip("/") for name in file.subdatasets)
        return {name: f'NETCDF:"{path}":{name}' for name in names}


def inspect_raster(path: str, hints: Hints, name: str = "") -> Source:
    with opened_raster(path, name) as file:
        return raster_source(path, file, hints, name)


def raster_source(path: str, file: Any, hints: Hints, name: str = "") -> Source:
    from rasterio.enums import ColorInterp, MaskFlags

    alpha = hints.alpha
    _check_single(path, file)
    check_length(path, file)
    colours = dict(zip(file.indexes, file.colorinterp, strict=True))
    tagged = [n for n in file.indexes[1:] if colours[n] == ColorInterp.alpha and alpha != "channel"]
    numbers = tuple(n for n in file.indexes if n not in tagged[:1])
    names = [file.dtypes[n - 1].replace("complex_int16", "complex64") for n in numbers]
    dtypes = [stored_dtype(path, np.dtype(own)) for own in names]
    details = list(zip(file.descriptions, file.nodatavals, file.scales, file.offsets, strict=True))
    bands = tuple(_band(dtype, *details[n - 1]) for n, dtype in zip(numbers, dtypes, strict=True))
    explained = {MaskFlags.all_valid, MaskFlags.alpha}
    has_mask = any(
        not explained.intersection(flags) and flags != [MaskFlags.nodata]
        for flags in (list(file.mask_flag_enums[n - 1]) for n in numbers)
    )
    grid, notes = _grid(path, file)
    block: Shape = tuple(map(min, file.block_shapes[0], grid.shape))
    doubt = alpha is None and file.driver not in ("PNG", "WEBP", "GIF")
    files = tuple(own for own in _files_under(file, {path}) if own != path)
    raster = _Raster(
        path,
        name or path,
        numbers,
        common_dtype(dtypes, path),
        block[0],
        has_mask,
        (tagged or [None])[0],
        doubt,
        _opening(file.driver, bool(files)),
    )
    return Source(
        path,
        grid,
        raster.dtype,
        bands,
        functools.partial(_open, raster),
        files=files,
        masked=has_mask or bool(tagged),
        block=block,
        sequential=file.driver in ("PNG", "JPEG") or block == grid.shape,
        memory=2 * math.prod(block) * file.count * raster.dtype.itemsize,
        categorical=ColorInterp.palette in colours.values(),
        rgb=_rgb(file, [colours[n].name for n in numbers]),
        class_names=_category_names(files),
        notes=notes,
    )


def _check_single(path: str, file: Any) -> None:
    """GDAL would give the first of several rasters, pages or frames."""
    if not file.count or (file.subdatasets and file.driver != "netCDF"):
        raise SourceError(
            f"{path} holds several rasters ({listing(file.subdatasets, 3)}). Save the one that "
            "you need with gdal_translate, as a GeoTIFF or a VRT."
        )
    if file.driver in _ANIMATED and (frames := _frames(path)) > 1:
        raise SourceError(
            f"{path} is an animation of {frames} frames. Save them as files of their own, and "
            "give those as cases, or as one volume with {z} in a pattern."
        )


def _frames(path: str) -> int:
    from PIL import Image

    # Its own class opens a file without Pillow's limit on size, which is for decoding.
    Image.init()
    with open(path, "rb") as file:
        start = file.read(16)
        for name in _ANIMATED:
            factory, accepts = Image.OPEN[name]
            if accepts and accepts(start) is True:
                file.seek(0)
                return int(getattr(factory(file, path), "n_frames", 1))
    return 1


def _opening(driver: str, has_sidecars: bool) -> dict[str, str]:
    """Looking up a GeoTIFF's CRS takes most of opening it, and its pixels need none.

    The option also hides sidecars, whose nodata is what a sparse file's missing tiles hold.
    """
    is_alone = driver == "GTiff" and not has_sidecars
    return {"driver": driver, "GEOREF_SOURCES": "NONE"} if is_alone else {}


def _rgb(file: Any, colours: list[str]) -> list[int] | np.ndarray | None:
    if colours == ["palette"] and file.dtypes[0] == "uint8":
        entries = file.colormap(1)
        return np.array([entries.get(n, (0, 0, 0))[:3] for n in range(256)], np.uint8).T
    if set(RGB) <= set(colours):
        return [colours.index(name) for name in RGB]
    if colours != ["gray"]:
        return None
    bits = int(file.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8))
    return np.array([np.linspace(0, 255, 2**bits)] * 3, np.uint8) if bits < 8 else [0, 0, 0]


def _files_under(file: Any, seen: set[str]) -> Iterator[str]:
    """GDAL lists the files that a VRT names, but not those of a VRT among them."""
    import rasterio

    for name in file.files:
        yield name
        if name.lower().endswith(".vrt") and os.path.normpath(name) not in seen:
            seen.add(os.path.normpath(name))
            with rasterio.open(name) as inner:
                yield from _files_under(inner, seen)


def _band(
    dtype: np.dtype, name: str | None, nodata: float | None, scale: float, offset: float
) -> Band:
    """Nodata as the band's own type holds it. One that no pixel can have is none."""
    value = math.nan if nodata is None else nodata
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            value = float(dtype.type(value))
    elif not (
        float(value).is_integer() and np.iinfo(dtype).min <= value <= float(np.iinfo(dtype).max)
    ):
        value = math.nan
    return Band(name or None, value, scale or 1.0, offset, nodata is not None)


def _grid(path: str, file: Any) -> tuple[Grid, tuple[str, ...]]:
    crs = file.crs.to_wkt() if file.crs else None
    grid = checked_grid(path, Grid.from_transform(file.shape, tuple(file.transform), crs))
    if not file.transform.is_identity:
        return grid, ()
    note = (
        f"{path} is placed only by control points or RPCs, so it is kept without a position. "
        "Run gdalwarp on it first to keep one."
    )
    if file.gcps[0] or file.rpcs:
        return replace(grid, located=False, crs=None), (note,)
    return replace(grid, located=bool(crs)), ()


def _category_names(files: tuple[str, ...]) -> dict[int, str]:
    """Class names from GDAL's sidecar, which rasterio does not give."""
    for name in files:
        if name.lower().endswith(".aux.xml"):
            with contextlib.suppress(OSError, ElementTree.ParseError):
                found = ElementTree.parse(name).iterfind("PAMRasterBand[1]/CategoryNames/Category")
                return {number: item.text for number, item in enumerate(found) if item.text}
    return {}


def _open(raster: _Raster, workspace: Workspace) -> Read:
    """Read whole rows of blocks, and keep the rest for the next slab, so each is decoded once."""
    import rasterio

    workspace.enter_context(gdal_settings())
    with blaming(raster.path):
        file = workspace.enter_context(rasterio.open(raster.name, **raster.opening))
    held: list[tuple[Box, Slab]] = []

    def read(box: Box) -> Slab:
        rows, columns = box
        head = None
        if (
            held
            and held[0][0][1] == columns
            and held[0][0][0].start <= rows.start < held[0][0][0].stop
        ):
            head = held[0][1][:, *relative(box, held[0][0])]
            if rows.stop <= held[0][0][0].stop:
                return head
            head = _join([head])  # A copy, so that the old rows can go before the new ones come.
            rows = slice(held[0][0][0].stop, rows.stop)
        held.clear()
        stop = min(round_up(rows.stop, raster.block_height), file.height)
        area = slice(rows.start, stop), columns
        with blaming(raster.path):
            slab = _read_window(raster, file, area)
        if stop > rows.stop:
            held.append((area, slab))
        slab = slab[:, : rows.stop - rows.start]
        return slab if head is None else _join([head, slab])

    return read


def _join(slabs: list[Slab]) -> Slab:
    masks = [slab.mask for slab in slabs if slab.mask is not None]
    data = np.concatenate([slab.data for slab in slabs], axis=1)
    return Slab(data, np.concatenate(masks, axis=1) if masks else None)


def _read_window(raster: _Raster, file: Any, box: Box) -> Slab:
    window = tuple((part.start, part.stop) for part in box)
    if len({file.dtypes[n - 1] for n in raster.bands}) == 1:
        data = file.read(raster.bands, window=window)
    else:
        data = np.stack([file.read(n, window=window).astype(raster.dtype) for n in raster.bands])
    mask = file.read_masks(raster.bands, window=window) != 0 if raster.has_mask else None
    if raster.alpha:
        alpha = file.read(raster.alpha, window=window)
        visible = alpha != 0
        partial = visible & (alpha != 255) & (alpha != 65535)
        if raster.doubt_alpha and partial.mean() > 0.5:
            raise SourceError(
                f"{raster.path}: band {raster.alpha} is tagged as alpha but looks like data, such "
                "as near infrared. Say which it is with --alpha channel or --alpha mask."
            )
        mask = np.broadcast_to(visible, data.shape) if mask is None else mask & visible
    return Slab(data, mask)
