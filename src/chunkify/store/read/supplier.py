"""Give a native call the stored chunks that it needs, from local files or over the network."""

from collections.abc import Callable, Sequence

import numpy as np

from chunkify.store.format.index import Index
from chunkify.store.kernel import self_test
from chunkify.store.kernel.decode import Access
from chunkify.store.kernel.plan import plan
from chunkify.store.kernel.status import CANNOT_OPEN, CAUSES, OK
from chunkify.store.kernel.tables import CONSTANT, PIECE, PROGRESS, Plan, Request, Supply
from chunkify.store.read.fetch import fetch
from chunkify.store.read.held_files import HeldFiles
from chunkify.store.read.jpegs import Group
from chunkify.store.read.open_shards import OpenShards, ShardFailure, open_shards

_Call = Callable[[Access, np.ndarray], object]
"""A compiled function that reads, given one `PROGRESS` record."""

_FROM_FILES = np.empty(0, np.int64)


class Supplier:
    """Runs native reads and supplies their chunks. Threads may share one, but not processes.

    With `hold_files`, a bounded number of shards stay open until `close`; any other is opened
    for the length of one read.
    """

    def __init__(self, index: Index, hold_files: bool) -> None:
        self.index = index
        self.chunks_decoded = self.bytes_decoded = 0
        self._calls = self_test.native_calls(index.schema.chunk_codec)
        # A copy that was held open would keep its disk space after the cache has removed it.
        may_hold = hold_files and self.native and not index.copies
        self._files = HeldFiles(len(open_shards(index).tables.shards), may_hold)

    @property
    def native(self) -> bool:
        return self._calls is not None

    def close(self) -> None:
        """Close the files that are held. No read may be under way."""
        self._files.close()

    def supply(self, call: _Call, requests: Callable[[], Sequence[Request]], group: Group) -> None:
        """Run `call`, which reads these requests in turn. With open, local shards it runs once."""
        shards = open_shards(self.index)
        pictures = group.table(len(self.index.schema.fields))

        def read() -> None:
            if self.index.is_near and self._run(shards, call, _FROM_FILES, pictures):
                return
            pieces = _joined(self.plans(shards, requests()))
            are_files = shards.tables.shards["path"][pieces["shard"]].all()
            if not (are_files and self._run(shards, call, _FROM_FILES, pictures)):
                fetched = fetch(shards, pieces)
                self._run(shards, call, fetched.addresses(), pictures)

        shards.run(self.index, read)

    def plans(self, shards: OpenShards, requests: Sequence[Request]) -> list[Plan]:
        """The plan of each request, with all its shards open."""
        plans = [plan(shards.tables, request) for request in requests]
        if any(planned.pieces["length"].min(initial=CONSTANT) < CONSTANT for planned in plans):
            shards.open_for(self.index, _joined(plans))
            plans = [plan(shards.tables, request) for request in requests]
            shards.check_complete(_joined(plans))
        return plans

    def _run(
        self, shards: OpenShards, call: _Call, frames: np.ndarray, pictures: np.ndarray
    ) -> bool:
        """Make the call once. Returns False if it stopped because a shard must be opened first."""
        assert self._calls is not None
        progress = np.zeros(1, PROGRESS)
        supply = Supply(self._files.table, frames, pictures)
        call(Access(self._calls, shards.tables, supply), progress)
        [outcome] = progress
        self.chunks_decoded += int(outcome["chunks_decoded"])
        self.bytes_decoded += int(outcome["bytes_decoded"])
        status = outcome["status"]
        if status == CANNOT_OPEN or status in CAUSES:
            raise ShardFailure(outcome["shard"], outcome["case"], CAUSES.get(status))
        return bool(status == OK)


def _joined(plans: Sequence[Plan]) -> np.ndarray:
    """Concatenate the plans' pieces, as bytes since NumPy is slow to match records' fields."""
    return np.concatenate([planned.pieces.view(np.uint8) for planned in plans]).view(PIECE)
