"""The step that blanks the images outside a mask."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from chunkify.augment.step import Step


@dataclass(frozen=True, repr=False)
class Mask(Step):
    """Set the images to 0 wherever the first label has one number. It follows all other steps.

    Args:
        outside: That number, as it is in a batch. To blank the padding too, make it `label_fill`.
        channels: The channels of each image that are blanked, from 0. By default, all.
        becomes: What the label has there afterwards. By default it stays.

    Example:
        >>> chunkify.augment.Mask(255, channels=[0, 1], becomes=0)
        Mask(255, channels=[0, 1], becomes=0)
    """

    outside: int
    _: KW_ONLY
    channels: Sequence[int] | None = None
    becomes: int | None = None
    p: float = field(default=1.0, init=False)

    def __post_init__(self) -> None:
        for name in ("outside", *["becomes"] * (self.becomes is not None)):
            if not isinstance(getattr(self, name), int | np.integer):
                raise self._refuse(name, "Give a whole number.")

    def _blanks(self, count: int) -> np.ndarray:
        """Which of an image's channels it blanks."""
        chosen = np.arange(count) if self.channels is None else np.ravel(self.channels)
        if chosen.dtype.kind not in "iu" or not np.isin(chosen, range(count)).all():
            raise self._refuse("channels", f"Give numbers from 0 to {count - 1}.")
        return np.isin(range(count), chosen)
