"""The shards' files that a reader keeps open between reads."""

import os
import sys
import weakref

import numpy as np

MAX_OPEN_FILES = 256


class HeldFiles:
    """Owns the files that the kernel opens and notes in `table`, which is a `Supply`'s `files`."""

    def __init__(self, shard_count: int, may_hold: bool) -> None:
        self.table = np.zeros(1 + shard_count, np.int64)
        self.table[0] = _budget() if may_hold else 0
        weakref.finalize(self, _close, self.table).atexit = False

    def close(self) -> None:
        """Close the files. No read may be under way."""
        _close(self.table)


def _budget() -> int:
    if sys.platform == "win32":  # An open file could not be replaced by a repair.
        return 0
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_OPEN_FILES if limit < 0 else min(MAX_OPEN_FILES, limit // 8)


def _close(table: np.ndarray) -> None:
    # Avoid NumPy's arithmetic: it fails if the collector calls this while `errstate` is exiting.
    for shard in table[1:].nonzero()[0].tolist():
        file, table[1 + shard] = int(table[1 + shard]) - 1, 0
        table[0] = max(int(table[0]), 0) + 1  # The kernel counts below 0 once the budget is spent.
        os.close(file)
