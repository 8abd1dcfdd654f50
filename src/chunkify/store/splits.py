"""Share cases, or blocks of them, among training and validation."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np

from chunkify.geometry import Patch


@dataclass(frozen=True)
class Blocks:
    """A view's part of a spatial split: the blocks whose seeded rank is in `[low, high)`."""

    size: Patch
    seed: int
    low: float
    high: float
    bounds: tuple[float, ...] = ()
    """The ends of all the split's sides."""
    members: bytes | None = None
    """The cases that were split, as compressed bits, unless they were the whole store."""

    @property
    def side(self) -> int:
        return self.bounds.index(self.low)

    def cases(self, count: int) -> np.ndarray:
        """The cases that were split, of the `count` in the store."""
        if self.members is None:
            return np.arange(count)
        return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(self.members), np.uint8)))
