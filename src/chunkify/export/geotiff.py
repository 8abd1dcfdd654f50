"""Write a source as a Cloud Optimized GeoTIFF."""

import errno
import math
import os
import re
import xml.etree.ElementTree as ElementTree
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chunkify.errors import UsageError
from chunkify.export.writers import Channels, common_type, slabs_to_write
from chunkify.sources.gdal import gdal_settings
from chunkify.sources.source import Source

_CLASS_NAMES = ".aux.xml"
_SIDECARS = (_CLASS_NAMES, ".ovr", ".msk", ".msk.ovr")
_WORLD_FILES = (".tfw", ".tifw", ".tiffw")
_MOST_CATEGORIES = 1 << 16
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


class _Written(NamedTuple):
    """A window of the file, with the checksums of its values and of its mask."""

    window: Any
    values: int
    mask: int | None


def sidecars(path: Path) -> list[Path]:
    """List the sidecars that would give a new TIFF an earlier one's mask, names or position."""
    world_files = map(path.with_suffix, _WORLD_FILES if path.exists() else ())
    return [*(path.with_name(path.name + suffix) for suffix in _SIDECARS), *world_files]


def write_geotiff(path: str, channels: Channels) -> None:
    """Write a COG, by way of a plain TIFF, since GDAL makes one only from another file."""
    import rasterio.shutil
    from rasterio._err import CPLE_BaseError

    source = channels(None)
    plain = f"{path}.plain"
    if source.grid.ndim != 2:
        raise UsageError(
            f"{source.path} has one axis, and a TIFF has two or three. Export it as .npy."
        )
    holds_classes = source.categorical or any(band.holds_classes for band in source.bands)
    options = {"compress": "deflate", "bigtiff": "if_safer"}
    options["overview_resampling"] = "nearest" if holds_classes else "average"
    try:
        with gdal_settings(), rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
            written = _write_plain_tiff(plain, source)
            rasterio.shutil.copy(plain, path, driver="COG", **options)
            os.remove(plain)
            is_whole = _reads_back(path, written)
    except (CPLE_BaseError, rasterio.errors.RasterioError, SystemError) as error:
        raise OSError(errno.EIO, f"GDAL failed ({error.__cause__ or error})") from error
    except UnicodeEncodeError as error:
        raise OSError(errno.EILSEQ, "GDAL takes only folders whose names are UTF-8") from error
    if not is_whole:
        raise OSError(errno.EIO, "GDAL wrote only a part of it")
    if len(source.bands) == 1:
        _write_class_names(path, source.class_names)


def _reads_back(path: str, written: list[_Written]) -> bool:
    """Whether the file holds what was written. GDAL hides write failures while it closes."""
    import rasterio

    with rasterio.open(path) as file:
        for window, values, mask in written:
            if _checksum(file.read(window=window)) != values:
                return False
            if mask is not None and _checksum(file.read_masks(1, window=window) != 0) != mask:
                return False
    return True


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data)


def _as_xml(text: str) -> str:
    """Spell out the control characters that XML cannot hold."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def _write_class_names(path: str, names: dict[int, str]) -> None:
    """Write class names to the sidecar that GDAL and QGIS read. A TIFF has no place for them."""
    if not names or not 0 <= min(names) <= max(names) < _MOST_CATEGORIES:
        return
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for number in range(max(names) + 1):
        ElementTree.SubElement(categories, "Category").text = _as_xml(names.get(number, ""))
    ElementTree.ElementTree(root).write(path + _CLASS_NAMES, "utf-8", xml_declaration=False)


def _write_plain_tiff(path: str, source: Source) -> list[_Written]:
    """Write a TIFF without overviews, and return the checksums of its windows."""
    import rasterio

    grid = source.grid
    dtype = common_type(source.dtype)
    nodata_values = {None if math.isnan(band.nodata) else band.nodata for band in source.bands}
    profile = {
        "driver": "GTiff",
        "height": grid.shape[0],
        "width": grid.shape[1],
        "count": len(source.bands),
        "dtype": dtype.name,
        "nodata": next(iter(nodata_values)) if len(nodata_values) == 1 else None,
        "compress": "deflate",
        "zlevel": 1,
        "bigtiff": "if_safer",
        "photometric": "minisblack",
    }
    if grid.located:
        profile |= {"crs": grid.crs, "transform": rasterio.Affine(*grid.transform)}
    fits_palette = len(source.bands) == 1 and dtype.name in ("uint8", "uint16")
    has_palette = fits_palette and isinstance(source.rgb, np.ndarray)
    if has_palette:
        profile["photometric"] = "palette"
    written = []
    with rasterio.open(path, "w", **profile) as file:
        if has_palette:
            file.write_colormap(1, dict(enumerate(map(tuple, np.array(source.rgb).T.tolist()))))
        if len(source.bands) == 1:
            file.update_tags(
                1, **{f"CLASS_{n}": _as_xml(name) for n, name in source.class_names.items()}
            )
        file.descriptions = [_as_xml(band.name or "") for band in source.bands]
        file.scales = tuple(band.scale for band in source.bands)
        file.offsets = tuple(band.offset for band in source.bands)
        for box, slab in slabs_to_write(source):
            window = rasterio.windows.Window.from_slices(*box)
            data = slab.data.astype(dtype, order="C")
            mask = None
            file.write(data, window=window)
            if nodata_values == {None} and file.nodata is None and np.isnan(slab.data).any():
                file.nodata = math.nan
            # A GeoTIFF has one nodata value and one mask for all its bands.
            if source.masked or len(nodata_values) > 1:
                valid = slab.full_mask() & (slab.data != source.nodata[:, None, None])
                mask = valid.all(axis=0)
                file.write_mask(mask, window=window)
            written.append(
                _Written(window, _checksum(data), None if mask is None else _checksum(mask))
            )
    return written
