"""The axes, spacing and channel names that microscopes' TIFF files declare."""

import os
import re
import xml.etree.ElementTree as ElementTree
from typing import Any

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.text import read_json
from chunkify.files.urls import join
from chunkify.sources.formats.axes import CASES, SPACE, UNKNOWN
from chunkify.sources.units import millimetres
from chunkify.spec.rules import FieldRules

_UNNAMED = "IQ"  # What tifffile calls an axis that the file does not.
_POSITIONS = {"mmstack": "R", "ndtiff": "R", "lsm": "PM"}
"""By the kind of file, what tifffile calls the positions of the stage."""
_MICROMETRE_MM, _METRE_MM = 1e-3, 1e3

_Spacing = dict[str, float]
"""In millimetres, by letter."""


def axis_letters(series: Any, rules: FieldRules) -> str:
    letters = "".join(UNKNOWN if n in _UNNAMED else n.lower() for n in series.axes)
    position = next((n for n in _POSITIONS.get(series.kind, "") if n in series.axes), None)
    if position is None or rules.has_early_defaults:
        return letters
    return letters.replace(position.lower(), CASES)


def spacing_and_names(
    file: Any, number: int, rules: FieldRules
) -> tuple[_Spacing, tuple[str, ...]]:
    """Return the spacing and the channels' names of one of a file's series."""
    if file.is_lsm and not rules.has_early_defaults:
        sizes = {n: float(file.lsm_metadata[f"VoxelSize{n.upper()}"]) * _METRE_MM for n in SPACE}
        return {letter: size for letter, size in sizes.items() if size > 0}, ()
    if file.series[number].kind == "mmstack" and not rules.has_early_defaults:
        return _of_micro_manager(file)
    return _of_ome(file, number) if file.is_ome else (_of_imagej(file), ())


def spacing_beside(path: str) -> tuple[str, _Spacing] | None:
    """Return the JSON file in which nnU-Net keeps a stack's spacing, and that spacing."""
    folder, name = os.path.split(path)
    name = os.path.splitext(name)[0]
    for stem in dict.fromkeys([name, re.sub(r"_\d{4}$", "", name)]):
        sidecar = join(folder, f"{stem}.json")
        if not access.may_exist(sidecar):
            continue
        if b"spacing" not in access.read_start(sidecar).replace(b"\0", b""):  # It may be UTF-16.
            continue
        match read_json(sidecar, lambda _: None):
            case {"spacing": [*sizes]} if len(sizes) == 3 and all(map(_is_length, sizes)):
                return sidecar, dict(zip(SPACE, map(float, sizes), strict=True))
            case {"spacing": _}:
                raise SourceError(f"The spacing in {sidecar} must be three lengths: z, y and x.")
    return None


def _is_length(size: object) -> bool:
    return isinstance(size, int | float) and 0 < size < float("inf")


def _of_imagej(file: Any) -> _Spacing:
    details, tags = file.imagej_metadata or {}, file.pages.first.tags
    unit = details.get("unit")
    fractions = {n: tags.valueof(f"{n.upper()}Resolution", (1, 1)) for n in "xy"}
    sizes = {n: length / pixels for n, (pixels, length) in fractions.items() if pixels and length}
    sizes["z"] = abs(details.get("spacing", 1))
    units = {letter: millimetres(details.get(f"{letter}unit", unit)) for letter in sizes}
    return {letter: sizes[letter] * mm for letter, mm in units.items() if mm}


def _of_ome(file: Any, number: int) -> tuple[_Spacing, tuple[str, ...]]:
    images = ElementTree.fromstring(file.ome_metadata).findall("{*}Image/{*}Pixels")
    if len(images) != len(file.series):
        return {}, ()
    pixels, spacing = images[number], {}
    for letter in "ZYX":
        size = pixels.get(f"PhysicalSize{letter}")
        if size and (mm := millimetres(pixels.get(f"PhysicalSize{letter}Unit", "um"))):
            spacing[letter.lower()] = float(size) * mm
    return spacing, tuple(channel.get("Name", "") for channel in pixels.findall("{*}Channel"))


def _of_micro_manager(file: Any) -> tuple[_Spacing, tuple[str, ...]]:
    summary, series = file.micromanager_metadata["Summary"], file.series[0]
    lengths = dict(zip(series.axes, series.shape, strict=True))
    for letter, key in (("Z", "Slices"), ("C", "Channels")):
        if lengths.get(letter, 1) < int(summary.get(key, 1)):
            raise ValueError(f"some of its {key.lower()} are missing")
    first = file.pages.first.tags.valueof("MicroManagerMetadata") or {}
    pixel = summary.get("PixelSize_um") or first.get("PixelSizeUm")
    sizes = {"z": summary.get("z-step_um"), "y": pixel, "x": pixel}
    spacing = {n: abs(float(size)) * _MICROMETRE_MM for n, size in sizes.items() if size}
    return spacing, tuple(map(str, summary.get("ChNames", ())))
