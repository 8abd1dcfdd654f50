"""`chunkify.export`: cases back into ordinary files."""

import functools
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path

from chunkify.conversion.plan.originals import source_paths
from chunkify.conversion.write.stored import stored_source
from chunkify.errors import StoreError, UsageError, check_choice, listing
from chunkify.export.writers import SIDECAR, WRITERS
from chunkify.sources.ops.resample import regrid
from chunkify.sources.source import Band, Source
from chunkify.store.format.index import Index
from chunkify.store.store import Store, as_store, as_view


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
        output: A file's name, whose suffix chooses the format: `.nrrd`, `.nii`, `.nii.gz`, `.tif`
            or `.npy`. `{case}` in it stands for the case's name.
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
    store, pattern = as_store(store), os.path.expanduser(os.fspath(output))
    view = as_view(store if case is None else store.select(case))
    index, cases = view.index, view.cases
    number = 0 if field is None else index.field_number(field)
    writer = next(
        (own for suffix, own in WRITERS.items() if pattern.lower().endswith(suffix)), None
    )
    if writer is None:
        raise UsageError(
            f"Cannot tell a format from {pattern}. End it with one of {listing(WRITERS)}."
        )
    if unknown := re.search(r"\{(?!case\})\w+\}", os.path.basename(pattern)):
        raise UsageError(f"{pattern} has {unknown[0]}. The only placeholder here is {{case}}.")
    paths = [Path(pattern.replace("{case}", _file_name(index.names[own]))) for own in cases]
    if len(set(paths)) < len(paths):
        raise UsageError(
            f"{len(paths):,} cases cannot share {pattern}. Name one case, or put {{case}} in the "
            "output."
        )
    _check_free(index, paths, overwrite)
    for own, path in zip(cases.tolist(), paths, strict=True):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
                writer(
                    f"{folder}/{path.name}", functools.partial(_on_grid, index, own, number, grid)
                )
                # An earlier file's would give this one its class names and statistics.
                path.with_name(path.name + SIDECAR).unlink(missing_ok=True)
                for written in Path(folder).iterdir():
                    written.replace(path.with_name(written.name))
        except OSError as error:
            raise StoreError(
                f"Cannot write {path}: {error.strerror or error}. Choose another place."
            ) from error
    return paths


def _file_name(case: str) -> str:
    """A case's name may make subfolders, but never lead out of the output's folder."""
    return "/".join(part if part.strip(".") else "_" + part for part in re.split(r"[/\\]", case))


def _check_free(index: Index, paths: list[Path], overwrite: bool) -> None:
    existing = [path for path in paths if path.exists()]
    cases = range(len(index) if existing else 0)
    sources = {os.path.realpath(path) for case in cases for path in source_paths(index, case)}
    for path in existing:
        if os.path.realpath(path) in sources:
            raise UsageError(
                f"{path} is a source of this store, so it is never overwritten. Choose another "
                "output."
            )
    if existing and not overwrite:
        raise UsageError(
            f"{listing(existing, 3)} already exists. Choose another output, or use --overwrite or "
            "overwrite=True."
        )


def _on_grid(index: Index, case: int, field: int, grid: str, channels: range | None) -> Source:
    source = stored_source(index, case, field, channels)
    target = index.provenance(case).grids.get(index.schema.fields[field].name)
    if grid == "store" or target is None:
        return source
    if source.categorical and source.grid.kind != "raster":  # Around it is background.
        source = replace(source, bands=tuple(Band(band.name) for band in source.bands))
    return regrid(source, target, extend=True)
