"""Track the epoch of a dataset's windows, since a `DataLoader` never says when a pass begins."""

from typing import Any

import numpy as np
import torch

from chunkify.numeric.counters import key_of
from chunkify.torch.tensors import distributed_ranks

_MOST_COUNTERS = 1 << 20  # Further windows share counters, and still never repeat an epoch.
_EPOCH, _IS_CHOSEN, _VISITS = range(3)


class Passes:
    """Counts how often each window was asked for, in memory that all workers share."""

    def __init__(self, windows: int) -> None:
        size = _VISITS + min(windows, _MOST_COUNTERS)
        self._shared = torch.zeros(size, dtype=torch.int64, device="cpu").share_memory_()
        self._parents_rank = 0

    @property
    def chosen(self) -> int:
        return int(self._shared.numpy()[_EPOCH])

    def choose(self, epoch: int) -> None:
        self._shared[_VISITS:] = 0
        self._shared[_EPOCH] = epoch
        self._shared[_IS_CHOSEN] = 1

    def visit(self, numbers: np.ndarray) -> np.ndarray:
        """Count a visit to each of these windows, and return an epoch that it has not had yet."""
        shared, rank = self._shared.numpy(), self._rank()
        counters = shared[_VISITS:]
        slots = numbers % len(counters)
        visits = counters[slots]
        np.add.at(counters, slots, 1)
        if not shared[_IS_CHOSEN] and not rank:
            return visits
        # A sampler hands a window to another rank in each pass, and ranks do not share counters.
        epochs = {n: key_of(self.chosen, n, rank) >> 1 for n in set(visits.tolist())}
        epochs |= {0: self.chosen} if shared[_IS_CHOSEN] else {}
        return np.array([epochs[n] for n in visits.tolist()])

    def _rank(self) -> int:
        rank, _ = distributed_ranks() or (self._parents_rank, 0)
        return rank

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_parents_rank": self._rank()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()
