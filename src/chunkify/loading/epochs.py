"""Which of an epoch's windows a rank gets, and in which batch."""

from dataclasses import dataclass

import numpy as np

from chunkify.errors import UsageError
from chunkify.numeric.counters import key_of, permute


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
    def is_evened(self) -> bool:
        """Whether the last full step is one window short, so that every rank has a last one."""
        full, rest = divmod(self.count - self.position, self.batch_size * self.world_size)
        return (
            0 < rest < self.world_size and full > 0 and self.batch_size > 1 and not self.drop_last
        )

    @property
    def batches(self) -> int:
        full, rest = divmod(self.count - self.position, self.batch_size * self.world_size)
        # In training, ranks would wait forever for one that has no last batch.
        has_last = rest > self.rank if self.exact else rest >= self.world_size
        return full + ((has_last or self.is_evened) and not self.drop_last)

    def after(self, batches: int) -> int:
        """Return the position in the order after this many batches."""
        is_short = self.is_evened and batches == self.batches - 1
        dealt = (batches * self.batch_size - is_short) * self.world_size
        return min(self.count, self.position + dealt)

    def positions(self, first: int, stop: int) -> np.ndarray:
        """Return this rank's positions in the order, for batches `first` up to `stop`."""
        return np.arange(self.after(first) + self.rank, self.after(stop), self.world_size)


def check_rank(rank: int, world_size: int) -> None:
    try:
        fits = 0 <= rank < world_size
    except TypeError:
        raise UsageError(
            f"rank and world_size must be whole numbers, not {rank!r} and {world_size!r}."
        ) from None
    if not fits:
        raise UsageError(
            f"rank={rank} does not fit world_size={world_size}. Give both, with rank from 0."
        )


def window_indexes(
    positions: np.ndarray, count: int, shuffle: bool, seed: int, epoch: int
) -> np.ndarray:
    return permute(key_of(seed, epoch, "order"), positions, count) if shuffle else positions


@dataclass(eq=False)
class Loop:
    """The progress of one iteration over a loader."""

    epoch: int
    position: int
    batches: int = 0


class Bookmark:
    """Tracks a loader's epoch and position. Loops may nest, as when a callback takes a batch."""

    def __init__(self) -> None:
        self.move(0, 0)

    def move(self, epoch: int, position: int, next_epoch: int = 0) -> None:
        """Set where the next loop starts, and the lowest epoch of the loop after it."""
        self._start = Loop(epoch, position)
        self._next_epoch = max(next_epoch, epoch + 1)
        self._open: list[Loop] = []
        self._current: Loop | None = None

    def choose_epoch(self, epoch: int) -> None:
        self.move(epoch, self._start.position if epoch == self._start.epoch else 0)

    def take_epoch(self) -> Loop:
        """Return the next loop and move on by one epoch, without tracking that loop's progress."""
        loop = self._start
        self._start = Loop(self._next_epoch, 0)
        self._next_epoch += 1
        return loop

    def begin(self) -> Loop:
        loop = self.take_epoch()
        self._track(loop)
        return loop

    def advance(self, loop: Loop, position: int) -> None:
        loop.position = position
        loop.batches = loop.batches + 1
        self._track(loop)

    def end(self, loop: Loop, is_complete: bool) -> None:
        """Close a loop, and go back to tracking the latest one that is still open.

        An open loop that has had fewer batches than this one counts as abandoned.
        """
        self._open = [other for other in self._open if other is not loop]
        if self._current is loop:
            outer = [other for other in self._open if other.batches >= loop.batches]
            if outer:
                self._current = outer[-1]
            elif is_complete:
                self._current = None

    def state(self) -> dict[str, int]:
        loop = self._current or self._start
        next_epoch = self._start.epoch if self._current else self._next_epoch
        return {"epoch": loop.epoch, "position": loop.position, "next_epoch": next_epoch}

    def _track(self, loop: Loop) -> None:
        self._current = loop
        if loop not in self._open:
            self._open.append(loop)
