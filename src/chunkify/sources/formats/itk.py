"""MetaImage, and the rare forms of NRRD, through SimpleITK."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.temporary import LocalCopy, needing_room
from chunkify.files.urls import join
from chunkify.geometry.grids import Grid
from chunkify.sources.declared import (
    MOST_CHANNELS,
    check_count,
    checked_grid,
    header_lines,
    volume_grid,
)
from chunkify.sources.failures import blaming, unreadable
from chunkify.sources.formats.payload import Payload, payload_source
from chunkify.sources.simple_itk import simple_itk
from chunkify.sources.source import Band, Read, Slab, Source, Workspace

_MOST_AXES = 10


def read_information(path: str, image_io: str = "") -> Any:
    """Return a SimpleITK reader that has read the header."""
    reader = simple_itk().ImageFileReader()
    reader.SetFileName(path)
    reader.SetImageIO(image_io)
    reader.ReadImageInformation()
    return reader


def pixel_dtype(reader: Any) -> np.dtype:
    probe = simple_itk().Image([1, 1], reader.GetPixelID(), 0)
    return np.dtype(simple_itk().GetArrayViewFromImage(probe).dtype)


def inspect_metaimage(path: str) -> Source:
    """Read the header with SimpleITK. `payload` streams compressed values, which it cannot."""
    fields, offset = _header(path)
    reader = _metaimage_information(path, offset)
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    if len(size) > 4 or (len(size) == 4 and components > 1):
        raise SourceError(f"{path} has more than one axis of channels. Save each part on its own.")
    ndim = min(len(size), 3)
    directions = np.reshape(reader.GetDirection(), (len(size), -1)) * reader.GetSpacing()
    spatial = size[:ndim][::-1]
    grid = volume_grid(spatial, directions[:ndim, :ndim][:, ::-1], np.array(reader.GetOrigin()))
    grid = checked_grid(path, grid)

    def flag(*names: str) -> bool:
        """Read the first of these flags that the header has, by its first letter, as ITK does."""
        return next((fields[n][:1].lower() in ("t", "1") for n in names if n in fields), False)

    name = fields["ElementDataFile"]
    if re.match(r"LIST|.*%", name) or ("BinaryData" in fields and not flag("BinaryData")):
        return inspect_whole(path, grid)
    is_big_endian = flag("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
    dtype = pixel_dtype(reader).newbyteorder(">" if is_big_endian else "<")
    shape, axes = (*spatial, components), (ndim, *range(ndim))
    if len(size) == 4:
        shape, axes = (size[3], *spatial), (0, 1, 2, 3)
    is_attached = name.upper() == "LOCAL"
    file = path if is_attached else join(os.path.dirname(path), name)
    header_size = int(fields.get("HeaderSize", 0))
    if header_size > 0:
        offset = header_size
    elif not is_attached:
        offset = 0
    encoding = "zlib" if flag("CompressedData") else "raw"
    payload = Payload(file, offset, encoding, dtype, shape, axes, min(header_size, 0))
    return payload_source(path, grid, payload)


def _metaimage_information(path: str, header_bytes: int) -> Any:
    if access.is_plain(path):
        return read_information(path, "MetaImageIO")
    with needing_room():
        header = LocalCopy("header.mha")
        Path(header.path).write_bytes(access.read_start(path, header_bytes))
    return read_information(header.path, "MetaImageIO")


def _header(path: str) -> tuple[dict[str, str], int]:
    fields: dict[str, str] = {}
    with access.open_file(path) as file:
        for line in header_lines(path, file):
            key, *value = re.split("[=:]", line.decode(errors="replace"), maxsplit=1)
            key, text = key.strip(), "".join(value).lstrip("=: \t").strip()
            fields[key] = text
            if key == "NDims" and not 1 <= float(text) <= _MOST_AXES:  # ITK would crash.
                raise unreadable(path, f"its NDims is {text}, and the limit is {_MOST_AXES}")
            if key == "ElementDataFile":
                return fields, file.tell()
    raise unreadable(path, "its header names no ElementDataFile")


def _data_names(path: str) -> tuple[str, ...]:
    """Return the files that a header lists, or numbers with a pattern like `z%03d.raw 0 99 1`."""
    with access.open_file(path) as file:
        text = os.fsdecode(file.read(1 << 22))
    found = re.search(r"(?im)^(?:data ?file:|ElementDataFile *[=:]) *(.*?)\s*$", text)
    names = [found[1]] if found else []
    if found and found[1].startswith("LIST"):
        names = [line.strip() for line in text[found.end() :].splitlines()]
    elif found and "%" in found[1]:
        pattern, first, last, step = found[1].split()[:4]
        names = [pattern % n for n in range(int(first), int(last) + int(step), int(step))[:100_000]]
    return tuple(name for name in names if access.may_exist(join(os.path.dirname(path), name)))


def inspect_whole(path: str, grid: Grid) -> Source:
    """Inspect a file that only SimpleITK reads, and only whole, such as one file per slice."""
    names = _data_names(path)
    with access.on_disk(path, names) as local:
        reader = read_information(local)
    if reader.GetSize()[::-1] != grid.shape:
        raise unreadable(path, "its axes are in a form that is only read from a single data file")
    check_count(path, reader.GetNumberOfComponents(), MOST_CHANNELS, "channels")
    bands = (Band(),) * reader.GetNumberOfComponents()
    opener = functools.partial(_open_whole, path, names, grid)
    source = Source(path, grid, pixel_dtype(reader), bands, opener)
    files = tuple(join(os.path.dirname(path), name) for name in names)
    return replace(source, sequential=True, memory=2 * source.nbytes).noting(files=files)


def _open_whole(path: str, names: tuple[str, ...], grid: Grid, workspace: Workspace) -> Read:
    with blaming(path), access.on_disk(path, names) as local:
        array = simple_itk().GetArrayFromImage(simple_itk().ReadImage(local))
    data = np.moveaxis(array.reshape(*grid.shape, -1), -1, 0)
    return lambda box: Slab(data[:, *box])
