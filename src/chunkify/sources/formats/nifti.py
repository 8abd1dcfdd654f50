"""NIfTI-1 and NIfTI-2, with the values and the affine that nibabel gives."""

import functools
import math
from dataclasses import replace

import numpy as np

from chunkify.geometry import Box
from chunkify.sources.formats.payload import Payload, payload_source
from chunkify.sources.source import (
    Read,
    Slab,
    Source,
    Workspace,
    checked_grid,
    unreadable,
    volume_grid,
)

_MILLIMETRES = {1: 1e3, 3: 1e-3}  # By the code of the unit: metres and microns.


def inspect_nifti(path: str) -> Source:
    import nibabel

    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Pair):
        raise unreadable(path, "it is not NIfTI; Analyze files do not say which way is left")
    proxy, header = image.dataobj, image.header
    dims, dtype = tuple(int(n) for n in image.shape), proxy.dtype  # type: ignore[attr-defined]
    spatial = dims[:3][::-1]
    shape, axes = (math.prod(dims[3:]), *spatial), tuple(range(len(spatial) + 1))
    if dtype.names in (("R", "G", "B"), ("R", "G", "B", "A")) and shape[0] == 1:
        shape, axes = (*spatial, len(dtype.names)), (len(spatial), *range(len(spatial)))
        dtype = np.dtype(np.uint8)
    to_lps = np.array([-1, -1, 1]) * _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
    affine = image.affine[:3] * to_lps[:, None]
    grid = volume_grid(spatial, affine[:, : len(spatial)][:, ::-1], affine[:, 3])
    grid = replace(grid, located=bool(header["sform_code"] or header["qform_code"]))
    file = str(image.file_map["image"].filename)
    encoding = {"gz": "gzip", "bz2": "bzip2"}.get(file.lower().rpartition(".")[2], "raw")
    payload = Payload(file, 0, encoding, dtype, shape, axes, int(proxy.offset))  # type: ignore[attr-defined]
    source = payload_source(path, checked_grid(path, grid), payload)
    slope, intercept = float(proxy.slope), float(proxy.inter)  # type: ignore[attr-defined]
    if (slope, intercept) == (1, 0):
        return source
    scaled = _scaled_type(source.dtype, slope, intercept)
    return replace(
        source, dtype=scaled, open=functools.partial(_scale, source, slope, intercept, scaled)
    )


def _scaled_type(dtype: np.dtype, slope: float, intercept: float) -> np.dtype:
    """nibabel's float64, or int32 where that holds the same values, as for CT stored with -1024."""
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
