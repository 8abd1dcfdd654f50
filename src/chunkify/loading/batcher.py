"""Make batches from windows: read, transform and collate."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkify.augment.reader import AugmentingReader
from chunkify.errors import TransformError, UsageError
from chunkify.geometry.boxes import Patch, Shape, format_shape, resolve
from chunkify.loading.pool import Pool
from chunkify.loading.reshaping import LEVELS
from chunkify.loading.samples import SampleSpec
from chunkify.loading.transforms import PerThread, Sample, Transform
from chunkify.native.processor import aligned_bytes
from chunkify.numeric.counters import key_of
from chunkify.runtime.resources import usable_memory
from chunkify.runtime.sizes import MIB, format_size
from chunkify.sampling.windows import WindowBatch
from chunkify.store.format.index import Index
from chunkify.store.kernel.reshape import reshape
from chunkify.store.read.reader import Reader

_UNCHECKED_BYTES = 1024 * MIB  # A batch up to this size is assumed to fit in memory.
_BOOKKEEPING_BYTES = 256  # For each window: its draws, its plan and its small keys.
Collate = Callable[[list[Sample]], Any]


class Arrays:
    """The array operations that build a batch, for NumPy. `chunkify.torch` has a subclass."""

    widest_float: np.dtype = np.dtype("f8")

    def allocate(self, size: int) -> np.ndarray:
        return aligned_bytes(size)

    def wrap(self, array: np.ndarray) -> Any:
        return array

    def address(self, array: Any) -> int | None:
        """Return an array's memory address, or None if it is not contiguous."""
        return array.ctypes.data if array.flags.c_contiguous else None

    def rows(self, array: Any) -> Sequence[Any]:
        return list(array)

    def collate(self, values: list[Any]) -> Any:
        if isinstance(values[0], Mapping):
            return {key: self.collate([value[key] for value in values]) for key in values[0]}
        is_numeric = hasattr(values[0], "shape") or isinstance(values[0], int | float)
        if is_numeric and not isinstance(values[0], str):
            return np.stack([np.asarray(value) for value in values])
        return values

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        """Return a context in which the library's global random numbers follow from the seed."""
        return contextlib.nullcontext()

    def send(self, batch: Sample) -> Any:
        """Prepare a finished batch for its device, as by pinning it. Runs in a worker thread."""
        return batch

    def deliver(self, batches: Iterator[Any]) -> Generator[Any, None, None]:
        """Yield batches, moved to their device. Runs in the user's thread."""
        yield from batches


@dataclass
class Job:
    """One or more batches being filled. `keys` and `indexes` seed its transforms."""

    windows: WindowBatch
    indexes: np.ndarray
    keys: np.ndarray
    arrays: list[np.ndarray]
    transformed: list[Any]
    """With a transform: each sample before and after it. Otherwise empty."""


class Batcher:
    """Starts, fills and finishes jobs. Threads may fill different rows of one job at once."""

    def __init__(
        self,
        index: Index,
        spec: SampleSpec,
        size: Shape,
        transform: Transform | None,
        library: Arrays,
        reuse: bool = False,
        collate: Collate | None = None,
        threaded: bool = True,
    ) -> None:
        self._collate = collate
        self._index, self._spec, self._size, self.library = index, spec, size, library
        self._transform = None if transform is None else PerThread(transform, threaded)
        outputs = list(spec.outputs.values())
        if spec.augmentation:
            self.reader: Reader = AugmentingReader(spec.augmentation)
        else:
            reuse_size = size if reuse else None
            self.reader = Reader(index, outputs, spec.channels_last, reuse_size, hold_files=True)
        self._layouts = _layouts_of(spec)
        self.pools = [Pool(library.allocate, spare=4) for _ in self._layouts]
        self.sample_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._layouts)
        self.process = os.getpid()
        # Whether several batches may share a job. Longer jobs would outrun the chunks that are kept
        # for reuse, or hold more of a remote store in memory.
        self.may_group = transform is None and collate is None and not reuse and index.is_near

    def start(self, windows: WindowBatch, indexes: np.ndarray, keys: np.ndarray) -> Job:
        self.check_memory(len(indexes))
        arrays = [
            pool.array((len(indexes), *shape), dtype)
            for pool, (shape, dtype) in zip(self.pools, self._layouts, strict=True)
        ]
        return Job(windows, indexes, keys, arrays, [None] * len(indexes) if self._transform else [])

    def fill(self, job: Job, rows: slice) -> None:
        windows = job.windows[rows]
        arrays = [array[rows] for array in job.arrays]
        self._read(windows, arrays)
        if self._transform:
            samples = self.split(self._as_dict(windows, arrays))
            for row, sample in zip(range(rows.start, rows.stop), samples, strict=True):
                job.transformed[row] = sample, self._apply(self._transform, job, row, dict(sample))

    def finish(self, job: Job) -> Any:
        if self._collate:
            return self._collated(self._collate, job)
        if not self._transform:
            return self._as_dict(job.windows, job.arrays)
        arrays = self._spec.reshaping.named(job.arrays)
        batch = {}
        for key in dict.fromkeys(key for _, after in job.transformed for key in after):
            try:
                batch[key] = self._stacked(job, key, arrays)
            except (KeyError, ValueError, TypeError, RuntimeError) as error:
                raise TransformError(
                    f"The transform's {key!r} cannot be stacked into a batch: {error!r}. Return "
                    "the same keys and shapes for every sample, or give the loader a collate_fn=."
                ) from error
        return batch

    def split(self, batch: Sample) -> list[Sample]:
        """Split a batch into samples, which are views of it."""
        columns = [self._rows(key, values) for key, values in batch.items()]
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]

    def check_memory(self, windows: int) -> None:
        needed = windows * (self.sample_bytes + _BOOKKEEPING_BYTES)
        if needed > _UNCHECKED_BYTES and needed > usable_memory():
            raise UsageError(
                f"{windows:,} windows of {format_shape(self._size)} take {format_size(needed)}, "
                f"and this process may use {format_size(usable_memory())}. Use a smaller "
                "batch_size or size."
            )

    def _stacked(self, job: Job, key: str, arrays: Mapping[str, Any]) -> Any:
        """Stack one key of the transformed samples, or reuse its array if they are still in it."""
        values = [after[key] for _, after in job.transformed]
        if key == LEVELS and self._spec.reshaping.scales is not None:
            return [self.library.collate([*level]) for level in zip(*values, strict=True)]
        is_in_place = key in arrays and all(
            before[key] is value and self._is_view(value, row)
            for (before, _), value, row in zip(job.transformed, values, arrays[key], strict=True)
        )
        return self.library.wrap(arrays[key]) if is_in_place else self.library.collate(values)

    def _rows(self, key: str, values: Any) -> Sequence[Any]:
        if key == LEVELS:
            return list(map(list, zip(*map(self.library.rows, values), strict=True)))
        return values if isinstance(values, list) else self.library.rows(values)

    def _read(self, windows: WindowBatch, arrays: list[np.ndarray]) -> None:
        reshaping = self._spec.reshaping
        outputs = self._spec.outputs.values()
        reshapes = reshaping.table(arrays)
        if isinstance(self.reader, AugmentingReader) and windows.augmented is not None:
            read = arrays[: len(outputs)]
            return self.reader.read_samples(windows.augmented, windows.dates, read, reshapes)
        views = list(map(reshaping.channels_first, outputs, arrays))
        self.reader.read(windows.cases, windows.starts, views, windows.dates)
        if windows.margins is not None:
            self._blank_margins(windows.cases, windows.margins, views)
        if len(reshapes):
            reshape(reshapes, 0, len(windows.cases))

    def _collated(self, collate: Collate, job: Job) -> Any:
        samples = [after for _, after in job.transformed]
        try:
            return collate(samples or self.split(self._as_dict(job.windows, job.arrays)))
        except Exception as error:
            cases = self._index.describe(job.windows.cases)
            raise TransformError(f"collate_fn failed on windows of {cases}: {error!r}") from error

    def _is_view(self, value: Any, row: np.ndarray) -> bool:
        """Whether a value is still the batch's own row, so that stacking would only copy it."""
        return bool(
            self.library.address(value) == row.ctypes.data and tuple(value.shape) == row.shape
        )

    def _as_dict(self, windows: WindowBatch, arrays: list[np.ndarray]) -> Sample:
        wrap, spec = self.library.wrap, self._spec
        batch: Sample = {
            key: list(map(wrap, array)) if key == LEVELS else wrap(array)
            for key, array in spec.reshaping.named(arrays).items()
        }
        batch["case"] = list(map(self._index.names.__getitem__, windows.cases.tolist()))
        columns = spec.columns(windows)
        for key in (key for key, values in columns.items() if values.dtype == np.float64):
            columns[key] = columns[key].astype(self.library.widest_float, copy=False)
        return batch | {key: wrap(values) for key, values in columns.items()}

    def _blank_margins(
        self, cases: np.ndarray, margins: np.ndarray, views: list[np.ndarray]
    ) -> None:
        for window, axis, end in np.argwhere(margins).tolist():
            width = int(margins[window, axis, end])
            margin = slice(-width, None) if end else slice(width)
            for view, output in zip(views, self._spec.outputs.values(), strict=True):
                padding = output.padding(cases[window])
                view[window].swapaxes(0, axis - len(self._size))[margin] = padding

    def _apply(self, transform: PerThread, job: Job, row: int, sample: Sample) -> Sample:
        seed = key_of(int(job.keys[row]), int(job.indexes[row]))
        try:
            with self.library.seeded(seed):
                result = transform(sample, seed)
            if not isinstance(result, Mapping):
                raise TypeError(
                    f"it returned {type(result).__name__}, and must return the sample's dict"
                )
            reshaping = self._spec.reshaping
            if reshaping.scales is not None:
                result = {**result, LEVELS: reshaping.levels_of(result[reshaping.label])}
        except Exception as error:
            raise TransformError(
                "The transform failed on the window of "
                f"{self._index.describe([job.windows.cases[row]])} at "
                f"{tuple(job.windows.starts[row].tolist())}: {error!r}"
            ) from error
        return result


class WholeCaseBatcher(Batcher):
    """Makes batches whose size follows their case's shape. Its own `size` is the largest."""

    def __init__(self, patch: Patch, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._patch, self.may_group = patch, False

    def start(self, windows: WindowBatch, indexes: np.ndarray, keys: np.ndarray) -> Job:
        return Batcher.start(self._sized_for(windows), windows, indexes, keys)

    def fill(self, job: Job, rows: slice) -> None:
        Batcher.fill(self._sized_for(job.windows), job, rows)

    def finish(self, job: Job) -> Any:
        return Batcher.finish(self._sized_for(job.windows), job)

    def _sized_for(self, windows: WindowBatch) -> Batcher:
        sizes = {
            resolve(self._patch, shape) for shape in self._index.shapes[windows.cases].tolist()
        }
        if len(sizes) > 1:
            raise unlike_shapes(self._patch)
        sized = copy.copy(self)
        [sized._size] = sizes
        sized._spec = self._spec.resized(sized._size)
        sized._layouts = _layouts_of(sized._spec)
        return sized


def unlike_shapes(patch: Patch) -> UsageError:
    return UsageError(
        f"The cases differ in shape, so windows of {format_shape(patch)} cannot share a batch. Use "
        "batch_size=1, give the windows a size=, or convert with --resize."
    )


def _layouts_of(spec: SampleSpec) -> list[tuple[Shape, np.dtype]]:
    """Return the shape and type of one sample, for each array of a job."""
    layouts = [(spec.reshaping.shape_of(output), output.dtype) for output in spec.outputs.values()]
    return layouts + [(derived.shape, derived.dtype) for derived in spec.reshaping.derived]
