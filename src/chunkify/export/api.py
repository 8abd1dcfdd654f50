"""`chunkify.export`: write stored cases back into ordinary files."""

import functools
import math
import os
from dataclasses import replace
from pathlib import Path

from chunkify.conversion.write.stored import stored_source
from chunkify.errors import UsageError, check_choice
from chunkify.export.geotiff import sidecars, write_geotiff
from chunkify.export.meaning import self_explaining, with_nodata_class
from chunkify.export.planning import planned_files
from chunkify.files.outputs import replacing
from chunkify.loading.labels import LabelEncoding
from chunkify.sources.ops.mosaic import mosaic
from chunkify.sources.ops.resample import regrid_back
from chunkify.sources.source import Band, Source
from chunkify.store.format.index import Index
from chunkify.store.store import Store, as_store, as_view

_MOST_PIXELS = 1 << 32
_MOST_PIXELS_PER_STORED = 100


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
            `.tif` or `.npy`. `{case}` in it stands for the case's name, and `{time}` for a date.
            Without `{case}`, georeferenced cases are joined into one `.tif`.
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
    index = view.index
    field_number = 0 if field is None else view.index.field_number(field)
    has_dates = index.schema.fields[field_number].has_dates
    writer, files = planned_files(view, output, overwrite, has_dates)
    has_tags = writer is write_geotiff
    for path, rows in files.items():
        channels = functools.partial(_source_for_file, index, rows, field_number, grid, has_tags)
        with replacing(path, sidecars(path) if has_tags else []) as draft:
            writer(str(draft), channels)
    return list(files)


def _source_for_file(
    index: Index, rows: list[int], field: int, grid: str, has_tags: bool, channels: range | None
) -> Source:
    """Return what one file holds. Where cases overlap, the first that has data wins."""
    sources = [_on_grid(index, row, field, grid, has_tags, channels) for row in rows]
    if len(sources) == 1:
        return sources[0]
    if len({tuple((band.scale, band.offset) for band in s.bands) for s in sources}) > 1:
        sources = [self_explaining(source, None) for source in sources]
    joined = mosaic(sources, "first")
    pixels = math.prod(joined.grid.shape)
    if pixels > max(
        _MOST_PIXELS, _MOST_PIXELS_PER_STORED * sum(math.prod(s.grid.shape) for s in sources)
    ):
        raise UsageError(
            f"The cases lie so far apart that one map of them would have {pixels:,} pixels. Put "
            "{case} in the output, or export a selection."
        )
    spec = index.schema.fields[field]
    if joined.masked and spec.role.holds_classes and index.history.is_prediction:
        return with_nodata_class(joined, LabelEncoding(index, spec).ignore_index)
    return joined


def _on_grid(
    index: Index, case: int, field: int, grid: str, has_tags: bool, channels: range | None
) -> Source:
    """Return a field to write. `has_tags` says that the format can declare nodata and scales."""
    source = stored_source(index, case, field, channels)
    spec = index.schema.fields[field]
    target = None if grid == "store" else index.provenance(case).grids.get(spec.name)
    is_prediction = index.history.is_prediction
    is_map = source.grid.kind == "raster"
    unlabelled = LabelEncoding(index, spec).ignore_index if spec.role.holds_classes else None
    is_predicted_label = is_prediction and unlabelled is not None
    if is_predicted_label and source.grid.kind == "volume":
        unlabelled = 0  # A scan has nothing to find where it has no data.
    # Scale a scan before regridding it, so that what a crop left out comes back as 0.
    is_explained_first = not (has_tags or is_prediction or is_map)
    if is_explained_first:
        source = self_explaining(source, unlabelled)
    if target is not None:
        if source.categorical and not is_map:  # Pad with 0, not with nodata.
            source = replace(source, bands=tuple(Band(band.name) for band in source.bands))
        source = regrid_back(source, target, index.crop(case))
    if has_tags and is_predicted_label and unlabelled:
        return with_nodata_class(source, unlabelled)
    return source if has_tags or is_explained_first else self_explaining(source, unlabelled)
