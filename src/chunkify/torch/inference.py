"""Feed windows to an ensemble, as training fed them to its models."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from chunkify.errors import UsageError, shown
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.prefetch import prefetch, threads_for
from chunkify.prediction.device import Device
from chunkify.prediction.footprints import Footprint, footprint_of
from chunkify.runtime.sizes import MIB
from chunkify.sampling.windows import WindowBatch
from chunkify.torch.device import TorchDevice
from chunkify.torch.loader import tensors_for
from chunkify.torch.models import Ensemble
from chunkify.torch.tensors import ranks_on_node

_BATCH, _ANSWERS_BATCH, _BATCH_BYTES = 4, 1024, 256 * MIB


class Inference:
    """Runs an ensemble on batches of windows. It first probes the output on one window."""

    def __init__(
        self,
        ensemble: Ensemble,
        pipeline: SamplePipeline,
        inputs: Sequence[str],
        device: torch.device,
        overlap: float | Sequence[float],
        step: object,
        mirror: bool | int | Sequence[int],
        batch_size: int | None,
    ) -> None:
        self._ensemble, self._pipeline, self._inputs = ensemble, pipeline, inputs
        self._tensors = tensors_for(device)
        first, window = pipeline.bound.take(np.array([0]), 0, 0), pipeline.bound.size
        first = WindowBatch(first.cases, first.starts, np.array([window]) // 2)
        [trial] = self._batches(iter([(first, np.array([0]))]), 1)
        self.probe = ensemble.probe(trial)
        returned, shapes = tuple(self.probe.shape[1:]), pipeline.view.shapes
        self.footprint = footprint_of(returned, window, shapes, overlap, step)
        ensemble.check_is_cropped(trial, self.footprint)
        self.axes = _mirrored_axes(mirror, self.footprint, trial.ndim - 2)
        usual = _ANSWERS_BATCH if self.footprint.is_one_answer else _BATCH
        self.batch_size = batch_size or max(
            1, min(usual, _BATCH_BYTES // max(trial.nbytes, self.probe.nbytes))
        )
        self.device: Device = TorchDevice(trial.device)

    def outputs(
        self, batches: Iterator[tuple[WindowBatch, np.ndarray]]
    ) -> Generator[torch.Tensor, None, None]:
        with contextlib.closing(self._batches(batches, self.batch_size)) as loaded:
            for inputs in loaded:
                yield self._ensemble.mean(inputs, self.footprint, self.axes)

    def _batches(
        self, batches: Iterator[tuple[WindowBatch, np.ndarray]], size: int
    ) -> Generator[torch.Tensor, None, None]:
        batcher = self._pipeline.batcher(self._tensors, in_order=True)
        jobs = (batcher.start(windows, ids, np.zeros_like(ids)) for windows, ids in batches)
        threads = threads_for(self._pipeline.view.index, ranks_on_node())
        with (
            contextlib.closing(prefetch(batcher, jobs, size, threads)) as ready,
            contextlib.closing(self._tensors.deliver(ready)) as delivered,
        ):
            for batch in delivered:
                if lost := [name for name in self._inputs if name not in batch]:
                    raise UsageError(f"The transform drops {lost[0]!r}. Let it return that key.")
                parts = [batch[name].float() for name in self._inputs]
                yield parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _mirrored_axes(mirror: Any, footprint: Footprint, ndim: int) -> list[int]:
    """The axes to mirror, counted from the end. The model's input has `ndim` spatial axes."""
    count = len(footprint.window)
    possible = [
        axis
        for axis in range(-min(ndim, count), 0)
        # The middle of an even window is not that of its mirror image.
        if footprint.is_one_answer or (footprint.window[axis] - footprint.output[axis]) % 2 == 0
    ]
    if mirror is None or isinstance(mirror, bool):
        return [axis for axis in possible if mirror and footprint.window[axis] > 1]
    given = list(mirror) if np.iterable(mirror) else [mirror]
    axes = [int(n - count * (n >= 0)) if isinstance(n, int | np.integer) else 0 for n in given]
    if not set(axes) <= set(possible):
        allowed = tuple(axis + count for axis in possible)
        raise UsageError(f"mirror cannot be {shown(mirror)}. Give True, or some of {allowed}.")
    return sorted(set(axes))
