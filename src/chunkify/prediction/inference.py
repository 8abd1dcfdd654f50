"""Feed windows to an ensemble, as training fed them to its models."""

import contextlib
import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from chunkify.errors import UsageError, shown
from chunkify.geometry.boxes import format_shape
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.prefetch import prefetch, threads_for
from chunkify.prediction.device import Array
from chunkify.prediction.footprints import Footprint, footprint_of
from chunkify.prediction.models import Ensemble
from chunkify.prediction.options import Options
from chunkify.runtime.sizes import MIB
from chunkify.sampling.windows import WindowBatch

_BATCH = 4
_ANSWERS_BATCH = 1024  # For a model that gives one answer a window.
_BATCH_BYTES = 256 * MIB
_TRIAL_WINDOWS = 8
_TRIAL_VOXELS = 1 << 22
_MOST_SHIFT = 32  # Pooling makes a model follow only shifts by a power of two.


class Inference:
    """Runs an ensemble on batches of windows. It first probes the output on one window."""

    def __init__(self, ensemble: Ensemble, pipeline: SamplePipeline, options: Options) -> None:
        self._ensemble = ensemble
        self._pipeline = pipeline
        self._inputs = options.fields or ()
        self.device = ensemble.device
        self.trial, *self.probes = self.try_out()
        self.footprint = footprint_of(
            tuple(self.probes[0].shape[1:]),
            pipeline.bound.size,
            pipeline.view.shapes,
            options.overlap,
            options.step,
            bool(options.as_2d),
            options.covers,
        )
        if options.covers is None:
            self._check_is_middle()
        self.axes: list[int] = []
        self._swapped: np.ndarray | None = None
        usual = _ANSWERS_BATCH if self.footprint.is_one_answer else _BATCH
        output_bytes = 4 * self.footprint.channels * math.prod(self.footprint.output)
        fitting = max(1, min(usual, _BATCH_BYTES // max(self.trial.nbytes, output_bytes)))
        self.batch_size = options.batch_size or ensemble.batch_size or fitting

    def mirror(self, axes: list[int], swapped: np.ndarray | None) -> None:
        """Average over the mirrors of these axes from now on. See `Ensemble.mean` for `swapped`."""
        self.axes, self._swapped = axes, swapped

    def try_out(self) -> list[Array]:
        """Return the most varied of a few windows, and each model's output for it."""
        bound = self._pipeline.bound
        count = max(1, min(_TRIAL_WINDOWS, bound.count, _TRIAL_VOXELS // math.prod(bound.size)))
        numbers = ((np.arange(count) + 0.5) * bound.count / count).astype(np.int64)
        found = bound.take(numbers, 0, 0)
        centres = np.zeros_like(found.starts) + np.array(bound.size) // 2
        windows = WindowBatch(found.cases, found.starts, centres)
        [batch] = self._batches(iter([(windows, numbers)]), count)
        spreads = np.nan_to_num(self.device.fetch(batch).reshape(count, -1).std(axis=1))
        trial = self.device.take(batch, spreads.argmax(keepdims=True), 0)
        return [trial, *self._ensemble.probe(trial)]

    def outputs(
        self, batches: Iterator[tuple[WindowBatch, np.ndarray]]
    ) -> Generator[Array, None, None]:
        """Yield `(windows, channels, *output)` for each batch of windows and their ids."""
        with contextlib.closing(self._batches(batches, self.batch_size)) as loaded:
            for inputs in loaded:
                yield self._ensemble.mean(inputs, self.footprint, self.axes, self._swapped)

    def _batches(
        self, batches: Iterator[tuple[WindowBatch, np.ndarray]], size: int
    ) -> Generator[Array, None, None]:
        arrays = self._ensemble.arrays
        batcher = self._pipeline.batcher(arrays, in_order=True)
        dated = ((self._pipeline.with_dates(windows, ids, 0, 0), ids) for windows, ids in batches)
        jobs = (batcher.start(windows, ids, np.zeros_like(ids)) for windows, ids in dated)
        threads = threads_for(self._pipeline.view.index, self._ensemble.ranks_here)
        with (
            contextlib.closing(prefetch(batcher, jobs, size, threads)) as ready,
            contextlib.closing(arrays.deliver(ready)) as delivered,
        ):
            for batch in delivered:
                if lost := [name for name in self._inputs if name not in batch]:
                    raise UsageError(f"The transform drops {lost[0]!r}. Let it return that key.")
                parts = [self.device.as_float(batch[name]) for name in self._inputs]
                yield parts[0] if len(parts) == 1 else self._joined(parts)

    def _joined(self, parts: list[Array]) -> Array:
        """Join images as channels. An image without dates is repeated for every date."""
        longest = max(parts, key=lambda part: part.ndim)
        repeats = np.zeros(longest.shape[2], np.int64)
        parts = [
            part if part.ndim == longest.ndim else self.device.take(part[:, :, None], repeats, 2)
            for part in parts
        ]
        return self.device.join(parts, 1)

    def _check_is_middle(self) -> None:
        """Refuse an output that is smaller than the window, unless it is the window's middle.

        It is the middle if shifting the input shifts the output by as many voxels.
        """
        footprint, device = self.footprint, self.device
        spatial = range(-min(self.trial.ndim - 2, len(footprint.window)), 0)
        axes = [axis for axis in spatial if 1 < footprint.output[axis] < footprint.window[axis]]
        if not axes:
            return
        real = np.nan_to_num(device.fetch(self.trial))
        noise = np.random.default_rng(0).normal(real.mean(), real.std() or 1, real.shape)

        def result(axis: int, shift: int) -> np.ndarray:
            inputs = device.send(np.roll(noise, shift, axis).astype(np.float32))
            output = self._ensemble.mean(inputs, footprint, (), None)
            return np.moveaxis(device.fetch(output), axis, 0).copy()

        for axis in axes:
            shift = min(_MOST_SHIFT, 1 << (footprint.output[axis] // 2).bit_length() - 1)
            before, after = result(axis, 0), result(axis, shift)
            if np.abs(after[shift:] - before[:-shift]).mean() > np.abs(after - before).mean() / 3:
                raise UsageError(
                    f"For a window of {format_shape(footprint.window)} the model returns "
                    f"{format_shape(footprint.output)}. If that is the whole window, "
                    f"{footprint.window[axis] / footprint.output[axis]:.2g} times coarser, give "
                    "covers='window'. If it is the window's middle, give covers='middle'."
                )


def mirrored_axes(mirror: Any, footprint: Footprint, ndim: int) -> list[int]:
    """The axes to mirror, counted from the end. The model's input has `ndim` spatial axes."""
    count = len(footprint.window)
    possible = [
        axis
        for axis in range(-min(ndim, count), 0)
        # The middle of an even window is not that of its mirror image, unless it is the only one.
        if (footprint.window[axis] - footprint.output[axis]) % 2 == 0 or not footprint.steps[axis]
    ]
    if mirror is None or isinstance(mirror, bool):
        return [axis for axis in possible if mirror and footprint.window[axis] > 1]
    given = list(mirror) if np.iterable(mirror) else [mirror]
    axes = [int(n - count * (n >= 0)) if isinstance(n, int | np.integer) else 0 for n in given]
    if not set(axes) <= set(possible):
        allowed = tuple(axis + count for axis in possible)
        raise UsageError(f"mirror cannot be {shown(mirror)}. Give True, or some of {allowed}.")
    return sorted(set(axes))
