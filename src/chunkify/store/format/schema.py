"""What a store holds, as plain values: fields, units of arrays, and cases."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkify.geometry.boxes import Box, Patch, Shape, box_shape, ceil_div
from chunkify.geometry.grids import Grid, Kind
from chunkify.runtime.threads import cached_property
from chunkify.spec.dates import Date
from chunkify.spec.roles import IMAGE, LABEL, Role

PRIVATE = "_chunkify"
"""The folder of the files that only chunkify reads."""
SAMPLES = f"{PRIVATE}/samples"
DATA_FOLDERS = ("cases", "stacks")
JPEG = "jpeg"
TOKEN_DIGITS = 16
"""A unit's folder ends with this much of its token."""

DTYPES = tuple(
    map(np.dtype, ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "?"])
)
"""The stored types. The index refers to them by position."""
ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)


_HIDDEN = "digest://"


def digest(*values: object) -> str:
    """Return a stable 128-bit name for JSON values."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


@dataclass(frozen=True)
class FieldSpec:
    """A field as all the cases of a store share it."""

    name: str
    role: Role
    channels: tuple[str, ...]
    class_names: dict[int, str] = field(default_factory=dict)
    class_layers: tuple[int, ...] = ()
    """The positions of an image's channels that hold classes."""
    palette: tuple[int, ...] = ()
    """Each value's colour, as 0xRRGGBB, if its files or `--classes` gave any."""
    has_dates: bool = False

    @property
    def has_channel_axis(self) -> bool:
        """Whether the array has a channel axis. OME-Zarr readers want label maps without one."""
        return not self.role.holds_classes or len(self.channels) > 1


@dataclass(frozen=True)
class Schema:
    """What is common to a whole store."""

    kind: Kind
    patch: Patch
    codec: str
    fields: tuple[FieldSpec, ...]
    keypoints: tuple[str, ...] = ()
    """The keypoints' names. An unnamed keypoint is called by its position."""

    @property
    def chunk_codec(self) -> str:
        """The codec of the chunks. A store of JPEGs uses the default one for its other arrays."""
        return "fast" if self.codec == JPEG else self.codec

    def holds_jpegs(self, field: int) -> bool:
        return self.codec == JPEG and self.fields[field].role is IMAGE

    @property
    def has_dates(self) -> bool:
        return any(spec.has_dates for spec in self.fields)

    def fields_of(self, unit: Unit) -> list[FieldSpec]:
        """Return the fields that a unit holds: those with dates, or those without."""
        return [spec for spec in self.fields if spec.has_dates == unit.has_dates]

    @property
    def images(self) -> list[FieldSpec]:
        return [spec for spec in self.fields if spec.role == IMAGE]

    @property
    def labels(self) -> list[FieldSpec]:
        return [spec for spec in self.fields if spec.role == LABEL]

    def to_json(self) -> dict[str, Any]:
        fields = [vars(spec) | {"role": spec.role.name} for spec in self.fields]
        return vars(self) | {"fields": fields}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Schema:
        fields = tuple(
            FieldSpec(
                item["name"],
                Role(item["role"]),
                tuple(item["channels"]),
                {int(number): name for number, name in item["class_names"].items()},
                tuple(item.get("class_layers", ())),
                tuple(item.get("palette", ())),
                item.get("has_dates", False),
            )
            for item in data["fields"]
        )
        return cls(
            data["kind"],
            tuple(data["patch"]),
            data["codec"],
            fields,
            tuple(data.get("keypoints", ())),
        )


@dataclass(frozen=True)
class Encoding:
    """How a unit stores one field. `chunks` has the channel axis first."""

    dtype: np.dtype
    chunks: Shape
    masked: bool
    jpeg: tuple[int, int] | None = None
    """For a field stored as JPEG files: the bytes in a chunk, and the bytes reserved for a case."""


@dataclass(frozen=True)
class Layout:
    """How the cases of a unit are cut up. All fields share the shards' spatial shape."""

    shape: Shape
    """In a stack, the largest of its cases along each axis."""
    shard: Shape
    encodings: tuple[Encoding, ...]
    depth: int = 1
    """The cases in one shard of a stack."""

    @cached_property
    def shard_grid(self) -> Shape:
        return tuple(ceil_div(n, edge) for n, edge in zip(self.shape, self.shard, strict=True))

    @property
    def step(self) -> Shape:
        """The smallest block that holds whole chunks of every field."""
        return tuple(map(math.lcm, *(encoding.chunks[1:] for encoding in self.encodings)))


@dataclass(frozen=True)
class Unit:
    """One Zarr group: a case, or a stack of cases or of one case's dates. It is never changed."""

    path: str
    token: str
    """A digest of the sources and settings, which every shard repeats."""
    layout: Layout
    count: int = 1
    shapes: np.ndarray | None = field(default=None, compare=False)
    """The shape of each case in a stack, if they differ."""
    times: np.ndarray | None = field(default=None, compare=False)
    """The time of each slot, if the slots are dates."""

    @property
    def has_dates(self) -> bool:
        return self.times is not None

    @property
    def stacked(self) -> bool:
        return self.path.startswith("stacks/") or self.has_dates

    @property
    def cuts_slots(self) -> bool:
        """Whether one case or date takes several shards."""
        return math.prod(self.layout.shard_grid) > 1

    @property
    def shard_count(self) -> int:
        return ceil_div(self.count, self.layout.depth) * math.prod(self.layout.shard_grid)

    @property
    def samples_key(self) -> str:
        return f"{SAMPLES}/{self.token}"

    def position(self, shard: int) -> tuple[int, Shape]:
        """Return a shard's place along the stack, and in space."""
        lead, within = divmod(shard, math.prod(self.layout.shard_grid))
        return lead, tuple(map(int, np.unravel_index(within, self.layout.shard_grid)))

    def slots(self, shard: int) -> range:
        """Return the cases that have voxels in a shard."""
        first = self.position(shard)[0] * self.layout.depth
        return range(first, min(first + self.layout.depth, self.count))

    def shape(self, slot: int) -> Shape:
        return self.layout.shape if self.shapes is None else tuple(self.shapes[slot].tolist())

    def box(self, shard: int, slot: int = 0) -> Box:
        """Return the part of a case that a shard holds."""
        axes = zip(self.position(shard)[1], self.layout.shard, self.shape(slot), strict=True)
        return tuple(slice(at * edge, min((at + 1) * edge, n)) for at, edge, n in axes)

    def voxels(self, shard: int) -> int:
        """Count a shard's voxels, in all its cases."""
        slots = self.slots(shard)
        if self.shapes is not None:
            return int(self.shapes[slots.start : slots.stop].prod(axis=1).sum())
        return math.prod(box_shape(self.box(shard))) * len(slots)


@dataclass(frozen=True)
class Array:
    """One Zarr array of a unit: a field's values, or its mask."""

    unit: Unit
    field: FieldSpec
    field_number: int
    """The field's position in the schema."""
    is_mask: bool
    path: str
    holds_statistics: bool = False
    """Whether its shards hold statistics. Only those of a unit's first array do."""

    @property
    def dtype(self) -> np.dtype:
        encoding = self.unit.layout.encodings[self.field_number]
        return np.dtype(np.uint8) if self.is_mask else encoding.dtype

    @property
    def jpeg(self) -> tuple[int, int] | None:
        """The field's `Encoding.jpeg`, or None if this array holds voxels."""
        return None if self.is_mask else self.unit.layout.encodings[self.field_number].jpeg

    @property
    def chunks(self) -> Shape:
        return self.jpeg[:1] if self.jpeg else self.unit.layout.encodings[self.field_number].chunks

    @cached_property
    def chunk_grid(self) -> Shape:
        """The chunks in one shard, along the stack, the channels and space."""
        layout = self.unit.layout
        sizes = self.jpeg[1:] if self.jpeg else (len(self.field.channels), *layout.shard)
        return (layout.depth, *(n // edge for n, edge in zip(sizes, self.chunks, strict=True)))

    def axes(self, lead: Any, channel: Any, *spatial: Any) -> list[Any]:
        """Return one value for each axis that the Zarr array really has."""
        values = [lead] if self.unit.stacked else []
        if self.field.has_channel_axis:
            values.append(channel)
        return values if self.jpeg else [*values, *spatial]

    def key(self, shard: int) -> str:
        lead, position = self.unit.position(shard)
        return f"{self.path}/c." + ".".join(map(str, self.axes(lead, 0, *position)))

    def identity(self, shard: int) -> bytes:
        return bytes.fromhex(digest(self.unit.token, self.path, shard))


def is_ome(schema: Schema, unit: Unit) -> bool:
    """Return whether a unit is written as OME-Zarr."""
    return schema.kind != "raster" and len(unit.layout.shape) > 1 and not unit.stacked


def unit_arrays(schema: Schema, unit: Unit) -> list[Array]:
    """Return the arrays that a unit holds: each field's values, and its mask if it has one."""
    arrays: list[Array] = []
    for at, (spec, encoding) in enumerate(zip(schema.fields, unit.layout.encodings, strict=True)):
        if spec.has_dates != unit.has_dates:
            continue
        nested = spec.role == LABEL and is_ome(schema, unit)
        path = f"{unit.path}/labels/{spec.name}/0" if nested else f"{unit.path}/{spec.name}"
        arrays.append(Array(unit, spec, at, is_mask=False, path=path, holds_statistics=not arrays))
        if encoding.masked:
            arrays.append(
                Array(unit, spec, at, is_mask=True, path=f"{unit.path}/{spec.name}.valid")
            )
    return arrays


@dataclass(frozen=True)
class Provenance:
    """Where a case came from."""

    files: dict[str, list[tuple[str, str]]]
    """For each field, its files: the channel or class that each stands for, and its path."""
    grids: dict[str, Grid]
    """The source's own grid, for each field that was moved to another."""
    fingerprints: tuple[str, ...]
    size: int
    regridded: bool
    """Whether the first field's indexes are no longer those of its file."""
    member: str = ""
    """The case's name in its files, if they hold several."""
    frames: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each field, the forms, codes and units in which its header gave its position."""
    segments: dict[str, list[str]] = field(default_factory=dict)
    """For each optional label with named classes, those that the case's files have."""
    shared_size: int = 0
    """The part of `size` that an earlier case has too."""
    predicted_from: list[str] = field(default_factory=list)
    """In a prediction that has no `Inputs`: the source files of the case that was read."""
    patient: int = 0
    """A number from 1 that the cases of one DICOM patient share. It says nothing of who that is."""
    is_unmatched: bool = False
    """Whether its patient could not be compared with an earlier case's, whose files were gone."""
    crop: Grid | None = None
    """The part of the first image's grid that `--crop nonzero` kept."""
    reference: Grid | None = None
    """In a store with dates: the files' grid from which the case's own was made."""

    @property
    def unshared_size(self) -> int:
        return self.size - self.shared_size

    @property
    def paths(self) -> list[str]:
        return [path for pairs in self.files.values() for _, path in pairs]

    @property
    def is_hidden(self) -> bool:
        """Whether digests stand for its paths, which might name a patient."""
        return any(path.startswith(_HIDDEN) for path in self.paths)

    def with_paths(self, change: Callable[[str], str]) -> Provenance:
        files = {
            name: [(key, change(path)) for key, path in pairs] for name, pairs in self.files.items()
        }
        return replace(self, files=files)


def hidden_path(path: str) -> str:
    """Return a digest that stands for a path, which might name a patient."""
    return path if path.startswith(_HIDDEN) else _HIDDEN + digest(path)


@dataclass(frozen=True)
class CaseHeader:
    """What is known of a case before its voxels are written."""

    name: str
    grid: Grid
    attrs: dict[str, Any]
    provenance: Provenance
    bands: dict[str, np.ndarray]
    """For each field, a `BAND` record for each channel."""
    keypoints: np.ndarray | None = field(default=None, kw_only=True)
    """`(keypoints, axes)` indexes, for the first of the schema's keypoints or for all."""
    date: Date | None = field(default=None, kw_only=True)
    """Set if this is one date of a case. It then has only the fields with dates."""


@dataclass(frozen=True)
class CaseRecord(CaseHeader):
    """A case's row of the index."""

    unit: Unit
    slot: int
    totals: dict[str, np.ndarray]
    """For each image its moments, and for each label `(class, count)` rows.

    `FIELD/jpeg` has a JPEG's length, and the EXIF orientation that it is turned by.
    """
