"""Measure in a process of its own, so that no contender inherits another's state."""

import itertools
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path

ROUNDS = 3


def isolated(function: Callable, *arguments: object):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=lambda: theirs.send(function(*arguments)))
    process.start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def rate(batches: Iterable, seconds: float = 2.0, least: int = 8) -> float:
    """Measure samples per second after a warm-up, over at least `least` batches."""
    iterator = iter(batches)
    rates = []
    for span, count in ((seconds / 2, max(2, least // 2)), (seconds, least)):
        began = time.perf_counter()
        samples = 0
        for done in itertools.count(1):
            samples += len(next(iterator)["image"])
            # An even count, since two workers deliver in pairs.
            if done >= count and done % 2 == 0 and time.perf_counter() - began >= span:
                break
        rates.append(samples / (time.perf_counter() - began))
    return rates[-1]


def medians(contenders: dict[str, Callable[[], float]], count: int = ROUNDS) -> dict[str, float]:
    """Return each contender's median over interleaved rounds."""
    rounds = [
        {name: isolated(measure) for name, measure in contenders.items()} for _ in range(count)
    ]
    return {name: statistics.median(results[name] for results in rounds) for name in contenders}


def in_turns(loaders: dict[str, Iterable]) -> dict[str, float]:
    """Return mean rates over many short turns, for differences below the machine's drift."""
    running = {name: iter(loader) for name, loader in loaders.items()}
    turns = [{name: rate(batches, 0.1, 4) for name, batches in running.items()} for _ in range(30)]
    return {name: statistics.mean(turn[name] for turn in turns) for name in loaders}


def drop_cache(folder: Path | str) -> None:
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_cache(folder: Path | str) -> None:
    """Read a folder into the page cache. Call it before each measurement: a VM may drop pages."""
    buffer = bytearray(1 << 20)
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with open(path, "rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def whole_process(*command: object) -> tuple[float, int, str]:
    """Run a command, and return its seconds, its peak resident bytes and its output."""
    import psutil

    began = time.perf_counter()
    peak = 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        status = Path(f"/proc/{process.pid}/status")
        while psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE:
            # The kernel's high-water mark. getrusage would count this process's memory too.
            lines = [line for line in status.read_text().splitlines() if line.startswith("VmHWM")]
            peak = int(lines[0].split()[1]) * 1024 if lines else peak
            time.sleep(0.005)
        seconds = time.perf_counter() - began
        output = process.stdout.read()
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return seconds, peak, output
