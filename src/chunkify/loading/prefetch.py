"""Fill batches on threads, ahead of the loop that takes them, and hand them over in order."""

import collections
import contextlib
import itertools
import os
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any

from chunkify.errors import UsageError
from chunkify.geometry.boxes import ceil_div
from chunkify.loading.batcher import Batcher, Job
from chunkify.loading.reshaping import LEVELS
from chunkify.loading.transforms import Sample
from chunkify.runtime.resources import ranks_sharing_cores, usable_cores
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.index import Index

_MOST_THREADS = 16
_REMOTE_THREADS = 8  # The least for a remote store, to hide the network's latency.
_THREAD_BYTES = MIB // 2  # Less than this is read faster than a thread starts.
_PART_BYTES = 16 * MIB  # Larger batches are shared among threads, so that fewer are in flight.
PREFETCH_BYTES = 512 * MIB  # The most that is read ahead, unless two batches are more.

# The limits of a job that several small batches share.
_JOB_BYTES = 8 * MIB
_JOB_WINDOWS = 1024
_JOB_BATCHES = 16


def job_length(batcher: Batcher, batch_size: int) -> int:
    """Return the windows per job. Small batches share a job, since each call needs the GIL."""
    if not batcher.may_group:
        return batch_size
    windows = min(_JOB_WINDOWS, _JOB_BYTES // batcher.sample_bytes)
    return batch_size * max(1, min(_JOB_BATCHES, windows // batch_size))


def cut(jobs: Iterator[Sample], size: int) -> Iterator[Sample]:
    """Cut finished jobs into batches, which are views."""
    for job in jobs:
        for at in range(0, len(job["case"]), size):
            rows = slice(at, at + size)
            yield {
                key: [level[rows] for level in values] if key == LEVELS else values[rows]
                for key, values in job.items()
            }


def cores_for_loading(ranks_here: int = 1) -> int:
    """Return this process's share of cores. `ranks_here` is used if the launcher gives none."""
    return min(_MOST_THREADS, max(1, usable_cores() // ranks_sharing_cores(ranks_here)))


def threads_for(index: Index, ranks_here: int) -> int:
    return max(cores_for_loading(ranks_here), 1 if index.is_near else _REMOTE_THREADS)


def fill_now(batcher: Batcher, job: Job, threads: int) -> None:
    """Fill one batch before returning, on temporary threads if it is large enough."""
    size = len(job.indexes)
    first_rows, *others = _split(size, min(threads, size * batcher.sample_bytes // _THREAD_BYTES))
    if not others:
        return batcher.fill(job, first_rows)
    with thread_pool(len(others), "loader") as pool:
        futures = [pool.submit(batcher.fill, job, rows) for rows in others]
        batcher.fill(job, first_rows)
        for future in futures:
            future.result()


def _split(size: int, parts: int) -> list[slice]:
    parts = max(1, min(parts, size))
    return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]


def prefetch(
    batcher: Batcher, jobs: Iterator[Job], length: int, threads: int
) -> Generator[Any, None, None]:
    """Yield finished jobs of `length` windows. Closing the generator frees threads and files."""
    job_bytes = length * batcher.sample_bytes
    most_jobs = max(2, PREFETCH_BYTES // job_bytes)
    # Where memory allows only a few jobs, more threads share each.
    parts = max(job_bytes // _PART_BYTES, ceil_div(threads, most_jobs))
    parts = max(1, min(threads, length, parts))
    ahead = min(most_jobs, max(2, ceil_div(2 * threads, parts)))
    waiting: collections.deque[list[Future[list[Any]]]] = collections.deque()

    def work(job: Job, rows: slice, unfinished: list[int]) -> list[Any]:
        """Fill some rows of a job. Only the part that ends last returns the batch."""
        batcher.fill(job, rows)
        return [] if unfinished.pop() else [batcher.library.send(batcher.finish(job))]

    def submit(count: int) -> None:
        for job in itertools.islice(jobs, count):
            shares = _split(len(job.indexes), parts)
            unfinished = list(range(len(shares)))
            waiting.append([pool.submit(work, job, rows, unfinished) for rows in shares])

    def take() -> Any:
        if batcher.process != os.getpid():
            raise UsageError(
                "This loop over a loader began before the process was forked, and its threads "
                "stayed in the parent. Begin a new loop here; state_dict() can carry the position."
            )
        [batch] = [batch for future in waiting.popleft() for batch in future.result()]
        submit(1)
        return batch

    with contextlib.closing(batcher.reader), thread_pool(threads, "loader") as pool:
        submit(ahead)
        while waiting:
            yield take()
