"""`chunkify.convert`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from chunkify.conversion.options.declarations import OPTIONS
from chunkify.conversion.options.recipe import make_request
from chunkify.conversion.run import run
from chunkify.errors import bullets, warn
from chunkify.files.runs import one_run
from chunkify.spelling import spelt
from chunkify.store.store import Store

if TYPE_CHECKING:
    from chunkify.loading.setup import Setup

_Path = str | os.PathLike[str]
_Fields = _Path | Sequence[_Path] | Mapping[str, Any]
_PerField = str | Sequence[Any] | Mapping[str, Any]
_Size = int | str | Sequence[int | str | None]


def convert(
    sources: _Fields | None = None,
    output: _Path | None = None,
    *,
    patch: _Size | None = None,
    image: _Fields | None = None,
    label: _Fields | None = None,
    target: _Fields | None = None,
    mask: _Fields | None = None,
    keypoints: _Path | None = None,
    keypoint_coords: str | None = None,
    config: _Path | None = None,
    manifest: _Path | None = None,
    case_column: str | None = None,
    attrs: _Path | Sequence[_Path] | None = None,
    channels: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
    channel_axis: int | None = None,
    case_axis: int | _PerField | None = None,
    time_axis: int | _PerField | None = None,
    array: _PerField | None = None,
    series: _PerField | None = None,
    voxel_size: float | str | Sequence[float] | None = None,
    dtype: Any = None,
    nodata: float | _PerField | None = None,
    categorical: _PerField | None = None,
    invalid: float | _PerField | None = None,
    exif: str | None = None,
    threshold: float | _PerField | None = None,
    burn: _PerField | None = None,
    optional: str | Sequence[str] | None = None,
    alpha: str | None = None,
    classes: _PerField | None = None,
    overlap: _PerField | None = None,
    crop: str | None = None,
    align: bool | None = None,
    like: "_Path | Setup | None" = None,
    spacing: float | str | Sequence[float] | None = None,
    orient: str | None = None,
    crs: Any = None,
    resize: _Size | None = None,
    interpolation: _PerField | None = None,
    codec: str | None = None,
    chunks: _Size | None = None,
    shards: _Size | None = None,
    stack: str | None = None,
    slow_storage: bool | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    scheduler: Any = None,
    part: str | tuple[int, int] | None = None,
    accept: str | Sequence[str] | None = None,
    skip_bad: bool | None = None,
    prune: bool | None = None,
    repair: bool | None = None,
    overwrite: bool | None = None,
    dry_run: bool | None = None,
    quiet: bool | None = None,
) -> Store | None:
    """Make, finish or update a store, and return it.

    The arguments are the options of `chunkify convert`. None leaves one to the recipe, or at its
    default. Lists and mappings may stand for what is repeated or joined by commas there.
    `sources` and the fields also take a mapping of case names to arrays that can be sliced,
    such as NumPy's, h5py's, zarr's, dask's or xarray's.

    Args:
        config: A TOML file with these options as its keys.
        {options}

    Returns:
        The store; or None after a dry run, which prints the plan, and after a `part`.

    Example:
        >>> store = chunkify.convert(
        ...     image="images/{case}.nrrd", label="masks/{case}_seg.nrrd",
        ...     output="new.zarr", patch=16,
        ... )
        >>> store.fields
        ('image', 'label')
    """
    arguments = dict(locals())
    del arguments["config"]
    with one_run():
        outcome = run(make_request(arguments, config))
    if outcome.plan:
        print(outcome.plan)
    if outcome.skipped:
        reasons = [f"{case}: {reason}" for case, reason in outcome.skipped.items()]
        warn(f"Left out {bullets(reasons, len(reasons))}")
    return outcome.store


convert.__doc__ = (convert.__doc__ or "").replace(
    "{options}",
    "\n        ".join(f"{key}: {spelt(option.help)}" for key, option in OPTIONS.items()),
)
