"""A batch's numbers mean one thing: in labels, in images, in attrs and across ranks."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import convert, itk_image, noise, npy, ramp, tiff, volume, whole_batch

import chunkify
from chunkify import augment as A
from chunkify.errors import UsageError

STEPS = [None, [A.Flip()], [A.Rotate(20)], A.Pipeline([A.Zoom(0.8, 0.9)], "linear")]


@pytest.mark.parametrize("augment", STEPS, ids=str)
@pytest.mark.parametrize("options", [{}, {"label_map": {1: 2}}, {"regions": {"a": 1}}], ids=str)
def test_a_missing_label_is_ignored_and_padding_stays_background(augment, options, read_path):
    for case in "ab":
        volume(f"in/{case}.nrrd", noise(6, 6, 6))
    volume("masks/a.nrrd", np.pad(np.ones((2, 2, 2), "u1"), 2))
    store = convert(image="in/{case}.nrrd", label="masks/{case}.nrrd", optional="label")
    loader = chunkify.Loader(store, chunkify.GridWindows(), 2, augment=augment, seed=0, **options)
    labelled, unlabelled = next(iter(loader))["label"]
    assert np.unique(labelled).tolist() == [0, 2 if "label_map" in options else 1]
    assert np.unique(unlabelled).tolist() == [loader.ignore_index] == [255]


@pytest.mark.parametrize(
    ("values", "nodata", "ignored", "expected"),
    [
        ([0, 1, 2, 2], 0, 0, [0, 1, 2, 2, 0]),
        ([0, 1, 1, 1], 0, 255, [0, 1, 1, 1, 0]),  # A mask whose background is tagged.
        ([0, 1, 9, 9], 9, 9, [0, 1, 9, 9, 9]),
        ([0, 1, 255, 2], None, -100, [0, 1, 255, 2, 0]),
        ([10, 20, 20, 30], None, 255, [10, 20, 20, 30, 255]),
    ],
)
def test_the_ignore_index_is_no_class(values, nodata, ignored, expected):
    store = convert(label=tiff("a.tif", np.array([values], "u1"), nodata=nodata))
    loader = chunkify.Loader(store, chunkify.ListedWindows("a", [(0, 0)], size=(1, 5)))
    assert (loader.ignore_index, next(iter(loader))["label"].ravel().tolist()) == (
        ignored,
        expected,
    )


def scene(path, value, offset):
    def scale(file):
        file.scales, file.offsets = [1e-4], [offset]

    return tiff(path, np.full((8, 8), value, "u2"), edit=scale)


def test_cases_of_different_offsets_are_never_mixed_raw():
    old = scene("in/old.tif", 2000, 0)
    new = scene("in/new.tif", 3000, -0.1)
    np.testing.assert_allclose(whole_batch(convert("in"))["image"], 0.2, rtol=1e-6)
    with pytest.raises(UsageError, match="differ in scale"):
        whole_batch(chunkify.open("s.zarr"), dtype="u2")
    assert whole_batch(convert(old, "old.zarr"))["image"].max() == 2000
    np.testing.assert_allclose(whole_batch(convert(new, "n.zarr", like="old.zarr"))["image"], 2000)


def with_attr(folder, values, **options):
    for number in range(len(values)):
        if not Path(f"{folder}/c{number}.npy").exists():
            npy(f"{folder}/c{number}.npy", noise(8, 8))
    rows = "".join(f"c{number},{value}\n" for number, value in enumerate(values))
    Path("a.csv").write_text("case,value\n" + rows)
    store = convert(folder, f"{folder}.zarr", attrs="a.csv", **options)
    return whole_batch(store, attrs="value")["value"]


def test_attrs_keep_their_digits():
    assert with_attr("a", [47.123456, 48.654321]).tolist() == [47.123456, 48.654321]
    assert with_attr("b", [0.1, 22.5]).dtype == np.float32


def test_words_keep_their_numbers_in_an_update_and_under_like():
    assert with_attr("train", ["oak", "ash"]).tolist() == [1, 0]
    assert with_attr("train", ["oak", "ash", "birch"]).tolist() == [1, 0, 2]
    assert with_attr("test", ["birch", "alder"], like="train.zarr").tolist() == [2, 3]


def test_ranks_evaluate_every_window_once_in_equally_many_batches_where_they_can():
    store = convert({"a": ramp(13, 1)}, patch=1)
    for count, size, ranks in itertools.product((3, 9, 11, 13), (1, 2, 3), (2, 4)):
        windows = chunkify.ListedWindows("a", [(n, 0) for n in range(count)])
        loaders = [
            chunkify.Loader(store, windows, size, rank=n, world_size=ranks) for n in range(ranks)
        ]
        batches = [[batch["image"].ravel().tolist() for batch in loader] for loader in loaders]
        assert sorted(n for of_rank in batches for batch in of_rank for n in batch) == [
            *range(count)
        ]
        assert list(map(len, batches)) == list(map(len, loaders))
        assert all(0 < len(batch) <= size for of_rank in batches for batch in of_rank)
        can_be_equal = count % ranks == 0 or (size > 1 and count > ranks)
        assert (len(set(map(len, batches))) == 1) == can_be_equal
    drawn = chunkify.RandomWindows(5)
    assert [len(chunkify.Loader(store, drawn, rank=n, world_size=2)) for n in (0, 1)] == [2, 2]


@pytest.mark.parametrize("code", ["LPS", "SRA", "PIL"])
@pytest.mark.parametrize(("name", "axis"), [("LR", 0), ("AP", 1), ("SI", 2)])
def test_flip_finds_the_bodys_axes(code, name, axis):
    body = itk_image(ramp(8, 8, 8))
    store = convert(volume("a.nrrd", sitk.DICOMOrient(body, code)))
    mirrored = itk_image(np.flip(ramp(8, 8, 8), 2 - axis))
    expected = sitk.GetArrayFromImage(sitk.DICOMOrient(mirrored, code))
    np.testing.assert_array_equal(
        whole_batch(store, augment=[A.Flip(name, p=1)])["image"][0, 0], expected
    )


def test_an_array_has_no_anatomical_axes():
    with pytest.raises(UsageError, match="no anatomical axes"):
        whole_batch(convert({"a": ramp(8, 8, 8)}), augment=[A.Flip("LR")])
