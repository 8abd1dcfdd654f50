"""The shards that a process has opened, with their checked indexes."""

import errno
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from chunkify.errors import DamagedStoreError, StoreError
from chunkify.sizes import MIB
from chunkify.store.format.index import Index
from chunkify.store.format.schema import Array
from chunkify.store.format.shard import ABSENT, Tail, damaged, read_tail, unreadable
from chunkify.store.kernel.plan import PATH, SEAL, SEAL_OFFSET, TABLE, Tables

MAX_TABLE_BYTES = 512 * MIB

_current: "weakref.WeakKeyDictionary[Index, ShardSet]" = weakref.WeakKeyDictionary()


def shard_set(index: Index) -> "ShardSet":
    """The set to read from. A full one is replaced, and lives on until its last reader is done."""
    current = _current.get(index)
    if current is None or current.table_bytes > MAX_TABLE_BYTES or current.process != os.getpid():
        current = _current[index] = ShardSet(index)
    return current


class ShardSet:
    """Shards are only ever added, so the kernel can use the tables without a lock."""

    def __init__(self, index: Index) -> None:
        units, encodings = index.columns["units"], index.columns["encodings"]
        counts = np.prod(-(-units[:, :3] // units[:, 3:6]), axis=1) * -(-units[:, 6] // units[:, 7])
        first_shards = np.concatenate([[0], np.cumsum(counts)])
        self._arrays = 2 * encodings.shape[1]
        shards = np.zeros((first_shards[-1] * self._arrays, 4), np.int64)
        self.tables = Tables(index.columns["places"], units, encodings, first_shards, shards)
        self.process, self.table_bytes = os.getpid(), 0
        self.keys: dict[int, str] = {}
        self._memory: list[np.ndarray] = []
        self._lock = threading.Lock()

    def locate(self, index: Index, shard: int) -> tuple[Array, int]:
        """The array that a row of the table belongs to, and the shard's number in it."""
        number, array = divmod(shard, self._arrays)
        unit = int(np.searchsorted(self.tables.first_shards, number, side="right")) - 1
        return index.array(unit, array), number - int(self.tables.first_shards[unit])

    def open(self, index: Index, wanted: dict[int, int]) -> None:
        """Open shards, each given with a case to name in an error."""

        def open_one(shard: int) -> None:
            array, number = self.locate(index, shard)
            key = array.key(number)
            try:
                self._add(shard, key, read_tail(index.storage, array, number), index)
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

    def damaged(self, index: Index, shard: int, case: int, cause: object) -> DamagedStoreError:
        array, number = self.locate(index, int(shard))
        return damaged(index.storage, array.key(number), cause, index.describe([case]))

    def unopened(self, index: Index, shard: int, case: int) -> StoreError:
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

    def _add(self, shard: int, key: str, tail: Tail, index: Index) -> None:
        table = _table(tail)
        path = os.fsencode(f"{index.storage.url}/{key}")
        name = np.frombuffer(path + b"\0", np.uint8)
        with self._lock:
            row = self.tables.shards[shard]
            if row[TABLE]:
                return
            self._memory += [table, name]
            self.keys[shard] = key
            self.table_bytes += table.nbytes + 1024
            row[PATH], (row[SEAL_OFFSET], row[SEAL]) = name.ctypes.data, tail.seal
            row[TABLE] = table.ctypes.data  # Last: this is what tells other threads it is ready.


def _table(tail: Tail) -> np.ndarray:
    """A 32-bit offset and length for each chunk, followed by the constants' values.

    With length 0, the offset is the row of a constant's value, or 0 for an absent chunk.
    """
    offsets, lengths = tail.entries.T
    table = np.where(offsets == ABSENT, np.uint64(0), lengths << np.uint64(32) | offsets)
    constants = tail.constants[np.argsort(tail.constants[:, 0])]
    if len(constants):
        nearest = np.minimum(np.searchsorted(constants[:, 0], offsets), len(constants) - 1)
        same = (constants[nearest, 0] == offsets) & (offsets != ABSENT)
        table[same] = len(table) + nearest[same]
    return np.concatenate([table, constants[:, 1]])
