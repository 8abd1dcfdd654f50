"""What microscopes' and satellites' files declare of their axes, spacing and values."""

import json
import struct
from pathlib import Path

import h5py
import hdf5plugin
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from helpers import convert, noise, only, tiff, whole_batch
from PIL import Image

from chunkify import SourceError
from chunkify.sources.units import millimetres

STACK = noise(5, 12, 16, dtype="u2")


@pytest.mark.parametrize(
    ("unit", "length"),
    {
        "dm": 100,
        "pm": 1e-9,
        "Mm": 1e9,
        "MM": 1,
        "µm": 1e-3,
        "Å": 1e-7,
        "in": 25.4,
        "thou": 0.0254,
    }.items(),
)
def test_units(unit, length):
    assert millimetres(unit) == pytest.approx(length)
    assert millimetres("pixel") is millimetres("reference frame") is None


def ome_zarr(path, values, axes):
    group = zarr.open_group(path, mode="a", zarr_format=2)
    names = [axis["name"] for axis in axes]
    group.create_array("0", data=values, fill_value=0, attributes={"_ARRAY_DIMENSIONS": names})
    steps = [{"type": "scale", "scale": [1, 3, 2, 1][-len(axes) :]}]
    level = {"path": "0", "coordinateTransformations": steps}
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": [level]}]


def test_ome_axes_go_by_type_and_zeros_are_data():
    space = [{"name": n, "type": "space", "unit": "millimeter"} for n in ("plane", "v", "u")]
    values = np.stack([STACK % 2, STACK])
    ome_zarr("a.zarr", values, [{"name": "zone", "type": "channel"}, *space])
    zarr.open_group("a.zarr/labels", mode="a", zarr_format=2).attrs["labels"] = ["cells"]
    ome_zarr("a.zarr/labels/cells", STACK % 3, space)
    store = convert(image="a.zarr", label="a.zarr")
    np.testing.assert_equal(
        (only(store)["image"][...], only(store)["label"][0]), (values, STACK % 3)
    )
    assert only(store).spacing == (3, 2, 1) and whole_batch(store)["valid"].all()


def test_lsm_has_its_spacing_and_no_thumbnails():
    header = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    header["MagicNumber"], header["StructureSize"] = 0x0400494C, header.nbytes
    header["DimensionChannels"] = header["DimensionTime"] = 1
    for axis, size, metres in zip("ZYX", STACK.shape, (2e-6, 5e-7, 5e-7), strict=True):
        header[f"Dimension{axis}"], header[f"VoxelSize{axis}"] = size, metres
    with tifffile.TiffWriter("a.lsm") as file:
        for z, page in enumerate(STACK):
            tags = [(34412, "B", header.nbytes, header.tobytes(), True)] * (z == 0)
            file.write(page, metadata=None, extratags=tags)
            thumbnail = np.zeros((3, 5, 5), "u1")
            file.write(thumbnail, photometric="rgb", planarconfig=2, subfiletype=1, metadata=None)
    case = only(convert("."))
    np.testing.assert_array_equal(case["image"][0], STACK)
    assert case.spacing == pytest.approx((2e-3, 5e-4, 5e-4))


def micro_manager(path, planes, summary):
    """`planes` has a page for each (channel, slice, frame, position), as its format describes."""
    text = json.dumps(summary).encode().ljust(400)
    data = bytearray(40) + text
    index = b""
    for at, (place, plane) in enumerate(planes.items()):
        start = len(data)
        details = b'{"PixelSizeUm": 0.5}'.ljust(32)
        after = start + 162 + plane.nbytes
        tags = {256: plane.shape[1], 257: len(plane), 258: 16, 259: 1, 262: 1, 273: start + 162}
        tags |= {277: 1, 278: len(plane), 279: plane.nbytes, 284: 1, 296: 3, 339: 1}
        data += struct.pack("<H", 13)
        data += b"".join(struct.pack("<HHII", code, 4, 1, value) for code, value in tags.items())
        data += struct.pack("<HHII", 51123, 2, len(details), after)
        data += struct.pack("<I", (after + len(details)) * (at + 1 < len(planes)))
        data += plane.tobytes() + details
        index += struct.pack("<5I", *place, start)
    offsets = 54773648, len(data), 483765892, 0, 99384722, 0, 2355492, len(text)
    data[:40] = struct.pack("<2sH9I", b"II", 42, 40 + len(text), *offsets)
    Path(path).write_bytes(data + struct.pack("<II", 3453623, len(planes)) + index)


@pytest.mark.parametrize("is_split", [False, True])
def test_micro_managers_positions_are_cases(is_split):
    summary = {"MicroManagerVersion": "2.0", "Frames": 1, "Slices": 5, "Channels": 1}
    summary |= {"Positions": 2, "z-step_um": -2}
    planes = {(0, z, 0, at): STACK[z] + at for at in range(2) for z in range(5)}
    Path("in").mkdir()
    for at in range(1 + is_split):
        own = {place: plane for place, plane in planes.items() if place[3] == at or not is_split}
        micro_manager(f"in/a_MMStack_Pos{at}.ome.tif", own, summary)
    cases = list(convert("in").values())
    np.testing.assert_array_equal([case["image"][0] for case in cases], [STACK, STACK + 1])
    assert cases[1].spacing == pytest.approx((2e-3, 5e-4, 5e-4))


def test_no_page_of_a_tiff_is_dropped():
    first, second = (Image.fromarray(np.full((n, n), n, "u1")) for n in (64, 32))
    first.save("a.tif", save_all=True, append_images=[second])
    with pytest.raises(SourceError, match="array="):
        convert("a.tif")
    assert only(convert("a.tif", array="1")).shape == (32, 32)
    with tifffile.TiffWriter("b.tif") as file:
        for z, page in enumerate(STACK):
            description = "ImageJ=1.54\nimages=3\nslices=3\n" if z == 0 else None
            file.write(page, metadata=None, description=description, contiguous=False)
    with pytest.raises(SourceError, match="5 pages"):
        convert("b.tif", "t.zarr")


@pytest.mark.parametrize("values", [STACK, STACK[0]], ids=["stack", "page"])
def test_a_resolution_of_zero_is_no_spacing(values):
    tifffile.imwrite(
        "a.tif", values, imagej=True, resolution=((0, 1), (0, 1)), metadata={"unit": "um"}
    )
    np.testing.assert_array_equal(
        only(convert("a.tif", patch=(4,) * values.ndim))["image"][0], values
    )


def test_hdf5_with_an_element_size_axis_tags_and_a_plugins_filter():
    with h5py.File("a.h5", "w") as file:
        fiji = file.create_dataset("fiji", data=[STACK, STACK], **hdf5plugin.Zstd())
        fiji.attrs["element_size_um"] = [2, 0.4, 0.4]
        ilastik = file.create_dataset("ilastik", data=np.stack([STACK.T] * 3, -1))
        ilastik.attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "xyzc"]})
    case = only(convert("a.h5", array="fiji"))
    np.testing.assert_array_equal(case["image"][...], [STACK] * 2)
    assert case.spacing == pytest.approx((2e-3, 4e-4, 4e-4))
    np.testing.assert_array_equal(
        only(convert("a.h5", "t.zarr", array="ilastik"))["image"][...], [STACK] * 3
    )


def test_a_virtual_array_needs_all_its_parts_and_changes_with_them():
    layout = h5py.VirtualLayout((10, 12, 16), "u2")
    layout[:5] = h5py.VirtualSource("first.h5", "raw", STACK.shape)
    layout[5:] = h5py.VirtualSource("second.h5", "raw", STACK.shape)
    Path("in").mkdir()
    with h5py.File("in/a.h5", "w") as file, h5py.File("in/first.h5", "w") as part:
        file.create_virtual_dataset("raw", layout)
        part["raw"] = STACK
    with pytest.raises(SourceError, match="second.h5"):
        convert("in/a.h5")
    for shift in (1, 2):
        with h5py.File("in/second.h5", "w") as part:
            part["raw"] = STACK + shift
        np.testing.assert_array_equal(only(convert("in/a.h5"))["image"][0, 5:], STACK + shift)


def test_mrc_axis_order_and_cell():
    with mrcfile.new("map.mrc", STACK.T.astype("f4")) as file:
        file.header.mapc, file.header.maps = 3, 1
        file.header.mx, file.header.mz, file.header.cella = 16, 5, (16, 12, 5)
    mrcfile.write("mask.mrc", (STACK > 500).astype("i1"), voxel_size=1)
    case = only(convert(image="map.mrc", label="mask.mrc"))
    np.testing.assert_array_equal(case["label"][...], case["image"][...] > 500)
    with mrcfile.open("mask.mrc", "r+") as file:
        file.header.cellb = 80, 100, 120
    z, y, x = only(convert("mask.mrc", "t.zarr")).affine[:3, :3].T * 1e7
    np.testing.assert_allclose(np.degrees(np.arccos([y @ z, x @ z, x @ y])), [80, 100, 120])


def product(baseline, values, with_metadata=True):
    root = Path(f"S2B_MSIL2A_20230601T100000_N{baseline:04}_R022_T33SVV_20230601T150000.SAFE")
    path = root / "GRANULE/L2A_T33SVV/IMG_DATA/R10m/T33SVV_20230601T100000_B8A_10m.jp2"
    tiff(path, values, driver="JP2OpenJPEG", QUALITY=100, REVERSIBLE="YES")
    offset = '<BOA_ADD_OFFSET band_id="8">-1000</BOA_ADD_OFFSET>' * (baseline >= 400)
    if with_metadata:
        (root / "MTD_MSIL2A.xml").write_text(f'<n1:Product xmlns:n1="urn:x">{offset}</n1:Product>')


def test_sentinel_2_gives_the_same_ground_in_every_baseline():
    ground = noise(32, 32, dtype="u2") * (np.arange(32) > 9).astype("u2")
    shifted = ground + 1000 * (ground > 0).astype("u2")
    product(301, ground)
    product(400, shifted, with_metadata=False)
    product(510, shifted)
    batch = whole_batch(convert(image="{case}.SAFE/GRANULE/*/IMG_DATA/R10m/*_{channel}_10m.jp2"))
    for image, valid in zip(batch["image"], batch["valid"], strict=True):
        np.testing.assert_array_equal(valid[0], ground > 0)
        np.testing.assert_array_equal(image[valid], ground[ground > 0])


def test_quality_bits():
    flags = np.repeat([21824, 22280, 23888, 1], 64).reshape(16, 16).astype("u2")
    files = {"image": tiff("a.tif", noise(16, 16)), "mask": tiff("qa.tif", flags, nodata=1)}
    for values in (None, "3,4", "8,16"):
        with pytest.raises(SourceError, match="invalid='bit3,bit4'"):
            convert(**files, invalid=values)
    with pytest.raises(SourceError, match="lacks such bits"):
        convert(**files, invalid="bit16")
    valid = whole_batch(convert(**files, invalid="bit3,BIT4"))["valid"][0, 0]
    np.testing.assert_array_equal(valid, flags == 21824)
    assert len(convert(patch=None, **files)) == 1
