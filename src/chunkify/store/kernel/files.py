"""Step two of a read: get stored chunks from local files, with few system calls."""

import os
from typing import Any

import numpy as np

from chunkify.native.calls import Calls
from chunkify.native.jit import inlined_jit, lean_jit
from chunkify.native.memory import (
    acquire,
    add,
    address_of,
    call_int,
    call_long,
    peek64,
    set_if_zero,
)
from chunkify.native.system import open_file, read_at
from chunkify.store.kernel.status import CANNOT_OPEN, OK, REPLACED, SHORT
from chunkify.store.kernel.tables import CONSTANT, Plan

RUN_BYTES = 96 << 10  # One read stays in the processor's cache until it is decoded.
_ADVISED_BYTES = 512 << 10  # Linux reads little more than this for one piece of advice.
_GAP_BYTES = 2048  # Reading this many unwanted bytes costs less than another system call.
_NO_WAIT, _WILL_NEED = getattr(os, "RWF_NOWAIT", 0), getattr(os, "POSIX_FADV_WILLNEED", 0)


@inlined_jit
def fetch_frame(
    calls: Calls, progress: Any, shards: np.ndarray, files: np.ndarray, plan: Plan, n: int
) -> int:
    """Read the `n`-th piece's stored chunk and return its address. A failure sets the status."""
    piece = plan.pieces[plan.order[n]]
    if progress.file < 0:
        progress.file, progress.owns_file = _descriptor(calls, files, shards, piece.shard)
        progress.status = _check_seal(calls, progress, shards[piece.shard])
    at_hand = progress.run_start <= piece.offset and piece.offset + piece.length <= progress.run_end
    if not progress.status and not at_hand:
        progress.run_start, progress.run_end = piece.offset, _end_of_run(plan, n, RUN_BYTES)[0]
        if not (progress.probing and _read_if_cached(calls, progress)):
            if progress.probing:
                _advise_remaining_reads(calls, files, shards, plan, n)
            progress.probing = False
            length = progress.run_end - piece.offset
            progress.status = _read_fully(calls, progress, length, piece.offset)
    return progress.run + piece.offset - progress.run_start


@lean_jit
def leave_shard(calls: Calls, progress: Any) -> None:
    if progress.owns_file:
        call_int(calls.close, progress.file)
    progress.file, progress.owns_file, progress.run_end = -1, False, 0


@lean_jit
def _descriptor(
    calls: Calls, files: np.ndarray, shards: np.ndarray, shard: int
) -> tuple[int, bool]:
    """A shard's file, and whether the caller must close it. Other threads share `files`."""
    budget = address_of(files)
    held = budget + 8 * (1 + shard)
    noted = acquire(held)
    if noted:
        return noted - 1, False
    file = open_file(calls, shards[shard].path)
    kept = file >= 0 and add(budget, -1) > 0 and not set_if_zero(held, file + 1)
    return file, file >= 0 and not kept


@lean_jit
def _check_seal(calls: Calls, progress: Any, shard: Any) -> int:
    """The status `OK` if the file is open, and is still the one whose index was read."""
    if progress.file < 0:
        return CANNOT_OPEN
    failed = _read_fully(calls, progress, 8, shard.seal_offset)
    return REPLACED if failed or peek64(progress.run) != shard.seal else OK


@lean_jit
def _read_if_cached(calls: Calls, progress: Any) -> bool:
    length = progress.run_end - progress.run_start
    progress.call_room[0], progress.call_room[1] = progress.run, length
    vector = address_of(progress.call_room)
    got = call_long(calls.preadv2, progress.file, vector, 1, progress.run_start, _NO_WAIT)
    return got == length


@lean_jit
def _read_fully(calls: Calls, progress: Any, length: int, offset: int) -> int:
    done, failures, room = 0, 0, address_of(progress.call_room)
    while done < length and failures < 8:  # A signal can interrupt a read.
        got = read_at(calls, progress.file, progress.run + done, length - done, offset + done, room)
        done += max(got, 0)
        failures += got <= 0
    return OK if done == length else SHORT


@lean_jit
def _end_of_run(plan: Plan, n: int, most: int) -> tuple[int, int]:
    """Where one read that starts at a piece should end, and the first piece after it."""
    pieces, order = plan
    first = pieces[order[n]]
    end = first.offset + first.length
    while n < len(order) and pieces[order[n]].shard == first.shard:
        piece = pieces[order[n]]
        stop = piece.offset + piece.length
        if piece.length != CONSTANT and stop != end:
            if not 0 <= piece.offset - end <= _GAP_BYTES or stop - first.offset > most:
                break
            end = stop
        n += 1
    return end, n


@lean_jit
def _advise_remaining_reads(
    calls: Calls, files: np.ndarray, shards: np.ndarray, plan: Plan, n: int
) -> None:
    """After a page cache miss, tell the system of all the reads to come, so that they overlap."""
    shard, file, owned = -1, -1, False
    while n < len(plan.order):
        piece = plan.pieces[plan.order[n]]
        if piece.length == CONSTANT:
            n += 1
            continue
        if piece.shard != shard:
            if owned:
                call_int(calls.close, file)
            shard = piece.shard
            file, owned = _descriptor(calls, files, shards, shard)
        end, n = _end_of_run(plan, n, _ADVISED_BYTES)
        call_int(calls.posix_fadvise, file, piece.offset, end - piece.offset, _WILL_NEED)
    if owned:
        call_int(calls.close, file)
