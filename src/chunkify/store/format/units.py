"""The units of a store: their Zarr arrays, their shards, and where those lie."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chunkify.geometry.boxes import Box, Shape, box_shape, ceil_div
from chunkify.numeric.digests import digest
from chunkify.runtime.threads import cached_property
from chunkify.spec.roles import LABEL
from chunkify.store.format.schema import FieldSpec, Schema

PRIVATE = "_chunkify"
"""The folder of the files that only chunkify reads."""
SAMPLES = f"{PRIVATE}/samples"
DATA_FOLDERS = ("cases", "stacks")
TOKEN_DIGITS = 16
"""A unit's folder ends with this much of its token."""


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


def unit_fields(schema: Schema, unit: Unit) -> list[FieldSpec]:
    """Return the fields that a unit holds: those with dates, or those without."""
    return [spec for spec in schema.fields if spec.has_dates == unit.has_dates]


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
