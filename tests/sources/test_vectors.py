"""Vector labels, held against shapely's own test of each pixel's centre."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from helpers import UTM, centres, cli, convert, noise, only, picture, tiff, whole_batch
from pyogrio import raw
from pyproj import Transformer

import chunkify
from chunkify import SourceError
from chunkify.sources import vectors

FORMATS = ["geojson", "gpkg", "shp"]
X, Y = UTM.c, UTM.f


def write(path, shapes, crs=32633, to=None, layer=None, **columns):
    shapes = np.array(shapes, object)
    if to:
        move = Transformer.from_crs(crs, to, always_xy=True).transform
        shapes = shapely.transform(shapes, lambda points: np.transpose(move(*points.T)))
    values = [
        np.array(column, object if isinstance(column[0], str) else None)
        for column in columns.values()
    ]
    kind = "Unknown" if not path.endswith("shp") else shapes[0].geom_type
    options = {"geometry_type": kind, "crs": f"EPSG:{to or crs}", "layer": layer}
    raw.write(path, shapely.to_wkb(shapes), values, list(columns), **options)
    return path


def disc(column, row, radius=6):
    return shapely.Point(X + 10 * column + 1.3, Y - 10 * row - 0.7).buffer(10 * radius + 0.4)


def inside(case, shape):
    return shapely.contains_xy(shape, *centres(case))


@pytest.fixture(autouse=True)
def scene(in_tmp_path):
    tiff("a.tif", noise(60, 80))


@pytest.mark.parametrize("to", [None, 4326])
@pytest.mark.parametrize("suffix", FORMATS)
def test_spacenet_equals_the_mask_beside_it(samples, suffix, to):
    folder = samples / "delivered/spacenet"
    label = folder / "buildings.geojson"
    if to or suffix != "geojson":
        label = write(f"b.{suffix}", shapely.from_wkb(raw.read(label)[2]), 32616, to)
    done = cli(
        "convert", "--image", folder / "scene.tif", "--label", label, "-o", "s.zarr", "--patch", 64
    )
    assert done.exit_code == 0 and "Warning" not in done.output
    with rasterio.open(folder / "buildings.tif") as file:
        expected = file.read(1) != 0
    assert 0.01 < expected.mean() < 0.5
    np.testing.assert_array_equal(only(chunkify.open("s.zarr"))["label"][0], expected)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("to", [None, 4326, 3857])
@pytest.mark.parametrize("suffix", FORMATS)
def test_names_are_burnt_in_any_format_crs_and_slabs(suffix, to, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(vectors, "_SCANNED_BYTES", 0)
        monkeypatch.setattr(vectors, "_PAGE", 1)
    shapes = [disc(20, 20, 12) - disc(20, 20, 4), disc(60, 40), disc(78, 2), disc(300, 300)]
    write(f"v.{suffix}", shapes, to=to, Kind=["roof", "étang", "roof", "far"])
    store = convert(image="a.tif", label=f"v.{suffix}", burn="kind", shards="8,32")
    assert store.classes == {0: "background", 1: "far", 2: "roof", 3: "étang"}
    case = only(store)
    expected = 2 * inside(case, shapes[0] | shapes[2]) + 3 * inside(case, shapes[1])
    np.testing.assert_array_equal(case["label"][0], expected)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


@pytest.mark.parametrize("column", [[300, 7], [300.0, 7.0], ["300", "7"]])
def test_numbers_and_what_overlap_makes_of_them(column):
    shapes = [disc(20, 20), disc(26, 20)]
    options = {"image": "a.tif", "label": write("v.gpkg", shapes, n=column), "burn": "n"}
    with pytest.raises(SourceError, match=r"v.gpkg: 300 overlaps 7 at \(15, 22\).*overlap='first'"):
        convert(**options)
    first, last, both = (
        only(convert(output=f"{overlap}.zarr", overlap=overlap, **options))
        for overlap in ("first", "last", "channels")
    )
    high, low = (inside(first, shape) for shape in shapes)
    np.testing.assert_array_equal(first["label"][0], np.where(low, 7, 300 * high))
    np.testing.assert_array_equal(last["label"][0], np.where(high, 300, 7 * low))
    np.testing.assert_array_equal(both["label"][...], [low, high])
    assert both["label"].channels == ("7", "300")


def test_shapes_are_burnt_on_the_final_grid_and_classes_are_chosen():
    shapes = [disc(20, 20), disc(50, 30)]
    label = write("v.geojson", shapes, kind=["a", "b"])
    case = only(convert(image="a.tif", label=label, burn="kind", classes="b=4", spacing=2.5))
    np.testing.assert_array_equal(case["label"][0], 4 * inside(case, shapes[1]))


def test_a_file_for_each_case_for_each_class_or_for_all():
    os.rename("a.tif", "0.tif")
    tiff("1.tif", noise(60, 80), UTM * rasterio.Affine.translation(80, 0))
    shapes = [disc(78, 20), disc(20, 40)]
    write("all.shp", shapes[:1])
    write("0.geojson", shapes[:1], kind=["roof"])
    Path("1.geojson").write_text('{"type": "FeatureCollection", "features": []}')
    write("class_road.gpkg", shapes[1:])
    write("class_roof.gpkg", shapes[:1])
    shared = convert(image="{case}.tif", label="all.shp")
    each = convert(output="e.zarr", image="{case}.tif", label="{case}.geojson", burn="kind")
    merged = convert(output="m.zarr", image="{case}.tif", label="class_{class}.gpkg")
    for name, case in shared.items():
        roof, road = (inside(case, shape) for shape in shapes)
        assert roof.any()
        np.testing.assert_array_equal(case["label"][0], roof)
        np.testing.assert_array_equal(each[name]["label"][0], roof * (name == "0"))
        np.testing.assert_array_equal(merged[name]["label"][0], road + 2 * roof)
    files = [*Path().glob("all.*"), *Path().glob("?.tif")]
    sizes = json.loads(cli("info", "s.zarr", "--json").output)["bytes"]
    assert sizes["sources"] == sum(map(os.path.getsize, files))


def test_a_zipped_shapefile_and_a_changed_table():
    Path("v").mkdir()
    for number in (3, 5):
        write("v/v.shp", [disc(20, 20)], n=[number])
        store = convert(image="a.tif", label=shutil.make_archive("v", "zip", "v"), burn="n")
        assert only(store)["label"][0, 20, 20] == number


def test_an_area_of_interest_and_cloud_polygons_as_masks():
    write("v.geojson", [disc(30, 30, 20)], to=4326)
    within = convert("a.tif", mask="v.geojson")
    expected = inside(only(within), disc(30, 30, 20))
    np.testing.assert_array_equal(whole_batch(within)["valid"][0, 0], expected)
    clouded = convert("a.tif", "c.zarr", mask="v.geojson", invalid=1)
    np.testing.assert_array_equal(whole_batch(clouded)["valid"][0, 0], ~expected)


def test_a_vast_polygon_bends_as_it_should():
    """Its southern edge is a parallel, which runs through the scene."""
    north = Transformer.from_crs(32633, 4326, always_xy=True).transform
    parallel = north(X + 400, Y - 303)[1]
    case = only(
        convert(
            image="a.tif", label=write("v.geojson", [shapely.box(-170, parallel, 170, 89)], 4326)
        )
    )
    np.testing.assert_array_equal(case["label"][0], north(*centres(case))[1] > parallel)


def test_shapes_west_of_greenwich_on_0_to_360():
    tiff("g.tif", noise(18, 36), rasterio.Affine(10, 0, 0, 0, -10, 90), "EPSG:4326")
    label = only(convert(image="g.tif", label=write("v.gpkg", [shapely.box(-20, 0, 10, 10)], 4326)))
    assert np.argwhere(label["label"][0]).tolist() == [[8, 0], [8, 34], [8, 35]]


def test_shapes_in_a_pictures_pixels():
    picture("p.png", noise(20, 30, dtype="u1", high=255))
    Path("p.geojson").write_text(shapely.to_geojson(shapely.box(2, 3, 10, 5)))
    expected = np.zeros((20, 30))
    expected[3:5, 2:10] = 1
    np.testing.assert_array_equal(
        only(convert(image="p.png", label="p.geojson"))["label"][0], expected
    )


def test_mistakes_are_named():
    def refused(message, label, **options):
        with pytest.raises(SourceError, match=message):
            convert(image="a.tif", label=label, **options)

    Path("bare.geojson").write_text(shapely.to_geojson(disc(9, 9)))
    refused("counts as longitude and latitude.*ogr2ogr -a_srs", "bare.geojson")
    write("v.gpkg", [disc(9, 9)] * 2, height=[1.5, 2], kind=["a", None], layer="one")
    refused("no column 'knid'. Did you mean 'kind'", "v.gpkg", burn="knid")
    refused("'height' is 1.5", "v.gpkg", burn="height")
    refused("'kind' is empty", "v.gpkg", burn="kind")
    write("v.gpkg", [disc(40, 40)], layer="two")
    refused(r"2 layers of shapes \(one, two\).*array='label:NAME'", "v.gpkg")
    assert only(convert(output="t.zarr", image="a.tif", label="v.gpkg", array="label:two"))[
        "label"
    ][0, 40, 40]
    Path("cut.geojson").write_text(Path("bare.geojson").read_text()[:-40])
    refused("cut.geojson cannot be read", "cut.geojson")
    with pytest.raises(SourceError, match="Give it with label= or mask="):
        convert(image="v.gpkg")
    with pytest.raises(SourceError, match="No shape of .*far.shp lies on an image"):
        convert(image="a.tif", label=write("far.shp", [disc(900, 900)]))
    assert convert(image="a.tif", label="far.shp", accept="stray-shapes").classes == {0: "0"}


@pytest.mark.parametrize("suffix", FORMATS)
def test_points_in_each_format(suffix):
    places = [shapely.Point(X + 55, Y - 105), shapely.Point(X + 305, Y - 5)]
    write(f"p.{suffix}", places, to=4326, kind=["oak", "ash"])
    windows = chunkify.PointWindows(f"p.{suffix}", target="kind", size=1)
    [batch] = chunkify.Loader(convert("a.tif"), windows, 2)
    assert (batch["start"].tolist(), batch["target"].tolist()) == ([[10, 5], [0, 30]], [1, 0])
    with pytest.raises(SourceError, match="its geometry is Polygon"):
        chunkify.PointWindows(write(f"v.{suffix}", [disc(1, 1)]))


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        ("Polygonn", [9, 1]),
        ("Polygon", [9, None]),
        ("Polygon", [9, float("nan")]),
    ],
)
def test_a_shape_that_cannot_be_read_is_not_dropped_in_silence(kind, second):
    picture("a.png", noise(12, 12, dtype="u1", high=200))
    shapes = [
        {"type": "Point", "coordinates": [3, 3]},
        {"type": kind, "coordinates": [[[1, 1], second, [9, 9], [1, 9], [1, 1]]]},
    ]
    features = [{"type": "Feature", "properties": {}, "geometry": shape} for shape in shapes]
    Path("v.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    with pytest.raises(SourceError, match="no geometry that|is no number"):
        convert(image="a.png", label="v.geojson")
