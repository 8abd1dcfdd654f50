"""Run a prediction's tasks. Each writes one shard, whose bytes do not depend on the others."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from chunkify.geometry.boxes import Box, Shape, box_shape, intersect, relative, round_up
from chunkify.prediction.device import Array, Device, Spool, spool
from chunkify.prediction.footprints import Footprint
from chunkify.prediction.plan import Plan
from chunkify.prediction.resampling import Resampler
from chunkify.prediction.stitching import Blender, Spreader, Stitcher
from chunkify.prediction.writing import Fragment, Task, write_shard
from chunkify.runtime.progress import Console
from chunkify.runtime.threads import thread_pool
from chunkify.sampling.windows import WindowBatch
from chunkify.store.storage.base import Storage
from chunkify.store.storage.local import LocalStorage

_WRITES_AHEAD = 2
_LAST = (math.inf,)


class Model(Protocol):
    device: Device
    footprint: Footprint
    batch_size: int

    def outputs(
        self, batches: Iterator[tuple[WindowBatch, np.ndarray]]
    ) -> Generator[Array, None, None]:
        """Yield `(windows, channels, *output)` for each batch of windows and their ids."""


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

    def voxels_by(self, window: int) -> int:
        """Estimate how many voxels are done before a window, for the progress bar."""
        return (window - self.windows.start) * self.voxels // len(self.windows)


class _Batch(NamedTuple):
    parts: list[tuple[_CaseSpan, range]]
    places: np.ndarray
    """Each window's row in the model's output, or -1 if it is skipped."""
    windows: WindowBatch
    ids: np.ndarray


def run_tasks(
    storage: Storage, plan: Plan, model: Model, tasks: Sequence[Task], console: Console
) -> None:
    """Run the model and stitch in this thread, while other threads read ahead and write."""
    scratch = str(storage.scratch()) if isinstance(storage, LocalStorage) else None
    with (
        spool(model.device, scratch) as held,
        thread_pool(1, "predict") as writer,
        console.progress("Predicting", sum(task.voxels for task in tasks), "voxels") as advance,
    ):
        _Worker(storage, plan, model, held, writer, advance).run(tasks)


class _Worker:
    def __init__(
        self,
        storage: Storage,
        plan: Plan,
        model: Model,
        held: Spool,
        writer: Executor,
        advance: Callable[[int], None],
    ) -> None:
        self._storage, self._plan, self._model = storage, plan, model
        self._spool, self._writer, self._advance = held, writer, advance
        self._footprint, self._keys = model.footprint, itertools.count()
        self._stitcher = functools.lru_cache(maxsize=4)(self._make_stitcher)
        self._fragments: dict[Task, list[tuple[Hashable, Fragment]]] = collections.defaultdict(list)
        self._writes: collections.deque[Future[None]] = collections.deque()

    def run(self, tasks: Sequence[Task]) -> None:
        to_stitch, to_load = itertools.tee(self._batches(tasks))
        wanted = ((batch.windows, batch.ids) for batch in to_load if len(batch.ids))
        with contextlib.closing(self._model.outputs(wanted)) as outputs:
            for batch in to_stitch:
                self._stitch(batch, next(outputs) if len(batch.ids) else None)
        for write in self._writes:
            write.result()

    def _batches(self, tasks: Sequence[Task]) -> Iterator[_Batch]:
        """Yield batches that are the same in every run: a result can depend on its whole batch."""
        size = self._model.batch_size
        for group in _groups(tasks):
            parts: list[tuple[_CaseSpan, range]] = []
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
        index, size = self._plan.index, self._model.batch_size
        case = index.numbers[group[0].headers[slot].name]
        grid = index.grid(case)
        resampler = Resampler(grid, self._plan.other_grid(case) or grid, self._model.device)
        needs = {task: resampler.rows_for(task.box) for task in group}
        rows = slice(min(n.start for n in needs.values()), max(n.stop for n in needs.values()))
        stitcher = self._stitcher(grid.shape)
        needed = stitcher.windows_for(rows)
        count = math.prod(len(axis.starts) for axis in self._footprint.axes(grid.shape))
        windows = range(needed.start // size * size, min(round_up(needed.stop, size), count))
        waiting = {task: need.stop for task, need in needs.items()}
        voxels = sum(math.prod(box_shape(task.box)) for task in group)
        return _CaseSpan(case, slot, rows, windows, stitcher, resampler, voxels, waiting)

    def _make_stitcher(self, shape: Shape) -> Stitcher:
        kind = Spreader if self._footprint.is_one_answer else Blender
        return kind(self._footprint, shape, self._model.device, self._spool)

    def _batch(self, parts: list[tuple[_CaseSpan, range]]) -> _Batch:
        footprint, columns = self._footprint, []
        for span, numbers in parts:
            shape = tuple(self._plan.index.shapes[span.case].tolist())
            axes, flat = footprint.axes(shape), np.arange(numbers.start, numbers.stop)
            places = np.unravel_index(flat, [len(axis.starts) for axis in axes])
            starts = np.transpose([axis.starts[at] for axis, at in zip(axes, places, strict=True)])
            may_skip = np.full(len(flat), footprint.stays_in_window(shape))
            columns.append(
                (np.full(len(flat), span.case), starts - footprint.margins, flat, may_skip)
            )
        cases, starts, flat, may_skip = map(np.concatenate, zip(*columns, strict=True))
        keep = ~may_skip | self._plan.coverage.wanted(cases, starts)
        windows = WindowBatch(
            cases, starts, np.zeros_like(starts) + np.array(footprint.window) // 2
        )
        ids = cases << 40 | flat
        return _Batch(parts, np.where(keep, keep.cumsum() - 1, -1), windows[keep], ids[keep])

    def _stitch(self, batch: _Batch, outputs: Array) -> None:
        places = batch.places
        for span, numbers in batch.parts:
            span_places, places = np.split(places, [len(numbers)])
            for box, scores in span.stitcher.add(span.rows, numbers, outputs, span_places):
                self._keep(span, box, scores)
            self._advance(span.voxels_by(numbers.stop) - span.voxels_by(numbers.start))

    def _keep(self, span: _CaseSpan, box: Box, scores: Array) -> None:
        """Hold a finished block for the shards that it lies in, and write those that are whole."""
        for piece in span.resampler.pieces(box, scores):
            values = self._plan.head.apply(piece.scores)
            for task in span.waiting:
                if shared := intersect(piece.box, task.box):
                    in_piece, key = relative(shared, piece.box), ("fragment", next(self._keys))
                    part = (
                        values
                        if shared == piece.box
                        else self._model.device.join([values[:, *in_piece]], 0)
                    )
                    self._spool.put(key, part, _LAST)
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
