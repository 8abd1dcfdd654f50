"""A setup carries a training's preparation to new data. No test here needs torch."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import ROOT, cli, convert, noise, npy, only, pairs, python, tiff, volume

import chunkify
from chunkify import GridWindows, Loader, Normalize, RandomWindows, Setup, SourceError, UsageError
from chunkify import augment as A

REGIONS = {"whole": (1, 2, 4), "core": (2, 4), "enhancing": (4,)}


def classes(*shape, seed=0):
    return np.array([0, 1, 2, 4], "u1")[noise(*shape, seed=seed, high=5) - 1]


def found_by(model, store, **options):
    return chunkify.predict(model, store, "p.zarr", overwrite=True, quiet=True, **options)


@pytest.mark.parametrize("seed", range(24))
def test_a_model_that_gives_its_training_labels_predicts_the_stored_classes(seed):
    """The image is the label, so an ideal model is known for any options of the loader."""
    has_map, has_regions, as_2d, last, is_scaled = np.random.default_rng(seed).random(5) < 0.5
    label = classes(5, 12, 13, seed=seed)
    new = classes(7, 9, 20, seed=99)
    store = convert(image={"a": label.astype("f4")}, label={"a": label}, patch=(3, 8, 8))
    numbers = {0: 0, 1: 3, 2: 2, 4: 1} if has_map else {n: n for n in (0, 1, 2, 4)}
    regions = {name: [numbers[n] for n in members] for name, members in REGIONS.items()}
    options = {"as_2d": as_2d, "channels_last": last, "label_map": numbers if has_map else None}
    options |= {"regions": regions if has_regions else None}
    loader = Loader(
        store, RandomWindows(1), normalize=Normalize(5, 2) if is_scaled else None, **options
    )
    loader.setup.save("setup.json")

    def model(batch):
        image = np.moveaxis(batch, -1, 1) if last else batch
        values = np.rint(image * 2 + 5 if is_scaled else image)[:, 1 if as_2d else 0]
        mapped = np.vectorize(lambda n: numbers.get(n, 0))(values)
        meanings = regions.values() if has_regions else range(max(numbers.values()) + 1)
        scores = np.stack([np.isin(mapped, own) for own in meanings], -1 if last else 1)
        return scores * 2.0 - 1

    scans = chunkify.convert({"n": new.astype("f4")}, "new.zarr", like="setup.json", quiet=True)
    found = found_by(model, scans, setup="setup.json", classes=True)
    np.testing.assert_array_equal(only(found)["prediction"][0], new)
    [case] = chunkify.predictions(model, store, setup=loader.setup, classes=True)
    [whole] = Loader(store, GridWindows(size="all"), **options | {"as_2d": False})
    assert sorted(case) == ["case", "label", "prediction"]
    np.testing.assert_array_equal(case["label"], whole["label"][0])
    np.testing.assert_array_equal(case["prediction"], case["label"])


@pytest.mark.parametrize(
    ("trained", "other", "message"),
    [
        ({"spacing": 2.5}, {"spacing": 5}, "spacing of case 'a' is 5 x 5 x 5, and was 2.5"),
        ({}, {"spacing": 2}, "spacing of case 'a' is 2 x 2 x 2, and was 3 x 2 x 1"),
        ({}, {"orient": "RAS"}, "orientation of case 'a' is RAS, and was LPS"),
        ({"crop": "nonzero"}, {}, "crop= is none, and was nonzero"),
        ({"resize": 9}, {}, "resize= is none, and was 9"),
        ({"nodata": 0}, {}, "nodata= of image is none, and was 0"),
        ({"mask": "m.nrrd"}, {}, "0 masks, and the training had 1"),
        ({"spacing": 2, "interpolation": "cubic"}, {"spacing": 2}, "interpolation= of image"),
    ],
)
def test_a_store_that_was_prepared_otherwise_is_refused_by_name(trained, other, message):
    volume("a.nrrd", noise(10, 12, 14))
    volume("m.nrrd", noise(10, 12, 14))
    setup = Loader(convert("a.nrrd", **trained), RandomWindows(1)).setup
    with pytest.raises(UsageError, match=message):
        found_by(np.copy, convert("a.nrrd", "other.zarr", **other), setup=setup)
    advised = convert("a.nrrd", "new.zarr", None, like=setup, mask=trained.get("mask"))
    expected = only(chunkify.open("s.zarr"))["image"][...]
    np.testing.assert_allclose(
        only(found_by(np.copy, advised, setup=setup))["prediction"], expected, 1e-5
    )


def test_channels_must_match_but_an_images_name_need_not_and_an_argument_wins():
    values = {name: noise(9, 9, seed=seed) for seed, name in enumerate(("red", "nir"))}
    for name, array in values.items():
        tiff(f"a/{name}.tif", array)
    store = convert(image="s2=a/{channel}.tif", channels="red,nir")
    setup = Loader(store, RandomWindows(1), normalize={"red": "zscore", "nir": None}).setup
    with pytest.raises(UsageError, match="channels of image is nir, red, and was red, nir"):
        found_by(np.copy, convert(image="a/{channel}.tif", output="b.zarr"), setup=setup)
    new = convert(None, "c.zarr", None, image="a/{channel}.tif", like=setup)
    red, nir = only(found_by(np.copy, new, setup=setup))["prediction"][...]
    np.testing.assert_allclose(
        [red.mean(), red.std(), nir.mean()], [0, 1, values["nir"].mean()], 1e-5, 1e-5
    )
    raw = only(found_by(np.copy, new, setup=setup, normalize=Normalize()))["prediction"][0]
    np.testing.assert_allclose(raw, values["red"], 1e-5)


def test_a_setup_names_no_case_and_no_path():
    patterns = pairs(4)[1]
    rows = [
        f"c{n},c{n},Smith{n},/home/me/{n // 2}.txt,{('north', 'south')[n % 2]}" for n in range(4)
    ]
    Path("a.csv").write_text("\n".join(["case,copy,patient,report,site", *rows]))
    Loader(convert(**patterns, attrs="a.csv"), RandomWindows(1), normalize="ct").setup.save(
        "s.json"
    )
    text = Path("s.json").read_text()
    assert [word for word in ('"c1"', "Smith", "/", "zarr", "nrrd") if word in text] == []
    assert json.loads(text)["preparation"]["vocabularies"] == {"site": ["north", "south"]}
    assert len(text) < 5000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1]", "is no setup"),
        ('{"mean": [0]}', "is no setup"),
        ('{"chunkify_setup": 9}', "Upgrade"),
    ],
)
def test_another_file_is_no_setup(text, message):
    Path("s.json").write_text(text)
    with pytest.raises(SourceError, match=message):
        Setup.load("s.json")
    assert (
        message in cli("convert", npy("a.npy", noise(9)), "-o", "a.zarr", "--like", "s.json").stderr
    )


def test_the_first_released_setup_still_predicts():
    """tests/fixtures/README.md says what it holds."""
    setup = Setup.load(ROOT / "tests/fixtures/setup1.json")
    for channel in ("CT", "PET"):
        volume(f"new/{channel}.nrrd", np.full((4, 8, 8), 30, "i2"), spacing=(1, 1, 1))
    scans = convert(None, "new.zarr", None, image="new/{channel}.nrrd", like=setup)
    [batch] = Loader(scans, GridWindows(size=setup.size), **setup.loader_options(scans))
    assert batch["image"][0, :, 1, 0, 0].tolist() == [2, 0]
    found = found_by(lambda x: x * [[[[[1]]], [[[0]]]]] - 1, scans, setup=setup, classes=True)
    assert only(found)["prediction"].stats.classes == {1: 4 * 8 * 8}
    assert found.classes == {1: "left", 2: "right", 4: "tumour"}


def test_a_map_of_new_scenes_has_the_trainings_names_palette_and_a_nodata_value():
    def colours(file):
        file.write_colormap(1, {10: (0, 100, 0), 20: (255, 187, 34)})

    label = np.where(noise(16, 16) > 500, 20, 10).astype("u1")
    files = {
        "image": tiff("a.tif", label.astype("i2")),
        "label": tiff("l.tif", label, edit=colours),
    }
    store = convert(**files, classes="tree=10,shrub=20")
    Loader(store, RandomWindows(1), label_map={10: 0, 20: 1}).setup.save("setup.json")
    scene = np.where(np.tri(16, 16), label.astype("i2"), -1)
    for like, options in (
        ("setup.json", {"setup": "setup.json"}),
        ("s.zarr", {"label_map": {10: 0, 20: 1}}),
    ):
        new = convert(tiff("b.tif", scene, nodata=-1), "new.zarr", None, like=like, overwrite=True)
        found = found_by(lambda x: np.hstack([15 - x, x - 15]), new, classes=True, **options)
        with rasterio.open(*chunkify.export(found, "map.tif", overwrite=True)) as file:
            np.testing.assert_array_equal(file.read(1), np.where(scene < 0, file.nodata, label))
            assert (file.tags(1)["CLASS_20"], file.colormap(1)[20][:3]) == ("shrub", (255, 187, 34))


def test_the_classes_of_points_keep_their_names():
    store = convert(tiff("a.tif", noise(9, 9)), patch=3)
    points = chunkify.PointWindows(row=[1, 5], col=[1, 5], target=["oak", "ash"])
    found = found_by(
        lambda x: x[:, 0, 0, :2], store, setup=Loader(store, points).setup, classes=True
    )
    assert found.classes == {0: "ash", 1: "oak"}


@pytest.mark.parametrize("regions", [None, {"left": 1, "any": (1, 2), "right": 2}])
def test_a_mirror_exchanges_the_classes_that_training_exchanged(regions):
    image = np.zeros((16, 8), "f4")
    image[1:5, 2:6] = image[11:15, 2:6] = 1
    is_right = np.arange(16)[:, None] > 7
    label = (image * (1 + is_right)).astype("u1")
    store = convert(image={"a": image}, label={"a": label}, patch="all")
    setup = Loader(store, GridWindows(), augment=[A.Flip(0, swap=[(1, 2)])], regions=regions).setup

    def model(x):
        left, right = x * ~is_right, x * is_right
        return np.hstack([left, x, right] if regions else [1 - x, left, right]) * 2 - 1

    found = found_by(model, store, setup=setup, classes=True, mirror=True)
    np.testing.assert_array_equal(only(found)["prediction"][0], label)


def test_predictions_cover_each_case_once_over_the_ranks_and_write_nothing():
    images = {f"c{n}": noise(6 + n, 9, 11 - n, dtype="f4", seed=n) for n in range(5)}
    store = convert(image=images, target={name: 2 * image for name, image in images.items()})
    before = sorted(Path().rglob("*"))
    for size in (None, "all"):
        shares = [
            chunkify.predictions(np.negative, store, size=size, rank=n, world_size=2)
            for n in (0, 1)
        ]
        cases = [case for share in shares for case in share]
        assert sorted(case["case"] for case in cases) == list(images)
        for case in cases:
            np.testing.assert_allclose(case["prediction"][0], -images[case["case"]], 1e-5)
            np.testing.assert_array_equal(case["target"][0], 2 * images[case["case"]])
    assert sorted(Path().rglob("*")) == before


def test_predictions_of_a_view_of_blocks_ignore_the_other_sides_labels():
    label = classes(48, 48)
    store = convert(image=tiff("a.tif", label.astype("f4")), label=tiff("l.tif", label))
    sides = [next(chunkify.predictions(np.copy, side)) for side in store.split(0.5, 0.5, blocks=16)]
    first, second = (case["label"][0] != 255 for case in sides)
    np.testing.assert_array_equal(first, ~second)
    np.testing.assert_allclose(sides[0]["prediction"][0][first], label[first], 1e-5)


def test_whole_cases_of_any_shape_load_one_at_a_time():
    images = {f"c{n}": noise(5 + n, 9, 11 - n, seed=n) for n in range(3)}
    store = convert(image=images, label={name: image % 3 for name, image in images.items()})
    for batch in Loader(
        store, GridWindows(size="all"), regions={"any": (1, 2)}, channels_last=True
    ):
        image = images.pop(*batch["case"])
        np.testing.assert_array_equal(batch["image"][0, ..., 0], image)
        np.testing.assert_array_equal(batch["label"][0, ..., 0], image % 3 > 0)
    assert not images
    with pytest.raises(UsageError, match="batch_size=1"):
        Loader(store, GridWindows(size="all"), 2)


def test_each_channel_takes_its_own_normalisation_and_an_empty_one_stays_empty():
    for case, pet in (("a", noise(9, 9, seed=1)), ("b", np.full((9, 9), -1, "i2"))):
        tiff(f"{case}/CT.tif", noise(9, 9), nodata=-1)
        tiff(f"{case}/PET.tif", pet, nodata=-1)
    store = convert(image="{case}/{channel}.tif", patch=9)
    Normalize.fit(store, {"CT": Normalize(100, 10), "PET": "case"}).save("n.json")
    ct, pet = next(iter(Loader(store, GridWindows(), normalize=Normalize.load("n.json"))))["image"][
        0
    ]
    np.testing.assert_allclose(ct, (noise(9, 9) - 100) / 10, 1e-6)
    np.testing.assert_allclose([pet.mean(), pet.std()], [0, 1], atol=1e-6)
    with pytest.raises(UsageError, match="no entry for 'PET'"):
        Loader(store, GridWindows(), normalize={"CT": "zscore"})
    batch = next(iter(Loader(store, GridWindows(), normalize=Normalize.fit(store.select("b")))))
    assert batch["image"][0].any(axis=(1, 2)).tolist() == [True, False]


def test_a_numpy_function_is_predicted_without_importing_torch():
    convert(npy("a.npy", noise(9, 9)))
    python(
        "-c",
        "import sys, chunkify; chunkify.predict(abs, 's.zarr', 'p.zarr', activation='sigmoid'); "
        "assert 'torch' not in sys.modules",
    )


def test_mirroring_keeps_to_the_axes_that_training_flipped():
    store = convert({"a": noise(8, 8, dtype="f4")})
    setup = Loader(store, GridWindows(), augment=[A.Flip(0)]).setup
    rows, columns = np.indices((8, 8), "f4")
    model = lambda x: x * 0 + 100 * rows + columns  # noqa: E731
    [case] = chunkify.predictions(model, store, setup=setup, mirror=True)
    np.testing.assert_allclose(case["prediction"][0], 350 + columns, 1e-5)


def test_a_maps_label_is_ignored_where_nothing_was_predicted():
    clear = np.tri(16, dtype="u1")
    files = {"image": noise(16, 16), "label": np.ones((16, 16), "u1"), "mask": clear}
    store = convert(**{role: tiff(f"{role}.tif", array) for role, array in files.items()})
    [case] = chunkify.predictions(lambda x: np.hstack([-x, x]), store, classes=True)
    np.testing.assert_array_equal(case["prediction"][0], clear)
    ignored = Loader(store, GridWindows()).ignore_index
    np.testing.assert_array_equal(case["label"][0], np.where(clear, 1, ignored))
