"""Check that without extras each format converts, and a missing extra gives its install command."""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import rasterio
import SimpleITK
import tifffile
import xarray
import zarr
from PIL import Image

import chunkify

VOLUME = np.arange(4 * 6 * 8, dtype=np.int16).reshape(4, 6, 8)
PICTURE = np.full((6, 8), 77, np.uint8)


def write_files():
    """Write one file in each format, and return their values by file name."""
    volumes = ["a.nrrd", "a.nhdr", "a.nii", "a.nii.gz", "a.mha", "a.mhd"]
    for name in volumes:
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOLUME), name)
    np.save("a.npy", VOLUME)
    np.savez("a.npz", VOLUME)
    tifffile.imwrite("stack.tif", VOLUME, photometric="minisblack")
    mrcfile.write("a.mrc", VOLUME)
    zarr.create_array("a.zarr", data=VOLUME)
    with h5py.File("a.h5", "w") as file:
        file["raw"] = VOLUME
    labelled = xarray.DataArray(VOLUME, dims=("z", "y", "x"), name="raw")
    labelled.to_netcdf("a.nc")
    labelled.to_netcdf("classic.nc", format="NETCDF3_CLASSIC")
    labelled.to_zarr("labelled.zarr", consolidated=False)
    volumes += ["a.nc", "classic.nc", "labelled.zarr"]
    volumes += ["a.npy", "a.npz", "stack.tif", "a.mrc", "a.zarr", "a.h5"]

    for name in ("a.png", "a.jpg", "a.bmp"):
        Image.fromarray(PICTURE).save(name)
    place = "EPSG:4326", rasterio.Affine(1, 0, 10, 0, -1, 50)
    for name, driver in (("map.tif", "GTiff"), ("map.img", "HFA")):
        with rasterio.open(name, "w", driver, 8, 6, 1, *place, "uint8") as file:
            file.write(PICTURE, 1)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VOLUME[:1]), "a.dcm")
    pictures = ["a.png", "a.jpg", "a.bmp", "map.tif", "map.img"]
    return dict.fromkeys(volumes, VOLUME) | dict.fromkeys(pictures, PICTURE) | {"a.dcm": VOLUME[:1]}


def convert(sources=None, **options):
    return chunkify.convert(sources, "out.zarr", patch=4, overwrite=True, quiet=True, **options)


def check_advice(advice, action):
    try:
        action()
    except chunkify.ChunkifyError as error:
        if advice in str(error):
            return
        raise
    sys.exit(f"Nothing said: {advice}")


def main():
    for name, values in write_files().items():
        [case] = convert(name).values()
        np.testing.assert_array_equal(case["image"][0], values, err_msg=name)

    Path("a.geojson").write_text(json.dumps({"type": "Point", "coordinates": [12, 47]}))
    Path("a.mat").write_bytes(b"MATLAB 5.0")
    check_advice("pip install '.[vectors]'", lambda: convert(image="map.tif", label="a.geojson"))
    check_advice("pip install '.[mat]'", lambda: convert("a.png", keypoints="{case}.mat"))
    Path("a.b2nd").write_bytes(b"b2frame")
    check_advice("pip install '.[b2nd]'", lambda: convert("a.b2nd"))
    check_advice("pip install nnunetv2", lambda: importlib.import_module("chunkify.nnunet"))
    # Without the extra there is no client, so no request is made.
    check_advice("pip install '.[s3]'", lambda: chunkify.open("s3://bucket/a.zarr"))
    check_advice("pip install '.[s3]'", lambda: convert("http://127.0.0.1/a.tif"))
    if importlib.util.find_spec("torch") is None:
        check_advice("pip install torch", lambda: importlib.import_module("chunkify.torch"))


if any(map(importlib.util.find_spec, ("s3fs", "aiohttp", "pyogrio", "scipy"))):
    sys.exit("This needs an environment without extras. scripts/check-wheel makes one.")
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    main()
