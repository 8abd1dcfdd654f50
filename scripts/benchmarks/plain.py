"""What a user would write without chunkify: read each file whole, and save it with zarr-python."""

import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import zarr


def volume(path: Path, output: Path) -> None:
    import SimpleITK

    array = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))
    zarr.create_array(output / path.stem, data=array, chunks=(64, 64, 64), overwrite=True)


def rows_of_layers(paths: list[Path], output: Path, top: int) -> None:
    import rasterio

    planes = []
    for path in paths:
        with rasterio.open(path) as file:
            planes.append(file.read(1, window=((top, top + 512), (0, 2048))))
    zarr.open_array(output)[:, top : top + 512] = np.stack(planes)


if __name__ == "__main__":
    folder, output = map(Path, sys.argv[1:])
    with ProcessPoolExecutor(2) as pool:
        if paths := sorted(folder.glob("*.nrrd")):
            list(pool.map(volume, paths, [output] * len(paths)))
        else:  # Chunks of 32, as in the race: with 7 x 7 chunks this script takes far longer.
            zarr.create_array(output, shape=(40, 2048, 2048), dtype="f4", chunks=(40, 32, 32))
            paths = sorted(folder.glob("*.tif"))
            list(pool.map(rows_of_layers, [paths] * 4, [output] * 4, range(0, 2048, 512)))
