"""Step one of a read: from windows to pieces, each the part of one chunk that one window needs."""

from typing import Any

import numpy as np

from chunkify.geometry.boxes import ceil_div
from chunkify.native.jit import inlined_jit, jit
from chunkify.native.memory import acquire, address_of, peek32, peek64
from chunkify.store.format.schema import DTYPES
from chunkify.store.kernel.tables import (
    ARRAYS_A_FIELD,
    BLANK,
    CONSTANT,
    PIECE,
    UNOPENED,
    Plan,
    Request,
    Tables,
)

_REACH = np.dtype(
    [("window", "i8"), ("step", "i8"), ("case", "i8")]
    + [(name, "i8", 4) for name in ("origin", "low", "high", "first", "stop")]
)
"""A window's corner, the part of it inside the case, and the chunks that hold that part."""

_ENTRY_BITS = 24  # Enough for the most chunks that `write/layout.py` allows in a shard.
_MASK_CODE = DTYPES.index(np.dtype(np.uint8))
_ceil_div = inlined_jit(ceil_div)


@jit
def plan(tables: Tables, request: Request) -> Plan:
    """Cut the windows into pieces, and sort them by shard and chunk."""
    reach = np.empty(1, _REACH)
    count = 0
    for window in range(len(request.cases)):
        for step in range(len(request.steps)):
            count += _find_reach(tables, request, window, step, reach)
    pieces, keys = np.empty(count, PIECE), np.empty(count, np.int64)
    count = 0
    for window in range(len(request.cases)):
        for step in range(len(request.steps)):
            if _find_reach(tables, request, window, step, reach):
                count = _add_pieces(tables, request, reach, pieces, keys, count)
    return Plan(pieces[:count], _stable_order(keys[:count]))


@inlined_jit
def _find_reach(tables: Tables, request: Request, window: int, number: int, out: np.ndarray) -> int:
    """Fill in what one step needs for one window, and return how many chunks that is."""
    reach, step = out[0], request.steps[number]
    case = request.dates[window, step.column] if step.has_dates else request.cases[window]
    if case < 0:
        return 0
    encoding = tables.encodings[tables.places[case].unit, step.field]
    reach.window, reach.step, reach.case = window, number, case
    reach.origin[0] = reach.low[0] = step.first_channel
    reach.high[0] = step.first_channel + step.channels
    for axis in range(3):
        start = reach.origin[axis + 1] = request.starts[window, axis]
        reach.low[axis + 1] = max(start, 0)
        reach.high[axis + 1] = min(start + request.size[axis], tables.extents[case, axis])
    count = 0 if step.is_picture or (step.is_mask and not encoding.masked) else 1
    for axis in range(4):
        reach.first[axis] = reach.low[axis] // encoding.chunk[axis]
        reach.stop[axis] = (reach.high[axis] - 1) // encoding.chunk[axis] + 1
        count *= reach.stop[axis] - reach.first[axis] if reach.low[axis] < reach.high[axis] else 0
    return count


@inlined_jit
def _add_pieces(
    tables: Tables,
    request: Request,
    reaches: np.ndarray,
    pieces: np.ndarray,
    keys: np.ndarray,
    count: int,
) -> int:
    """Append a piece for each chunk within reach, with its key for sorting."""
    reach = reaches[0]
    step, case = request.steps[reach.step], reach.case
    place = tables.places[case]
    unit, encoding = tables.units[place.unit], tables.encodings[place.unit, step.field]
    layer, slot = divmod(place.slot, unit.depth)  # A stack's shards come in layers of cases.
    chunks_c, chunks_z = step.all_channels // encoding.chunk[0], unit.shard[0] // encoding.chunk[1]
    chunks_y, chunks_x = unit.shard[1] // encoding.chunk[2], unit.shard[2] // encoding.chunk[3]
    shards_z = _ceil_div(unit.extent[0], unit.shard[0])
    shards_y = _ceil_div(unit.extent[1], unit.shard[1])
    shards_x = _ceil_div(unit.extent[2], unit.shard[2])
    for c in range(reach.first[0], reach.stop[0]):
        for z in range(reach.first[1], reach.stop[1]):
            for y in range(reach.first[2], reach.stop[2]):
                shard_row = (layer * shards_z + z // chunks_z) * shards_y + y // chunks_y
                entry_plane = (slot * chunks_c + c) * chunks_z + z % chunks_z
                entry_row = entry_plane * chunks_y + y % chunks_y
                chunk_row = z * shards_y * chunks_y + y
                for x in range(reach.first[3], reach.stop[3]):
                    if _is_beyond(request.limits, encoding, (z, y, x)):
                        continue
                    shard = tables.first_shards[place.unit] + shard_row * shards_x + x // chunks_x
                    entry = entry_row * chunks_x + x % chunks_x
                    piece = pieces[count]
                    piece.shard = _table_row(tables, shard, step.field, step.is_mask)
                    piece.chunk = (chunk_row * shards_x * chunks_x + x) * chunks_c + c
                    piece.step, piece.window, piece.case = reach.step, reach.window, case
                    piece.type_code = _MASK_CODE if step.is_mask else encoding.type_code
                    _cut(piece, reach, encoding, (c, z, y, x))
                    table = acquire(address_of(tables.shards[piece.shard]))
                    piece.offset, piece.length = _look_up(table, entry)
                    keys[count] = piece.shard << _ENTRY_BITS | entry
                    is_all_valid = step.is_mask and piece.length == CONSTANT and piece.offset != 0
                    count += 0 if is_all_valid else 1
    return count


@inlined_jit
def _is_beyond(limits: np.ndarray, encoding: Any, chunk: tuple[int, int, int]) -> bool:
    """Whether a chunk lies wholly outside one of the limits, and so need not be read."""
    for number in range(len(limits)):
        limit, middle, reach = limits[number], 0.0, 0.0
        for axis in range(3):
            edge = encoding.chunk[1 + axis]
            middle += limit.normal[axis] * (chunk[axis] * edge + (edge - 1) / 2)
            reach += abs(limit.normal[axis]) * (edge - 1) / 2
        if middle + reach < limit.low or middle - reach > limit.high:
            return True
    return False


@inlined_jit
def _cut(piece: Any, reach: Any, encoding: Any, chunk: tuple[int, int, int, int]) -> None:
    """Give a piece the part of a chunk that lies within reach."""
    source = 0
    for axis in range(4):
        edge = encoding.chunk[axis]
        corner = chunk[axis] * edge
        low = max(reach.low[axis], corner)
        piece.at[axis], piece.edges[axis] = low - reach.origin[axis], edge
        piece.counts[axis] = min(reach.high[axis], corner + edge) - low
        source = source * edge + low - corner
    piece.source = source


@inlined_jit
def _table_row(tables: Tables, shard: int, field: int, is_mask: int) -> int:
    return (shard * tables.encodings.shape[1] + field) * ARRAYS_A_FIELD + is_mask


@jit
def _look_up(table: int, entry: int) -> tuple[int, int]:
    """A chunk's offset and length, from a table that `open_shards` made."""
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
