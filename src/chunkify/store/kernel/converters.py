"""Vector loops that unshuffle, crop, cast and normalise part of a chunk into a batch.

A chunk's rows are short, often 7 or 16 values, and numba's vectoriser leaves such loops scalar.
So each converter is written out here as LLVM vectors, and compiled in milliseconds for the one
pair of types that it serves. It takes the address of an `ARGUMENTS` record.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir

from chunkify.native import processor
from chunkify.native.halves import emit_bfloat16, emit_float16
from chunkify.native.processor import LINE
from chunkify.runtime.threads import first_use
from chunkify.store.format.outputs import BFLOAT16, PARAMETERS, Op, Rows, compute_type
from chunkify.store.kernel.tables import ARGUMENTS

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}


def converter(
    op: Op, source: np.dtype, target: np.dtype, nodata: bool, clip: bool, rows: Rows
) -> int:
    """The address of the converter for these types and options, compiled on first use."""
    with first_use:
        return _compile(op, source, target, nodata, clip, rows)[1]


@functools.cache
def _compile(*variant: Any) -> tuple[Any, int]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=processor.NAME,
        features=processor.FEATURES,
        opt=2,
        jit=True,
    )
    engine = llvm.create_mcjit_compiler(
        llvm.parse_assembly(str(_Writer(*variant).write())), machine
    )
    engine.finalize_object()
    return engine, engine.get_function_address("convert")  # The code lives as long as its engine.


class _Writer:
    """Writes one converter."""

    def __init__(
        self, op: Op, source: np.dtype, target: np.dtype, nodata: bool, clip: bool, rows: Rows
    ) -> None:
        self.op, self.source, self.target = op, source, target
        self.nodata, self.clip = nodata, clip
        self.strided, self.reversed = rows is Rows.STRIDED, rows is Rows.REVERSED
        self.real = _FLOATS[compute_type(source, target).itemsize]
        self.word = ir.IntType(8 * target.itemsize)
        self.module, self.streaming = ir.Module(), False
        function = ir.Function(self.module, ir.FunctionType(_I32, [_I64]), "convert")
        self.b = ir.IRBuilder(function.append_basic_block())
        self.arguments = types.SimpleNamespace()
        for name, (kind, offset) in dict(ARGUMENTS.fields or {}).items():  # type: ignore[misc]
            places = range(offset, offset + kind.itemsize, 8)
            words = [self.load(self.b.add(function.args[0], _I64(at)), _I64) for at in places]
            setattr(self.arguments, name, words if kind.shape else words[0])

    def write(self) -> ir.Module:
        b, length = self.b, self.arguments.counts[3]
        if self.op is Op.SCALE and not self.strided:
            with b.if_then(self.may_stream()):
                self.streaming = True
                self.block(LINE // self.target.itemsize)
                self.streaming = False
                b.fence("seq_cst")
                b.ret(_I32(0))
        is_wide = not self.strided and (self.target.itemsize == 1 or processor.LANES == 16)
        widths = (16, 8, 4, 2, 1) if is_wide else (8, 4, 2, 1)
        for width in widths:  # The widest vector that the rows can fill.
            with b.if_then(b.icmp_signed(">=", length, _I64(width))):
                self.block(width)
                b.ret(_I32(0))
        b.ret(_I32(0))
        return self.module

    def may_stream(self) -> Any:
        """Whether to write past the cache, which saves reading each line before it is replaced."""
        b, a = self.b, self.arguments
        first = b.add(a.target, _I64(self.target.itemsize if self.reversed else 0))
        edges = b.or_(first, b.mul(a.counts[3], _I64(self.target.itemsize)))
        for axis in range(3):
            edges = b.or_(edges, a.target_steps[axis])
        whole_lines = b.icmp_signed("==", b.and_(edges, _I64(LINE - 1)), _I64(0))
        return b.and_(whole_lines, b.icmp_signed("!=", a.stream, _I64(0)))

    def block(self, width: int) -> None:
        b, a = self.b, self.arguments
        last = b.sub(a.counts[3], _I64(width))
        with self.loop(a.counts[0]) as c:
            parameters = self.parameters(c, width)
            with self.loop(a.counts[1]) as z, self.loop(a.counts[2]) as y:
                source, target = _I64(0), a.target
                for axis, index in enumerate((c, z, y)):
                    source = b.add(source, b.mul(index, a.source_steps[axis]))
                    target = b.add(target, b.mul(index, a.target_steps[axis]))
                size, direction = self.target.itemsize, -1 if self.reversed else 1
                step = a.target_steps[3] if self.strided else _I64(direction * size)
                if self.reversed:  # A vector begins at its last value.
                    target = b.sub(target, _I64((width - 1) * size))
                with self.loop(a.counts[3], width) as x:
                    # The last vector overlaps the one before, so nothing is read past a row.
                    x = b.select(b.icmp_signed("<", x, last), x, last)
                    address = b.add(target, b.mul(x, step))
                    if width >= 8 and not self.streaming and not self.strided:
                        beyond = b.add(b.mul(a.counts[3], step), _I64(direction * LINE))
                        self.prefetch(b.add(address, beyond))
                    self.vector(b.add(source, x), address, width, parameters)

    def prefetch(self, address: Any) -> None:
        """Ask for memory that the next chunk along the row will write. No address can fault."""
        pointer = _I8.as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _I32, _I32, _I32])
        function = self.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        for_reading, second_level, data = _I32(0), _I32(2), _I32(1)
        self.b.call(function, [self.b.inttoptr(address, pointer), for_reading, second_level, data])

    def vector(self, offset: Any, address: Any, width: int, parameters: dict[str, Any]) -> None:
        b, words = self.b, ir.VectorType(self.word, width)
        fill = self.splat(b.trunc(self.arguments.fill, self.word), width)
        if self.op is Op.FILL:
            return self.store(fill, address, width)
        bits = self.unshuffle(offset, width)
        if self.op is Op.COPY:
            return self.store(bits, address, width)
        if self.op is Op.MASK:
            valid, result = b.icmp_unsigned("!=", bits, bits.type(None)), self.fetch(address, width)
            return self.store(b.select(valid, result, fill), address, width)
        value = self.to_real(bits, width)
        valid = self.validity(value, width, parameters)
        if self.op is Op.VALID:
            result = self.fetch(address, width)
        elif self.op is Op.CAST:
            widen = b.sext if self.source.kind == "i" else b.zext
            result = (widen if self.target.itemsize > self.source.itemsize else b.trunc)(
                bits, words
            )
        else:
            result = b.bitcast(self.scale(value, width, parameters), words)
        return self.store(
            result if valid is None else b.select(valid, result, fill), address, width
        )

    def unshuffle(self, offset: Any, width: int) -> Any:
        b, kind = self.b, ir.VectorType(ir.IntType(8 * self.source.itemsize), width)
        bits = None
        for byte in range(self.source.itemsize):
            plane = self.load(b.add(self.arguments.planes[byte], offset), ir.VectorType(_I8, width))
            shifted = b.shl(b.zext(plane, kind), kind([8 * byte] * width))
            bits = shifted if bits is None else b.or_(bits, shifted)
        return bits

    def to_real(self, bits: Any, width: int) -> Any:
        b, reals = self.b, ir.VectorType(self.real, width)
        if self.source.kind != "f":
            return (b.sitofp if self.source.kind == "i" else b.uitofp)(bits, reals)
        if self.source.itemsize == 2:
            return b.fpext(self.half_to_single(bits, width), reals)
        return b.fpext(b.bitcast(bits, ir.VectorType(_FLOATS[self.source.itemsize], width)), reals)

    def half_to_single(self, bits: Any, width: int) -> Any:
        """Convert float16 to float32 by integer arithmetic, which every processor has."""
        b, ints, singles = self.b, ir.VectorType(_I32, width), ir.VectorType(_FLOATS[4], width)

        def each(value: int) -> Any:
            return ints([value] * width)

        wide = b.zext(bits, ints)
        size = b.and_(wide, each(0x7FFF))
        normal = b.add(b.shl(size, each(13)), each(112 << 23))
        tiny = b.bitcast(b.fmul(b.sitofp(size, singles), singles([2.0**-24] * width)), ints)
        result = b.select(b.icmp_signed("<", size, each(0x400)), tiny, normal)
        result = b.select(b.icmp_signed(">=", size, each(0x7C00)), each(0x7FC00000), result)
        return b.bitcast(b.or_(result, b.shl(b.xor(wide, size), each(16))), singles)

    def validity(self, value: Any, width: int, parameters: dict[str, Any]) -> Any:
        b, valid = self.b, None
        if self.source.kind == "f":  # Only NaN and the infinities give NaN here.
            difference = b.fsub(value, value)
            valid = b.fcmp_ordered("ord", difference, difference)
        if self.nodata:
            other = b.fcmp_unordered("!=", value, parameters["nodata"])
            valid = other if valid is None else b.and_(valid, other)
        return valid

    def scale(self, value: Any, width: int, parameters: dict[str, Any]) -> Any:
        b = self.b
        if self.clip:
            value = b.select(
                b.fcmp_ordered(">", value, parameters["low"]), value, parameters["low"]
            )
            value = b.select(
                b.fcmp_ordered("<", value, parameters["high"]), value, parameters["high"]
            )
        value = b.fmul(b.fsub(value, parameters["centre"]), parameters["gain"])
        value = b.fptrunc(value, ir.VectorType(_FLOATS[max(4, self.target.itemsize)], width))
        if self.target.itemsize == 2:
            return (emit_bfloat16 if self.target == BFLOAT16 else emit_float16)(b, value)
        return value

    def parameters(self, channel: Any, width: int) -> dict[str, Any]:
        if self.op not in (Op.SCALE, Op.CAST, Op.VALID):
            return {}
        b = self.b
        row = b.add(self.arguments.parameters, b.mul(channel, _I64(PARAMETERS.itemsize)))
        return {
            name: self.splat(
                b.fptrunc(self.load(b.add(row, _I64(8 * n)), _FLOATS[8]), self.real), width
            )
            for n, name in enumerate(PARAMETERS.names or ())
        }

    def lanes(self, address: Any, width: int) -> list[Any]:
        step = self.arguments.target_steps[3]
        return [self.b.add(address, self.b.mul(step, _I64(lane))) for lane in range(width)]

    def fetch(self, address: Any, width: int) -> Any:
        """Load the target's present values."""
        words = ir.VectorType(self.word, width)
        if not self.strided:
            return self.in_target_order(self.load(address, words))
        vector = words(ir.Undefined)
        for lane, place in enumerate(self.lanes(address, width)):
            vector = self.b.insert_element(vector, self.load(place, self.word), _I32(lane))
        return vector

    def store(self, vector: Any, address: Any, width: int) -> None:
        b = self.b
        for lane, place in enumerate(self.lanes(address, width) if self.strided else [address]):
            value = (
                b.extract_element(vector, _I32(lane))
                if self.strided
                else self.in_target_order(vector)
            )
            pointer = b.inttoptr(place, value.type.as_pointer())
            written = b.store(value, pointer, align=LINE if self.streaming else 1)
            if self.streaming:
                written.set_metadata("nontemporal", self.module.add_metadata([_I32(1)]))

    def in_target_order(self, vector: Any) -> Any:
        """Reverse a vector if the target's rows run backwards."""
        width = vector.type.count
        backwards = ir.VectorType(_I32, width)(list(range(width))[::-1])
        return self.b.shuffle_vector(vector, vector, backwards) if self.reversed else vector

    def load(self, address: Any, kind: Any) -> Any:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=1)

    def splat(self, value: Any, width: int) -> Any:
        empty = ir.VectorType(value.type, width)(ir.Undefined)
        first = self.b.insert_element(empty, value, _I32(0))
        return self.b.shuffle_vector(first, empty, ir.VectorType(_I32, width)(None))

    @contextlib.contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator[Any]:
        b = self.b
        before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
        b.branch(body)
        b.position_at_end(body)
        index = b.phi(_I64)
        index.add_incoming(_I64(0), before)
        yield index
        following = b.add(index, _I64(step))
        index.add_incoming(following, b.block)
        b.cbranch(b.icmp_signed("<", following, stop), body, after)
        b.position_at_end(after)
