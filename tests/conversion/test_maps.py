"""Rasters at the edges of the globe, class layers, targets, masks, and their export."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio
import services
from helpers import UTM, batch_of, cli, convert, nearest_by_pyproj, noise, only, tiff, whole_batch
from rasterio import Affine

import chunkify
from chunkify import SourceError, UsageError
from chunkify import augment as A

COARSE = Affine(30, 0, UTM.c, 0, -30, UTM.f)
SOIL = np.random.default_rng(0).choice([10, 50, 90], (30, 30)).astype("u1")


@pytest.mark.parametrize(
    ("dtype", "value", "tag"),
    [
        ("f4", np.finfo("f4").min, -3.40282e38),
        ("f4", np.finfo("f4").min, -3.4e38),
        ("f4", np.finfo("f4").max, 3.40282e38),
        ("f8", float(np.float32(-9999.9)), -9999.9),
        ("f4", -9999.001, -9999),
        ("f4", -9999.05, -9999),
        ("i2", -9999, -9999.5),
    ],
)
def test_validity_equals_gdals(dtype, value, tag):
    array = noise(14, 14, dtype=dtype)
    array[:7] = value
    store = convert(tiff("a.tif", array, nodata=tag))
    with rasterio.open("a.tif") as file:
        valid = file.read_masks(1) != 0
    np.testing.assert_array_equal(whole_batch(store)["valid"][0, 0], valid)
    assert only(store)["image"].stats.mean[0] == pytest.approx(array[valid].astype(float).mean())


@pytest.mark.parametrize("crs", [4326, 3832])
def test_a_scene_across_the_antimeridian_stays_whole(crs):
    ids = noise(200, 200, high=30)
    place = Affine(100, 0, 810_000, 0, -100, 8_150_000)
    options = {"label": tiff("a.tif", ids, place, "EPSG:32760", nodata=-1), "patch": 32}
    case = only(convert(crs=crs, **options))
    assert (case["label"][0] != -1).sum() == pytest.approx(ids.size, rel=0.1)
    np.testing.assert_array_equal(case["label"][0], nearest_by_pyproj(case, ids, place, 32760, -1))
    with pytest.raises(SourceError, match="crosses the antimeridian.*crs=4326"):
        convert(output="x.zarr", crs=3857, **options)


@pytest.mark.filterwarnings("ignore:Resampling left no")
@pytest.mark.parametrize("west", [0, -180])
@pytest.mark.parametrize(
    ("crs", "place"),
    [
        (4326, Affine(0.5, 0, -5, 0, -0.5, 55)),
        (4326, Affine(1, 0, -80, 0, -1, 50)),
        (4326, Affine(1, 0, 170, 0, -1, 0)),
        (4326, Affine(0.5, 0, 280, 0, -0.5, 10)),
        (32630, Affine(20_000, 0, 500_000, 0, -20_000, 5_700_000)),
        (32760, Affine(20_000, 0, 600_000, 0, -20_000, 8_150_000)),
    ],
)
def test_a_global_layer_reaches_every_longitude(crs, place, west):
    world = noise(180, 360, high=30_000)
    globe = Affine(1, 0, west, 0, -1, 90)
    tiff("a.tif", noise(20, 20), place, f"EPSG:{crs}")
    tiff("b.tif", world, globe, "EPSG:4326")
    store = convert(image="{channel}.tif", align=True, categorical="b")
    expected = nearest_by_pyproj(only(store), world, globe, 4326, -1)
    np.testing.assert_array_equal(only(store)["image"][1], expected)
    assert whole_batch(store)["valid"].all()


def test_points_west_of_greenwich():
    store = convert(
        tiff("a.tif", noise(180, 360), Affine(1, 0, 0, 0, -1, 90), "EPSG:4326"), patch=1
    )
    for crs in (None, 4326):
        [batch] = chunkify.Loader(store, chunkify.PointWindows(x=[-70.5], y=[40.5], crs=crs))
        assert batch["start"].tolist() == [[49, 289]]


@pytest.mark.parametrize(
    ("flat", "tall"), [("25833", "25833+7837"), ("4326", "4979"), ("4326", "4326+3855")]
)
def test_a_height_datum_is_no_other_grid(flat, tall):
    place = Affine(0.001, 0, 10, 0, -0.001, 50)
    tiff("a.tif", noise(9, 9), place, f"EPSG:{flat}")
    tiff("b.tif", noise(9, 9), place, f"EPSG:{tall}")
    np.testing.assert_array_equal(only(convert(image="{channel}.tif"))["image"][1], noise(9, 9))


def test_metres_on_a_grid_in_degrees():
    tiff("a.tif", noise(50, 50), Affine(1e-4, 0, 14, 0, -1e-4, 50), "EPSG:4326")
    with pytest.raises(SourceError, match="means degrees too.*crs=32633"):
        convert("a.tif", spacing=10)
    assert only(convert("a.tif", spacing=10, crs=32633)).spacing == (10, 10)


def test_the_finest_spacing_keeps_the_finest_channel(capsys):
    tiff("a.tif", noise(30, 30), COARSE)
    tiff("b.tif", noise(90, 90, seed=1))
    chunkify.convert(image="{channel}.tif", output="c.zarr", patch=8, align=True)
    assert "add spacing='finest'" in capsys.readouterr().err
    case = only(convert(image="{channel}.tif", align=True, spacing="finest"))
    np.testing.assert_array_equal(case["image"][1], noise(90, 90, seed=1))


@pytest.fixture
def layers():
    tiff("a.tif", noise(90, 90, dtype="f4"))
    tiff("soil.tif", SOIL, COARSE)
    return convert(image="{channel}.tif", align=True, categorical="soil", patch=32)


def test_a_class_layer_is_never_blended_or_normalised(layers):
    fine = SOIL.repeat(3, 0).repeat(3, 1)
    for normalize in ("zscore", "case", "percentile", chunkify.Normalize(5, 2)):
        first, soil = whole_batch(layers, normalize=normalize)["image"][0]
        assert abs(first - noise(90, 90)).mean() > 100
        np.testing.assert_array_equal(soil, fine)
    like = convert(image="{channel}.tif", output="like.zarr", like="s.zarr")
    np.testing.assert_array_equal(only(like)["image"][1], fine)
    with pytest.raises(SourceError, match="Add categorical='soil'"):
        convert(image="{channel}.tif", output="t.zarr", align=True)
    with pytest.raises(UsageError, match="No image has the channel 'soils' .* Did you mean 'soil'"):
        convert(image="{channel}.tif", output="u.zarr", align=True, categorical="soils")


@pytest.mark.parametrize("labels", ["nearest", "linear"])
def test_a_class_layer_is_augmented_as_a_label_is(layers, labels, read_path):
    store = convert(
        output="l.zarr",
        image="{channel}.tif",
        label={"soil2": tiff("l/soil.tif", SOIL, COARSE)},
        align=True,
        categorical="soil",
        patch=32,
    )
    steps = [A.ResizedCrop(p=0.5), A.Rotate(40), A.Zoom(0.5, 1.5), A.Gain(2, 3), A.Blur(1, 2)]
    batch = batch_of(store, A.Pipeline(steps, labels=labels), normalize="zscore", label_fill=0)
    assert set(np.unique(batch["image"][:, 1])) == {0, 10, 50, 90}
    assert (batch["image"][:, 1] == batch["soil2"][:, 0]).mean() > 0.999


def test_a_target_is_physical_and_nan_where_it_is_unknown(read_path):
    def scaled(file):
        file.scales, file.offsets = [0.01], [-2]

    stored = noise(40, 40, seed=1)
    stored[:10] = -1
    tiff("a.tif", noise(40, 40))
    tiff("height.tif", stored, nodata=-1, edit=scaled)
    store = convert(image="a.tif", target="height.tif", patch=16)
    expected = np.where(stored < 0, np.nan, stored * 0.01 - 2)
    loader = chunkify.Loader(
        store,
        chunkify.ListedWindows(["a"], [(0, 32)]),
        as_tuple=True,
        normalize="zscore",
        dtype="f2",
    )
    [(_, y)] = loader
    assert y.dtype == np.float32 and np.isnan(y[..., 8:]).all()
    np.testing.assert_allclose(y[0, 0, :, :8], expected[:16, 32:], atol=1e-5)
    assert whole_batch(store)["valid"].all()
    flipped = batch_of(
        store, [A.Flip(p=1), A.Gain(2, 3), A.Noise(1)], windows=chunkify.GridWindows(size="all")
    )
    np.testing.assert_allclose(flipped["target"][0, 0], expected[::-1, ::-1], atol=1e-5)
    turned = batch_of(store, [A.Rotate(45)])["target"]
    assert np.isnan(turned).any() and -2 <= np.nanmin(turned) < np.nanmax(turned) <= 8
    for command in (("verify", "--sources"), ("info",), ("preview", "--field", "target")):
        assert cli(command[0], "s.zarr", *command[1:]).exit_code == 0
    with pytest.raises(UsageError, match="both give 'target'"):
        chunkify.Loader(store, chunkify.PointWindows(row=[1], col=[1], target=[1]))


def test_a_cloud_mask_counts_in_statistics_and_windows():
    image = noise(90, 90)
    scene = np.full((30, 30), 4, "u1")
    scene[:10], scene[20:, 20:] = 9, 3
    clear = (scene == 4).repeat(3, 0).repeat(3, 1)
    tiff("a.tif", np.where(clear, image, 30_000).astype("i2"))
    tiff("scl.tif", scene, COARSE)
    options = {"image": "a.tif", "mask": "scl.tif", "invalid": "3,8,9", "patch": 30}
    store = convert(**options)
    assert store.fields == ("image",)
    np.testing.assert_array_equal(whole_batch(store)["valid"][0, 0], clear)
    assert only(store)["image"].stats.mean[0] == pytest.approx(image[clear].mean())
    [batch] = chunkify.Loader(store, chunkify.GridWindows(min_valid=0.5), 9)
    assert batch["start"].tolist() == [[30, 0], [30, 30], [30, 60], [60, 0], [60, 30]]
    assert only(convert(output="r.zarr", spacing=25, **options))["image"].stats.max[0] < 1000
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    tiff("scl.tif", np.full((15, 30), 4, "u1"), COARSE)  # It now covers only the top.
    assert only(convert(**options))["image"].stats.count[0] == 45 * 90
    with pytest.raises(UsageError, match="invalid= is for mask="):
        convert("a.tif", "x.zarr", invalid=3)


def test_a_mask_that_is_a_band_of_the_image_in_a_manifest():
    bands = np.stack([noise(9, 9), np.eye(9, dtype="i2")])
    tiff("a.tif", bands)
    tiff("b.tif", bands)
    Path("m.csv").write_text("file,qa\na.tif,a.tif\nb.tif,\n")
    options = {"manifest": "m.csv", "image": "file", "mask": "qa", "optional": "mask"}
    with pytest.raises(SourceError, match="channels='mask:band2'"):
        convert(**options)
    valid = whole_batch(convert(channels="band1,mask:band2", **options))["valid"]
    np.testing.assert_array_equal(valid[:, 0], [np.eye(9), np.ones((9, 9))])


@pytest.mark.parametrize("edge", [50, 1500])
def test_percentiles(edge):
    array = np.random.default_rng(0).lognormal(5, 1, (2, edge, edge)).astype("f4")
    array[:, : edge // 2] = -1
    store = convert(tiff("a.tif", array, nodata=-1), patch=32)
    low, high = np.percentile(array[:, edge // 2 :], (2, 98), axis=(1, 2))
    fitted = chunkify.Normalize.fit(store, "percentile")
    np.testing.assert_allclose(fitted.clip, (low, high), rtol=1e-5 if edge == 50 else 0.02)
    values = whole_batch(store, normalize=fitted)["image"]
    np.testing.assert_allclose([values.min(), values.max()], [0, 1], atol=1e-6)


def test_info_gives_bounds_and_points_out_a_collar():
    array = noise(2, 60, 80) * (np.add.outer(range(60), range(80)) > 45).astype("i2")
    convert(tiff("a.tif", array))
    convert("a.tif", "n.zarr", nodata=0)
    convert(tiff("b.tif", noise(60, 80, high=4) - 1), "sparse.zarr")
    text = cli("info", "s.zarr").output
    assert "x 500000 to 500800, y 3999400 to 4000000 in EPSG:32633" in text
    assert "border of zeros" in text and "--nodata 0" in text
    assert all("border" not in cli("info", path).output for path in ("n.zarr", "sparse.zarr"))


def test_a_shared_label_gives_no_warning_and_counts_once():
    tiff("cover.tif", noise(20, 40, high=4))
    for n in (0, 1):
        tiff(f"s/{n}.tif", noise(20, 20), UTM * Affine.translation(20 * n, 0))
    convert(image="s/{case}.tif", label="cover.tif")
    sizes = json.loads(cli("info", "s.zarr", "--json").output)["bytes"]
    assert sizes["sources"] == sum(path.stat().st_size for path in Path().rglob("*.tif"))


def test_a_geotiff_is_a_cog_with_its_palette_and_names():
    classes = noise(1100, 700, dtype="u1", high=3) * 10
    colours = {10: (9, 8, 7, 255), 20: (1, 2, 3, 255)}
    tiff("a.tif", classes, edit=lambda file: file.write_colormap(1, colours))
    store = convert(label="a.tif", classes="oak & <ash>=10,bog=20", patch=64)
    chunkify.export(store, "out/b.tif")
    with rasterio.open("out/b.tif") as file:
        assert file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG" and file.overviews(1) == [2, 4]
        assert {n: file.colormap(1)[n] for n in colours} == colours
        np.testing.assert_array_equal(file.read(1), classes)
        assert set(np.unique(file.read(1, out_shape=(275, 175)))) == {10, 20}
    described = subprocess.check_output([services.program("gdalinfo"), "-json", "out/b.tif"])
    assert json.loads(described)["bands"][0]["categories"][10::10] == ["oak & <ash>", "bog"]
    assert convert(label="out/b.tif", output="t.zarr").classes == store.classes
    chunkify.export(convert(tiff("c.tif", noise(9, 9)), "u.zarr"), "out/b.tif", overwrite=True)
    assert [path.name for path in Path("out").iterdir()] == ["b.tif"]


def test_a_vrt_mosaics_tiles():
    tiff("t/a.tif", np.full((20, 20), 1, "i2"), nodata=0)
    tiff("t/b.tif", np.full((20, 20), 2, "i2"), UTM * Affine.translation(10, 10), nodata=0)
    subprocess.run(
        [services.program("gdalbuildvrt"), "-q", "m.vrt", "t/a.tif", "t/b.tif"], check=True
    )
    field = only(convert("m.vrt"))["image"]
    assert field[0, 5::10, 5::10].tolist() == [[1, 1, 0], [1, 2, 2], [0, 2, 2]]
    assert field.stats.count[0] == 700


def test_preview_stretches_alike_and_shows_the_scene():
    array = np.repeat([100, 900], 32).astype("i2") + noise(64, 64, high=9)
    store = convert(tiff("a.tif", array), patch=32)
    loader = chunkify.Loader(store, chunkify.GridWindows())
    page = np.asarray(chunkify.preview(loader, count=2))
    assert page[100:200, 50:200].mean() < 70 < 180 < page[100:200, 300:450].mean()
    longer = np.asarray(chunkify.preview(loader, count=2, scene=True))
    scene = longer[len(page) + 100 : -100, 8:968, 0]
    assert scene[:, 50:400].mean() < 70 < 180 < scene[:, 550:900].mean()
