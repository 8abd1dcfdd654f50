"""Without options a conversion is right, or it refuses before it writes."""

import json
import os
import shutil
import zlib
from pathlib import Path

import dicoms
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import (
    ROOT,
    UTM,
    cli,
    convert,
    itk_affine,
    itk_image,
    noise,
    npy,
    only,
    picture,
    ramp,
    tiff,
    volume,
    whole_batch,
)
from PIL import Image
from rasterio import Affine

import chunkify
from chunkify.errors import SourceError, UsageError

PAIRS = {"image": "images/{case}.png", "label": "masks/{case}.png"}
BOX = np.pad(np.ones((8, 8), "u1"), 4)


def refused(message, *sources, **options):
    with pytest.raises(SourceError, match=message):
        convert(*sources, **options)
    assert not Path("s.zarr").exists()


def geojson(squares):
    """Each is a class, a corner and an edge, in the units of a picture."""
    rings = [
        (name, [[x, y], [x + edge, y], [x + edge, y + edge], [x, y + edge], [x, y]])
        for name, x, y, edge in squares
    ]
    features = [
        {
            "type": "Feature",
            "properties": {"use": name},
            "geometry": {"type": "Polygon", "coordinates": [ring]},
        }
        for name, ring in rings
    ]
    Path("v.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return "v.geojson"


def test_masks_that_disagree_on_white_are_refused_also_in_an_update():
    for case, white in {"a": 1, "b": 255}.items():
        picture(f"images/{case}.png", BOX)
        picture(f"masks/{case}.png", BOX * white)
    refused("threshold=0", **PAIRS)
    assert list(convert(**PAIRS, threshold=0).classes) == [0, 1]
    assert list(convert(output="t.zarr", **PAIRS, classes="a=1,b=255").classes) == [0, 1, 255]
    os.rename("masks/b.png", "b.png")
    with pytest.warns(chunkify.ChunkifyWarning, match="Left out"):
        convert(output="u.zarr", **PAIRS, skip_bad=True)
    os.rename("b.png", "masks/b.png")
    with pytest.raises(SourceError, match="store of like= marks its object with 1"):
        convert(image="images/b.png", label="masks/b.png", output="v.zarr", like="u.zarr")
    with pytest.raises(SourceError, match="threshold=0.*overwrite=True"):
        convert(output="u.zarr", **PAIRS)
    assert list(chunkify.open("u.zarr")) == ["a"]


def test_a_page_keeps_its_spacing_and_its_shapes_still_count_pixels():
    tifffile.imwrite("a.tif", BOX, imagej=True, resolution=(2, 4), metadata={"unit": "um"})
    case = only(convert(image="a.tif", label=geojson([("cell", 4, 4, 8)])))
    assert case.spacing == pytest.approx((0.00025, 0.0005))
    np.testing.assert_array_equal(case["label"][0], BOX)
    assert only(convert("a.tif", "t.zarr", spacing=0.0005)).shape == (8, 16)


@pytest.mark.parametrize("overlap", ["refuse", "channels"])
def test_a_class_of_small_shapes_keeps_a_pixel(overlap):
    shapes = geojson([("field", 1, 1, 6), ("hut", 10.6, 12.6, 0.8), ("hut", 99, 99, 0.5)])
    store = convert(image=picture("a.png", BOX), label=shapes, burn="use", overlap=overlap)
    label = only(store)["label"][...]
    [[y, x]] = np.argwhere(label[1] if overlap == "channels" else label[0] == 2)
    assert y in (12, 13)
    assert x in (10, 11)


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_classes_that_share_a_new_voxel_all_stay(method):
    label = np.zeros((12, 12, 12), "u1")
    label[0, 0, :3] = 1, 2, 3
    path = volume("a.nrrd", label, spacing=(1, 1, 1))
    store = convert(
        label=path, spacing=4, interpolation=f"label:{method}", shards="1,3,3", chunks=1
    )
    assert np.bincount(only(store)["label"][...].ravel()).tolist() == [24, 1, 1, 1]
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


def test_cases_are_turned_to_one_orientation_and_records_and_exports_follow():
    body = itk_image(ramp(6, 8, 10))
    for name, code in {"a": "LPS", "b": "LPS", "c": "SRA"}.items():
        volume(f"in/{name}.nrrd", sitk.DICOMOrient(body, code))
    store = convert("in")
    volume("in/d.nrrd", sitk.DICOMOrient(body, "RAI"))
    for case in convert("in").values():
        np.testing.assert_array_equal(case["image"][0], ramp(6, 8, 10))
    file = sitk.ReadImage("in/c.nrrd")
    back = sitk.ReadImage(*chunkify.export(store, "c.nrrd", case="c"))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(back), sitk.GetArrayFromImage(file))
    np.testing.assert_allclose(itk_affine(back), itk_affine(file))
    record = {"image_path": "in/c.nrrd", "pad": ((1, 0), (0, 0), (0, 2))}
    record |= {"z_start": 1, "z_end": 4, "y_start": 2, "y_end": 7, "x_start": 0, "x_end": 2}
    [batch] = chunkify.Loader(store, chunkify.ListedWindows.from_records([record]))
    crop = sitk.ConstantPad(file[0:2, 2:7, 1:4], (0, 0, 1), (2, 0, 0))
    expected = sitk.GetArrayFromImage(sitk.DICOMOrient(crop, "LPS"))
    np.testing.assert_array_equal(batch["image"][0, 0], expected)


def test_a_map_with_south_up_is_turned_like_the_others():
    tiff("in/a.tif", ramp(8, 8))
    tiff("in/b.tif", ramp(8, 8)[::-1], UTM * Affine.translation(0, 8) * Affine.scale(1, -1))
    np.testing.assert_array_equal(*whole_batch(convert("in"))["image"])


def test_named_bands_are_matched_between_cases_and_between_images():
    values = {"red": 1, "green": 2, "nir": 3}
    for path, names in {
        "old/a": "red green nir",
        "old/b": "nir red green",
        "new/a": "nir green red",
        "new/b": "nir green red",
    }.items():
        bands = np.array([np.full((8, 8), values[name], "u1") for name in names.split()])
        tiff(
            f"{path}.tif",
            bands,
            edit=lambda file, n=names: setattr(file, "descriptions", n.split()),
        )
    images = {date: f"{date}/{{case}}.tif" for date in ("old", "new")}
    for channels, expected in ((None, [1, 2, 3]), ("nir,red", [3, 1])):
        batch = whole_batch(convert(image=images, channels=channels, overwrite=True))
        assert (
            batch["old"][:, :, 0, 0].tolist() == batch["new"][:, :, 0, 0].tolist() == [expected] * 2
        )


def test_a_scene_without_the_tag_has_the_others_nodata():
    values = np.where(BOX, 2000, 0).astype("u2")
    tiff("in/tagged.tif", values, nodata=0)
    tiff("in/bare.tif", values)
    assert convert("in")["bare"]["image"].stats.mean[0] == 2000
    tiff("in/bare2.tif", values)
    shutil.rmtree("s.zarr")
    refused("nodata='image:0'", "in")
    assert convert("in", nodata="image:0")["bare2"]["image"].stats.mean[0] == 2000


@pytest.mark.parametrize("more", [{}, {"spacing": 1.5}], ids=str)
def test_a_mask_that_is_shifted_off_its_image_is_refused(more):
    label = np.pad(np.ones((4, 4, 4), "u1"), 2)
    files = {
        "image": volume("a.nrrd", noise(8, 8, 8)),
        "label": volume("b.nrrd", label, origin=(13, 20, 30)),
    }
    refused("shifted off.*align=True", **files, **more)
    assert only(convert(**files, align=True))["label"][0].sum() == 48


@pytest.mark.parametrize("stored", ["u2", "i2"])
def test_monochrome1_is_inverted_as_itk_does_in_every_kind_of_file(stored):
    body = noise(3, 8, 8, dtype=stored)
    tags = {"PhotometricInterpretation": "MONOCHROME1"}
    dicoms.series("in/ordinary", body, range(3), **tags)
    dicoms.enhanced("in/enhanced/all.dcm", body, range(3), **tags)
    store = convert("in")
    np.testing.assert_array_equal(store["enhanced"]["image"][...], store["ordinary"]["image"][...])


def test_missing_slices_are_refused_once_and_a_change_of_thickness_never():
    dicoms.series("in/a", noise(6, 8, 8), [0, 1, 2, 8, 9, 10])
    refused("6 mm apart.*accept='slice-gaps'", "in", spacing=1)
    convert("in", spacing=1, accept="slice-gaps")
    dicoms.series("in/b", noise(6, 8, 8), [0, 1, 2, 4, 6, 8])
    assert len(convert("in", spacing=1)) == 2


def test_a_missing_mask_of_a_class_and_a_wrong_count_are_refused():
    for case in "ab":
        volume(f"imagesTr/{case}_0000.nrrd", noise(8, 8, 8))
        for path in (f"labelsTr/{case}.nrrd", f"masks/{case}/liver.nrrd"):
            volume(path, np.ones((8, 8, 8), "u1"))
    volume("masks/a/kidney.nrrd", np.zeros((8, 8, 8), "u1"))
    files = {"image": "imagesTr/{case}_0000.nrrd", "label": "masks/{case}/{class}.nrrd"}
    refused("'b' has no mask for kidney.*optional='label'", **files)
    assert len(convert(output="t.zarr", **files, optional="label")) == 2
    assert len(convert(output="u.zarr", **files, classes="liver")) == 2
    described = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "organ": 1}}
    Path("dataset.json").write_text(
        json.dumps(described | {"numTraining": 5, "file_ending": ".nrrd"})
    )
    refused("numTraining is 5", "dataset.json")
    assert len(convert("dataset.json", accept="case-count")) == 2


def test_world_keypoints_on_nifti_say_which_world():
    volume("a.nii", noise(16, 16, 16), spacing=(1, 1, 1), origin=(-8, -8, 0))
    Path("a.csv").write_text("x,y,z\n3,4,5\n")
    files = {"image": "{case}.nii", "keypoints": "{case}.csv"}
    refused("keypoint_coords='ras' or keypoint_coords='lps'", **files, keypoint_coords="world")
    for coords, expected in {"lps": [5, 12, 11], "ras": [5, 4, 5]}.items():
        store = convert(**files, keypoint_coords=coords)
        assert whole_batch(store)["keypoints"].tolist() == [[expected]]


def test_lists_of_keypoints_of_different_lengths_need_names():
    for case, rows in {"a": "1,2\n3,4\n", "b": "3,4\n"}.items():
        picture(f"{case}.png", BOX)
        Path(f"{case}.csv").write_text("x,y\n" + rows)
    refused("accept='uneven-keypoints'", image="{case}.png", keypoints="{case}.csv")


def test_a_renamed_file_is_stored_once_and_a_mirrored_one_is_another():
    npy("in/a.npy", ramp(8, 8))
    npy("in/b.npy", noise(8, 8))
    Path("a.csv").write_text("case,grade\na,1\nb,2\n")
    convert("in", attrs="a.csv")
    os.rename("in/b.npy", "in/c.npy")
    os.remove("in/a.npy")
    npy("in/d.npy", ramp(8, 8)[::-1])
    store = convert("in")
    assert (list(store), store["c"].attrs) == (["a", "c", "d"], {"grade": 2})


def holds(text, folder="s.zarr"):
    """Whether any file has a text, plainly or in a zlib stream."""
    for data in (path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()):
        for start in (at for at, byte in enumerate(data) if byte == 0x78):
            try:
                data += zlib.decompressobj().decompress(data[start:])
            except zlib.error:
                continue
        if text.encode() in data:
            return True
    return False


def test_a_table_of_pseudonyms_hides_the_paths_and_its_recipe_finds_them():
    npy("SURNAME/ct.npy", noise(8, 8))
    Path("m.csv").write_text("case,scan,unused\ns1,SURNAME/ct.npy,SURNAME/pet.npy\n")
    Path("r.toml").write_text('manifest = "m.csv"\nimage = "scan"\n')
    convert(image="SURNAME/ct.npy", output="plain.zarr")
    store = convert(config="r.toml")
    assert (holds("SURNAME", "plain.zarr"), holds("SURNAME")) == (True, False)
    assert convert(config="r.toml") == store
    assert "recipe.toml" in cli("verify", "s.zarr", "--sources").output
    assert cli("verify", "s.zarr", "--sources", "r.toml").exit_code == 0
    record = {"image_path": "SURNAME/ct.npy", "y_start": 0, "y_end": 4, "x_start": 0, "x_end": 4}
    assert len(chunkify.Loader(store, chunkify.ListedWindows.from_records([record]))) == 1
    Path("n.csv").write_text(f"case,scan\ns2,{shutil.copy('SURNAME/ct.npy', 'copy.npy')}\n")
    with pytest.raises(UsageError, match="image of 's2' already"):
        convert(manifest="n.csv", image="scan")
    npy("OTHER/ct.npy", noise(8, 8, seed=1))
    Path("m.csv").write_text("case,scan\ns1,OTHER/ct.npy\n")
    assert "differs" in cli("verify", "s.zarr", "--sources", "--config", "r.toml").output
    with pytest.raises(UsageError, match="other cases of the same names"):
        convert(config="r.toml")


def test_an_old_store_prepares_new_cases_as_it_did_the_old():
    shutil.copytree(ROOT / "tests/fixtures/format2/slices.zarr", "old.zarr")
    exif = Image.Exif()
    exif[274] = 3
    picture("a.png", BOX, palette=[(0, 0, 0), (9, 9, 9)])
    like = {"patch": None, "like": "old.zarr"}
    assert only(convert("a.png", "new.zarr"))["image"][...].max() == 9
    assert only(convert("a.png", "like.zarr", **like))["image"][...].max() == 1
    refused("accept='unturned'", picture("b.png", BOX, exif=exif), **like)


def test_small_classes_in_spread_greys_are_no_smoothed_edge():
    mask = np.zeros((64, 64), "u1")
    mask[:32], mask[40:44, :20], mask[50:54, :20], mask[58:62, :20] = 255, 64, 128, 192
    assert len(convert(label=picture("a.png", mask)).classes) == 5
