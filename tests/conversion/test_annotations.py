"""Data lists and annotations, as MONAI, nnU-Net, QuPath, COCO, Slicer and DeepLabCut save them."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from helpers import convert, noise, only, picture, tiff, volume

import chunkify
from chunkify import ChunkifyWarning, SourceError


def save(path, data):
    Path(path).write_text(data if isinstance(data, str) else json.dumps(data))
    return path


def entry(case, **more):
    images = [volume(f"{case}/{case}_{name}.nii.gz", noise(4, 4, 4)) for name in ("t1", "t1ce")]
    label = volume(f"{case}/{case}_seg.nii.gz", noise(4, 4, 4, dtype="u1", high=3))
    return {"image": images, "label": label, **more}


def sides(store):
    return [(list(train), list(val)) for train, val in store.folds(by="fold")]


def test_a_data_lists_validation_cases_are_its_split():
    listed = {"training": [entry("a"), entry("b")], "validation": [entry("c")], "numTraining": 2}
    store = convert(save("list.json", listed))
    assert sides(store) == [(["a", "b"], ["c"])]
    assert store["c"]["image"].shape == (2, 4, 4, 4)


def test_a_data_lists_folds_never_train_on_its_validation_cases():
    training = [entry(case, fold=at % 2) for at, case in enumerate("abc")]
    store = convert(save("list.json", {"training": training, "validation": [entry("d")]}))
    assert sides(store) == [(["b"], ["a", "c"]), (["a", "c"], ["b"])]
    assert store["d"].attrs["split"] == "validation"


def test_a_tiff_has_the_spacing_of_nnunets_file_also_without_its_data_set():
    Path("new").mkdir()
    tifffile.imwrite("new/a_0000.tif", noise(6, 8, 8))
    for spacing in ((5, 1, 2), (4, 1, 2.5)):
        save("new/a.json", {"spacing": spacing})
        assert only(convert("new")).spacing == spacing
    save("new/a.json", {"spacing": "wide"})
    with pytest.raises(SourceError, match="three lengths"):
        convert("new")


@pytest.mark.parametrize("is_bare", [False, True])
def test_qupaths_classes(is_bare):
    def feature(x, **classification):
        ring = [[x, 2], [x + 4, 2], [x + 4, 6], [x, 6], [x, 2]]
        shape = {"type": "Polygon", "coordinates": [ring]}
        return {
            "type": "Feature",
            "geometry": shape,
            "properties": {"classification": classification},
        }

    shapes = [
        feature(0, name="Tumor", color=[1, 0, 0]),
        feature(5, name="Tumor"),
        feature(10, names=["Stroma", "Positive"]),
    ]
    save("a.geojson", shapes if is_bare else {"type": "FeatureCollection", "features": shapes})
    image = picture("a.png", np.zeros((16, 16), "u1"))
    store = convert(image=image, label="a.geojson", burn="classification")
    assert store.classes == {0: "background", 1: "Stroma: Positive", 2: "Tumor"}
    assert only(store)["label"][0, 3, 1::5].tolist() == [2, 2, 1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("k.csv", "x,y,v\n10,12,2\n0,0,0\n3,2,1\n"),
        ("k.csv", "X;Y;Visible\n10;12;TRUE\n0;0;FALSE\n3;2;TRUE\n"),
        ("k.csv", "name,x,y\na,10,12\nb,,\nc,3,2\nTotal,13,14\n"),
        ("k.txt", "10 12 2\n0 0 0\n3 2 1\n"),
        ("k.json", [[10, 12, 2], [0, 0, 0], [3, 2, 1]]),
        ("k.json", {"a": [10, 12, 2], "b": [0, 0, 0], "c": [3, 2, 2]}),
        ("k.json", {"x": [10, 0, 3], "y": [12, 0, 2], "v": [1, 0, 1]}),
        ("k.json", [{"x": 10, "y": 12}, {"x": 0, "y": 0, "visible": False}, {"x": 3, "y": 2}]),
        (
            "k.csv",
            "scorer,,,m,m,m,m,m,m\nbodyparts,,,a,a,b,b,c,c\ncoords,,,x,y,x,y,x,y\n"
            "labeled-data,film,a.png,10,12,,,3,2\nlabeled-data,film,other.png,1,1,1,1,1,1\n",
        ),
    ],
)
def test_an_absent_keypoint_is_nan(name, content):
    image = picture("a.png", np.zeros((16, 16), "u1"))
    case = only(convert(image, keypoints=save(name, content), keypoint_coords="xy"))
    np.testing.assert_array_equal(case.keypoints, [[12, 10], [np.nan, np.nan], [2, 3]])


@pytest.mark.parametrize("line_break", ["", "\n"])
def test_a_point_that_slicer_never_placed_is_absent(line_break):
    lines = (
        f"{n},11,22,33,0,0,0,1,1,1,0,p{n},,{line_break},{status},0\n"
        for n, status in enumerate("23")
    )
    save("a.fcsv", "# CoordinateSystem = LPS\n" + "".join(lines))
    case = only(convert(volume("a.nrrd", noise(4, 4, 4)), keypoints="a.fcsv"))
    np.testing.assert_allclose(case.keypoints, [[1, 1, 1], [np.nan] * 3])


def test_a_blank_coordinate_is_a_point_outside():
    store = convert(tiff("a.tif", noise(16, 16)))
    save("p.csv", "x,y\n500015,3999985\n,3999985\n")
    with pytest.raises(SourceError, match="line 3"):
        chunkify.PointWindows("p.csv", x="x", y="y")
    points = chunkify.PointWindows("p.csv", x="x", y="y", outside="drop", crs=32633)
    with pytest.warns(ChunkifyWarning, match="line 3"):
        assert len(next(iter(chunkify.Loader(store, points, 4)))["image"]) == 1


@pytest.mark.parametrize("source", ["in.tar.gz", "in.tar.gz/*.nrrd"])
def test_a_tar_archive_is_named_as_the_cause(source):
    with tarfile.open("in.tar.gz", "w:gz") as archive:
        archive.add(volume("a.nrrd", noise(4, 4, 4)))
    with pytest.raises(SourceError, match="in.tar.gz is an archive.*Unpack"):
        convert(source)


def test_a_row_of_units_leaves_attrs_numbers():
    save("a.csv", "case,weight\n-,kg\na,71.5\n")
    assert only(convert(tiff("a.tif", noise(16, 16)), attrs="a.csv")).attrs == {"weight": 71.5}
