"""`chunkify.Loader`: batches of NumPy arrays."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chunkify.augment.pipeline import Augment
from chunkify.errors import UsageError, check_count, shown
from chunkify.geometry.boxes import format_shape
from chunkify.loading.arguments import with_shared_help
from chunkify.loading.batcher import Arrays, Batcher, Collate, Job, unlike_shapes
from chunkify.loading.epochs import Bookmark, RankSchedule, check_rank, window_indexes
from chunkify.loading.label_maps import LabelMap
from chunkify.loading.labels import Regions
from chunkify.loading.normalize import Normalize, Normalizing
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.pool import Pool
from chunkify.loading.prefetch import PREFETCH_BYTES, cut, job_length, prefetch, threads_for
from chunkify.loading.reshaping import Scales
from chunkify.loading.samples import SampleOptions
from chunkify.loading.setup import Setup, setup_of
from chunkify.loading.transforms import Transform
from chunkify.loading.tuples import batch_as_tuple
from chunkify.runtime.threads import MOST_THREADS
from chunkify.sampling.windows import Windows
from chunkify.spec.dates import Times
from chunkify.store.store import Store, as_store

# Windows are drawn for a block of many jobs at once, up to these limits.
_BLOCK_WINDOWS = 16384
_BLOCK_JOBS = 64
_MOST_WINDOWS = 2**63 - 1


@with_shared_help
class Loader:
    """Batches of windows as dicts of NumPy arrays, read ahead on threads.

    Each iteration is the next epoch. A batch has each field as `(batch, channels, *size)`, and
    each window's `case` and `start`.

    Args:
        {sample arguments}
        {loader arguments}

    Example:
        >>> loader = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), 4, normalize="zscore")
        >>> [batch["image"].shape for batch in loader]
        [(4, 1, 16, 16, 16), (4, 1, 16, 16, 16)]
    """

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        windows: Windows,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        exact: bool | None = None,
        threads: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        times: Times | None = None,
        augment: Augment = None,
        transform: Transform | None = None,
        as_tuple: bool | tuple[str, ...] = False,
        normalize: Normalizing = None,
        fields: str | Sequence[str] | None = None,
        dtype: Any = None,
        channels_last: bool = False,
        image_fill: float = 0,
        label_fill: int | None = None,
        label_map: LabelMap | None = None,
        regions: Regions | None = None,
        as_2d: bool = False,
        valid: bool = False,
        attrs: bool | str | Sequence[str] = False,
        deep_supervision: Scales | None = None,
        collate_fn: Collate | None = None,
    ) -> None:
        check_count("batch_size", batch_size, _MOST_WINDOWS)
        check_count("threads", 1 if threads is None else threads, MOST_THREADS)
        if collate_fn is not None and not callable(collate_fn):
            raise UsageError("collate_fn takes a function from a list of samples to a batch.")
        if exact and drop_last:
            raise UsageError("exact=True drops nothing, so it cannot go with drop_last=True.")
        self.batch_size = int(batch_size)
        self._shuffle, self._drop_last = shuffle, drop_last
        self._threads, self._rank, self._world_size = threads, rank, world_size
        self._collate, self._as_tuple = collate_fn, as_tuple
        if seed is None and augment is not None:
            seed = getattr(windows, "seed", None)
        try:
            self._seed = None if seed is None else int(seed)
        except (TypeError, ValueError):
            raise UsageError(f"seed cannot be {shown(seed)}. Give a whole number.") from None
        self._fallback_seed = secrets.randbits(63)
        options = SampleOptions.among(locals())
        self._pipeline = SamplePipeline(as_store(store), windows, options, transform)
        if self._pipeline.bound.whole_axes and self.batch_size > 1:
            raise unlike_shapes(self._pipeline.bound.patch)
        is_training = shuffle or drop_last or self._pipeline.bound.changes_by_epoch
        self._exact = not is_training if exact is None else exact
        self._bookmark = Bookmark()
        self._waited = self._elapsed = 0.0
        self._pools: list[Pool] = []
        self._digest = ""

    @property
    def normalize(self) -> Normalize | None:
        """The fitted normalisation."""
        return self._pipeline.spec.normalize

    @property
    def setup(self) -> Setup:
        """How the store was prepared and the samples are made, to save beside the model."""
        return setup_of(self._pipeline)

    @property
    def ignore_index(self) -> int:
        """The label value of unlabelled voxels. No class has it, so pass it to the loss."""
        return self._pipeline.spec.ignore_index

    @property
    def vocabulary(self) -> dict[str, list[str]]:
        """For each key that holds numbered text, the text of each number."""
        return self._pipeline.vocabulary

    @property
    def wait_share(self) -> float:
        """The share of the latest iteration, from its first batch on, spent waiting for data."""
        return self._waited / self._elapsed if self._elapsed else 0.0

    def __len__(self) -> int:
        return self._schedule(0).batches

    def __iter__(self) -> Iterator[Any]:
        seed = self._effective_seed()
        batcher = self._batcher()
        loop, is_complete = self._bookmark.begin(), False
        schedule = self._schedule(loop.position)
        length = job_length(batcher, self.batch_size)
        self._waited = self._elapsed = 0.0
        jobs = self._jobs(batcher, schedule, seed, loop.epoch, length, range(schedule.batches))
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._bookmark.end(loop, is_complete))
            ready = prefetch(batcher, jobs, length, self._thread_count())
            stack.callback(ready.close)
            single_batches = ready if length == self.batch_size else cut(ready, self.batch_size)
            batches = stack.enter_context(
                contextlib.closing(batcher.library.deliver(single_batches))
            )
            began = asked = waited = 0.0
            for done, batch in enumerate(batches, 1):
                now = time.perf_counter()
                if done == 1:
                    began = asked = now
                waited += now - asked
                self._waited = waited
                self._elapsed = now - began
                self._bookmark.advance(loop, schedule.after(done))
                yield self._tuple_of(batch) if self._as_tuple else batch
                asked = time.perf_counter()
            is_complete = True

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. A position loaded for that epoch is kept.

        Args:
            epoch: Its number, from 0.

        Example:
            >>> loader = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), 2, seed=0)
            >>> loader.set_epoch(5)
            >>> loader.state_dict()["epoch"]
            5
        """
        self._bookmark.choose_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the loop's position as plain values. Batches still being read ahead do not count.

        Example:
            >>> loader = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), 2, seed=0)
            >>> batch = next(iter(loader))
            >>> loader.state_dict()["position"]
            2
        """
        return {
            **self._bookmark.state(),
            "seed": self._effective_seed(),
            "order": self._order(),
            "windows": self._windows_digest(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of a saved epoch, on any number of threads and ranks.

        Args:
            state: What `state_dict` gave, on a loader with the same cases, windows and `shuffle`.

        Example:
            >>> loader = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), 2, seed=0)
            >>> batch = next(iter(loader))
            >>> loader.load_state_dict(loader.state_dict())
            >>> sum(1 for batch in loader)
            3
        """
        if state.get("order") != self._order():
            raise UsageError(
                f"This state is of another loader: {state.get('order')}, and not {self._order()}. "
                "Use the same cases, windows and shuffle=."
            )
        # A state that was saved without this digest is taken on trust.
        if state.get("windows", self._windows_digest()) != self._windows_digest():
            raise UsageError(
                "This state is of another loader, with as many windows but other ones. Use the "
                "same cases, split and windows, or start the epoch anew with set_epoch."
            )
        place = [int(state.get(key, 0)) for key in ("epoch", "position", "next_epoch")]
        self._bookmark.move(*place)
        self._seed = int(state["seed"])

    def keras(self) -> Any:
        """Return a `keras.utils.PyDataset` of `(x, y)`, for `fit`, `evaluate` and `predict`.

        Example:
            >>> loader = chunkify.Loader("ct.zarr", chunkify.RandomWindows(8), 2, seed=0)
            >>> len(loader.keras())
            4
        """
        from chunkify.loading.keras_dataset import KerasDataset

        batcher = self._batcher()
        schedule = self._schedule(0)
        seed = self._effective_seed()

        def batch(number: int, epoch: int) -> Any:
            only = range(number, number + 1)
            job = next(self._jobs(batcher, schedule, seed, epoch, self.batch_size, only))
            batcher.fill(job, slice(0, len(job.indexes)))
            return self._tuple_of(batcher.finish(job))

        def take_epoch() -> int:
            return self._bookmark.take_epoch().epoch

        threads = self._thread_count()
        ahead = max(2, min(2 * threads, PREFETCH_BYTES // (batcher.sample_bytes * self.batch_size)))
        return KerasDataset(batch, schedule.batches, take_epoch, threads, ahead)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pools": [], "_bookmark": copy.deepcopy(self._bookmark)}

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__}: {len(self):,} batches of {self.batch_size} x "
            f"({format_shape(self._pipeline.bound.size)}) from {self._pipeline.view!r}>"
        )

    def _library(self) -> Arrays:
        return Arrays()

    def _found_ranks(self) -> tuple[int, int]:
        return 0, 1

    def _ranks_here(self) -> int:
        return 1

    def _thread_count(self) -> int:
        return int(self._threads or threads_for(self._pipeline.view.index, self._ranks_here()))

    def _batcher(self) -> Batcher:
        """Make a batcher for one iteration, since two may run at once. All share the pools."""
        batcher = self._pipeline.batcher(self._library(), not self._shuffle, self._collate)
        batcher.check_memory(min(self.batch_size, self._pipeline.bound.count))
        self._pools = batcher.pools = self._pools or batcher.pools
        return batcher

    def _schedule(self, position: int) -> RankSchedule:
        rank, world_size = self._found_ranks()
        rank = rank if self._rank is None else self._rank
        world_size = world_size if self._world_size is None else self._world_size
        check_rank(rank, world_size)
        if self._pipeline.bound.count < world_size and not self._exact:
            raise UsageError(
                f"{self._pipeline.bound.count} windows are too few for {world_size} ranks. Use "
                "more, or exact=True."
            )
        return RankSchedule(
            self._pipeline.bound.count,
            position,
            self.batch_size,
            rank,
            world_size,
            self._drop_last,
            self._exact,
        )

    def _effective_seed(self) -> int:
        # Ranks need one seed, and cannot exchange it: only some of them may run a given loader.
        unseeded = self._fallback_seed if self._schedule(0).world_size == 1 else 0
        return unseeded if self._seed is None else self._seed

    def _order(self) -> str:
        windows = self._pipeline.bound.count
        cases = len(self._pipeline.view.cases)
        return f"{windows} windows of {cases} cases, shuffle={self._shuffle}"

    def _windows_digest(self) -> str:
        self._digest = self._digest or self._pipeline.windows_digest()
        return self._digest

    def _jobs(
        self,
        batcher: Batcher,
        schedule: RankSchedule,
        seed: int,
        epoch: int,
        length: int,
        batches: range,
    ) -> Iterator[Job]:
        """Yield a range of this rank's batches, as jobs of `length` windows."""
        jobs_per_block = max(1, min(_BLOCK_JOBS, _BLOCK_WINDOWS // length))
        block = jobs_per_block * (length // self.batch_size)
        # A job ends at a short batch, since it is cut into batches by their size.
        last = max(batches.start, min(batches.stop, schedule.batches - schedule.is_evened))
        cuts = itertools.chain(range(batches.start, last, block), sorted({last, batches.stop}))
        for first, stop in itertools.pairwise(cuts):
            positions = schedule.positions(first, stop)
            indexes = window_indexes(positions, schedule.count, self._shuffle, seed, epoch)
            yield from self._pipeline.jobs(batcher, indexes, seed, epoch, length)

    def _tuple_of(self, batch: Any) -> Any:
        return batch_as_tuple(batch, self._as_tuple, self._pipeline)
