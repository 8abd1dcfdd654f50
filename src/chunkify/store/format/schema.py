"""What is common to a whole store: its fields, its patch and its codec."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from chunkify.geometry.boxes import Patch
from chunkify.geometry.grids import Kind
from chunkify.spec.roles import IMAGE, LABEL, Role

JPEG = "jpeg"

DTYPES = tuple(
    map(np.dtype, ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "?"])
)
"""The stored types. The index refers to them by position."""
ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)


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
