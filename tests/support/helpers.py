"""Source files written by other libraries, and short ways to run chunkify."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import rasterio
import SimpleITK as sitk
from click.testing import CliRunner

import chunkify
from chunkify.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
UTM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def ramp(*shape, dtype="int16"):
    """Values that show where they came from."""
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def noise(*shape, dtype="int16", seed=0, high=1000):
    return np.random.default_rng(seed).integers(1, high, shape).astype(dtype)


def _place(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def npy(path, array):
    with open(_place(path), "wb") as file:
        np.save(file, array)
    return path


def itk_image(array, spacing=(1, 2, 3), origin=(10, 20, 30), direction=None, vector=False):
    image = sitk.GetImageFromArray(array, isVector=vector)
    image.SetSpacing([float(n) for n in spacing[: image.GetDimension()]])
    image.SetOrigin([float(n) for n in origin[: image.GetDimension()]])
    if direction is not None:
        image.SetDirection(np.ravel(direction).astype(float).tolist())
    return image


def volume(path, array, compress=True, **geometry):
    image = array if isinstance(array, sitk.Image) else itk_image(array, **geometry)
    sitk.WriteImage(image, _place(path), compress)
    return path


def itk_affine(image):
    """From an index in z, y, x order to SimpleITK's physical point."""
    n = min(image.GetDimension(), 3)
    linear = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    affine = np.eye(n + 1)
    affine[:n, :n] = linear[:n, :n][:, ::-1]
    affine[:n, n] = image.GetOrigin()[:n]
    return affine


def nibabel_affine(image):
    return np.diag([-1, -1, 1, 1]) @ image.affine[:, [2, 1, 0, 3]]


def tiff(path, array, transform=UTM, crs="EPSG:32633", driver="GTiff", edit=None, **options):
    array = array[None] if array.ndim == 2 else array
    count, height, width = array.shape
    with rasterio.open(
        _place(path), "w", driver, width, height, count, crs, transform, array.dtype, **options
    ) as file:
        file.write(array)
        if edit:
            edit(file)
    return path


def picture(path, array, mode=None, palette=None, **options):
    from PIL import Image

    image = Image.fromarray(array)
    if palette:
        image.putpalette([level for colour in palette for level in colour])
    (image.convert(mode) if mode else image).save(_place(path), **options)
    return path


def centres(case):
    rows, columns = np.indices(case.shape) + 0.5
    a, b, c, d, e, f = case.transform[:6]
    return a * columns + b * rows + c, d * columns + e * rows + f


def nearest_by_pyproj(case, array, transform, crs, fill):
    """The pixel of a north-up array under the centre of each of a case's pixels."""
    from pyproj import Transformer

    x, y = Transformer.from_crs(case.crs.to_wkt(), crs, always_xy=True).transform(*centres(case))
    east = (x - transform.c) % 360 if crs == 4326 else x - transform.c
    rows, columns = np.floor([(y - transform.f) / transform.e, east / transform.a]).astype(int)
    inside = (rows >= 0) & (rows < len(array)) & (columns >= 0) & (columns < array.shape[1])
    return np.where(inside, array[rows * inside, columns * inside], fill)


def whole_batch(store, **options):
    windows = chunkify.GridWindows(size="all")
    return next(iter(chunkify.Loader(store, windows, len(store), valid=True, **options)))


def convert(sources=None, output="s.zarr", patch=8, **options):
    return chunkify.convert(sources, output, patch=patch, quiet=True, **options)


def only(store):
    [case] = store.values()
    return case


def pairs(count=3, shape=(12, 20, 24)):
    """Images with a box of class 1 and a voxel of class 2, and the patterns that find them."""
    arrays = {}
    for n in range(count):
        label = np.zeros(shape, np.uint8)
        label[2:6, 3 + n % 8 : 9 + n % 8, 4:10], label[-1, -1, -1] = 1, 2
        arrays[f"c{n}"] = noise(*shape, seed=n), label
        volume(f"images/c{n}.nrrd", arrays[f"c{n}"][0])
        volume(f"masks/c{n}_seg.nrrd", label)
    return arrays, {"image": "images/{case}.nrrd", "label": "masks/{case}_seg.nrrd"}


def window(array, start, size, fill=0):
    """NumPy's answer for a window of `(channels, *spatial)` that may reach past the edges."""
    reach = max(*np.abs(start), *size) * 2
    padded = np.pad(array, [(0, 0)] + [(reach, reach)] * len(size), constant_values=fill)
    return padded[
        :, *(slice(at + reach, at + reach + n) for at, n in zip(start, size, strict=True))
    ]


def check_batches(store, arrays, count=8, **options):
    """An epoch of random windows has the values of `pairs`."""
    for batch in chunkify.Loader(store, chunkify.RandomWindows(count), 4, **options):
        for row, (name, start) in enumerate(zip(batch["case"], batch["start"], strict=True)):
            for key, array in zip(store.fields, arrays[name], strict=True):
                np.testing.assert_array_equal(
                    batch[key][row], window(array[None], start, store.patch)
                )


def batch_of(store, steps, count=12, size=None, windows=None, **options):
    """One seeded, augmented batch."""
    windows = windows or chunkify.RandomWindows(count, size=size)
    return next(iter(chunkify.Loader(store, windows, count, augment=steps, seed=0, **options)))


def windows_of(batches):
    return [
        (c, tuple(s)) for b in batches for c, s in zip(b["case"], b["start"].tolist(), strict=True)
    ]


def files_of(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def shards_of(path="s.zarr", array="image"):
    return sorted(p for p in Path(path).rglob("c.*") if p.parent.name == array)


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def python(*arguments, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
