"""What a released version saved must load, and give the batches that it gave then."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import ROOT, cli, files_of, ramp

import chunkify
from chunkify import GridWindows, Loader, Normalize, RandomWindows, Times

VOLUMES, CHIPS = "format1/volumes.zarr", "format1/chips.zarr"


@pytest.fixture(autouse=True)
def in_fixtures(in_tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures")


def unpickled(name):
    return pickle.loads(Path(f"released/{name}.pickle").read_bytes())


def assert_as_released(name, loader, folder="released"):
    batches = list(loader)
    with np.load(f"{folder}/batches.npz") as saved:
        assert {key for key in saved if key.startswith(f"{name}/")} == {
            f"{name}/{key}" for key in batches[0]
        }
        for key in batches[0]:
            found = np.concatenate([batch[key] for batch in batches])
            np.testing.assert_array_equal(found, saved[f"{name}/{key}"], strict=True)


@pytest.mark.parametrize("kind", ["grid", "centered", "points", "labelled", "listed"])
def test_pickled_windows_and_normalisers(kind):
    for normalize in (unpickled("normalize"), Normalize.load("released/normalize.json")):
        assert normalize == Normalize.fit(VOLUMES, "ct")
        windows = unpickled("windows")[kind]
        assert_as_released(kind, Loader(VOLUMES, windows, 4, normalize=normalize))


def test_pickled_random_windows_keep_all_but_the_places_of_their_foreground():
    windows = unpickled("windows")["random"]
    batches = list(Loader(VOLUMES, windows, 4))
    starts = np.concatenate([batch["start"] for batch in batches])
    with np.load("released/batches.npz") as saved:
        has_moved = (starts != saved["random/start"]).any(axis=1)
    assert has_moved.sum() <= windows.foreground * windows.count < windows.count


def test_a_loaders_state():
    loader = Loader(CHIPS, RandomWindows(20, size=4), 4, shuffle=True)
    loader.load_state_dict(json.loads(Path("released/state.json").read_text()))
    assert_as_released("resumed", loader)


def test_the_seeds_of_transforms():
    class Held:
        def __init__(self):
            self.new, self.old = np.random.default_rng(), np.random.RandomState()

        def __call__(self, sample, rng):
            return {"drawn": np.array([self.new.random(), self.old.rand(), rng.random()])}

    generator = np.random.default_rng()
    windows = unpickled("windows")["listed"]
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
    store = chunkify.open("format2/volumes.zarr")
    ramp = np.arange(6 * 16 * 16).reshape(6, 16, 16)
    assert (store.classes, store.keypoints) == ({0: "0", 1: "organ", 2: "lesion"}, ("tip", "base"))
    [batch] = Loader(store, GridWindows(size="all"), 2, image_fill=-1, label_fill=9)
    np.testing.assert_array_equal(batch["image"][:, 0], [np.where(ramp, ramp, -1), ramp + 1])
    np.testing.assert_array_equal(batch["label"][:, 0], [ramp // 700, np.full(ramp.shape, 9)])
    assert batch["present"].tolist() == [[True, True], [True, False]]
    assert batch["keypoints"].tolist() == [[[1, 2, 3], [4, 5, 6]]] * 2
    assert cli("verify", store.path).exit_code == 0


def test_a_format_2_map_opens_whole(read_path):
    store = chunkify.open("format2/map.zarr")
    ramp = np.arange(16 * 16).reshape(16, 16)
    [batch] = Loader(store, GridWindows(size="all"), 1, normalize="zscore", image_fill=-1)
    red, soil = batch["image"][0]
    clear = ramp[1:]
    np.testing.assert_allclose(red[1:], (clear - clear.mean()) / clear.std(), atol=1e-5)
    np.testing.assert_array_equal(soil, np.where(ramp < 16, -1, ramp // 100 * 10 + 10))
    np.testing.assert_array_equal(batch["target"][0, 0], ramp / 4)
    assert (store["m"].crs.to_epsg(), cli("verify", store.path).exit_code) == (32633, 0)


def test_a_format_2_data_set_opens_whole():
    store = chunkify.open("format2/data_set.zarr")
    values = ramp(6, 16, 16)[:, 2:]
    np.testing.assert_array_equal(store["b"]["image"][...], [values + 2, values + 102])
    np.testing.assert_array_equal(store["b"]["label"][0], values // 400)
    assert store.regions == {"whole": (1, 2), "core": (2,)}
    assert store["b"]["label"].nodata == (3,)
    assert [list(val) for _, val in store.folds(by="fold")] == [["a"], ["b"]]


def test_format_2_predictions_open_whole(tmp_path):
    scan = chunkify.open("format2/like.zarr")["c"]["image"][0]
    classes = chunkify.open("format2/classes.zarr")
    np.testing.assert_array_equal(classes["c"]["prediction"][0], scan > 800)
    [path] = chunkify.export(classes, tmp_path / "c.nii.gz")
    exported = sitk.ReadImage(path)
    assert (exported.GetSize(), exported.GetSpacing()) == ((16, 16, 6), (2, 2, 2))

    [batch] = Loader("format2/scores.zarr", GridWindows(size="all"), image_fill=-1)
    values = ramp(16, 16)
    expected = np.where(values < 16, -1, 2 * values)
    np.testing.assert_allclose(batch["prediction"][0, 0], expected, rtol=1e-6)
    assert cli("verify", "format2/classes.zarr").exit_code == 0
    assert cli("verify", "format2/scores.zarr").exit_code == 0


FORMAT_2_COMMANDS = {
    "data_set": "sources/set/dataset.json --patch 8 --spacing median --crop nonzero "
    "--interpolation cubic",
    "like": "--image sources/new/{case}_{channel}.nii.gz --like data_set.zarr",
    "slices": "sources/slices.npy --patch 8 --case-axis 0",
    "scene": "--image sources/scene.tif --label sources/cover.tif --patch 8",
}


@pytest.mark.parametrize("name", FORMAT_2_COMMANDS)
def test_an_update_of_a_format_2_store_rewrites_no_case(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree("format2", tmp_path / "copy"))
    assert_update_rewrites_nothing(f"{name}.zarr", FORMAT_2_COMMANDS[name])


def assert_update_rewrites_nothing(store, arguments):
    if os.name == "nt":
        pytest.skip("the fixtures know their sources by POSIX paths")
    for path in Path("sources").rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))
    before = files_of(f"{store}/cases")
    assert cli("verify", store, "--sources").exit_code == 0
    result = cli("convert", *arguments.split(), "-o", store)
    assert "(0 converted" in result.output
    assert files_of(f"{store}/cases") == before
    assert cli("verify", store, "--sources").exit_code == 0


@pytest.mark.parametrize("name", ["parts", "percentile"])
def test_format_2_normalisers(name):
    store = chunkify.open("format2/data_set.zarr")
    kept = pickle.loads(Path("format2/saved/objects.pickle").read_bytes())
    options = {"augment": kept["steps"], "regions": store.regions}
    for normalize in (kept["normalisers"][name], Normalize.load(f"format2/saved/{name}.json")):
        loader = Loader(store, kept["windows"], 4, normalize=normalize, **options)
        assert_as_released(name, loader, "format2/saved")


def test_a_format_2_loaders_state():
    loader = Loader("format2/data_set.zarr", GridWindows(size=6), 4, shuffle=True)
    loader.load_state_dict(json.loads(Path("format2/saved/state.json").read_text()))
    assert_as_released("resumed", loader, "format2/saved")


def series_values(day):
    """A date of format3/series.zarr, in physical values."""
    values = ramp(16, 16) + 100.0 * day - day
    values[day] = np.nan
    return values


def test_a_format_3_series_opens_whole(read_path):
    store = chunkify.open("format3/series.zarr")
    [batch] = Loader(store, GridWindows(size="all"), 2, times=Times(3), image_fill=np.nan)
    padding = np.full((16, 16), np.nan)
    expected = [[series_values(day) for day in (1, 2, 3)], [series_values(2), padding, padding]]
    np.testing.assert_array_equal(batch["image"][:, 0], expected)
    assert batch["time"][0].astype("M8[s]").astype("M8[D]").astype(str).tolist() == [
        f"2023-01-0{day}" for day in (1, 2, 3)
    ]
    np.testing.assert_array_equal(batch["label"][:, 0], [ramp(16, 16) // 128 * 10 + 10] * 2)
    assert store["b"].transform.c - store["a"].transform.c == 160


def test_format_3_stacks_of_unequal_cases_open_whole(read_path):
    photos = chunkify.open("format3/photos.zarr")
    arrays = chunkify.open("format3/unequal.zarr")
    for n in range(32):
        shape = 8 + n % 5, 8 + n % 7
        np.testing.assert_array_equal(photos[str(n)]["image"][...], np.full((3, *shape), 8 * n))
        np.testing.assert_array_equal(arrays[str(n)]["image"][0], ramp(*shape) + n)


def test_format_3_volumes_and_scores_open_whole(read_path):
    scan = chunkify.open("format3/volumes.zarr")["scan"]
    np.testing.assert_allclose(scan["image"][0], ramp(6, 16, 16)[..., ::2] + 0.5, atol=0.5)
    assert scan.spacing == (3, 2, 2)
    scores = chunkify.open("format3/scores.zarr")["a"]["prediction"][0]
    np.testing.assert_allclose(scores, np.fmax(series_values(1), series_values(3)) / 2 - 50, 1e-5)


@pytest.mark.parametrize("name", ["series", "volumes", "photos", "unequal", "scores"])
def test_format_3_stores_are_sound(name):
    assert cli("verify", f"format3/{name}.zarr").exit_code == 0


FORMAT_3_SOURCES = {
    "series": "--image sources/series/{case}/{time}/red.tif --label sources/cover/*.tif "
    "--mask sources/series/{case}/{time}/clear.tif",
    "volumes": "--image sources/scans/{case}.nii.gz --label sources/scans/{case}_seg.nii.gz",
}


@pytest.mark.parametrize("name", FORMAT_3_SOURCES)
def test_an_update_of_a_format_3_store_rewrites_no_case(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree("format3", tmp_path / "copy"))
    assert_update_rewrites_nothing(f"{name}.zarr", FORMAT_3_SOURCES[name])


def test_a_format_3_loaders_state_normaliser_and_setup():
    store = chunkify.open("format3/series.zarr")
    normalize = Normalize.load("format3/saved/normalize.json")
    assert normalize.mean == pytest.approx(np.nanmean(list(map(series_values, (1, 2, 3, 2)))))
    loader = Loader(store, RandomWindows(12), 4, shuffle=True, times=Times(2), normalize=normalize)
    loader.load_state_dict(json.loads(Path("format3/saved/state.json").read_text()))
    assert_as_released("resumed", loader, "format3/saved")

    setup = chunkify.Setup.load("format3/saved/setup.json")
    case = next(chunkify.predictions(lambda x: x.max(axis=2), store, setup=setup))
    stored = chunkify.open("format3/scores.zarr")["a"]["prediction"][...]
    np.testing.assert_allclose(case["prediction"], stored, 1e-5)
