"""What SLURM's variables say about this process: its part of the work, and its resources."""

import os
import re

from chunkify.errors import UsageError, warn


def automatic_part(
    array_size: int | None = None, ranks: tuple[int, int] | None = None
) -> tuple[int, int]:
    """This task's place, from 1, among the tasks of its job array and of its `srun` step.

    `array_size` is the size of the whole array, of which this job may be a resubmitted piece.
    `ranks` is this process's number and their count, if a launcher other than `srun` knows them.
    """
    if _has("ARRAY_TASK_ID"):
        index, count = _place_in_array(array_size)
    elif (ranks or _has("PROCID")) and array_size is None:
        index, count = 0, 1
    else:
        needs = "a SLURM job array" if array_size else "a SLURM job array or srun"
        raise UsageError(f"--part auto needs {needs}. Elsewhere give --part I/N.")
    task, tasks = ranks or (_number("PROCID"), _tasks_in_step())
    return index * tasks + task + 1, count * tasks


def cores() -> int:
    """The cores that were allocated to this task, or 0 outside SLURM."""
    on_node = _number("CPUS_ON_NODE")
    return _number("CPUS_PER_TASK") or (on_node and max(1, on_node // tasks_on_node()))


def megabytes() -> float:
    """The memory that was allocated to this task, or 0 if none was. `--mem` is for a node."""
    return _number("MEM_PER_NODE") / tasks_on_node() or _number("MEM_PER_CPU") * (cores() or 1)


def share_of_node() -> float:
    """This job's share of the node's memory. An array job without `--mem` gets its cores' share."""
    if not _has("ARRAY_TASK_ID") or megabytes() or not _number("CPUS_ON_NODE"):
        return 1.0
    return min(1.0, _number("CPUS_ON_NODE") / (os.cpu_count() or 1))


def tasks_on_node() -> int:
    """How many tasks of this `srun` step run on this node."""
    if _tasks_in_step() == 1:
        return 1
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    counts = []
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):  # Such as 2(x3),1.
        counts += [int(tasks)] * int(nodes or 1)
    if _number("NODEID") < len(counts):
        return max(1, counts[_number("NODEID")])
    return _number("NTASKS_PER_NODE") or max(1, _tasks_in_step() // (_number("NNODES") or 1))


def _place_in_array(size: int | None) -> tuple[int, int]:
    task = _number("ARRAY_TASK_ID")
    if size is not None:
        if task > size:
            raise UsageError(
                f"Task {task} is not in an array of {size}. Number the array from 1 to N, and "
                "give --part auto/N."
            )
        return (task - 1) % size, size  # In an array from 0, task 0 takes the last part.
    first, step = _number("ARRAY_TASK_MIN"), _number("ARRAY_TASK_STEP") or 1
    submitted = _number("ARRAY_TASK_COUNT")
    last = _number("ARRAY_TASK_MAX") or first + step * max(submitted - 1, 0)
    count = (last - first) // step + 1
    message = (
        f"This job array, from {first} to {last}, looks like a resubmitted piece of a larger one, "
        "whose size SLURM does not tell. Give that size, as in --part auto/16 for --array=1-16 "
        "or --array=0-15."
    )
    if submitted not in (0, count) or (first > 1 and step > 1):
        raise UsageError(message)
    if first > 1 or (count == 2 and step > 1):
        warn(f"{message} For now the work is cut into {count}.")
    return (task - first) // step, count


def _tasks_in_step() -> int:
    """The tasks in this `srun` step, or 1 outside one, even if `sbatch -n 8` has set NTASKS."""
    in_step = _has("STEP_ID") or _has("STEPID") or _number("PROCID") > 0
    return _number("STEP_NUM_TASKS") or (in_step and _number("NTASKS")) or 1


def _has(name: str) -> bool:
    return os.environ.get(f"SLURM_{name}", "").isdigit()


def _number(name: str) -> int:
    return int(os.environ[f"SLURM_{name}"]) if _has(name) else 0
