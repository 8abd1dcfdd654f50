"""The `StoreSpec`: every decision on how a store's cases are prepared, as one typed value.

A store keeps it, an update follows it, and `--like` copies it. A rule that an option sets has that
option's name. The others were settled by a data set, by another store or by the first cases.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import msgspec
import numpy as np

from chunkify.geometry.boxes import Patch
from chunkify.geometry.grids import Grid
from chunkify.spec.roles import LABEL, MASK, Role
from chunkify.spec.values import ClassChoice, Condition, Edge, Span


@dataclass(frozen=True)
class FieldRules:
    """How one field is read from its files. Axes are numbered as in the file."""

    role: Role
    optional: bool = False

    array: tuple[str, ...] = ()
    series: tuple[Condition, ...] = ()
    case_axis: int | None = None
    channel_axis: int | None = None
    time_axis: int | str | None = None
    channels: tuple[str, ...] = ()
    alpha: str | None = None
    exif: str | None = None
    voxel_size: tuple[float, ...] | None = None
    burn: str | None = None

    dtype: str | None = None
    nodata: tuple[int | float, ...] = ()
    invalid: tuple[int | float | str, ...] = (0,)
    """Values, or bits as in `bit3`."""
    threshold: int | float | None = None
    classes: tuple[ClassChoice, ...] = ()
    overlap: str = "refuse"
    categorical: tuple[str, ...] = ()
    interpolation: str | None = None

    spatial_axes: int | None = None
    """The number of spatial axes, if the patch tells it."""
    slice_spacing: float | None = None
    """The spacing to resample uneven slices to: 0 for their median gap, None to refuse them."""
    is_inherited: bool = False
    """Whether the rules came from another store, whose files may have had more axes or arrays."""
    has_early_defaults: bool = False
    """Whether the store began in format 1 or 2, whose cases were prepared more literally.

    Pictures stay unturned and keep their palette's numbers and their depth, shrinking may alias
    and lose classes, and nothing is inferred from other cases. New cases must match the old.
    """
    has_dates: bool = False
    is_tiled: bool = False
    """Whether files of one channel are the tiles of a mosaic. Otherwise they are slices."""
    band_order: tuple[str, ...] = ()
    """The order that a file's bands are put in, if they have these names."""
    follows_first_image: bool = False
    """Whether only those bands are kept, since `--channels` chose them for the first image."""
    white: int | None = None
    """What white is in the field's pictures: 255 or 65,535."""
    assumed_nodata: dict[str, float] = field(default_factory=dict)
    """By channel, the nodata value that most files declare, for those that lack the tag."""
    declared_units: dict[str, str] = field(default_factory=dict)
    """By channel, the unit that the files declare, such as `K`."""
    raw_units: tuple[tuple[float, float], ...] = ()
    """The scale and offset of the values that another store gives without `normalize=`."""
    names_by_position: tuple[str, ...] = ()
    """What a data set calls all the channels of its files."""
    channel_names: tuple[str, ...] = ()
    """What the chosen channels are stored as, to match another store."""
    class_numbers: dict[str, int] | None = None
    """The number of each class, if the label's files name their classes."""
    class_names: dict[int, str] = field(default_factory=dict)
    """What a data set or another store calls the label's numbers."""
    inherited_classes: tuple[int, ...] = ()
    """The classes of the other store, if it has at most two."""
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    region_classes: dict[str, int] = field(default_factory=dict)
    """The class that each region is painted with, in order, if a data set says."""
    palette: tuple[int, ...] = ()
    blank: tuple[str, tuple[str | None, ...]] | None = None
    """The type and the channels that an optional field has in the cases that lack it."""

    @property
    def is_label(self) -> bool:
        """Whether the files hold classes, as a mask's do too."""
        return self.role.holds_classes

    @property
    def turns_pictures(self) -> bool:
        return self.exif == "apply" or not (self.exif or self.has_early_defaults)

    @property
    def chosen_classes(self) -> dict[str, int | None]:
        """The names in `classes`, with any numbers. Colours count from 0, in their order."""
        chosen = {choice.name: choice.number for choice in self.classes}
        if self.classes and self.classes[0].colour is not None:
            return {name: number for number, name in enumerate(chosen)}
        return chosen

    @property
    def colours(self) -> dict[int, int]:
        """The class of each 0xRRGGBB, if `classes` gives colours."""
        numbers = self.chosen_classes
        coloured = ((choice.colour, numbers[choice.name] or 0) for choice in self.classes)
        return {colour: number for colour, number in coloured if colour is not None}


@dataclass(frozen=True)
class GridRules:
    """How a case's grid follows from that of its first file."""

    crop: tuple[Span, ...] | Literal["nonzero"] | None = None
    align: bool = False
    crs: str | None = None
    orient: str | None = None
    resize: Patch | Edge | None = None
    spacing: tuple[float, ...] | Literal["median", "finest"] | None = None

    frame: Grid | None = None
    """The grid of the file that `--like` named."""
    found_spacing: tuple[float, ...] | None = None
    """What `median` or `finest` came to in the first run."""
    directions: tuple[int, ...] | None = None
    """The `Grid.directions` of most of the first cases, which the others are turned to."""
    unit: str | None = None
    """The unit of a raster spacing that was taken from another store."""
    follows_finest: bool = False
    """Whether the grid moves by a part of a voxel to fit a file that has its spacing."""

    @property
    def target_spacing(self) -> tuple[float, ...] | None:
        return self.found_spacing if isinstance(self.spacing, str) else self.spacing

    @property
    def may_resample(self) -> bool:
        chosen = self.frame, self.target_spacing, self.orient, self.resize, self.crs
        return self.align or any(chosen)


@dataclass(frozen=True)
class LayoutRules:
    """How the voxels are cut up and compressed."""

    patch: Patch = ()
    codec: str = "fast"
    chunks: Patch | None = None
    shards: Patch | None = None
    slow_storage: bool = False


@dataclass(frozen=True)
class Legend:
    """What the numbers of a label mean. A prediction needs that also where there is no label."""

    classes: dict[int, str] = field(default_factory=dict)
    """The name of each class. A class without one is named by its number."""
    palette: tuple[int, ...] = ()
    regions: dict[str, tuple[int, ...]] = field(default_factory=dict)
    region_classes: dict[str, int] = field(default_factory=dict)
    has_channels: bool = False
    """Whether each class is a channel of 0 and 1, and so a region of its own."""


@dataclass(frozen=True)
class StoreSpec:
    fields: dict[str, FieldRules]
    """In the store's order, and then the masks."""
    grid: GridRules = GridRules()
    layout: LayoutRules = LayoutRules()
    keypoint_array: tuple[str, ...] = ()
    vocabularies: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For an attr of text, the words that already have numbers. Others follow alphabetically."""
    legends: dict[str, Legend] = field(default_factory=dict)
    """The legend of each label of the store that `--like` named."""
    model_digest: str = ""
    """A digest of that store's rules. Any rule here that differs was given as an option."""

    @property
    def roles(self) -> dict[str, Role]:
        return {name: rules.role for name, rules in self.fields.items()}

    @property
    def stored_fields(self) -> dict[str, FieldRules]:
        return {name: rules for name, rules in self.fields.items() if rules.role is not MASK}

    @property
    def has_dates(self) -> bool:
        return any(rules.has_dates for rules in self.fields.values())

    @property
    def regions(self) -> dict[str, tuple[int, ...]]:
        """The regions of the first label."""
        return next((rules.regions for rules in self.fields.values() if rules.role is LABEL), {})

    def partner_of(self, name: str, roles: Mapping[str, Role]) -> str | None:
        """Return the field here that matches the field `name` of a store with these `roles`.

        Fields match by name and role. The rest of each role are paired in order.
        """
        role, own_roles = roles[name], self.roles
        if own_roles.get(name) is role:
            return name
        unpaired = [key for key in roles if roles[key] is role and own_roles.get(key) is not role]
        free = [key for key in own_roles if own_roles[key] is role and roles.get(key) is not role]
        return dict(zip(unpaired, free, strict=False)).get(name)

    def with_field(self, name: str, **changes: Any) -> Self:
        return replace(self, fields=self.fields | {name: replace(self.fields[name], **changes)})

    def with_grid(self, **changes: Any) -> Self:
        return replace(self, grid=replace(self.grid, **changes))

    def to_json(self) -> Any:
        return msgspec.json.decode(msgspec.json.encode(self, enc_hook=lambda array: array.tolist()))

    @classmethod
    def from_json(cls, data: Any) -> Self:
        """Read what `to_json` gave. A rule that it lacks has its default."""
        return msgspec.convert(data, cls, str_keys=True, dec_hook=lambda _, rows: np.array(rows))
