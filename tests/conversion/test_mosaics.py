"""Tiles that are joined by position, against `rasterio.merge`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.merge
from helpers import (
    UTM,
    centres,
    cli,
    convert,
    nearest_by_pyproj,
    noise,
    npy,
    only,
    tiff,
    whole_batch,
)
from pyproj import Transformer
from rasterio import Affine

import chunkify
from chunkify import SourceError, UsageError


def scattered_tiles(seed, agree, nodata):
    random = np.random.default_rng(seed)
    ground = noise(2, 90, 110, seed=seed)
    paths = []
    for number in range(random.integers(2, 24)):
        top, left = random.integers(0, 70, 2)
        values = ground[:, top : top + random.integers(1, 30), left : left + random.integers(1, 40)]
        values = values + (0 if agree else number)
        if nodata is not None:
            values[:, random.random(values.shape[1:]) < 0.2] = nodata
        paths.append(
            tiff(f"tiles/t{number}.tif", values, UTM * Affine.translation(left, top), nodata=nodata)
        )
    return paths


@pytest.mark.parametrize("seed", range(12))
def test_a_mosaic_equals_rasterios(seed):
    overlap, nodata = [None, "first", "last"][seed % 3], [None, -9][seed % 2]
    paths = scattered_tiles(seed, overlap is None, nodata)
    expected, transform = rasterio.merge.merge(paths, method=overlap or "first", nodata=-9)
    store = convert(
        image="tiles/*.tif", overlap=overlap and {"image": overlap}, shards=[None, 32][seed > 5]
    )
    assert (only(store).name, only(store).transform) == ("tiles", transform)
    np.testing.assert_array_equal(whole_batch(store, image_fill=-9)["image"][0], expected)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_tiles_that_disagree_are_refused_with_a_cure():
    tiff("tiles/a.tif", noise(9, 9))
    tiff("tiles/b.tif", np.zeros((9, 9), "i2"), UTM * Affine.translation(5, 0))
    with pytest.raises(SourceError, match=r"a.tif and .*b.tif are tiles.*nodata="):
        convert(image="tiles/*.tif")
    assert only(convert(image="tiles/*.tif", nodata=0, overwrite=True)).shape == (9, 14)
    npy("plain/a.npy", noise(9, 9))
    npy("plain/b.npy", noise(9, 9))
    with pytest.raises(SourceError, match="Two files are both the image"):
        convert(image="plain/*.npy", output="t.zarr")


def global_cover():
    """Classes in degrees, cut into 4 x 6 tiles across the border of two UTM zones."""
    cover = np.kron(noise(24, 36, dtype="u1", high=6), np.ones((10, 10), "u1"))
    transform = Affine(0.0002, 0, 11.964, 0, -0.0002, 48.024)
    for row, column in np.ndindex(4, 6):
        part = cover[60 * row :, 60 * column :][:60, :60]
        place = transform * Affine.translation(60 * column, 60 * row)
        tiff(f"cover/{row}_{column}.tif", part, place, "EPSG:4326", nodata=0)
    return cover, transform


def scene(name, longitude, zone, values, latitude=48.001):
    x, y = Transformer.from_crs(4326, zone, always_xy=True).transform(longitude, latitude)
    return tiff(
        f"scenes/{name}.tif", values, Affine(10, 0, round(x, -1), 0, -10, round(y, -1)), zone
    )


def test_scenes_in_two_zones_take_the_label_tiles_that_they_touch():
    cover, transform = global_cover()
    scene("west", 11.985, 32632, noise(40, 50))
    scene("east", 12.008, 32633, noise(40, 50))
    scene("edge", 12.033, 32633, noise(40, 50))
    files = {"image": "scenes/{case}.tif", "label": "cover/*.tif"}
    store = convert(**files)
    for name, case in store.items():
        expected = nearest_by_pyproj(case, cover, transform, 4326, 0)
        assert (case["label"][0] == expected).mean() > 0.995
        assert (expected == 0).any() == (name == "edge")
    for row, column in np.ndindex(2, 6):  # No scene lies on the first or the last row.
        place = transform * Affine.translation(60 * column, 180 * row)
        tiff(f"cover/{3 * row}_{column}.tif", np.ones((60, 60), "u1"), place, "EPSG:4326", nodata=0)
    assert (
        "0 converted"
        in cli(
            "convert", "-o", "s.zarr", "--image", files["image"], "--label", files["label"]
        ).output
    )
    scene("far", 13, 32633, noise(40, 50))
    with pytest.raises(SourceError, match=r"No file of label.*'far'.*optional='label'"):
        convert(**files)
    assert convert(**files, optional="label", overwrite=True)["far"]["label"].stats.count == 0


@pytest.mark.parametrize("agree", [True, False])
def test_tiles_in_two_zones_are_one_mosaic(agree):
    def height(case):
        x, y = Transformer.from_crs(case.crs, 32632, always_xy=True).transform(*centres(case))
        return (x % 10_000 + 2 * (y % 10_000)).astype("f4")

    for name, longitude, zone in (("a", 11.994, 32632), ("b", 11.999, 32633)):
        path = scene(name, longitude, zone, np.zeros((60, 60), "f4"))
        values = height(only(convert(path, f"{name}.zarr")))
        scene(name, longitude, zone, values + (0 if agree or name == "a" else 500))
    if not agree:
        with pytest.raises(SourceError, match="disagree where they overlap"):
            convert(image="scenes/*.tif")
        return
    store = convert(image="scenes/*.tif")
    found = whole_batch(store, image_fill=np.nan)["image"][0, 0]
    assert only(store).crs == "EPSG:32632"
    assert 5500 < np.isfinite(found).sum() < 6200
    assert np.nanmax(np.abs(found - height(only(store)))) < 17


def test_each_date_may_be_a_mosaic():
    values = noise(2, 8, 16)
    for day, half in np.ndindex(2, 2):
        place = UTM * Affine.translation(8 * half, 0)
        tiff(f"area/2020010{day + 1}_{half}.tif", values[day, :, 8 * half :][:, :8], place)
    np.testing.assert_array_equal(only(convert(image="area/{time}_*.tif"))["image"][0], values)


def test_the_predictions_of_many_cases_become_one_map():
    paths = scattered_tiles(3, agree=True, nodata=None)
    found = chunkify.predict(lambda x: x[:, :1], convert("tiles"), "p.zarr", threshold=500.5)
    [path] = chunkify.export(found, "map.tif")
    expected, transform = rasterio.merge.merge(paths, nodata=-9)
    with rasterio.open(path) as file:
        assert (file.transform, file.nodata) == (transform, 255)
        np.testing.assert_array_equal(
            file.read(1), np.where(expected[0] < 0, 255, expected[0] > 500)
        )
    with pytest.raises(UsageError, match="cannot share"):
        chunkify.export(found, "map.npy")


def test_folds_of_blocks_validate_each_pixel_once():
    folds = convert(tiff("a.tif", noise(64, 96))).folds(3, blocks=16)
    validated = np.zeros((3, 2, 64, 96), int)
    for fold, sides in enumerate(folds):
        for side, view in enumerate(sides):
            for batch in chunkify.Loader(view, chunkify.GridWindows()):
                top, left = batch["start"][0]
                validated[fold, side, top : top + 8, left : left + 8] = 1
    assert (validated[:, 1].sum(axis=0) == 1).all()
    assert (validated.sum(axis=1) == 1).all()
    assert validated[:, 1].sum(axis=(1, 2)).tolist() == [2048] * 3


@pytest.mark.parametrize("label", ["cover/*.tif", "cover/{case}.tif"])
@pytest.mark.parametrize("pixel", [1, 2])
def test_ground_without_a_tile_is_unlabelled_though_the_tiles_call_0_nodata(label, pixel):
    tiff("scenes/a.tif", noise(16, 32))
    buildings = np.tri(16 // pixel, 8 // pixel, dtype="u1")
    expected = np.full((16, 32), 255)
    for name, column in (("a", 0), ("b", 16))[: 1 + ("*" in label)]:
        place = UTM * Affine.translation(column, 0) * Affine.scale(pixel)
        tiff(f"cover/{name}.tif", buildings, place, nodata=0)
        expected[:, column : column + 8] = buildings.repeat(pixel, 0).repeat(pixel, 1)
    store = convert(image="scenes/{case}.tif", label=label, align=True)
    np.testing.assert_array_equal(whole_batch(store)["label"][0, 0], expected)


def test_tiles_of_two_resolutions_keep_the_finer():
    fine = noise(16, 16)
    tiff("tiles/a.tif", noise(4, 4), UTM * Affine.scale(4))
    tiff("tiles/b.tif", fine, UTM * Affine.translation(16, 0))
    np.testing.assert_array_equal(only(convert(image="tiles/*.tif"))["image"][0, :, 16:], fine)


def test_a_mosaic_of_one_tile_keeps_its_name_as_it_grows():
    ground = noise(8, 16)
    tiff("tiles/b.tif", ground[:, 8:], UTM * Affine.translation(8, 0))
    convert(tiff("other.tif", ground))
    assert list(convert(image="tiles/*.tif")) == ["other", "b"]
    tiff("tiles/a.tif", ground[:, :8])
    store = convert(image="tiles/*.tif")
    assert list(store) == ["other", "b"]
    np.testing.assert_array_equal(store["b"]["image"][0], ground)


@pytest.mark.parametrize(
    ("first", "then", "names"),
    [
        (["tiles/a", "tiles/b"], ["tiles/c"], ["tiles", "c"]),
        (["north/dem"], ["south/dem", "south/dem2"], ["dem", "south"]),
    ],
)
def test_other_tiles_never_take_the_name_of_a_stored_case(first, then, names):
    for seed, paths in enumerate([first, then]):
        for column, path in enumerate(paths):
            tiff(f"{path}.tif", noise(8, 8, seed=seed), UTM * Affine.translation(8 * column, 0))
        folder = Path(paths[0]).parent
        store = convert(image=f"{folder}/*.tif")
        shutil.rmtree(folder)
    assert list(store) == names
