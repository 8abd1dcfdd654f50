"""Samples of dates, and how converting grows with the dates and with the tiles."""

import shutil
from pathlib import Path

import numpy as np
import rasterio

import chunkify
from benchmarks import data, turns
from benchmarks.converting import CHUNKIFY, fresh
from benchmarks.large import timed_conversion
from benchmarks.timing import warm_cache, whole_process
from benchmarks.turns import Contender, Times, Turn

BANDS, DATES, PICKED, EDGE, WINDOW = 10, 60, 8, 512, 64
_PLACE = rasterio.Affine(10, 0, 4e5, 0, -10, 28e5)
_XARRAY_CHUNKS = (64, 128, 256)


def _values(dates: int, edge: int = EDGE) -> np.ndarray:
    """Return `(dates, bands, edge, edge)`: real bands, with another piece of ground each date."""
    bands = [data.mirrored(data.band(name), (2048, 2048)) for name in data.BANDS]
    corners = np.random.default_rng(0).integers(0, 2048 - edge, (dates * BANDS, 2))
    planes = [bands[n % len(bands)][y:, x:][:edge, :edge] for n, (y, x) in enumerate(corners)]
    return np.reshape(planes, (dates, BANDS, edge, edge))


def _ours(path: Path, pick: str | None) -> Turn:
    from chunkify.torch import PatchLoader

    times = pick and chunkify.Times(PICKED, pick)
    warm_cache(path)
    windows = chunkify.RandomWindows(1024)
    return turns.epoch_of(PatchLoader(path, windows, 8, times=times, normalize="zscore", threads=1))


def _xarray(path: Path) -> Turn:
    import xarray

    array = xarray.open_zarr(path, chunks=None, consolidated=False)["image"]
    random = np.random.default_rng(0)
    batch = np.empty((8, BANDS, PICKED, WINDOW, WINDOW), "f4")
    warm_cache(path)

    def turn() -> int:
        for row in (*batch, *batch):
            y, x = (slice(at, at + WINDOW) for at in random.integers(0, EDGE - WINDOW, 2))
            dates = np.sort(random.choice(DATES, PICKED, replace=False))
            np.subtract(array.isel(time=dates, y=y, x=x).values.swapaxes(0, 1), 1e3, out=row)
            row *= 1e-3
        return 2 * len(batch)

    return turn


def dates(work: Path) -> Times:
    import xarray
    from zarr.codecs import BloscCodec

    folder = fresh(work / "dates")
    values = _values(DATES)
    clouds = np.random.default_rng(0).random((DATES, 4, 4)).repeat(128, 1).repeat(128, 2) > 0.3
    options = {"patch": (WINDOW, WINDOW), "quiet": True}
    plain = values.reshape(-1, EDGE, EDGE)[: BANDS * PICKED]
    for name, given in {
        "plain": {"image": plain, "channel_axis": 0},
        "dated": {"image": values, "time_axis": 0, "channel_axis": 1},
        "cloudy": {"image": values, "time_axis": 0, "channel_axis": 1, "mask": clouds.view("u1")},
    }.items():
        chunkify.convert(output=folder / f"{name}.zarr", **options, **given)
    contenders = {
        f"{BANDS * PICKED} plain channels": Contender(_ours, (folder / "plain.zarr", None)),
        "random dates": Contender(_ours, (folder / "dated.zarr", "random")),
        "random dates, with cloud masks": Contender(_ours, (folder / "cloudy.zarr", "random")),
        "the clearest dates, with cloud masks": Contender(
            _ours, (folder / "cloudy.zarr", "clearest")
        ),
    }
    for edge in _XARRAY_CHUNKS:
        path = folder / f"xarray{edge}.zarr"
        codec = BloscCodec(cname="lz4", shuffle="shuffle")
        encoding = {"image": {"chunks": (1, BANDS, edge, edge), "compressors": [codec]}}
        dataset = xarray.Dataset({"image": (("time", "band", "y", "x"), values)})
        dataset.to_zarr(path, encoding=encoding, consolidated=False)
        contenders[f"xarray, chunks of {edge}²"] = turns.peer(_xarray, path)
    return turns.race(contenders, 15)


def _write(path: Path, values: np.ndarray, row: int = 0, column: int = 0) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    place = _PLACE * rasterio.Affine.translation(column, row)
    count, height, width = values.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, 32629, place, values.dtype
    ) as file:
        file.write(values)


def _with_update(work: Path, add_one: Path, *flags: object) -> list[float]:
    """Time a conversion without one file, and then the update that brings it."""
    aside = shutil.move(add_one, work / "aside.tif")
    seconds = timed_conversion(work, *flags)["seconds"]
    shutil.move(aside, add_one)
    return [seconds, whole_process(CHUNKIFY, "convert", "-q", "-o", work / "large.zarr", *flags)[0]]


def series_growth(work: Path) -> dict[str, list[float]]:
    results = {}
    [scene] = _values(1, 256)
    for count in (250, 1000, 4000):
        folder = fresh(work / "growth")
        _write(folder / "scene", scene)
        for day in np.datetime64("2000-01-01") + np.arange(count + 1):
            (folder / f"{day}.tif").hardlink_to(folder / "scene")
        flags = "--image", folder / "{time}.tif", "--patch", WINDOW
        results[f"{count:,} dates"] = _with_update(work, folder / f"{day}.tif", *flags)
    for side in (16, 32, 64):
        folder = fresh(work / "growth")
        for row, column in np.ndindex(side, side):
            _write(
                folder / f"cover/{row}_{column}.tif",
                (scene[:1] % 7).astype("u1"),
                256 * row,
                256 * column,
            )
            if row % 2 == column % 2 == 0:
                _write(
                    folder / f"scenes/{row}_{column}.tif", scene, 256 * row + 99, 256 * column + 99
                )
        flags = "--image", folder / "scenes/{case}.tif", "--label", folder / "cover/*.tif"
        title = f"{side**2:,} label tiles under {side**2 // 4:,} scenes"
        results[title] = _with_update(work, folder / "scenes/0_0.tif", *flags, "--patch", WINDOW)
    fresh(folder)
    fresh(work / "large.zarr")
    return results
