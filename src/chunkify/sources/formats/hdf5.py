"""HDF5 and NetCDF: named arrays, with the nodata and scale that their attributes give."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from chunkify.errors import SourceError, missing_extra
from chunkify.files import access
from chunkify.geometry.boxes import Box
from chunkify.sources.formats.arrays import (
    ArrayHeader,
    array_source,
    as_channels,
    chosen_names,
    letters_of,
)
from chunkify.sources.formats.raster import inspect_raster, netcdf_variables
from chunkify.sources.source import Band, MultiCase, Source, Workspace
from chunkify.spec.rules import FieldRules

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_GDAL_SUFFIXES = (".bag", ".kea")


def is_hdf5(path: str) -> bool:
    if path.lower().endswith(_GDAL_SUFFIXES):
        return False
    start = access.read_start(path, 512 + len(_SIGNATURE))
    return _SIGNATURE in (start[: len(_SIGNATURE)], start[512:])  # MATLAB puts its own text first.


def inspect_hdf5(path: str, rules: FieldRules) -> Source | MultiCase:
    import h5py

    with _hdf5_file(path) as file:
        names: list[str] = []

        def note(name: str) -> None:
            item = file.get(name)
            if isinstance(item, h5py.Dataset) and item.shape and not item.is_scale:
                names.append(name)

        file.visit_links(note)
        headers = {
            name: _header(path, name, file[name]) for name in chosen_names(path, names, rules)
        }
    return as_channels({name: array_source(header, rules) for name, header in headers.items()})


def inspect_netcdf(path: str, rules: FieldRules) -> Source | MultiCase:
    """Inspect NetCDF as a map, through GDAL, unless the options name axes that a map lacks."""
    names_axes = rules.case_axis is not None or (
        rules.channel_axis is not None and not rules.is_label
    )
    if not names_axes and rules.spatial_axes in (None, 2):
        variables = netcdf_variables(path)
        names = chosen_names(path, list(variables), rules)
        sources = {name: inspect_raster(path, rules, variables[name]) for name in names}
        if len(variables) == 1 or all(source.grid.located for source in sources.values()):
            return as_channels(sources)
    return inspect_hdf5(path, rules) if is_hdf5(path) else _inspect_classic(path, rules)


def _header(path: str, name: str, array: Any) -> ArrayHeader:
    dimensions = [axis.label or (axis[0].name if len(axis) else "") for axis in array.dims]
    return ArrayHeader(
        path,
        array.shape,
        array.dtype,
        functools.partial(_open_hdf5, path, name),
        letters_of(dimensions),
        chunks=array.chunks or (),
        band=band_of(array.attrs),
        files=_linked_files(path, name, array),
    )


def _linked_files(path: str, name: str, array: Any) -> tuple[str, ...]:
    if access.is_plain(path):
        return tuple({array.file.filename} - {path})
    if array.is_virtual or array.external:  # HDF5 would give its fill value for what it misses.
        raise SourceError(f"{name} in {path} lies in other files. Copy them all to a disk.")
    return ()


@contextlib.contextmanager
def _hdf5_file(path: str) -> Iterator[Any]:
    import h5py

    with contextlib.ExitStack() as stack:
        given = path if access.is_plain(path) else stack.enter_context(access.open_file(path))
        yield stack.enter_context(h5py.File(given, "r"))


def band_of(attributes: Mapping[str, Any]) -> Band:
    """Read a band's nodata, scale and offset from its attributes, by the CF conventions."""

    def number(*names: str) -> float | None:
        values = (np.ravel(attributes[name]) for name in names if name in attributes)
        found = next(
            (value[0].item() for value in values if value.dtype.kind in "iuf" and value.size), None
        )
        return found if found is None or found != float(found) else float(found)  # All its digits.

    nodata = number("_FillValue", "missing_value")
    scale, offset = number("scale_factor") or 1.0, number("add_offset") or 0.0
    return Band(None, math.nan if nodata is None else nodata, scale, offset, nodata is not None)


def _open_hdf5(path: str, name: str, workspace: Workspace) -> Callable[[Box], Any]:
    return workspace.enter_context(_hdf5_file(path))[name].__getitem__


def _inspect_classic(path: str, rules: FieldRules) -> Source | MultiCase:
    headers = {}
    with _classic_file(path) as file:
        names = [
            name for name, array in file.variables.items() if array.dimensions not in ((name,), ())
        ]
        for name in chosen_names(path, names, rules):
            headers[name] = _classic_header(path, name, file.variables[name])
    return as_channels({name: array_source(header, rules) for name, header in headers.items()})


def _classic_header(path: str, name: str, variable: Any) -> ArrayHeader:
    opener = functools.partial(_open_classic, path, name)
    letters, band = letters_of(variable.dimensions), band_of(variable._attributes)
    return ArrayHeader(path, variable.shape, variable.data.dtype, opener, letters, band=band)


def _open_classic(path: str, name: str, _: Workspace) -> Callable[[Box], Any]:
    def read(box: Box) -> np.ndarray:
        with _classic_file(path) as file:  # Mapped for one read, so that its pages are let go.
            return np.array(file.variables[name][box])

    return read


@contextlib.contextmanager
def _classic_file(path: str) -> Iterator[Any]:
    try:
        from scipy.io import netcdf_file
    except ImportError:
        raise missing_extra(f"{path} is classic NetCDF, which needs SciPy here", "mat") from None
    with access.on_disk(path) as local, netcdf_file(local, mmap=True) as file:
        yield file
