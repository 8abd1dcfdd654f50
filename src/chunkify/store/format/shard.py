"""A shard file: chunks, statistics, a record that says what the shard is, and Zarr's index."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from chunkify.errors import DamagedStoreError, StoreError, advice_for
from chunkify.store.format import frames
from chunkify.store.format.units import Array
from chunkify.store.storage.base import Storage

ABSENT = np.uint64(2**64 - 1)
MAGIC = b"chunkify"
RECORD = struct.Struct("<8s16sQIII")  # Magic, identity, statistics (2), constants, blank slots.
_RECORD_BYTES = RECORD.size + 4
MAX_CONSTANTS = 256
MISSING = "the file is missing"


@dataclass(frozen=True)
class ShardFooter:
    """The checked end of a shard file."""

    entries: np.ndarray
    """`(offset, length)` for each chunk."""
    constants: np.ndarray
    """`(offset, value's bits)` for each stored chunk that holds a single value."""
    statistics: tuple[int, int]
    blanks: int
    """How many cases of a stack were left out of this shard."""
    size: int
    seal: tuple[int, int]
    """The offset and value of eight bytes of the identity, for a quick check on later reads."""


def cause_of(error: object) -> str:
    """Describe what is wrong with a file, given the error from reading it or a description."""
    return MISSING if isinstance(error, FileNotFoundError) else str(error)


def damaged(
    storage: Storage, key: str, cause: object, what: str = "", is_prediction: bool = False
) -> DamagedStoreError:
    """Return the error for a damaged file of a store. `what` names the cases that it holds."""
    if is_prediction:
        fix = "Predict again with overwrite=True, and without resume=."
    else:
        fix = "Run the convert command that made the store with --repair."
    cases = f" ({what})" if what else ""
    return DamagedStoreError(f"{storage.url}/{key}{cases} is damaged: {cause_of(cause)}. {fix}")


def unreadable(storage: Storage, key: str, error: OSError, what: str = "") -> StoreError:
    """Return the error for a file that the system does not let us read, though it may be sound."""
    advice = advice_for(error, "Check the file's permissions and the disk.")
    cases = f" ({what})" if what else ""
    return StoreError(
        f"Cannot read {storage.url}/{key}{cases}: {error.strerror or error}. {advice}"
    )


def read_footer(storage: Storage, array: Array, shard: int, key: str = "") -> ShardFooter:
    """Read and check a shard's record and index, or a copy's at `key`. Damage is a ValueError."""
    key = key or array.key(shard)
    index_bytes = 16 * math.prod(array.chunk_grid) + 4
    size = storage.size(key)
    length = min(size, index_bytes + _RECORD_BYTES + 16 * MAX_CONSTANTS)
    footer = bytes(storage.read_ranges([(key, size - length, length)])[0])
    index = footer[-index_bytes:-4]
    record_at = length - index_bytes - _RECORD_BYTES
    if record_at < 0 or len(footer) != length or frames.checksum(index) != footer[-4:]:
        raise ValueError("it is truncated, or its index is corrupt")
    record = RECORD.unpack_from(footer, record_at)
    magic, identity, statistics_at, statistics_bytes, constant_count, blanks = record
    constants_at = record_at - 16 * constant_count
    checksum_at = record_at + RECORD.size
    checked, checksum = footer[constants_at:checksum_at], footer[checksum_at : checksum_at + 4]
    if constants_at < 0 or magic != MAGIC or frames.checksum(checked) != checksum:
        raise ValueError("its record is corrupt")
    if identity != array.identity(shard):
        raise ValueError("it is another shard, swapped in or left from other sources")
    entries = np.frombuffer(index, "<u8").reshape(-1, 2)
    starts, lengths = entries[(entries != ABSENT).any(axis=1)].T
    longest = math.prod(array.chunks) * array.dtype.itemsize + frames.OVERHEAD
    sound = (lengths > frames.HEADER_BYTES + 8) & (lengths <= longest) & (starts < statistics_at)
    sound &= starts + lengths <= statistics_at
    if statistics_at + statistics_bytes > min(size, 2**32) or not sound.all():
        raise ValueError("its index points outside its chunks")
    constants = np.frombuffer(footer[constants_at:record_at], "<u8").reshape(-1, 2)
    seal_offset = size - length + record_at + len(MAGIC)
    seal = seal_offset, int.from_bytes(identity[:8], "little", signed=True)
    return ShardFooter(entries, constants, (statistics_at, statistics_bytes), blanks, size, seal)
