"""16-bit batches, the ranks' share of the cores, and the way to a GPU."""

import contextlib
import functools
import os
import types
import weakref

import numpy as np
import pytest
from helpers import convert, noise, npy, pairs, volume

from chunkify import GridWindows, RandomWindows, TransformError
from chunkify import augment as A

torch = pytest.importorskip("torch")
from chunkify.torch import PatchLoader, cuda, predict  # noqa: E402

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("augment", [None, [A.Flip()], [A.Gain(1, 1)]], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_16_bit_floats_are_rounded_as_torch_rounds(dtype, augment, last, read_path):
    """Every float16, each tie between two, and the numbers next to those ties."""
    halves = np.arange(0x7BFF, dtype="u2").view("f2").astype("f4")
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate(
        [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 7e4), [np.nan]]
    )
    store = convert(
        npy("a.npy", np.stack([values, -values], dtype="f4")), patch=(1001,), channel_axis=0
    )
    options = {"augment": augment, "channels_last": last, "image_fill": -0.3, "seed": 0}
    [narrow], [wide] = (
        PatchLoader(store, GridWindows(), 200, dtype=output_dtype, **options)
        for output_dtype in (dtype, None)
    )
    assert narrow["image"].dtype == dtype
    assert torch.equal(narrow["image"], wide["image"].to(dtype))


def test_a_gain_does_not_make_float16_infinite():
    store = convert(npy("a.npy", np.full(8, 60_000, "u2")))
    [batch] = PatchLoader(store, GridWindows(), dtype="float16", augment=[A.Gain(2, 2)])
    assert (batch["image"] == 65_504).all()


@pytest.mark.parametrize(
    ("variables", "gpus", "threads"),
    [
        ({}, 4, 16),
        ({"LOCAL_WORLD_SIZE": 8, "WORLD_SIZE": 16, "LOCAL_RANK": 0}, 8, 4),
        ({"WORLD_SIZE": 4, "LOCAL_RANK": 0}, 8, 8),
        ({"WORLD_SIZE": 32, "LOCAL_RANK": 3}, 8, 4),
        ({"WORLD_SIZE": 4, "LOCAL_RANK": 0}, 0, 8),
        (
            {"SLURM_STEP_NUM_TASKS": 4, "SLURM_CPUS_ON_NODE": 24, "WORLD_SIZE": 4, "LOCAL_RANK": 1},
            4,
            6,
        ),
        ({"SLURM_CPUS_PER_TASK": 24, "LOCAL_WORLD_SIZE": 2}, 2, 12),
    ],
    ids=["alone", "torchrun", "Lightning", "on nodes", "on CPUs", "srun", "torchrun in srun"],
)
def test_the_ranks_of_a_node_share_its_cores(variables, gpus, threads, monkeypatch):
    loader = PatchLoader(convert(npy("a.npy", np.ones(8))), GridWindows())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    monkeypatch.setattr("chunkify.runtime.resources._cgroup_folders", lambda controller: ())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert loader._thread_count() == threads


def test_a_batch_has_no_float64_where_mps_would_refuse_it(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    [batch] = PatchLoader(convert(npy("a.npy", np.ones(8))), GridWindows(), augment=[A.Flip()])
    assert batch["matrix"].dtype == torch.float32


def test_a_stream_is_entered_and_left_on_its_own_gpu(monkeypatch):
    """torch's block ends by choosing the GPU that was current, which opens a context there."""
    events = []

    @contextlib.contextmanager
    def block(name):
        events.append(f"enter {name}")
        yield
        events.append(f"leave {name}")

    monkeypatch.setattr(torch.cuda, "device", block)
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: block("stream"))
    with cuda.on_stream(types.SimpleNamespace(device="cuda:3")):
        assert events == ["enter cuda:3", "enter stream"]
    assert events[2:] == ["leave stream", "leave cuda:3"]


class SlowStream:
    """Stands in for CUDA's. A copy happens only when it is waited for."""

    def __init__(self, device):
        self.device = device
        self.copies = []

    def record_event(self):
        return self

    def synchronize(self):
        source, target = self.copies.pop(0)
        target.copy_(source())  # A source that was let go is None, and fails here.


def test_few_batches_wait_and_each_is_held_until_it_is_copied(monkeypatch):
    def to(tensor, device, non_blocking):
        copies = cuda._copy_stream(device).copies
        copies.append((weakref.ref(tensor), torch.zeros_like(tensor)))
        return copies[-1][1]

    def batches():
        yield from ({"image": torch.full((2,), n)} for n in range(1, 6))
        raise TransformError("the sixth")

    monkeypatch.setattr(cuda, "_copy_stream", functools.cache(cuda._copy_stream.__wrapped__))
    monkeypatch.setattr(torch.cuda, "Stream", SlowStream)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch.Tensor, "to", to)
    device = torch.device("cuda", 0)
    seen = []
    for _ in range(2):
        with pytest.raises(TransformError, match="the sixth"):
            for batch in cuda.CudaTensors(device).deliver(batches()):
                seen.append((batch["image"][0].item(), len(cuda._copy_stream(device).copies)))
    assert seen == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 0)] * 2
    assert cuda._copy_stream.cache_info().misses == 1


def doubled(sample):
    return sample | {"image": sample["image"] * 2}


@needs_a_gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": torch.bfloat16}, {"augment": "nnunet"}, {"transform": doubled}],
    ids=["plain", "bfloat16", "augmented", "transformed"],
)
def test_on_a_gpu_batches_are_pinned_and_equal_those_on_the_cpu(options, monkeypatch):
    store = convert(**pairs()[1])
    real = cuda.CudaTensors._start
    pinned = []

    def start(self, batch):
        pinned.append(batch["image"].is_pinned() and batch["start"].is_pinned())
        return real(self, batch)

    monkeypatch.setattr(cuda.CudaTensors, "_start", start)
    busy = torch.ones(2048, 2048, device="cuda")
    on_gpu = []
    for batch in PatchLoader(store, RandomWindows(800), 4, seed=0, device="cuda", **options):
        busy @ busy  # So that the clone runs long after the batch was let go.
        on_gpu.append(batch["image"].clone())
    on_cpu = [
        batch["image"] for batch in PatchLoader(store, RandomWindows(800), 4, seed=0, **options)
    ]
    assert torch.equal(torch.cat(on_gpu).cpu(), torch.cat(on_cpu))
    assert all(pinned)


@needs_a_gpu
def test_on_a_gpu_epochs_strand_no_memory():
    loader = PatchLoader(convert(**pairs()[1]), RandomWindows(400, size=64), 8, device="cuda")
    reserved = []
    for _ in range(12):
        for _ in loader:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


@needs_a_gpu
def test_a_prediction_on_the_gpu_equals_the_cpus(monkeypatch):
    store = convert(volume("a.nrrd", noise(30, 40, 50, dtype="f4") / 1000), spacing=2.5, patch=16)
    model = torch.nn.Conv3d(1, 5, 3, padding=1)
    options = {"mirror": True, "grid": "source"}
    expected = predict(model, store, "cpu.zarr", **options)["a"]["prediction"][...]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100_000, 0))  # Most must wait.
    found = predict(model.cuda(), store, "gpu.zarr", **options)["a"]["prediction"][...]
    np.testing.assert_allclose(found, expected, atol=5e-3)  # A GPU may multiply in TF32.
