"""Write standard LZ4 blocks that are quick to decode.

Decoding takes time for each match, whatever its length. The LZ4 library accepts matches of 4
bytes, which the high bytes of noisy numbers offer everywhere, and which save next to nothing.
Accepting only longer ones leaves about half as many, in a block of about the same size.
Two more kinds of match are avoided, since the decoder leaves its fast path for them.
"""

import numpy as np

from chunkify.native.jit import jit
from chunkify.native.memory import copy, peek8, peek64, poke8, trailing_zeros

_MATCH_BYTES, _HASH_BITS = 7, 13
_NEAR, _LONG = 16, 32
"""A near match overlaps itself, and stalls the decoder. Only a long one is worth that."""
_TOKEN_BYTES, _SURPLUS = 18, 8
"""The longest match that a token can count. One that is only a little longer is cut to that."""
TABLE_SLOTS = 1 << _HASH_BITS
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# The format's own limits: a match's reach, and how far from the end one may start and stop.
_REACH, _START_MARGIN, _STOP_MARGIN = 65535, 12, 5


@jit
def compress(source: int, size: int, target: int, room: int, table: np.ndarray, base: int) -> int:
    """Compress one block. Returns its length, or 0 if it needs more than `room` bytes.

    `table` is where each hash was last seen, counted from `base`. It need not be cleared between
    blocks: entries from before `base` are passed over, and the bytes of any other are compared.
    """
    at, written, misses, out = 0, 0, 0, target
    while at < size - _START_MARGIN:
        key = _key(source + at)
        slot = _slot(key)
        back = base + at - table[slot]
        table[slot] = base + at
        if not 0 < back <= min(at, _REACH) or _key(source + at - back) != key:
            at, misses = at + 1 + (misses >> 6), misses + 1  # Hurry through noise.
            continue
        stop = _end_of_match(source + at + _MATCH_BYTES, back, source + size - _STOP_MARGIN)
        if back < _NEAR and stop - source - at < _LONG:
            at = stop - source - _MATCH_BYTES + 1
            continue
        while at > max(written, back) and peek8(source + at - 1) == peek8(source + at - 1 - back):
            at -= 1
        if _TOKEN_BYTES < stop - source - at <= _TOKEN_BYTES + _SURPLUS:
            stop = source + at + _TOKEN_BYTES
        literals, extra = at - written, stop - source - at - 4
        if out + literals + (literals + extra) // 255 + 5 > target + room:
            return 0
        out = _literals(out, source + written, literals, min(extra, 15))
        poke8(out, back)
        poke8(out + 1, back >> 8)
        out = _long_count(out + 2, extra)
        at, written, misses = stop - source, stop - source, 0
        if at < size - _START_MARGIN:
            table[_slot(_key(source + at - 2))] = base + at - 2
    literals = size - written
    if out + literals + literals // 255 + 2 > target + room:
        return 0
    return _literals(out, source + written, literals, 0) - target


@jit
def _key(address: int) -> np.uint64:
    return np.uint64(peek64(address)) << np.uint64(64 - 8 * _MATCH_BYTES)


@jit
def _slot(key: np.uint64) -> np.uint64:
    return key * _MIXER >> np.uint64(64 - _HASH_BITS)


@jit
def _end_of_match(address: int, back: int, limit: int) -> int:
    while address + 8 <= limit:
        difference = peek64(address) ^ peek64(address - back)
        if difference:
            return address + (trailing_zeros(difference) >> 3)
        address += 8
    while address < limit and peek8(address) == peek8(address - back):
        address += 1
    return address


@jit
def _literals(out: int, source: int, count: int, match_bits: int) -> int:
    poke8(out, min(count, 15) << 4 | match_bits)
    out = _long_count(out + 1, count)
    copy(out, source, count)
    return out + count


@jit
def _long_count(out: int, count: int) -> int:
    """Write what a token's four bits cannot hold."""
    left = count - 15
    while left >= 0:
        poke8(out, min(left, 255))
        out, left = out + 1, left - 255
    return out
