"""Loading beside a training step of fixed length, and the time spent under the GIL."""

import functools
import itertools
import time
from pathlib import Path
from unittest import mock

import numpy as np

import chunkify
from benchmarks import data, peers, race
from benchmarks.data import JOBS
from benchmarks.timing import medians, rate, warm_cache
from chunkify.torch import PatchLoader

STEP = 0.05


def _loss_with_sleeping_step(batches, count: int) -> float:
    """Return the share of a loop's time that is lost to loading, when each step sleeps."""
    iterator = iter(batches)
    next(iterator)
    step = functools.partial(time.sleep, STEP)
    alone = _loop(range(count), step)
    return 1 - alone / _loop(itertools.islice(iterator, count), step)


def _loss_with_python_step(batches) -> float:
    """Return that share when each step runs Python. Short turns cancel drift in core speed."""
    iterator = iter(batches)
    next(iterator)
    time.sleep(1)
    work = int(STEP / min(_spin(200_000) for _ in range(20)) * 200_000)
    step = functools.partial(_spin, work)
    alone = 0.0
    loading = 0.0
    for _ in range(60):
        step()  # The loader finishes what it began. After a sleep, the core might start slowly.
        alone += _loop(range(4), step)
        loading += _loop(itertools.islice(iterator, 4), step)
    return 1 - alone / loading


def _loop(batches, step) -> float:
    began = time.perf_counter()
    for _ in batches:
        step()
    return time.perf_counter() - began


def _spin(turns: int) -> float:
    began = time.perf_counter()
    for _ in range(turns):
        pass
    return time.perf_counter() - began


def _without_kernel(store: chunkify.Store, job: data.Job) -> float:
    """Measure the rate with the native call stubbed out. All that is left holds the GIL."""
    with mock.patch("chunkify.store.kernel.decode.read", lambda *_: 0):
        return rate(race.patch_loader(store, job, threads=1), 0.5)


def _blank_centre_row(sample: dict) -> dict:
    row = sample["image"][0, sample["center"][0]]
    sample["target"] = row.clone()
    row.zero_()
    return sample


def _numpy_rows(paths: list[Path], deviations: list[float]):
    """Yield the same batches from memory-mapped files, with each file's deviation known."""
    warm_cache(paths[0].parent)
    rng = np.random.default_rng()
    files = [np.load(path, mmap_mode="r") for path in paths]
    while True:
        image, target = np.empty((56, 32, 30000), "f4"), np.empty((56, 30000), "f4")
        for at, (file, row) in enumerate(rng.integers((len(files), 600), size=(56, 2))):
            top = min(max(row - 16, 0), 600 - 32)
            np.divide(files[file][top : top + 32], deviations[file], out=image[at])
            target[at], image[at, row - top] = image[at, row - top], 0
        yield {"image": image, "target": target}


def training(work: Path) -> dict:
    results = {}
    for job in (JOBS["volumes64"], JOBS["layers"], JOBS["chips"]):
        store = data.converted(work, job)
        next(iter(race.patch_loader(store, job)))
        sources = peers.Windows(work, job, "sources", store)
        results[job.name] = medians(
            {
                "sources": lambda s=sources: _loss_with_sleeping_step(
                    peers.stock_loader(s, 2), 3 if s.job.batch != 16 else 12
                ),
                "chunkify": lambda s=store, j=job: _loss_with_sleeping_step(
                    race.patch_loader(s, j), 20
                ),
                "holding the GIL": lambda s=store, j=job: _loss_with_python_step(
                    race.patch_loader(s, j)
                ),
                "no loader": lambda: _loss_with_python_step(itertools.count()),
                "one thread": lambda s=store, j=job: rate(race.patch_loader(s, j, threads=1), 0.5),
                "without kernel": lambda s=store, j=job: _without_kernel(s, j),
            }
        )
        print(job.name, results[job.name], flush=True)
    store = data.converted(work, JOBS["rows"])
    options = {
        "normalize": chunkify.Normalize.fit(store, "case", center=False),
        "transform": _blank_centre_row,
    }
    loader = PatchLoader(
        store, chunkify.CenteredWindows((1, None), "shift"), 56, shuffle=True, **options
    )
    paths = [images[0] for images, _ in data.cases(work, "rows")]
    deviations = [float(case["image"].stats.std[0]) for case in store.values()]

    def ours() -> float:
        warm_cache(store.path)
        return rate(loader)

    results["blanked rows"] = medians(
        {"chunkify": ours, "NumPy": lambda: rate(_numpy_rows(paths, deviations))}
    )
    return results
