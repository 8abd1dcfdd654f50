"""A whole read in one call: plan, fetch and inflate each chunk, and write its pieces.

Every offset and length here was checked against its file by `shard.read_footer`.
"""

from typing import Any, NamedTuple

import numpy as np

from chunkify.native.calls import Calls
from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.native.memory import address_of, call_int, fill, peek64, poke64, swap
from chunkify.store.format.schema import ITEMSIZES
from chunkify.store.kernel.files import RUN_BYTES, fetch_frame, leave_shard
from chunkify.store.kernel.inflate import free_context, inflate
from chunkify.store.kernel.pictures import write_pictures
from chunkify.store.kernel.pieces import pad, write_piece
from chunkify.store.kernel.plan import plan
from chunkify.store.kernel.status import NOT_OPEN
from chunkify.store.kernel.tables import ARGUMENTS, CONSTANT, Plan, Request, Supply, Tables

CACHE_HEADER = 64
_LOCK, _CASE, _CHUNK = 0, 8, 16
"""Offsets in a cache slot's header: of its lock, its case plus one, and its chunk."""
_SCATTER = 7919  # A prime, so that the same chunk of different cases takes different slots.


class Access(NamedTuple):
    """What the kernel needs to reach a store's chunks."""

    calls: Calls
    tables: Tables
    supply: Supply


class _Scratch(NamedTuple):
    progress: np.ndarray
    arguments: np.ndarray
    memory: np.ndarray


@jit
def read(access: Access, request: Request, targets: np.ndarray, progress: np.ndarray) -> int:
    """Fill the targets with the windows, and return the number of pieces.

    `progress` is one `PROGRESS` record. Its counts are added to, and its status must be `OK`.
    """
    planned = plan(access.tables, request)
    chunk_bytes, run_bytes = 8, RUN_BYTES
    for n in range(len(planned.pieces)):
        length, shard = planned.pieces[n].length, access.tables.shards[planned.pieces[n].shard]
        if length < 0 or (length != CONSTANT and not shard.path and not len(access.supply.frames)):
            progress[0].status = NOT_OPEN
            return 0
        chunk_bytes = max(chunk_bytes, _chunk_bytes(planned.pieces, n))
        run_bytes = max(run_bytes, length)
    memory = np.empty(2 * chunk_bytes + run_bytes, np.uint8)
    scratch = _Scratch(progress, np.zeros(1, ARGUMENTS), memory)
    progress[0].decoded = address_of(memory)
    progress[0].translated = address_of(memory) + chunk_bytes
    progress[0].run = address_of(memory) + 2 * chunk_bytes
    pad(access.tables, request, targets, scratch.arguments)
    if len(access.supply.pictures):
        write_pictures(request, access.supply.pictures, targets, progress, scratch.arguments)
    _decode(access, request.steps, planned, targets, scratch)
    return len(planned.pieces)


@lean_jit
def _decode(
    access: Access, steps: np.ndarray, planned: Plan, targets: np.ndarray, scratch: _Scratch
) -> None:
    """Visit each chunk once, and write all the pieces that it has."""
    (pieces, order), calls = planned, access.calls
    progress, arguments = scratch.progress[0], scratch.arguments[0]
    progress.shard, progress.owns_file = -1, False
    progress.probing = calls.preadv2 != 0 and calls.posix_fadvise != 0
    n = 0
    while n < len(order) and not progress.status:
        first = pieces[order[n]]
        if first.shard != progress.shard:
            leave_shard(calls, progress)
        progress.shard, progress.case = first.shard, first.case
        slot = _locked_slot(calls, steps[first.step], first)
        _load_chunk(access, progress, planned, n, slot)
        while not progress.status and n < len(order) and _same_chunk(first, pieces[order[n]]):
            piece = pieces[order[n]]
            step = steps[piece.step]
            write_piece(piece, step, targets[step.output], progress, arguments)
            n += 1
        if slot:
            swap(slot + _LOCK, 0)
    leave_shard(calls, progress)
    free_context(calls, progress)


@inlined_jit
def _load_chunk(access: Access, progress: Any, planned: Plan, n: int, slot: int) -> None:
    """Point `progress.planes` at the bytes of the `n`-th piece's chunk."""
    piece, supply = planned.pieces[planned.order[n]], access.supply
    itemsize, count = ITEMSIZES[piece.type_code], _chunk_values(piece)
    if piece.length == CONSTANT:  # One row of each byte stands for every row.
        for byte in range(itemsize):
            progress.planes[byte] = progress.decoded + byte * piece.edges[3]
            fill(progress.planes[byte], piece.offset >> 8 * byte, piece.edges[3])
        return
    if slot and peek64(slot + _CASE) == piece.case + 1 and peek64(slot + _CHUNK) == piece.chunk:
        for byte in range(itemsize):
            progress.planes[byte] = slot + CACHE_HEADER + byte * count
        return
    if len(supply.frames):
        frame = supply.frames[planned.order[n]]
    else:
        frame = fetch_frame(access.calls, progress, access.tables.shards, supply.files, planned, n)
    if not progress.status:
        keep_at = slot + CACHE_HEADER if slot else 0
        progress.status = inflate(
            access.calls, progress, frame, piece.length, count, itemsize, keep_at
        )
        progress.chunks_decoded += 1
        progress.bytes_decoded += count * itemsize
    if slot:
        poke64(slot + _CASE, 0 if progress.status else piece.case + 1)
        poke64(slot + _CHUNK, piece.chunk)


@inlined_jit
def _locked_slot(calls: Calls, step: Any, piece: Any) -> int:
    """Lock and return the cache slot for a piece's chunk, or 0 if it is not to be cached."""
    if not step.cache or piece.length == CONSTANT:
        return 0
    slot = step.cache + (piece.chunk + piece.case * _SCATTER) % step.cache_slots * step.cache_bytes
    while swap(slot + _LOCK, 1):
        call_int(calls.sched_yield)
    return slot


@inlined_jit
def _same_chunk(a: Any, b: Any) -> bool:
    return a.shard == b.shard and a.chunk == b.chunk and a.case == b.case


@inlined_jit
def _chunk_values(piece: Any) -> int:
    return np.int64(piece.edges[0]) * piece.edges[1] * piece.edges[2] * piece.edges[3]


@inlined_jit
def _chunk_bytes(pieces: np.ndarray, n: int) -> int:
    return _chunk_values(pieces[n]) * ITEMSIZES[pieces[n].type_code]
