"""What a field is for. Code that treats fields differently asks their role."""

from enum import Enum


class Role(Enum):
    """Each is named as the option that converts such a field, and as a store's index calls it."""

    image = "image"
    label = "label"
    target = "target"
    mask = "mask"
    """It is found and read as a field is, and is stored only as the images' nodata."""

    @property
    def holds_classes(self) -> bool:
        """Whether its values are class numbers, which are whole and are never blended."""
        return self in (LABEL, MASK)

    @property
    def interpolated(self) -> bool:
        """Whether resampling blends neighbouring values."""
        return not self.holds_classes

    @property
    def normalised(self) -> bool:
        """Whether `normalize=` scales it."""
        return self is IMAGE

    @property
    def placeholder(self) -> str:
        """What, in a pattern, tells apart the files that make up one such field."""
        return "class" if self is LABEL else "channel"


IMAGE, LABEL, TARGET, MASK = Role
