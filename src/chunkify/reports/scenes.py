"""Whole cases at a low resolution, with the outlines of some windows in them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import UsageError
from chunkify.geometry.boxes import ceil_div, format_shape
from chunkify.loading.pipeline import SamplePipeline
from chunkify.reports.sheet import SCENE_EDGE, Picture, Scene, Stretch, class_map
from chunkify.store.format.outputs import Output
from chunkify.store.read.reader import Reader

_MOST_SCENES = 4


def scenes_of(
    pipeline: SamplePipeline | None,
    samples: Sequence[dict[str, Any]],
    field: str,
    label: str | None,
    picked: list[int],
    limits: tuple[float, float] | None,
) -> Iterator[Scene]:
    outputs = pipeline.spec.outputs if pipeline else {}
    if not pipeline or pipeline.view.index.ndim != 2 or field not in outputs:
        raise UsageError("scene is for chunkify's loaders on a store of two axes. Leave it out.")
    if not all("case" in sample and "start" in sample for sample in samples):
        raise UsageError("scene needs each sample's case and start. Let the transform keep them.")
    index = pipeline.view.index
    wanted = [replace(outputs[key], dates=0, column=0) for key in (field, label) if key in outputs]
    if wanted[0].dtype.kind in "fV":
        wanted[0] = replace(wanted[0], dtype=np.dtype("f4"), fill=np.nan)
    corners = np.array([(0, 0), (0, 1), (1, 1), (1, 0)]) * pipeline.bound.size - 0.5
    for name in list(dict.fromkeys(str(sample["case"]) for sample in samples))[:_MOST_SCENES]:
        case = index.numbers[name]
        grid = index.grid(case)
        time = next(sample.get("date") for sample in samples if sample["case"] == name)
        rows = index.dates_of(case) or range(1)
        date = next((row for row in rows if index.times[row] == time), rows[0])
        pixels, *classes = _read_subsampled(Reader(index, wanted), wanted, case, date, grid.shape)
        pixels = pixels[picked] * (field != label)
        valid = np.isfinite(pixels).all(axis=0)
        colours = Stretch(pixels[:, valid], limits)(pixels, valid)
        outlines = {
            number: (_in_case(corners, sample) + 0.5) / grid.shape
            for number, sample in enumerate(samples, 1)
            if sample["case"] == name
        }
        picture = Picture(colours, class_map(classes[0]) if classes else None, np.empty((0, 3)))
        yield Scene(f"{name}, {format_shape(grid.shape)}", picture, grid.spacing, outlines)


def _in_case(corners: np.ndarray, sample: dict[str, Any]) -> np.ndarray:
    if "matrix" not in sample:
        return corners + sample["start"]
    return corners @ sample["matrix"][:2, :2].T + sample["matrix"][:2, 2]


def _read_subsampled(
    reader: Reader, outputs: Sequence[Output], case: int, date: int, shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Read every n-th row and column of a case, so that it fits in `SCENE_EDGE` pixels."""
    step = ceil_div(max(shape), SCENE_EDGE)
    rows = []
    for row in range(min(step // 2, shape[0] - 1), shape[0], step):
        lines = [np.empty((1, out.channels, 1, shape[1]), out.dtype) for out in outputs]
        reader.read([case], [(row, 0)], lines, np.array([[date]]))
        rows.append([line[0, :, :, ::step].copy() for line in lines])
    return [np.concatenate(parts, axis=1) for parts in zip(*rows, strict=True)]
