"""Outputs that are easy to misplace or to misread, and resumes that must notice a change."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import convert, itk_affine, noise, npy, only, volume

import chunkify
from chunkify import UsageError


def run(model, store, **options):
    found = chunkify.predict(model, store, "p.zarr", overwrite=True, quiet=True, **options)
    return next(iter(found.values()))["prediction"][...]


@pytest.mark.parametrize(
    ("size", "coarser"),
    [
        (65, lambda x: x[..., ::8, ::8]),
        (32, lambda x: x.reshape(-1, 1, 8, 4, 8, 4).mean((3, 5))),
        (30, lambda x: x.reshape(-1, 1, 15, 2, 30).mean(3)),
    ],
)
def test_a_coarser_output_is_enlarged_only_when_that_is_said(size, coarser):
    ramp = np.add.outer(np.arange(100.0), np.arange(90.0)).astype("f4")
    store = convert({"a": ramp}, patch=size)
    with pytest.raises(UsageError, match="covers='window'"):
        run(coarser, store)
    found = run(coarser, store, covers="window", mirror=size == 32)[0]
    np.testing.assert_allclose(found[2:-2, 2:-2], ramp[2:-2, 2:-2], atol=0.1)


def test_a_middle_that_cannot_be_seen_to_be_one_can_be_declared():
    store = convert({"a": noise(8, 8)})

    def model(x):
        return x[..., 2:6, 2:6] * np.arange(4.0) ** 4

    with pytest.raises(UsageError, match="covers='middle'"):
        run(model, store)
    assert run(model, store, covers="middle", overlap=0)[0, 0, 1] == noise(8, 8)[0, 1]


@pytest.mark.parametrize(
    "options", [{"classes": True}, {"threshold": 0, "regions": {"a": 1, "b": 2}}]
)
def test_scores_that_are_no_numbers_are_refused_unless_there_is_no_data(options):
    image = noise(16, 16, dtype="f4")
    image[:5] = np.nan
    store = convert({"a": image})
    assert run(lambda x: np.hstack([-x, x]), store, image_fill=np.nan, **options)[0, 5:].all()

    def broken(x):
        return np.hstack([x, np.where(x == image[9, 9], np.nan, x)])

    with pytest.raises(UsageError, match="NaN in case 'a'"):
        run(broken, store, **options)
    with pytest.raises(UsageError, match="NaN in case 'a'"):
        list(chunkify.predictions(broken, store, **options))


def test_as_many_classes_as_slices_a_dict_and_an_even_window():
    image = noise(7, 12, 12, dtype="f4")
    store = convert({"a": image}, patch=(3, 8, 8))
    found = run(lambda x: {"aux": 0, "out": x}, store, as_2d=True)
    np.testing.assert_allclose(found[:, 3], image[2:5], 1e-5)
    np.testing.assert_array_equal(
        run(lambda x: {"y": x[:, :, 1, 4, 4]}, store, mirror=True)[0], image
    )
    with pytest.raises(UsageError, match="a dict of a, b"):
        run(lambda x: {"a": x, "b": x}, store)


@pytest.mark.parametrize("overlap", [0, 0.5])
def test_voxels_without_data_have_no_weight_on_the_source_grid(overlap):
    image = np.ones((16, 16, 16), "f4")
    image[..., :6] = 0
    store = convert(volume("a.nrrd", image, spacing=(1, 1, 1)), patch=2, nodata=0, spacing=2)
    found = run(lambda x: 9 - 8 * x, store, overlap=overlap, grid="source")
    np.testing.assert_allclose(found[..., 6:], 1, 1e-5)


@pytest.mark.parametrize("spacing", [1.7, 2, 3.3])
@pytest.mark.parametrize("grid", ["source", "store"])
def test_an_export_fills_a_nonzero_crop_and_nothing_else(spacing, grid):
    inside = np.pad(np.ones((11, 14, 16), "u1"), 6)
    files = {name: volume(f"{name}.nrrd", inside, spacing=(1, 1, 1)) for name in ("image", "label")}
    store = convert(**files, crop="nonzero", spacing=spacing, orient="RAS")
    np.testing.assert_array_equal(np.load(*chunkify.export(store, "l.npy", field="label")), inside)
    run(np.ones_like, store, threshold=0.5, grid=grid)
    np.testing.assert_array_equal(np.load(*chunkify.export("p.zarr", "p.npy")), inside)


@pytest.mark.parametrize(
    ("order", "painted"), [([1, 2, 3], [0, 1, 2, 3]), ([2, 1, 7], [0, 2, 1, 7])]
)
def test_a_data_sets_regions_are_found_and_painted_in_its_order(order, painted):
    label = (noise(8, 8, 8, high=5) - 1).astype("u1")
    volume("set/imagesTr/a_0000.nrrd", label.astype("f4"))
    volume("set/labelsTr/a.nrrd", label)
    regions = {"whole": [1, 2, 3], "core": [2, 3], "enhancing": [3]}
    described = {"channel_names": {"0": "T1"}, "labels": {"background": 0} | regions}
    described |= {"file_ending": ".nrrd", "regions_class_order": order}
    Path("set/dataset.json").write_text(json.dumps(described))
    convert("set/dataset.json")
    new = convert("set/imagesTr", "new.zarr", None, like="s.zarr")
    found = run(lambda x: np.hstack([x - n for n in (0.5, 1.5, 2.5)]), new, classes=True)
    np.testing.assert_array_equal(found[0], np.take(painted, label))


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, given):
        return (
            given | {"image": given["image"] * self.factor}
            if isinstance(given, dict)
            else given * self.factor
        )


@pytest.mark.parametrize("part", [None, (1, 2)])
@pytest.mark.parametrize("changed", ["model", "transform", "activation"])
def test_a_resume_notices_what_no_digest_sees(changed, part):
    image = noise(64, 9, dtype="f4")
    image[:20] = 0
    options = {"model": np.copy, "store": convert({"a": image}), "output": "p.zarr", "resume": "v1"}
    chunkify.predict(**options | {changed: Scale(1)}, part=part)
    with pytest.raises(UsageError, match="another model or other settings"):
        chunkify.predict(**options | {changed: Scale(2)})
    found = chunkify.predict(**options | {changed: Scale(2)}, overwrite=True)
    np.testing.assert_allclose(only(found)["prediction"][0], 2 * image, 1e-5)


def test_a_resume_allows_for_rounding_and_chance_and_mends_a_lost_shard():
    store = convert({"a": noise(64, 9, dtype="f4")})
    rng = np.random.default_rng(0)
    first = only(chunkify.predict(Scale(1), store, "p.zarr", resume="v1"))["prediction"][...]
    next(Path("p.zarr").rglob("c.*")).unlink()
    with pytest.raises(chunkify.DamagedStoreError, match="Predict again"):
        only(chunkify.open("p.zarr"))["prediction"][...]
    mended = only(chunkify.predict(Scale(1.0001), store, "p.zarr", resume="v1"))["prediction"][...]
    assert 0 < (mended != first).mean() < 1
    for part in ((1, 2), None):
        found = chunkify.predict(
            lambda x: rng.random(x.shape), store, "q.zarr", resume="v1", part=part
        )
    assert list(found) == ["a"]


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
@pytest.mark.parametrize("channels", [1, 2])
def test_metaimage_and_tiff_stacks_open_in_other_readers(dtype, channels):
    values = noise(5, 6, 7, channels, dtype=dtype, high=200)
    turn = [[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]]
    source = volume("a.nrrd", values.squeeze(), direction=turn, vector=channels > 1)
    store = convert(source)
    found = sitk.ReadImage(*chunkify.export(store, "a.mha"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(found), values.squeeze(), strict=True)
    np.testing.assert_allclose(itk_affine(found), itk_affine(sitk.ReadImage(source)), atol=1e-9)
    [stack] = chunkify.export(store, "a.tif")
    np.testing.assert_array_equal(tifffile.imread(stack), np.moveaxis(values, 3, 1).squeeze())
    assert only(convert(stack, "t.zarr")).spacing == pytest.approx((3, 2, 1))


def test_regions_go_to_the_label_that_the_label_map_names():
    labels = {name: noise(8, 8, dtype="u1", seed=len(name), high=4) for name in ("organ", "tumour")}
    files = [f"{name}={npy(f'{name}/a.npy', label)}" for name, label in labels.items()]
    store = convert(image=npy("a.npy", noise(8, 8)), label=files)
    options = {"label_map": {"tumour": {3: 2}}, "regions": {"whole": (1, 2), "core": (2,)}}
    [case] = chunkify.predictions(lambda x: np.hstack([x, x]), store, threshold=0.5, **options)
    np.testing.assert_array_equal(case["organ"], [labels["organ"]])
    np.testing.assert_array_equal(case["tumour"], [labels["tumour"] > 0, labels["tumour"] > 1])
