"""HDF5: named arrays, with the axes, spacing and missing values that their attributes give."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError, missing_extra
from chunkify.files import access
from chunkify.geometry.boxes import Box
from chunkify.sources.formats.arrays import chosen_names, source_of_arrays
from chunkify.sources.formats.axes import SPACE, UNKNOWN, ArrayHeader, letters_of
from chunkify.sources.formats.cf import with_attributes
from chunkify.sources.formats.netcdf import inspect_netcdf
from chunkify.sources.source import MultiCase, Source, Workspace
from chunkify.spec.rules import FieldRules

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_GDAL_SUFFIXES = (".bag", ".kea")
_MICROMETRE_MM = 1e-3


def is_hdf5(path: str) -> bool:
    if path.lower().endswith(_GDAL_SUFFIXES):
        return False
    start = access.read_start(path, 512 + len(_SIGNATURE))
    return _SIGNATURE in (start[: len(_SIGNATURE)], start[512:])  # MATLAB puts its own text first.


def inspect_hdf5(path: str, rules: FieldRules) -> Source | MultiCase:
    import h5py

    with _hdf5_file(path) as file:
        if "_NCProperties" in file.attrs and not rules.has_early_defaults:
            return inspect_netcdf(path, rules)
        names: list[str] = []

        def collect(name: str) -> None:
            item = file.get(name)
            if isinstance(item, h5py.Dataset) and item.shape and not item.is_scale:
                names.append(name)

        file.visit_links(collect)
        headers = {
            name: _header(path, name, file[name], rules)
            for name in chosen_names(path, names, rules)
        }
    return source_of_arrays(headers, rules)


def _header(path: str, name: str, array: Any, rules: FieldRules) -> ArrayHeader:
    _check_filters(path, array)
    dimensions = [axis.label or (axis[0].name if len(axis) else "") for axis in array.dims]
    header = ArrayHeader(
        path,
        array.shape,
        array.dtype,
        functools.partial(_open, path, name),
        letters_of(dimensions),
        chunks=array.chunks or (),
        files=tuple(dict.fromkeys(_linked_files(path, name, array))),
    )
    if not rules.has_early_defaults:
        header = _with_element_size(_with_axis_tags(header, array.attrs), array.attrs, rules)
    return with_attributes(header, array.attrs)


def _with_axis_tags(header: ArrayHeader, attributes: Any) -> ArrayHeader:
    """Name the axes as ilastik does."""
    axes = json.loads(attributes.get("axistags", "{}")).get("axes", ())
    letters = letters_of(axis["key"] for axis in axes)
    return replace(header, letters=letters) if len(letters) == len(header.shape) else header


def _with_element_size(header: ArrayHeader, attributes: Any, rules: FieldRules) -> ArrayHeader:
    """Add the spacing of Fiji's HDF5 plugin, which is for z, y and x after any channels."""
    sizes = np.ravel(attributes.get("element_size_um", ())).astype(float)[-3:]
    if not len(sizes) or not (sizes > 0).all():
        return header
    spacing = dict(zip(SPACE[-len(sizes) :], (sizes * _MICROMETRE_MM).tolist(), strict=True))
    letters = list(header.letters)
    if set(letters) == {UNKNOWN}:
        given = {n % len(letters) for n in (rules.case_axis, rules.channel_axis) if n is not None}
        is_bare_label = rules.is_label and len(letters) <= len(sizes) and rules.case_axis is None
        free = [axis for axis in range(len(letters)) if is_bare_label or axis not in given]
        for axis, letter in zip(free[::-1], [*spacing][::-1] + ["c"] * len(free), strict=False):
            letters[axis] = letter
    return replace(header, letters="".join(letters), spacing=spacing)


def _check_filters(path: str, array: Any) -> None:
    import h5py

    settings = array.id.get_create_plist()
    for number, *_ in map(settings.get_filter, range(settings.get_nfilters())):
        if h5py.h5z.filter_avail(number):
            continue
        need = f"{path} is compressed with HDF5's filter {number}"
        if not _register_plugins():
            raise missing_extra(f"{need}, which needs hdf5plugin", "hdf5")
        raise SourceError(f"{need}, which hdf5plugin lacks. Set HDF5_PLUGIN_PATH to its folder.")


def _linked_files(path: str, name: str, array: Any) -> Iterator[str]:
    """Yield the other files that hold an array. HDF5 gives a fill value for those it misses."""
    import h5py

    if not access.is_plain(path):
        if array.is_virtual or array.external:
            raise SourceError(f"{name} in {path} lies in other files. Copy them all to a disk.")
        return
    holder = array.file.filename
    yield from {holder} - {path}
    for part in array.virtual_sources() if array.is_virtual else ():
        folder = os.path.dirname(holder)
        places = [
            os.path.join(folder, n) for n in (part.file_name, os.path.basename(part.file_name))
        ]
        file = holder if part.file_name == "." else next(filter(os.path.exists, places), None)
        with h5py.File(file, "r") if file else contextlib.nullcontext({}) as parts:
            if part.dset_name not in parts:
                raise SourceError(
                    f"{name} in {path} is virtual, and its part {part.dset_name} in "
                    f"{part.file_name} is missing. Put that file beside it."
                )
            _check_filters(str(file), parts[part.dset_name])
            yield from _linked_files(path, name, parts[part.dset_name])


@functools.cache
def _register_plugins() -> bool:
    """Register the compression filters of hdf5plugin. Return whether it is installed."""
    try:
        import hdf5plugin
    except ImportError:
        return False
    hdf5plugin.register(force=True)  # Or else those of netCDF4, built for another HDF5, would win.
    return True


@contextlib.contextmanager
def _hdf5_file(path: str) -> Iterator[Any]:
    import h5py

    _register_plugins()
    with contextlib.ExitStack() as stack:
        given = path if access.is_plain(path) else stack.enter_context(access.open_file(path))
        yield stack.enter_context(h5py.File(given, "r"))


def _open(path: str, name: str, workspace: Workspace) -> Callable[[Box], Any]:
    return workspace.enter_context(_hdf5_file(path))[name].__getitem__
