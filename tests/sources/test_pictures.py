"""Photographs and their masks, as people save them. Pillow is the reference."""

import struct
from pathlib import Path

import numpy as np
import pytest
import rasterio
from helpers import cli, convert, noise, only, picture
from PIL import Image, ImageFilter, ImageOps

import chunkify
from chunkify import SourceError, UsageError

PHOTO = noise(24, 32, 3, dtype="u1", high=256)
DISC = np.hypot(*(np.indices((24, 32)) - 12)) < 9
BLACK, RED, BLUE = (0, 0, 0), (255, 0, 0), (0, 0, 255)


def label_of(path, **options):
    return convert(image=picture("photo.png", PHOTO), label=path, overwrite=True, **options)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_is_applied_as_viewers_do(orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    path = picture(f"a.{suffix}", PHOTO, exif=exif, lossless=True)
    raw = only(convert(path, "i.zarr", exif="ignore"))["image"][...]
    assert raw.shape == (3, 24, 32)
    tagged = Image.fromarray(np.moveaxis(raw, 0, -1))
    tagged.getexif()[274] = orientation
    upright = np.asarray(ImageOps.exif_transpose(tagged))
    mask = picture("m.png", upright[..., 0] // 128)
    case = only(convert(output="u.zarr", image=path, label=mask, exif="apply", shards="8,8"))
    np.testing.assert_array_equal(np.moveaxis(case["image"][...], 0, -1), upright)
    np.testing.assert_array_equal(case["label"][0], upright[..., 0] // 128)
    np.testing.assert_array_equal(only(convert(path))["image"][...], case["image"][...])
    for drawn in (mask, picture("as_saved.png", raw[0] // 128)):
        if orientation > 4:  # The mask's shape tells.
            label = only(convert(output="x.zarr", image=path, label=drawn, overwrite=True))["label"]
            np.testing.assert_array_equal(label[...], case["label"][...])
        else:
            with pytest.raises(SourceError, match="exif='apply' .* exif='ignore'"):
                convert(output="x.zarr", image=path, label=drawn)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_jpeg_mask_of_two_tones_has_two_classes(mode):
    path = picture("m.jpg", DISC.astype("u1") * 255, mode)
    np.testing.assert_array_equal(only(label_of(path))["label"][0], DISC)
    tones = np.repeat([0, 128, 255], 8)[:, None].repeat(32, 1).astype("u1")
    for other in (tones, tones // 100):
        with pytest.raises(SourceError, match="other tones.*threshold="):
            label_of(picture("m.jpg", other, mode))
    assert only(label_of(picture("m.jpg", tones, mode), threshold=64))["label"][0].sum() == 16 * 32


def test_a_smoothed_mask_is_refused_but_many_real_classes_are_not():
    smooth = np.asarray(
        Image.fromarray(DISC.astype("u1") * 255).filter(ImageFilter.GaussianBlur(0.6))
    )
    with pytest.raises(SourceError, match="smoothed edge.*threshold=127"):
        label_of(picture("m.png", smooth))
    np.testing.assert_array_equal(only(label_of("m.png", threshold=127))["label"][0], smooth > 127)
    for classes in (noise(24, 32, dtype="u1", high=256), np.where(DISC, PHOTO[..., 0] % 21, 255)):
        label_of(picture("m.png", classes.astype("u1")))


def test_a_grey_mask_in_rgb_and_a_coloured_one():
    store = label_of(picture("m.png", DISC.astype("u1") * 3, "RGB"))
    np.testing.assert_array_equal(only(store)["label"][0], DISC * 3)
    colours = np.array([BLACK, BLUE, RED], "u1")[classes := DISC * (1 + (np.arange(32) > 12))]
    path = picture("c.png", colours)
    with pytest.raises(SourceError, match="has the colour #0000ff .* classes='ground=#000000"):
        label_of(path)
    with pytest.raises(SourceError, match="does not name: #ff0000.*edge=#ff0000"):
        label_of(path, classes="ground=#000000,crown=#0000ff")
    for given in (
        "ground=#000,crown=#0000FF,edge=#ff0000",
        {"ground": BLACK, "crown": BLUE, "edge": RED},
    ):
        store = label_of(path, classes=given)
        assert store.classes == {0: "ground", 1: "crown", 2: "edge"}
        np.testing.assert_array_equal(only(store)["label"][0], classes)
    merged = label_of(path, classes="ground=#000,tree=#00f,tree=#f00")
    np.testing.assert_array_equal(only(merged)["label"][0], DISC)
    lossy = label_of(picture("c.jpg", colours, subsampling=0), classes="a=#000,b=#00f,c=#f00")
    np.testing.assert_array_equal(only(lossy)["label"][0], classes)
    for wrong in ("a=#000,b", "a=#000,b=#000", "a=#00", "a=#000,b=1"):
        with pytest.raises(UsageError, match="classes= cannot be"):
            label_of(path, classes=wrong)


def test_palettes_that_disagree_are_refused_and_colours_mend_it():
    mask = DISC.astype("u1")
    picture("a.jpg", PHOTO)
    picture("b.jpg", PHOTO)
    picture("a.png", mask, palette=[BLACK, RED])
    options = {"image": "{case}.jpg", "label": "{case}.png", "overwrite": True}
    picture("b.png", mask, palette=[BLACK, RED, BLUE])
    convert(**options)  # One is only longer.
    picture("b.png", 1 - mask, palette=[RED, BLACK])
    with pytest.raises(SourceError, match="palettes of .* disagree.*classes='NAME=#RRGGBB'"):
        convert(**options)
    for case in convert(classes="ground=#000000,object=#ff0000", **options).values():
        np.testing.assert_array_equal(case["label"][0], mask)


def test_white_is_one_value_in_pictures_of_8_and_16_bits():
    grey = PHOTO[..., 0]
    both = [picture("a.png", grey), picture("b.png", grey.astype("u2") * 257)]
    store = convert(both)
    np.testing.assert_array_equal(store["a"]["image"][...], store["b"]["image"][...])
    convert(both[0], "grown.zarr")
    with pytest.raises(SourceError, match="other pictures have 8"):
        convert(both, "grown.zarr")
    with pytest.raises(SourceError, match="white is unknown"):
        convert([both[0], picture("c.png", grey.astype("u2") * 16)], "t.zarr")


def bmp(header_size, bits, body, palette=b""):
    header = struct.pack(
        "<IiiHHIIiiII", header_size, 32, 24, 1, bits, 0, len(body), 0, 0, len(palette) // 4, 0
    )
    start = 14 + header_size + len(palette)
    head = b"BM" + struct.pack("<III", start + len(body), 0, start)
    Path("a.bmp").write_bytes(head + header.ljust(header_size, b"\0") + palette + body)
    return "a.bmp"


def text_pgm():
    Path("a.pgm").write_text("P2 3 2 255 1 2 3 4 5 6\n")
    return "a.pgm"


@pytest.mark.parametrize(
    "write",
    [
        lambda: picture("a.ppm", PHOTO),
        lambda: picture("a.pgm", PHOTO[..., 0]),
        lambda: picture("a.pgm", PHOTO[..., 0].astype("u2") * 200),
        lambda: picture("a.pbm", DISC),
        text_pgm,
        lambda: bmp(108, 24, PHOTO.tobytes()),
        lambda: bmp(124, 24, PHOTO.tobytes()),
        lambda: bmp(124, 8, DISC.tobytes(), bytes([9, 8, 7, 0, 0, 0, 255, 0])),
    ],
)
def test_netpbm_and_newer_bmp(write):
    path = write()
    case = only(convert(path))
    reference = Image.open(path)
    shown = reference.convert({"P": "RGB", "1": "L"}.get(reference.mode, reference.mode))
    np.testing.assert_array_equal(np.moveaxis(case["image"][...], 0, -1), np.atleast_3d(shown))
    assert case.transform == rasterio.Affine.identity()
    if reference.mode == "P":
        coloured = only(convert(path, "c.zarr", channels="red,green,blue"))["image"][...]
        np.testing.assert_array_equal(np.moveaxis(coloured, 0, -1), reference.convert("RGB"))


def test_a_folder_for_each_class():
    names = ["cat/1", "cat/2", "dog/1", "dog/3"]
    for seed, name in enumerate(names):
        picture(f"d/train/{name}.png", noise(9, 9, dtype="u1", high=99, seed=seed))
        picture(f"masks/{name}.png", np.full((9, 9), seed, "u1"))
    options = {
        "image": "d/{attr:split}/{attr:kind}/{case}.png",
        "label": "masks/{attr:kind}/{case}.png",
    }
    store = convert(**options)
    assert list(store) == ["2", "3", "train/cat/1", "train/dog/1"]
    assert store["3"].attrs == {"split": "train", "kind": "dog"}
    assert [case["label"][0, 0, 0] for case in store.values()] == [1, 3, 0, 2]
    loader = chunkify.Loader(store, chunkify.CenteredWindows(None), 4, attrs="kind")
    assert [loader.vocabulary["kind"][n] for n in next(iter(loader))["kind"]] == ["cat", "dog"] * 2
    starred = convert(output="t.zarr", image="d/train/{attr:class}/*.png")
    assert list(starred) == ["2", "3", "cat/1", "dog/1"]
    Path("masks/dog/1.png").unlink()
    with pytest.raises(SourceError, match=r"masks/dog/1.png is missing"):
        convert(**options)
    assert "{attr:kind}" in cli("convert", "--image", "d/{kind}/*", "-o", "x", "--patch", 8).output


def test_folders_that_are_numbers_give_numbers():
    for digit in (2, 10):
        picture(f"{digit}/a{digit}.png", PHOTO)
    store = convert(image="{attr:digit}/{case}.png")
    assert [case.attrs["digit"] for case in store.values()] == [2, 10]
