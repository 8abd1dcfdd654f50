"""Everything that GDAL reads, through rasterio."""

import contextlib
import functools
import math
import os
import xml.etree.ElementTree as ElementTree
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.geometry.boxes import Box, Shape, relative, round_up
from chunkify.geometry.grids import Grid
from chunkify.sources.declared import checked_grid, stored_dtype
from chunkify.sources.formats import pictures
from chunkify.sources.formats.lengths import check_envi_length
from chunkify.sources.formats.sentinel import with_product_metadata
from chunkify.sources.gdal import (
    dataset,
    files_found,
    gdal_name,
    gdal_settings,
    plain_name,
    raising_failures,
    reading,
)
from chunkify.sources.ops.combine import RGB, common_dtype
from chunkify.sources.ops.values import as_held
from chunkify.sources.source import Band, Origin, Read, Slab, Source, Workspace
from chunkify.spec.rules import FieldRules

_CATEGORIES = "PAMRasterBand[1]/CategoryNames/Category"
_HUGE = 1e30
_STREAMED_DRIVERS = ("GTiff", "JP2OpenJPEG", "PNG", "JPEG", "WEBP")
_NEAR = 1e-5  # GDAL takes a float for nodata only if it is nearer to it than this share.


@dataclass(frozen=True)
class _Raster:
    """What is read from a file. Bands count from 1, as in GDAL."""

    path: str
    bands: tuple[int, ...]
    dtype: np.dtype
    block_height: int
    has_mask: bool
    alpha: int | None
    alpha_may_be_data: bool
    nodata: tuple[float, ...]
    opening: dict[str, str]
    """The driver, and its options."""


@contextlib.contextmanager
def opened_raster(path: str, **options: str) -> Iterator[Any]:
    """Open a raster with rasterio."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(gdal_settings())
        stack.enter_context(raising_failures())
        if access.is_plain(path):  # The system's errors are clearer than GDAL's.
            access.read_start(path, 0)
        file = stack.enter_context(dataset(gdal_name(path), **options))
        companions = None if options or access.is_plain(path) else _sidecars_to_copy(path, file)
        if companions is not None:
            local = stack.enter_context(access.on_disk(path, companions))
            file = stack.enter_context(dataset(local, **options))
        yield file


def _sidecars_to_copy(path: str, file: Any) -> list[str] | None:
    """Return the sidecars to copy to a disk with a raster, or None if it needs no copy.

    Through Python, GDAL is told wrongly where a file ends, so it reads no world file or `.prj`.
    """
    if file.driver == "VRT" or (file.driver == "GTiff" and not file.transform.is_identity):
        return None
    _ = file.transform, file.crs, file.files  # It looks for sidecars only when it is asked.
    others = sorted(os.path.basename(name) for name in files_found() - {path})
    is_binary = all(name.lower().endswith((".aux.xml", ".msk", ".ovr")) for name in others)
    return None if file.driver in _STREAMED_DRIVERS and is_binary else others


def inspect_raster(path: str, rules: FieldRules) -> Source:
    from rasterio.errors import RasterioIOError

    try:
        with opened_raster(path) as file:
            source = raster_source(path, file, rules)
    except RasterioIOError:
        if not path.lower().endswith(pictures.PILLOW_SUFFIXES):
            raise
        return pictures.inspect_picture(path)
    return source if rules.has_early_defaults else with_product_metadata(source)


def raster_source(path: str, file: Any, rules: FieldRules) -> Source:
    from rasterio.enums import ColorInterp

    alpha = rules.alpha
    _check_single(path, file)
    check_envi_length(path, file)
    colours = dict(zip(file.indexes, file.colorinterp, strict=True))
    alpha_bands = [
        n for n in file.indexes[1:] if colours[n] == ColorInterp.alpha and alpha != "channel"
    ]
    numbers = tuple(n for n in file.indexes if n not in alpha_bands[:1])
    type_names = [file.dtypes[n - 1].replace("complex_int16", "complex64") for n in numbers]
    dtypes = [stored_dtype(path, np.dtype(name)) for name in type_names]
    columns = file.descriptions, file.nodatavals, file.scales, file.offsets, file.units
    details = list(zip(*columns, strict=True))
    bands = tuple(_band(dtype, *details[n - 1]) for n, dtype in zip(numbers, dtypes, strict=True))
    flags = file.mask_flag_enums
    has_mask = any(
        _needs_gdals_mask(set(flags[n - 1]), file.nodatavals[n - 1], band)
        for n, band in zip(numbers, bands, strict=True)
    )
    grid, notes = _grid(path, file)
    block: Shape = tuple(map(min, file.block_shapes[0], grid.shape))
    may_be_data = alpha is None and file.driver not in ("PNG", "WEBP", "GIF")
    files = tuple(_files_under(file, {path}))
    if not access.is_plain(path) and file.driver != "VRT":  # They may be those of a copy.
        files = tuple(join(os.path.dirname(path), os.path.basename(name)) for name in files)
    files = tuple(name for name in files if name != path)
    turn = (
        pictures.orientation(path, file.driver) if file.driver != "GTiff" or not grid.located else 1
    )
    raster = _Raster(
        path,
        numbers,
        common_dtype(dtypes, path),
        block[0],
        has_mask,
        alpha_bands[0] if alpha_bands else None,
        may_be_data,
        tuple(band.nodata for band in bands),
        _open_options(file.driver, bool(files)),
    )
    opener = functools.partial(_open, raster)
    return Source(
        path,
        grid,
        raster.dtype,
        bands,
        opener,
        masked=has_mask or bool(alpha_bands),
        block=block,
        sequential=file.driver in ("PNG", "JPEG") or block == grid.shape,
        memory=2 * math.prod(block) * file.count * raster.dtype.itemsize,
        categorical=ColorInterp.palette in colours.values(),
        rgb=_rgb(file, [colours[n].name for n in numbers]),
        class_names=_category_names(files),
        jpeg_opener=opener if file.driver == "JPEG" else None,
        origin=Origin(
            files=files,
            notes=notes,
            orientation=1 if grid.located else turn,
            is_lossy=file.driver == "JPEG" or "JPEG" in _compression(file),
        ),
    )


def _needs_gdals_mask(flags: set[Any], tag: float | None, band: Band) -> bool:
    """Return whether neither alpha nor nodata tells which pixels GDAL calls valid."""
    from rasterio.enums import MaskFlags

    if flags == {MaskFlags.nodata}:  # GDAL cuts the fraction off an integer band's tag.
        return math.isnan(band.nodata) and tag is not None and not math.isnan(tag)
    return not flags & {MaskFlags.all_valid, MaskFlags.alpha}


def _check_single(path: str, file: Any) -> None:
    """Refuse a file with several rasters or pages, of which GDAL would give the first."""
    if not file.count or file.subdatasets:
        raise SourceError(
            f"{path} holds several rasters ({listing(file.subdatasets, 3)}). Save the one that "
            "you need with gdal_translate, as a GeoTIFF or a VRT."
        )


def _compression(file: Any) -> str:
    return file.tags(ns="IMAGE_STRUCTURE").get("COMPRESSION", "")


def _open_options(driver: str, has_sidecars: bool) -> dict[str, str]:
    """Return options to skip a GeoTIFF's CRS, which is most of opening it. Pixels need none.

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
    """Yield a VRT's files and those of nested VRTs, which GDAL does not list."""
    import rasterio

    for name in file.files:
        path = plain_name(name)
        path = path if access.is_plain(path) else join(path, "")
        yield path
        if name.lower().endswith(".vrt") and join(path, "") not in seen:
            seen.add(join(path, ""))
            with rasterio.open(name) as inner:
                yield from _files_under(inner, seen)


def _band(
    dtype: np.dtype,
    name: str | None,
    nodata: float | None,
    scale: float,
    offset: float,
    unit: str | None,
) -> Band:
    """Make a band with nodata as its type holds it. A value that no pixel can have is dropped."""
    value = math.nan if nodata is None else nodata
    if not (dtype.kind == "f" and math.isinf(value)):
        value = as_held(value, dtype)
    return Band(name or None, value, scale or 1.0, offset, nodata is not None, unit=unit or "")


def _grid(path: str, file: Any) -> tuple[Grid, tuple[str, ...]]:
    crs = file.crs.to_wkt() if file.crs else None
    if file.driver == "PNM" and len(file.files) == 1:
        return pictures.picture_grid(file.shape), ()  # rasterio gives stray memory as its place.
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
    """Read class names from GDAL's sidecar, which rasterio does not give."""
    for name in files:
        if name.lower().endswith(".aux.xml"):
            with contextlib.suppress(OSError, ElementTree.ParseError):
                found = ElementTree.fromstring(access.read_start(name)).iterfind(_CATEGORIES)
                return {number: item.text for number, item in enumerate(found) if item.text}
    return {}


def _open(raster: _Raster, workspace: Workspace) -> Read:
    """Read whole rows of blocks, and keep the rest for the next slab, so each is decoded once."""
    with reading(raster.path):
        file = workspace.enter_context(opened_raster(raster.path, **raster.opening))
    held: tuple[Box, Slab] | None = None

    def read(box: Box) -> Slab:
        nonlocal held
        rows, columns = box
        head = None
        if held and _begins_in(box, held[0]):
            held_stop = held[0][0].stop
            head = held[1][:, *relative(box, held[0])]
            if rows.stop <= held_stop:
                return head
            head = _join([head])  # A copy, so that the old rows can go before the new ones come.
            rows = slice(held_stop, rows.stop)
        held = None
        stop = min(round_up(rows.stop, raster.block_height), file.height)
        area = slice(rows.start, stop), columns
        with reading(raster.path):
            slab = _read_window(raster, file, area)
        if stop > rows.stop:
            held = area, slab
        slab = slab[:, : rows.stop - rows.start]
        return slab if head is None else _join([head, slab])

    return read


def _begins_in(box: Box, area: Box) -> bool:
    """Whether a box has an area's columns, and its first row is among the area's rows."""
    return box[1] == area[1] and area[0].start <= box[0].start < area[0].stop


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
    for plane, number, nodata in zip(data, raster.bands, raster.nodata, strict=True):
        if file.dtypes[number - 1].startswith("float") and _has_nearly_nodata(plane, nodata):
            is_masked = file.read_masks(number, window=window) == 0
            plane[is_masked & _is_near(plane, nodata)] = nodata
    mask = file.read_masks(raster.bands, window=window) != 0 if raster.has_mask else None
    if raster.alpha:
        alpha = file.read(raster.alpha, window=window)
        visible = alpha != 0
        partial = visible & (alpha != 255) & (alpha != 65535)
        if raster.alpha_may_be_data and partial.mean() > 0.5:
            raise SourceError(
                f"{raster.path}: band {raster.alpha} is tagged as alpha but looks like data, such "
                "as near infrared. Say which it is with --alpha channel or --alpha mask."
            )
        mask = np.broadcast_to(visible, data.shape) if mask is None else mask & visible
    return Slab(data, mask)


def _has_nearly_nodata(values: np.ndarray, nodata: float) -> bool:
    """Return whether a nodata tag may be rounded. GDAL then says which pixels it stands for."""
    if not math.isfinite(nodata) or nodata == 0:
        return False
    return bool((_is_near(values, nodata) & (values != nodata)).any())


def _is_near(values: np.ndarray, nodata: float) -> np.ndarray:
    """Mark values near nodata. GDAL's test overflows for the largest floats: all are equal."""
    low, high = sorted((nodata * (1 - _NEAR), nodata * (1 + _NEAR)))
    if abs(nodata) > _HUGE:
        low, high = (-np.inf, -_HUGE) if nodata < 0 else (_HUGE, np.inf)
    return (values >= low) & (values <= high)
