"""Write a source as NRRD, MetaImage, NIfTI, a TIFF stack or `.npy`, a slab at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from chunkify.geometry.boxes import Box, slab_shape, tiles, whole
from chunkify.sources.formats.nifti import UNIT_MM
from chunkify.sources.source import Slab, Source, Workspace
from chunkify.sources.units import millimetres

Channels = Callable[[range | None], Source]
"""A source for some of a field's channels, or for all."""

_SLAB_VALUES = 1 << 23
_NIFTI_MM = 2
_NIFTI_SCANNER_CODE = 1
_NRRD_TYPES = {"float32": "float", "float64": "double"}
_META_INTEGERS = {1: "CHAR", 2: "SHORT", 4: "INT", 8: "LONG_LONG"}
_IMAGEJ_TYPES = ("uint8", "uint16", "float32")
_PLAIN_TIFF_BYTES = 2**31  # A larger stack is a BigTIFF, with room for what does not compress.


def slabs_to_write(source: Source) -> Iterator[tuple[Box, Slab]]:
    """Yield a source's slabs in C order, so that their bytes can be written one after another."""
    shape = source.grid.shape
    size = slab_shape(shape, (1,) * len(shape), _SLAB_VALUES // len(source.bands))
    with Workspace() as workspace:
        read = source.open(workspace)
        for box in tiles(whole(shape), size):
            yield box, read(box)


def common_type(dtype: np.dtype) -> np.dtype:
    """Return a little-endian type that all formats have: bool and float16 are widened."""
    return np.dtype({"?": "u1", "e": "<f4"}.get(dtype.char, dtype.newbyteorder("<")))


def _write_channel_after_channel(file: Any, channels: Channels, dtype: np.dtype) -> None:
    for number in range(len(channels(None).bands)):
        for _, slab in slabs_to_write(channels(range(number, number + 1))):
            file.write(slab.data.astype(dtype).tobytes())


def _interleaved(slab: Slab, dtype: np.dtype) -> bytes:
    """Return a slab's bytes with the channels as the fastest axis."""
    return np.moveaxis(slab.data, 0, -1).astype(dtype).tobytes()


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
    grid = source.grid
    dtype = common_type(source.dtype)
    is_vector = len(source.bands) > 1
    unit = source.origin.frame.get("nrrd_unit")
    columns = (grid.affine[:-1].T / (millimetres(unit) or 1)).tolist()
    vectors = [f"({','.join(map(repr, column))})" for column in columns]
    sizes = list(map(str, grid.shape[::-1]))
    directions = vectors[-2::-1]
    kinds = ["domain"] * grid.ndim
    if is_vector:  # The channels are the fastest axis.
        sizes = [str(len(source.bands)), *sizes]
        directions = ["none", *directions]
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
            for _, slab in slabs_to_write(source):
                stream.write(_interleaved(slab, dtype))


def write_metaimage(path: str, channels: Channels) -> None:
    from isal import isal_zlib

    source = channels(None)
    grid = source.grid
    dtype = common_type(source.dtype)
    spacing = np.array(grid.spacing[::-1])
    kind = _NRRD_TYPES.get(dtype.name) or "U" * (dtype.kind == "u") + _META_INTEGERS[dtype.itemsize]

    def header(size: int) -> bytes:
        fields = {
            "ObjectType": "Image",
            "NDims": grid.ndim,
            "BinaryData": True,
            "BinaryDataByteOrderMSB": False,
            "CompressedData": True,
            "CompressedDataSize": f"{size:<20}",  # It is filled in afterwards.
            "TransformMatrix": (grid.affine[:-1, -2::-1] / spacing).T,
            "Offset": grid.affine[:-1, -1],
            "ElementSpacing": spacing,
            "DimSize": grid.shape[::-1],
            "ElementNumberOfChannels": len(source.bands),
            "ElementType": f"MET_{kind.upper()}",
            "ElementDataFile": "LOCAL",
        }
        texts = {key: " ".join(map(str, np.ravel(value).tolist())) for key, value in fields.items()}
        return "".join(f"{key} = {text}\n" for key, text in texts.items()).encode()

    with open(path, "wb") as file:
        start = file.write(header(0))
        stream = isal_zlib.compressobj()
        for _, slab in slabs_to_write(source):
            file.write(stream.compress(_interleaved(slab, dtype)))
        file.write(stream.flush())
        size = file.tell() - start
        file.seek(0)
        file.write(header(size))


def write_stack(path: str, channels: Channels) -> None:
    """Write a volume as ImageJ's TIFF; or as OME-TIFF, if its type or size needs that."""
    import tifffile

    source = channels(None)
    grid = source.grid
    dtype = common_type(source.dtype)
    is_large = source.nbytes > _PLAIN_TIFF_BYTES
    is_imagej = dtype.name in _IMAGEJ_TYPES and not is_large
    details: dict[str, Any] = {"metadata": {"axes": "ZCYX"}}
    z, y, x = (1000 * length for length in grid.spacing)  # In micrometres.
    if grid.has_spacing and is_imagej:
        details["metadata"] |= {"spacing": z, "unit": "um"}
        details["resolution"] = 1 / x, 1 / y
    elif grid.has_spacing:
        details["metadata"] |= {"PhysicalSizeZ": z, "PhysicalSizeY": y, "PhysicalSizeX": x}

    def pages() -> Iterator[np.ndarray]:
        depth = max(1, _SLAB_VALUES // (len(source.bands) * math.prod(grid.shape[1:])))
        with Workspace() as workspace:
            read = source.open(workspace)
            for box in tiles(whole(grid.shape), (depth, *grid.shape[1:])):
                yield from read(box).data.astype(dtype).swapaxes(0, 1).reshape(-1, *grid.shape[1:])

    shape = grid.shape[0], len(source.bands), *grid.shape[1:]
    with tifffile.TiffWriter(path, bigtiff=is_large, imagej=is_imagej, ome=not is_imagej) as file:
        details |= {"photometric": "minisblack", "compression": "zlib"}
        file.write(pages(), shape=shape, dtype=dtype, **details)


def write_nifti(path: str, channels: Channels, compress: bool = False) -> None:
    import nibabel

    source = channels(None)
    grid = source.grid
    dtype = common_type(source.dtype)
    affine = np.eye(4)
    affine[: grid.ndim, : grid.ndim] = grid.affine[:-1, -2::-1]
    affine[: grid.ndim, 3] = grid.affine[:-1, -1]
    affine[:2] *= -1  # From LPS to RAS.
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
        _gzip(file) if compress else contextlib.nullcontext(file) as stream,
    ):
        header.write_to(stream)
        _write_channel_after_channel(stream, channels, dtype)


def _set_forms(header: Any, affine: np.ndarray, source: Source) -> None:
    """Set the qform and the sform with the source's codes and units, so that the two overlay."""
    frame = source.origin.frame
    units = frame.get("xyzt_units", _NIFTI_MM)
    affine[:3] /= UNIT_MM.get(units % 8, 1.0)
    qform = np.array(frame.get("qform_from_sform", np.eye(4))) @ affine
    codes = [frame.get(name, 0) for name in ("qform_code", "sform_code")]
    qform_code, sform_code = codes if any(codes) else (_NIFTI_SCANNER_CODE, _NIFTI_SCANNER_CODE)
    header.set_qform(qform, qform_code)
    header.set_sform(affine, sform_code)
    if not source.grid.located and np.allclose(affine, header.get_base_affine()):
        # The source gave no position. Tools differ on where that is, so give none either.
        header["qform_code"] = header["sform_code"] = 0
    header["xyzt_units"] = units
