"""The last step of a read: write pieces of decoded chunks, and padding, into the outputs."""

from typing import Any

import numpy as np

from chunkify.native.jit import inlined_jit, lean_jit
from chunkify.native.memory import address_of, call_int, peek8, peek64, poke8, poke64
from chunkify.store.format.outputs import PARAMETERS
from chunkify.store.format.schema import DTYPES, ITEMSIZES
from chunkify.store.kernel.reshape import EACH_BYTE, translated
from chunkify.store.kernel.tables import CONSTANT, Request, Tables

_SIGNED = tuple(dtype.kind == "i" for dtype in DTYPES)
_PARAMETER_BYTES = PARAMETERS.itemsize
_PAIR_BYTES = 16  # A class and its new number.


@inlined_jit
def write_piece(piece: Any, step: Any, target: Any, progress: Any, arguments: Any) -> None:
    """Convert one piece of the chunk that `progress.planes` points at."""
    varies = piece.length != CONSTANT  # A constant chunk is a single row.
    for byte in range(ITEMSIZES[piece.type_code]):
        arguments.planes[byte] = progress.planes[byte] + (piece.source if varies else 0)
    row = piece.edges[3] if varies else 0
    arguments.source_steps[2] = row
    arguments.source_steps[1] = row * piece.edges[2]
    arguments.source_steps[0] = row * piece.edges[2] * piece.edges[1]
    arguments.target = _address(step, target, piece.window)
    for axis in range(4):
        arguments.target += piece.at[axis] * target.steps[axis]
        arguments.target_steps[axis] = target.steps[axis]
        arguments.counts[axis] = piece.counts[axis]
    channel = piece.case * step.all_channels + step.first_channel + piece.at[0]
    arguments.parameters = step.parameters + channel * _PARAMETER_BYTES
    arguments.fill, arguments.stream = step.fill, target.stream
    if step.byte_table and _translate(arguments, step, piece.type_code, progress.translated):
        arguments.planes[0] = progress.translated
        call_int(step.byte_copier, address_of(arguments))
    elif step.classes:
        _renumber(arguments, step, piece.type_code)
    else:
        call_int(peek64(step.converters + 8 * piece.type_code), address_of(arguments))


@inlined_jit
def _address(step: Any, target: Any, window: int) -> int:
    return target.address + window * target.window_stride + step.time * target.time_stride


@lean_jit
def pad(tables: Tables, request: Request, targets: np.ndarray, scratch: np.ndarray) -> None:
    """Pad missing dates and windows that reach past their case. Set `valid` inside the case."""
    size, arguments = request.size, scratch[0]
    for window in range(len(request.cases)):
        extent = tables.extents[request.cases[window]]
        z, y, x = request.starts[window, 0], request.starts[window, 1], request.starts[window, 2]
        whole = size[0], size[1], size[2]
        low = max(0, -z), max(0, -y), max(0, -x)
        high = min(size[0], extent[0] - z), min(size[1], extent[1] - y), min(size[2], extent[2] - x)
        for number in range(len(request.steps)):
            step = request.steps[number]
            is_missing = step.column >= 0 and request.dates[window, step.column] < 0
            if step.padder and (is_missing or low != (0, 0, 0) or high != whole):
                padding = step.paddings + 8 * request.cases[window]
                arguments.fill = peek64(padding) if step.paddings else step.fill
                _fill_box(step, targets[step.output], window, (0, 0, 0), whole, arguments)
            if step.padder and step.is_valid and not is_missing:
                arguments.fill = 1
                _fill_box(step, targets[step.output], window, low, high, arguments)


@lean_jit
def _fill_box(step: Any, target: Any, window: int, low: Any, high: Any, arguments: Any) -> None:
    arguments.target = _address(step, target, window)
    arguments.target_steps[0] = target.steps[0]
    arguments.counts[0] = 1 if step.is_valid else step.channels
    for axis in range(3):
        if high[axis] <= low[axis]:
            return
        arguments.target += low[axis] * target.steps[1 + axis]
        arguments.target_steps[1 + axis] = target.steps[1 + axis]
        arguments.counts[1 + axis] = high[axis] - low[axis]
    call_int(step.padder, address_of(arguments))


@lean_jit
def _renumber(arguments: Any, step: Any, type_code: int) -> None:
    """Convert a piece by `label_map`. Labels come in runs, so it searches only at a change."""
    itemsize = ITEMSIZES[type_code]
    spare_bits = 64 - 8 * itemsize if _SIGNED[type_code] else 0
    for c in range(arguments.counts[0]):
        # Nodata is the first of a channel's parameters.
        nodata = np.int64(peek64(arguments.parameters + c * _PARAMETER_BYTES)).view(np.float64)
        previous, number, known = 0, 0, False
        for z in range(arguments.counts[1]):
            for y in range(arguments.counts[2]):
                source, target = 0, arguments.target
                for axis, at in enumerate((c, z, y)):
                    source += at * arguments.source_steps[axis]
                    target += at * arguments.target_steps[axis]
                for x in range(arguments.counts[3]):
                    bits = 0
                    for byte in range(itemsize):
                        bits |= peek8(arguments.planes[byte] + source + x) << 8 * byte
                    if bits != previous or not known:
                        previous, known = bits, True
                        value = bits << spare_bits >> spare_bits  # This extends the sign.
                        number = step.fill if value == nodata else _new_number(step, value)
                    if step.itemsize == 1:
                        poke8(target + x * arguments.target_steps[3], number)
                    else:
                        poke64(target + x * arguments.target_steps[3], number)


@lean_jit
def _translate(arguments: Any, step: Any, type_code: int, target: int) -> bool:
    """Apply `label_map` by table to a piece's span of its chunk. Return whether that worked.

    It needs eight values or more, each of which fits a byte. Labels come in runs, so eight values
    that equal the previous eight are not looked up again.
    """
    itemsize, span = ITEMSIZES[type_code], arguments.counts[3]
    for axis in range(3):
        span += (arguments.counts[axis] - 1) * arguments.source_steps[axis]
    low_bytes, table = arguments.planes[0], step.byte_table
    previous, previous_signs, result = 0, 0, peek8(table) * EACH_BYTE
    for place in range(0, span if span >= 8 else 0, 8):
        at = min(place, span - 8)
        word, signs = peek64(low_bytes + at), 0
        if _SIGNED[type_code] and (itemsize == 1 or peek64(arguments.planes[1] + at)):
            signs = (word >> 7 & EACH_BYTE) * 255
        for byte in range(1, itemsize):
            if peek64(arguments.planes[byte] + at) != signs:
                return False
        if word != previous or signs != previous_signs:
            previous, previous_signs = word, signs
            result = translated(word, table + (256 if signs else 0))
        poke64(target + at, result)
    return span >= 8


@lean_jit
def _new_number(step: Any, value: int) -> int:
    """Look up a class's new number by binary search. A value that is no class becomes the fill."""
    low, high = 0, step.class_count
    while high - low > 1:
        middle = (low + high) // 2
        if peek64(step.classes + _PAIR_BYTES * middle) > value:
            high = middle
        else:
            low = middle
    pair = step.classes + _PAIR_BYTES * low
    return peek64(pair + 8) if peek64(pair) == value else step.fill
