"""A folder that holds one DICOM series. Only geometry and pixels are read, never patient tags."""

import functools
import os
from typing import Any

import numpy as np

from chunkify.errors import SourceError, listing
from chunkify.geometry import TOLERANCE, Box, box_shape
from chunkify.sources.formats.itk import pixel_dtype, read_information
from chunkify.sources.source import (
    Band,
    Read,
    Slab,
    Source,
    Workspace,
    blaming,
    checked_grid,
    unreadable,
    volume_grid,
)

_SERIES = "0020|000e"


def is_dicom(path: str) -> bool:
    name = os.path.basename(path)
    if name.startswith(".") or name.upper() == "DICOMDIR" or not os.path.isfile(path):
        return False
    if name.lower().endswith((".dcm", ".dicom", ".ima")):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(132)[128:] == b"DICM"
    except (FileNotFoundError, PermissionError):
        return False


def inspect_dicom(path: str) -> Source:
    """A folder of slices, or one file of one or more frames."""
    names = (
        [os.path.join(path, n) for n in sorted(os.listdir(path))] if os.path.isdir(path) else [path]
    )
    readers = {}
    for name in filter(is_dicom, names):
        with blaming(name):
            readers[name] = read_information(name, "GDCMImageIO")
    if not readers:
        raise SourceError(
            f"{path} is a folder without DICOM files. For its other files, give a pattern such as "
            f"'{os.path.basename(path)}/{{case}}.nii.gz'."
        )
    _check_one_series(path, readers)
    first = next(iter(readers.values()))
    directions = np.reshape(first.GetDirection(), (3, 3)) * first.GetSpacing()
    files = sorted(readers, key=lambda name: np.dot(readers[name].GetOrigin(), directions[:, 2]))
    origins = np.array([readers[name].GetOrigin() for name in files])
    width, height, frames = first.GetSize()
    if len(files) > 1:
        directions[:, 2] = (origins[-1] - origins[0]) / (len(files) - 1)
        _check_even(path, files, readers, origins, directions)
    grid = volume_grid((len(files) * frames, height, width), directions[:, ::-1], origins[0])
    dtype = np.result_type(*{pixel_dtype(reader) for reader in readers.values()})
    bands = (Band(),) * first.GetNumberOfComponents()
    opener = functools.partial(_open, tuple(files), frames, len(bands), dtype)
    memory = 2 * frames * height * width * len(bands) * dtype.itemsize
    grid = checked_grid(path, grid)
    return Source(
        path, grid, dtype, bands, opener, tuple(files), sequential=frames > 1, memory=memory
    )


def _tag(reader: Any, key: str) -> str:
    return str(reader.GetMetaData(key)).strip(" \0") if reader.HasMetaDataKey(key) else ""


def _check_one_series(path: str, readers: dict[str, Any]) -> None:
    series: dict[str, list[str]] = {}
    for name, reader in readers.items():
        series.setdefault(_tag(reader, _SERIES), []).append(name)
    if len(series) > 1:
        found = (f"{len(own)} files from {os.path.basename(own[0])}" for own in series.values())
        raise SourceError(
            f"{path} holds {len(series)} DICOM series ({listing(found)}). Put each series in a "
            "folder of its own."
        )


def _check_even(
    path: str,
    files: list[str],
    readers: dict[str, Any],
    origins: np.ndarray,
    directions: np.ndarray,
) -> None:
    first = readers[files[0]]
    for name in files:
        reader = readers[name]
        own = (*reader.GetSize(), *reader.GetSpacing()[:2], *reader.GetDirection())
        usual = (*first.GetSize()[:2], 1, *first.GetSpacing()[:2], *first.GetDirection())
        if not np.allclose(own, usual, rtol=0, atol=1e-4):
            raise SourceError(
                f"{name} differs in size, spacing or direction from the other slices of {path}. "
                "Move it out of the folder."
            )
    step = directions[:, 2]
    errors = np.linalg.norm(origins - origins[0] - np.outer(range(len(files)), step), axis=1)
    gaps = np.linalg.norm(np.diff(origins, axis=0), axis=1)
    if errors.max() > TOLERANCE * np.linalg.norm(step) or not gaps.min():
        at = int(np.abs(gaps - np.median(gaps)).argmax())
        pair = " and ".join(os.path.basename(name) for name in files[at : at + 2])
        raise SourceError(
            f"{path} has uneven slices: {pair} are {gaps[at]:.4g} mm apart, and most are "
            f"{np.median(gaps):.4g} mm. Add the missing slices, or remove the repeated ones."
        )


def _open(
    files: tuple[str, ...], frames: int, channels: int, dtype: np.dtype, workspace: Workspace
) -> Read:
    import SimpleITK

    @functools.lru_cache(maxsize=1)
    def load(name: str) -> np.ndarray:
        with blaming(name):
            reader = read_information(name, "GDCMImageIO")
            array = SimpleITK.GetArrayFromImage(reader.Execute())
            _check_complete(name, reader)
        return np.moveaxis(array.reshape(*array.shape[:3], channels), -1, 1)

    def read(box: Box) -> Slab:
        out = np.empty((channels, *box_shape(box)), dtype)
        for at, z in enumerate(range(box[0].start, box[0].stop)):
            out[:, at] = load(files[z // frames])[z % frames][:, *box[1:]]
        return Slab(out)

    return read


def _check_complete(name: str, reader: Any) -> None:
    """GDCM pads uncompressed pixels that end early, so compare their length with the file's."""
    with open(name, "rb") as file:
        data = file.read()
    bits = int(_tag(reader, "0028|0100") or 8)
    expected = int(np.prod(reader.GetSize())) * reader.GetNumberOfComponents() * bits // 8
    length = (expected + expected % 2).to_bytes(4, "little")
    for form in (b"OW\0\0", b"OB\0\0", b""):
        start = data.rfind(element := b"\xe0\x7f\x10\x00" + form + length)
        if start >= 0 and start + len(element) + expected > len(data):
            raise unreadable(name, "it is truncated")
