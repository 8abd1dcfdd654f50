"""Time whole processes: converting against a plain script, the small codec, and starting up."""

import os
import shutil
import statistics
import sys
from pathlib import Path
from unittest import mock

from benchmarks import data, race
from benchmarks.data import JOBS
from benchmarks.timing import ROUNDS, in_turns, medians, rate, warm_cache, whole_process

CHUNKIFY = Path(sys.executable).with_name("chunkify")
_FIRST_BATCH = """
import sys, time, chunkify, chunkify.torch
began = time.perf_counter()
store = chunkify.open(sys.argv[1])
next(iter(chunkify.torch.PatchLoader(store, chunkify.RandomWindows(64), 8, normalize="zscore")))
print(time.perf_counter() - began)
"""


def fresh(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    return path


def encoder(work: Path) -> dict:
    """Compare stores whose LZ4 blocks come from chunkify's encoder and from the library's."""
    results = {}
    for job in (JOBS["volumes64"], JOBS["layers"], JOBS["rows"], JOBS["chips"]):
        ours = data.converted(work, job)
        with mock.patch.dict(os.environ, CHUNKIFY_PORTABLE="1"):
            theirs = data.converted(work, job, "library")
        stores = {"ours": ours, "library": theirs}
        rates = in_turns({name: race.patch_loader(store, job) for name, store in stores.items()})
        size = data.size_of(ours.path) / data.size_of(theirs.path)
        results[job.name] = {"speed": rates["ours"] / rates["library"], "size": size}
    return results


def conversion(work: Path) -> dict:
    results = {}
    for job in (JOBS["volumes64"], JOBS["layers"]):
        folder = data.sources(work, job.data)
        output = work / "timed.zarr"
        flags = [
            word
            for key, value in data.patterns(work, job.data).items()
            for word in (f"--{key}", value)
        ]
        commands = {
            "plain": [sys.executable, Path(__file__).with_name("plain.py"), folder, output],
            "chunkify": [CHUNKIFY, "convert", "-q", "-o", output, "--patch", job.window[0], *flags],
        }

        def seconds(command: list, folder: Path = folder, output: Path = output) -> float:
            warm_cache(folder)
            fresh(output)
            return whole_process(*command)[0]

        results[job.data] = medians(
            {name: lambda command=command: seconds(command) for name, command in commands.items()}
        )
    job = JOBS["volumes64"]
    small = data.converted(work, job, "small", codec="small")
    fast = data.converted(work, job)
    rates = medians(
        {
            "small": lambda: rate(race.patch_loader(small, job)),
            "fast": lambda: rate(race.patch_loader(fast, job)),
        }
    )
    sizes = {"small": small.path, "fast": fast.path, "sources": data.sources(work, job.data)}
    results["codecs"] = {
        "rates": rates,
        "sizes": {name: data.size_of(path) for name, path in sizes.items()},
    }
    results["start"] = {
        "help": statistics.median(whole_process(CHUNKIFY, "--help")[0] for _ in range(ROUNDS)),
        "first batch": statistics.median(
            float(whole_process(sys.executable, "-c", _FIRST_BATCH, fast.path)[2])
            for _ in range(ROUNDS)
        ),
    }
    return results
