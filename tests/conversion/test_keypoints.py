"""Keypoints from every format must stay on the spot that they mark."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio.warp
from helpers import UTM, batch_of, cli, convert, itk_image, npy, only, tiff, volume
from PIL import Image
from scipy.io import savemat

import chunkify
from chunkify import CenteredWindows, SourceError, UsageError
from chunkify import augment as A

XY = np.array([[30, 11], [8.5, 25], [41, 30]])
NAMED = "name,x,y\nnose,30,11\nleft,8.5,25\nright,41,30\n"


def spots(shape, points, sigma=2.0):
    """A channel for each point, with a round spot on it."""
    offsets = np.indices(shape)[None] - np.reshape(points, (len(points), -1, *[1] * len(shape)))
    return np.exp(-(offsets**2).sum(axis=1) / (2 * sigma**2)).astype("f4")


def centres(planes):
    indexes = np.indices(planes.shape[1:]).reshape(planes.ndim - 1, -1)
    flat = planes.reshape(len(planes), -1)
    return flat @ indexes.T / flat.sum(axis=1, keepdims=True)


def picture(name="a", shape=(40, 50)):
    Path("p").mkdir(exist_ok=True)
    Image.fromarray(np.zeros(shape, "u1")).save(f"p/{name}.png")


def text(content):
    return lambda path: Path(path).write_text(content)


def as_json(data):
    return text(json.dumps(data))


@pytest.mark.parametrize(
    ("suffix", "write", "options"),
    [
        ("csv", text(NAMED), {}),
        ("csv", text("Landmarks\r\n Y ;X\r\n11;30\r\n25;8,5\r\n30;41\r\n"), {}),
        ("csv", text("row,col\n11,30\n25,8.5\n30,41\n"), {}),
        ("csv", text("x,y\n31,12\n9.5,26\n42,31\n"), {"keypoint_coords": "matlab"}),
        ("csv", lambda path: np.savetxt(path, XY, delimiter=","), {"keypoint_coords": "xy"}),
        ("txt", lambda path: np.savetxt(path, XY, header="x y"), {"keypoint_coords": "xy"}),
        ("npy", lambda path: np.save(path, XY[:, ::-1]), {"keypoint_coords": "index"}),
        ("json", as_json(XY.tolist()), {"keypoint_coords": "xy"}),
        ("json", as_json({"id": 4, "points": XY.tolist()}), {"keypoint_coords": "xy"}),
        ("json", as_json(dict(zip("abc", XY.tolist(), strict=True))), {"keypoint_coords": "xy"}),
        ("json", as_json([{"Y": y, "X": x} for x, y in XY.tolist()]), {}),
        ("json", as_json({"y": XY[:, 1].tolist(), "x": XY[:, 0].tolist()}), {}),
        (
            "mat",
            lambda path: savemat(path, {"p": XY.T + 1, "pose": np.ones(7)}),
            {"keypoint_coords": "matlab"},
        ),
        (
            "mat",
            lambda path: savemat(path, {"a": 2 * XY, "s": {"b": XY}}),
            {"keypoint_coords": "xy", "array": "s.b"},
        ),
    ],
)
def test_every_format_gives_the_same_points(suffix, write, options):
    picture()
    write(f"p/a.{suffix}")
    store = convert("p", keypoints=f"p/{{case}}.{suffix}", **options)
    np.testing.assert_array_equal(only(store).keypoints, XY[:, ::-1])


@pytest.mark.parametrize("system", ["LPS", "RAS"])
@pytest.mark.parametrize("suffix", ["mrk.json", "fcsv"])
def test_slicers_markups_follow_a_volume_to_its_new_grid(system, suffix):
    index, turned = (9.0, 14.5, 20.0), [[0, -1, 0], [-1, 0, 0], [0, 0, 1]]
    image = itk_image(spots((20, 30, 40), [index])[0], direction=turned)
    x, y, z = np.multiply(
        image.TransformContinuousIndexToPhysicalPoint(index[::-1]),
        (1, 1, 1) if system == "LPS" else (-1, -1, 1),
    )
    marks = [
        {"label": "apex", "position": [x, y, z]},
        {"label": "base", "position": "", "positionStatus": "undefined"},
    ]
    as_json({"markups": [{"coordinateSystem": system, "controlPoints": marks}]})("a.mrk.json")
    rows = f"1,{x},{y},{z},0,0,0,1,1,1,0,apex,,\n2,,,,0,0,0,1,1,1,0,base,,\n"
    text(f"# CoordinateSystem = {system}\n{rows}")("a.fcsv")
    options = {"spacing": 1.5, "orient": "RAS", "crop": "1:,2:,3:"}
    store = convert(volume("a.nrrd", image), keypoints=f"a.{suffix}", **options)
    assert store.keypoints == ("apex", "base")
    expected = [centres(only(store)["image"][:])[0], [np.nan] * 3]
    np.testing.assert_allclose(only(store).keypoints, expected, atol=0.05)


def test_world_points_follow_a_reprojection():
    x, y = rasterio.transform.xy(UTM, 20, 33)
    text(f"x,y\n{x},{y}\n")("a.csv")
    options = {"keypoints": "a.csv", "crs": "EPSG:4326"}
    with pytest.raises(UsageError, match="Add keypoint_coords="):
        convert(tiff("a.tif", spots((50, 60), [(20, 33)])), **options)
    case = only(convert("a.tif", keypoint_coords="world", **options))
    np.testing.assert_allclose(case.keypoints, centres(case["image"][:]), atol=0.05)


@pytest.mark.parametrize(
    ("resize", "shape"), [("min=24", (24, 30)), ("max = 75", (60, 75)), (32, (32, 32))]
)
def test_points_follow_a_resize(resize, shape):
    text(NAMED)("a.csv")
    case = only(
        convert(
            tiff("a.tif", spots((40, 50), XY[:, ::-1]), None, None),
            keypoints="a.csv",
            resize=resize,
        )
    )
    assert case.shape == shape
    np.testing.assert_allclose(case.keypoints, centres(case["image"][:]), atol=0.05)


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize(
    ("steps", "error"),
    [
        (None, 1e-3),
        ([A.Rot90(), A.Shift(2), A.Flip(swap=[(0, 2)])], 1e-3),
        ([A.Rotate(180), A.Zoom(0.8, 1.1), A.Flip(swap=[(0, 2)]), A.Shift(1.5)], 0.05),
        ([A.ResizedCrop((0.8, 1)), A.Rotate(20)], 0.05),
        ([A.Elastic(5, 14), A.Rotate(20)], 0.25),
    ],
)
def test_points_follow_every_step(ndim, steps, error):
    points = np.array([[27, 30, 33], [31.5, 25, 29], [34, 35, 26.2]])[:, -ndim:]
    image = npy("a.npy", spots((60,) * ndim, points, 1.5))
    options = {"keypoint_coords": "index"}
    store = convert(image, keypoints=npy("k.npy", points), channel_axis=0, patch=44, **options)
    batch = batch_of(store, steps, 6, windows=chunkify.ListedWindows("a", [[8] * ndim] * 6))
    assert (batch["keypoints"].dtype, batch["keypoints"].shape) == ("f4", (6, 3, ndim))
    for row, planes in enumerate(batch["image"]):
        is_mirrored = steps and np.linalg.det(batch["matrix"][row]) < 0
        expected = centres(planes)[:: -1 if is_mirrored else 1]
        np.testing.assert_allclose(batch["keypoints"][row], expected, atol=error)


def test_one_table_serves_all_cases_and_names_line_points_up():
    picture("a")
    picture("b")
    text("case,name,x,y\na.png,eye,1,2\na.png,ear,,\nb.png,ear,5,6\nb.png,tail,7,8\n")("k.csv")
    done = cli("convert", "p", "-o", "s.zarr", "--patch", 8, "--keypoints", "k.csv")
    assert "absent from a, b" in done.output
    found = batch_of(chunkify.open("s.zarr"), None, windows=CenteredWindows(None, size=(40, 50)))
    absent = [np.nan] * 2
    np.testing.assert_equal(
        found["keypoints"], [[[2, 1], absent, absent], [absent, [6, 5], [8, 7]]]
    )


@pytest.mark.parametrize("rows", ["x,y\n1,2\n,\n3,4\n,\n", "1\t2\n\t\n3\t4\n"])
def test_an_empty_row_keeps_its_points_place(rows):
    picture()
    text(rows)("a.csv")
    store = convert("p", keypoints="a.csv", keypoint_coords="xy")
    np.testing.assert_equal(only(store).keypoints, [[2, 1], [np.nan] * 2, [4, 3]])


def test_a_single_case_takes_only_its_own_rows():
    picture()
    text("case,x,y\nb,1,2\na,3,4\n")("k.csv")
    assert only(convert("p", keypoints="k.csv")).keypoints.tolist() == [[4, 3]]


def test_an_update_takes_changed_points():
    picture()
    text(NAMED)("a.csv")
    text("image,points\np/a.png,a.csv\n")("m.csv")
    options = {"manifest": "m.csv", "image": "image"}
    assert convert(**options).keypoints == ()
    assert convert(keypoints="points", **options).keypoints[0] == "nose"
    text("name,x,y\nright,1,2\nleft,3,4\nnose,5,6\n")("a.csv")
    assert only(convert(keypoints="points", **options)).keypoints.tolist() == [
        [6, 5],
        [4, 3],
        [2, 1],
    ]
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    with pytest.raises(UsageError, match=r"has keypoints\. Give keypoints="):
        convert(**options)


@pytest.mark.parametrize(
    ("suffix", "write", "message"),
    [
        ("csv", text("x,y\n1,two\n"), "line 2: y is 'two'"),
        ("csv", text("x,y,z\n1,2,3\n"), "its case has 2 axes"),
        ("csv", text("u,v\n1,2\n"), "axes named x, y and z"),
        ("csv", text("0,1\n5,6\n"), "numbers of the columns"),
        ("json", text('[{"x": 1, "y": 2}, {"x": 3}]'), "lacks an axis"),
        ("mat", lambda path: savemat(path, {"a": XY, "b": XY[0]}), "with array="),
        ("csv", text("name,x,y\neye,1,2\neye,3,4\n"), "repeats or lacks a name"),
        ("json", text("[[1, 2], [3]]"), "equally many numbers"),
        ("json", text("[[1, 2],"), "is not valid JSON"),
        (
            "mat",
            lambda path: savemat(path, {"a": XY, "b": XY}),
            "Choose the keypoints with array=",
        ),
        ("mat", lambda path: savemat(path, {"a": XY[:2]}), "rows or its columns"),
        ("xml", text("<a/>"), "no format for keypoints"),
    ],
)
def test_a_file_that_is_unclear_is_refused(suffix, write, message):
    picture()
    write(f"a.{suffix}")
    with pytest.raises(SourceError, match=message):
        convert("p", keypoints=f"{{case}}.{suffix}", keypoint_coords="xy")


def test_a_missing_file_and_points_off_the_picture_are_pointed_out():
    picture("a", (10, 50))
    picture("b")
    npy("a.npy", XY)
    arguments = "convert p -o s.zarr --patch 8 --keypoints {case}.npy --keypoint-coords index"
    assert "b.npy is missing" in cli(*arguments.split()).output
    assert "--accept stray-keypoints" in cli(*arguments.split(), "--skip-bad").output
    assert cli(*arguments.split(), "--skip-bad", "--accept", "stray-keypoints").exit_code == 0


TABLES_OF_ALL_CASES = {
    "wide": "filename,left eye_x,left eye_y,right eye_x,right eye_y\na.npy,,,3,4\nb.npy,5,6,7,8\n",
    "wide, with semicolons": "Nr;Left eye.X;Left eye.Y;Right eye.X;Right eye.Y\r\n"
    "a;;;3,0;4\r\nb;5;6;7;8\r\n",
    "with flags": "image,left eye_x,left eye_y,left eye_v,right eye_x,right eye_y,right eye_v\n"
    "a,0,0,0,3,4,2\nb,5,6,2,7,8,1\n",
    "long": "file,name,x,y\na,right eye,3,4\nb,left eye,5,6\nb,right eye,7,8\n",
}


@pytest.mark.parametrize("form", TABLES_OF_ALL_CASES)
def test_one_table_for_all_pictures_in_its_usual_forms(form):
    for name in "ab":
        npy(f"images/{name}.npy", np.ones((16, 16), "u1"))
    Path("points.csv").write_text(TABLES_OF_ALL_CASES[form])
    store = convert("images", keypoints="points.csv", keypoint_coords="xy", case_column="Nr")
    np.testing.assert_array_equal(store["a"].keypoints, [[np.nan, np.nan], [4, 3]])
    np.testing.assert_array_equal(store["b"].keypoints, [[6, 5], [8, 7]])
    chunkify.Loader(store, CenteredWindows(None)).setup.save("setup.json")
    names = chunkify.Setup.load("setup.json").keypoints
    assert [name.lower() for name in names] == ["left eye", "right eye"]
