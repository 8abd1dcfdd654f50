"""nnU-Net and Decathlon data sets, and the options that prepare volumes as they do."""

import json
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import cli, convert, itk_affine, noise, npy, only, pairs, tiff, volume
from scipy import ndimage

import chunkify
from chunkify import ChunkifyWarning, GridWindows, Loader, SourceError, UsageError


def format_of(path="s.zarr"):
    return json.loads(Path(path, "zarr.json").read_text())["attributes"]["chunkify"]["format"]


def first(store, **options):
    return next(iter(Loader(store, GridWindows(), 99, **options)))


@pytest.fixture
def nnunet():
    folder = "nnUNet_raw/Dataset001_A"
    label = noise(6, 8, 8, dtype="u1", high=6) - 1
    for n in range(4):
        for channel in range(2):
            volume(f"{folder}/imagesTr/a_{n}_{channel:04}.nii.gz", noise(6, 8, 8, seed=channel))
        volume(f"{folder}/labelsTr/a_{n}.nii.gz", label)
    described = {
        "channel_names": {"1": "T2", "0": "T1"},
        "labels": {
            "background": 0,
            "whole": [1, 2, 3],
            "core": [2, 3],
            "enhancing": 3,
            "ignore": 4,
        },
        **{"regions_class_order": [1, 2, 3], "numTraining": 4, "file_ending": ".nii.gz"},
    }
    Path(folder, "dataset.json").write_text(json.dumps(described))
    os.makedirs("nnUNet_preprocessed/Dataset001_A")
    splits = [{"val": ["a_3", "a_0"]}, {"val": ["a_1", "a_2"]}]
    Path("nnUNet_preprocessed/Dataset001_A/splits_final.json").write_text(json.dumps(splits))
    return folder, label


def test_an_nnunet_data_set(nnunet):
    folder, label = nnunet
    with pytest.raises(UsageError, match=r"Give .*dataset\.json in its place"):
        convert(folder)
    store = convert(f"{folder}/dataset.json", patch=(6, 8, 8))
    assert store["a_1"]["image"].channels == ("T1", "T2")
    np.testing.assert_array_equal(store["a_1"]["image"][1], noise(6, 8, 8, seed=1))
    assert store.classes == {0: "background", 1: "1", 2: "2", 3: "enhancing"}
    assert [list(val) for _, val in store.folds(by="fold")] == [["a_0", "a_3"], ["a_1", "a_2"]]
    regions = np.stack([np.isin(label, members) for members in ((1, 2, 3), (2, 3), 3)])
    batch = first(store, regions=store.regions, label_fill=255)
    np.testing.assert_array_equal(batch["label"][0], np.where(label == 4, 255, regions))
    assert cli("verify", "s.zarr", "--sources").exit_code == 0 and format_of() == 3
    assert only(convert(f"{folder}/dataset.json", "t.zarr", channels="T2").select("a_0"))[
        "image"
    ].channels == ("T2",)
    os.remove(f"{folder}/imagesTr/a_2_0001.nii.gz")
    with pytest.raises(SourceError, match=r"a_2_0001\.nii\.gz does not exist"):
        convert(f"{folder}/dataset.json", "u.zarr")


@pytest.mark.parametrize(
    "splits",
    [
        [("a_2", "a_0 a_1"), ("a_0", "a_2 a_3")],
        [("a_0 a_1 a_2", "a_3")],
        [("a_0 a_1", "a_2 a_3"), ("a_0 a_2", "a_1 a_3"), ("a_1 a_2 a_3", "a_0")],
    ],
    ids=["cases left out", "one split", "validated twice"],
)
def test_folds_are_exactly_nnunets_splits_also_after_they_change(nnunet, splits):
    path = Path("nnUNet_preprocessed/Dataset001_A/splits_final.json")
    regular = [("a_1 a_2", "a_0 a_3"), ("a_0 a_3", "a_1 a_2")]
    for given in (regular, splits, regular):
        listed = [{"train": train.split(), "val": val.split()} for train, val in given]
        path.write_text(json.dumps(listed))
        folds = convert(f"{nnunet[0]}/dataset.json").folds(by="fold")
        assert [{"train": list(train), "val": list(val)} for train, val in folds] == listed


def test_a_decathlon_data_set_in_parts():
    values = noise(5, 6, 7, 2)
    training = []
    for name in ("BRATS_001", "BRATS_002"):
        training.append(
            {"image": f"./imagesTr/{name}.nii.gz", "label": f"./labelsTr/{name}.nii.gz"}
        )
        for path, array in zip(training[-1].values(), (values, values[..., 0] % 2), strict=True):
            Path(path).parent.mkdir(exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)
    described = {"modality": {"0": "CT", "1": "CT"}, "labels": {"0": "background", "1": "edema"}}
    Path("dataset.json").write_text(json.dumps(described | {"training": training}))
    command = cli("convert", "dataset.json", "-o", "s.zarr", "--patch", 4, "--part", "1/2").stdout
    assert cli(*command.splitlines()[-1].split()[1:]).exit_code == 0
    store = chunkify.open("s.zarr")
    assert (store.classes[1], store["BRATS_002"]["image"].channels) == ("edema", ("CT_0", "CT_1"))
    np.testing.assert_array_equal(store["BRATS_001"]["image"][...], values.T)


@pytest.mark.parametrize("text", ["[]", "{}", '{"labels": 1, "modality": {"0": "CT"}}', "{", ""])
def test_another_json_file_is_called_that(text):
    Path("dataset.json").write_text(text)
    with pytest.raises(SourceError, match=r"dataset\.json is no"):
        convert("dataset.json")


def test_an_update_refuses_a_new_option():
    convert(**pairs(1)[1])
    with pytest.raises(UsageError, match="nodata= was not given and is 2"):
        convert(nodata="label:2", **pairs(1)[1])


def test_names_for_numbers_and_a_class_to_ignore():
    arrays, patterns = pairs(1)
    store = convert(classes={"air": 0, "liver": 1}, nodata={"label": 2}, patch="all", **patterns)
    assert store.classes == {0: "air", 1: "liver"}
    expected = np.where(arrays["c0"][1] == 2, 255, arrays["c0"][1])
    np.testing.assert_array_equal(first(store, label_fill=255)["label"][0, 0], expected)
    with pytest.raises(UsageError, match="Did you mean 'label'"):
        convert(output="t.zarr", nodata="lable:2", **patterns)


def test_nodata_adds_to_what_a_file_declares():
    values = np.array([[0, 5, 7, 9]], "u1")
    store = convert(tiff("a.tif", values, nodata=5), nodata=0, patch="all")
    assert first(store, valid=True)["valid"].ravel().tolist() == [False, False, True, True]
    assert only(store)["image"].stats.mean[0] == 8


@pytest.mark.parametrize(
    ("values", "dtype", "fits"),
    [
        (np.array([1.0, 255.0]), "uint8", True),
        (np.array([1 / 3, 2.0]), np.float32, True),
        (np.array([1.5, 2.0]), "int16", False),
        (np.array([np.nan, 2.0]), "int16", False),
        (np.array([-1, 2], "i2"), "uint16", False),
        (np.array([1e6, 2.0]), "float16", False),
        (np.array([2**24 + 1, 2], "i4"), "float32", False),
    ],
)
def test_a_type_must_hold_the_values(values, dtype, fits):
    if fits:
        stored = only(convert(npy("a.npy", values), dtype=dtype))["image"][0]
        np.testing.assert_array_equal(stored, values.astype(dtype), strict=True)
    else:
        with pytest.raises(SourceError, match=r"at \(0,\).*wider dtype="):
            convert(npy("a.npy", values), dtype=dtype)


def test_optional_fields_and_classes_are_nodata_and_not_present():
    for case in "abc":
        volume(f"{case}/ct.nrrd", noise(4, 4, 4))
    volume("b/pet.nrrd", noise(4, 4, 4, dtype="f4"))
    for at, path in enumerate(("a/liver", "b/liver", "b/tumour")):
        volume(f"{path}_mask.nrrd", (np.indices((4, 4, 4))[0] == at).astype("u1"))
    options = {
        "image": {"ct": "{case}/ct.nrrd", "pet": "{case}/pet.nrrd"},
        "label": "{case}/{class}_mask.nrrd",
    }
    with pytest.raises(SourceError, match="optional='pet'"):
        convert(**options)
    loader = Loader(
        convert(optional="pet,label", patch=4, **options),
        GridWindows(),
        3,
        normalize="case",
        label_fill=9,
    )
    [batch] = loader
    assert loader.vocabulary["present"] == ["ct", "pet", "label", "label:liver", "label:tumour"]
    assert batch["present"].astype(int).tolist() == [
        [1, 0, 1, 1, 0],
        [1, 1, 1, 1, 1],
        [1, 0, 0, 0, 0],
    ]
    assert not batch["pet"][[0, 2]].any() and batch["pet"][1].std() == pytest.approx(1, 1e-3)
    assert (batch["label"][2] == 9).all() and cli("verify", "s.zarr", "--sources").exit_code == 0


def test_an_optional_column_of_a_manifest():
    pairs(2)
    Path("m.csv").write_text("scan,mask\nimages/c0.nrrd,\nimages/c1.nrrd,masks/c1_seg.nrrd\n")
    store = convert(manifest="m.csv", image="scan", label="mask", optional="label", patch="all")
    assert first(store, label_fill=255)["present"].tolist() == [[True, False], [True, True]]


def test_a_crop_to_the_data_is_undone_on_export():
    image, label = np.zeros((2, 10, 12, 14), "i2")
    image[2:7, 3:9, 4:5], image[8, 3, 11], label[3, 4, 5] = 5, -1, 1
    options = {
        "image": volume("a.nrrd", image),
        "label": volume("b.nrrd", label),
        "crop": "nonzero",
        "nodata": "label:4",
    }
    store = convert(**options)
    np.testing.assert_array_equal(only(store)["image"][0], image[2:9, 3:9, 4:12])
    for field, array in (("image", image), ("label", label)):
        back = sitk.ReadImage(*chunkify.export(store, f"{field}.nrrd", field=field))
        np.testing.assert_array_equal(sitk.GetArrayFromImage(back), array)
        np.testing.assert_allclose(itk_affine(back), itk_affine(sitk.ReadImage("a.nrrd")))
    assert only(convert("a.nrrd", "t.zarr", like="s.zarr")).shape == (7, 6, 8)
    volume("b.nrrd", label + 1)
    assert only(convert(**options)).shape == label.shape


def test_a_clipped_crop_is_told_of():
    with pytest.warns(ChunkifyWarning, match="is clipped"):
        convert(npy("a.npy", noise(9, 9)), crop="2:20,:")


def test_shrinking_takes_the_mean_of_each_block():
    values = noise(12, 12, 12, dtype="f4")
    volume("a.nrrd", values, spacing=(1, 1, 1))
    found = only(convert("a.nrrd", "t.zarr", spacing="4,3,1"))["image"][0]
    np.testing.assert_allclose(found, values.reshape(3, 4, 4, 3, 12).mean(axis=(1, 3)), 1e-6)


def test_cubic_equals_scipys_spline_across_tiles():
    values = noise(40, 12, 12, dtype="f8")
    found = only(
        convert(volume("a.nrrd", values, spacing=(1, 1, 1)), spacing=0.5, interpolation="cubic")
    )
    expected = ndimage.map_coordinates(values, np.indices((80, 24, 24)) / 2 - 0.25, mode="mirror")
    np.testing.assert_allclose(found["image"][0], expected, atol=0.01)


def test_a_label_takes_the_class_of_most_weight():
    label = ndimage.zoom(noise(4, 4, 4, high=4, dtype="u1"), 3, order=0)
    volume("a.nrrd", label, spacing=(1, 1, 1))
    found = only(convert(label="a.nrrd", spacing=0.4, interpolation="label:linear"))["label"][0]
    places = (np.indices((30, 30, 30)) + 0.5) * 0.4 - 0.5
    weights = np.array(
        [
            ndimage.map_coordinates(1.0 * (label == n), places, order=1, mode="nearest")
            for n in range(4)
        ]
    )
    np.testing.assert_allclose(np.take_along_axis(weights, found[None], 0)[0], weights.max(axis=0))


def test_a_class_that_resampling_would_lose_keeps_a_voxel():
    label = np.zeros((12, 12, 12), "u1")
    label[6:9, 6:9, 6:9], label[2:4, 2:4, 2:4] = 1, 2
    label[3, 2, 2] = 0
    stored = only(convert(label=volume("a.nrrd", label, spacing=(1, 1, 1)), spacing=3))["label"][0]
    assert (np.count_nonzero(stored == 2), stored[2, 2, 2]) == (1, 1)
    assert np.argwhere(stored == 2).max() <= 1


@pytest.mark.parametrize("channels", [1, 2])
def test_a_folder_of_test_images_is_named_as_the_data_sets_cases(channels):
    for folder, case in (("imagesTr", "a"), ("imagesTs", "b")):
        for n in range(channels):
            volume(f"{folder}/{case}_{n:04}.nii.gz", noise(6, 8, 8, seed=n))
    volume("labelsTr/a.nii.gz", np.ones((6, 8, 8), "u1"))
    described = {"channel_names": dict(enumerate(["CT", "PET"][:channels])), "labels": {"x": 1}}
    Path("dataset.json").write_text(json.dumps(described | {"file_ending": ".nii.gz"}))
    trained = convert("dataset.json")["a"]["image"]
    new = chunkify.convert("imagesTs", "new.zarr", like="s.zarr", quiet=True)["b"]["image"]
    assert new.channels == trained.channels
    np.testing.assert_array_equal(new[...], trained[...])
