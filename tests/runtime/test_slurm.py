import os

import psutil
import pytest

from chunkify import ChunkifyWarning, UsageError
from chunkify.conversion.options.recipe import make_request
from chunkify.runtime import resources

RESUBMITTED = {"ARRAY_TASK_ID": 7, "ARRAY_TASK_MIN": 3, "ARRAY_TASK_MAX": 7, "ARRAY_TASK_COUNT": 2}


@pytest.fixture
def slurm(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


def part(text):
    return make_request({"sources": "a", "output": "b", "patch": 1, "part": text}, None).part


@pytest.mark.parametrize("step", [1, 4])
def test_a_resubmitted_array_must_give_its_size(slurm, step):
    slurm(**RESUBMITTED, ARRAY_TASK_STEP=step)
    with pytest.raises(UsageError, match="auto/16"):
        part("auto")
    assert part("auto/16") == (7, 16)
    with pytest.raises(UsageError, match="Task 7 is not in an array of 4"):
        part("auto/4")


def test_an_array_that_starts_late_gets_a_warning(slurm):
    slurm(**RESUBMITTED | {"ARRAY_TASK_COUNT": 5})
    with pytest.warns(ChunkifyWarning, match="auto/16"):
        assert part("auto") == (5, 5)
    slurm(**RESUBMITTED | {"ARRAY_TASK_MIN": 1, "ARRAY_TASK_STEP": 6})
    with pytest.warns(ChunkifyWarning, match="auto/16"):
        assert part("auto") == (2, 2)


def test_an_array_from_0_covers_every_part(slurm):
    assert {slurm(ARRAY_TASK_ID=n) or part("auto/4")[0] for n in range(4)} == {1, 2, 3, 4}


def test_sbatch_without_srun_is_one_process(slurm):
    slurm(PROCID=0, NTASKS=8, TASKS_PER_NODE=8, MEM_PER_NODE=800)
    assert (part("auto"), resources.usable_memory()) == ((1, 1), 800 << 20)
    slurm(STEP_ID=0, STEP_NUM_TASKS=8)
    assert (part("auto"), resources.usable_memory()) == ((1, 8), 100 << 20)


def test_the_tasks_on_a_node_share_it(slurm, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(resources, "_cgroup_folders", lambda controller: ())
    slurm(STEP_NUM_TASKS=10, STEP_TASKS_PER_NODE="4(x2),2", NODEID=1, CPUS_ON_NODE=8)
    total = psutil.virtual_memory().total
    assert (resources.usable_cores(), resources.usable_memory()) == (2, total // 4)
    slurm(NODEID=2, MEM_PER_NODE=1000)
    assert (resources.usable_cores(), resources.usable_memory()) == (4, 500 << 20)


def test_an_array_shares_memory_that_slurm_does_not_allocate(slurm, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(resources, "_cgroup_folders", lambda controller: ())
    slurm(ARRAY_TASK_ID=1, CPUS_ON_NODE=4)
    assert resources.usable_memory() == psutil.virtual_memory().total // 4
