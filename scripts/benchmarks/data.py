"""The jobs, and their source files, made from real pixels so that they compress as real ones do."""

import os
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
import SimpleITK

import chunkify


@dataclass(frozen=True)
class Job:
    name: str
    data: str
    window: tuple[int, ...]
    batch: int
    blocks: tuple[int, ...]
    chunks: tuple[int, ...]
    """blosc2's blocks and chunks, with the channel axis."""


JOBS = {
    job.name: job
    for job in (
        Job("volumes64", "volumes", (64, 64, 64), 8, (1, 16, 32, 32), (1, 64, 64, 64)),
        Job("volumes128", "volumes", (128, 128, 128), 2, (1, 32, 32, 32), (1, 64, 64, 64)),
        Job("layers", "layers", (7, 7), 256, (40, 8, 8), (40, 64, 64)),
        Job("rows", "rows", (32, 30000), 56, (1, 1, 30000), (1, 8, 30000)),
        Job("chips", "chips", (512, 512), 16, (1, 128, 512), (1, 512, 512)),
    )
}
BANDS = ("B02", "B03", "B04", "B08")
_COUNTS = {"volumes": 8, "rows": 16, "chips": 512}


def samples_folder() -> Path:
    if "CHUNKIFY_SAMPLES" not in os.environ:
        raise SystemExit("Set CHUNKIFY_SAMPLES to the folder that has rasters/sentinel2-l2a.")
    return Path(os.environ["CHUNKIFY_SAMPLES"])


def mirrored(array: np.ndarray, shape: tuple[int, ...], shift: int = 0) -> np.ndarray:
    pads = [(shift, max(0, n - old)) for n, old in zip(shape, array.shape, strict=True)]
    return np.pad(array, pads, "symmetric")[tuple(map(slice, shape))]


def real_ct(work: Path) -> np.ndarray:
    """Return a head CT of 108 x 256 x 256, from Debian's invesalius-examples."""
    folder = work / "invesalius"
    if not list(folder.rglob("Cranium.inv3")):
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", "invesalius-examples"], cwd=folder, check=True)
        subprocess.run(["dpkg", "-x", next(folder.glob("*.deb")), folder], check=True)
    with tarfile.open(next(folder.rglob("Cranium.inv3"))) as archive:
        member = next(name for name in archive.getnames() if name.endswith("matrix.dat"))
        return np.frombuffer(archive.extractfile(member).read(), "<i2").reshape(108, 256, 256)


def band(name: str) -> np.ndarray:
    with rasterio.open(samples_folder() / f"rasters/sentinel2-l2a/{name}.tif") as file:
        return file.read(1)


def write_tiff(path: Path, array: np.ndarray, **options: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32629", "transform": rasterio.Affine(10, 0, 4e5, 0, -10, 28e5)}
    height, width = array.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, 1, dtype=array.dtype, **place, **options
    ) as file:
        file.write(array, 1)


def write_layers(folder: Path, edge: int, **options: object) -> None:
    """Write 40 layers of reflectances and normalised differences, like a stack of predictors."""
    bands = [band(name).astype(np.float32) for name in BANDS]
    for n in range(40):
        a, b = bands[n % 4], bands[(n + 1 + n // 4 % 3) % 4]
        layer = a / 10000 if n % 2 else (a - b) / (a + b + 1)
        write_tiff(folder / f"layer{n}.tif", mirrored(layer, (edge, edge), 23 * n), **options)


def _volumes(folder: Path) -> None:
    ct = real_ct(folder.parent)
    shape = (270, 512, 512)
    z, y, x = np.ogrid[:270, :512, :512]
    for n in range(_COUNTS["volumes"]):
        image = mirrored(ct, shape, 11 * n)
        organ = (z - 135) ** 2 + (y - 200 - 10 * n) ** 2 + (x - 250) ** 2 < 100**2
        label = organ.astype(np.uint8) + (organ & (image > 300))
        for name, array in (("image", image), ("label", label)):
            path = folder / f"ct{n}_{name}.nrrd"
            SimpleITK.WriteImage(SimpleITK.GetImageFromArray(array), path, useCompression=True)


def _rows(folder: Path) -> None:
    """Write sensor recordings: a slow signal under noise, which leaves little to compress."""
    rng = np.random.default_rng(0)
    for n in range(_COUNTS["rows"]):
        noise = rng.standard_normal((600, 30000), np.float32)
        np.save(folder / f"recording{n}.npy", noise + noise.cumsum(axis=1) / 100)


def _chips(folder: Path) -> None:
    rng = np.random.default_rng(0)
    planes = {name: band(name) for name in BANDS}
    planes["label"] = band("SCL").repeat(2, axis=0).repeat(2, axis=1)
    for n in range(_COUNTS["chips"]):
        y, x = rng.integers(0, 1098 - 512, 2)
        for name, plane in planes.items():
            write_tiff(
                folder / f"chip{n}/{name}.tif", plane[y : y + 512, x : x + 512], compress="deflate"
            )


def _layers(folder: Path) -> None:
    write_layers(folder, 2048, compress="deflate", tiled=True, zlevel=1)


def made(path: Path, make) -> Path:
    """Return a folder, after filling it with `make` unless that was done before."""
    if not (path / ".done").exists():
        path.mkdir(parents=True, exist_ok=True)
        make(path)
        (path / ".done").touch()
    return path


def sources(work: Path, data: str) -> Path:
    return made(
        work / data, {"volumes": _volumes, "layers": _layers, "rows": _rows, "chips": _chips}[data]
    )


def cases(work: Path, data: str) -> list[tuple[list[Path], Path | None]]:
    """List each case's image files and label file."""
    folder = sources(work, data)
    numbers = range(_COUNTS.get(data, 1))
    return {
        "volumes": [
            ([folder / f"ct{n}_image.nrrd"], folder / f"ct{n}_label.nrrd") for n in numbers
        ],
        "layers": [([folder / f"layer{n}.tif" for n in range(40)], None)],
        "rows": [([folder / f"recording{n}.npy"], None) for n in numbers],
        "chips": [
            ([folder / f"chip{n}/{b}.tif" for b in BANDS], folder / f"chip{n}/label.tif")
            for n in numbers
        ],
    }[data]


def patterns(work: Path, data: str) -> dict[str, str]:
    image, label = {
        "volumes": ("{case}_image.nrrd", "{case}_label.nrrd"),
        "layers": ("{channel}.tif", None),
        "rows": ("{case}.npy", None),
        "chips": ("{case}/{channel}.tif", "{case}/label.tif"),
    }[data]
    folder = sources(work, data)
    return {"image": f"{folder}/{image}"} | ({"label": f"{folder}/{label}"} if label else {})


def converted(work: Path, job: Job, name: str = "", **options: object) -> chunkify.Store:
    """Convert a fresh store, with the planner's layout unless the options say otherwise."""
    options = {"patch": job.window, **patterns(work, job.data), **options}
    return chunkify.convert(
        output=work / f"{name or job.name}.zarr", overwrite=True, quiet=True, **options
    )


def size_of(path: Path | str) -> int:
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())
