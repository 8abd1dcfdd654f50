"""The `Mask` step: blank the images where the label has a given number, and renumber it there."""

from chunkify.augment.kernel.runs import FLOAT
from chunkify.native.jit import loop_jit
from chunkify.native.memory import peek8, peek64, peek_bits, poke8, poke32, poke64
from chunkify.native.processor import LANES
from chunkify.native.vectors import load, load_bytes, store, true_lanes, where


@loop_jit
def blank(values: int, label: int, itemsize: int, outside: int, count: int) -> None:
    whole = count - count % LANES if itemsize == 1 else 0
    for at in range(0, whole, LANES):
        is_outside = load_bytes(label + at) == outside
        if true_lanes(is_outside):
            store(values + FLOAT * at, where(is_outside, 0, load(values + FLOAT * at)))
    for at in range(whole, count):
        if peek_bits(label + at * itemsize, itemsize) == outside:
            poke32(values + FLOAT * at, 0)


@loop_jit
def renumber(label: int, itemsize: int, old: int, new: int, count: int) -> None:
    if itemsize == 1:
        for at in range(count):
            poke8(label + at, new if peek8(label + at) == old else peek8(label + at))
    else:
        for at in range(count):
            if peek64(label + 8 * at) == old:
                poke64(label + 8 * at, new)
