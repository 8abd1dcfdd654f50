"""Which of an epoch's windows a rank gets, and in which batch."""

from dataclasses import dataclass

import numpy as np

from chunkify.counters import key_of, permute


@dataclass(frozen=True)
class RankSchedule:
    """An epoch's order from `position` on, dealt to the ranks in turn like cards.

    After every step, the ranks together have had a prefix of the order. So one number says
    where to resume, whatever the batch size and the number of ranks are then.
    """

    count: int
    position: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool
    exact: bool

    @property
    def batches(self) -> int:
        full, rest = divmod(self.count - self.position, self.batch_size * self.world_size)
        # A last step is taken only if every rank gets a window, or else they would wait forever.
        last = rest > self.rank if self.exact else rest >= self.world_size
        return full + (last and not self.drop_last)

    def after(self, batches: int) -> int:
        """The position when this many batches are done."""
        return min(self.count, self.position + batches * self.batch_size * self.world_size)

    def positions(self, first: int, stop: int) -> np.ndarray:
        """This rank's places in the order, for a range of its batches."""
        return np.arange(self.after(first) + self.rank, self.after(stop), self.world_size)


def window_indexes(
    positions: np.ndarray, count: int, shuffle: bool, seed: int, epoch: int
) -> np.ndarray:
    return permute(key_of(seed, epoch, "order"), positions, count) if shuffle else positions
