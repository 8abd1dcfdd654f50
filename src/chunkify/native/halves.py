"""LLVM code that rounds vectors of float32 to 16 bits, to the nearest and ties to even.

It uses integer arithmetic, since not every processor has an instruction for it.
"""

from typing import Any

from llvmlite import ir

_I16, _I32 = ir.IntType(16), ir.IntType(32)
_LEAST_NORMAL, _INFINITE = 0x38800000, 0x47800000  # Those of float16, as the bits of a float32.


def emit_float16(b: Any, floats: Any) -> Any:
    """Emit code that rounds to float16. `b` is LLVM's builder."""
    ints = ir.VectorType(_I32, floats.type.count)

    def each(value: int) -> Any:
        return ints([value] * ints.count)

    bits = b.bitcast(floats, ints)
    magnitude = b.and_(bits, each(0x7FFFFFFF))
    is_odd = b.and_(b.lshr(magnitude, each(13)), each(1))
    normal = b.lshr(b.add(b.add(magnitude, each(0xFFF - (112 << 23))), is_odd), each(13))
    # Adding a half leaves a small number's rounded multiple of 2^-24 in the lowest bits.
    lifted = b.fadd(b.bitcast(magnitude, floats.type), floats.type([0.5] * ints.count))
    small = b.sub(b.bitcast(lifted, ints), each(0x3F000000))
    result = b.select(b.icmp_signed("<", magnitude, each(_LEAST_NORMAL)), small, normal)
    beyond = b.select(b.fcmp_ordered("ord", floats, floats), each(0x7C00), each(0x7E00))
    result = b.select(b.icmp_signed(">=", magnitude, each(_INFINITE)), beyond, result)
    signed = b.or_(result, b.lshr(b.xor(bits, magnitude), each(16)))
    return b.trunc(signed, ir.VectorType(_I16, ints.count))


def emit_bfloat16(b: Any, floats: Any) -> Any:
    """Emit code that rounds to bfloat16. Any NaN must have low bits of 0."""
    count = floats.type.count
    ints = ir.VectorType(_I32, count)
    bits, sixteen = b.bitcast(floats, ints), ints([16] * count)
    is_odd = b.and_(b.lshr(bits, sixteen), ints([1] * count))
    rounded = b.add(b.add(bits, ints([0x7FFF] * count)), is_odd)
    return b.trunc(b.lshr(rounded, sixteen), ir.VectorType(_I16, count))
