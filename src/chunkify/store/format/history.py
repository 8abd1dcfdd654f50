"""What a store records of the runs that wrote it, in every format. Nothing else reads that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from chunkify.spec.roles import IMAGE, LABEL, MASK, Role
from chunkify.spec.rules import FieldRules, GridRules, LayoutRules, StoreSpec
from chunkify.spec.values import ClassChoice, Condition, Edge, Span
from chunkify.store.format.schema import Schema

FORMAT = 3
"""The format that is written."""
Trial = list[list[float]]
"""Some values that a prediction's transform, models and activation gave on a trial window."""


@dataclass(frozen=True)
class History:
    """What a later run needs to continue a store."""

    spec: StoreSpec
    like: str | None = None
    """The file or store that the spec was taken from."""
    is_prediction: bool = False
    generation: int = 0
    """How often the store was overwritten. It keeps new shards from passing for old ones."""
    retired: list[tuple[str, str]] = field(default_factory=list)
    """The path and token of each unit that only earlier revisions use."""
    trial: Trial = field(default_factory=list)

    @classmethod
    def of_prediction(cls, schema: Schema, generation: int, trial: Trial) -> "History":
        fields = {spec.name: FieldRules(spec.role) for spec in schema.fields}
        spec = StoreSpec(fields, layout=LayoutRules(schema.patch, schema.codec))
        return cls(spec, is_prediction=True, generation=generation, trial=trial)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"spec": self.spec.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], schema: Schema) -> "History":
        if "spec" in data:
            return cls(**{**data, "spec": StoreSpec.from_json(data["spec"])})
        settings = data["settings"]
        if settings.get("derived"):
            return cls.of_prediction(schema, data["generation"], [])
        spec = _Formats1And2(settings, data["resolved"], schema).spec()
        return cls(spec, settings["like"], False, data["generation"], data["retired"])


@dataclass(frozen=True)
class Pending:
    """The mark of a run that has begun to write a store, and has not committed."""

    command: str
    generation: int
    spec: StoreSpec | None = None
    """A conversion's spec, without the parts that depend on its cases."""
    like: str | None = None
    prediction: str | None = None
    """The identity of the run, if it is a prediction."""
    is_shared: bool = False
    """Whether that prediction is made in parts."""
    trial: Trial = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"spec": self.spec and self.spec.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Pending":
        if "settings" in data:  # Formats 1 and 2. Their unfinished shards are written again.
            return cls(data["command"], data["generation"], prediction=data["settings"].get("run"))
        return cls(**{**data, "spec": data["spec"] and StoreSpec.from_json(data["spec"])})


class _Formats1And2:
    """Reads the settings of formats 1 and 2, which kept options as text, or as `FIELD:text`."""

    def __init__(self, settings: Mapping[str, Any], resolved: Mapping[str, Any], schema: Schema):
        self._added = resolved.get("added", {})
        given = {key: value for key, value in settings.items() if value is not None}
        self._given = self._added.get("like", {}) | given
        self._resolved = resolved
        self._roles = {spec.name: spec.role for spec in schema.fields}
        self._roles |= {"mask": MASK} if self._added.get("mask") else {}

    def spec(self) -> StoreSpec:
        layout = msgspec.convert(self._given | {"patch": self._resolved["patch"]}, LayoutRules)
        grid = self._grid()
        if isinstance(spacing := self._given.get("spacing"), list) and not grid.orient:
            slice_spacing = spacing[0]
        else:
            slice_spacing = 0.0 if grid.spacing else None
        axes = len(layout.patch) if len(layout.patch) > 1 else None
        fields = {
            name: replace(self._field(name, role), spatial_axes=axes, slice_spacing=slice_spacing)
            for name, role in self._roles.items()
        }
        return StoreSpec(fields, grid, layout, self._texts("array", "keypoints", True))

    def _grid(self) -> GridRules:
        given, resolved = self._given, self._resolved
        values = {key: resolved.get(key) for key in ("orient", "spacing", "unit")}
        values |= {"align": given["align"], "frame": resolved["grid"]}
        values |= {"crs": resolved.get("crs") or given.get("crs")}
        if isinstance(given.get("spacing"), str):
            values |= {"spacing": given["spacing"], "found_spacing": resolved["spacing"]}
        grid = msgspec.convert(values, GridRules, dec_hook=lambda _, rows: np.array(rows))
        crop, resize = given.get("crop"), resolved["resize"]
        return replace(
            grid,
            crop=crop if crop in (None, "nonzero") else tuple(map(Span.parse, crop.split(","))),
            resize=Edge.parse(resize) if isinstance(resize, str) else resize and tuple(resize),
        )

    def _field(self, name: str, role: Role) -> FieldRules:
        given = self._given
        is_image = role is IMAGE
        is_label = role is LABEL
        data_set = self._added.get("dataset", {})

        def single(key: str, is_default_field: bool) -> str | None:
            return next(iter(self._texts(key, name, is_default_field)), None)

        def numbers(key: str, is_default_field: bool) -> list[Any]:
            return list(map(msgspec.json.decode, self._texts(key, name, is_default_field)))

        ignored = [data_set["ignore"]] if is_label and data_set.get("ignore") is not None else []
        plain = {
            **{key: given.get(key) for key in ("channel_axis", "alpha", "exif", "voxel_size")},
            "role": role,
            "has_early_defaults": True,
            "optional": name in given.get("optional", ()),
            "array": self._texts("array", name, True),
            "case_axis": next(iter(numbers("case_axis", True)), None),
            "channels": self._channels(name),
            "burn": single("burn", is_label),
            "dtype": single("dtype", is_image),
            "nodata": numbers("nodata", is_image) or ignored,
            "invalid": given.get("invalid", [0]) if role is MASK else [0],
            "threshold": next(iter(numbers("threshold", is_label)), None),
            "overlap": given["overlap"] if is_label else "refuse",
            "categorical": self._texts("categorical", name, is_image),
            "interpolation": single("interpolation", is_image),
            "names_by_position": data_set.get("channels", ()) if is_image else (),
            "class_numbers": self._resolved["classes"].get(name),
            "class_names": data_set.get("classes", {}) if is_label else {},
            "regions": data_set.get("regions", {}) if is_label else {},
            "blank": self._added.get("blanks", {}).get(name),
        }
        conditions = (text.split("=", 1) for text in self._texts("series", name, is_image))
        return replace(
            msgspec.convert(plain, FieldRules, str_keys=True),
            series=tuple(Condition(tag, value) for tag, value in conditions),
            classes=tuple(map(ClassChoice.parse, self._texts("classes", name, is_label))),
        )

    def _channels(self, name: str) -> tuple[str, ...]:
        first, *others = [name for name, role in self._roles.items() if role is not LABEL] or [""]
        return _for_field(self._resolved["channels"] or (), name, others, name == first)

    def _texts(self, key: str, name: str, is_default_field: bool) -> tuple[str, ...]:
        texts = self._given.get(key, ())
        texts = [texts] if isinstance(texts, str) else texts
        return _for_field(texts, name, [*self._roles, "keypoints"], is_default_field)


def _for_field(
    texts: Sequence[str], name: str, fields: Sequence[str], is_default_field: bool
) -> tuple[str, ...]:
    """Return the texts with a field's prefix. Without any, a default field takes the plain ones."""
    prefixes = tuple(f"{field}:" for field in fields)
    prefix = f"{name}:"
    named = [text.removeprefix(prefix) for text in texts if text.startswith(prefix)]
    plain = [text for text in texts if not text.startswith(prefixes)]
    return tuple((named if name in fields else []) or (plain if is_default_field else []))
