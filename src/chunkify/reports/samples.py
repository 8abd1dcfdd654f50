"""The first samples of any loader, as NumPy arrays, with what is known of their store."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.augment import Flip
from chunkify.augment.pipeline import Augment, as_pipeline
from chunkify.errors import UsageError, shown
from chunkify.loading.loader import Loader
from chunkify.loading.pipeline import SamplePipeline
from chunkify.sampling.windows import Windows, bind
from chunkify.store.view import View


def pipeline_of(loader: Any) -> SamplePipeline | None:
    """Find the pipeline of a loader or `PatchDataset`, even inside a `DataLoader` or `Subset`."""
    while loader is not None and not hasattr(loader, "_pipeline"):
        loader = getattr(loader, "dataset", None)
    return None if loader is None else loader._pipeline


def samples_of(loader: Any) -> Iterator[dict[str, Any]]:
    """Yield a loader's samples as dicts. A chunkify loader keeps its epoch and position."""
    if isinstance(loader, Loader):
        loader = copy.copy(loader)
        loader._as_tuple = False
    is_dataset = hasattr(loader, "__getitem__") and not isinstance(loader, list | tuple | Mapping)
    if is_dataset:
        yield from (_as_dict(loader[number]) for number in range(len(loader)))
    else:
        for batch in loader:
            yield from _split(batch)


def by_date(samples: list[dict[str, Any]], pipeline: SamplePipeline | None) -> list[dict[str, Any]]:
    """Replace each sample that has dates by its first, middle and last, each with a `date`."""
    if pipeline is None or pipeline.options.times is None:
        return samples
    axis = int(not pipeline.spec.channels_last)
    ndim = pipeline.view.index.ndim + 2
    single = []
    for sample in samples:
        dated = [key for key in pipeline.spec.outputs if np.ndim(sample.get(key, 0)) == ndim]
        count = int(np.sum(sample.get("time_mask", 1))) if dated else 1
        for at in sorted({0, count // 2, count - 1}):
            date = {"date": int(sample["time"][at])} if dated and "time" in sample else {}
            single.append(sample | date | {key: sample[key].take(at, axis) for key in dated})
    return single


def _split(batch: Any) -> Iterator[dict[str, Any]]:
    if isinstance(batch, list) and batch and isinstance(batch[0], Mapping):
        yield from map(_as_dict, batch)
        return
    columns = {
        key: column
        for key, column in _as_dict(batch).items()
        if isinstance(column, np.ndarray | list)
    }
    columns = {key: column for key, column in columns.items() if np.iterable(column)}
    for row in range(min(map(len, columns.values()), default=0)):
        yield {key: _as_numpy(column[row]) for key, column in columns.items()}


def _as_dict(item: Any) -> dict[str, Any]:
    if isinstance(item, list | tuple):
        item = dict(zip(("image", "label"), item, strict=False))
    if not isinstance(item, Mapping):
        raise UsageError(
            f"preview draws dicts or (image, label) pairs, and this loader gives "
            f"{shown(type(item))}. Give it a loader, or a list of such batches."
        )
    return {key: _as_numpy(value) for key, value in item.items()}


def _as_numpy(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def preset_for_report(name: str | None, view: View, windows: Windows) -> Augment:
    """Return a preset under which keypoints keep their names. No model learns from a report."""
    if name is None or not view.index.schema.keypoints:
        return name
    pipeline = as_pipeline(name, bind(windows, view).size)
    assert pipeline is not None
    pipeline.steps[:] = [
        replace(step, swap=[]) if isinstance(step, Flip) else step for step in pipeline
    ]
    return pipeline
