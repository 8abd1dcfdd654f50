"""`.npy` and `.npz`. Nothing is ever unpickled."""

import functools
import io
import zipfile
from typing import IO

import numpy as np

from chunkify.errors import SourceError, listing, suggestion
from chunkify.geometry import Grid, format_shape
from chunkify.sizes import MIB
from chunkify.sources.formats.payload import Payload, channel_layout, payload_source
from chunkify.sources.source import Source, checked_shape, stored_dtype, unreadable

_plain_grid = functools.lru_cache(maxsize=256)(Grid.plain)


def inspect_numpy(
    path: str, axes: int | None, channel_axis: int | None, array: str | None
) -> Source:
    """`axes` is how many spatial axes the patch has, if it says."""
    member = ""
    if path.lower().endswith(".npz"):
        with zipfile.ZipFile(path) as archive:
            member = _member(path, archive, array)
            with archive.open(member) as file:
                shape, fortran, dtype = _header(file)
                start = file.tell()
            if (
                start + dtype.itemsize * np.prod(shape, dtype=object)
                > archive.getinfo(member).file_size
                and not dtype.hasobject
            ):
                raise unreadable(path, f"{member} is truncated")
    else:
        with open(path, "rb") as file:
            shape, fortran, dtype = _header(file)
            start = file.tell()
    stored_dtype(path, dtype)
    spatial = len(shape) - (channel_axis is not None)
    if spatial > (axes or 3):
        fix = "Name its channel axis with --channel-axis N"
        if channel_axis is not None or spatial > (axes or 3) + 1:
            fix = "A case has at most one channel axis and three spatial axes"
        raise SourceError(
            f"{path} has the shape {format_shape(shape)}, with more axes than the patch. {fix}."
        )
    if channel_axis is not None and not -len(shape) <= channel_axis < len(shape):
        raise SourceError(f"{path} has no axis {channel_axis}. Correct --channel-axis.")
    dims, order = channel_layout(shape, None if channel_axis is None else channel_axis % len(shape))
    grid = _plain_grid(checked_shape(path, tuple(dims[axis] for axis in order[1:])))
    if not dims[order[0]]:
        raise SourceError(f"{path} has no channels. Correct --channel-axis.")
    if fortran:
        dims, order = dims[::-1], tuple(len(dims) - 1 - axis for axis in order)
    payload = Payload(path, 0, "zip" if member else "raw", dtype, dims, order, start, member)
    return payload_source(path, grid, payload)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_short = np.lib.format.read_magic(file) == (1, 0)
    length = file.read(2 if is_short else 4)
    return _parsed(length + file.read(min(int.from_bytes(length, "little"), MIB)), is_short)


@functools.lru_cache(maxsize=256)  # Among many small files, this is most of the work.
def _parsed(header: bytes, is_short: bool) -> tuple[tuple[int, ...], bool, np.dtype]:
    if is_short:
        return np.lib.format.read_array_header_1_0(io.BytesIO(header))
    return np.lib.format.read_array_header_2_0(io.BytesIO(header))


def _member(path: str, archive: zipfile.ZipFile, array: str | None) -> str:
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if array is None and len(names) != 1:
        raise SourceError(
            f"{path} holds {len(names)} arrays ({listing(names)}). Choose one with --array NAME."
        )
    if array is not None and array not in names:
        raise SourceError(f"{path} has no array {array!r}. {suggestion(array, names)}")
    return f"{array or names[0]}.npy"
