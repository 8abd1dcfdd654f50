"""Choose the writer and the files of an export, or refuse its output."""

import functools
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from chunkify.conversion.update.originals import check_no_input
from chunkify.errors import UsageError, listing
from chunkify.export.geotiff import sidecars, write_geotiff
from chunkify.export.writers import (
    Channels,
    write_metaimage,
    write_nifti,
    write_npy,
    write_nrrd,
    write_stack,
)
from chunkify.files.outputs import output_path
from chunkify.spec.dates import format_time
from chunkify.store.view import View

_Writer = Callable[[str, Channels], None]
_WRITERS: dict[str, _Writer] = {
    ".nrrd": write_nrrd,
    ".mha": write_metaimage,
    ".nii": write_nifti,
    ".nii.gz": functools.partial(write_nifti, compress=True),
    ".tif": write_geotiff,
    ".tiff": write_geotiff,
    ".npy": write_npy,
}


def planned_files(
    view: View, output: str | os.PathLike[str], overwrite: bool, has_dates: bool = False
) -> tuple[_Writer, dict[Path, list[int]]]:
    """Return the writer, and the rows of the cases or dates that each file gets."""
    index = view.index
    pattern = output_path(output)
    writer = writer_for(pattern, has_dates)
    if writer is write_geotiff and index.ndim == 3:
        writer = write_stack
    files: dict[Path, list[int]] = {}
    for case in view.cases.tolist():
        for row in index.dates_of(case) if has_dates else [case]:
            values = {"case": _file_name(index.names[case]), "time": _file_time(index.times[row])}
            files.setdefault(Path(_filled(pattern, values)), []).append(row)
    shared = [row for rows in files.values() if len(rows) > 1 for row in rows]
    are_maps = all(grid.kind == "raster" and grid.located for grid in map(index.grid, shared))
    if shared and not (are_maps and writer is write_geotiff and "{case}" not in pattern):
        raise UsageError(
            f"{len(view.cases):,} cases cannot share {pattern}. Name one case, or put {{case}} in "
            "the output. Only georeferenced rasters are joined, into a .tif."
        )
    outdated = map(sidecars, files if writer is write_geotiff else ())
    check_no_input(index, itertools.chain(files, *outdated))
    if not overwrite and (existing := [path for path in files if path.exists()]):
        raise UsageError(
            f"The output already exists: {listing(existing, 3)}. Choose another, or use "
            "--overwrite."
        )
    return writer, files


def writer_for(pattern: str, has_dates: bool = False) -> _Writer:
    """Return the writer of a pattern's format, or refuse its suffix or its placeholders."""
    writers = (write for suffix, write in _WRITERS.items() if pattern.lower().endswith(suffix))
    if (writer := next(writers, None)) is None:
        raise UsageError(
            f"Cannot tell a format from {pattern}. End it with one of {listing(_WRITERS)}."
        )
    _check_placeholders(pattern, has_dates)
    return writer


def _check_placeholders(pattern: str, has_dates: bool) -> None:
    known = ["{case}", "{time}"] if has_dates else ["{case}"]
    folder, name = os.path.split(pattern)
    # A folder may have braces in its name, but {time} is filled in there too.
    for found in [*re.findall(r"\{\w+\}", name), *re.findall(r"\{time\}", folder)]:
        if found not in known:
            raise UsageError(f"{pattern} has {found}. Here it can have only {listing(known)}.")
    if has_dates and "{time}" not in pattern:
        raise UsageError(f"The field has dates, and each needs a file. Put {{time}} in {pattern}.")


def _filled(pattern: str, values: dict[str, str]) -> str:
    return re.sub(r"\{(case|time)\}", lambda found: values[found[1]], pattern)


def _file_time(time: int) -> str:
    return format_time(int(time)).replace(":", "")


def _file_name(case: str) -> str:
    """Make a case's name a relative path, which may have subfolders but never leads upwards."""
    return "/".join(part if part.strip(".") else "_" + part for part in re.split(r"[/\\]", case))
