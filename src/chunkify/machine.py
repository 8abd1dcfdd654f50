"""The cores and memory that this process may use, and sizes in bytes as people write them."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chunkify.errors import UsageError

MIB = 1 << 20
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
    if allocated := _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE"):
        limits.append(allocated)
    return max(1, min(limits))


def usable_memory() -> int:
    """The least of physical memory, the cgroup's limit and SLURM's allocation, in bytes."""
    import psutil

    limits = [int(psutil.virtual_memory().total)]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    cpus = _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE") or 1
    if allocated := _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * cpus:
        limits.append(allocated * MIB)
    return min(limits)


@contextlib.contextmanager
def thread_pool(workers: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Leaving the block, as on an error or Ctrl-C, waits only for the work that has begun."""
    pool = ThreadPoolExecutor(workers, f"chunkify-{name}")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as `8GB` or `512 MiB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)(b?)", str(size).strip().lower())
    if not match:
        raise UsageError(f"Cannot read the size {size!r}. Write it like 8GB or 512MiB.")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0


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
