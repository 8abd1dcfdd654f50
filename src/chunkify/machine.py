"""The cores and memory that this process may use, and sizes in bytes as people write them."""

import contextlib
import math
import os
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cachetools

from chunkify import slurm
from chunkify.errors import UsageError, shown

MIB = 1 << 20
_ENTRY_BYTES = 1024  # About what Python's own objects add to a cached value.
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The least of CPU affinity, the cgroup's quota and SLURM's allocation."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    if allocated := slurm.cores():
        limits.append(allocated)
    return max(1, min(limits))


def usable_memory() -> int:
    """This process's share of physical memory, the cgroup's limit and SLURM's allocation."""
    import psutil

    limits = [int(psutil.virtual_memory().total * slurm.share_of_node())]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    # The tasks of a step share the node, and the job's cgroup.
    limits = [limit // slurm.tasks_on_node() for limit in limits]
    if allocated := slurm.megabytes():
        limits.append(int(allocated * MIB))
    return min(limits)


def sized_cache(limit: int, size_of: Callable[[Any], int]) -> Callable[..., Any]:
    """A decorator that keeps the latest results, up to `limit` bytes, and always the last one."""
    cache: Any = cachetools.LRUCache(limit, lambda value: min(limit, size_of(value) + _ENTRY_BYTES))
    return cachetools.cached(cache, lock=threading.Lock())


@contextlib.contextmanager
def thread_pool(workers: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Leaving the block, as on an error or Ctrl-C, waits only for the work that has begun."""
    pool, process = ThreadPoolExecutor(workers, f"chunkify-{name}"), os.getpid()
    try:
        yield pool
    finally:
        if os.getpid() == process:  # In a forked child, its locks may be held for ever.
            pool.shutdown(cancel_futures=True)


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as `8GB` or `512 MiB`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmgt]?)(i?)(b?)", str(size).strip().lower())
    if not match:
        raise UsageError(f"Cannot read the size {shown(size)}. Write it like 8GB or 512MiB.")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"


def _numbers(file: Path) -> list[int]:
    """The numbers in a cgroup file. No limit is written `max` or `-1`, and gives none."""
    try:
        words = file.read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its parents, whose limits all apply."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            path = Path(group.lstrip("/"))
            yield from (root / folder for folder in (path, *path.parents))
