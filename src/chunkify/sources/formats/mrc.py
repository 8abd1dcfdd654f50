"""MRC, from electron microscopes and tomography."""

import functools
from typing import Any

import numpy as np

from chunkify.sources.declared import checked_grid, volume_grid
from chunkify.sources.formats.arrays import array_source
from chunkify.sources.formats.axes import ArrayHeader
from chunkify.sources.formats.payload import (
    Payload,
    check_room,
    encoding_of,
    inflating,
    open_values,
)
from chunkify.sources.source import MultiCase, Source
from chunkify.spec.rules import FieldRules

_HEADER_BYTES = 1024
_ANGSTROM_MM = 1e-7


def inspect_mrc(path: str, rules: FieldRules) -> Source | MultiCase:
    """Inspect an MRC file. The axes stay in the file's order, as in mrcfile."""
    from mrcfile import utils
    from mrcfile.mrcinterpreter import MrcInterpreter

    with inflating(path) as stream:
        file = MrcInterpreter(stream, permissive=True, header_only=True)
        header, sizes = file.header, file.voxel_size.item()
    if header is None:
        raise ValueError("it is too short for an MRC header")
    shape = tuple(map(int, utils.data_shape_from_header(header)))
    dtype = utils.data_dtype_from_header(header)
    encoding = encoding_of(path)
    payload = Payload(path, 0, encoding, dtype, shape, (), _HEADER_BYTES + int(header.nsymbt))
    check_room(path, payload)
    along = [int(header[name]) for name in ("maps", "mapr", "mapc")]
    along = along if sorted(along) == [1, 2, 3] else [3, 2, 1]
    spacing = {
        n: sizes[at - 1] * _ANGSTROM_MM
        for n, at in zip("zyx", along, strict=True)
        if sizes[at - 1] > 0
    }
    opener = functools.partial(open_values, path, payload)
    # Some programs give a place in ångströms, and others the first voxel's index.
    corner = header.origin.item()
    starts = header.nzstart, header.nystart, header.nxstart
    if any(corner):
        origin = {n: corner[at - 1] * _ANGSTROM_MM for n, at in zip("zyx", along, strict=True)}
    else:
        origin = {n: int(start) * spacing.get(n, 0) for n, start in zip("zyx", starts, strict=True)}
    letters = "tzyx"[-len(shape) :]
    details: dict[str, Any] = {"origin": origin, "is_stream": encoding != "raw"}
    angles = header.cellb.item()
    is_usual = along == [3, 2, 1] and all(angle in (0, 90) for angle in angles)
    if len(spacing) == 3 and len(shape) > 2 and not (is_usual or rules.has_early_defaults):
        steps = _cell_axes(angles)[:, np.subtract(along, 1)] * list(spacing.values())
        first = np.multiply(corner, _ANGSTROM_MM) if any(corner) else steps @ starts
        details["grid"] = checked_grid(path, volume_grid(shape[-3:], steps, first))
    return array_source(ArrayHeader(path, shape, dtype, opener, letters, spacing, **details), rules)


def _cell_axes(angles: tuple[float, ...]) -> np.ndarray:
    """Return the directions of a cell's X, Y and Z as columns. X is along x, and Y in its plane."""
    alpha, beta, gamma = np.cos(np.radians([angle or 90 for angle in angles])).round(12)
    products = [[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]]
    return np.linalg.cholesky(products).T
