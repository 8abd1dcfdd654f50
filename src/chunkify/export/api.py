"""`chunkify.export`: write stored cases back into ordinary files."""

import functools
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from chunkify.conversion.update.originals import check_no_input
from chunkify.conversion.write.stored import stored_source
from chunkify.errors import UsageError, check_choice, listing
from chunkify.export.geotiff import sidecars, write_geotiff
from chunkify.export.meaning import self_explaining, with_nodata_class
from chunkify.export.writers import (
    Channels,
    write_metaimage,
    write_nifti,
    write_npy,
    write_nrrd,
    write_stack,
)
from chunkify.files.outputs import output_path, replacing
from chunkify.loading.labels import LabelEncoding
from chunkify.sources.ops.resample import regrid_back
from chunkify.sources.source import Band, Source
from chunkify.store.format.index import Index
from chunkify.store.splits import View
from chunkify.store.store import Store, as_store, as_view

Writer = Callable[[str, Channels], None]
WRITERS: dict[str, Writer] = {
    ".nrrd": write_nrrd,
    ".mha": write_metaimage,
    ".nii": write_nifti,
    ".nii.gz": functools.partial(write_nifti, compress=True),
    ".tif": write_geotiff,
    ".tiff": write_geotiff,
    ".npy": write_npy,
}


def export(
    store: Store | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    case: str | None = None,
    field: str | None = None,
    grid: str = "source",
    overwrite: bool = False,
) -> list[Path]:
    """Write one field of one case, or of all, as ordinary files.

    Args:
        store: A store, a view of one, or a path.
        output: A file's name, whose suffix chooses the format: `.nrrd`, `.mha`, `.nii`, `.nii.gz`,
            `.tif` or `.npy`. `{case}` in it stands for the case's name.
        case: By default, every case.
        field: By default, the first.
        grid: `"source"` puts the voxels back on the source's own grid; `"store"` leaves them.
        overwrite: Replace existing files, but never a source of the store.

    Returns:
        The paths that were written.

    Example:
        >>> [path] = chunkify.export("ct.zarr", "out/{case}.nii.gz", case="ct_0", field="label")
        >>> path.name
        'ct_0.nii.gz'
    """
    check_choice("grid", grid, ("source", "store"))
    store = as_store(store)
    view = as_view(store if case is None else store.select(case))
    index, field_number = view.index, 0 if field is None else view.index.field_number(field)
    writer, outdated = planned_files(view, output, overwrite)
    for case_number, path in zip(view.cases.tolist(), outdated, strict=True):
        with replacing(path, outdated[path]) as draft:
            declares = writer is write_geotiff
            field_of = functools.partial(_on_grid, index, case_number, field_number, grid, declares)
            writer(str(draft), field_of)
    return list(outdated)


def planned_files(
    view: View, output: str | os.PathLike[str], overwrite: bool
) -> tuple[Writer, dict[Path, list[Path]]]:
    """Return the writer and each case's file with its outdated sidecars, or refuse the output."""
    index, cases, pattern = view.index, view.cases, output_path(output)
    writers = (write for suffix, write in WRITERS.items() if pattern.lower().endswith(suffix))
    if (writer := next(writers, None)) is None:
        raise UsageError(
            f"Cannot tell a format from {pattern}. End it with one of {listing(WRITERS)}."
        )
    if writer is write_geotiff and index.ndim == 3:
        writer = write_stack
    if unknown := re.search(r"\{(?!case\})\w+\}", os.path.basename(pattern)):
        raise UsageError(f"{pattern} has {unknown[0]}. The only placeholder here is {{case}}.")
    paths = [
        Path(pattern.replace("{case}", _file_name(index.names[case_number])))
        for case_number in cases
    ]
    if len(set(paths)) < len(paths):
        raise UsageError(
            f"{len(paths):,} cases cannot share {pattern}. Name one case, or put {{case}} in the "
            "output."
        )
    outdated = {path: sidecars(path) if writer is write_geotiff else [] for path in paths}
    check_no_input(index, itertools.chain(paths, *outdated.values()))
    if not overwrite and (existing := [path for path in paths if path.exists()]):
        raise UsageError(
            f"{listing(existing, 3)} already exists. Choose another output, or use --overwrite or "
            "overwrite=True."
        )
    return writer, outdated


def _file_name(case: str) -> str:
    """Make a case's name a relative path, which may have subfolders but never leads upwards."""
    return "/".join(part if part.strip(".") else "_" + part for part in re.split(r"[/\\]", case))


def _on_grid(
    index: Index, case: int, field: int, grid: str, declares: bool, channels: range | None
) -> Source:
    """Return a field to write. `declares` says that its format has tags for nodata and scales."""
    source, spec = stored_source(index, case, field, channels), index.schema.fields[field]
    target = None if grid == "store" else index.provenance(case).grids.get(spec.name)
    is_prediction, is_map = index.history.is_prediction, source.grid.kind == "raster"
    unlabelled = LabelEncoding(index, spec).ignore_index if spec.role.holds_classes else None
    is_predicted_label = is_prediction and unlabelled is not None
    if is_predicted_label and source.grid.kind == "volume":
        unlabelled = 0  # A scan has nothing to find where it has no data.
    if not (declares or is_prediction or is_map):  # First, since what a crop left out was 0.
        source, declares = self_explaining(source, unlabelled), True
    if target is not None:
        if source.categorical and not is_map:  # Pad with 0, not with nodata.
            source = replace(source, bands=tuple(Band(band.name) for band in source.bands))
        source = regrid_back(source, target, index.crop(case))
    if declares and is_predicted_label and unlabelled:
        return with_nodata_class(source, unlabelled)
    return source if declares else self_explaining(source, unlabelled)
