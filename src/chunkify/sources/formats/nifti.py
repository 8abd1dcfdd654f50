"""NIfTI-1 and NIfTI-2, with the values and the affine that nibabel gives."""

import contextlib
import functools
import io
import math
import re
import types
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.files import access
from chunkify.geometry.boxes import Box, Shape
from chunkify.geometry.grids import Grid, same_grid
from chunkify.runtime.sizes import format_size
from chunkify.sources.declared import checked_grid, volume_grid
from chunkify.sources.failures import unreadable
from chunkify.sources.formats.payload import Payload, encoding_of, inflating, payload_source
from chunkify.sources.source import Read, Slab, Source, Workspace

UNIT_MM = {1: 1e3, 3: 1e-3}  # By the code of the unit: metres and microns.
_VERSIONS = {348: 1, 540: 2}  # By the size of the header, with which it begins.
_MOST_EXTENSION_BYTES = 64_000_000
_FRAME_FIELDS = ("qform_code", "sform_code", "xyzt_units")


def inspect_nifti(path: str) -> Source:
    import nibabel

    _check_extensions(path)
    image = nibabel.load(path) if access.is_plain(path) else _from_stream(path)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise unreadable(path, "it is not NIfTI; Analyze files do not say which way is left")
    proxy, header = image.dataobj, image.header
    dims, dtype = tuple(int(n) for n in image.shape), proxy.dtype  # type: ignore[attr-defined]
    spatial = dims[:3][::-1]
    shape, axes = (math.prod(dims[3:]), *spatial), tuple(range(len(spatial) + 1))
    if dtype.names in (("R", "G", "B"), ("R", "G", "B", "A")) and shape[0] == 1:
        shape, axes = (*spatial, len(dtype.names)), (len(spatial), *range(len(spatial)))
        dtype = np.dtype(np.uint8)
    grid = _grid(spatial, image.affine, header)
    file = str(image.file_map["image"].filename)
    encoding = encoding_of(file)
    payload = Payload(file, 0, encoding, dtype, shape, axes, int(proxy.offset))  # type: ignore[attr-defined]
    source = payload_source(path, checked_grid(path, grid), payload)
    source = _with_forms(source, header)
    slope, intercept = float(proxy.slope), float(proxy.inter)  # type: ignore[attr-defined]
    if (slope, intercept) == (1, 0):
        return source
    scaled = _scaled_type(source.dtype, slope, intercept)
    opener = functools.partial(_scale, source, slope, intercept, scaled)
    rounding = abs(slope) / 2 if source.dtype.kind in "iu" and abs(slope) < 1 else 0.0
    return replace(source, dtype=scaled, open=opener).noting(rounding=rounding)


def pair_of(path: str) -> tuple[str, str] | None:
    """Return the header and data paths of a pair, if any. ERDAS and ENVI also use `.img`."""
    found = re.fullmatch(r"(.*)\.(img|hdr|IMG|HDR)(\.gz|\.GZ)?", path)
    if not found:
        return None
    suffixes = ("hdr", "img") if found[2].islower() else ("HDR", "IMG")
    header, values = (f"{found[1]}.{suffix}{found[3] or ''}" for suffix in suffixes)
    return (header, values) if access.may_exist(header) and _version(header) else None


def _version(path: str) -> int | None:
    with inflating(path) as file:
        start = file.read(4)
    return _VERSIONS.get(int.from_bytes(start, "little")) or _VERSIONS.get(int.from_bytes(start))


def _check_extensions(path: str) -> None:
    """Check the header's extensions, since nibabel reads as much as one claims to hold."""
    import nibabel
    from nibabel.spatialimages import HeaderDataError
    from nibabel.wrapstruct import WrapStructError

    header, values = pair_of(path) or (path, path)
    if not (version := _version(header)):
        return
    with inflating(header) as file:

        def read(count: int) -> bytes:
            if not 0 <= count <= _MOST_EXTENSION_BYTES - file.tell():
                limit = format_size(_MOST_EXTENSION_BYTES)
                raise unreadable(path, f"its header claims extensions of more than {limit}")
            return bytes(file.read(count))

        module = getattr(nibabel, f"nifti{version}")
        kind = getattr(module, f"Nifti{version}{'Header' if header == values else 'PairHeader'}")
        with contextlib.suppress(HeaderDataError, WrapStructError):  # Loading says it better.
            kind.from_fileobj(types.SimpleNamespace(read=read, tell=file.tell), check=False)


def _from_stream(path: str) -> Any:
    """Load an image from a stream as `nibabel.load` would, which takes only paths."""
    import nibabel

    header, values = pair_of(path) or (path, path)
    form = "Image" if header == values else "Pair"
    kind = getattr(nibabel, f"Nifti{_version(header) or 1}{form}")
    with inflating(header) as file:
        holders = {"header": nibabel.FileHolder(header, file)}
        holders["image"] = nibabel.FileHolder(values, file if header == values else io.BytesIO())
        return kind.from_file_map(holders)


def _grid(shape: Shape, form: np.ndarray, header: Any) -> Grid:
    to_lps = np.array([-1, -1, 1]) * UNIT_MM.get(int(header["xyzt_units"]) % 8, 1.0)
    affine = form[:3] * to_lps[:, None]
    grid = volume_grid(shape, affine[:, : len(shape)][:, ::-1], affine[:, 3])
    return replace(grid, located=bool(header["sform_code"] or header["qform_code"]))


def _with_forms(source: Source, header: Any) -> Source:
    """Record the sform and qform, which may differ: nibabel prefers sform, ITK often qform."""
    frame: dict[str, Any] = {name: int(header[name]) for name in _FRAME_FIELDS}
    other = None
    if header["qform_code"] and header["sform_code"]:
        with contextlib.suppress(ValueError):  # A qform that is no rotation.
            other = _grid(source.grid.shape, header.get_qform(), header)
    if other is None or same_grid(other, source.grid):
        return source.noting(frame=frame)
    frame["qform_from_sform"] = (header.get_qform() @ np.linalg.inv(header.get_sform())).tolist()
    return source.noting(frame=frame, other_grid=other)


def _scaled_type(dtype: np.dtype, slope: float, intercept: float) -> np.dtype:
    """Return nibabel's float64, or int32 if that is exact, as for CT stored with -1024."""
    if dtype.kind in "iu" and slope.is_integer() and intercept.is_integer():
        largest = 2 ** (8 * dtype.itemsize) * abs(slope) + abs(intercept)
        if largest < 2**31:
            return np.dtype(np.int32)
    return np.dtype(np.float64)


def _scale(
    source: Source, slope: float, intercept: float, dtype: np.dtype, workspace: Workspace
) -> Read:
    inner = source.open(workspace)

    def read(box: Box) -> Slab:
        data = inner(box).data.astype(dtype)
        data *= dtype.type(slope)
        data += dtype.type(intercept)
        return Slab(data)

    return read
