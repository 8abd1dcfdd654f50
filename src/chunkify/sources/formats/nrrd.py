"""NRRD, attached or detached, and the segments of Slicer's `.seg.nrrd`."""

import itertools
import os
import re
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from chunkify.errors import SourceError
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.geometry.boxes import Shape
from chunkify.geometry.grids import Grid
from chunkify.sources.declared import checked_grid, header_lines, volume_grid
from chunkify.sources.failures import unreadable
from chunkify.sources.formats.itk import inspect_whole
from chunkify.sources.formats.payload import Payload, channel_layout, payload_source
from chunkify.sources.ops.class_names import told_apart
from chunkify.sources.source import Segment, Source
from chunkify.sources.units import millimetres
from chunkify.spec.rules import FieldRules

_ENCODINGS = {"raw": "raw", "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_ENCODINGS |= dict.fromkeys(("ascii", "text", "txt"), "text")
_TYPES = {
    "i1": "signed char|int8(_t)?",
    "u1": "uchar|unsigned char|uint8(_t)?",
    "i2": "(signed )?short( int)?|int16(_t)?",
    "u2": "ushort|unsigned short( int)?|uint16(_t)?",
    "i4": "(signed )?int|int32(_t)?",
    "u4": "uint|unsigned int|uint32(_t)?",
    "i8": "longlong|(signed )?long long( int)?|int64(_t)?",
    "u8": "ulonglong|unsigned long long( int)?|uint64(_t)?",
    "f4": "float",
    "f8": "double",
}
_FIELDS = (
    *("dimension", "type", "sizes", "encoding", "endian", "kinds", "spacings", "space"),
    *("space directions", "space origin", "space units", "axis mins", "axis maxs"),
    *("centerings", "line skip", "byte skip", "data file"),
)
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_SIGNS_TO_LPS = {"ras|rightanteriorsuperior": (-1, -1, 1), "las|leftanteriorsuperior": (1, -1, 1)}


def inspect_nrrd(path: str, rules: FieldRules) -> Source:
    with access.open_file(path) as file:
        header, pairs = _read_header(path, file)
        offset = file.tell()
    for name in ("type", "sizes", "encoding"):
        if name not in header:
            raise unreadable(path, f"its header has no {name!r}")
    sizes = [int(size) for size in header["sizes"]]
    if len(sizes) != header.get("dimension") or min(sizes) < 1:
        raise unreadable(path, f"its sizes {sizes} do not fit its dimension")
    channel = _channel_axis(path, header, len(sizes))
    shape, axes = channel_layout(
        tuple(sizes[::-1]), None if channel is None else len(sizes) - 1 - channel
    )
    spatial = [axis for axis in reversed(range(len(sizes))) if axis != channel]
    grid = checked_grid(path, _grid(header, tuple(shape[axis] for axis in axes[1:]), spatial))
    data_file = header.get("data file", "")
    encoding = _ENCODINGS.get(header["encoding"].lower())
    if re.fullmatch(r"LIST( \d+)?|\S*%\d*d\S*( +-?\d+){3,4}", data_file) or encoding is None:
        return inspect_whole(path, grid)
    name = join(os.path.dirname(path), data_file) if data_file else path
    with access.open_file(name) as file:
        file.seek(0 if data_file else offset)
        lines = header_lines(name, file)
        for _ in range(header.get("line skip", 0)):
            if not next(lines, None):
                raise unreadable(path, "it has fewer lines than its header skips")
        offset = file.tell()
    skip = header.get("byte skip", 0)
    if skip < -1 or (skip < 0 and encoding == "text"):
        raise unreadable(path, f"its byte skip is {skip}")
    if encoding == "text":
        offset, skip = offset + skip, 0
    payload = Payload(name, offset, encoding, _dtype(path, header, encoding), shape, axes, skip)
    source = payload_source(path, grid, payload)
    segments = _segments(path, pairs, len(source.bands))
    notes = source.origin.notes
    if segments:
        names, told = told_apart(path, [s.name for s in segments], [""] * len(segments), rules)
        segments = tuple(replace(s, name=name) for s, name in zip(segments, names, strict=True))
        notes += told
    return replace(source, segments=segments).noting(frame=_frame(header), notes=notes)


def _frame(header: dict[str, Any]) -> dict[str, Any]:
    """Return the unit that an export needs to overlay this file, as ITK does not scale by it."""
    units = set(header["space units"]) if header.get("space directions") is not None else set()
    is_scaled = len(units) == 1 and millimetres(min(units)) not in (None, 1)
    return {"nrrd_unit": min(units)} if is_scaled else {}


def _read_header(path: str, file: BinaryIO) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the fields that matter here, parsed by pynrrd, and the key/value pairs.

    pynrrd drops what is not ASCII and stops at repeated fields, so the lines are read here.
    """
    import nrrd

    magic = file.readline(64)
    if not magic.startswith((b"NRRD000", b"NRRD00.01")):
        raise unreadable(path, "it does not start like a NRRD file")
    known = {name.replace(" ", ""): name for name in _FIELDS} | {"centers": "centerings"}
    fields: dict[str, str] = {}
    pairs = {}
    lines = (_text(raw).rstrip() for raw in header_lines(path, file))
    for line in itertools.takewhile(bool, lines):  # An empty line ends the header.
        if line.startswith("#"):
            continue
        if not (match := re.fullmatch(r"(.*?)(:=|: ?)(.*)", line)):
            raise unreadable(path, f"its header has the line {line[:40]!r}")
        key, separator, value = (part.strip() for part in match.groups())
        name = known.get(key.lower().replace(" ", ""))
        if separator == ":=":
            pairs[key] = value
        elif name and fields.setdefault(name, value) != value:
            raise unreadable(path, f"its header gives two different values for {name!r}")
        if name == "data file" and value.startswith("LIST"):
            break
    if "space directions" in fields:
        fields["space directions"] = re.sub(
            r"\s*([,(])\s*|\s+(?=\))", r"\1", fields["space directions"]
        ).replace("(", " (")
    units = [a or b for a, b in re.findall(r'"([^"]*)"|(\S+)', fields.pop("space units", ""))]
    header = dict(nrrd.read_header(["NRRD0005", *(f"{k}: {v}" for k, v in fields.items())]))
    header["space units"] = units
    return header, pairs


def _text(line: bytes) -> str:
    """Decode a header line as UTF-8, but a lone byte for the µ of µm as Latin-1."""
    return re.sub(rb'(?<=")\xb5(?=m")', "µ".encode(), line).decode(errors="replace")


def _dtype(path: str, header: dict[str, Any], encoding: str) -> np.dtype:
    codes = [code for code, names in _TYPES.items() if re.fullmatch(names, header["type"].lower())]
    if not codes:
        raise unreadable(path, f"its type is {header['type']!r}, which is no kind of number")
    order = {"little": "<", "big": ">"}.get(header.get("endian", "").lower())
    if order is None and encoding != "text" and codes[0][1] != "1":
        raise unreadable(path, "its header does not give the byte order")
    return np.dtype((order or "=") + codes[0])


def _directions(header: dict[str, Any]) -> list[np.ndarray | None]:
    """Return each axis's direction, or None. pynrrd's versions give `none` as NaNs or None."""
    return [
        None if row is None or np.isnan(row).all() else np.asarray(row, float)
        for row in header.get("space directions", [])
    ]


def _channel_axis(path: str, header: dict[str, Any], count: int) -> int | None:
    directions, kinds = _directions(header), header.get("kinds", [])
    if any(len(values) not in (0, count) for values in (directions, kinds)):
        raise unreadable(path, "its kinds or space directions do not fit its dimension")
    if directions:
        others = [axis for axis, direction in enumerate(directions) if direction is None]
    else:
        others = [axis for axis, kind in enumerate(kinds) if kind.lower() not in _SPATIAL_KINDS]
    if not others and count == 4:  # Space and time.
        others = [kinds.index("time") if "time" in kinds else 3]
    if len(others) > 1 or count - len(others) > 3:
        raise SourceError(
            f"{path} has {count} axes, of which {len(others)} are not in space. A case has at most "
            "three spatial axes and one of channels: save each part as a file of its own."
        )
    return others[0] if others else None


def _grid(header: dict[str, Any], shape: Shape, spatial: list[int]) -> Grid:
    directions = _directions(header)
    if not shape:
        return Grid.plain(shape)
    if not directions:
        return _axis_aligned_grid(header, shape, spatial)
    columns = np.stack([directions[axis] for axis in spatial], axis=1)[:3]  # type: ignore[misc]
    origin = np.nan_to_num(header.get("space origin", np.zeros(len(columns))))[:3]
    space = re.sub("[^a-z]", "", header.get("space", "").lower())
    signs = next(
        (found for names, found in _SIGNS_TO_LPS.items() if re.match(names, space)), (1, 1, 1)
    )
    units = [*header.get("space units", []), "mm", "mm", "mm"]
    factors = np.array([s * (millimetres(u) or 1.0) for s, u in zip(signs, units, strict=False)])
    factors = factors[: len(columns)]
    return volume_grid(shape, columns * factors[:, None], origin * factors)


def _axis_aligned_grid(header: dict[str, Any], shape: Shape, spatial: list[int]) -> Grid:
    """Make the grid of a header without directions, from its spacings or the ends of its axes."""
    spacings, mins, maxs = (
        np.asarray(header.get(name, np.full(4, np.nan)))[spatial]
        for name in ("spacings", "axis mins", "axis maxs")
    )
    centres = header.get("centerings", ["cell"] * 4)
    cells = np.array([centres[axis] != "node" for axis in spatial])
    spanned = (maxs - mins) / np.maximum(np.subtract(shape, ~cells, dtype=float), 1)
    spacings = np.nan_to_num(np.where(np.isnan(spacings), spanned, spacings), nan=1.0)
    origin = np.nan_to_num(mins + spacings / 2 * cells)
    grid = volume_grid(shape, np.diag(spacings)[::-1], origin[::-1])
    return replace(grid, located="axis mins" in header)


def _segments(path: str, pairs: dict[str, str], layers: int) -> tuple[Segment, ...] | None:
    numbers = sorted({int(m[1]) for key in pairs if (m := re.match(r"Segment(\d+)_", key))})
    if not numbers:
        return () if any(key.startswith("Segmentation_") for key in pairs) else None
    segments = []
    for n in numbers:
        name = pairs.get(f"Segment{n}_Name") or pairs.get(f"Segment{n}_ID") or f"Segment_{n}"
        value = pairs.get(f"Segment{n}_LabelValue")  # Slicer 4.10 gave each segment a layer.
        layer = int(pairs.get(f"Segment{n}_Layer", n if value is None else 0))
        if not 0 <= layer < layers:
            raise unreadable(path, f"its segment {name!r} is in a layer that it does not have")
        segments.append(Segment(name, layer, None if value is None else int(value)))
    return tuple(segments)
