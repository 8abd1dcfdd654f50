"""Make further arrays from a batch's labels: their regions, smaller copies, or one slice."""

from typing import Any

import numpy as np

from chunkify.native.jit import inlined_jit, jit, lean_jit, loop_jit
from chunkify.native.memory import (
    address_of,
    copy,
    peek8,
    peek32,
    peek64,
    peek_bits,
    poke8,
    poke64,
    poke_bits,
)
from chunkify.native.processor import LANES
from chunkify.native.vectors import load_ints, store

REGIONS_A_TABLE, IGNORED = 7, 128
"""A table maps each class to a byte: a bit for each of seven regions, or else `IGNORED`."""
RESHAPE = np.dtype(
    [
        ("source", "i8"),
        ("source_steps", "i8", 5),  # Bytes to the next sample, channel, slice, row and value.
        ("target", "i8"),
        ("target_steps", "i8", 5),
        ("shape", "i8", 4),  # Of the target, from its channels on.
        ("picks", "i8", 3),  # For each axis, the address of its int32 source indexes, or 0.
        ("itemsize", "i8"),
        ("target_itemsize", "i8"),
        ("tables", "i8"),  # With regions: the address of each class's byte, table after table.
        ("classes", "i8"),  # The address of the sorted int64 classes, or 0 for all 256 bytes.
        ("class_count", "i8"),
        ("ignored", "i8"),
    ]
)
"""One array that is made from another."""

EACH_BYTE = 0x0101010101010101  # Multiplying by this repeats a byte through a word.
_VECTOR = 4 * LANES


@jit
def reshape(table: np.ndarray, first: int, stop: int) -> None:
    """Carry out each `RESHAPE` for a range of samples."""
    for number in range(len(table)):
        room = np.empty(9 * table[number].shape[3], np.uint8)
        for sample in range(first, stop):
            _reshape_sample(table[number], sample, room)


@lean_jit
def _reshape_sample(job: Any, sample: int, room: np.ndarray) -> None:
    source_steps, target_steps = job.source_steps, job.target_steps
    picked, width = address_of(room), job.shape[3]
    for channel in range(1 if job.tables else job.shape[0]):
        for z in range(job.shape[1]):
            for y in range(job.shape[2]):
                row = job.source + sample * source_steps[0] + channel * source_steps[1]
                row += _pick(job, 0, z) * source_steps[2] + _pick(job, 1, y) * source_steps[3]
                out = (
                    job.target
                    + sample * target_steps[0]
                    + channel * target_steps[1]
                    + z * target_steps[2]
                    + y * target_steps[3]
                )
                if not job.tables:
                    _gather(out, target_steps[4], row, job)
                    continue
                if job.picks[2] or source_steps[4] != job.itemsize:
                    _gather(picked, job.itemsize, row, job)
                    row = picked
                _write_regions(out, row, job, picked + 8 * width)


@inlined_jit
def _pick(job: Any, axis: int, index: int) -> int:
    return peek32(job.picks[axis] + 4 * index) if job.picks[axis] else index


@lean_jit
def _gather(target: int, step: int, row: int, job: Any) -> None:
    size, width, picks = job.itemsize, job.shape[3], job.picks[2]
    is_packed = step == size == job.source_steps[4]
    if is_packed and not picks:
        copy(target, row, width * size)
    elif is_packed and size == 1:
        pick_bytes(target, row, picks, width)
    else:
        for x in range(width):
            value = peek_bits(row + _pick(job, 2, x) * job.source_steps[4], size)
            poke_bits(target + x * step, value, size)


@loop_jit
def pick_bytes(target: int, source: int, places: int, count: int) -> None:
    """Copy the bytes at some int32 places."""
    for at in range(0, count - 7, 8):
        word = 0
        for byte in range(8):
            word |= peek8(source + peek32(places + 4 * (at + byte))) << 8 * byte
        poke64(target + at, word)
    for at in range(count - count % 8, count):
        poke8(target + at, peek8(source + peek32(places + 4 * at)))


@inlined_jit
def _write_regions(out: int, row: int, job: Any, bits: int) -> None:
    width, step, ignored = job.shape[3], job.target_steps[4], job.ignored
    for region in range(job.shape[0]):
        shift = region % REGIONS_A_TABLE
        table = job.tables + region // REGIONS_A_TABLE * job.class_count
        if not shift and job.classes:
            _look_up_int64(bits, row, job, table)
        elif not shift:
            _look_up(bits, row, width, table)
        done = 0
        while step == 1 and done + _VECTOR <= width:
            found = load_ints(bits + done)
            store(out + done, found >> shift & EACH_BYTE | (found >> 7 & EACH_BYTE) * ignored)
            done += _VECTOR
        for x in range(done, width):
            byte = peek8(bits + x)
            value = ignored if byte == IGNORED else byte >> shift & 1
            poke_bits(out + x * step, value, job.target_itemsize)
        out += job.target_steps[1]


@loop_jit
def _look_up(target: int, source: int, count: int, table: int) -> None:
    """Translate bytes. Labels come in runs, so eight like the last eight are not looked up."""
    previous, result = 0, peek8(table) * EACH_BYTE
    for at in range(0, count - 7, 8):
        word = peek64(source + at)
        if word != previous:
            previous, result = word, translated(word, table)
        poke64(target + at, result)
    for at in range(count - count % 8, count):
        poke8(target + at, peek8(table + peek8(source + at)))


@inlined_jit
def translated(word: int, table: int) -> int:
    """Translate each of a word's eight bytes by a table."""
    result = 0
    for byte in range(8):
        result |= peek8(table + (word >> 8 * byte & 255)) << 8 * byte
    return result


@lean_jit
def _look_up_int64(bits: int, row: int, job: Any, table: int) -> None:
    """`_look_up` for int64 classes. A value that is none of them is in no region."""
    at = 0
    for x in range(job.shape[3]):
        value = peek64(row + 8 * x)
        if value != peek64(job.classes + 8 * at):
            at, high = 0, job.class_count
            while high - at > 1:
                middle = (at + high) // 2
                at, high = (
                    (at, middle) if peek64(job.classes + 8 * middle) > value else (middle, high)
                )
        poke8(bits + x, peek8(table + at) if value == peek64(job.classes + 8 * at) else 0)
