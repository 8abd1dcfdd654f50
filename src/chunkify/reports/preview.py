"""`chunkify.preview`: a sheet of windows as the model gets them."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from chunkify.conversion.update.originals import check_no_input
from chunkify.errors import UsageError, shown
from chunkify.files import access
from chunkify.files.outputs import output_path, replacing
from chunkify.loading.loader import Loader
from chunkify.loading.pipeline import SamplePipeline
from chunkify.reports.drawer import Drawer, background_class
from chunkify.reports.samples import by_date, pipeline_of, preset_for_report, samples_of
from chunkify.sampling.random import RandomWindows
from chunkify.sampling.windows import Size
from chunkify.spec.dates import Times
from chunkify.store.store import Store, as_store, as_view

_MOST_SAMPLES = 200
_SHEET_TAG = "Software", "chunkify preview"
_NO_CLASS = np.iinfo(np.int64).min


def preview(
    loader: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    count: int = 6,
    field: str | None = None,
    label: str | None = None,
    channels: str | Sequence[str] | None = None,
    window: str | Sequence[float] | None = None,
    scene: bool = False,
) -> Image.Image:
    """Draw the first samples that a loader gives, with their labels and keypoints.

    Args:
        loader: A `Loader` or `PatchLoader`, which stays where it is; a `PatchDataset`; or a
            `DataLoader` or any other iterable of batches. Its `transform=` is included.
        output: The PNG file to write. It may replace only an earlier sheet.
        count: How many samples. Of each, up to three dates are drawn.
        field: The key of the image. By default, the first.
        label: The key of the label. By default, the first.
        channels: The name of one channel, or three for red, green and blue.
        window: The values that are black and white, such as `(-160, 240)`, as the loader gives
            them. By default, the 1st and 99th percentile of all the samples.
        scene: Also draw the first few cases whole, with the outlines of their windows.

    Returns:
        The sheet as a Pillow image, which a notebook shows.

    Example:
        >>> loader = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), augment="nnunet")
        >>> chunkify.preview(loader, "sheet.png").mode
        'RGB'
    """
    path = None if output is None else Path(output_path(output))
    if path and not path.name.lower().endswith(".png"):
        raise UsageError(f"The sheet is a PNG file, so {output} must end in .png.")
    if isinstance(loader, Store | str | os.PathLike):
        loader = windows_to_show(as_store(loader), count, field=field, label=label)
    if not isinstance(count, int) or not 1 <= count <= _MOST_SAMPLES:
        raise UsageError(f"count cannot be {shown(count)}. Give 1 to {_MOST_SAMPLES}.")
    is_loader = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    samples = list(itertools.islice(samples_of(loader), count)) if is_loader else []
    if not samples:
        raise UsageError(f"{shown(loader)} gives no samples. Give preview a loader that does.")
    given = channels.split(",") if isinstance(channels, str) else np.array(channels, ndmin=1)
    wanted = None if channels is None else list(map(str, given))
    pipeline = pipeline_of(loader)
    samples = by_date(samples, pipeline)
    page = Drawer(pipeline, samples, field, label, wanted, _limits(window)).draw(scene)
    if path:
        _save(page, path, pipeline)
    return page


def _save(page: Image.Image, path: Path, pipeline: SamplePipeline | None) -> None:
    """Write the sheet. It replaces an earlier sheet, and no other picture."""
    if pipeline:
        check_no_input(pipeline.view.index, [path])
    if path.exists() and not (path.is_file() and _is_sheet_or_empty(path)):
        raise UsageError(
            f"{path} exists and is no earlier preview, so it is left alone. Choose another output, "
            "or delete it."
        )
    text = PngImagePlugin.PngInfo()
    text.add_text(*_SHEET_TAG)
    with replacing(path) as draft:
        page.save(draft, "PNG", pnginfo=text)


def _is_sheet_or_empty(path: Path) -> bool:
    start = access.read_start(str(path), 1024)
    return not start or "\0".join(_SHEET_TAG).encode() in start


def windows_to_show(
    store: Store,
    count: int,
    size: Size = None,
    field: str | None = None,
    label: str | None = None,
    seed: int = 0,
    augment: str | None = None,
    is_windowed: bool = False,
) -> Loader:
    """Make a loader of random windows, most of them centred on a label."""
    view = as_view(store)
    index = view.index
    field = field or index.schema.fields[0].name
    label = label or next((spec.name for spec in index.schema.labels), None)
    background = None
    share = 0.0
    if label:
        spec = index.schema.fields[index.field_number(label)]
        background = background_class(index, spec)
        counts = index.class_counts(spec)
        has_foreground = (view.contains[counts["case"]] & (counts["number"] != background)).any()
        share = 0.75 if has_foreground else 0
    windows = RandomWindows(
        count, size=size, foreground=share, label=label, background=background, seed=seed
    )
    fields = list(dict.fromkeys(filter(None, (field, label))))
    # The preset's noise is meant for normalised values.
    normalize = "zscore" if augment and index.schema.images and not is_windowed else None
    options: dict[str, Any] = {"valid": True, "label_fill": _NO_CLASS, "normalize": normalize}
    options["times"] = Times(3) if index.schema.has_dates else None
    options["augment"] = preset_for_report(augment, view, windows)
    return Loader(store, windows, count, fields=fields, seed=seed, **options)


def _limits(window: str | Sequence[float] | None) -> tuple[float, float] | None:
    if window is None:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        low, high = map(float, re.split("[,:]", window) if isinstance(window, str) else window)
        if -np.inf < low < high < np.inf:
            return low, high
    raise UsageError(f"window cannot be {shown(window)}. Give a low and a high value: -160,240.")
