"""The shards that a process has opened, with their checked indexes."""

import collections
import errno
import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from chunkify.errors import StoreError
from chunkify.geometry.boxes import ceil_div
from chunkify.native.system import file_name
from chunkify.runtime.sizes import MIB
from chunkify.runtime.threads import thread_pool
from chunkify.store.format.index import Index
from chunkify.store.format.shard import ABSENT, ShardFooter, read_footer, unreadable
from chunkify.store.format.units import Array
from chunkify.store.kernel.tables import (
    ARRAYS_A_FIELD,
    BLANK,
    PIECE,
    SHARD,
    UNOPENED,
    Tables,
    publish_shard,
)
from chunkify.store.storage.base import Storage

MAX_TABLE_BYTES = 512 * MIB
_OPENED_AT_ONCE = 16
_MOST_COPIES = 2  # After this many bad copies of a shard, the store itself is read.

_current: "weakref.WeakKeyDictionary[Index, OpenShards]" = weakref.WeakKeyDictionary()


class _ShardFile(NamedTuple):
    """Where a shard is read from: the store, or a copy in its cache."""

    storage: Storage
    key: str


class ShardFailure(Exception):
    """A read that failed in an open shard. Without a cause, the kernel could not open the file."""

    def __init__(self, shard: int, case: int, cause: object = None) -> None:
        self.shard, self.case, self.cause = int(shard), int(case), cause


def open_shards(index: Index) -> "OpenShards":
    """This process's `OpenShards` for a store. A full one is replaced, but its readers keep it."""
    current = _current.get(index)
    if current is None or current.table_bytes > MAX_TABLE_BYTES or current.process != os.getpid():
        current = _current[index] = OpenShards(index)
    return current


class OpenShards:
    """The tables of a store's open shards. None is ever closed, so the kernel needs no lock."""

    def __init__(self, index: Index) -> None:
        units = index.units
        in_a_layer = ceil_div(units["extent"], units["shard"]).prod(axis=1)
        counts = in_a_layer * ceil_div(units["cases"], units["depth"])
        first_shards = np.concatenate([[0], np.cumsum(counts)])
        self._shape = int(first_shards[-1]), len(index.schema.fields), ARRAYS_A_FIELD
        shards = np.zeros(math.prod(self._shape), SHARD)
        self.tables = Tables(
            index.rows.places, index.rows.extents, units, index.encodings, first_shards, shards
        )
        self.process = os.getpid()
        self.table_bytes = 0
        self.files: dict[int, _ShardFile] = {}
        self._chunk_tables: dict[int, np.ndarray] = {}
        self._memory: list[np.ndarray] = []
        self._lock, self._reopening = threading.Lock(), threading.Lock()
        self._bad_copies: collections.Counter[int] = collections.Counter()
        self._reopened = 0

    def run(self, index: Index, read: Callable[[], None]) -> None:
        """Call `read`, and retry if it failed in a cached copy. Raise if the store failed."""
        while True:
            reopened = self._reopened
            try:
                return read()
            except ShardFailure as failure:
                with self._reopening:
                    if reopened == self._reopened:  # Otherwise another thread may have fixed it.
                        self._reopen_or_raise(index, failure)

    def open_for(self, index: Index, pieces: np.ndarray) -> None:
        """Open the shards that pieces still lack. They must then be planned again."""
        wanted = dict(pieces[pieces["length"] == UNOPENED][["shard", "case"]].tolist())
        if (index.storage.local and not index.copies) or len(wanted) < 2:
            for shard, case in wanted.items():
                self._open(index, shard, case)
        else:
            with thread_pool(_OPENED_AT_ONCE, "open") as pool:
                list(pool.map(lambda shard: self._open(index, shard, wanted[shard]), wanted))

    def jpeg_pieces(
        self, index: Index, field: int, cases: np.ndarray
    ) -> tuple[np.ndarray, list[int]]:
        """Open the shards of some cases' JPEGs. Return their chunks, and how many each case has."""
        units, slots = index.places["unit"][cases], index.places["slot"][cases]
        layers, slots_in_shard = np.divmod(slots, index.units["depth"][units])
        shards = np.ravel_multi_index(
            (self.tables.first_shards[units] + layers, field, 0), self._shape
        )
        chunk_bytes, row_bytes = index.jpeg_rows[units, field].T
        counts = ceil_div(index.jpegs(index.schema.fields[field])[cases, 0], chunk_bytes)
        pieces = np.zeros(counts.sum(), PIECE)
        pieces["shard"], pieces["case"] = np.repeat(shards, counts), np.repeat(cases, counts)
        pieces["edges"][:, -1] = np.repeat(chunk_bytes, counts)
        if unopened := [shard for shard in shards.tolist() if shard not in self._chunk_tables]:
            pieces["length"] = np.where(np.isin(pieces["shard"], unopened), UNOPENED, 0)
            self.open_for(index, pieces)
        runs = zip(
            shards.tolist(),
            (slots_in_shard * (row_bytes // chunk_bytes)).tolist(),
            counts.tolist(),
            strict=True,
        )
        entries = np.concatenate([self._chunk_tables[shard][at : at + n] for shard, at, n in runs])
        pieces["offset"], lengths = entries.view("<u4").reshape(-1, 2).T
        pieces["length"] = np.where(lengths > 0, lengths.astype(np.int64), BLANK)
        self.check_complete(pieces)
        return pieces, counts.tolist()

    def check_complete(self, pieces: np.ndarray) -> None:
        blank = pieces[pieces["length"] == BLANK]
        if len(blank):
            raise ShardFailure(blank[0]["shard"], blank[0]["case"], "it lacks a chunk")

    def _locate(self, index: Index, shard: int) -> tuple[int, Array, int]:
        """The unit and the array that a row of the table belongs to, and the shard's number."""
        number, field, is_mask = map(int, np.unravel_index(shard, self._shape))
        unit = int(np.searchsorted(self.tables.first_shards, number, side="right")) - 1
        array = index.array(index.unit(unit), field, bool(is_mask))
        return unit, array, number - int(self.tables.first_shards[unit])

    def _open(self, index: Index, shard: int, case: int, anew: bool = False) -> None:
        """Read a shard's index and add it to the tables. `case` is only named in errors."""
        unit, array, number = self._locate(index, shard)
        key = array.key(number)
        copies = index.copies
        try:
            may_copy = self._bad_copies[shard] < _MOST_COPIES
            if copies and may_copy and (footer := copies.shard(unit, array, number)):
                file = _ShardFile(copies.cache.files, copies.name(unit, key))
            else:
                file = _ShardFile(index.storage, key)
                footer = read_footer(index.storage, array, number)
        except (FileNotFoundError, ValueError) as error:
            raise index.damaged(key, error, index.describe([case])) from None
        except OSError as error:
            raise unreadable(index.storage, key, error, index.describe([case])) from error
        self._add(shard, file, footer, anew)

    def _reopen_or_raise(self, index: Index, failure: ShardFailure) -> None:
        file = self.files[failure.shard]
        if index.copies is None or file.storage is not index.copies.cache.files:
            raise _error(index, file, failure.cause, index.describe([failure.case])) from None
        if index.copies.cache.has(file.key):  # One that was merely removed is not bad.
            index.copies.cache.discard(file.key)
            self._bad_copies[failure.shard] += 1
        self._open(index, failure.shard, failure.case, anew=True)
        self._reopened += 1

    def _add(self, shard: int, file: _ShardFile, footer: ShardFooter, anew: bool) -> None:
        table = _chunk_table(footer)
        name = np.frombuffer(file_name(f"{file.storage.url}/{file.key}"), np.uint8)
        with self._lock:
            if self.tables.shards[shard]["table"] and not anew:
                return
            self._memory += [table, name]
            self.files[shard] = file
            self.table_bytes += table.nbytes + 1024
            seal_offset, seal = footer.seal
            publish_shard(
                self.tables.shards,
                shard,
                seal_offset=seal_offset,
                seal=seal,
                path=name.ctypes.data if file.storage.local else 0,
                table=table.ctypes.data,
            )
            self._chunk_tables[shard] = table  # Last, as other threads take it to mean "open".


def _error(index: Index, file: _ShardFile, cause: object, cases: str) -> StoreError:
    cause = cause or _why_unopened(f"{file.storage.url}/{file.key}")
    if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
        return unreadable(file.storage, file.key, cause, cases)
    return index.damaged(file.key, cause, cases)


def _why_unopened(path: str) -> OSError:
    """Find why the kernel could not open a file, by trying again: it does not see `errno`."""
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError as error:
        return error
    # It opens now, so the kernel, with its other files open, had run out of descriptors.
    return OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def _chunk_table(footer: ShardFooter) -> np.ndarray:
    """A 32-bit offset and length for each chunk, followed by the constants' values.

    With length 0, the offset is the row of a constant's value, or 0 for an absent chunk.
    """
    offsets, lengths = footer.entries.T
    table = np.where(offsets == ABSENT, np.uint64(0), lengths << np.uint64(32) | offsets)
    places, values = footer.constants[np.argsort(footer.constants[:, 0])].T
    if len(places):
        nearest = np.minimum(np.searchsorted(places, offsets), len(places) - 1)
        same = (places[nearest] == offsets) & (offsets != ABSENT)
        table[same] = len(table) + nearest[same]
    return np.concatenate([table, values])
