"""An LZ4 block decoder, for systems where the library's, which is faster, cannot be called."""

from chunkify.native.jit import inlined_jit, lean_jit
from chunkify.native.memory import copy, fill, peek8, peek16

_MORE = 15  # A count of this much goes on in further bytes.
_SHORTEST_MATCH = 4
_STRIDE = 16  # A copy of a fixed length is one instruction, so short ones overshoot to it.
_MALFORMED = -1


@lean_jit
def decompress(source: int, target: int, stored: int, size: int) -> int:
    """Decode a block as `LZ4_decompress_safe` does. Returns the bytes written, or less than 0."""
    at, end = source, source + stored
    out, limit = target, target + size
    while at < end:
        token = peek8(at)
        literals, at = _count(token >> 4, at + 1, end)
        if literals > end - at or literals > limit - out:
            return _MALFORMED
        if literals <= _STRIDE and min(end - at, limit - out) >= _STRIDE:
            copy(out, at, _STRIDE)
        else:
            copy(out, at, literals)
        at, out = at + literals, out + literals
        if end - at < 2:
            return out - target if at == end else _MALFORMED
        distance = peek16(at)
        length, at = _count(token & _MORE, at + 2, end)
        length += _SHORTEST_MATCH
        if not 0 < distance <= out - target or length > limit - out:
            return _MALFORMED
        _repeat(out, distance, length, limit)
        out += length
    return _MALFORMED


@inlined_jit
def _count(count: int, at: int, end: int) -> tuple[int, int]:
    """Read a token's count with its extra bytes. Returns it, and the address after them."""
    goes_on = count == _MORE
    while goes_on and at < end:
        count += peek8(at)
        goes_on = peek8(at) == 255
        at += 1
    return count, at


@inlined_jit
def _repeat(out: int, distance: int, length: int, limit: int) -> None:
    start, stop = out - distance, out + length
    if distance >= _STRIDE and limit - stop >= _STRIDE:
        for at in range(out, stop, _STRIDE):
            copy(at, at - distance, _STRIDE)
    elif distance == 1:
        fill(out, peek8(start), length)
    else:
        while out < stop:  # Each copy doubles the whole periods at hand.
            count = min(out - start, stop - out)
            copy(out, start, count)
            out += count
