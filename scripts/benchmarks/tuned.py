"""The best loops that a user could write: one process per core, and no cost for handing over."""

import itertools
import multiprocessing
import os
from collections.abc import Iterator

import blosc2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.peers import Windows, in_ram
from benchmarks.timing import rate, warm_cache


def tuned_rate(windows: Windows) -> float:
    """Run one process on each core, and return the sum of their rates."""
    if windows.peer != "RAM":
        warm_cache(windows.folder)
    is_gather = windows.peer == "RAM" and windows.job.data == "layers"
    cores = len(os.sched_getaffinity(0))
    context = multiprocessing.get_context("fork")
    rates = context.SimpleQueue()
    ready = context.Barrier(cores)

    def work() -> None:
        batches = _gathered(windows) if is_gather else _one_by_one(windows)
        next(batches)
        ready.wait()
        rates.put(rate(batches))

    processes = [context.Process(target=work) for _ in range(cores)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit(f"The tuned {windows.peer} loop failed.")
    return sum(rates.get() for _ in processes)


def _corners(windows: Windows, rng: np.random.Generator) -> np.ndarray:
    size = windows.job.window
    return rng.integers(0, np.subtract(windows.shape[1:], size) + 1, (windows.job.batch, len(size)))


def _one_by_one(windows: Windows) -> Iterator[dict]:
    """Yield batches, normalising each window while it is still in the processor's cache."""
    job = windows.job
    rng = np.random.default_rng()
    is_ram = windows.peer == "RAM"
    options = {"mode": "r", "mmap_mode": "r", "dparams": {"nthreads": 1}}
    paths = [
        [windows.folder / f"{case}-{field}" for field in range(len(fields))]
        for case, fields in enumerate(windows.files)
    ]
    cases = [
        [in_ram(p) if is_ram else blosc2.open(str(p), **options) for p in case_paths]
        for case_paths in paths
    ]
    shape = (windows.shape[0], *job.window)
    has_label = len(cases[0]) > 1
    stored = np.empty(shape, cases[0][0].dtype)
    recycled = [
        (np.empty((job.batch, *shape), np.float32), np.empty((job.batch, 1, *job.window), np.uint8))
        for _ in range(2)
    ]

    def copy(array, low: list[int], high: list[int], out: np.ndarray) -> None:
        is_whole = is_ram and array.shape == out.shape
        if out.dtype != array.dtype and not is_whole:  # Casting is faster with the rows together.
            copy(array, low, high, stored)
            out[...] = stored
        elif is_ram:
            out[...] = array[:, *map(slice, low, high)]
        else:
            array.get_slice_numpy(out, ((0, *low), (len(out), *high)))

    for images, labels in itertools.cycle(recycled):
        lows = _corners(windows, rng)
        chosen = rng.integers(0, len(cases), job.batch).tolist()
        rows = zip(chosen, lows.tolist(), (lows + job.window).tolist(), images, labels, strict=True)
        for case, low, high, image, label in rows:
            copy(cases[case][0], low, high, image)
            image -= windows.mean
            image *= windows.gain
            if has_label:
                copy(cases[case][1], low, high, label)
        yield {"image": images}


def _gathered(windows: Windows) -> Iterator[dict]:
    """Yield batches of small windows, each gathered by one index into a channels-last array."""
    layers = np.ascontiguousarray(np.moveaxis(in_ram(windows.folder / "0-0"), 0, -1))
    view = sliding_window_view(layers, (*windows.job.window, layers.shape[-1]))[:, :, 0]
    # Spread over a whole window, so that NumPy's inner loops are long.
    mean, gain = (
        np.broadcast_to(n.ravel(), view.shape[2:]).copy() for n in (windows.mean, windows.gain)
    )
    rng = np.random.default_rng()
    while True:
        images = view[*_corners(windows, rng).T]
        images -= mean
        images *= gain
        yield {"image": images}
