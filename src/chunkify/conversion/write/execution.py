"""Run tasks on this machine's threads, or on a dask.distributed cluster."""

import contextlib
import functools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from typing import Any

from chunkify.conversion.write.tasks import Task, run_task
from chunkify.errors import ChunkifyError, StoreError, UsageError
from chunkify.files.entries import forget
from chunkify.files.urls import forget_secrets, learn, secrets_for
from chunkify.runtime.progress import Console, log
from chunkify.runtime.resources import usable_memory
from chunkify.runtime.sizes import format_size
from chunkify.runtime.threads import thread_pool

_MEMORY_SHARE = 0.7
"""The share of a process's usable memory that its tasks may take."""


class _MemoryGate:
    """Holds a task back until those that run in this process leave it enough memory."""

    def __init__(self) -> None:
        self._used = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def admit(self, need: int, budget: float) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + need <= budget)
            self._used += need
        try:
            yield
        finally:
            with self._changed:
                self._used -= need
                self._changed.notify_all()


_gate = _MemoryGate()


def check_memory(tasks: Sequence[Task], budget: float, whose: str = "this run may use") -> None:
    largest = max(tasks, key=lambda task: task.memory, default=None)
    if largest and largest.memory > budget:
        raise UsageError(
            f"Converting {largest.sources[0].path} needs about {format_size(largest.memory)} at "
            f"once, and {whose} {format_size(budget)}. Allow more with --memory, give smaller "
            "--shards, or save the file in smaller blocks."
        )


def memory_budget(memory: int | None) -> float:
    return memory or usable_memory() * _MEMORY_SHARE


def execute(
    tasks: Sequence[Task], workers: int, memory: int | None, scheduler: Any, console: Console
) -> list[dict[int, str]]:
    """Return each task's result. After an error or an interrupt, no local task is left running."""
    if not tasks:
        return []
    with console.progress("Converting", sum(task.nbytes for task in tasks)) as advance:
        if scheduler is not None:
            return _on_cluster(tasks, scheduler, memory, advance)
        return _on_threads(tasks, workers, memory_budget(memory), advance)


def _on_threads(
    tasks: Sequence[Task], workers: int, budget: float, advance: Callable[[int], None]
) -> list[dict[int, str]]:
    # Threads are enough, because inflating, GDAL and the encoder all release the GIL. They start
    # at once, and the caller's script needs no `__main__` guard.
    stop = threading.Event()

    def run(task: Task) -> dict[int, str]:
        with _gate.admit(task.memory, budget):
            log.info("Writing %d shards of %s", len(task.shards), task.unit.path)
            return run_task(task, advance, stop)

    largest_first = sorted(range(len(tasks)), key=lambda n: -tasks[n].nbytes)
    with thread_pool(workers, "convert") as pool:
        try:
            futures = {n: pool.submit(run, tasks[n]) for n in largest_first}
            for future in as_completed(futures.values()):
                future.result()
            return [futures[n].result() for n in range(len(tasks))]
        finally:
            stop.set()


@functools.lru_cache(maxsize=1)
def _begin_on_worker(run: str) -> None:
    """Clear what a worker remembers of earlier runs. The cache makes it happen once a run."""
    forget()
    forget_secrets()


def _secrets_of(task: Task) -> dict[str, str]:
    sources = (source for fields in task.members.values() for source in fields)
    return secrets_for(stamp.path for source in sources for stamp in source.origin.stamps)


def _run_on_worker(
    task: Task, memory: int | None, run: str, secrets: dict[str, str]
) -> dict[int, str]:
    import distributed

    _begin_on_worker(run)
    learn(secrets)
    limit = distributed.get_worker().memory_manager.memory_limit
    budget = memory_budget(memory or int((limit or 0) * _MEMORY_SHARE))
    check_memory([task], budget, "a worker has")
    with _gate.admit(task.memory, budget):
        return run_task(task)


def _on_cluster(
    tasks: Sequence[Task], scheduler: Any, memory: int | None, advance: Callable[[int], None]
) -> list[dict[int, str]]:
    import distributed

    with contextlib.ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str):
            try:
                client = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, ValueError) as error:
                raise UsageError(
                    f"No dask scheduler answers at {scheduler}: {error}. Check --scheduler."
                ) from error
        run = uuid.uuid4().hex
        futures = {
            client.submit(
                functools.partial(_run_on_worker, task, memory, run, _secrets_of(task)),
                key=f"convert-{run}-{n}",
                priority=task.nbytes,
            ): n
            for n, task in enumerate(tasks)
        }
        stack.callback(client.cancel, list(futures))
        results: list[dict[int, str]] = [{} for _ in tasks]
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                results[futures[future]] = future.result()
            except (ChunkifyError, OSError):
                raise
            except Exception as error:
                raise StoreError(
                    f"The cluster could not write {tasks[futures[future]].unit.path}: {error!r}. "
                    "Check that every worker has this chunkify and sees the sources, then run the "
                    "command again."
                ) from error
            advance(tasks[futures[future]].nbytes)
        return results
