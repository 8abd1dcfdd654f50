"""How long a file must be, for the formats whose library reads a missing end as zeros."""

import math
import os
from typing import Any, BinaryIO

import numpy as np

from chunkify.files import access
from chunkify.geometry.boxes import round_up
from chunkify.runtime.sizes import format_size
from chunkify.sources.failures import unreadable

_NETCDF_ITEMSIZES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)  # By the type's number.


def check_envi_length(path: str, raster: Any) -> None:
    """Refuse a truncated ENVI file. `raster` is any open rasterio dataset."""
    if raster.driver == "ENVI" and (tags := raster.tags(ns="ENVI")).get("file_compression") != "1":
        size = raster.count * math.prod(raster.shape) * np.dtype(raster.dtypes[0]).itemsize
        _check_length(path, int(tags.get("header_offset", 0)) + size)


def check_netcdf_length(path: str) -> None:
    """Refuse a truncated NetCDF file of the classic kind."""
    with access.open_file(path) as file:
        _check_length(path, _netcdf_length(file) if file.read(3) == b"CDF" else 0)


def _check_length(path: str, needed: int) -> None:
    if (missing := needed - access.size(path)) > 0:
        raise unreadable(path, f"it is truncated, {format_size(missing)} short of its header")


def _netcdf_length(file: BinaryIO) -> int:
    """Return where the last variable ends, from a header that the library has already accepted."""
    version = file.read(1)[0]
    width = 8 if version == 5 else 4

    def number(size: int = width) -> int:
        return int.from_bytes(file.read(size))

    def skip(itemsize: int = 1) -> None:
        file.seek(round_up(number() * itemsize, 4), os.SEEK_CUR)

    def items() -> range:
        number(4)  # The list's tag.
        return range(number())

    def skip_attributes() -> None:
        for _ in items():
            skip()
            skip(_NETCDF_ITEMSIZES[number(4)])

    records = number()
    dimensions = []
    for _ in items():
        skip()
        dimensions.append(number())
    skip_attributes()
    fixed, growing = [0], []
    for _ in items():
        skip()
        shape = [dimensions[number()] for _ in range(number())]
        skip_attributes()
        size = _NETCDF_ITEMSIZES[number(4)] * math.prod(filter(None, shape))
        padded, start = number(), number(4 if version == 1 else 8)
        if 0 in shape:  # The axis of the records.
            growing.append((start + size, size, padded))
        else:
            fixed.append(start + size)
    record = growing[0][1] if len(growing) == 1 else sum(padded for _, _, padded in growing)
    return max(*fixed, *(end + (records - 1) * record for end, _, _ in growing if records), 0)
