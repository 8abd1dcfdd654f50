"""Reading over HTTP from a server that answers every request 20 ms late, and the cache."""

import contextlib
import functools
import multiprocessing
import os
import re
import resource
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import chunkify
from benchmarks import data, race
from benchmarks.timing import in_turns, isolated, medians, rate, warm_cache
from chunkify.torch import PatchLoader

LATENCY = 0.02
JOB = data.Job("volumes96", "volumes", (96, 96, 96), 2, (), ())
SMALL_CASES = 400
_RANGE = re.compile(rb"bytes=(\d+)-(\d+)")


def _serve(listener: socket.socket, folder: Path, requests) -> None:
    """Serve files with `sendfile`, at the least cost, since the server shares the cores."""

    @functools.cache
    def opened(path: bytes) -> tuple[int, int]:
        file = os.open(os.fsencode(folder) + path, os.O_RDONLY)
        return file, os.fstat(file).st_size

    def answer(connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError):
            while request := connection.recv(4096):
                requests.value += 1
                time.sleep(LATENCY)
                method, path, _ = request.split(b" ", 2)
                if not os.path.isfile(os.fsencode(folder) + path):
                    connection.send(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                    continue
                (file, size) = opened(path)
                wanted = _RANGE.search(request)
                first, last = map(int, wanted.groups()) if wanted else (0, size - 1)
                span = b"206 OK\r\nContent-Range: bytes %d-%d/%d" % (first, last, size)
                status, length = span if wanted else b"200 OK", last + 1 - first
                head = b"HTTP/1.1 %s\r\nContent-Length: %d\r\n\r\n" % (status, length)
                connection.send(head, socket.MSG_MORE if method == b"GET" else 0)
                while method == b"GET" and first <= last:
                    first += os.sendfile(connection.fileno(), file, first, last + 1 - first)

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],)).start()


@contextlib.contextmanager
def server(folder: Path) -> Iterator[tuple[str, object]]:
    """Run the server, and yield its URL and a counter of its requests."""
    context = multiprocessing.get_context("fork")
    requests = context.RawValue("q")
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = context.Process(target=_serve, args=(listener, folder, requests))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", requests
        finally:
            process.kill()


def loader(store: chunkify.Store, job: data.Job = JOB) -> PatchLoader:
    return PatchLoader(store, race.WINDOWS, job.batch, normalize="zscore")


def _small_cases(folder: Path) -> None:
    """Write small cases of different shapes, so that each is stored in files of its own."""
    rng = np.random.default_rng(0)
    for n in range(SMALL_CASES):
        image = rng.integers(0, 1000, (32 + n % 20, 32 + n // 20, 32), np.int16)
        np.save(folder / f"{n}_image.npy", image)
        np.save(folder / f"{n}_label.npy", (image > 900).astype(np.uint8))


def first_batches(work: Path, url: str) -> dict:
    folder = data.made(work / "small-cases", _small_cases)
    fields = {name: f"{folder}/{{case}}_{name}.npy" for name in ("image", "label")}
    chunkify.convert(output=work / "small-cases.zarr", patch=(16,) * 3, quiet=True, **fields)

    def seconds(foreground: float) -> float:
        chunkify.open(f"{url}/small-cases.zarr")["0"]["image"][0, 0, 0]  # Loads the kernel.
        began = time.perf_counter()
        store = chunkify.open(f"{url}/small-cases.zarr")
        next(iter(PatchLoader(store, chunkify.RandomWindows(10**6, foreground=foreground), 8)))
        return time.perf_counter() - began

    return medians({"uniform": lambda: seconds(0), "foreground": lambda: seconds(0.33)})


def _cached(work: Path, url: str, requests, job: data.Job) -> dict:
    local = chunkify.open(work / f"{job.name}.zarr")
    cache = work / "cache"
    shutil.rmtree(cache, ignore_errors=True)
    began = time.perf_counter()
    store = chunkify.open(f"{url}/{job.name}.zarr", cache=cache)
    for _ in PatchLoader(store, chunkify.RandomWindows(1000), job.batch):
        pass
    filling = time.perf_counter() - began
    before = requests.value
    warm_cache(local.path)
    rates = in_turns({"local": loader(local, job), "cached": loader(store, job)})
    return {**rates, "filling": filling, "requests": requests.value - before}


def remote(work: Path) -> dict:
    stores = {
        "the default layout": data.converted(work, JOB),
        "`--slow-storage`": data.converted(work, JOB, "slow", slow_storage=True),
    }
    cached_jobs = JOB, data.JOBS["layers"], data.JOBS["chips"]
    for job in cached_jobs[1:]:
        data.converted(work, job)
    with server(work) as (url, requests):

        def over_http(path: str) -> float:
            warm_cache(path)
            return rate(loader(chunkify.open(f"{url}/{Path(path).name}")), 4)

        contenders = {
            name: lambda store=store: over_http(store.path) for name, store in stores.items()
        }
        return {
            "rates": medians(contenders, 5),
            "first batch": first_batches(work, url),
            "cache": {job.name: isolated(_cached, work, url, requests, job) for job in cached_jobs},
        }
