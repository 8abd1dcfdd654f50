"""Stores in the field's own tools, and exported files in their formats' readers."""

import subprocess
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
import services
import SimpleITK as sitk
import xarray
import zarr
from helpers import (
    UTM,
    cli,
    convert,
    itk_affine,
    itk_image,
    nibabel_affine,
    noise,
    npy,
    only,
    pairs,
    tiff,
    volume,
)

import chunkify


def ome_case():
    _, patterns = pairs(1)
    volume("rgb.nrrd", noise(12, 20, 24, 3), vector=True)
    case = only(
        convert(image={"image": patterns["image"], "rgb": "rgb.nrrd"}, label=patterns["label"])
    )
    return case, Path(case["image"].path).parent


def test_a_volume_is_ome_zarr_and_opens_in_xarray():
    import yaozarrs

    case, group = ome_case()
    yaozarrs.validate_zarr_store(group)
    [scale, translation] = zarr.open_group(group).attrs["ome"]["multiscales"][0]["datasets"][0][
        "coordinateTransformations"
    ]
    assert (scale["scale"], translation["translation"]) == ([1, 3, 2, 1], [0, 30, 20, 10])
    with warnings.catch_warnings():
        warnings.simplefilter("error", zarr.errors.ZarrUserWarning)
        tree = xarray.open_datatree("s.zarr", engine="zarr", consolidated=False)
    np.testing.assert_array_equal(tree[f"cases/{group.name}/labels/label/0"], case["label"][0])


def test_the_strictest_ome_validator():
    models = pytest.importorskip("ome_zarr_models.v05", reason="ome-zarr-models needs Python 3.12")
    group = zarr.open_group(ome_case()[1], mode="r")
    assert models.Image.from_zarr(group).labels.attributes.ome.labels == ["label"]
    assert models.ImageLabel.from_zarr(group["labels/label"]).attributes.ome.version == "0.5"


@pytest.fixture(params=[UTM, UTM * rasterio.Affine.rotation(20)], ids=["north-up", "rotated"])
def raster_case(request):
    label = noise(30, 40, dtype="u1", high=4) - 1
    tiff("a.tif", noise(2, 30, 40), request.param, nodata=7)
    tiff("l.tif", label, request.param)
    return only(convert(image="a.tif", label="l.tif"))


def test_a_raster_opens_in_rioxarray(raster_case):
    import rioxarray  # noqa: F401

    dataset = xarray.open_zarr(
        Path(raster_case["image"].path).parent, consolidated=False, decode_coords="all"
    )
    for name in raster_case.fields:
        assert dataset[name].rio.crs == raster_case.crs
        assert dataset[name].rio.transform().almost_equals(raster_case.transform)
        np.testing.assert_array_equal(dataset[name], raster_case[name][...].squeeze(), strict=True)


@pytest.mark.parametrize(("field", "nodata"), [("image", 7), ("label", 255)])
def test_a_raster_opens_in_gdal(raster_case, field, nodata):
    translate = Path(services.program("gdal_translate"))
    version = subprocess.run(
        [translate, "--version"], capture_output=True, text=True, check=True
    ).stdout
    if tuple(map(int, version.split()[1].split(".")[:2])) < (3, 13):
        pytest.skip("sharded Zarr needs GDAL 3.13")
    environment = {"PROJ_DATA": str(translate.parent.parent / "share/proj")}
    subprocess.run([translate, raster_case[field].path, "out.tif"], check=True, env=environment)
    with rasterio.open("out.tif") as file:
        assert (file.crs, file.nodata) == (raster_case.crs, nodata)
        assert file.transform.almost_equals(raster_case.transform)
        np.testing.assert_array_equal(file.read(), raster_case[field][...])


@pytest.mark.parametrize("options", [{}, {"orient": "SAL"}])
@pytest.mark.parametrize("channels", [1, 2])
def test_export_returns_a_volumes_values_and_geometry(options, channels):
    array = noise(5, 6, 7, channels)
    image = itk_image(
        array.squeeze(), direction=[0.6, -0.8, 0, 0.8, 0.6, 0, 0, 0, -1], vector=channels > 1
    )
    convert(volume("a.nrrd", image), **options)
    for suffix in (".nrrd", ".nii", ".nii.gz", ".npy"):
        assert cli("export", "s.zarr", "-o", f"out/{{case}}{suffix}").stdout == f"out/a{suffix}\n"
    expected = np.moveaxis(array, -1, 0).squeeze()
    np.testing.assert_array_equal(np.load("out/a.npy"), expected, strict=True)
    back = sitk.ReadImage("out/a.nrrd")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(back), array.squeeze(), strict=True)
    np.testing.assert_allclose(itk_affine(back), itk_affine(image), atol=1e-12)
    for back in map(nibabel.load, ("out/a.nii", "out/a.nii.gz")):
        np.testing.assert_array_equal(np.asanyarray(back.dataobj).T, expected, strict=True)
        np.testing.assert_allclose(nibabel_affine(back), itk_affine(image), atol=1e-5)


def test_export_returns_a_rasters_values_geometry_and_validity():
    def edit(file):
        file.scales = [0.5, 2]
        file.write_mask(noise(20, 30) > 300)

    store = convert(tiff("a.tif", noise(2, 20, 30), edit=edit))
    chunkify.export(store, "b.tif", case="a")
    with rasterio.open("a.tif") as first, rasterio.open("b.tif") as second:
        assert (first.crs, first.transform, first.scales) == (
            second.crs,
            second.transform,
            second.scales,
        )
        np.testing.assert_array_equal(first.read(), second.read(), strict=True)
        np.testing.assert_array_equal(first.read_masks(), second.read_masks())
    for path, options, message in (
        ("b.tif", {}, "already exists"),
        ("a.tif", {"overwrite": True}, "is a source"),
        ("b.png", {}, "format"),
    ):
        with pytest.raises(chunkify.UsageError, match=message):
            chunkify.export(store, path, **options)


@pytest.mark.parametrize("options", [{"crs": 3035}, {"spacing": 23}, {"resize": 64}])
def test_a_resampled_label_is_exported_on_its_own_grid(options):
    label = np.ones((90, 100), "u1")
    label[20:60, 30:80] = 4
    store = convert(label=tiff("a.tif", label), **options)
    chunkify.export(store, "b.tif")
    chunkify.export(store, "c.tif", grid="store")
    with rasterio.open("b.tif") as source_grid, rasterio.open("c.tif") as store_grid:
        assert (source_grid.transform, source_grid.crs.to_epsg(), store_grid.transform) == (
            UTM,
            32633,
            store["a"].transform,
        )
        assert (source_grid.read(1) == label).mean() > 0.96


def test_arrays_of_every_type_survive_export():
    for dtype in ("?", "f2", "u8"):
        array = noise(9, 11, dtype=dtype)
        chunkify.export(convert(npy("a.npy", array), overwrite=True), "b.npy", overwrite=True)
        np.testing.assert_array_equal(np.load("b.npy"), array, strict=True)
