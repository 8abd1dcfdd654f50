import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import pytest
import services
from helpers import ROOT, cli, convert, files_of, noise, npy, pairs, python, shards_of, tiff, volume

import chunkify
from chunkify.conversion.inspect import headers
from chunkify.conversion.options.recipe import make_request
from chunkify.conversion.write import execution
from chunkify.runtime import resources


@pytest.fixture
def raster():
    """The options for one raster of many shards, and the files of a plain run."""
    tiff("a.tif", noise(2, 400, 60, dtype="f4"), nodata=5)
    tiff("l.tif", noise(400, 60, dtype="u1", high=4))
    options = {"image": "a.tif", "label": "l.tif", "shards": "8,64"}
    convert(workers=1, **options)
    expected = files_of("s.zarr")
    shutil.rmtree("s.zarr")
    return options, expected


def test_parts_share_one_raster_and_give_the_same_bytes(raster):
    options, expected = raster
    counts = [0]
    for part in ("3/3", "1/3"):
        assert convert(part=part, **options) is None
        counts.append(len(shards_of()))
    assert all(14 <= done <= 19 for done in (counts[1], counts[2] - counts[1]))
    with pytest.raises(chunkify.StoreError, match="unfinished"):
        chunkify.open("s.zarr")
    marks = {path: path.stat().st_ino for path in shards_of()}
    convert(workers=3, **options)
    assert files_of("s.zarr") == expected
    assert marks == {path: path.stat().st_ino for path in marks}


@pytest.fixture
def headers_read(monkeypatch):
    paths = []
    real = headers.read_header

    def read_header(spec, field, path, arrays):
        paths.append(Path(path).name)
        return real(spec, field, path, arrays)

    monkeypatch.setattr(headers, "read_header", read_header)
    return paths


WRITERS = {
    "tif": tiff,
    "png": lambda path, array: tiff(path, array.astype("u1"), driver="PNG"),
    "npy": npy,
    **dict.fromkeys(("nrrd", "nii.gz", "mha"), volume),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_parts_read_each_header_once_unless_its_file_changes(suffix, headers_read):
    for n in range(12):
        WRITERS[suffix](f"in/{n}.{suffix}", noise(9, 9 + n))
    convert("in", part="1/3")
    convert("in", part="3/3")
    assert len(headers_read) == 12
    os.utime(f"in/5.{suffix}", (0, 0))
    convert("in", part="2/3")
    assert headers_read[12:] == [f"5.{suffix}"]
    convert("in")
    convert("in", "plain.zarr")
    assert [shard.read_bytes() for shard in shards_of()] == [
        shard.read_bytes() for shard in shards_of("plain.zarr")
    ]
    assert not Path("s.zarr/_chunkify/scratch").exists()


def test_a_part_sees_a_sidecar_that_came_after_the_others(headers_read):
    tiff("in/a.tif", noise(9, 9))
    os.utime("in", (0, 0))
    convert("in", part="1/2")
    Path("in/a.tif.aux.xml").write_text("<PAMDataset/>")
    convert("in", part="2/2")
    assert headers_read == ["a.tif"] * 2


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("data", [b"", b"cut", zlib.compress(pickle.dumps([MakesAFolder()]))])
def test_shared_headers_that_are_something_else_are_passed_over(data, headers_read):
    convert(npy("in/a.npy", noise(9, 9)), part="1/2")
    [shared] = Path("s.zarr").rglob("headers-*")
    shared.write_bytes(data)
    convert("in/a.npy", part="2/2")
    assert (headers_read, Path("made").exists()) == (["a.npy"] * 2, False)


@pytest.mark.parametrize(
    ("variables", "part"),
    [
        ({"ARRAY_TASK_ID": 0, "ARRAY_TASK_MIN": 0, "ARRAY_TASK_MAX": 7, "PROCID": 0}, (1, 8)),
        (
            {"ARRAY_TASK_ID": 5, "ARRAY_TASK_MIN": 1, "ARRAY_TASK_MAX": 9, "ARRAY_TASK_STEP": 2},
            (3, 5),
        ),
        ({"PROCID": 2, "NTASKS": 4}, (3, 4)),
    ],
)
def test_part_auto(variables, part, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (
        make_request({"sources": "a", "output": "b", "patch": 1, "part": "auto"}, None).part == part
    )


def test_defaults_respect_affinity_cgroups_and_slurm(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {
        "self": "0::/job/step",
        "job/cpu.max": "250000 100000",
        "job/memory.max": "900000000",
        "job/step/cpu.max": "max 100000",
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(5)), raising=False)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    assert resources.usable_cores() == 5
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "self")
    assert (resources.usable_cores(), resources.usable_memory()) == (3, 900_000_000)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    assert (resources.usable_cores(), resources.usable_memory()) == (2, 200 << 20)


@pytest.mark.parametrize(("memory", "most"), [("100MB", 1), ("150MB", 2)])
def test_tasks_start_no_faster_than_memory_allows(memory, most, monkeypatch):
    active = []
    seen = []
    real = execution.run_task

    def watched(*arguments):
        active.append(1)
        time.sleep(0.1)
        seen.append(len(active))
        result = real(*arguments)
        active.pop()
        return result

    monkeypatch.setattr(execution, "run_task", watched)
    convert(workers=4, memory=memory, **pairs(6)[1])
    assert max(seen) == most


def test_a_killed_workers_task_is_run_again(raster):
    import distributed

    options, expected = raster
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, distributed.Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))
        killed = []

        def kill():
            while not any(Path("s.zarr/_chunkify/scratch").glob("*")) or not any(
                Path("s.zarr/cases").glob("*")
            ):
                time.sleep(0.001)
            os.kill(victim, signal.SIGKILL)
            killed.append(len(shards_of()))

        killer = threading.Thread(target=kill, daemon=True)
        killer.start()
        convert(scheduler=client, **options)
        killer.join(5)
        assert (killed[0] < 50, files_of("s.zarr")) == (True, expected)
        os.truncate("a.tif", 9000)
        result = cli(
            "convert",
            "a.tif",
            "-o",
            "t.zarr",
            "--patch",
            8,
            "--scheduler",
            cluster.scheduler_address,
        )
        assert (result.exit_code, "a.tif cannot be read" in result.stderr) == (1, True)


@pytest.fixture(scope="module")
def slurm_config():
    with services.slurm() as config:
        yield config


@pytest.mark.parametrize("script", ["slurm-array", "dask_slurm.py"])
def test_the_scripts_on_a_real_slurm(script, raster, slurm_config, monkeypatch):
    options, expected = raster
    monkeypatch.setenv("SLURM_CONF", slurm_config)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("my recipe.toml").write_text(
        "".join(f'{k} = "{v}"\n' for k, v in {**options, "patch": 8, "output": "s.zarr"}.items())
    )
    if script == "slurm-array":
        subprocess.run(
            [ROOT / "scripts" / script, "3", "--config", "my recipe.toml"],
            check=True,
            env=os.environ | {"SBATCH_WAIT": "1"},
            timeout=300,
        )
        assert sum("is done" in log.read_text() for log in Path().glob("slurm-*.out")) == 3
    else:
        pytest.importorskip("dask_jobqueue")
        python(
            ROOT / "scripts" / script,
            "my recipe.toml",
            "--jobs",
            2,
            "--cores",
            1,
            "--memory",
            "2GB",
            "--interface",
            "lo",
        )
    assert files_of("s.zarr") == expected
