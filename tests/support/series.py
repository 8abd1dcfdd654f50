"""Cases with dates, written as GeoTIFFs, beside what NumPy says of them."""

from dataclasses import dataclass

import numpy as np
from helpers import UTM, noise, tiff
from rasterio import Affine

FILES = {
    "image": "s2/{case}/{time}/B{channel}.tif",
    "mask": "s2/{case}/{time}/clear.tif",
    "label": "labels/{case}.tif",
}


@dataclass
class Series:
    times: np.ndarray
    stored: np.ndarray
    physical: np.ndarray
    """`(bands, dates, rows, columns)`, with NaN under clouds."""
    label: np.ndarray


def write_date(case, time, bands, clear, offset=0, transform=UTM):
    def edit(file):
        file.scales, file.offsets = [0.5], [offset]

    folder = f"s2/{case}/{time}"
    for number, band in enumerate(bands):
        tiff(f"{folder}/B{number}.tif", band, transform, edit=edit)
    tiff(f"{folder}/clear.tif", clear.astype("u1"), transform)


def cloudy_series(counts=(5, 2, 9), shape=(50, 70), seed=0, offsets=(0, -100)):
    """Each date has a rectangular cloud or none, and one of the `offsets`."""
    random = np.random.default_rng(seed)
    found = {}
    for number, count in enumerate(counts):
        case = f"plot_{number}"
        transform = UTM * Affine.translation(1000 * number, 0)
        days = np.datetime64("2023-03-01") + np.sort(random.choice(200, count, replace=False))
        stored = noise(2, count, *shape, dtype="u2", seed=seed + number)
        physical = stored * 0.5
        for at, day in enumerate(days):
            clear = np.ones(shape, bool)
            offset = offsets[at % len(offsets)]
            if at % 3:
                top, left = random.integers(0, shape)
                clear[max(top - 20, 0) : top + 9, max(left - 25, 0) : left + 11] = False
            write_date(case, day, stored[:, at], clear, offset, transform)
            physical[:, at] = np.where(clear, physical[:, at] + offset, np.nan)
        label = noise(*shape, dtype="u1", high=4, seed=number)
        tiff(f"labels/{case}.tif", label, transform)
        found[case] = Series(days.astype("M8[s]"), stored, physical, label)
    return found
