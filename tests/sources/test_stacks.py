"""TIFF stacks, slices, MRC, HDF5, NetCDF, Zarr and arrays in memory."""

import os
from pathlib import Path

import dask.array
import h5py
import mrcfile
import netCDF4
import numpy as np
import pytest
import SimpleITK as sitk
import tensorstore
import tifffile
import xarray
import zarr
from helpers import cli, convert, noise, npy, only, tiff, volume
from PIL import Image

import chunkify
from chunkify import ChunkifyWarning, SourceError

STACK = noise(12, 20, 24, dtype="u2")


def image_of(*sources, **options):
    """The only case's image, once `verify` has agreed."""
    field = only(convert(*sources, overwrite=True, shards=8, **options))["image"]
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    return field[...]


def appended(path):
    for plane in STACK:
        tifffile.imwrite(path, plane, append=True)


def by_pillow(path):
    first, *others = map(Image.fromarray, STACK)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


WRITERS = {
    "plain": lambda path: tifffile.imwrite(path, STACK),
    "big-endian": lambda path: tifffile.imwrite(path, STACK, byteorder=">", bigtiff=True),
    "tiles": lambda path: tifffile.imwrite(path, STACK, tile=(16, 16), compression="zlib"),
    "ImageJ": lambda path: tifffile.imwrite(path, STACK, imagej=True, metadata={"axes": "ZYX"}),
    "one page listed": lambda path: tifffile.imwrite(
        path, STACK, imagej=True, truncate=True, metadata={"axes": "ZYX"}
    ),
    "truncated": lambda path: tifffile.imwrite(path, STACK, truncate=True),
    "OME": lambda path: tifffile.imwrite(path, STACK, ome=True, metadata={"axes": "ZYX"}),
    "ITK": lambda path: sitk.WriteImage(sitk.GetImageFromArray(STACK), path),
    "appended": appended,
    "LZW": by_pillow,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_tiff_stack_is_whole_or_refused(writer):
    WRITERS[writer]("a.tif")
    np.testing.assert_array_equal(image_of("a.tif"), STACK[None])
    os.truncate("a.tif", os.path.getsize("a.tif") // 2)
    with pytest.raises(SourceError, match=r"a\.tif"):
        convert("a.tif", "t.zarr")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_the_axes_and_spacing_of_imagej_and_ome(compression):
    values = noise(5, 2, 9, 11, dtype="u2")
    details = {"axes": "ZCYX", "spacing": 2.0, "unit": "um"}
    tifffile.imwrite(
        "a.tif", values, imagej=True, resolution=(4, 2), metadata=details, compression=compression
    )
    sizes = {
        "PhysicalSizeZ": 2000,
        "PhysicalSizeZUnit": "nm",
        "PhysicalSizeY": 0.5,
        "PhysicalSizeX": 0.25,
    }
    details = {"axes": "ZCYX", "Channel": {"Name": ["DAPI", "GFP"]}, **sizes}
    tifffile.imwrite("b.ome.tif", values, metadata=details, compression=compression)
    for path in ("a.tif", "b.ome.tif"):
        np.testing.assert_array_equal(image_of(path), values.swapaxes(0, 1))
        assert only(chunkify.open("s.zarr")).spacing == pytest.approx((2e-3, 5e-4, 2.5e-4))
    assert only(chunkify.open("s.zarr"))["image"].channels == ("DAPI", "GFP")


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_a_colour_stack(planar):
    values = noise(5, 9, 11, 3, dtype="u1", high=255)
    stored = values if planar == "contig" else np.moveaxis(values, -1, 1)
    tifffile.imwrite("a.tif", stored, photometric="rgb", planarconfig=planar, compression="zlib")
    np.testing.assert_array_equal(image_of("a.tif"), np.moveaxis(values, -1, 0))


def test_a_real_ome_tiff_equals_its_pages(samples):
    path = samples / "delivered/ome/multi-channel-z-series.ome.tif"
    series = tifffile.TiffFile(path).series[0]
    assert series.axes == "CZYX"
    np.testing.assert_array_equal(image_of(path), series.asarray())


def test_pages_may_be_cases_or_channels_and_several_series_need_a_choice():
    tifffile.imwrite("a.tif", STACK)
    with pytest.raises(SourceError, match=r"channel_axis=.*case_axis="):
        convert("a.tif", patch=(8, 8))
    np.testing.assert_array_equal(image_of("a.tif", channel_axis=0), STACK)
    np.testing.assert_array_equal(
        convert("a.tif", "t.zarr", case_axis=0)["a/11"]["image"][0], STACK[11]
    )
    tifffile.imwrite("a.tif", STACK[:5, :9], append=True)
    with pytest.raises(SourceError, match=r"2 arrays \(0, 1\).*array="):
        convert("a.tif", "u.zarr")
    np.testing.assert_array_equal(image_of("a.tif", array="1")[0], STACK[:5, :9])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_is_not_cut_to_its_first_frame(suffix):
    first, *others = map(Image.fromarray, noise(3, 9, 9, dtype="u1", high=255))
    first.save(f"a.{suffix}", save_all=True, append_images=others)
    with pytest.raises(SourceError, match="animation of 3 frames"):
        convert(f"a.{suffix}")


def test_verify_does_not_pass_a_store_of_the_first_page():
    convert(tiff("a.tif", STACK[0], transform=None, crs=None))
    tifffile.imwrite("a.tif", STACK)
    assert cli("verify", "s.zarr", "--sources").exit_code == 1


def test_a_folder_of_slices():
    for z, plane in enumerate(STACK):
        for channel in (0, 1):
            tiff(f"cell_1/c{channel}_z{z + 1}.tif", plane + channel, transform=None, crs=None)
        Image.fromarray((plane % 3).astype("u1")).save(f"cell_1/mask{z}.png")
    options = {"image": "{case}/{channel}_z{z}.tif", "label": "{case}/mask{z}.png"}
    np.testing.assert_array_equal(image_of(voxel_size="2,0.5,0.5", **options), [STACK, STACK + 1])
    case = chunkify.open("s.zarr")["cell_1"]
    assert case.spacing == (2, 0.5, 0.5) and (case["label"][0] == STACK % 3).all()
    os.remove("cell_1/c0_z5.tif")
    with pytest.raises(SourceError, match="from slice 4 to 6"):
        convert(output="t.zarr", **options)


@pytest.mark.parametrize(
    ("name", "compression"), [("a.mrc", None), ("a.map.gz", "gzip"), ("a.st", None)]
)
def test_mrc(name, compression):
    with mrcfile.new(name, STACK.astype(">f4"), compression=compression) as file:
        file.voxel_size = 10, 20, 40
        file.set_extended_header(np.zeros(80, "u1"))
    np.testing.assert_array_equal(image_of(name)[0], STACK)
    assert only(chunkify.open("s.zarr")).spacing == pytest.approx((4e-6, 2e-6, 1e-6))


def write_hdf5(arrays):
    with h5py.File("a.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, chunks=(10, *array.shape[1:]), compression="gzip")
    return "a.h5"


def write_netcdf(arrays, kind="NETCDF4"):
    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        for name, size in zip("zyx", STACK.shape, strict=True):
            file.createDimension(name, size)
            file.createVariable(name, "f4", (name,))[:] = np.arange(size)
        for name, array in arrays.items():
            file.createVariable(name, "i4", tuple("zyx"))[:] = array
    return "a.nc"


def write_zarr(arrays):
    Path("a.zarr").mkdir()
    Path("a.zarr/.zgroup").write_text('{"zarr_format": 2}')
    for name, array in arrays.items():
        spec = {
            "driver": "zarr",
            "kvstore": f"file://{os.getcwd()}/a.zarr/{name}",
            "metadata": {"chunks": [10, 7, 7]},
        }
        tensorstore.open(spec, create=True, dtype=array.dtype, shape=array.shape).result()[...] = (
            array
        )
    return "a.zarr"


def write_npz(arrays):
    np.savez_compressed("a.npz", **arrays)
    return "a.npz"


CONTAINERS = [
    write_hdf5,
    write_netcdf,
    lambda path: write_netcdf(path, "NETCDF3_CLASSIC"),
    write_zarr,
    write_npz,
]


@pytest.mark.parametrize("write", CONTAINERS, ids=["HDF5", "NetCDF", "classic", "Zarr", "npz"])
def test_named_arrays_are_channels_fields_and_cases(write):
    path = write({"raw": STACK, "more": STACK + 1, "seg": STACK % 3})
    with pytest.raises(SourceError, match=r"3 arrays.*array="):
        convert(path)
    with pytest.raises(SourceError, match="Did you mean 'raw'"):
        convert(path, array="row")
    np.testing.assert_array_equal(
        image_of(path, array="more,raw", patch=(4, 4, 4)), [STACK + 1, STACK]
    )
    assert only(chunkify.open("s.zarr"))["image"].channels == ("more", "raw")
    arrays = ["raw,more", "label:seg"]
    store = convert(output="t.zarr", image=path, label=path, array=arrays, case_axis=1)
    assert list(store) == [f"a/{n}" for n in range(20)]
    np.testing.assert_array_equal(store["a/7"]["image"][1], STACK[:, 7] + 1)
    np.testing.assert_array_equal(store["a/7"]["label"][0], STACK[:, 7] % 3)
    assert cli("verify", "t.zarr", "--sources").exit_code == 0


@pytest.mark.parametrize("order", "CF")
def test_the_cases_of_an_npy_file_have_attrs_and_must_match_their_labels(order):
    values = np.asarray(noise(5, 9, 11, 3), order=order)
    Path("a.csv").write_text("case,grade\n" + "".join(f"a/{n},{n * 2}\n" for n in range(5)))
    options = {"image": npy("a.npy", values), "case_axis": 0, "channel_axis": -1, "attrs": "a.csv"}
    case = convert(**options)["a/3"]
    np.testing.assert_array_equal(case["image"][...], np.moveaxis(values[3], -1, 0))
    assert case.attrs == {"grade": 6}
    with pytest.raises(SourceError, match=r"holds 6 cases.*gives 5"):
        convert(output="t.zarr", label=npy("b.npy", noise(6, 9, 11)), **options)


def test_a_map_in_netcdf_keeps_its_position_nodata_and_scale():
    lat = xarray.Variable("lat", np.arange(20.0)[::-1], {"units": "degrees_north"})
    lon = xarray.Variable("lon", np.arange(24.0), {"units": "degrees_east"})
    data = xarray.Dataset(
        {n: (("lat", "lon"), STACK[at] / 2) for at, n in enumerate("ab")}, {"lat": lat, "lon": lon}
    )
    data.to_netcdf(
        "a.nc", encoding={n: {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1} for n in "ab"}
    )
    np.testing.assert_array_equal(image_of("a.nc", array="b,a"), STACK[[1, 0]])
    case = only(chunkify.open("s.zarr"))
    assert (case["image"].nodata, case["image"].scale) == ((-1, -1), (0.5, 0.5))
    assert case.affine[:2, 2].tolist() == [0, 19]


def test_ome_zarr_gives_its_full_resolution_and_a_rerun_sees_a_changed_chunk():
    axes = [
        {"name": "c", "type": "channel"},
        *({"name": n, "type": "space", "unit": "micrometer"} for n in "zyx"),
    ]
    levels = [
        {
            "path": f"s{n}",
            "coordinateTransformations": [{"type": "scale", "scale": [1, 2, 0.5 + n, 0.5 + n]}],
        }
        for n in range(2)
    ]
    root = zarr.open_group(
        "in/a.ome.zarr",
        mode="w",
        attributes={"ome": {"version": "0.5", "multiscales": [{"axes": axes, "datasets": levels}]}},
    )
    full = root.create_array("s0", data=np.stack([STACK, STACK + 1]), chunks=(1, 4, 8, 8))
    root.create_array("s1", data=full[..., ::3, ::3])
    case = convert("in")["a"]
    np.testing.assert_array_equal(case["image"][...], full[...])
    assert case.spacing == pytest.approx((2e-3, 5e-4, 5e-4))
    full[0, 0, 0, 0] = 7777
    assert convert("in")["a"]["image"][0, 0, 0, 0] == 7777


def test_arrays_in_memory():
    with h5py.File(write_hdf5({"raw": STACK})) as file:
        images = {
            "numpy": STACK,
            "h5py": file["raw"],
            "zarr": zarr.create_array({}, data=STACK),
            "dask": dask.array.from_array(STACK, chunks=5),
            "xarray": xarray.DataArray(STACK[..., None], dims=("z", "y", "x", "channel")),
        }
        store = convert(images, label=dict.fromkeys(images, STACK % 2), voxel_size=2)
    for case in store.values():
        np.testing.assert_equal((case["image"][0], case["label"][0]), (STACK, STACK % 2))
    assert (set(store), store["dask"].spacing) == (set(images), (2, 2, 2))
    changed = convert({"numpy": STACK[::-1]}, label={"numpy": STACK % 2}, voxel_size=2)
    np.testing.assert_array_equal(changed["numpy"]["image"][0], STACK[::-1])
    assert "from arrays in memory" in cli("verify", "s.zarr", "--sources").output


@pytest.mark.parametrize(
    "option",
    [
        {"array": "a"},
        {"case_axis": 0},
        {"channel_axis": 0},
        {"series": "Modality=CT"},
        {"voxel_size": 2},
    ],
    ids=str,
)
def test_an_option_that_has_no_effect_is_told_of(option):
    with pytest.warns(ChunkifyWarning, match=f"{min(option)}= has no effect"):
        convert(volume("a.nrrd", STACK), **option)


def test_an_unsupported_format_is_called_that():
    Path("a.czi").write_bytes(b"ZISRAWFILE" + bytes(600))
    with pytest.raises(SourceError, match="format that chunkify does not support"):
        convert("a.czi")


def test_an_image_is_not_taken_for_its_own_label():
    path = write_hdf5({"raw": STACK, "seg": STACK % 2})
    with pytest.raises(SourceError, match="array='label:NAME'"):
        convert(image=path, label=path, array="raw")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_xarray_says_of_axes_and_nodata(version):
    values = noise(2, 6, 6, 6, dtype="f4")
    arrays = {"v": (("time", "z", "y", "x"), values), "m": (("x", "y", "z"), values[0].T > 500)}
    encoding = {"v": {"_FillValue": -9999.0}}
    xarray.Dataset(arrays).to_zarr("a.zarr", zarr_format=version, encoding=encoding)
    case = only(convert(image="a.zarr", label="a.zarr", array="v,label:m"))
    np.testing.assert_equal((case["image"][...], case["label"][0]), (values, values[0] > 500))
    assert case["image"].nodata == (-9999, -9999)


def write_cropped_ome_zarr(name, values, start):
    axes = [{"name": letter, "type": "space", "unit": "micrometer"} for letter in "zyx"]
    steps = [
        {"type": "scale", "scale": [2] * 3},
        {"type": "translation", "translation": [2 * n for n in start]},
    ]
    scales = [{"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}]
    zarr.open_group(f"{name}.zarr", mode="w", attributes={"multiscales": scales}).create_array(
        "0", data=values
    )
    return f"{name}.zarr"


def write_cropped_mrc(name, values, start):
    with mrcfile.new(f"{name}.mrc", values) as file:
        file.voxel_size, file.nstart = 2, start[::-1]
    return f"{name}.mrc"


@pytest.mark.parametrize("write", [write_cropped_ome_zarr, write_cropped_mrc])
def test_a_cropped_label_lies_at_its_offset(write):
    image = write("a", STACK, (0, 0, 0))
    label = write("b", np.ones((2, 3, 4), "i1"), (3, 8, 5))
    found = np.argwhere(only(convert(image=image, label=label))["label"][0])
    assert [found.min(axis=0).tolist(), found.max(axis=0).tolist()] == [[3, 8, 5], [4, 10, 8]]


def test_named_channels_are_no_slices():
    details = {"axes": "CYX", "Channel": {"Name": ["a", "b"]}}
    tifffile.imwrite("a.ome.tif", STACK[:2], metadata=details)
    with pytest.raises(chunkify.UsageError, match="patch="):
        convert("a.ome.tif", patch=(2, 4, 4))


def test_a_blosc2_array():
    blosc2 = pytest.importorskip("blosc2")
    values = noise(2, 9, 20, 30, dtype="f4")
    blosc2.asarray(values, urlpath="a.b2nd", chunks=(1, 4, 20, 30))
    case = only(convert("a.b2nd", channel_axis=0))
    assert case.name == "a"
    np.testing.assert_array_equal(case["image"][...], values)
    Path("a.b2nd").write_bytes(Path("a.b2nd").read_bytes()[:150])
    with pytest.raises(chunkify.SourceError, match=r"a\.b2nd"):
        convert("a.b2nd", "t.zarr", channel_axis=0)
