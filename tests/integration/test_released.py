"""What a released version saved must load, and give the batches that it gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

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
