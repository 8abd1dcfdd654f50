"""An option is settled once: as a flag, in a recipe, in Python, repeated, or taken by --like."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    UTM,
    cli,
    convert,
    files_of,
    noise,
    npy,
    only,
    picture,
    tiff,
    volume,
    whole_batch,
)
from rasterio import Affine

import chunkify
from chunkify.errors import SourceError, UsageError

CHOICES = {
    "nodata": [7, [7, 8]],
    "dtype": ["float32", "int32"],
    "spacing": [1.5, "median", [4, 2, 0.8]],
    "interpolation": ["cubic", "nearest", "area", ["image:cubic", "label:linear"]],
    "crop": ["nonzero", "1:9,:,2:"],
    "orient": ["RAS", "SPL"],
    "channels": [["b", "a"], ["b"]],
    "classes": [["organ=1", "lesion=2"]],
    "categorical": ["b"],
}
PATTERNS = {"image": "in/{case}_{channel}.nrrd", "label": "labels/{case}.nrrd"}


def crossed(seed):
    """Write two scans, and draw about half of the options."""
    for n in range(2):
        for channel in "ab":
            image = noise(10, 12, 14, seed=n + ord(channel), high=40)
            image[:, :2] = 0
            volume(f"in/c{n}_{channel}.nrrd", image, spacing=(1, 1 + n / 2, 2))
        label = np.zeros((10, 12, 14), "u1")
        label[2:8, 4:10, 3:9], label[4:7, 5:9, 4:8] = 1, 2
        volume(f"labels/c{n}.nrrd", label, spacing=(1, 1 + n / 2, 2))
    draw = random.Random(seed)
    options = {key: draw.choice(values) for key, values in CHOICES.items() if draw.random() < 0.5}
    return {"spacing": 1.25} | options


def cases_of(store, **options):
    return list(chunkify.Loader(store, chunkify.GridWindows(size=12), valid=True, **options))


@pytest.mark.parametrize("seed", range(12))
def test_like_reproduces_the_batches_however_long_the_chain(seed):
    first = convert(output="0.zarr", **PATTERNS, **crossed(seed))
    normalize = chunkify.Normalize.fit(first)
    for n in (1, 2, 3):
        later = convert(output=f"{n}.zarr", patch=None, like=f"{n - 1}.zarr", **PATTERNS)
        assert (later.classes, later.patch) == (first.classes, first.patch)
        np.testing.assert_equal(
            cases_of(later, normalize=normalize), cases_of(first, normalize=normalize)
        )


@pytest.mark.parametrize("seed", range(8))
def test_flags_a_recipe_and_python_give_the_same_store(seed):
    options = PATTERNS | crossed(seed) | {"patch": 8, "output": "s.zarr"}
    flags = []
    for key, value in options.items():
        values = value if isinstance(value, list) else [value]
        repeats = [",".join(map(str, values))] if key == "spacing" else values
        flags += [word for text in repeats for word in (f"--{key}", text)]
    Path("r.toml").write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in options.items()))
    convert(**options)
    expected = files_of("s.zarr")
    for arguments in (flags, ["--config", "r.toml"]):
        shutil.rmtree("s.zarr")
        assert cli("convert", *arguments).exit_code == 0
        assert files_of("s.zarr") == expected


@pytest.mark.parametrize("kind", ["volume", "raster"])
@pytest.mark.parametrize("spacing", [0.7, 1, 1.6])
def test_the_interpolation_never_changes_what_is_valid(kind, spacing):
    wide, narrow = noise(8, 16, 16), noise(8, 16, 8)
    wide[:, 4:8, 4:8] = -1
    if kind == "volume":
        files = {"a": volume("a.nrrd", wide), "b": volume("b.nrrd", narrow)}
    else:
        files = {"a": tiff("a.tif", wide[0]), "b": tiff("b.tif", narrow[0])}
        spacing = spacing * 10
    found = []
    for method in ("linear", "nearest", "cubic", "area"):
        options = {"nodata": -1, "align": True, "spacing": spacing, "interpolation": method}
        store = convert(image=files, output=f"{method}.zarr", **options)
        found.append([whole_batch(store, fields=[name])["valid"] for name in files])
    assert all(0 < valid.mean() < 1 for valid in found[0])
    for other in found[1:]:
        np.testing.assert_array_equal(other, found[0])


def flat(value, dtype="u2"):
    return np.full((16, 16), value, dtype)


def converted(line):
    done = cli("convert", *line.split())
    assert done.exit_code == 0, done.output
    return chunkify.open("s.zarr")


def test_repeated_masks_tables_and_nodata_add_up():
    image = flat(100)
    clear = flat(1, "u1")
    area = flat(1, "u1")
    image[-1], image[-2], clear[:4], area[:, :6] = 1, 2, 0, 0
    for name, values in {"a": image, "clear": clear, "area": area}.items():
        tiff(f"{name}.tif", values)
    Path("x.csv").write_text("case,wind\na,5\n")
    Path("y.csv").write_text("case,storm\na,x\n")
    store = converted(
        "-o s.zarr --patch 8 --image a.tif --mask clear.tif --mask area.tif --nodata 1 --nodata 2 "
        "--attrs x.csv --attrs y.csv"
    )
    assert store["a"]["image"].stats.count[0] == 10 * 10
    assert store["a"].attrs == {"wind": 5, "storm": "x"}


def test_a_repeat_that_cannot_add_up_is_refused():
    npy("a.npy", flat(1))
    done = cli("convert", "a.npy", "-o", "s.zarr", "--patch", 8, "--patch", 4)
    assert done.exit_code != 0
    assert "--patch" in done.output
    assert converted("a.npy -o s.zarr --patch 8 --patch 8").patch == (8, 8)


def test_like_asks_for_the_mask():
    convert(image=tiff("a.tif", flat(9)), mask=tiff("clear.tif", flat(1, "u1")))
    with pytest.raises(UsageError, match="accept='no-mask'"):
        convert("a.tif", "new.zarr", like="s.zarr")
    assert list(convert("a.tif", "new.zarr", like="s.zarr", accept="no-mask")) == ["a"]


def test_like_matches_a_patterns_channels_to_a_manifests_columns():
    for value, band in enumerate(("B02", "B03")):
        tiff(f"chips/a/{band}.tif", flat(value))
    Path("m.csv").write_text("case,B03_path,B02_path\na,chips/a/B03.tif,chips/a/B02.tif\n")
    train = convert(manifest="m.csv", image="B03_path,B02_path")
    test = convert(image="chips/{case}/{channel}.tif", output="new.zarr", like="s.zarr")
    assert only(test)["image"].channels == only(train)["image"].channels
    assert only(test)["image"][:, 0, 0].tolist() == [1, 0]


def data_set(folder, case, labels):
    for value in range(2):
        volume(f"{folder}/imagesTr/{case}_000{value}.nrrd", np.full((8, 8, 8), value, "i2"))
        volume(f"{folder}/imagesTs/new_000{value}.nrrd", np.full((8, 8, 8), value, "i2"))
    volume(f"{folder}/labelsTr/{case}.nrrd", np.ones((8, 8, 8), "u1"))
    described = {"channel_names": {"0": "T2", "1": "T1"}, "labels": labels, "file_ending": ".nrrd"}
    Path(folder, "dataset.json").write_text(json.dumps(described))
    return f"{folder}/dataset.json"


def test_a_data_sets_test_images_get_its_channels():
    convert(data_set("A", "a", {"background": 0, "organ": 1}))
    new = only(convert(image="A/imagesTs/{case}_{channel}.nrrd", output="n.zarr", like="s.zarr"))
    assert (new["image"].channels, new["image"][:, 0, 0, 0].tolist()) == (("T2", "T1"), [0, 1])


def test_a_second_data_set_renames_no_class():
    convert(data_set("A", "a", {"background": 0, "organ": 1}))
    with pytest.raises(SourceError, match="cyst is 1"):
        convert(data_set("B", "b", {"background": 0, "cyst": 1}))
    store = convert(data_set("C", "c", {"background": 0, "organ": 1, "cyst": 2}))
    assert store.classes == {0: "background", 1: "organ", 2: "cyst"}


def test_an_update_needs_no_options_and_renames_no_case():
    options = {"image": "in/{attr:tile}/{case}.tif"}
    tiff("in/A/may.tif", flat(1))
    convert(**options, dtype="float32")
    tiff("in/B/may.tif", flat(2))
    store = convert(**options, patch=None)
    assert list(store) == ["may", "B/may"]
    assert store["B/may"]["image"].dtype == "float32"


def test_a_pattern_leaves_the_archive_beside_its_folder_alone():
    tiff("d/austria/a.tif", flat(1))
    shutil.make_archive("d/austria", "zip", "d/austria")
    assert len(convert(image="d/{attr:country}/{case}.tif")) == 1


def test_keypoints_take_the_pattern_of_their_images():
    for x, folder in enumerate("AB"):
        picture(f"db/{folder}/a.png", flat(9, "u1"))
        Path(f"db/{folder}/a.csv").write_text(f"x,y\n{x},5\n")
    store = convert(image="db/{attr:set}/{case}.png", keypoints="db/{attr:set}/{case}.csv")
    assert whole_batch(store)["keypoints"].tolist() == [[[5, 0]], [[5, 1]]]


def test_a_label_has_a_channel_axis_or_a_chosen_band():
    label = noise(2, 8, 8, high=5)
    store = convert(image={"a": label}, label={"a": label[:1]}, channel_axis=0)
    np.testing.assert_array_equal(store["a"]["label"][...], label[:1])
    path = tiff("a.tif", label)
    store = convert(image=path, label=tiff("b.tif", label), output="b.zarr", channels="label:band2")
    np.testing.assert_array_equal(only(store)["label"][0], label[1])


def test_the_finest_band_is_not_resampled():
    pan = noise(31, 31)
    tiff("l/B2.tif", noise(16, 16))
    tiff("l/B8.tif", pan, UTM * Affine.translation(0.25, 0.25) * Affine.scale(0.5))
    case = only(convert(image="l/{channel}.tif", spacing="finest"))
    column, row = (round(n) for n in ~case.transform * (UTM * (0.25, 0.25)))
    np.testing.assert_array_equal(case["image"][1][row : row + 31, column : column + 31], pan)


def test_blended_zeros_are_not_counted_as_data():
    brain = np.pad(noise(8, 8, 8), 4)
    options = {"voxel_size": 0.74, "spacing": 1}
    with pytest.raises(UsageError, match="nodata=0"):
        chunkify.Normalize.fit(convert({"a": brain}, **options), nonzero=True)
    store = convert({"a": brain + (brain > 0) * 5000}, "b.zarr", nodata=0, **options)
    assert chunkify.Normalize.fit(store, nonzero=True).mean[0] > 5000
