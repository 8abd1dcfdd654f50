"""The step that blanks the images outside a mask."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from chunkify.augment.step import Step


@dataclass(frozen=True, repr=False)
class Mask(Step):
    """Set the images to 0 wherever the first label equals `outside`, after all other steps.

    Args:
        outside: A label value, as it appears in a batch. To blank the padding too, give the same
            value as the loader's `label_fill`.
        channels: The channels of each image that are blanked, counted from 0. By default, all.
        becomes: The value that then replaces `outside` in the label. By default it is kept.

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
        names = ["outside"] if self.becomes is None else ["outside", "becomes"]
        for name in names:
            if not isinstance(getattr(self, name), int | np.integer):
                raise self._refuse(name, "Give a whole number.")

    def _blanks(self, count: int) -> np.ndarray:
        """Which of an image's channels it blanks."""
        chosen = np.arange(count) if self.channels is None else np.ravel(self.channels)
        if chosen.dtype.kind not in "iu" or not np.isin(chosen, range(count)).all():
            raise self._refuse("channels", f"Give numbers from 0 to {count - 1}.")
        return np.isin(range(count), chosen)
