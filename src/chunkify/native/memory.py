"""Unchecked memory access and calls by address, for compiled functions.

Addresses arrive as arguments and are never compiled in, which keeps numba's disk cache valid.
numba frees an array after its last mention, whatever addresses and records still point into it:
so take those from arguments, which the caller keeps alive, or mention the array again later.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from chunkify.native.jit import inlined_jit, lean_jit

_I8, _I16, _I32, _I64 = map(ir.IntType, (8, 16, 32, 64))


def _primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """Make an intrinsic of 64-bit integers, whose body `emit(builder, *values)` writes."""

    def typer(context: Any, *arguments: Any) -> Any:
        def generate(target: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0], len(arguments))
            words = [
                target.cast(builder, value, kind, types.int64)
                for value, kind in zip(values, arguments, strict=True)
            ]
            value = emit(builder, *words)
            return target.get_dummy_value() if result is types.none else value

        return result(types.StarArgTuple.from_types(arguments)), generate

    return intrinsic(typer)


def _peek(kind: ir.IntType) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return builder.zext(
            builder.load(builder.inttoptr(address, kind.as_pointer()), align=1), _I64
        )

    return _primitive(types.int64, emit)


def _poke(kind: ir.IntType) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> None:
        pointer = builder.inttoptr(address, kind.as_pointer())
        builder.store(builder.trunc(value, kind), pointer, align=1)

    return _primitive(types.none, emit)


def _caller(kind: ir.IntType) -> Any:
    # The 64-bit C conventions give an integer a whole register or slot, whatever its width.
    def emit(builder: Any, address: Any, *arguments: Any) -> Any:
        function = builder.inttoptr(
            address, ir.FunctionType(kind, [_I64] * len(arguments)).as_pointer()
        )
        return builder.sext(builder.call(function, arguments), _I64)

    return _primitive(types.int64, emit)


def _emit_copy(builder: Any, target: Any, source: Any, count: Any) -> None:
    target, source = (builder.inttoptr(address, _I8.as_pointer()) for address in (target, source))
    cgutils.raw_memcpy(builder, target, source, count, 1)


def _emit_fill(builder: Any, target: Any, byte: Any, count: Any) -> None:
    cgutils.memset(
        builder, builder.inttoptr(target, _I8.as_pointer()), count, builder.trunc(byte, _I8)
    )


def _atomic(operation: str) -> Any:
    def emit(builder: Any, address: Any, value: Any) -> Any:
        pointer = builder.inttoptr(address, _I64.as_pointer())
        return builder.atomic_rmw(operation, pointer, value, "acq_rel")

    return _primitive(types.int64, emit)


def _emit_set_if_zero(builder: Any, address: Any, value: Any) -> Any:
    pointer = builder.inttoptr(address, _I64.as_pointer())
    return builder.extract_value(builder.cmpxchg(pointer, _I64(0), value, "acq_rel", "acquire"), 0)


def _emit_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _I64.as_pointer()), "acquire", 8)


def _type_address_of(context: Any, item: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [pointer] = arguments
        if isinstance(item, types.Array):
            pointer = target.make_array(item)(target, builder, pointer).data
        return builder.ptrtoint(pointer, _I64)

    return types.int64(item), generate


address_of: Any = intrinsic(_type_address_of)
"""Where a record, or an array's first value, is."""
peek8, peek16, peek32, peek64 = _peek(_I8), _peek(_I16), _peek(_I32), _peek(_I64)
poke8, _poke16, poke32, poke64 = _poke(_I8), _poke(_I16), _poke(_I32), _poke(_I64)
call_int, call_long = _caller(_I32), _caller(_I64)
copy = _primitive(types.none, _emit_copy)
fill = _primitive(types.none, _emit_fill)
trailing_zeros = _primitive(types.int64, lambda b, value: b.cttz(value, cgutils.false_bit))
# These three are atomic, and return the value from before.
swap, add = _atomic("xchg"), _atomic("add")
set_if_zero = _primitive(types.int64, _emit_set_if_zero)
acquire = _primitive(types.int64, _emit_acquire)
"""Load a word, and see all that its thread wrote before `publish` or `swap` stored it."""


@lean_jit
def publish(address: int, value: int) -> None:
    """Store a word from Python for compiled threads, which the GIL does not order."""
    swap(address, value)


@inlined_jit
def peek_float(address: int) -> Any:
    return np.uint32(peek32(address)).view(np.float32)


@inlined_jit
def peek_bits(address: int, size: int) -> int:
    """Load a value of 1, 2, 4 or 8 bytes. Only one of 8 is signed."""
    if size <= 2:
        return peek8(address) if size == 1 else peek16(address)
    return peek32(address) if size == 4 else peek64(address)


@inlined_jit
def poke_bits(address: int, bits: int, size: int) -> None:
    if size == 1:
        poke8(address, bits)
    elif size == 2:
        _poke16(address, bits)
    elif size == 4:
        poke32(address, bits)
    else:
        poke64(address, bits)
