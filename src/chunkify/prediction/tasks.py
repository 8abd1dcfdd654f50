"""Run a prediction's tasks. Each writes one shard, whose bytes do not depend on the others."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np

from chunkify.geometry.boxes import Box, Shape, box_shape, intersect, relative, round_up
from chunkify.prediction.batches import Batch, batch_of
from chunkify.prediction.device import Array
from chunkify.prediction.inference import Inference
from chunkify.prediction.plan import Plan
from chunkify.prediction.resampling import Resampler
from chunkify.prediction.spool import Spool, spool
from chunkify.prediction.stitching import Stitcher, stitcher_for
from chunkify.prediction.writing import Fragment, Task, write_shard
from chunkify.runtime.progress import Console
from chunkify.runtime.threads import thread_pool
from chunkify.sources.ops.resample import box_of
from chunkify.store.storage.base import Storage
from chunkify.store.storage.local import LocalStorage

_WRITES_AHEAD = 2
_DUE_LAST = (math.inf,)  # Finished blocks are the first to be spilled to files.


@dataclass
class _CaseSpan:
    """The part of one case that lies in a group of consecutive shards."""

    case: int
    slot: int
    rows: slice
    """The rows of the store's grid that the shards need."""
    windows: range
    stitcher: Stitcher
    resampler: Resampler
    voxels: int
    waiting: dict[Task, int]
    """The unfinished shards, each with the row up to which it needs the case."""
    kept: dict[Task, Box]
    """The part of each shard that lies within the case's crop."""

    def voxels_by(self, window: int) -> int:
        """Estimate how many voxels are done before a window, for the progress bar."""
        return (window - self.windows.start) * self.voxels // len(self.windows)


_Parts = list[tuple[_CaseSpan, range]]


def run_tasks(
    storage: Storage, plan: Plan, inference: Inference, tasks: Sequence[Task], console: Console
) -> None:
    """Run the model and stitch in this thread, while other threads read ahead and write."""
    scratch = str(storage.scratch()) if isinstance(storage, LocalStorage) else None
    with (
        spool(inference.device, scratch) as held,
        thread_pool(1, "predict") as writer,
        console.progress("Predicting", sum(task.voxels for task in tasks), "voxels") as advance,
    ):
        _Worker(storage, plan, inference, held, writer, advance).run(tasks)


class _Worker:
    def __init__(
        self,
        storage: Storage,
        plan: Plan,
        inference: Inference,
        held: Spool,
        writer: Executor,
        advance: Callable[[int], None],
    ) -> None:
        self._storage, self._plan, self._inference = storage, plan, inference
        self._spool, self._writer, self._advance = held, writer, advance
        self._footprint = inference.footprint
        self._keys = itertools.count()
        self._stitcher = functools.lru_cache(maxsize=4)(self._make_stitcher)
        self._fragments: dict[Task, list[tuple[Hashable, Fragment]]] = collections.defaultdict(list)
        self._writes: collections.deque[Future[None]] = collections.deque()

    def run(self, tasks: Sequence[Task]) -> None:
        to_stitch, to_load = itertools.tee(self._batches(tasks))
        wanted = ((batch.windows, batch.ids) for _, batch in to_load if len(batch.ids))
        with contextlib.closing(self._inference.outputs(wanted)) as outputs:
            for parts, batch in to_stitch:
                self._stitch(parts, batch.places, next(outputs) if len(batch.ids) else None)
        for write in self._writes:
            write.result()

    def _batches(self, tasks: Sequence[Task]) -> Iterator[tuple[_Parts, Batch]]:
        """Yield batches that are the same in every run: a result can depend on its whole batch."""
        size = self._inference.batch_size
        for group in _groups(tasks):
            parts: _Parts = []
            room = size
            for span in (self._case_span(group, slot) for slot in group[0].slots):
                rest = span.windows
                while rest:
                    parts.append((span, rest[:room]))
                    rest, room = rest[room:], room - len(rest[:room])
                    if not room:
                        yield self._batch(parts)
                        parts, room = [], size
            if parts:
                yield self._batch(parts)

    def _case_span(self, group: Sequence[Task], slot: int) -> _CaseSpan:
        index, size = self._plan.index, self._inference.batch_size
        case = index.numbers[group[0].headers[slot].name]
        grid = index.grid(case)
        target = self._plan.other_grid(case) or grid
        has_data = self._plan.coverage.has_data(case)
        resampler = Resampler(grid, target, self._inference.device, has_data)
        needs = {task: resampler.rows_for(task.box(slot)) for task in group}
        rows = slice(min(n.start for n in needs.values()), max(n.stop for n in needs.values()))
        stitcher = self._stitcher(grid.shape)
        needed = stitcher.windows_for(rows)
        count = self._footprint.count(grid.shape)
        windows = range(needed.start // size * size, min(round_up(needed.stop, size), count))
        waiting = {task: need.stop for task, need in needs.items()}
        voxels = sum(math.prod(box_shape(task.box(slot))) for task in group)
        crop = index.crop(case)
        nothing = (slice(0, 0),) * grid.ndim
        inside = (crop and box_of(crop, target)) if target is not grid else None
        kept = {
            task: intersect(task.box(slot), inside or task.box(slot)) or nothing for task in group
        }
        return _CaseSpan(case, slot, rows, windows, stitcher, resampler, voxels, waiting, kept)

    def _make_stitcher(self, shape: Shape) -> Stitcher:
        return stitcher_for(self._footprint, shape, self._inference.device, self._spool)

    def _batch(self, parts: _Parts) -> tuple[_Parts, Batch]:
        ranges = ((span.case, numbers) for span, numbers in parts)
        return parts, batch_of(ranges, self._plan.index, self._footprint, self._plan.coverage)

    def _stitch(self, parts: _Parts, places: np.ndarray, outputs: Array) -> None:
        for span, numbers in parts:
            span_places, places = np.split(places, [len(numbers)])
            for box, scores in span.stitcher.add(span.rows, numbers, outputs, span_places):
                self._keep(span, box, scores)
            self._advance(span.voxels_by(numbers.stop) - span.voxels_by(numbers.start))

    def _keep(self, span: _CaseSpan, box: Box, scores: Array) -> None:
        """Hold a finished block for the shards that it lies in, and write those that are whole."""
        for piece in span.resampler.pieces(box, scores):
            values = self._plan.head.apply(piece.scores)
            for task in span.waiting:
                if shared := intersect(piece.box, span.kept[task]):
                    in_piece = relative(shared, piece.box)
                    key = ("fragment", next(self._keys))
                    is_whole = shared == piece.box
                    part = values if is_whole else self._inference.device.copy(values[:, *in_piece])
                    self._spool.put(key, part, _DUE_LAST)
                    where = None if piece.where is None else piece.where[in_piece]
                    self._fragments[task].append((key, Fragment(span.slot, shared, where)))
        shape = self._plan.index.shapes[span.case]
        if all(part.stop == n for part, n in zip(box[1:], shape[1:], strict=True)):
            for task in [task for task, stop in span.waiting.items() if stop <= box[0].stop]:
                del span.waiting[task]
                if span.slot == task.slots[-1]:
                    self._write(task)

    def _write(self, task: Task) -> None:
        while len(self._writes) >= _WRITES_AHEAD or (self._writes and self._writes[0].done()):
            self._writes.popleft().result()
        fragments = [
            (fragment, self._spool.hand_over(key))
            for key, fragment in self._fragments.pop(task, ())
        ]
        write = self._writer.submit(write_shard, self._storage, self._plan, task, fragments)
        self._writes.append(write)


def _groups(tasks: Sequence[Task]) -> Iterator[list[Task]]:
    """Group consecutive shards of one case, so that they share the windows between them."""
    group: list[Task] = []
    for task in tasks:
        follows = group and task.unit is group[-1].unit and task.rank == group[-1].rank + 1
        if group and (task.unit.stacked or not follows):
            yield group
            group = []
        group.append(task)
    if group:
        yield group
