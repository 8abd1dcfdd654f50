import os
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import convert, noise, npy, pairs, python, windows_of

import chunkify
from chunkify import GridWindows, RandomWindows, UsageError
from chunkify.loading.batcher import Batcher

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, default_collate  # noqa: E402

from chunkify.torch import PatchDataset, PatchLoader  # noqa: E402


@pytest.fixture
def store():
    return convert(**pairs()[1])


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_after_the_parent_has_read(store, method):
    dataset = PatchDataset(store, RandomWindows(12, seed=0), normalize="zscore")
    assert dataset[0]["image"].shape == (1, 8, 8, 8)
    loader = DataLoader(
        dataset, 5, num_workers=2, multiprocessing_context=method, persistent_workers=True
    )
    expected = PatchLoader(store, RandomWindows(12, seed=0), 5, normalize="zscore")
    for epoch in range(2):
        dataset.set_epoch(epoch)
        for found, wanted in zip(loader, expected, strict=True):
            assert found.pop("case") == wanted.pop("case")
            torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_unseeded_windows_never_repeat(store):
    loader = DataLoader(PatchDataset(store, RandomWindows(8)), 2, num_workers=2)
    assert len(set(windows_of(loader) + windows_of(loader))) > 12


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_each_pass_over_a_seeded_dataset_is_the_next_epoch(store, options):
    windows = RandomWindows(8, seed=0)
    loader = DataLoader(PatchDataset(store, windows), 2, **options)
    ours = PatchLoader(store, windows)
    assert [windows_of(loader) for _ in range(3)] == [windows_of(ours) for _ in range(3)]


def test_a_batch_may_hold_windows_of_several_passes(store):
    options = {"augment": "nnunet", "transform": lambda sample, rng: sample | {"n": rng.random()}}
    mixed, alone = (PatchDataset(store, RandomWindows(4, seed=0), **options) for _ in "ab")
    for dataset in (mixed, alone):
        dataset[2]
    for number, sample in enumerate(mixed.__getitems__(range(4))):
        expected = alone[number]
        assert sample["n"] == expected["n"]
        assert sample["image"].equal(expected["image"])


def test_ranks_that_take_turns_with_a_window_do_not_repeat_it(store, monkeypatch):
    seen = []
    for rank in range(2):
        monkeypatch.setattr("chunkify.torch.passes.distributed_ranks", lambda rank=rank: (rank, 2))
        seen.append(windows_of(DataLoader(PatchDataset(store, RandomWindows(8, seed=0)), 2)))
    assert seen[0] != seen[1]


@pytest.mark.parametrize("shuffle", [False, True])
def test_keras_gets_each_window_once_an_epoch_and_goes_on_in_a_second_fit(shuffle):
    keras = pytest.importorskip("keras")
    epochs = []

    class Recorder(keras.Model):
        def call(self, images):
            return images

        def train_step(self, batch):
            epochs[-1] += batch[0].flatten(1)[:, 0].tolist()
            return {"loss": 0.0}

    model = Recorder()
    model.compile(run_eagerly=True)
    begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: epochs.append([]))
    numbered = convert({"a": np.arange(256, dtype="f4").reshape(16, 16)}, "numbered.zarr", patch=4)
    loader = chunkify.Loader(numbered, GridWindows(), 2, shuffle=True, seed=0, threads=2)
    for _ in range(2):
        model.fit(loader.keras(), epochs=2, shuffle=shuffle, callbacks=[begin], verbose=0)
    assert [(len(seen), len(set(seen))) for seen in epochs] == [(16, 16)] * 4
    assert len(set(map(tuple, epochs))) == 4
    in_order = chunkify.Loader(numbered, GridWindows(), 2, threads=2).keras()
    assert model.predict(in_order, verbose=0)[:, 0, 0, 0].tolist() == sorted(epochs[0])


def test_a_collate_function_may_change_the_samples(store):
    def collate(samples):
        samples[1]["image"] = samples[1]["image"] * 0
        return default_collate(samples)

    batch = next(
        iter(
            DataLoader(
                PatchDataset(store, GridWindows(), dtype=torch.bfloat16), 3, collate_fn=collate
            )
        )
    )
    assert (batch["image"].flatten(1).any(dim=1).tolist(), batch["image"].dtype) == (
        [True, False, True],
        torch.bfloat16,
    )


def monai_transform():
    transforms = pytest.importorskip("monai.transforms")
    keys = ["image", "label"]
    return transforms.Compose(
        [
            transforms.RandRotated(keys, range_x=1.0, prob=1, mode="nearest"),
            transforms.RandFlipd(keys, prob=0.5, spatial_axis=0),
            transforms.CenterSpatialCropd(keys, 8),
        ]
    )


def monai_in_a_function():
    inner = monai_transform()
    return lambda sample: inner(sample)


def torchio_transform():
    tio = pytest.importorskip("torchio")
    steps = tio.Compose(
        [
            tio.RandomFlip((0, 1, 2)),
            tio.RandomAffine(image_interpolation="nearest", default_pad_value=0),
            tio.CropOrPad(8),
        ]
    )

    def transform(sample):
        subject = steps(
            tio.Subject(
                image=tio.ScalarImage(tensor=sample["image"]),
                label=tio.LabelMap(tensor=sample["label"]),
            )
        )
        return {"image": subject.image.data, "label": subject.label.data}

    return transform


@pytest.mark.parametrize("make", [monai_transform, monai_in_a_function, torchio_transform])
def test_random_transforms_stay_aligned_and_seeded_on_threads(make):
    label = noise(20, 20, 20, dtype="u1", high=100)
    store = convert(image=npy("i.npy", label), label=npy("l.npy", label))
    windows = chunkify.ListedWindows("i", [(2, 2, 2)] * 48, size=14)
    first, second = (
        [
            torch.cat(parts)
            for parts in zip(
                *PatchLoader(store, windows, 4, seed=0, threads=n, transform=make(), as_tuple=True),
                strict=True,
            )
        ]
        for n in (4, 1)
    )
    assert first[0].shape == (48, 1, 8, 8, 8)
    assert torch.equal(first[0], first[1].float())
    assert torch.equal(first[0], second[0])
    assert len(first[0].unique(dim=0)) > 24


RANKS = """
import json, os, torch, chunkify
from chunkify.torch import PatchLoader

loader = PatchLoader("s.zarr", chunkify.GridWindows(), 4, shuffle=True)  # Before any group exists.
epochs = [[], []]
{}
json.dump(epochs, open(f"rank{{os.environ['RANK']}}.json", "w"))
"""
PLAIN = """
torch.distributed.init_process_group("gloo")
for seen in epochs:
    for batch in loader:
        torch.distributed.all_reduce(torch.ones(1))
        seen += batch["start"][:, 0].tolist()
torch.distributed.destroy_process_group()  # Gloo's threads must end before Python does.
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        epochs[self.current_epoch] += batch["start"][:, 0].tolist()
        return self.layer(batch["image"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2)
trainer.fit(Model(), loader)
"""


@pytest.mark.parametrize("body", [PLAIN, LIGHTNING], ids=["gloo", "lightning"])
def test_two_real_ranks(body):
    import json

    if body is LIGHTNING:
        pytest.importorskip("lightning")
    convert(npy("a.npy", noise(27)), patch=1)
    Path("train.py").write_text(RANKS.format(textwrap.dedent(body)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "train.py"], env=os.environ | shared | {"RANK": n, "LOCAL_RANK": n}
        )
        for n in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads(Path(f"rank{n}.json").read_text()) for n in "01")
    assert all(sorted(a + b) == list(range(27)) for a, b in zip(first, second, strict=True))
    assert first[0] != first[1]


def test_keras_fits_for_several_epochs(store):
    keras = pytest.importorskip("keras")
    seen = []

    def record(sample):
        seen.append(str(sample["start"]))
        return sample

    loader = chunkify.Loader(
        store,
        RandomWindows(16),
        4,
        normalize="zscore",
        channels_last=True,
        transform=record,
    )
    model = keras.Sequential(
        [keras.Input((8, 8, 8, 1)), keras.layers.Conv3D(3, 1, activation="softmax")]
    )
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy")
    losses = model.fit(loader.keras(), epochs=3, verbose=0).history["loss"]
    assert (len(losses), losses[2] < losses[0], int(model.optimizer.iterations)) == (3, True, 12)
    assert len(set(seen)) > 32


def test_other_devices(store):
    assert next(iter(PatchLoader(store, GridWindows(), device="meta")))["label"].is_meta
    if not torch.cuda.is_available():
        with pytest.raises(UsageError, match="needs a GPU"):
            PatchLoader(store, GridWindows(), device="cuda")


def test_without_torch_the_error_says_what_to_install():
    done = python(
        "-c", "import sys; sys.modules['torch'] = None; import chunkify.torch", check=False
    )
    assert "pip install torch" in done.stderr


def test_a_dataset_without_workers_shares_a_batch_among_threads(store, monkeypatch):
    monkeypatch.setattr("chunkify.loading.prefetch._THREAD_BYTES", 1)
    monkeypatch.setattr("chunkify.torch.dataset.cores_for_loading", lambda ranks: 2)
    [expected] = PatchLoader(store, GridWindows(), 99)
    threads = []
    fill = Batcher.fill

    def recording_fill(*arguments):
        threads.append(threading.get_ident())
        return fill(*arguments)

    monkeypatch.setattr(Batcher, "fill", recording_fill)
    [found] = DataLoader(PatchDataset(store, GridWindows()), 99)
    assert torch.equal(found["image"], expected["image"])
    assert len(set(threads)) == 2


@pytest.mark.parametrize("every", [None, 1], ids=["epoch", "step"])
def test_lightning_resumes_from_any_checkpoint(store, every):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.seen = []

        def training_step(self, batch):
            self.seen.append((self.current_epoch, batch["start"].tolist()))
            return self.weight * batch["image"].mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def fit(folder, resume=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", save_top_k=-1, every_n_train_steps=every
        )
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=saver, logger=False)
        trainer.fit(
            model := Model(), PatchLoader(store, RandomWindows(6), 2, seed=0), ckpt_path=resume
        )
        return model.seen

    whole = fit("first")
    for step in (1, 2, 3, 4) if every else (3, 6):
        assert fit(f"from{step}", f"first/step={step}.ckpt") == whole[step:]


def test_a_loader_inside_a_data_loader_names_the_dataset(store):
    with pytest.raises(UsageError, match="PatchDataset"):
        next(iter(DataLoader(PatchLoader(store, GridWindows()))))
