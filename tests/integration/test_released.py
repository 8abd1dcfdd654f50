"""What a released version saved must load, and give the batches that it gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli

import chunkify
from chunkify import GridWindows, Loader, Normalize, RandomWindows

VOLUMES, CHIPS = "format1/volumes.zarr", "format1/chips.zarr"


@pytest.fixture(autouse=True)
def in_fixtures(in_tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures")


def unpickled(name):
    return pickle.loads(Path(f"released/{name}.pickle").read_bytes())


def assert_as_released(name, loader):
    batches = list(loader)
    with np.load("released/batches.npz") as saved:
        assert {key for key in saved if key.startswith(f"{name}/")} == {
            f"{name}/{key}" for key in batches[0]
        }
        for key in batches[0]:
            found = np.concatenate([batch[key] for batch in batches])
            np.testing.assert_array_equal(found, saved[f"{name}/{key}"], strict=True)


@pytest.mark.parametrize("kind", ["random", "grid", "centered", "points", "labelled", "listed"])
def test_pickled_windows_and_normalisers(kind):
    for normalize in (unpickled("normalize"), Normalize.load("released/normalize.json")):
        assert normalize == Normalize.fit(VOLUMES, "ct")
        windows = unpickled("windows")[kind]
        assert_as_released(kind, Loader(VOLUMES, windows, 4, normalize=normalize))


def test_a_loaders_state():
    loader = Loader(CHIPS, RandomWindows(20, size=4), 4, shuffle=True)
    loader.load_state_dict(json.loads(Path("released/state.json").read_text()))
    assert_as_released("resumed", loader)


def test_a_pickled_view_of_blocks():
    assert_as_released("view", Loader(unpickled("view"), GridWindows(size=4), 4))


def test_the_seeds_of_transforms():
    class Held:
        def __init__(self):
            self.new, self.old = np.random.default_rng(), np.random.RandomState()

        def __call__(self, sample, rng):
            return {"drawn": np.array([self.new.random(), self.old.rand(), rng.random()])}

    generator, windows = np.random.default_rng(), unpickled("windows")["listed"]
    transforms = {"held": Held(), "closure": lambda sample: {"drawn": generator.random()}}
    for name, transform in transforms.items():
        assert_as_released(name, Loader(VOLUMES, windows, 2, seed=5, transform=transform))


def test_the_seeds_of_torch():
    torch = pytest.importorskip("torch")
    from chunkify.torch import PatchLoader

    def draw(sample):
        return {"drawn": torch.rand(2) + torch.empty(2).uniform_()}

    windows = unpickled("windows")["listed"]
    assert_as_released("torch", PatchLoader(VOLUMES, windows, 2, seed=5, transform=draw))


def test_format_1_stores_open_whole(read_path):
    """The fixtures are never written again. tests/fixtures/README.md says what they hold."""
    volumes, chips = (ROOT / f"tests/fixtures/format1/{name}.zarr" for name in ("volumes", "chips"))
    ramp = np.arange(6 * 16 * 16).reshape(6, 16, 16)
    case = chunkify.open(volumes)["scan"]
    np.testing.assert_array_equal(case["image"][0], ramp.astype("i2"), strict=True)
    np.testing.assert_array_equal(case["label"][0], ramp // 700)
    assert (case.affine[:3].tolist(), case.attrs) == (
        [[0, 0, 1, 10], [0, 2, 0, 20], [3, 0, 0, 30]],
        {"age": 61},
    )
    windows = chunkify.RandomWindows(4, size=1, foreground=1)
    assert next(iter(chunkify.Loader(volumes, windows, 4, normalize="ct")))["label"].all()
    [batch] = chunkify.Loader(chips, chunkify.GridWindows(), 32, image_fill=-1)
    np.testing.assert_array_equal(
        batch["image"][:, 0], [np.where(ramp[0] < 16, -1, ramp[0] + n) for n in range(32)]
    )
    assert chunkify.open(chips)["31"].crs.to_epsg() == 32633
    assert [cli("verify", path).exit_code for path in (volumes, chips)] == [0, 0]


def test_format_2_volumes_open_whole(read_path):
    store, ramp = chunkify.open("format2/volumes.zarr"), np.arange(6 * 16 * 16).reshape(6, 16, 16)
    assert (store.classes, store.keypoints) == ({0: "0", 1: "organ", 2: "lesion"}, ("tip", "base"))
    [batch] = Loader(store, GridWindows(size="all"), 2, image_fill=-1, label_fill=9)
    np.testing.assert_array_equal(batch["image"][:, 0], [np.where(ramp, ramp, -1), ramp + 1])
    np.testing.assert_array_equal(batch["label"][:, 0], [ramp // 700, np.full(ramp.shape, 9)])
    assert batch["present"].tolist() == [[True, True], [True, False]]
    assert batch["keypoints"].tolist() == [[[1, 2, 3], [4, 5, 6]]] * 2
    assert cli("verify", store.path).exit_code == 0


def test_a_format_2_map_opens_whole(read_path):
    store, ramp = chunkify.open("format2/map.zarr"), np.arange(16 * 16).reshape(16, 16)
    [batch] = Loader(store, GridWindows(size="all"), 1, normalize="zscore", image_fill=-1)
    red, soil = batch["image"][0]
    clear = ramp[1:]
    np.testing.assert_allclose(red[1:], (clear - clear.mean()) / clear.std(), atol=1e-5)
    np.testing.assert_array_equal(soil, np.where(ramp < 16, -1, ramp // 100 * 10 + 10))
    np.testing.assert_array_equal(batch["target"][0, 0], ramp / 4)
    assert (store["m"].crs.to_epsg(), cli("verify", store.path).exit_code) == (32633, 0)
