"""Write a source as NRRD, NIfTI, GeoTIFF or `.npy`, a slab at a time."""

import contextlib
import math
import xml.etree.ElementTree as ElementTree
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry import Box, slab_shape, tiles, whole
from chunkify.sources.formats.nifti import UNIT_MM
from chunkify.sources.gdal import gdal_settings
from chunkify.sources.source import Slab, Source, Workspace
from chunkify.sources.units import millimetres

Channels = Callable[[range | None], Source]
"""A source for some of a field's channels, or for all."""

SIDECAR = ".aux.xml"
_MOST_CATEGORIES = 1 << 16
_SLAB_VALUES = 1 << 23
_NIFTI_MM, _SCANNER = 2, 1
_NRRD_TYPES = {"float32": "float", "float64": "double"}


def _slabs(source: Source) -> Iterator[tuple[Box, Slab]]:
    """In C order, so that their bytes can follow one another."""
    shape = source.grid.shape
    size = slab_shape(shape, (1,) * len(shape), _SLAB_VALUES // len(source.bands))
    with Workspace() as workspace:
        read = source.open(workspace)
        for box in tiles(whole(shape), size):
            yield box, read(box)


def _common_type(dtype: np.dtype) -> np.dtype:
    """For formats without bool and float16."""
    return np.dtype({"?": "u1", "e": "<f4"}.get(dtype.char, dtype.newbyteorder("<")))


def _write_channel_after_channel(file: Any, channels: Channels, dtype: np.dtype) -> None:
    for number in range(len(channels(None).bands)):
        for _, slab in _slabs(channels(range(number, number + 1))):
            file.write(slab.data.astype(dtype).tobytes())


def _gzip(file: Any) -> Any:
    from isal import igzip

    return igzip.IGzipFile("", "wb", fileobj=file)


def write_npy(path: str, channels: Channels) -> None:
    source = channels(None)
    shape = source.grid.shape
    if len(source.bands) > 1:
        shape = (len(source.bands), *shape)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": source.dtype.str, "fortran_order": False, "shape": shape}
        )
        _write_channel_after_channel(file, channels, source.dtype)


def write_nrrd(path: str, channels: Channels) -> None:
    source = channels(None)
    grid, dtype, vector = source.grid, _common_type(source.dtype), len(source.bands) > 1
    unit = source.frame.get("nrrd_unit")
    columns = (grid.affine[:-1].T / (millimetres(unit) or 1)).tolist()
    vectors = [f"({','.join(map(repr, column))})" for column in columns]
    sizes, directions = list(map(str, grid.shape[::-1])), vectors[-2::-1]
    kinds = ["domain"] * grid.ndim
    if vector:  # The channels are the fastest axis.
        sizes, directions = [str(len(source.bands)), *sizes], ["none", *directions]
        kinds = ["vector", *kinds]
    header = {
        "type": _NRRD_TYPES.get(dtype.name, dtype.name),
        "dimension": len(sizes),
        **(
            {"space": "left-posterior-superior"}
            if grid.ndim == 3
            else {"space dimension": grid.ndim}
        ),
        "sizes": " ".join(sizes),
        "space directions": " ".join(directions),
        "kinds": " ".join(kinds),
        "endian": "little",
        "encoding": "gzip",
        "space origin": vectors[-1],
    }
    if unit:
        header["space units"] = " ".join([f'"{unit}"'] * grid.ndim)
    with open(path, "wb") as file:
        file.write(
            "".join(["NRRD0004\n", *(f"{k}: {v}\n" for k, v in header.items()), "\n"]).encode()
        )
        with _gzip(file) as stream:
            for _, slab in _slabs(source):
                stream.write(np.moveaxis(slab.data, 0, -1).astype(dtype).tobytes())


def write_nifti(path: str, channels: Channels) -> None:
    import nibabel

    source = channels(None)
    grid, dtype = source.grid, _common_type(source.dtype)
    affine = np.eye(4)
    affine[: grid.ndim, : grid.ndim], affine[: grid.ndim, 3] = (
        grid.affine[:-1, -2::-1],
        grid.affine[:-1, -1],
    )
    affine[:2] *= -1
    shape = grid.shape[::-1]
    if len(source.bands) > 1:
        shape = (*shape, *[1] * (3 - grid.ndim), len(source.bands))
    header = (nibabel.Nifti1Header if max(shape) < 2**15 else nibabel.Nifti2Header)(endianness="<")
    header.set_data_dtype(dtype)
    header.set_data_shape(shape)
    _set_forms(header, affine, source)
    header.set_slope_inter(1, 0)
    with (
        open(path, "wb") as file,
        _gzip(file) if path.lower().endswith(".gz") else contextlib.nullcontext(file) as stream,
    ):
        header.write_to(stream)
        _write_channel_after_channel(stream, channels, dtype)


def _set_forms(header: Any, affine: np.ndarray, source: Source) -> None:
    """With the source's own codes and units, so that each tool puts the two in one place."""
    frame = source.frame
    units = frame.get("xyzt_units", _NIFTI_MM)
    affine[:3] /= UNIT_MM.get(units % 8, 1.0)
    qform = np.array(frame.get("qform_from_sform", np.eye(4))) @ affine
    codes = [frame.get(name, 0) for name in ("qform_code", "sform_code")]
    qform_code, sform_code = codes if any(codes) else (_SCANNER, _SCANNER)
    header.set_qform(qform, qform_code)
    header.set_sform(affine, sform_code)
    if not source.grid.located and np.allclose(affine, header.get_base_affine()):
        # The source gave no position. Tools differ on where that is, so give none either.
        header["qform_code"] = header["sform_code"] = 0
    header["xyzt_units"] = units


def write_geotiff(path: str, channels: Channels) -> None:
    """A COG. GDAL makes one only from another file."""
    import rasterio.shutil

    source, plain = channels(None), f"{path}.plain"
    grid = source.grid
    if grid.ndim != 2:
        raise UsageError(
            f"{source.path} has {grid.ndim} axes, and a GeoTIFF has 2. Export it as .nrrd, .nii.gz "
            "or .npy."
        )
    holds_classes = source.categorical or any(band.holds_classes for band in source.bands)
    options = {"compress": "deflate", "bigtiff": "if_safer"}
    with gdal_settings(), rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        _write_plain_tiff(plain, source)
        resampling = "nearest" if holds_classes else "average"
        rasterio.shutil.copy(plain, path, driver="COG", overview_resampling=resampling, **options)
        rasterio.shutil.delete(plain)
    if len(source.bands) == 1:
        _write_class_names(path, source.class_names)


def _write_class_names(path: str, names: dict[int, str]) -> None:
    """Into the sidecar where GDAL and QGIS look for them, since a TIFF has no place for them."""
    if not names or not 0 <= min(names) <= max(names) < _MOST_CATEGORIES:
        return
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for number in range(max(names) + 1):
        ElementTree.SubElement(categories, "Category").text = names.get(number)
    ElementTree.ElementTree(root).write(path + SIDECAR, "utf-8", xml_declaration=False)


def _write_plain_tiff(path: str, source: Source) -> None:
    import rasterio

    grid, dtype = source.grid, _common_type(source.dtype)
    values = {None if math.isnan(band.nodata) else band.nodata for band in source.bands}
    profile = {
        "driver": "GTiff",
        "height": grid.shape[0],
        "width": grid.shape[1],
        "count": len(source.bands),
        "dtype": dtype.name,
        "nodata": next(iter(values)) if len(values) == 1 else None,
        "compress": "deflate",
        "zlevel": 1,
        "bigtiff": "if_safer",
        "photometric": "minisblack",
    }
    if grid.located:
        profile |= {"crs": grid.crs, "transform": rasterio.Affine(*grid.transform)}
    has_palette = isinstance(source.rgb, np.ndarray) and len(source.bands) == 1
    if has_palette := has_palette and dtype.name in ("uint8", "uint16"):
        profile["photometric"] = "palette"
    with rasterio.open(path, "w", **profile) as file:
        if has_palette:
            file.write_colormap(1, dict(enumerate(map(tuple, np.array(source.rgb).T.tolist()))))
        if len(source.bands) == 1:
            file.update_tags(1, **{f"CLASS_{n}": name for n, name in source.class_names.items()})
        file.descriptions = [band.name for band in source.bands]
        file.scales, file.offsets = zip(
            *((band.scale, band.offset) for band in source.bands), strict=True
        )
        for box, slab in _slabs(source):
            window = rasterio.windows.Window.from_slices(*box)
            file.write(slab.data.astype(dtype), window=window)
            if values == {None} and file.nodata is None and np.isnan(slab.data).any():
                file.nodata = math.nan
            if source.masked or len(values) > 1:  # A GeoTIFF has one nodata value and one mask.
                valid = slab.full_mask() & (slab.data != source.nodata[:, None, None])
                file.write_mask(valid.all(axis=0), window=window)


WRITERS = {
    ".nrrd": write_nrrd,
    ".nii": write_nifti,
    ".nii.gz": write_nifti,
    ".tif": write_geotiff,
    ".tiff": write_geotiff,
    ".npy": write_npy,
}
