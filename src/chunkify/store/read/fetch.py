"""Fetch the stored chunks of a read into memory, for remote stores and the portable path."""

from typing import NamedTuple

import numpy as np

from chunkify.runtime.sizes import MIB
from chunkify.store.kernel.status import CAUSES, REPLACED, SHORT
from chunkify.store.kernel.tables import CONSTANT
from chunkify.store.read.open_shards import OpenShards, ShardFailure
from chunkify.store.storage.base import Data, Range, Storage

_LOCAL_GAP, _REMOTE_GAP = 4096, 256 << 10
"""Reading this many unwanted bytes costs less than one more request."""
_LONGEST_SPAN = 8 * MIB
_SEAL_BYTES = 8


class Fetched(NamedTuple):
    """The ranges that were read, and where in which of them each piece's chunk is."""

    parts: list[np.ndarray]
    numbers: np.ndarray
    offsets: np.ndarray

    def addresses(self) -> np.ndarray:
        starts = np.array([part.ctypes.data for part in self.parts] or [0], np.int64)
        return starts[self.numbers] + self.offsets

    def frame(self, piece: int, length: int) -> bytes:
        return self.parts[self.numbers[piece]][self.offsets[piece] :][:length].tobytes()


class _Span(NamedTuple):
    shard: int
    case: int
    start: int
    length: int


def fetch(shards: OpenShards, pieces: np.ndarray) -> Fetched:
    """Read the pieces' stored chunks, in merged ranges and all at once."""
    spans, numbers, offsets = _merge(shards, pieces)
    # As in the kernel, check that each file is still the one whose index was read.
    rows = shards.tables.shards
    cases = {span.shard: span.case for span in spans}
    seal_offsets, seal_values = rows["seal_offset"], rows["seal"]
    seals = [
        _Span(shard, case, int(seal_offsets[shard]), _SEAL_BYTES) for shard, case in cases.items()
    ]
    found = _read(shards, spans + seals)
    for seal in seals:
        if found[seal] != seal_values[seal.shard].tobytes():
            raise ShardFailure(seal.shard, seal.case, CAUSES[REPLACED])
    for span in spans:
        if len(found[span]) != span.length:
            raise ShardFailure(span.shard, span.case, CAUSES[SHORT])
    return Fetched([np.frombuffer(found[span], np.uint8) for span in spans], numbers, offsets)


def _read(shards: OpenShards, spans: list[_Span]) -> dict[_Span, Data]:
    by_storage: dict[Storage, dict[_Span, Range]] = {}
    for span in spans:
        storage, key = shards.files[span.shard]
        by_storage.setdefault(storage, {})[span] = key, span.start, span.length
    found: dict[_Span, Data] = {}
    for storage, ranges in by_storage.items():
        try:
            found |= zip(ranges, storage.read_ranges(list(ranges.values())), strict=True)
        except OSError:  # One at a time, to learn which file it is.
            found |= {span: _read_one(storage, span, wanted) for span, wanted in ranges.items()}
    return found


def _read_one(storage: Storage, span: _Span, wanted: Range) -> Data:
    try:
        return storage.read_ranges([wanted])[0]
    except OSError as error:
        raise ShardFailure(span.shard, span.case, error) from None


def _merge(shards: OpenShards, pieces: np.ndarray) -> tuple[list[_Span], np.ndarray, np.ndarray]:
    """The spans to read, and for each piece the number of its span and its offset in that."""
    stored = np.flatnonzero(pieces["length"] > CONSTANT)
    stored = stored[np.lexsort((pieces["offset"][stored], pieces["shard"][stored]))]
    shard, case, start = (pieces[name][stored] for name in ("shard", "case", "offset"))
    end = start + pieces["length"][stored]
    gap = np.where(shards.tables.shards["path"][shard], _LOCAL_GAP, _REMOTE_GAP)
    begins = np.ones(len(stored), bool)
    begins[1:] = shard[1:] != shard[:-1]
    begins[1:] |= start[1:] > (end + gap)[:-1]
    begins[1:] |= start[1:] // _LONGEST_SPAN != start[:-1] // _LONGEST_SPAN
    firsts = np.flatnonzero(begins)
    span = np.cumsum(begins) - 1
    lengths = np.maximum.reduceat(end, firsts) - start[firsts]
    numbers, offsets = np.zeros((2, len(pieces)), np.int64)
    numbers[stored], offsets[stored] = span, start - start[firsts][span]
    columns = np.column_stack([shard[firsts], case[firsts], start[firsts], lengths])
    return list(map(_Span._make, columns.tolist())), numbers, offsets
