"""Samples per second on every job, for chunkify and every peer: warm, and from a cold cache."""

import functools
import itertools
import math
import time
from pathlib import Path

from torch.utils.data import DataLoader

import chunkify
from benchmarks import data, peers, tuned
from benchmarks.data import JOBS, Job
from benchmarks.timing import drop_cache, isolated, medians, rate, warm_cache
from chunkify.torch import PatchDataset, PatchLoader

WINDOWS = chunkify.RandomWindows(1 << 30)


def patch_loader(store: chunkify.Store, job: Job, **options: object) -> PatchLoader:
    warm_cache(store.path)
    return PatchLoader(store, WINDOWS, job.batch, normalize="zscore", **options)


def best_workers(measure) -> functools.partial:
    """Bind a measurement to whichever of 0 and 2 workers is faster."""
    return max((functools.partial(measure, workers) for workers in (0, 2)), key=isolated)


def _contenders(work: Path, job: Job, store: chunkify.Store) -> dict:
    def stock(dataset: peers.Windows, workers: int) -> float:
        return rate(
            peers.stock_loader(dataset, workers), least=2 if dataset.peer == "sources" else 8
        )

    def dataset(workers: int) -> float:
        warm_cache(store.path)
        samples = PatchDataset(store, WINDOWS, normalize="zscore")
        return rate(DataLoader(samples, job.batch, num_workers=workers))

    found = {
        peer: best_workers(functools.partial(stock, peers.Windows(work, job, peer, store)))
        for peer in ("sources", *peers.COMPRESSED, "RAM")
    }
    for peer in ("blosc2", "RAM"):
        windows = peers.Windows(work, job, peer, store)
        found[f"tuned {peer}"] = functools.partial(tuned.tuned_rate, windows)
    if job.data == "volumes":
        refill = 64 // job.batch
        found["TorchIO"] = best_workers(
            lambda n: rate(peers.torchio_queue(work, job, n), 0, 2 * refill)
        )
        found["MONAI"] = best_workers(lambda n: rate(peers.monai_cache(work, job, n)))
    found["PatchDataset"] = best_workers(dataset)
    found["PatchLoader"] = lambda: rate(patch_loader(store, job))
    found["PatchLoader, one thread"] = lambda: rate(patch_loader(store, job, threads=1))
    return found


def warm(work: Path) -> dict:
    results = {}
    for job in JOBS.values():
        folder = isolated(peers.prepare, work, job)
        store = data.converted(work, job)
        next(iter(patch_loader(store, job)))
        sizes = {peer: data.size_of(folder / peer) for peer in (*peers.COMPRESSED, "RAM")}
        sizes |= {
            "sources": data.size_of(data.sources(work, job.data)),
            "chunkify": data.size_of(store.path),
        }
        chunks = next(iter(store.values()))["image"].chunks
        results[job.name] = {
            "rates": medians(_contenders(work, job, store)),
            "sizes": sizes,
            "chunks": chunks,
        }
        peers.in_ram.cache_clear()
        print(job.name, results[job.name], flush=True)
    return results


def cold(work: Path) -> dict:
    """Measure from an empty page cache, until the windows add up to a quarter of the data."""
    results = {}
    for job in JOBS.values():
        isolated(peers.prepare, work, job)
        store = data.converted(work, job)
        voxels = sum(math.prod(case.shape) for case in store.values())
        batches = max(2, voxels // 4 // math.prod(job.window) // job.batch)
        next(iter(patch_loader(store, job)))

        def timed(loader, path: Path | str, count: int = batches) -> float:
            drop_cache(path)
            began = time.perf_counter()
            iterator = iter(loader)
            samples = sum(len(batch["image"]) for batch in itertools.islice(iterator, count))
            return samples / (time.perf_counter() - began)

        def ours(path: str = store.path, job: Job = job) -> float:
            return timed(patch_loader(chunkify.open(path), job), path)

        def theirs(workers: int, job: Job = job, store: chunkify.Store = store) -> float:
            dataset = peers.Windows(work, job, "blosc2", store)
            return timed(peers.stock_loader(dataset, workers), dataset.folder)

        results[job.name] = medians({"blosc2": best_workers(theirs), "PatchLoader": ours}, 9)
        print(job.name, results[job.name], flush=True)
    return results
