"""`chunkify.predict` and `chunkify.predictions`, for functions from NumPy to NumPy."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from chunkify.loading.arguments import with_shared_help
from chunkify.loading.label_maps import LabelMap
from chunkify.loading.labels import Regions
from chunkify.loading.normalize import Normalizing
from chunkify.loading.transforms import Transform
from chunkify.prediction.in_memory import predicted_cases
from chunkify.prediction.models import Ensemble, Function, Models
from chunkify.prediction.options import GivenSetup, Mirror, Options, Step, Swap
from chunkify.prediction.to_store import Part, predict_into_store
from chunkify.sampling.windows import Size
from chunkify.spec.dates import Times
from chunkify.store.store import Store, as_view


@with_shared_help
def predict(
    model: Models,
    store: Store | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    setup: GivenSetup = None,
    normalize: Normalizing = None,
    overlap: float | Sequence[float] = 0.5,
    size: Size = None,
    step: Step = 1,
    batch_size: int | None = None,
    activation: str | Function | None = None,
    classes: bool = False,
    threshold: float | None = None,
    label_map: LabelMap | None = None,
    fields: str | Sequence[str] | None = None,
    times: Times | None = None,
    image_fill: float | None = None,
    channels_last: bool | None = None,
    mirror: Mirror = False,
    swap: Swap | None = None,
    regions: Regions | None = None,
    as_2d: bool | None = None,
    covers: str | None = None,
    transform: Transform | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    grid: str | None = None,
    resume: bool | str = False,
    part: Part = None,
) -> Any:
    """Write a NumPy function's output for every voxel as the field `prediction` of a new store.

    Args:
        {model arguments}
        {output arguments}

    Returns:
        The new `Store`; or None after a `part`.

    Example:
        >>> found = chunkify.predict(lambda x: x, "ct.zarr", "bright.zarr", threshold=70)
        >>> found["ct_0"]["prediction"].shape
        (1, 24, 32, 32)
    """
    view = as_view(store)
    options = Options.among(locals()).completed(view)
    ensemble = Ensemble(model, bool(options.channels_last))
    return predict_into_store(ensemble, view, options, output, overwrite, quiet, grid, resume, part)


@with_shared_help
def predictions(
    model: Models,
    store: Store | str | os.PathLike[str],
    *,
    setup: GivenSetup = None,
    normalize: Normalizing = None,
    overlap: float | Sequence[float] = 0.5,
    size: Size = None,
    step: Step = 1,
    batch_size: int | None = None,
    activation: str | Function | None = None,
    classes: bool = False,
    threshold: float | None = None,
    label_map: LabelMap | None = None,
    fields: str | Sequence[str] | None = None,
    times: Times | None = None,
    image_fill: float | None = None,
    channels_last: bool | None = None,
    mirror: Mirror = False,
    swap: Swap | None = None,
    regions: Regions | None = None,
    as_2d: bool | None = None,
    covers: str | None = None,
    transform: Transform | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield a NumPy function's output for each whole case, beside its labels. Nothing is written.

    Each dict has `case`, `prediction`, and the labels and targets as the loader gives them. All are
    on the store's grid, with a channel axis. Classes and regions are numbered as the labels are.

    Args:
        {model arguments}
        rank: This process's number, from 0. Each rank gets cases of its own.
        world_size: The number of ranks.

    Example:
        >>> case = next(chunkify.predictions(lambda x: x, "ct.zarr", threshold=70))
        >>> case["case"], case["prediction"].shape == case["label"].shape
        ('ct_0', True)
    """
    view = as_view(store)
    options = Options.among(locals()).completed(view)
    ensemble = Ensemble(model, bool(options.channels_last))
    return predicted_cases(ensemble, view, options, rank, world_size)
