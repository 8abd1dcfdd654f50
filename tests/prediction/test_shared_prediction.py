"""However a prediction is divided or interrupted, it gives the store of one clean run."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import services
import zarr
from helpers import convert, files_of, noise, npy, only, python, tiff, volume

import chunkify
from chunkify import StoreError, UsageError
from chunkify.store.write.shard_writer import ShardWriter

torch = pytest.importorskip("torch")
from chunkify.torch import predict  # noqa: E402

PROGRAM = """
import sys, torch
from chunkify.torch import predict

torch.manual_seed(0)
model = torch.nn.Conv2d(2, 3, 3, padding=1)
run = lambda **options: predict(model, "s.zarr", sys.argv[1], resume=True, quiet=True, **options)
"""


class Batchwise(torch.nn.Module):
    """Its result depends on the rest of the batch, as a real model's last bits may."""

    def __init__(self, is_dense=True):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.is_dense = is_dense
        self.calls = 0

    def forward(self, x):
        self.calls += len(x)
        result = x * self.gain + x.mean()
        return result if self.is_dense else result.flatten(2).mean(2)


def raster():
    array = noise(2, 200, 30)
    array[:, 90:130] = -1
    return convert(tiff("a.tif", array, nodata=-1))


def reprojected_raster():
    return convert(tiff("a.tif", noise(160, 30)), crs=3035)


def turned_volume():
    return convert(volume("a.nrrd", noise(12, 20, 110)), spacing=(1.3, 3, 4), orient="SAR")


def chips():
    return convert([npy(f"d/{n}.npy", noise(9, 10, seed=n)) for n in range(40)])


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("make", [raster, reprojected_raster, turned_volume, chips])
def test_parts_give_the_same_bytes(make, is_dense):
    store = make()
    model = Batchwise(is_dense)
    options = {"grid": "source", "quiet": True, "batch_size": 3 if is_dense else 50, "step": 2}
    predict(model, store, "clean.zarr", **options)
    calls, model.calls = model.calls, 0
    for part in ("3/3", (1, 3)):
        assert predict(model, store, "p.zarr", part=part, **options) is None
        assert 0.15 * calls < model.calls < 0.6 * calls
        model.calls = 0
    with pytest.raises(StoreError, match="unfinished"):
        chunkify.open("p.zarr")
    predict(model, store, "p.zarr", **options)
    assert model.calls < 0.6 * calls
    assert files_of("p.zarr") == files_of("clean.zarr")


def killed_at(step, call):
    """Make a call in a child that dies at one write, rename or sync. False if it had fewer."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def fatal(real):
            return lambda *a, **k: os.kill(os.getpid(), 9) if next(steps) == step else real(*a, **k)

        os.fsync = fatal(os.fsync)
        os.replace = fatal(os.replace)
        os.unlink = fatal(os.unlink)
        ShardWriter._append = fatal(ShardWriter._append)
        try:
            torch.set_num_threads(1)
            call()
            os._exit(0)
        finally:
            os._exit(3)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -9)
    return status != 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_step_is_mended_by_the_same_call():
    array = noise(40, 10)
    model = Batchwise()
    saved = []
    array[:3] = -1
    store = convert(tiff("a.tif", array, nodata=-1))

    def call():
        return predict(model, store, "p.zarr", resume=True, quiet=True)

    call()
    clean = files_of("p.zarr")
    calls = model.calls
    for step in itertools.count():
        shutil.rmtree("p.zarr")
        if not killed_at(step, call):
            break
        model.calls = 0
        call()
        assert files_of("p.zarr") == clean
        saved.append(calls - model.calls)
    assert step > 40 and len(set(saved)) > 2


def test_two_models_or_settings_are_never_mixed():
    store = raster()
    model = Batchwise()
    options = {"store": store, "output": "p.zarr", "resume": True, "quiet": True}
    predict(model, part="1/2", **options)
    with torch.no_grad():
        model.gain *= 2
    begun = files_of("p.zarr")
    with pytest.raises(UsageError, match="begun with another model"):
        predict(model, **options)
    assert begun.items() <= files_of("p.zarr").items()
    predict(model, overwrite=True, **options)
    predict(model, store, "clean.zarr", quiet=True)
    assert files_of("p.zarr") == files_of("clean.zarr")
    for other in (
        {"overlap": 0.25},
        {"mirror": True},
        {"classes": True},
        {"normalize": "case"},
        {"activation": "softmax"},
        {"transform": lambda sample: sample},
    ):
        with pytest.raises(UsageError, match="from another model or other settings"):
            predict(model, **options, **other)
    with pytest.raises(UsageError, match="resume='unet-v3'"):
        predict(lambda x: x, **options)
    options |= {"overwrite": True, "resume": "v1"}
    predict(lambda x: x * 0, part=(2, 2), **options)
    assert only(chunkify.open("p.zarr"))["prediction"][...].any()  # Still the old one.
    assert not only(predict(lambda x: x * 0, **options))["prediction"][...].any()


def test_two_gloo_ranks():
    raster()
    counting = PROGRAM + "calls = []\nmodel.register_forward_hook(lambda *_: calls.append(1))\n"
    Path("single_process.py").write_text(counting + "run()\nprint(len(calls))")
    alone = int(python("single_process.py", "clean.zarr").stdout)
    Path("ranks.py").write_text(
        counting + "torch.distributed.init_process_group('gloo')\n"
        f"assert run(part='auto') is None and 0.3 < len(calls) / {alone} < 0.8, len(calls)\n"
        "torch.distributed.barrier()\n"
        "calls.clear()\n"
        "assert list(run()) == ['a'] and len(calls) == 1\n"
    )
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(services.free_port())}
    shared |= {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "ranks.py", "p.zarr"]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": n}) for n in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert files_of("p.zarr") == files_of("clean.zarr")


def test_a_job_array_on_a_real_slurm():
    raster()
    Path("single_process.py").write_text(PROGRAM + "run()")
    Path("part.py").write_text(PROGRAM + "run(part='auto')")
    python("single_process.py", "clean.zarr")
    with services.slurm() as config:
        command = ["sbatch", "--wait", "--array=1-3", "--wrap", f"{sys.executable} part.py p.zarr"]
        subprocess.run(command, check=True, env=os.environ | {"SLURM_CONF": config}, timeout=300)
    shards = {path: path.stat().st_ino for path in Path("p.zarr").rglob("c.0.*")}
    assert len(shards) == len(list(Path("clean.zarr").rglob("c.0.*"))) > 6
    python("single_process.py", "p.zarr")
    assert shards == {path: path.stat().st_ino for path in shards}
    assert files_of("p.zarr") == files_of("clean.zarr")


@pytest.mark.parametrize("part", [(0, 2), (3, 2), "half", 1])
def test_a_wrong_part(part):
    with pytest.raises(UsageError, match=r"part cannot be .* Give \(i, n\), with i from 1"):
        predict(Batchwise(), raster(), "p.zarr", part=part)


@pytest.mark.parametrize("harm", ["root deleted", "attributes replaced", "index deleted too"])
def test_a_store_that_has_lost_its_root_is_replaced_only_when_asked(harm):
    store = convert({"a": noise(8, 8)})
    convert({"b": noise(8, 8)}, "train.zarr")
    if harm == "attributes replaced":
        zarr.open_group("train.zarr").attrs.put({"note": "mine"})
    else:
        Path("train.zarr/zarr.json").unlink()
    if harm == "index deleted too":
        shutil.rmtree("train.zarr/_chunkify/index")
    before = files_of("train.zarr")
    with pytest.raises(chunkify.UsageError, match="already exists"):
        predict(torch.nn.Identity(), store, "train.zarr")
    assert files_of("train.zarr") == before
    assert list(predict(torch.nn.Identity(), store, "train.zarr", overwrite=True)) == ["a"]
    assert not list(Path("train.zarr/cases").glob("b.*"))
