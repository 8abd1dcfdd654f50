"""Peak memory on large files, and growth with the number of cases and with area."""

import json
import sys
from pathlib import Path

import nibabel
import numpy as np
import rasterio
from isal import igzip

from benchmarks import data
from benchmarks.converting import CHUNKIFY, fresh
from benchmarks.timing import whole_process

_SHAPE = (2048, 1024, 1024)  # 4.3 GB of int16.
_READ = """
import itertools, sys, time, chunkify
windows = chunkify.RandomWindows(1 << 30)
batches = iter(chunkify.Loader(sys.argv[1], windows, 256, normalize="zscore"))
list(map(len, itertools.islice(batches, 200)))
began = time.perf_counter()
samples = sum(len(batch["image"]) for batch in itertools.islice(batches, 1500))
print(samples / (time.perf_counter() - began))
"""
_OPEN = """
import json, pickle, sys, time, chunkify
began = time.perf_counter()
store = chunkify.open(sys.argv[1])
store["99999"].shape
seconds = time.perf_counter() - began
print(json.dumps({"open seconds": seconds, "pickle bytes": len(pickle.dumps(store))}))
"""


def timed_conversion(work: Path, *arguments: object, workers: int = 2) -> dict:
    output = fresh(work / "large.zarr")
    seconds, peak, _ = whole_process(
        CHUNKIFY, "convert", "-q", "-o", output, "--workers", workers, *arguments
    )
    files = sum(path.is_file() for path in output.rglob("*"))
    result = {
        "seconds": seconds,
        "peak": peak,
        "workers": workers,
        "size": data.size_of(output),
        "files": files,
    }
    print(arguments, result, flush=True)
    return result


def _write_volume(path: Path, slab: np.ndarray) -> None:
    with open(path, "wb") as file:
        if path.suffix == ".nrrd":
            sizes = " ".join(map(str, _SHAPE[::-1]))
            file.write(
                f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\n"
                "endian: little\nencoding: gzip\n\n".encode()
            )
        elif path.suffix == ".npy":
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<i2", "fortran_order": True, "shape": _SHAPE[::-1]}
            )
        with file if path.suffix == ".npy" else igzip.IGzipFile("", "wb", 1, file) as stream:
            if path.suffix == ".gz":
                header = nibabel.Nifti1Header()
                header.set_data_dtype("i2")
                header.set_data_shape(_SHAPE[::-1])
                header.write_to(stream)
            for _ in range(_SHAPE[0] // len(slab)):
                stream.write(slab.tobytes())


def _write_stack(path: Path, slab: np.ndarray) -> None:
    import tifffile

    planes = (slab[z % len(slab)] for z in range(_SHAPE[0]))
    options = {"compression": "zlib", "compressionargs": {"level": 1}, "bigtiff": True}
    tifffile.imwrite(path, planes, shape=_SHAPE, dtype=slab.dtype, **options)


def _write_hdf5(path: Path, slab: np.ndarray) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        array = file.create_dataset("raw", _SHAPE, slab.dtype, chunks=(64, 64, 64))
        for z in range(0, _SHAPE[0], len(slab)):
            array[z : z + len(slab)] = slab


def _write_series(folder: Path, slab: np.ndarray) -> None:
    import pydicom

    file = pydicom.Dataset()
    file.SOPClassUID, file.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    file.ImageOrientationPatient, file.PixelSpacing = [1, 0, 0, 0, 1, 0], [1, 1]
    folder.mkdir()
    for z in range(2000):
        file.set_pixel_data(slab[z % len(slab), :512, :512].copy(), "MONOCHROME2", 16)
        file.ImagePositionPatient = [0, 0, z]
        file.save_as(folder / f"{z}.dcm", enforce_file_format=True)


def stacks(work: Path) -> dict:
    results = {}
    slab = data.mirrored(data.real_ct(work), (64, *_SHAPE[1:]))
    for name, file, write in (
        ("4.3 GB TIFF stack, deflated", "a.tif", _write_stack),
        ("4.3 GB HDF5, in chunks of 64³", "a.h5", _write_hdf5),
        ("DICOM series of 2,000 x 512 x 512", "a", _write_series),
    ):
        folder = fresh(work / "stack")
        folder.mkdir()
        write(folder / file, slab)
        results[name] = timed_conversion(work, folder, "--patch", 96, workers=1)
    fresh(folder)
    fresh(work / "large.zarr")
    return results


def memory(work: Path) -> dict:
    results = {}
    slab = data.mirrored(data.real_ct(work), (64, *_SHAPE[1:]))
    for name, file in (
        ("gzip NRRD", "a.nrrd"),
        (".nii.gz", "a.nii.gz"),
        ("Fortran-ordered .npy", "a.npy"),
    ):
        _write_volume(work / file, slab)
        results[f"4.3 GB {name}"] = timed_conversion(work, work / file, "--patch", 96, workers=1)
        (work / file).unlink()
    [cover] = data.samples_folder().glob("rasters/sao-tome/*.tif")
    results["WorldCover, 36,000 x 36,000"] = timed_conversion(
        work, "--label", cover, "--patch", 256, workers=1
    )
    data.write_layers(fresh(work / "wide"), 10_000)
    layers = results["40 striped layers of 10,000 x 10,000"] = timed_conversion(
        work, "--image", work / "wide/{channel}.tif", "--patch", 7
    )
    fresh(work / "wide")
    _, layers["read peak"], printed = whole_process(
        sys.executable, "-c", _READ, work / "large.zarr"
    )
    layers["read rate"] = float(printed)
    fresh(work / "large.zarr")
    return results


def scale(work: Path) -> dict:
    results = {}
    folder = fresh(work / "many")
    bands = np.stack([data.band(name) for name in data.BANDS])
    place = {"crs": "EPSG:32629", "transform": rasterio.Affine(10, 0, 4e5, 0, -10, 28e5)}

    def write_bands(path: Path, edge: int) -> None:
        with rasterio.open(
            path, "w", "GTiff", edge, edge, 4, dtype="uint16", tiled=True, **place
        ) as file:
            file.write(data.mirrored(bands, (4, edge, edge)))

    data.write_tiff(folder / "label", data.band("SCL")[:512, :512])
    write_bands(folder / "image", 512)
    for done, count in ((0, 1000), (1000, 10_000)):
        for n in range(done, count):
            for name in ("image", "label"):
                (folder / f"{n}_{name}.tif").hardlink_to(folder / name)
        patterns = "--image", folder / "{case}_image.tif", "--label", folder / "{case}_label.tif"
        results[f"{count:,} chips"] = timed_conversion(work, *patterns, "--patch", 512)
    for edge in (6000, 18_974):
        write_bands(folder / "area.tif", edge)
        results[f"4 bands of {edge:,} x {edge:,}"] = timed_conversion(
            work, folder / "area.tif", "--patch", 256
        )
    fresh(folder).mkdir()
    for n in range(100_000):
        np.save(folder / f"{n}.npy", bands[0, n % 1000 :, n // 1000 :][:16, :16])
    results["100,000 arrays of 16 x 16"] = timed_conversion(work, folder, "--patch", 16)
    results["100,000 arrays of 16 x 16"] |= json.loads(
        whole_process(sys.executable, "-c", _OPEN, work / "large.zarr")[2]
    )
    fresh(folder)
    fresh(work / "large.zarr")
    return results
