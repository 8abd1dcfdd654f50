"""Write toy data for the five recipes into ./data. It needs SciPy."""

from pathlib import Path

import numpy as np
import rasterio
import rasterio.warp
import SimpleITK
from PIL import Image, ImageDraw
from scipy.io import savemat

DATA = Path("data")
PLACE = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
rng = np.random.default_rng(0)


def path(name):
    (DATA / name).parent.mkdir(parents=True, exist_ok=True)
    return DATA / name


def geotiff(name, array):
    with rasterio.open(
        path(name), "w", "GTiff", *array.shape[::-1], 1, "EPSG:32633", PLACE, array.dtype
    ) as file:
        file.write(array, 1)


def volumes():
    for name in [*(f"ct_{n}" for n in range(8)), "scan"]:
        spacing = rng.uniform(1, 1.4, 3)
        offsets = np.indices((40, 48, 48)).T - rng.uniform(15, 25, 3)
        organ = (np.linalg.norm(offsets, axis=-1) < 11).T
        ct = (organ * 200 + rng.normal(0, 20, organ.shape)).astype(np.int16)
        files = {f"images/{name}": ct, f"masks/{name}_seg": organ.astype(np.uint8)}
        for file, array in ({"new/scan": ct} if name == "scan" else files).items():
            image = SimpleITK.GetImageFromArray(array)
            image.SetSpacing(spacing)
            SimpleITK.WriteImage(image, path(f"volumes/{file}.nrrd"), useCompression=True)


def layers():
    wet = np.sin(np.arange(120) / 9)[:, None] * np.cos(np.arange(120) / 7)
    for n in range(6):
        geotiff(f"layers/layer{n}.tif", (wet * n + rng.normal(size=wet.shape)).astype(np.float32))
    rows, columns = rng.integers(0, 120, (2, 600))
    x, y = rasterio.transform.xy(PLACE, rows, columns)
    lon, lat = rasterio.warp.transform("EPSG:32633", "EPSG:4326", x, y)
    species = np.where(wet[rows, columns] > 0, "alder", "oak")
    lines = (f"{a},{b},{c}\n" for a, b, c in zip(lon, lat, species, strict=True))
    path("plots.csv").write_text("lon,lat,species\n" + "".join(lines))


def rows():
    for n in range(3):
        signal = rng.normal(size=200) + rng.normal(0, 0.3, (60, 200))
        np.save(path(f"recordings/day{n}.npy"), (signal * (n + 1)).astype(np.float32))


def chips():
    bands = ["B02", "B03", "B04", "B08"]
    lines = ["chip," + ",".join(f"{name}_path" for name in (*bands, "label")) + ",fold"]
    for n in range(40):
        cloud = (rng.random((4, 4)) > 0.5).repeat(8, 0).repeat(8, 1)
        for band in bands:
            geotiff(
                f"chips/{n:03}/{band}.tif",
                (cloud * 3000 + rng.integers(1, 999, (32, 32))).astype(np.uint16),
            )
        geotiff(f"chips/{n:03}/label.tif", cloud.astype(np.uint8))
        files = ",".join(f"{n:03}/{name}.tif" for name in (*bands, "label"))
        lines.append(f"{n:03},{files},{'train' if n % 5 else 'val'}")
    path("chips/train.csv").write_text("\n".join(lines))


def photos():
    """Faces of many sizes, each with its eyes and mouth in a .mat file, counted from 1."""
    for n in range(64):
        width, height = rng.integers(80, 140, 2)
        middle = np.array([width, height]) / 2 + rng.uniform(-10, 10, 2)
        points = middle + rng.uniform(0.8, 1.3) * np.array([(-12, -8), (12, -8), (0, 14)])
        picture = Image.fromarray(rng.integers(40, 90, (height, width, 3), np.uint8))
        draw = ImageDraw.Draw(picture)
        draw.circle(middle.tolist(), 30, "wheat")
        for point, colour in zip(points.tolist(), ("navy", "navy", "crimson"), strict=True):
            draw.circle(point, 5, colour)
        picture.save(path(f"photos/{n}.jpg"))
        savemat(path(f"photos/{n}.mat"), {"landmarks": points.T + 1})


for write in (volumes, layers, rows, chips, photos):
    write()
