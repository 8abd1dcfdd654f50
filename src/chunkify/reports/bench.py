"""Samples per second from a store, beside rereading its sources."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from chunkify.conversion.update.originals import original_case
from chunkify.errors import SourceError
from chunkify.files.runs import one_run
from chunkify.geometry.boxes import Shape, box_at, intersect, whole
from chunkify.loading.batcher import Arrays
from chunkify.loading.loader import Loader
from chunkify.loading.pipeline import SamplePipeline
from chunkify.loading.prefetch import cores_for_loading
from chunkify.loading.samples import SampleOptions
from chunkify.reports.samples import preset_for_report
from chunkify.runtime.sizes import MIB
from chunkify.sampling.random import RandomWindows
from chunkify.sampling.windows import Size
from chunkify.sources.source import Workspace
from chunkify.spec.dates import Times
from chunkify.store.store import Store, as_view

_DATES = 8
_SOURCE_WINDOWS = 4096  # The sources are timed on this many windows, in a cycle.


@dataclass(frozen=True)
class Speeds:
    size: Shape
    batch_size: int
    threads: int
    native: bool
    decoded_per_wanted: float
    store: float
    sources: float | None
    sources_problem: str
    augment: str | None


@one_run()
def bench(
    store: Store,
    size: Size,
    batch_size: int | None,
    threads: int | None,
    seconds: float,
    augment: str | None = None,
) -> Speeds:
    """Time random windows from a store and then from its sources, for about `seconds` each."""
    index = as_view(store).index
    threads = threads or cores_for_loading()
    windows = RandomWindows(1 << 40, size=size)
    normalize = "zscore" if index.schema.images else None
    times = Times(min(_DATES, np.diff(index.first_dates).min())) if index.schema.has_dates else None
    steps = preset_for_report(augment, as_view(store), windows)
    pipeline = SamplePipeline(
        store, windows, SampleOptions(normalize, augment=steps, times=times), None
    )
    bound = pipeline.bound
    batcher = pipeline.batcher(Arrays())
    batch_size = batch_size or int(np.clip(16 * MIB // batcher.sample_bytes, 2, 256))
    numbers = np.arange(_SOURCE_WINDOWS)
    wanted_bytes = 0
    picks = pipeline.with_dates(bound.take(numbers, 0, 0), numbers, 0, 0)
    for job in pipeline.jobs(batcher, np.arange(32), 0, 0, 1):
        batcher.fill(job, slice(0, 1))
        [case] = job.windows.cases.tolist()
        fields = [store[index.names[case]][name] for name in store.fields]
        voxel_bytes = sum(
            pipeline.spec.outputs[field.name].layers * field.dtype.itemsize for field in fields
        )
        wanted_bytes += voxel_bytes * int(np.minimum(bound.size, index.shapes[case]).prod())
    batcher.reader.close()

    def reread(number: int) -> int:
        row = number % _SOURCE_WINDOWS
        case = int(picks.cases[row])
        start = picks.starts[row].tolist()
        dates = [] if picks.dates is None else picks.dates[row].tolist()
        box = box_at(start, bound.size)
        box = intersect(box, whole(index.shapes[case])) or box
        with Workspace() as workspace:
            for plan in (original_case(index, at) for at in (case, *dates)):
                for source in plan.sources:
                    source.open(workspace)(box).data.astype(np.float32)
        return 1

    loader = Loader(
        store,
        windows,
        batch_size,
        normalize=normalize,
        threads=threads,
        augment=steps,
        times=times,
    )
    from_store = _rate((len(batch["case"]) for batch in loader), seconds)
    from_sources = None
    problem = ""
    try:
        with ThreadPoolExecutor(threads) as pool:
            rounds = (
                sum(pool.map(reread, range(at, at + threads))) for at in itertools.count(0, threads)
            )
            from_sources = _rate(rounds, seconds)
    except SourceError as error:
        problem = str(error)
    ratio = batcher.reader.bytes_decoded / wanted_bytes
    return Speeds(
        bound.size,
        batch_size,
        threads,
        batcher.reader.native,
        ratio,
        from_store,
        from_sources,
        problem,
        augment,
    )


def _rate(counts: Iterator[int], seconds: float) -> float:
    next(counts)  # Imports and compiling are not part of the rate.
    began = time.perf_counter()
    total = 0
    while time.perf_counter() - began < seconds or not total:
        total += next(counts)
    return total / (time.perf_counter() - began)
