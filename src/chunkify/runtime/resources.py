"""The cores and memory that this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from chunkify.runtime import slurm
from chunkify.runtime.sizes import MIB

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


def ranks_sharing_cores(guess: int) -> int:
    """How many processes of a training run have the same `usable_cores` as this one."""
    local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # By torchrun.
    if slurm.tasks_on_node() > 1 and not local_ranks.isdigit():
        return 1  # Each task has cores of its own.
    return max(1, int(local_ranks) if local_ranks.isdigit() else guess)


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
