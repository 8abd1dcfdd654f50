"""Step one of a read: from windows to pieces, each the part of one chunk that one window needs."""

from typing import NamedTuple

import numpy as np

from chunkify.native.jit import jit
from chunkify.native.memory import peek32, peek64

UNOPENED, BLANK, CONSTANT = -2, -1, 0
"""Lengths that are no length. A constant piece has its value's bits for an offset."""

PIECE = np.dtype(
    [(name, "i8") for name in ("shard", "offset", "chunk")]
    + [(name, "i4") for name in ("length", "step", "window", "case", "code", "source")]
    + [(f"{what}{axis}", "i4") for what in ("at_", "count_", "edge_") for axis in "czyx"],
    align=True,
)
"""`source` counts values into the chunk, `at_` is the place in the window, `edge_` the chunk."""

STEP = np.dtype(
    [
        (name, "i8")
        for name in (
            *("array", "output", "first", "channels", "all_channels"),
            *("converters", "padder", "fill", "parameters", "classes", "class_count", "itemsize"),
            *("is_valid", "cache", "cache_slots", "cache_bytes"),
        )
    ]
)
"""One array's contribution to one output. The plan needs the first five, the decoder the rest."""

TABLE, PATH, SEAL_OFFSET, SEAL = range(4)
"""The columns of `Tables.shards`. A row of zeros is a shard that was not opened yet."""


class Tables(NamedTuple):
    """A store's index as the kernel sees it, with three spatial axes."""

    places: np.ndarray
    units: np.ndarray
    encodings: np.ndarray
    first_shards: np.ndarray
    shards: np.ndarray


@jit
def plan(
    tables: Tables, steps: np.ndarray, cases: np.ndarray, starts: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The pieces of the windows, and the order that visits each chunk once and files forwards."""
    places, units, encodings, first_shards, shards = tables
    arrays = 2 * encodings.shape[1]
    pieces, keys = np.empty(0, PIECE), np.empty(0, np.int64)
    low, high = np.empty(4, np.int64), np.empty(4, np.int64)
    origin, first, last = np.empty(4, np.int64), np.empty(4, np.int64), np.empty(4, np.int64)
    for filling in range(2):  # The first round only counts.
        n = 0
        for window in range(len(cases)):
            case = cases[window]
            unit = places[case, 0]
            lead, slot = divmod(places[case, 1], units[unit, 7])
            for number in range(len(steps)):
                step = steps[number]
                field = step.array // 2
                count = 0 if step.array % 2 and not encodings[unit, field, 1] else 1
                origin[0], low[0], high[0] = step.first, step.first, step.first + step.channels
                for axis in range(3):
                    origin[axis + 1] = starts[window, axis]
                    low[axis + 1] = max(starts[window, axis], 0)
                    high[axis + 1] = min(starts[window, axis] + size[axis], units[unit, axis])
                for axis in range(4):
                    first[axis] = low[axis] // encodings[unit, field, 2 + axis]
                    last[axis] = (high[axis] - 1) // encodings[unit, field, 2 + axis]
                    count *= last[axis] - first[axis] + 1 if low[axis] < high[axis] else 0
                if not filling or not count:
                    n += count
                    continue
                ec, ez = encodings[unit, field, 2], encodings[unit, field, 3]
                ey, ex = encodings[unit, field, 4], encodings[unit, field, 5]
                # Chunks in a shard, and shards in a case, along each axis.
                kc, kz = step.all_channels // ec, units[unit, 3] // ez
                ky, kx = units[unit, 4] // ey, units[unit, 5] // ex
                sz = -(-units[unit, 0] // units[unit, 3])
                sy, sx = -(-units[unit, 1] // units[unit, 4]), -(-units[unit, 2] // units[unit, 5])
                for c in range(first[0], last[0] + 1):
                    for z in range(first[1], last[1] + 1):
                        for y in range(first[2], last[2] + 1):
                            row = first_shards[unit] + ((lead * sz + z // kz) * sy + y // ky) * sx
                            entries = (((slot * kc + c) * kz + z % kz) * ky + y % ky) * kx
                            for x in range(first[3], last[3] + 1):
                                p = pieces[n]
                                p.shard = (row + x // kx) * arrays + step.array
                                p.chunk = ((z * sy * ky + y) * sx * kx + x) * kc + c
                                p.step, p.window, p.case = number, window, case
                                p.code = 0 if step.array % 2 else encodings[unit, field, 0]
                                p.edge_c, p.edge_z, p.edge_y, p.edge_x = ec, ez, ey, ex
                                bc, bz = max(low[0], c * ec), max(low[1], z * ez)
                                by, bx = max(low[2], y * ey), max(low[3], x * ex)
                                p.at_c, p.count_c = bc - origin[0], min(high[0], (c + 1) * ec) - bc
                                p.at_z, p.count_z = bz - origin[1], min(high[1], (z + 1) * ez) - bz
                                p.at_y, p.count_y = by - origin[2], min(high[2], (y + 1) * ey) - by
                                p.at_x, p.count_x = bx - origin[3], min(high[3], (x + 1) * ex) - bx
                                rows = ((bc - c * ec) * ez + bz - z * ez) * ey + by - y * ey
                                p.source = rows * ex + bx - x * ex
                                entry = entries + x % kx
                                p.offset, p.length = _look_up(shards[p.shard, TABLE], entry)
                                keys[n] = p.shard << 24 | entry
                                n += 1
        if not filling:
            pieces, keys = np.empty(n, PIECE), np.empty(n, np.int64)
    return pieces, _stable_order(keys)


@jit
def _look_up(table: int, entry: int) -> tuple[int, int]:
    """A chunk's offset and length, from a table that `shardset` made."""
    if not table:
        return 0, UNOPENED
    offset, length = peek32(table + 8 * entry), peek32(table + 8 * entry + 4)
    if length:
        return offset, length
    return (peek64(table + 8 * offset), CONSTANT) if offset else (0, BLANK)


@jit
def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A radix argsort, which compiles and runs faster than numba's comparison sorts."""
    order, other = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    counts, varying = np.empty(257, np.int64), 0
    for i in range(len(keys)):
        order[i] = i
        varying |= keys[i] ^ keys[0]
    for shift in range(0, 64, 8):
        if varying >> shift & 255:
            for digit in range(257):
                counts[digit] = 0
            for i in range(len(keys)):
                counts[(keys[i] >> shift & 255) + 1] += 1
            for digit in range(256):
                counts[digit + 1] += counts[digit]
            for i in range(len(keys)):
                digit = keys[order[i]] >> shift & 255
                other[counts[digit]] = order[i]
                counts[digit] += 1
            order, other = other, order
    return order
