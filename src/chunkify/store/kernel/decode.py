"""A whole read in one call: plan, fetch and inflate each chunk, and write its pieces.

Every offset and length here was checked against its file by `shard.read_tail`.
"""

import numpy as np

from chunkify.native.calls import Calls
from chunkify.native.jit import jit
from chunkify.native.memory import call_int, call_long, fill, peek8, peek64, poke8, poke64, swap
from chunkify.store.format.outputs import PARAMETERS
from chunkify.store.format.schema import DTYPES, ITEMSIZES
from chunkify.store.kernel.converters import (
    ARGUMENT_WORDS,
    COUNTS,
    FILL,
    PARAMETER_ROWS,
    PLANES,
    SOURCE_STRIDES,
    STREAM,
    TARGET,
    TARGET_STRIDES,
)
from chunkify.store.kernel.files import (
    NO_WAIT,
    RUN_BYTES,
    announce,
    check_seal,
    descriptor,
    end_of_run,
    read_fully,
)
from chunkify.store.kernel.inflate import inflate
from chunkify.store.kernel.plan import CONSTANT, PATH, SEAL, SEAL_OFFSET, Tables, plan
from chunkify.store.kernel.status import NOT_OPEN, OK

CACHE_HEADER = 64  # A cache slot starts with its lock, its case plus one, and its chunk.

_SIGNED = tuple(dtype.kind == "i" for dtype in DTYPES)
_PARAMETER_BYTES = 8 * len(PARAMETERS)


@jit
def read(
    calls: Calls,
    tables: Tables,
    steps: np.ndarray,
    cases: np.ndarray,
    starts: np.ndarray,
    size: np.ndarray,
    outputs: np.ndarray,
    files: np.ndarray,
    buffer: np.ndarray,
    offsets: np.ndarray,
) -> tuple[int, int, int, int, int]:
    """Fill the outputs, each an address, five strides and `STREAM`, with the windows.

    Chunks come from the shards' files, or, if `offsets` has an entry for each piece, from
    `buffer`. `files` holds how many more files may stay open, then each shard's descriptor plus
    one. Returns a status, the shard and case it concerns, and the chunks and bytes decoded.
    """
    pieces, order = plan(tables, steps, cases, starts, size)
    largest, longest = 8, RUN_BYTES
    for n in range(len(pieces)):
        p = pieces[n]
        if p.length < 0:
            return NOT_OPEN, 0, 0, 0, 0  # Not from `p`: numba has freed `pieces` on this branch.
        largest = max(largest, p.edge_c * p.edge_z * p.edge_y * p.edge_x * ITEMSIZES[p.code])
        longest = max(longest, p.length)
    words = np.zeros(ARGUMENT_WORDS + 8 + 3, np.int64)
    scratch = np.empty(largest + longest, np.uint8)
    _pad(tables, steps, cases, starts, size, outputs, words)
    held, source = np.int64(files.ctypes.data), np.int64(buffer.ctypes.data)
    return _decode(
        calls,
        tables.shards,
        steps,
        pieces,
        order,
        outputs,
        held,
        source,
        offsets,
        words,
        scratch,
        largest,
    )


@jit
def _decode(
    calls: Calls,
    shards: np.ndarray,
    steps: np.ndarray,
    pieces: np.ndarray,
    order: np.ndarray,
    outputs: np.ndarray,
    files: int,
    buffer: int,
    offsets: np.ndarray,
    words: np.ndarray,
    scratch: np.ndarray,
    largest: int,
) -> tuple[int, int, int, int, int]:
    arguments = np.int64(words.ctypes.data)
    planes, vector = arguments + 8 * ARGUMENT_WORDS, arguments + 8 * (ARGUMENT_WORDS + 8)
    context, decoded = vector + 16, np.int64(scratch.ctypes.data)
    run, run_start, run_end = decoded + largest, 0, 0
    shard, case, file, own, status = -1, 0, -1, False, OK
    chunks, nbytes, n = 0, 0, 0
    probing = calls.preadv2 != 0 and calls.posix_fadvise != 0
    while n < len(order):
        p = pieces[order[n]]
        case, itemsize = p.case, ITEMSIZES[p.code]
        count = p.edge_c * p.edge_z * p.edge_y * p.edge_x
        if p.shard != shard:
            if own:
                call_int(calls.close, file, 0, 0, 0, 0, 0)
            shard, file, own, run_end = p.shard, -1, False, 0
        step, slot, cached = steps[p.step], 0, False
        if step.cache and p.length != CONSTANT:
            slot = step.cache + (p.chunk + case * 7919) % step.cache_slots * step.cache_bytes
            while swap(slot, 1):
                call_int(calls.sched_yield, 0, 0, 0, 0, 0, 0)
            cached = peek64(slot + 8) == case + 1 and peek64(slot + 16) == p.chunk
        if p.length == CONSTANT:  # One row of each byte stands for every row.
            for byte in range(itemsize):
                fill(decoded + byte * p.edge_x, p.offset >> 8 * byte, p.edge_x)
                poke64(planes + 8 * byte, decoded + byte * p.edge_x)
        elif cached:
            for byte in range(itemsize):
                poke64(planes + 8 * byte, slot + CACHE_HEADER + byte * count)
        else:
            if len(offsets):
                frame = buffer + offsets[order[n]]
            else:
                if file < 0:
                    file, own = descriptor(calls, files, shard, shards[shard, PATH])
                    status = check_seal(
                        calls, file, shards[shard, SEAL_OFFSET], shards[shard, SEAL], vector
                    )
                if not status and not (run_start <= p.offset and p.offset + p.length <= run_end):
                    run_start, run_end = p.offset, end_of_run(pieces, order, n, RUN_BYTES)[0]
                    want = run_end - run_start
                    poke64(vector, run)
                    poke64(vector + 8, want)
                    if (
                        not probing
                        or call_long(calls.preadv2, file, vector, 1, run_start, NO_WAIT, 0) != want
                    ):
                        if probing:
                            announce(calls, files, shards, pieces, order, n)
                        probing = False
                        status = read_fully(calls, file, run, want, run_start)
                frame = run + p.offset - run_start
            if not status:
                target = slot + CACHE_HEADER if slot else decoded
                status = inflate(
                    calls, context, frame, p.length, count, itemsize, target, planes, slot != 0
                )
                chunks, nbytes = chunks + 1, nbytes + count * itemsize
            if slot:
                poke64(slot + 8, 0 if status else case + 1)
                poke64(slot + 16, p.chunk)
        while not status and n < len(order):
            q = pieces[order[n]]
            if q.shard != shard or q.chunk != p.chunk or q.case != case:
                break
            step, varies = steps[q.step], q.length != CONSTANT
            out = step.output
            for byte in range(itemsize):
                words[PLANES + byte] = peek64(planes + 8 * byte) + q.source * varies
            words[SOURCE_STRIDES] = q.edge_z * q.edge_y * q.edge_x * varies
            words[SOURCE_STRIDES + 1] = q.edge_y * q.edge_x * varies
            words[SOURCE_STRIDES + 2] = q.edge_x * varies
            words[TARGET] = outputs[out, 0] + q.window * outputs[out, 1]
            for axis, at in enumerate((q.at_c, q.at_z, q.at_y, q.at_x)):
                words[TARGET] += at * outputs[out, 2 + axis]
                words[TARGET_STRIDES + axis] = outputs[out, 2 + axis]
            words[COUNTS], words[COUNTS + 1] = q.count_c, q.count_z
            words[COUNTS + 2], words[COUNTS + 3] = q.count_y, q.count_x
            channel = case * step.all_channels + step.first + q.at_c
            words[PARAMETER_ROWS] = step.parameters + channel * _PARAMETER_BYTES
            words[FILL], words[STREAM] = step.fill, outputs[out, 6]
            if step.classes:
                _renumber(
                    words, itemsize, _SIGNED[q.code], step.classes, step.class_count, step.itemsize
                )
            else:
                call_int(peek64(step.converters + 8 * q.code), arguments, 0, 0, 0, 0, 0)
            n += 1
        if slot:
            swap(slot, 0)
        if status:
            break
    if own:
        call_int(calls.close, file, 0, 0, 0, 0, 0)
    if peek64(context):
        call_long(calls.ZSTD_freeDCtx, peek64(context), 0, 0, 0, 0, 0)
    return status, shard, case, chunks, nbytes


@jit
def _pad(
    tables: Tables,
    steps: np.ndarray,
    cases: np.ndarray,
    starts: np.ndarray,
    size: np.ndarray,
    outputs: np.ndarray,
    words: np.ndarray,
) -> None:
    """Fill the windows that reach past their case, and start `valid` as true inside the case."""
    units, places = tables.units, tables.places
    for window in range(len(cases)):
        unit, padded = places[cases[window], 0], False
        for axis in range(3):
            start = starts[window, axis]
            padded |= start < 0 or start + size[axis] > units[unit, axis]
        for number in range(len(steps)):
            step = steps[number]
            for inner in range(0 if padded else 1, 1 + step.is_valid if step.padder else 0):
                words[TARGET] = outputs[step.output, 0] + window * outputs[step.output, 1]
                words[TARGET_STRIDES] = outputs[step.output, 2]
                words[COUNTS] = 1 if step.is_valid else step.channels
                words[FILL], empty = 1 if inner else step.fill, False
                for axis in range(3):
                    low = max(0, -starts[window, axis]) if inner else 0
                    high = (
                        min(size[axis], units[unit, axis] - starts[window, axis])
                        if inner
                        else size[axis]
                    )
                    words[TARGET] += low * outputs[step.output, 3 + axis]
                    words[TARGET_STRIDES + 1 + axis] = outputs[step.output, 3 + axis]
                    words[COUNTS + 1 + axis] = high - low
                    empty |= high <= low
                if not empty:
                    call_int(step.padder, np.int64(words.ctypes.data), 0, 0, 0, 0, 0)


@jit
def _renumber(
    words: np.ndarray, itemsize: int, signed: bool, table: int, count: int, width: int
) -> None:
    """The converter for `label_map`: a search in sorted `(class, number)` pairs, once a run."""
    spare = 64 - 8 * itemsize
    for c in range(words[COUNTS]):
        word = np.int64(peek64(words[PARAMETER_ROWS] + c * _PARAMETER_BYTES))
        nodata, previous, number, known = word.view(np.float64), 0, 0, False
        for z in range(words[COUNTS + 1]):
            for y in range(words[COUNTS + 2]):
                source, target = 0, words[TARGET]
                for axis, at in enumerate((c, z, y)):
                    source += at * words[SOURCE_STRIDES + axis]
                    target += at * words[TARGET_STRIDES + axis]
                for x in range(words[COUNTS + 3]):
                    value = 0
                    for byte in range(itemsize):
                        value |= peek8(words[PLANES + byte] + source + x) << 8 * byte
                    if value != previous or not known:
                        previous, known = value, True
                        value = value << spare >> spare if signed else value
                        low, high = 0, count
                        while high - low > 1:
                            middle = (low + high) // 2
                            above = peek64(table + 16 * middle) > value
                            low, high = (low, middle) if above else (middle, high)
                        found = peek64(table + 16 * low) == value and value != nodata
                        number = peek64(table + 16 * low + 8) if found else words[FILL]
                    if width == 1:
                        poke8(target + x * words[TARGET_STRIDES + 3], number)
                    else:
                        poke64(target + x * words[TARGET_STRIDES + 3], number)
