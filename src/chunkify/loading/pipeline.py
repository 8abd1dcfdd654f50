"""What `Loader` and `PatchDataset` share: from the number of a window to the job that reads it."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.augment.pipeline import as_pipeline
from chunkify.augment.placement import Sites
from chunkify.errors import UsageError, shown
from chunkify.loading.batcher import Arrays, Batcher, Collate, Job, WholeCaseBatcher
from chunkify.loading.samples import SampleOptions, SampleSpec
from chunkify.loading.transforms import Transform
from chunkify.numeric.counters import key_of, scramble
from chunkify.numeric.digests import digest
from chunkify.numeric.grouping import rows_by_value
from chunkify.sampling.dates import MISSING, DatePicker
from chunkify.sampling.regions import readable_around, within_context
from chunkify.sampling.windows import WindowBatch, Windows, bind
from chunkify.spec.dates import Times, span_of
from chunkify.store.store import Store, as_view
from chunkify.store.view import View


class SamplePipeline:
    """A store, its windows and what a sample holds, checked against one another."""

    def __init__(
        self, store: Store, windows: Windows, options: SampleOptions, transform: Transform | None
    ) -> None:
        self.view = as_view(store)
        self.windows = windows
        self.transform = transform
        _check_times(self.view, options.times)
        self.bound = bind(windows, self.view.with_times(options.times))
        options = replace(options, augment=as_pipeline(options.augment, self.bound.size))
        self.options = options
        self._arguments = (store, windows, options, transform)
        self.spec = SampleSpec(self.view, options, self.bound, transform is not None)
        self._picker = None
        if options.times:
            view = self.view.with_times(options.times)
            min_valid = getattr(windows, "min_valid", 0)
            if min_valid or options.times.pick == "clearest":
                _check_no_other_sensor(view, self.spec.outputs)
            self._picker = DatePicker(view, self.bound.size, min_valid, options.takes_latest)

    def __reduce__(self) -> tuple[Any, ...]:
        return SamplePipeline, self._arguments  # The rest is large, so it is rebuilt.

    @property
    def vocabulary(self) -> dict[str, list[str]]:
        targets = getattr(self.windows, "vocabulary", None)
        return self.spec.vocabulary | ({"target": targets} if targets else {})

    def batcher(
        self,
        library: Arrays,
        in_order: bool = False,
        collate: Collate | None = None,
        threaded: bool = True,
    ) -> Batcher:
        """Make a batcher. With `in_order`, windows that overlap share their decoded chunks."""
        reuse = in_order and self.bound.overlapping and not self.spec.augmentation
        shared = self.view.index, self.spec, self.bound.size, self.transform, library
        if self.bound.whole_axes:
            return WholeCaseBatcher(self.bound.patch, *shared, False, collate, threaded)
        return Batcher(*shared, reuse, collate, threaded)

    def jobs(
        self, batcher: Batcher, indexes: np.ndarray, seed: int, epoch: int, length: int
    ) -> Iterator[Job]:
        """Yield jobs of `length` windows. All windows are drawn at once, which is cheaper."""
        windows, keys = self._draw(indexes, seed, epoch)
        for at in range(0, len(indexes), length):
            rows = slice(at, at + length)
            yield batcher.start(windows[rows], indexes[rows], keys[rows])

    def job(self, batcher: Batcher, indexes: np.ndarray, seed: int, epochs: np.ndarray) -> Job:
        """Start one job, in which each window may belong to a different epoch."""
        rows_of = rows_by_value(epochs)
        parts = [self._draw(indexes[rows], seed, epoch) for epoch, rows in rows_of.items()]
        windows, keys = parts[0]
        if len(parts) > 1:
            order = np.argsort(np.concatenate(list(rows_of.values())))
            windows = WindowBatch.joined([windows for windows, _ in parts])[order]
            keys = np.concatenate([keys for _, keys in parts])[order]
        return batcher.start(windows, indexes, keys)

    def with_dates(
        self, windows: WindowBatch, indexes: np.ndarray, seed: int, epoch: int
    ) -> WindowBatch:
        """Add each window's dates. The windows' own `seed` and `fixed` apply to these too."""
        if self._picker is None:
            return windows
        if getattr(self.windows, "fixed", False):
            seed = epoch = 0
        windows_seed = getattr(self.windows, "seed", None)
        if windows_seed is not None:
            seed = int(windows_seed)
        seeds = scramble(key_of(seed, epoch, "dates"), indexes)
        return replace(windows, dates=self._picker.pick(windows.cases, windows.starts, seeds))

    def _draw(self, indexes: np.ndarray, seed: int, epoch: int) -> tuple[WindowBatch, np.ndarray]:
        """Draw the windows at these indexes, and the keys that seed their transforms."""
        windows = self.with_dates(self.bound.take(indexes, seed, epoch), indexes, seed, epoch)
        if self.spec.augmentation:
            bounds = readable_around(self.view, windows, self.bound.size)
            if self.bound.context:
                bounds = within_context(bounds, windows, self.bound.size, self.bound.context)
            lacks_dates = windows.dates is not None and (windows.dates == MISSING).any(axis=1)
            sites = Sites(windows.cases, windows.starts, *bounds, lacks_dates)
            seeds = scramble(key_of(seed, epoch, "augment"), indexes)
            windows = replace(windows, augmented=self.spec.augmentation.place(sites, seeds))
        return windows, np.full(len(indexes), key_of(seed, epoch, "transform"), np.uint64)

    def windows_digest(self) -> str:
        """Return a digest of these windows. Saved states hold it, so it must not change."""
        view, blocks = self.view, self.view.blocks
        split = blocks and (blocks.size, int(blocks.seed), blocks.low, blocks.high)
        facts = [self.bound.identity, self.bound.size, view.names, view.shapes.tolist(), split]
        facts += [blocks.shift] if blocks and blocks.shift else []
        if times := self.options.times:
            rows_by_case = map(view.index.dates_of, view.cases.tolist())
            dates = [view.index.times[rows].tolist() for rows in rows_by_case]
            facts += [times.count, times.pick, times.lead, span_of(times), dates]
        return digest(*facts)


def _check_times(view: View, times: object) -> None:
    if times is not None and not isinstance(times, Times):
        raise UsageError(f"times cannot be {shown(times)}. Give one such as chunkify.Times(8).")
    if times and not view.index.schema.has_dates:
        raise UsageError(
            f"{view.index.storage.url} has no dates. Drop times=, or convert with {{time}} in a "
            "pattern or with --time-axis."
        )


def _check_no_other_sensor(view: View, loaded: Container[str]) -> None:
    """Refuse to judge dates by an image that is left out, and that some of them lack."""
    for image in view.index.schema.images:
        is_sparse = image.has_dates and view.index.history.spec.fields[image.name].optional
        if is_sparse and image.name not in loaded:
            raise UsageError(
                "'clearest' and min_valid count a date's gaps in all images. Some dates lack "
                f"{image.name}, so convert each sensor into a store of its own."
            )
