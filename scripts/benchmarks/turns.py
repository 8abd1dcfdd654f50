"""Race contenders in many short turns, each in a process of its own."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from unittest import mock

OURS, AVX2, TWO_THREADS = "PatchLoader", "PatchLoader, AVX2", "PatchLoader, two threads"
_WITHOUT_PAGE_FAULTS = {
    f"MALLOC_{name}_": str(1 << 30) for name in ("TOP_PAD", "MMAP_THRESHOLD", "TRIM_THRESHOLD")
}
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_ONLY_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}

Turn = Callable[[], int]
"""Makes some samples, and returns how many."""
Times = dict[str, dict[str, float]]
"""For each contender, the `processor` and `clock` milliseconds of a sample."""


@dataclass(frozen=True)
class Contender:
    build: Callable[..., Turn]
    arguments: tuple
    environment: Mapping[str, str] = field(default_factory=dict)


def peer(build: Callable[..., Turn], *arguments: object) -> Contender:
    return Contender(build, arguments, _WITHOUT_PAGE_FAULTS)


def ours(build: Callable[..., Turn], *arguments: object) -> dict[str, Contender]:
    """Return chunkify's three contenders. `build` takes the number of threads last."""
    return {
        OURS: Contender(build, (*arguments, 1)),
        AVX2: Contender(build, (*arguments, 1), _ONLY_AVX2),
        TWO_THREADS: Contender(build, (*arguments, 2)),
    }


def epoch_of(loader) -> Turn:
    """A turn is a whole epoch, so that nothing is read ahead in a rival's time."""
    return lambda: sum(len(batch["image"]) for batch in loader)


def until_idle() -> None:
    """Wait until this process's other threads have stopped working."""
    while True:
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def race(contenders: Mapping[str, Contender], turns: int) -> Times:
    with contextlib.ExitStack() as stack:
        running = {name: stack.enter_context(_running(own)) for name, own in contenders.items()}
        rounds = [{name: turn() for name, turn in running.items()} for _ in range(turns)]
    return {
        name: {kind: sum(times[name][kind] for times in rounds) / turns for kind in kinds}
        for name, kinds in rounds[0].items()
    }


@contextlib.contextmanager
def _running(contender: Contender) -> Iterator[Callable[[], dict[str, float]]]:
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(far, contender))
    with mock.patch.dict(os.environ, _ONE_THREAD | dict(contender.environment)):
        process.start()
    far.close()

    def turn() -> dict[str, float]:
        near.send(True)
        return near.recv()

    # Compiling; and nnU-Net's blur times itself for each size of kernel.
    turn()
    turn()
    yield turn
    near.send(False)
    process.join()


def _serve(pipe: Connection, contender: Contender) -> None:
    turn = contender.build(*contender.arguments)
    while pipe.recv():
        processor = time.process_time()
        clock = time.perf_counter()
        samples = turn()
        seconds = {
            "processor": time.process_time() - processor,
            "clock": time.perf_counter() - clock,
        }
        pipe.send({kind: 1000 * spent / samples for kind, spent in seconds.items()})
