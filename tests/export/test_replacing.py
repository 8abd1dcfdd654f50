"""`export` and `preview` replace no input, and leave no broken or half-old file."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio.shutil
from helpers import ROOT, convert, files_of, noise, npy, picture, tiff

import chunkify
from chunkify import StoreError, UsageError


def assert_is_spared(store, path, case="a"):
    before = Path(path).read_bytes()
    with pytest.raises(UsageError, match="never overwritten"):
        chunkify.export(store, path, case=case, overwrite=True)
    assert Path(path).read_bytes() == before


def test_every_kind_of_input_is_spared():
    rasterio.shutil.copy(tiff("tiles/t.tif", noise(8, 8)), "a.vrt", driver="VRT")
    inputs = {
        "like": tiff("grid.tif", noise(8, 8)),
        "mask": tiff("clear.tif", noise(8, 8)),
        "keypoints": npy("points.npy", np.ones((3, 2))),
    }
    store = convert(image="a.vrt", keypoint_coords="xy", **inputs)
    for path in ("tiles/t.tif", *inputs.values()):
        os.utime(path, (0, 0))
        assert_is_spared(store, path)


@pytest.mark.parametrize("way", ["moved alone", "renamed", "linked", "copied with the store"])
def test_a_source_is_spared_wherever_it_went(way):
    convert(npy("old/in/a.npy", noise(8, 8)), "old/s.zarr")
    store, path = "old/s.zarr", "b.npy"
    if way == "copied with the store":
        shutil.copytree("old", "new", copy_function=shutil.copyfile)
        store, path = "new/s.zarr", "new/in/a.npy"
    elif way == "moved alone":
        path = f"{shutil.move('old/in', 'elsewhere')}/a.npy"
    else:
        (os.rename if way == "renamed" else os.link)("old/in/a.npy", path)
    assert_is_spared(store, path)


def test_the_sources_of_cases_that_an_update_did_not_name_are_spared():
    convert(npy("a.npy", noise(8, 8)))
    assert_is_spared(convert(npy("b.npy", noise(8, 8))), "a.npy")


def test_a_prediction_spares_all_the_sources_of_its_store_and_holds_no_path():
    torch = pytest.importorskip("torch")
    from chunkify.torch import predict

    npy("old/in/a.npy", noise(8, 8))
    npy("old/in/b.npy", noise(8, 8))
    store = convert("old/in", "old/s.zarr")
    found = predict(torch.nn.Identity(), store.select("a"), "old/out/p.zarr")
    assert not found._index.provenance(0).predicted_from
    shutil.copytree("old", "new", copy_function=shutil.copyfile)
    assert_is_spared("new/out/p.zarr", "new/in/b.npy")


def test_a_format_2_prediction_spares_sources_that_moved_with_it():
    shutil.copytree(ROOT / "tests/fixtures/format2", "copy")
    assert_is_spared("copy/scores.zarr", "copy/sources/cover.tif", "scene")


def test_an_earlier_export_beside_the_store_is_no_source():
    store = convert(npy("in/a.npy", noise(8, 8)))
    for _ in range(2):
        chunkify.export(store, "{case}.npy", overwrite=True)
    np.testing.assert_array_equal(np.load("a.npy"), noise(8, 8))


def test_preview_replaces_only_an_earlier_sheet():
    store = convert(picture("a.png", noise(16, 16, dtype="u1")))
    picture("holiday.png", noise(16, 16, dtype="u1"))
    batches = list(chunkify.Loader(store, chunkify.GridWindows()))
    for loader, path in ((store, "a.png"), (batches, "a.png"), (store, "holiday.png")):
        before = Path(path).read_bytes()
        with pytest.raises(UsageError, match="Choose another output"):
            chunkify.preview(loader, path)
        assert Path(path).read_bytes() == before
    chunkify.preview(store, "sheet.png", count=1)
    first = Path("sheet.png").read_bytes()
    chunkify.preview(store, "sheet.png", count=4)
    assert Path("sheet.png").read_bytes() != first


@pytest.mark.parametrize("suffix", ["tif", "nii.gz", "nrrd", "npy"])
def test_a_full_disk_leaves_the_earlier_file(suffix):
    """A limit on the size of files stands for the full disk."""
    resource = pytest.importorskip("resource")
    values = noise(700, 700, dtype="u1", high=250)
    clear = tiff("clear.tif", (values > 9).astype("u1"))
    store = convert(image=tiff("a.tif", values), mask=clear, patch=64)
    [path] = chunkify.export(store, f"out/a.{suffix}")
    before = files_of("out")
    size = path.stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (100, *range(size - 5000, 0, -size // 12)):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(StoreError, match="Cannot write out/a"):
                chunkify.export(store, path, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert files_of("out") == before


def test_a_replaced_geotiff_loses_its_old_mask_overviews_and_position():
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False, TIFF_USE_OVR=True):
        tiff("out/a.tif", noise(8, 8), TFW=True)
        with rasterio.open("out/a.tif", "r+") as file:
            file.write_mask(np.zeros((8, 8), bool))
            file.build_overviews([2])
    assert len(files_of("out")) >= 4
    chunkify.export(convert({"a": noise(8, 8)}), "out/a.tif", overwrite=True)
    assert list(files_of("out")) == ["a.tif"]


def test_a_url_is_refused_as_an_output():
    store = convert({"a": noise(8, 8)})
    for write in (chunkify.export, chunkify.preview, lambda _, url: chunkify.Normalize().save(url)):
        with pytest.raises(UsageError, match="is a URL"):
            write(store, "memory://bucket/a.png")
    assert os.listdir() == ["s.zarr"]


@pytest.mark.skipif(os.name != "posix", reason="Elsewhere names are Unicode")
def test_a_geotiff_of_a_case_with_a_latin_1_name():
    npy(os.fsdecode(b"in/M\xfcller.npy"), noise(8, 8))
    [path] = chunkify.export(convert("in"), "out/{case}.tif")
    with rasterio.open(path.rename("a.tif")) as file:
        np.testing.assert_array_equal(file.read(1), noise(8, 8))


def test_class_names_stay_text_in_the_sidecar():
    label = noise(8, 8, dtype="u1", high=3)
    classes = {"\x1b[32moak": 1, "<ash> & elm": 2}
    store = convert(image={"a": noise(8, 8)}, label={"a": label}, classes=classes)
    chunkify.export(store, "a.tif", field="label")
    names = [element.text for element in ElementTree.parse("a.tif.aux.xml").iter("Category")]
    assert names == [None, r"\x1b[32moak", "<ash> & elm"]
