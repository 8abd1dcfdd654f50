"""The shards that a process has opened, with their checked indexes."""

import errno
import math
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from chunkify.errors import DamagedStoreError, StoreError
from chunkify.geometry import ceil_div
from chunkify.sizes import MIB
from chunkify.store.format.index import Index
from chunkify.store.format.schema import Array
from chunkify.store.format.shard import ABSENT, ShardFooter, damaged, read_footer, unreadable
from chunkify.store.kernel.status import CANNOT_OPEN, CAUSES
from chunkify.store.kernel.tables import ARRAYS_A_FIELD, BLANK, SHARD, UNOPENED, Tables

MAX_TABLE_BYTES = 512 * MIB

_current: "weakref.WeakKeyDictionary[Index, OpenShards]" = weakref.WeakKeyDictionary()


def open_shards(index: Index) -> "OpenShards":
    """The set to read from. A full one is replaced, and lives on until its last reader is done."""
    current = _current.get(index)
    if current is None or current.table_bytes > MAX_TABLE_BYTES or current.process != os.getpid():
        current = _current[index] = OpenShards(index)
    return current


class OpenShards:
    """Shards are only ever added, so the kernel can use the tables without a lock."""

    def __init__(self, index: Index) -> None:
        units = index.units
        in_a_layer = ceil_div(units["extent"], units["shard"]).prod(axis=1)
        counts = in_a_layer * ceil_div(units["cases"], units["depth"])
        first_shards = np.concatenate([[0], np.cumsum(counts)])
        self._shape = int(first_shards[-1]), len(index.schema.fields), ARRAYS_A_FIELD
        shards = np.zeros(math.prod(self._shape), SHARD)
        self.tables = Tables(index.places, units, index.encodings, first_shards, shards)
        self.process, self.table_bytes = os.getpid(), 0
        self.keys: dict[int, str] = {}
        self._memory: list[np.ndarray] = []
        self._lock = threading.Lock()

    def locate(self, index: Index, shard: int) -> tuple[Array, int]:
        """The array that a row of the table belongs to, and the shard's number in it."""
        number, field, is_mask = map(int, np.unravel_index(shard, self._shape))
        unit = int(np.searchsorted(self.tables.first_shards, number, side="right")) - 1
        array = index.array(index.unit(unit), field, bool(is_mask))
        return array, number - int(self.tables.first_shards[unit])

    def open(self, index: Index, wanted: dict[int, int]) -> None:
        """Open shards, each given with a case to name in an error."""

        def open_one(shard: int) -> None:
            array, number = self.locate(index, shard)
            key = array.key(number)
            try:
                self._add(shard, key, read_footer(index.storage, array, number), index)
            except (FileNotFoundError, ValueError) as error:
                raise self.damaged(index, shard, wanted[shard], error) from None
            except OSError as error:
                raise unreadable(
                    index.storage, key, error, index.describe([wanted[shard]])
                ) from error

        if index.storage.local:
            for shard in wanted:
                open_one(shard)
        else:
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(open_one, wanted))

    def open_for(self, index: Index, pieces: np.ndarray) -> bool:
        """Open the shards that pieces still lack. If there were any, they must be planned again."""
        unopened = pieces[pieces["length"] == UNOPENED]
        if len(unopened):
            self.open(index, dict(unopened[["shard", "case"]].tolist()))
        return len(unopened) > 0

    def check_complete(self, index: Index, pieces: np.ndarray) -> None:
        blank = pieces[pieces["length"] == BLANK]
        if len(blank):
            raise self.damaged(index, blank[0]["shard"], blank[0]["case"], "it lacks a chunk")

    def check(self, index: Index, outcome: np.void) -> None:
        """Raise the error, if any, that a call of the kernel ended with."""
        status, shard, case = outcome["status"], outcome["shard"], outcome["case"]
        if status == CANNOT_OPEN:
            raise self._unopened(index, shard, case)
        if status in CAUSES:
            raise self.damaged(index, shard, case, CAUSES[status])

    def damaged(self, index: Index, shard: int, case: int, cause: object) -> DamagedStoreError:
        array, number = self.locate(index, int(shard))
        return damaged(index.storage, array.key(number), cause, index.describe([case]))

    def _unopened(self, index: Index, shard: int, case: int) -> StoreError:
        """Why the kernel could not open a file. It does not see the system's reason."""
        key, what = self.keys[int(shard)], index.describe([case])
        try:
            os.close(os.open(f"{index.storage.url}/{key}", os.O_RDONLY))
        except FileNotFoundError as error:
            return self.damaged(index, shard, case, error)
        except OSError as error:
            return unreadable(index.storage, key, error, what)
        # It opens now, so the kernel, with its other files open, had run out of descriptors.
        return unreadable(
            index.storage, key, OSError(errno.EMFILE, os.strerror(errno.EMFILE)), what
        )

    def _add(self, shard: int, key: str, footer: ShardFooter, index: Index) -> None:
        table = _table(footer)
        path = os.fsencode(f"{index.storage.url}/{key}")
        name = np.frombuffer(path + b"\0", np.uint8)
        with self._lock:
            row = self.tables.shards[shard]
            if row["table"]:
                return
            self._memory += [table, name]
            self.keys[shard] = key
            self.table_bytes += table.nbytes + 1024
            row["path"] = name.ctypes.data
            row["seal_offset"], row["seal"] = footer.seal
            row["table"] = table.ctypes.data  # Last: this is what tells other threads it is ready.


def _table(footer: ShardFooter) -> np.ndarray:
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
