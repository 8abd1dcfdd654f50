"""Fetch the chunks of a read into one buffer, for remote stores and the portable path."""

from dataclasses import dataclass

import numpy as np

from chunkify.sizes import MIB
from chunkify.store.format.index import Index
from chunkify.store.format.shard import unreadable
from chunkify.store.kernel.status import CAUSES, REPLACED, SHORT
from chunkify.store.kernel.tables import CONSTANT
from chunkify.store.read.open_shards import OpenShards

_LOCAL_GAP, _REMOTE_GAP = 4096, 256 << 10
"""Reading past this many unwanted bytes costs less than one more request."""
_LONGEST = 8 * MIB


@dataclass
class _Span:
    shard: int
    case: int
    start: int
    end: int
    place: int
    """Where it starts in the buffer."""


def fetch(index: Index, shards: OpenShards, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Read in merged ranges, all at once. Returns the buffer, and each piece's offset in it."""
    storage = index.storage
    spans, offsets = _merge(pieces, _LOCAL_GAP if storage.local else _REMOTE_GAP)
    ranges = [(shards.keys[span.shard], span.start, span.end - span.start) for span in spans]
    cases = {span.shard: span.case for span in spans}
    # As in the kernel, check that each file is still the one whose index was read.
    seals = shards.tables.shards[list(cases)]
    for shard, offset in zip(cases, seals["seal_offset"].tolist(), strict=True):
        ranges.append((shards.keys[shard], offset, 8))
    try:
        parts = storage.read_ranges(ranges) if ranges else []
    except FileNotFoundError:
        shards.open(index, cases)  # Names the file that is gone.
        raise
    except OSError as error:
        raise unreadable(storage, ranges[0][0], error) from error
    for (shard, case), seal, found in zip(cases.items(), seals, parts[len(spans) :], strict=True):
        if found != seal["seal"].tobytes():
            raise shards.damaged(index, shard, case, CAUSES[REPLACED])
    for span, part in zip(spans, parts, strict=False):
        if len(part) != span.end - span.start:
            raise shards.damaged(index, span.shard, span.case, CAUSES[SHORT])
    return np.frombuffer(bytearray().join(parts), np.uint8), offsets


def _merge(pieces: np.ndarray, gap: int) -> tuple[list[_Span], np.ndarray]:
    stored = np.flatnonzero(pieces["length"] > CONSTANT)
    stored = stored[np.lexsort((pieces["offset"][stored], pieces["shard"][stored]))]
    offsets = np.zeros(len(pieces), np.int64)
    spans, last = [], _Span(-1, 0, 0, 0, 0)
    columns = pieces[stored][["shard", "case", "offset", "length"]].tolist()
    for number, (shard, case, offset, length) in zip(stored.tolist(), columns, strict=True):
        if shard != last.shard or offset > min(last.end + gap, last.start + _LONGEST):
            last = _Span(shard, case, offset, offset, last.place + last.end - last.start)
            spans.append(last)
        last.end = max(last.end, offset + length)
        offsets[number] = last.place + offset - last.start
    return spans, offsets
