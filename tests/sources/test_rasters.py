import os
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from helpers import UTM, convert, noise, only, tiff
from PIL import Image
from rasterio.enums import ColorInterp

import chunkify
from chunkify import SourceError
from chunkify.sources.formats import raster


def whole_sample(store, **options):
    [batch] = chunkify.Loader(store, chunkify.GridWindows(size="all"), valid=True, **options)
    return {key: value[0] for key, value in batch.items()}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"driver": "GTiff", "blockysize": 3}),
        ("a.tif", {"driver": "GTiff", "blockysize": 150, "compress": "lzw"}),
        (
            "a.TIF",
            {
                "driver": "GTiff",
                "tiled": True,
                "blockxsize": 32,
                "blockysize": 48,
                "interleave": "band",
            },
        ),
        ("a.tif", {"driver": "COG"}),
        ("a.vrt", {"driver": "VRT"}),
        ("a.jp2", {"driver": "JP2OpenJPEG"}),
        ("a.png", {"driver": "PNG"}),
        ("a.jpg", {"driver": "JPEG"}),
    ],
)
def test_formats_equal_rasterio(name, options):
    rasterio.shutil.copy(tiff("base.tif", noise(3, 150, 130, dtype="u1")), name, **options)
    case = only(convert(name, patch=7, shards=(21, 70)))
    with rasterio.open(name) as file:
        np.testing.assert_array_equal(case["image"][...], file.read())
        assert (case.crs, case.transform) == (file.crs, file.transform)
        np.testing.assert_allclose((case.affine @ [5, 9, 1])[:2], file.xy(5, 9))


def test_each_row_of_tiles_is_read_once(monkeypatch):
    rows = []
    read = raster._read_window

    def recording_read(*arguments):
        rows.append(arguments[2][0])
        return read(*arguments)

    monkeypatch.setattr(raster, "_read_window", recording_read)
    monkeypatch.setattr("chunkify.conversion.write.units._TASKS_PER_WAY", 1)
    convert(
        tiff("a.tif", noise(100, 64), tiled=True, blockxsize=32, blockysize=32),
        patch=7,
        shards=(7, 70),
        workers=1,
    )
    assert [(part.start, part.stop) for part in rows] == [(0, 32), (32, 64), (64, 96), (96, 100)]


@pytest.mark.parametrize(
    "transform", [UTM * rasterio.Affine.rotation(30), rasterio.Affine(10, 0, 5, 0, 10, 7)]
)
def test_rotated_and_south_up(transform):
    def as_points(file):
        file.update_tags(AREA_OR_POINT="Point")

    case = only(convert(tiff("a.tif", noise(9, 9), transform, edit=as_points)))
    with rasterio.open("a.tif") as file:
        assert case.transform.almost_equals(file.transform)


def test_bands_keep_their_own_nodata_scale_name_and_type(read_path):
    def scaled(file):
        file.scales, file.offsets = [0.5], [10]

    first = noise(9, 9, dtype="u2")
    second = noise(9, 9, dtype="f4", seed=1)
    first[0], second[1], second[2, 2] = 0, -3.4e38, np.nan
    tiff("b/layer2.tif", first, nodata=0, edit=scaled)
    tiff("b/layer10.tif", second, nodata=-3.4e38)
    store = convert(image="b/{channel}.tif")
    field = store["b"]["image"]
    assert (field.channels, field.dtype, field.scale, field.offset) == (
        ("layer2", "layer10"),
        "f4",
        (0.5, 1),
        (10, 0),
    )
    assert field.nodata == (0, np.float32(-3.4e38))
    valid = np.stack([first != 0, second > 0])
    sample = whole_sample(store, image_fill=-1)
    np.testing.assert_array_equal(sample["image"], np.where(valid, [first, second], -1))
    np.testing.assert_array_equal(sample["valid"][0], valid.all(axis=0))


def test_a_vrt_of_mixed_types_is_promoted_or_refused():
    arrays = noise(9, 9, dtype="u1"), -noise(9, 9)
    bands = "".join(
        f'<VRTRasterBand dataType="{kind}" band="{n + 1}">'
        f"<Description>{kind}</Description><SimpleSource>"
        f"<SourceFilename>{os.path.abspath(tiff(f'{n}.tif', arrays[n]))}</SourceFilename>"
        "</SimpleSource></VRTRasterBand>"
        for n, kind in enumerate(("Byte", "Int16"))
    )
    Path("a.vrt").write_text(f'<VRTDataset rasterXSize="9" rasterYSize="9">{bands}</VRTDataset>')
    field = only(convert("a.vrt", channels="Int16,Byte"))["image"]
    assert (field.dtype, field.channels) == ("i2", ("Int16", "Byte"))
    np.testing.assert_array_equal(field[...], arrays[::-1])
    tiff("w/a.tif", noise(9, 9, dtype="u8"))
    tiff("w/b.tif", noise(9, 9, dtype="i8"))
    with pytest.raises(SourceError, match="no one type"):
        convert(image="w/{channel}.tif", output="w.zarr")


@pytest.mark.parametrize("kind", ["alpha", "internal", "sidecar"])
def test_masks_are_applied(kind, read_path):
    array = noise(3, 40, 40, dtype="u1")
    valid = np.ones((40, 40), bool)
    valid[:17, 3:30] = False
    if kind == "alpha":
        tiff(
            "a.tif",
            np.concatenate([array, valid[None] * np.uint8(255)]),
            photometric="rgb",
            alpha="yes",
        )
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=kind == "internal"):
            tiff("a.tif", array, edit=lambda file: file.write_mask(valid))
    store = convert("a.tif")
    np.testing.assert_array_equal(store["a"]["image"][...], array)
    assert store["a"]["image"].stats.count.tolist() == [valid.sum()] * 3
    sample = whole_sample(store, image_fill=-1)
    np.testing.assert_array_equal(sample["image"], np.where(valid, array.astype(int), -1))
    np.testing.assert_array_equal(sample["valid"][0], valid)


def test_infrared_tagged_as_alpha_is_not_lost():
    array = noise(4, 20, 20, dtype="u1")
    with rasterio.open(tiff("a.tif", array)) as file:
        assert file.colorinterp[3] == ColorInterp.alpha
    with pytest.raises(SourceError, match="alpha='channel'"):
        convert("a.tif")
    np.testing.assert_array_equal(whole_sample(convert("a.tif", alpha="channel"))["image"], array)


def test_a_palette_keeps_its_numbers_when_resized():
    array = noise(20, 20, dtype="u1", high=4) * 10
    tiff(
        "a.tif", array, edit=lambda file: file.write_colormap(1, {n: (n, 0, 0) for n in range(40)})
    )
    assert set(np.unique(only(convert("a.tif", resize=33))["image"][...])) == {10, 20, 30}


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_a_truncated_image_is_named(name):
    Image.fromarray(noise(200, 200, 3, dtype="u1")).save(name)
    os.truncate(name, os.path.getsize(name) * 2 // 3)
    with pytest.raises(SourceError, match=f"{name} cannot be read"):
        convert(name)


def test_a_store_much_larger_than_its_photographs_is_announced():
    Image.fromarray(noise(40, 40, 3, dtype="u1")).resize((900, 900), Image.BICUBIC).save(
        "a.jpg", quality=40
    )
    with pytest.warns(chunkify.ChunkifyWarning, match="times its sources"):
        case = only(convert("a.jpg", patch=64))
    assert case.crs is None


@pytest.mark.parametrize(("driver", "name"), [("ENVI", "a.img"), ("netCDF", "a.nc")])
def test_a_short_file_that_gdal_would_pad_is_refused(driver, name):
    array = noise(20, 30)
    with rasterio.Env() as env:
        if driver not in env.drivers():
            pytest.skip(f"this GDAL lacks {driver}")
    rasterio.shutil.copy(tiff("a.tif", array), name, driver=driver)
    np.testing.assert_array_equal(only(convert(name))["image"][0], array)
    os.truncate(name, os.path.getsize(name) - 2)
    with pytest.raises(SourceError, match=f"{name}.*truncated"):
        convert(name)


def test_a_change_under_a_nested_vrt_is_noticed():
    rasterio.shutil.copy(tiff("a.tif", noise(8, 8)), "inner.vrt", driver="VRT")
    Path("outer.vrt").write_text(Path("inner.vrt").read_text().replace("a.tif", "inner.vrt"))
    convert("outer.vrt")
    tiff("a.tif", changed := noise(8, 8, seed=1))
    np.testing.assert_array_equal(only(convert("outer.vrt"))["image"][0], changed)


def test_pictures_of_every_mode_can_be_had_in_colour():
    os.mkdir("photos")
    picture = Image.fromarray(noise(9, 12, 3, dtype="u1", high=256))
    for mode in ("RGB", "RGBA", "L", "LA", "P", "1"):
        picture.convert(mode).save(f"photos/{mode}.png")
    with pytest.raises(SourceError, match="red,green,blue"):
        convert("photos")
    mixed = convert(["photos/RGB.png", "photos/P.png"], "mixed.zarr")
    shown = np.asarray(Image.open("photos/P.png").convert("RGB"))
    np.testing.assert_array_equal(mixed["P"]["image"][...].transpose(1, 2, 0), shown)
    for name, case in convert("photos", channels="red,green,blue").items():
        expected = np.asarray(Image.open(f"photos/{name}.png").convert("RGB"))
        np.testing.assert_array_equal(case["image"][...].transpose(1, 2, 0), expected)


def test_nan_stays_nodata_in_an_export():
    store = convert(tiff("a.tif", np.float32([[1, np.nan]]), nodata=np.nan))
    with rasterio.open(*chunkify.export(store, "out.tif")) as file:
        assert file.read_masks(1).tolist() == [[255, 0]]


def test_gdals_cache_is_given_back():
    before = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
    convert([tiff(f"{n}.tif", noise(64, 64)) for n in range(16)], workers=4)
    assert rasterio.env.get_gdal_config("GDAL_CACHEMAX") == before != 64 << 20


def test_missing_tiles_hold_the_nodata_of_a_sidecar():
    options = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True}
    with rasterio.open("a.tif", "w", "GTiff", 32, 16, 1, dtype="int16", **options) as file:
        file.write(np.full((16, 16), 7, "i2"), 1, window=((0, 16), (0, 16)))
    band = '<PAMRasterBand band="1"><NoDataValue>-9999</NoDataValue></PAMRasterBand>'
    Path("a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    assert only(convert("a.tif"))["image"][0, 0, ::16].tolist() == [7, -9999]
