"""Vectors of `LANES` float32 or int32 values, for compiled functions.

numba's vectoriser gives up on gathers, on NaN-aware sums and on short rows. These types are always
vectors. They have the usual operators, a number stands for a vector full of it, and `>>` on
integers shifts zeros in. Loads and stores are by address, and unchecked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model

from chunkify.native.halves import emit_bfloat16, emit_float16
from chunkify.native.processor import LANES

_I1, _I8, _I16, _I32, _I64 = map(ir.IntType, (1, 8, 16, 32, 64))
_F32 = ir.FloatType()
_FUSED = ("contract",)  # A product and a sum may become one instruction.


class Vector(types.Type):
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Vector({item})")


_FLOATS, _INTS, _FLAGS = Vector(types.float32), Vector(types.int32), Vector(types.boolean)
_FLOAT_LANES, _INT_LANES = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        item = {_FLOATS: _F32, _INTS: _I32, _FLAGS: _I1}[vector]
        super().__init__(manager, vector, ir.VectorType(item, LANES))


def _splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(empty, value, _I32(0))
    return builder.shuffle_vector(first, empty, _INT_LANES(None))


@lower_cast(types.Number, Vector)
def _number_to_vector(context: Any, builder: Any, number: Any, vector: Vector, value: Any) -> Any:
    return _splat(builder, context.cast(builder, value, number, vector.item))


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _vector_among(*kinds: Any) -> Vector | None:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _operator(function: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    """Register an operator on two like vectors, which `emit(builder, is_float, a, b)` writes."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, kinds: Any, keywords: Any) -> Any:
            vector = _vector_among(*kinds)
            fits = all(kind == vector or isinstance(kind, types.Number) for kind in kinds)
            return (result or vector)(vector, vector) if vector and fits else None

    @lower_builtin(function, Vector, Vector)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, signature.args[0] == _FLOATS, *values)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        if is_float:
            return getattr(builder, f"f{name}")(a, b, flags=_FUSED)
        return getattr(builder, name)(a, b)

    return emit


def _comparison(sign: str) -> Callable[..., Any]:
    """An emitter for a comparison. As in NumPy, only `!=` is true of NaN."""

    def emit(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        of_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        return (of_floats if is_float else builder.icmp_signed)(sign, a, b)

    return emit


_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "lshift": "shl", "rshift": "lshr"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
for _name, _instruction in (_ARITHMETIC | _BITWISE).items():
    _operator(getattr(operator, f"__{_name}__"), _arithmetic(_instruction))
    _operator(getattr(operator, f"__i{_name}__"), _arithmetic(_instruction))
for _name, _sign in _COMPARISONS.items():
    _operator(getattr(operator, _name), _comparison(_sign), _FLAGS)


def _function(signature_for: Callable[..., Any], emit: Callable[..., Any]) -> Any:
    """Make an intrinsic that casts its arguments to `signature_for(*types)` and calls `emit`."""

    def typer(context: Any, *given: Any) -> Any:
        wanted = signature_for(*given)

        def generate(target: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0], len(given))
            triples = zip(values, given, wanted.args, strict=True)
            value = emit(builder, *(target.cast(builder, *triple) for triple in triples))
            if isinstance(value, tuple):
                return target.make_tuple(builder, wanted.return_type, value)
            return target.get_dummy_value() if wanted.return_type is types.none else value

        return wanted.return_type(types.StarArgTuple.from_types(given)), generate

    return intrinsic(typer)


def _fixed(signature: Any, emit: Callable[..., Any]) -> Any:
    return _function(lambda *_: signature, emit)


def _pick(sign: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        return builder.select(_comparison(sign)(builder, a.type == _FLOAT_LANES, a, b), a, b)

    return emit


def _alike(a: Any, b: Any) -> Any:
    vector = _vector_among(a, b) or _FLOATS
    return vector(vector, vector)


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for shift in (LANES >> n for n in range(1, LANES.bit_length())):
            order = _INT_LANES([lane ^ shift for lane in range(LANES)])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, order))
        return builder.extract_element(vector, _I32(0))

    return _fixed(types.float32(_FLOATS), emit)


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(_pointer(builder, address, kind), align=1)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, _pointer(builder, address, vector.type), align=1)


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = _splat(builder, builder.trunc(count, _I32))
    return builder.icmp_signed("<", _INT_LANES(list(range(LANES))), limit)


def _emit_load_some(builder: Any, address: Any, count: Any) -> Any:
    with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), True) as (full, part):
        with full:
            loaded = [(_load(builder, address, _FLOAT_LANES), builder.block)]
        with part:
            pointer, mask = _pointer(builder, address, _FLOAT_LANES), _first_lanes(builder, count)
            rest = _FLOAT_LANES([float("nan")] * LANES)
            name = f"llvm.masked.load.v{LANES}f32.p0"
            some = _call(builder, name, _FLOAT_LANES, pointer, _I32(1), mask, rest)
            loaded.append((some, builder.block))
    result = builder.phi(_FLOAT_LANES)
    for value, block in loaded:
        result.add_incoming(value, block)
    return result


def _emit_store_some(builder: Any, address: Any, count: Any, vector: Any) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), True) as (full, part):
        with full:
            _store(builder, address, vector)
        with part:
            pointer, mask = _pointer(builder, address, _FLOAT_LANES), _first_lanes(builder, count)
            name = f"llvm.masked.store.v{LANES}f32.p0"
            _call(builder, name, ir.VoidType(), vector, pointer, _I32(1), mask)


def _emit_gather_pairs(builder: Any, base: Any, places: Any) -> tuple[Any, Any]:
    """Gather pairs of floats by plain loads, which beat most processors' gather instructions."""
    pair, count = ir.DoubleType(), LANES // 2
    halves = [ir.VectorType(pair, count)(ir.Undefined)] * 2
    order = []
    for lane in range(LANES):
        # Lanes go to the two halves in twos, so that no later shuffle crosses 128 bits.
        half, place = lane // 2 % 2, lane // 4 * 2 + lane % 2
        address = builder.add(base, builder.shl(_place(builder, places, lane), _I64(2)))
        halves[half] = builder.insert_element(
            halves[half], _load(builder, address, pair), _I32(place)
        )
        order.append(half * LANES + 2 * place)
    halves = [builder.bitcast(half, _FLOAT_LANES) for half in halves]
    left, right = (_INT_LANES([at + side for at in order]) for side in (0, 1))
    return builder.shuffle_vector(*halves, left), builder.shuffle_vector(*halves, right)


def _emit_gather_fours(builder: Any, base: Any, places: Any) -> tuple[Any, ...]:
    """Load each lane's four floats at once, and transpose them within 128 bits."""
    four, starts = ir.VectorType(ir.FloatType(), 4), range(0, LANES, 4)

    def shuffled(a: Any, b: Any, order: list[int]) -> Any:
        return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(order))(order))

    def row(first_lane: int) -> Any:
        offsets = (builder.shl(_place(builder, places, first_lane + at), _I64(2)) for at in starts)
        parts = [_load(builder, builder.add(base, offset), four) for offset in offsets]
        while len(parts) > 1:
            order = list(range(2 * parts[0].type.count))
            parts = [shuffled(a, b, order) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def mixed(a: Any, b: Any, *order: int) -> Any:
        return shuffled(a, b, [start + at for start in starts for at in order])

    a, b, c, d = map(row, range(4))
    columns = []
    for at in (0, 2):
        woven = [mixed(*pair, at, LANES + at, at + 1, LANES + at + 1) for pair in ((a, b), (c, d))]
        columns += [mixed(*woven, n, n + 1, LANES + n, LANES + n + 1) for n in (0, 2)]
    return tuple(columns)


def _emit_gather_shorts(builder: Any, base: Any, places: Any) -> Any:
    shorts = ir.VectorType(_I16, LANES)(ir.Undefined)
    for lane in range(LANES):
        address = builder.add(base, _place(builder, places, lane))
        shorts = builder.insert_element(shorts, _load(builder, address, _I16), _I32(lane))
    return builder.zext(shorts, _INT_LANES)


def _place(builder: Any, places: Any, lane: int) -> Any:
    return builder.zext(_load(builder, builder.add(places, _I64(4 * lane)), _I32), _I64)


def _emit_lanes(builder: Any, flags: Any) -> Any:
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), _I64)


def _emit_prefetch(builder: Any, address: Any) -> None:
    for_reading, keep, data = _I32(0), _I32(2), _I32(1)
    pointer = _pointer(builder, address, _I8)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, keep, data)


def _narrowing(emit: Callable[..., Any]) -> Any:
    signature = types.none(types.int64, _FLOATS)
    return _fixed(signature, lambda b, address, vector: _store(b, address, emit(b, vector)))


def _builtin(name: str) -> Any:
    return _fixed(_FLOATS(_FLOATS), lambda b, v: _call(b, f"llvm.{name}.v{LANES}f32", v.type, v))


_ADDRESS = _COUNT = types.int64

floats = _fixed(_FLOATS(_FLOATS), lambda builder, vector: vector)
ints = _fixed(_INTS(_INTS), lambda builder, vector: vector)
lane_numbers = _fixed(
    _INTS(types.int64),
    lambda b, first: b.add(_INT_LANES(list(range(LANES))), _splat(b, b.trunc(first, _I32))),
)
"""The vector `first, first + 1, ...`."""
to_floats = _fixed(_FLOATS(_INTS), lambda b, vector: b.sitofp(vector, _FLOAT_LANES))
to_ints = _fixed(_INTS(_FLOATS), lambda b, vector: b.fptosi(vector, _INT_LANES))
"""Undefined for values that int32 does not hold."""
bits_of = _fixed(_INTS(_FLOATS), lambda b, vector: b.bitcast(vector, _INT_LANES))
from_bits = _fixed(_FLOATS(_INTS), lambda b, vector: b.bitcast(vector, _FLOAT_LANES))

where = _function(
    lambda flags, a, b: _alike(a, b).return_type(_FLAGS, *_alike(a, b).args),
    lambda builder, flags, a, b: builder.select(flags, a, b),
)
minimum, maximum = _function(_alike, _pick("<")), _function(_alike, _pick(">"))
"""Where the first is NaN, these give the second."""
floor, sqrt = _builtin("floor"), _builtin("sqrt")
true_lanes = _fixed(types.int64(_FLAGS), _emit_lanes)
"""An integer with a bit set for each true lane."""
total = _reduction(lambda builder, a, b: builder.fadd(a, b))
lowest, highest = _reduction(_pick("<")), _reduction(_pick(">"))

load = _fixed(_FLOATS(_ADDRESS), lambda b, address: _load(b, address, _FLOAT_LANES))
load_ints = _fixed(_INTS(_ADDRESS), lambda b, address: _load(b, address, _INT_LANES))
load_bytes = _fixed(
    _INTS(_ADDRESS),
    lambda b, address: b.zext(_load(b, address, ir.VectorType(_I8, LANES)), _INT_LANES),
)
store = _function(lambda address, vector: types.none(_ADDRESS, vector), _store)
load_some = _fixed(_FLOATS(_ADDRESS, _COUNT), _emit_load_some)
"""Load at most `count` floats, with NaN in the other lanes."""
store_some = _fixed(types.none(_ADDRESS, _COUNT, _FLOATS), _emit_store_some)
gather_pairs = _fixed(types.UniTuple(_FLOATS, 2)(_ADDRESS, _ADDRESS), _emit_gather_pairs)
"""Given the addresses of floats and of int32 indexes, load each indexed float and the next."""
gather_fours = _fixed(types.UniTuple(_FLOATS, 4)(_ADDRESS, _ADDRESS), _emit_gather_fours)
"""Like `gather_pairs`, but load each indexed float and the next three."""
gather_shorts = _fixed(_INTS(_ADDRESS, _ADDRESS), _emit_gather_shorts)
"""Like `gather_pairs` for bytes, but return each pair as one 16-bit number."""
store_bytes = _fixed(
    types.none(_ADDRESS, _INTS),
    lambda b, address, vector: _store(b, address, b.trunc(vector, ir.VectorType(_I8, LANES))),
)
store_float16, store_bfloat16 = _narrowing(emit_float16), _narrowing(emit_bfloat16)
prefetch = _fixed(types.none(_ADDRESS), _emit_prefetch)
"""Prefetch an address, which need not be valid."""
