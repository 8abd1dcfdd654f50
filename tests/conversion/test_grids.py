import nibabel
import nrrd
import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
from helpers import (
    UTM,
    cli,
    convert,
    itk_affine,
    itk_image,
    nearest_by_pyproj,
    noise,
    npy,
    only,
    tiff,
    volume,
)

import chunkify
from chunkify import ChunkifyWarning, SourceError


def with_label(label, image=None, **options):
    volume("image.nrrd", noise(10, 12, 14) if image is None else image)
    volume("label.nrrd", label)
    return only(convert(image="image.nrrd", label="label.nrrd", **options))


@pytest.mark.parametrize("code", ["RPS", "LPI", "SLA", "AIR"])
def test_a_flipped_or_transposed_label_is_placed(code):
    label = noise(10, 12, 14, dtype="u1", high=5)
    case = with_label(sitk.DICOMOrient(itk_image(label), code), patch=4, shards=4)
    np.testing.assert_array_equal(case["label"][0], label)
    result = cli(
        "convert", "-o", "t.zarr", "--patch", 4, "--image", "image.nrrd", "--label", "label.nrrd"
    )
    assert "placed on the image's grid" in result.stderr


def test_an_offset_label_is_placed_by_its_position():
    case = with_label(itk_image(np.ones((3, 4, 5), "u1"), origin=(8, 22, 36)))
    with pytest.raises(SourceError, match="shifted off"):
        with_label(itk_image(np.ones((3, 4, 5), "u1"), origin=(6, 22, 36)))
    expected = np.zeros((10, 12, 14))
    expected[2:5, 1:5, :3] = 1
    np.testing.assert_array_equal(case["label"][0], expected)


def test_rounding_in_a_header_is_no_mismatch():
    label = noise(10, 12, 14, dtype="u1")
    case = with_label(itk_image(label, direction=np.eye(3) + 2e-8, origin=(10.001, 20, 30)))
    np.testing.assert_array_equal(case["label"][0], label)


def test_another_grid_is_refused_or_aligned_like_simpleitk():
    label = itk_image(
        noise(7, 9, 11, dtype="u1", high=4) * 10, spacing=(1.3, 2.9, 4.1), origin=(10.4, 20, 30)
    )
    with pytest.raises(SourceError, match=r"(?s)7 x 9 x 11.*10 x 12 x 14.*align=True"):
        with_label(label)
    expected = sitk.Resample(
        label, sitk.ReadImage("image.nrrd"), sitk.Transform(), sitk.sitkNearestNeighbor
    )
    np.testing.assert_array_equal(
        with_label(label, align=True)["label"][0], sitk.GetArrayFromImage(expected)
    )
    with pytest.raises(SourceError, match="do not overlap"):
        with_label(itk_image(noise(4, 4, 4), origin=(900, 0, 0)), align=True)


def test_respacing_equals_simpleitk_for_any_slab_size():
    image = itk_image(noise(30, 22, 24, dtype="f4"), direction=[0, 1, 0, -1, 0, 0, 0, 0, 1])
    volume("a.nrrd", image)
    first, second = (
        only(convert("a.nrrd", f"{n}.zarr", spacing=(2, 1.7, 2), chunks=3, shards=n))
        for n in (6, 60)
    )
    assert first["image"][...].tobytes() == second["image"][...].tobytes()
    np.testing.assert_allclose(first.spacing, (2, 1.7, 2))
    expected = sitk.Resample(
        image,
        first.shape[::-1],
        sitk.Transform(),
        sitk.sitkLinear,
        first.affine[:3, 3],
        first.spacing[::-1],
        image.GetDirection(),
    )
    np.testing.assert_allclose(first["image"][0], sitk.GetArrayFromImage(expected), rtol=1e-5)


def test_orient_crop_and_like():
    image = itk_image(noise(10, 12, 14))
    volume("a.nrrd", image)
    volume("like.nrrd", image[3:9, :, 1:5])
    for name, options, expected in (
        ("orient", {"orient": "air"}, sitk.DICOMOrient(image, "AIR")),
        ("crop", {"crop": "2:7,:,-4:"}, image[10:, :, 2:7]),
        ("like", {"like": "like.nrrd"}, image[3:9, :, 1:5]),
    ):
        case = only(convert("a.nrrd", f"{name}.zarr", **options))
        np.testing.assert_array_equal(case["image"][0], sitk.GetArrayFromImage(expected))
        np.testing.assert_allclose(case.affine, itk_affine(expected))


def test_mixed_grids_warn_once_and_median_and_like_mend_them():
    for n, spacing in enumerate((1, 2, 4)):
        volume(
            f"train/{n}.nrrd",
            noise(8, 8, 8),
            spacing=[spacing] * 3,
            direction=np.diag([1, 1, (-1) ** n]),
        )
    with pytest.warns(ChunkifyWarning, match="spacing='median'") as caught:
        convert("train", "mixed.zarr")
    assert len(caught) == 1
    store = convert("train", spacing="median", orient="LPS")
    assert [case.shape[0] for case in store.values()] == [4, 8, 16]
    volume("train/3.nrrd", noise(8, 8, 8), spacing=[8] * 3)
    volume("new.nrrd", noise(8, 8, 8), direction=-np.eye(3))
    assert convert("train", spacing="median", orient="LPS")["3"].spacing == (2, 2, 2)
    new = only(convert("new.nrrd", "new.zarr", patch=None, like="s.zarr"))
    np.testing.assert_allclose(new.affine[:3, :3], store["0"].affine[:3, :3])


@pytest.mark.parametrize("kind", ["raster", "volume"])
@pytest.mark.parametrize("method", ["linear", "cubic", "area"])
def test_nodata_does_not_bleed(kind, method):
    array = np.full((30, 30), 100, "f4")
    array[8:15, 9:20], array[25, 25] = -9999 if kind == "raster" else np.nan, np.nan
    path = tiff("a.tif", array, nodata=-9999) if kind == "raster" else npy("a.npy", array)
    for size in (47, 13):
        values = only(convert(path, resize=size, overwrite=True, interpolation=method))["image"][0]
        invalid = np.isnan(values) | (values == -9999)
        np.testing.assert_allclose(values[~invalid], 100)
        assert invalid.mean() == pytest.approx(78 / 900, abs=0.03)


def test_reprojection_is_exact_for_any_slab_size():
    label = noise(300, 280, dtype="u1", high=6)
    tiff("image.tif", noise(300, 280))
    tiff("label.tif", label, nodata=255)
    options = {"image": "image.tif", "label": "label.tif", "crs": "EPSG:32632"}
    stores = [convert(output=f"{n}.zarr", shards=(n, 320), **options) for n in (24, 400)]
    first, second = map(only, stores)
    assert first.crs == rasterio.CRS.from_epsg(32632)
    assert first["image"][...].tobytes() == second["image"][...].tobytes()
    expected = nearest_by_pyproj(first, label, UTM, 32633, 255)
    np.testing.assert_array_equal(first["label"][0], expected)
    [batch] = chunkify.Loader(stores[0], chunkify.GridWindows(size="all"), valid=True)
    np.testing.assert_array_equal(batch["valid"][0, 0], expected != 255)


def test_a_raster_crop_moves_the_transform():
    array = noise(30, 30)
    case = only(convert(tiff("a.tif", array), crop="17:23,:"))
    np.testing.assert_array_equal(case["image"][0], array[17:23])
    assert case.transform == UTM * rasterio.Affine.translation(0, 17)
    with pytest.raises(SourceError, match="leaves nothing"):
        convert("a.tif", "t.zarr", crop="40:50,:")


def test_float_labels_are_rounded_or_refused():
    label = np.zeros((10, 12, 14), "f4")
    label[1, 2, 3] = 2.9999998
    field = with_label(label)["label"]
    assert (field.dtype, field.stats.classes) == ("i4", {0: 1679, 3: 1})
    label[4, 5, 6] = 10.92
    with pytest.raises(SourceError, match=r"10.92 at \(4, 5, 6\)"):
        with_label(label)


def segmentation(path, layers, segments):
    header = {"space": "LPS", "space origin": [10, 20, 30], "kinds": ["list"] + ["domain"] * 3}
    header["space directions"] = np.vstack([np.full(3, np.nan), np.diag([1.0, 2, 3])])
    for n, (name, layer, value) in enumerate(segments):
        header |= {
            f"Segment{n}_Name": name,
            f"Segment{n}_Layer": layer,
            f"Segment{n}_LabelValue": value,
        }
    nrrd.write(path, np.stack(layers, axis=-1), header, index_order="C")


def test_slicer_segments_are_matched_by_name_across_cases():
    a, b = np.zeros((2, 4, 4, 4), "u1")
    a[0], b[2] = 1, 1
    segmentation("p.seg.nrrd", [a, b], [("liver", 0, 1), ("tumour", 1, 1)])
    segmentation("q.seg.nrrd", [a + 5 * b], [("tumour", 0, 1), ("liver", 0, 5)])
    volume("p.nrrd", noise(4, 4, 4))
    volume("q.nrrd", noise(4, 4, 4))
    store = convert(image="{case}.nrrd", label="{case}.seg.nrrd")
    assert store.classes == {0: "background", 1: "liver", 2: "tumour"}
    np.testing.assert_array_equal(store["p"]["label"][0], a + 2 * b)
    np.testing.assert_array_equal(store["q"]["label"][0], 2 * a + b)


def test_overlapping_masks_are_refused_ranked_or_kept():
    liver, tumour = np.zeros((2, 4, 4, 4), "u1")
    liver[:3], tumour[2:] = 1, 255
    volume("p/ct.nrrd", noise(4, 4, 4))
    volume("p/m/liver.nrrd", liver)
    volume("p/m/tumour.nrrd", tumour)
    options = {"image": "{case}/ct.nrrd", "label": "{case}/m/{class}.nrrd", "overwrite": True}
    with pytest.raises(SourceError, match=r"'tumour' overlaps 'liver' at \(2, 0, 0\).*overlap="):
        convert(**options)
    for extra, column in (
        ({"overlap": "first"}, [1, 1, 1, 2]),
        ({"overlap": "last"}, [1, 1, 2, 2]),
        ({"overlap": "first", "classes": "tumour,liver"}, [2, 2, 1, 1]),
    ):
        assert convert(**options, **extra)["p"]["label"][0, :, 0, 0].tolist() == column
    field = convert(**options, overlap="channels")["p"]["label"]
    assert (field.channels, field.stats.classes) == (("liver", "tumour"), {1: 48, 2: 32})
    np.testing.assert_array_equal(field[...], [liver, tumour > 0])


@pytest.mark.parametrize("suffix", ["nrrd", "nii", "npy"])
def test_a_label_saved_without_a_position_is_matched_by_shape(suffix):
    label = noise(10, 12, 14, dtype="u1", high=5)
    path = f"label.{suffix}"
    volume("image.nrrd", noise(10, 12, 14), spacing=(1, 1, 1), origin=(2, 3, 4))
    if suffix == "nrrd":
        nrrd.write(path, label, index_order="C")
    elif suffix == "nii":
        nibabel.Nifti1Image(label.T, None).to_filename(path)
    else:
        npy(path, label)
    store = convert(image="image.nrrd", label=path, crop="2:9,:,:", orient="RAS")
    np.testing.assert_array_equal(only(store)["label"][0], label[2:9, ::-1, ::-1])
    chunkify.export(store, "out.npy", field="label")
    np.testing.assert_array_equal(np.load("out.npy"), label[2:9])


def shifted(rows, columns):
    return UTM * rasterio.Affine.translation(columns, rows)


def test_class_masks_of_different_extents_all_load_and_export():
    tiff("m/road.tif", np.ones((4, 4), "u1"), shifted(1, 1))
    tiff("m/water.tif", np.uint8([[1, 0, 9]]), shifted(9, 9), nodata=9)
    store = convert(image=tiff("a.tif", noise(16, 16)), label="m/{class}.tif", patch=16)
    expected = np.full((16, 16), 255)
    expected[1:5, 1:5], expected[9, 9:11] = 1, (2, 0)
    [batch] = chunkify.Loader(store, chunkify.GridWindows(), label_fill=255)
    np.testing.assert_array_equal(batch["label"][0, 0], expected)
    with rasterio.open(*chunkify.export(store, "out.tif", field="label")) as file:
        np.testing.assert_array_equal(file.read(1, masked=True).filled(255), expected)
        assert file.transform == UTM


def test_a_crop_holds_for_a_flipped_label_and_for_one_outside_it():
    label = noise(8, 8, 8, dtype="u1", high=4)
    image = volume("a.nrrd", noise(8, 8, 8))
    volume("flipped.nrrd", label, origin=(17, 20, 30), direction=np.diag([-1, 1, 1]))
    volume("small.nrrd", label[:2, :2, :2], origin=(16, 20, 30))
    labels = {"flipped": "flipped.nrrd", "small": "small.nrrd"}
    store = convert(image=image, label=labels, crop="2:6,:,1:4")
    assert not only(store)["small"][...].any()
    found = sitk.ReadImage(*chunkify.export(store, "out.nrrd", field="flipped"))
    expected = sitk.ReadImage("flipped.nrrd")[4:7, :, 2:6]
    np.testing.assert_array_equal(sitk.GetArrayFromImage(found), sitk.GetArrayFromImage(expected))
    np.testing.assert_allclose(itk_affine(found), itk_affine(expected))


def test_a_crop_holds_under_like():
    array = noise(16, 16)
    case = only(convert(tiff("a.tif", array), like="a.tif", crop="2:6,4:9"))
    np.testing.assert_array_equal(case["image"][0], array[2:6, 4:9])
    assert case.transform == shifted(2, 4)


def test_like_a_raster_store_takes_its_crs_and_checks_its_unit():
    degrees = rasterio.Affine(1e-4, 0, 15, 0, -1e-4, 36), "EPSG:4326"
    for month in "abc":
        names = f"{month} red", f"{month} nir"
        tiff(
            f"{month}.tif",
            noise(2, 16, 16),
            *degrees,
            edit=lambda f, n=names: setattr(f, "descriptions", n),
        )
    old = convert(["a.tif", "b.tif"], crs=32633, spacing=10)["a"]
    new = only(convert("c.tif", "new.zarr", like="s.zarr"))
    assert (new.crs, new.spacing, new["image"].channels) == (old.crs, (10, 10), ("band1", "band2"))
    convert(tiff("utm.tif", noise(2, 9, 9)), "utm.zarr")
    with pytest.raises(SourceError, match=r"by the degree.*by the metre.*crs="):
        convert("c.tif", "other.zarr", like="utm.zarr")


def test_a_label_is_placed_within_a_coronal_plane():
    label = noise(8, 9, dtype="u1", high=4)
    for name, array, z, step in (("a", label, 5, 2), ("l", label[::-1], 19, -2)):
        header = {"space": "LPS", "space origin": [3, 4, z]}
        header["space directions"] = [[1, 0, 0], [0, 0, step]]
        nrrd.write(f"{name}.nrrd", array, header, index_order="C")
    case = only(convert(image="a.nrrd", label="l.nrrd"))
    np.testing.assert_array_equal(case["label"][0], label)
    np.testing.assert_allclose(case.affine, [[0, 1, 3], [2, 0, 5], [0, 0, 1]], atol=1e-9)
