"""Step two of a read: get stored chunks from local files, in as few system calls as pay."""

import os

import numpy as np

from chunkify.native.calls import Calls
from chunkify.native.jit import jit
from chunkify.native.memory import add, call_int, call_long, peek64, set_if_zero
from chunkify.store.kernel.plan import CONSTANT, PATH
from chunkify.store.kernel.status import CANNOT_OPEN, OK, REPLACED, SHORT

RUN_BYTES = 96 << 10  # One read stays in the processor's cache until it is decoded.
_ANNOUNCED_BYTES = 512 << 10  # Linux reads little more than this for one piece of advice.
_GAP_BYTES = 2048  # Reading past this much costs less than another system call.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)
NO_WAIT, _WILL_NEED = getattr(os, "RWF_NOWAIT", 0), getattr(os, "POSIX_FADV_WILLNEED", 0)


@jit
def descriptor(calls: Calls, files: int, shard: int, path: int) -> tuple[int, bool]:
    """A shard's file, and whether the caller must close it."""
    held = files + 8 + 8 * shard
    if peek64(held):
        return peek64(held) - 1, False
    file = call_int(calls.open, path, _OPEN_FLAGS, 0, 0, 0, 0)
    kept = file >= 0 and add(files, -1) > 0 and not set_if_zero(held, file + 1)
    return file, file >= 0 and not kept


@jit
def check_seal(calls: Calls, file: int, offset: int, seal: int, word: int) -> int:
    if file < 0:
        return CANNOT_OPEN
    return REPLACED if read_fully(calls, file, word, 8, offset) or peek64(word) != seal else OK


@jit
def read_fully(calls: Calls, file: int, address: int, length: int, offset: int) -> int:
    done, failures = 0, 0
    while done < length and failures < 8:  # A signal can interrupt a read.
        got = call_long(calls.pread, file, address + done, length - done, offset + done, 0, 0)
        done, failures = done + max(got, 0), failures + (got <= 0)
    return OK if done == length else SHORT


@jit
def end_of_run(pieces: np.ndarray, order: np.ndarray, n: int, most: int) -> tuple[int, int]:
    """Where one read that starts at a piece should end, and the first piece after it."""
    first = pieces[order[n]]
    end = first.offset + first.length
    while n < len(order) and pieces[order[n]].shard == first.shard:
        p = pieces[order[n]]
        if p.length != CONSTANT and p.offset + p.length != end:
            if not 0 <= p.offset - end <= _GAP_BYTES or p.offset + p.length - first.offset > most:
                break
            end = p.offset + p.length
        n += 1
    return end, n


@jit
def announce(
    calls: Calls, files: int, shards: np.ndarray, pieces: np.ndarray, order: np.ndarray, n: int
) -> None:
    """The page cache missed: ask for all the reads still to come, so that they overlap."""
    shard, file, own = -1, -1, False
    while n < len(order):
        p = pieces[order[n]]
        if p.length == CONSTANT:
            n += 1
            continue
        if p.shard != shard:
            if own:
                call_int(calls.close, file, 0, 0, 0, 0, 0)
            shard = p.shard
            file, own = descriptor(calls, files, shard, shards[shard, PATH])
        end, n = end_of_run(pieces, order, n, _ANNOUNCED_BYTES)
        call_int(calls.posix_fadvise, file, p.offset, end - p.offset, _WILL_NEED, 0, 0)
    if own:
        call_int(calls.close, file, 0, 0, 0, 0, 0)
