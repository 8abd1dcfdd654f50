"""NetCDF, through xarray."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from chunkify.files import access
from chunkify.geometry.boxes import Box
from chunkify.sources.formats.arrays import chosen_names, source_of_arrays
from chunkify.sources.formats.axes import ArrayHeader, letters_of
from chunkify.sources.formats.cf import with_attributes
from chunkify.sources.formats.labelled import with_coordinates, with_labels
from chunkify.sources.formats.lengths import check_netcdf_length
from chunkify.sources.formats.pictures import picture_grid
from chunkify.sources.source import MultiCase, Source, Workspace
from chunkify.spec.rules import FieldRules

_UNDECODED: dict[str, Any] = dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords", "concat_characters"),
    False,
)
"""Each kind of decoding is turned off by name, since `open_groups` ignores `decode_cf=False`."""
_lock = threading.RLock()  # NetCDF's library must never run on two threads.


def is_classic_netcdf(path: str) -> bool:
    return access.read_start(path, 4) in (b"CDF\1", b"CDF\2", b"CDF\5")


def inspect_netcdf(path: str, rules: FieldRules) -> Source | MultiCase:
    with _lock, _groups(path) as groups:
        check_netcdf_length(path)
        decoded = {group: with_coordinates(raw) for group, raw in groups.items()}
        places = {
            f"{group}/{name}".lstrip("/"): (group, name)
            for group, dataset in decoded.items()
            for name in (dataset.variables if rules.array else dataset.data_vars)
            if dataset[name].ndim
        }
        planes = [key for key, (group, name) in places.items() if decoded[group][name].ndim > 1]
        names = list(places) if rules.array or not planes else planes
        headers = {}
        for key in chosen_names(path, names, rules):
            group, name = places[key]
            plain = _header(path, group, groups[group][name])
            labelled = with_labels(plain, decoded[group][name], rules)
            headers[key] = _as_plane_or_array(plain, labelled, rules, len(planes) == 1)
    return source_of_arrays(headers, rules)


def _header(path: str, group: str, raw: Any) -> ArrayHeader:
    from netCDF4 import default_fillvals

    header = ArrayHeader(
        path,
        raw.shape,
        raw.dtype,
        functools.partial(_open, path, group, raw.name),
        letters_of(raw.dims),
        chunks=tuple(raw.encoding.get("chunksizes") or ()),
    )
    has_fill = raw.dtype.kind in "iuf" and raw.dtype.itemsize > 1  # Bytes need all their values.
    fill: list[Any] = [default_fillvals[raw.dtype.str[1:]]] if has_fill else []
    return with_attributes(header, raw.attrs, fill)


def _as_plane_or_array(
    plain: ArrayHeader, labelled: ArrayHeader, rules: FieldRules, is_alone: bool
) -> ArrayHeader:
    """Make a variable a picture with bands, if the patch is flat and no option names an axis.

    A store of format 1 or 2 takes a position only from such pictures. It reads those that have
    no position from their last row.
    """
    count = len(plain.shape)
    is_early = rules.has_early_defaults
    names_axes = rules.case_axis is not None or (
        rules.channel_axis is not None and not rules.is_label
    )
    if names_axes or count < 2 or rules.spatial_axes not in (None, 2):
        return plain if is_early else labelled
    if labelled.grid or labelled.spacing:
        return labelled
    if rules.spatial_axes is None and (not is_alone if is_early else _has_depth(labelled)):
        return plain if is_early else labelled
    header = replace(plain, backwards=(count - 2,)) if is_early else labelled
    letters = header.letters if {"y", "x"} <= set(header.letters) else "c" * (count - 2) + "yx"
    letters = "".join(letter if letter in "yxt" else "c" for letter in letters)
    shape = tuple(header.shape[letters.index(letter)] for letter in "yx")
    return replace(header, letters=letters, grid=picture_grid(shape))


def _has_depth(header: ArrayHeader) -> bool:
    axes = zip(header.letters, header.shape, strict=True)
    return sum(letter not in "ct" and size > 1 for letter, size in axes) > 2


@contextlib.contextmanager
def _groups(path: str) -> Iterator[dict[str, Any]]:
    """Open each group of a file as a raw data set. A group sees its parents' coordinates."""
    import xarray

    with access.on_disk(path) as local, contextlib.ExitStack() as stack:
        opened = xarray.open_groups(local, engine="netcdf4", cache=False, **_UNDECODED)
        groups: dict[str, Any] = {}
        for name, dataset in opened.items():
            parent = groups.get(name.rpartition("/")[0] or "/", dataset)
            stack.enter_context(dataset)
            inherited = {
                key: values
                for key, values in parent.coords.items()
                if key not in dataset.variables
                and dataset.sizes.get(key, values.size) == values.size
            }
            groups[name] = dataset.assign_coords(inherited)
        yield groups


def _open(path: str, group: str, name: str, workspace: Workspace) -> Callable[[Box], Any]:
    from netCDF4 import Dataset

    local = workspace.enter_context(access.on_disk(path))
    with _lock:
        file = Dataset(local)
        workspace.callback(_close, file)
        variable = file[f"{group}/{name}".lstrip("/")]
        variable.set_auto_maskandscale(False)

    def read(box: Box) -> Any:
        with _lock:
            return variable[box]

    return read


def _close(file: Any) -> None:
    with _lock:
        file.close()
