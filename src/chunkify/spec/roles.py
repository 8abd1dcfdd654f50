"""What a field is for. Code that treats fields differently asks their role."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Role:
    name: str
    """The option that converts such a field, and what a store's index calls it."""
    interpolated: bool
    """Whether resampling blends neighbouring values. Otherwise it takes the nearest."""
    normalised: bool
    """Whether `normalize=` scales it."""
    fill_option: str | None
    """The loader's argument that says what its padding and nodata become. None for NaN."""
    holds_classes: bool
    """Whether its values are class numbers, which are whole, may have names, and are counted."""
    placeholder: str
    """What, in a pattern, tells apart the files that make up one such field."""


IMAGE = Role(
    "image",
    interpolated=True,
    normalised=True,
    fill_option="image_fill",
    holds_classes=False,
    placeholder="channel",
)
LABEL = Role(
    "label",
    interpolated=False,
    normalised=False,
    fill_option="label_fill",
    holds_classes=True,
    placeholder="class",
)
TARGET = Role(
    "target",
    interpolated=True,
    normalised=False,
    fill_option=None,
    holds_classes=False,
    placeholder="channel",
)
ROLES = {role.name: role for role in (IMAGE, LABEL, TARGET)}
"""Those of stored fields, in the order that a store has them."""

MASK = replace(LABEL, name="mask", placeholder="channel")
"""It is found and read as a field of this name is, and is stored only as the images' nodata."""
