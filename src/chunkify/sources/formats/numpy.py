"""`.npy` and `.npz`, and arrays in memory. Nothing is ever unpickled."""

import functools
import hashlib
import io
import math
import zipfile
from collections.abc import Callable
from dataclasses import replace
from typing import IO, Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.geometry.boxes import Box, Shape, slab_shape, tiles, whole
from chunkify.geometry.grids import Grid
from chunkify.runtime.sizes import MIB, format_size
from chunkify.sources.declared import stored_dtype
from chunkify.sources.failures import unreadable
from chunkify.sources.formats.arrays import array_source, as_channels, chosen_names
from chunkify.sources.formats.axes import ArrayHeader, axes_of, letters_of
from chunkify.sources.formats.cf import with_attributes
from chunkify.sources.formats.labelled import with_labels
from chunkify.sources.formats.payload import (
    Payload,
    channel_layout,
    check_room,
    open_values,
    payload_source,
)
from chunkify.sources.source import MultiCase, Source, Workspace
from chunkify.sources.stamps import Stamp
from chunkify.spec.rules import FieldRules

_INFLATED_BYTES = 512 * MIB
_plain_grid = functools.lru_cache(maxsize=256)(Grid.plain)


def inspect_npy(path: str, rules: FieldRules) -> Source | MultiCase:
    with access.open_file(path) as file:
        return _source(path, file, "", rules)


def inspect_npz(path: str, rules: FieldRules) -> Source | MultiCase:
    sources = {}
    with access.open_file(path) as stream, zipfile.ZipFile(stream) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        for name in chosen_names(path, names, rules):
            with archive.open(f"{name}.npy") as file:
                sources[name] = _source(path, file, f"{name}.npy", rules, archive)
    return as_channels(sources)


def inspect_in_memory(name: str, array: Any, rules: FieldRules) -> Source | MultiCase:
    """Inspect an array. It has no modification time, so all its values are hashed instead."""
    shape = tuple(map(int, array.shape))
    if np.ma.is_masked(array):
        raise SourceError(f"{name} is a masked array. Give array.filled(N), with nodata=N.")
    dtype = np.asarray(array[tuple(slice(0, 1) for _ in shape)]).dtype
    letters = letters_of(getattr(array, "dims", ()))
    header = ArrayHeader(name, shape, dtype, functools.partial(_open_in_memory, array), letters)
    facts: list[object] = [shape, dtype.str]
    if hasattr(array, "coords") and not rules.has_early_defaults:
        header = with_labels(with_attributes(header, _attributes(array)), array, rules)
        grid = header.grid and (header.grid.affine.tolist(), header.grid.crs)
        facts += [grid, header.spacing, header.origin, header.backwards, header.band]
        facts += header.times
    source = array_source(header, rules)
    digest = hashlib.blake2b(repr(tuple(facts)).encode(), digest_size=16)
    slab = slab_shape(shape, (1,) * len(shape), 64 * MIB // dtype.itemsize)
    for box in tiles(whole(shape), slab):
        digest.update(np.ascontiguousarray(array[box]).view(np.uint8).data)
    size = math.prod(shape) * dtype.itemsize
    return source.noting(stamps=(Stamp(name, size, int.from_bytes(digest.digest()), "", None),))


def _attributes(array: Any) -> dict[str, Any]:
    """Return a `DataArray`'s attributes. xarray leaves the valid range packed when it unpacks."""
    was_packed = not array.encoding.keys().isdisjoint(("scale_factor", "add_offset", "_Unsigned"))
    is_unpacked = was_packed and "scale_factor" not in array.attrs
    return {k: v for k, v in array.attrs.items() if not (is_unpacked and k.startswith("valid_"))}


def _open_in_memory(array: Any, _: Workspace) -> Callable[[Box], Any]:
    return array.__getitem__


def _source(
    path: str,
    file: IO[bytes],
    member: str,
    rules: FieldRules,
    archive: zipfile.ZipFile | None = None,
) -> Source | MultiCase:
    shape, fortran, dtype = _header(file)
    stored_dtype(path, dtype)
    in_file = shape[::-1] if fortran else shape
    encoding = "zip" if member else "raw"
    payload = Payload(path, 0, encoding, dtype, in_file, (), file.tell(), member)
    if archive and payload.skip + payload.nbytes > archive.getinfo(member).file_size:
        raise unreadable(path, f"{member} is truncated")
    header = ArrayHeader(path, shape, dtype, functools.partial(_open_cases, path, payload, fortran))
    axes = axes_of(header, rules)
    if axes.case is not None or axes.time is not None:
        _check_cases(path, payload)
        return array_source(header, rules)
    dims, order = channel_layout(shape, axes.channels[0] if axes.channels else None)
    grid = _plain_grid(tuple(shape[axis] for axis in axes.space))
    if fortran:
        dims, order = dims[::-1], tuple(len(dims) - 1 - axis for axis in order)
    return payload_source(path, grid, replace(payload, shape=dims, axes=order))


def _check_cases(path: str, payload: Payload) -> None:
    check_room(path, payload)
    if payload.member and payload.nbytes > _INFLATED_BYTES:
        raise SourceError(
            f"{payload.member} in {path} takes {format_size(payload.nbytes)}, and its parts cannot "
            "be read one by one from a zip file. Unzip it, and convert the .npy file."
        )


def _open_cases(
    path: str, payload: Payload, fortran: bool, workspace: Workspace
) -> Callable[[Box], np.ndarray]:
    if payload.member:
        return _inflated(path, payload.member, access.entry(path)).__getitem__
    read = open_values(path, payload, workspace)
    return (lambda box: read(box[::-1]).T) if fortran else read


@functools.lru_cache(maxsize=4)  # The arrays of one case.
def _inflated(path: str, member: str, version: object) -> np.ndarray:
    with access.open_file(path) as file, np.load(file) as archive:
        return np.asarray(archive[member])


def _header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    is_short = np.lib.format.read_magic(file) == (1, 0)
    length = file.read(2 if is_short else 4)
    return _parse_header(length + file.read(min(int.from_bytes(length, "little"), MIB)), is_short)


@functools.lru_cache(maxsize=256)  # Among many small files, this is most of the work.
def _parse_header(header: bytes, is_short: bool) -> tuple[Shape, bool, np.dtype]:
    if is_short:
        return np.lib.format.read_array_header_1_0(io.BytesIO(header))
    return np.lib.format.read_array_header_2_0(io.BytesIO(header))
