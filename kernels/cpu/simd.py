"""A vector of float32 lanes and raw pointers for Numba, so that speed does not hang on the auto-vectoriser.

Vectors take the arithmetic operators, and a number among the operands stands for itself in every lane.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from aebgpu.kernels.cpu.jit import device_function, subroutine

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES.split(",") else 8
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_FLAGS = ("contract", "nsz")


class _Lanes(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name}x{LANES}")


vector, mask, floats = _Lanes("float32"), _Lanes("bool"), types.CPointer(types.float32)


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS if kind == vector else ir.VectorType(ir.IntType(1), LANES))


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(_INTS, lanes))


def _broadcast(builder: Any, value: Any) -> Any:
    lanes = builder.insert_element(ir.Constant(ir.VectorType(value.type, LANES), None), value, ir.IntType(32)(0))
    return _shuffle(builder, lanes, lanes, [0] * LANES)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    def widen(value: Any, kind: Any) -> Any:
        if not isinstance(kind, types.Number):
            return value
        return _broadcast(builder, context.cast(builder, value, kind, types.float32))

    return [widen(value, kind) for value, kind in zip(values, signature.args, strict=True)]


def _llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _lanewise(result: Any, emit: Callable[..., Any], *kinds: Any) -> tuple[Any, Callable[..., Any]]:
    return result(*kinds), lambda context, builder, *call: emit(builder, *_operands(context, builder, *call))


def _operator(symbols: list[Any], result: Any, emit: Callable[..., Any]) -> None:
    for symbol in symbols:
        type_callable(symbol)(lambda _: lambda left, right: result if vector in (left, right) else None)
        for kinds in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
            lower_builtin(symbol, *kinds)(_lanewise(result, emit)[1])


_operator([operator.add, operator.iadd], vector, lambda builder, a, b: builder.fadd(a, b, flags=_FLAGS))
_operator([operator.sub, operator.isub], vector, lambda builder, a, b: builder.fsub(a, b, flags=_FLAGS))
_operator([operator.mul, operator.imul], vector, lambda builder, a, b: builder.fmul(a, b, flags=_FLAGS))
_operator([operator.truediv], vector, lambda builder, a, b: builder.fdiv(a, b, flags=_FLAGS))
_operator([operator.gt], mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_operator([operator.lt], mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_operator([operator.ne], mask, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))

type_callable(operator.add)(lambda _: lambda at, step: at if at == floats and step in types.integer_domain else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(lambda _c, builder, _s, at: builder.gep(at[0], [at[1]]))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _lanewise(vector, lambda _builder, lanes: lanes, number)


@intrinsic
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    return _lanewise(vector, lambda builder, *lanes: builder.select(*lanes), condition, yes, no)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _lanewise(vector, _larger, a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return _lanewise(vector, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a), a, b)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _lanewise(vector, lambda builder, a: _llvm(builder, f"fabs.v{LANES}f32", _FLOATS, a), a)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _lanewise(vector, lambda builder, a: _llvm(builder, f"sqrt.v{LANES}f32", _FLOATS, a), a)


@intrinsic
def _power_of_two(_: Any, biased: Any) -> Any:
    """2 to the integer that adding 1.5 × 2²³ + 127 has left in the low bits of `biased`."""

    def emit(builder: Any, biased: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(biased, _INTS), ir.Constant(_INTS, [23] * LANES)), _FLOATS)

    return _lanewise(vector, emit, biased)


@device_function
def exp2(x: Any) -> Any:
    """2 to the power x, for |x| ≤ 126, with a relative error of 2e-7."""
    biased = x + 12583039.0
    r = x - (biased - 12583039.0)
    square = r * r
    high = (0.240221197 + r * 0.0555071327) + square * (0.00967554133 + r * 0.00132764722)
    return ((1.00000007 + r * 0.693146967) + square * high) * _power_of_two(biased)


@device_function
def exp(x: Any) -> Any:
    """Arguments are clipped to ±80. The relative error is 2e-7 + 6e-8 |x|, as if x had been rounded once more."""
    return exp2(minimum(maximum(x, -80), 80) * 1.4426950408889634)


@intrinsic
def _bits(_: Any, a: Any) -> Any:
    """The bits of each lane, read as an integer."""
    return _lanewise(vector, lambda builder, a: builder.sitofp(builder.bitcast(a, _INTS), _FLOATS), a)


@device_function
def log(x: Any) -> Any:
    """Relative error 3e-7, for positive and normal x."""
    biased = (127 - _bits(x) * 2.0**-23) + 12583039.0
    near_one = x * _power_of_two(biased)
    s = (near_one - 1) / (near_one + 1)
    square = s * s
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return s * series - (biased - 12583039.0) * 0.6931471805599453


@intrinsic
def first(_: Any, a: Any) -> Any:
    return _lanewise(types.float32, lambda builder, a: builder.extract_element(a, ir.IntType(32)(0)), a)


@intrinsic
def count(_: Any, condition: Any) -> Any:
    """How many lanes are true."""

    def emit(builder: Any, lanes: Any) -> Any:
        return builder.zext(builder.ctpop(builder.bitcast(lanes, ir.IntType(LANES))), ir.IntType(64))

    return _lanewise(types.int64, emit, condition)


@intrinsic
def totals(_: Any, a: Any, b: Any) -> Any:
    """The sums of the lanes of two vectors, in one tree of additions."""
    pair = types.UniTuple(types.float32, 2)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        (a, b), half = values, LANES // 2
        low = [*range(half), *range(LANES, LANES + half)]
        sums = builder.fadd(_shuffle(builder, a, b, low), _shuffle(builder, a, b, [i + half for i in low]))
        for step in (half >> shift for shift in range(1, half.bit_length())):
            sums = builder.fadd(sums, _shuffle(builder, sums, sums, [i ^ step for i in range(LANES)]))
        return context.make_tuple(builder, pair, [builder.extract_element(sums, ir.IntType(32)(i)) for i in (0, half)])

    return pair(a, b), generate


def _add_halves(builder: Any, a: Any, b: Any, lanes: list[int], gap: int) -> Any:
    return builder.fadd(_shuffle(builder, a, b, lanes), _shuffle(builder, a, b, [lane + gap for lane in lanes]))


@intrinsic
def quad_sums(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """A vector of quads of lanes which, if added up, give the totals of a, b, c and d."""
    evens = [quad + lane for quad in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]

    def emit(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        low = _add_halves(builder, a, b, evens, 1)
        high = _add_halves(builder, c, d, evens, 1)
        return _add_halves(builder, low, high, evens, 1)

    return _lanewise(vector, emit, a, b, c, d)


@intrinsic
def join_quad_sums(_: Any, at: Any) -> Any:
    """The LANES totals that LANES / 4 consecutive results of `quad_sums` stand for."""
    evens = [quad + lane for quad in range(0, 2 * LANES, 8) for lane in range(4)]

    def emit(builder: Any, at: Any) -> Any:
        sums = [builder.load(_vector_at(builder, at, index), align=4) for index in range(LANES // 4)]
        while len(sums) > 1:
            sums = [_add_halves(builder, a, b, evens, 4) for a, b in zip(sums[::2], sums[1::2], strict=True)]
        return sums[0]

    return _lanewise(vector, emit, at)


def _vector_at(builder: Any, at: Any, index: int = 0) -> Any:
    return builder.gep(builder.bitcast(at, _FLOATS.as_pointer()), [ir.IntType(32)(index)])


def _across_lanes(builder: Any, combine: Callable[..., Any], lanes: Any) -> Any:
    for gap in (1 << bit for bit in range(LANES.bit_length() - 1)):
        lanes = combine(builder, lanes, _shuffle(builder, lanes, lanes, [lane ^ gap for lane in range(LANES)]))
    return lanes


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes, in every lane."""
    return _lanewise(vector, lambda builder, a: _across_lanes(builder, ir.IRBuilder.fadd, a), a)


@intrinsic
def largest(_: Any, a: Any) -> Any:
    """The largest of the lanes, in every lane."""
    return _lanewise(vector, lambda builder, a: _across_lanes(builder, _larger, a), a)


@intrinsic
def lane_indices(_: Any) -> Any:
    return _lanewise(vector, lambda _builder: ir.Constant(_FLOATS, [float(lane) for lane in range(LANES)]))


@intrinsic
def list_lanes(_: Any, to: Any, condition: Any, offset: Any) -> Any:
    """Write `offset` plus the index of each true lane, for `listed` to read. LANES places may be overwritten."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        to, condition, offset = values
        word = ir.IntType(32)
        indices = builder.add(_broadcast(builder, builder.trunc(offset, word)), ir.Constant(_INTS, list(range(LANES))))
        if LANES == 16:
            packed = _llvm(builder, "x86.avx512.mask.compress.v16i32", _INTS, indices, indices, condition)
            builder.store(packed, builder.bitcast(to, _INTS.as_pointer()), align=4)
            return
        to = builder.bitcast(to, word.as_pointer())
        for lane in map(word, range(LANES)):
            builder.store(builder.extract_element(indices, lane), to)
            to = builder.gep(to, [builder.zext(builder.extract_element(condition, lane), word)])

    return types.void(to, condition, types.int64), generate


@intrinsic
def listed(_: Any, at: Any) -> Any:
    def emit(builder: Any, at: Any) -> Any:
        return builder.zext(builder.load(builder.bitcast(at, ir.IntType(32).as_pointer())), ir.IntType(64))

    return _lanewise(types.int64, emit, at)


@intrinsic
def local_tile(_: Any) -> Any:
    """Room for LANES vectors, until the calling function returns."""

    def emit(builder: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(_FLOATS, LANES)), ir.FloatType().as_pointer())

    return _lanewise(floats, emit)


@intrinsic
def load(_: Any, at: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], _FLOATS.as_pointer()), align=4)

    return vector(at), generate


@intrinsic
def store(_: Any, at: Any, value: Any) -> Any:
    def emit(builder: Any, at: Any, lanes: Any) -> None:
        builder.store(lanes, builder.bitcast(at, _FLOATS.as_pointer()), align=4)

    return _lanewise(types.void, emit, at, value)


def _first_lanes(builder: Any, count: Any) -> Any:
    count = builder.select(builder.icmp_signed("<", count, count.type(LANES)), count, count.type(LANES))
    lane = builder.insert_element(ir.Constant(_INTS, None), builder.trunc(count, ir.IntType(32)), ir.IntType(32)(0))
    return builder.icmp_signed("<", ir.Constant(_INTS, list(range(LANES))), _shuffle(builder, lane, lane, [0] * LANES))


@intrinsic
def load_first(_: Any, at: Any, count: Any) -> Any:
    """Up to `count` numbers, and zeros in the other lanes, whose memory is not touched."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address = builder.bitcast(values[0], _FLOATS.as_pointer())
        operands = (address, ir.IntType(32)(4), _first_lanes(builder, values[1]), ir.Constant(_FLOATS, None))
        return _llvm(builder, f"masked.load.v{LANES}f32.p0", _FLOATS, *operands)

    return vector(at, types.int64), generate


@intrinsic
def store_first(_: Any, at: Any, count: Any, value: Any) -> Any:
    """Write no more than the first `count` lanes."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        address = builder.bitcast(values[0], _FLOATS.as_pointer())
        operands = (values[2], address, ir.IntType(32)(4), _first_lanes(builder, values[1]))
        _llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)

    return types.void(at, types.int64, vector), generate


@intrinsic
def transpose(_: Any, to: Any, source: Any, stride: Any) -> Any:
    """Write the transpose of LANES vectors, `stride` apart, as LANES consecutive vectors."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        def at(start: Any, step: Any, index: int) -> Any:
            return builder.bitcast(builder.gep(start, [builder.mul(step, step.type(index))]), _FLOATS.as_pointer())

        half = LANES // 2
        low = [i // 2 + i % 2 * LANES for i in range(LANES)]
        rows = [builder.load(at(values[1], values[2], index), align=4) for index in range(LANES)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [_shuffle(builder, a, b, [i + shift for i in low]) for a, b in pairs for shift in (0, half)]
        for index, row in enumerate(rows):
            builder.store(row, at(values[0], ir.IntType(64)(LANES), index), align=4)

    return types.void(to, source, types.int64), generate


@intrinsic
def prefetch(_: Any, at: Any) -> Any:
    def emit(builder: Any, at: Any) -> None:
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        _llvm(builder, "prefetch.p0", ir.VoidType(), at, read, keep, data)

    return _lanewise(types.void, emit, at)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """A pointer to float32 from an integer address."""
    return floats(address), lambda _c, builder, _s, values: builder.inttoptr(values[0], ir.FloatType().as_pointer())


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Set x86's floating-point control word, and return the one before. Other processors need none."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        if not _IS_X86:
            return values[0]
        slot = cgutils.alloca_once(builder, ir.IntType(32))
        _llvm(builder, "x86.sse.stmxcsr", ir.VoidType(), slot)
        before = builder.load(slot)
        builder.store(values[0], slot)
        _llvm(builder, "x86.sse.ldmxcsr", ir.VoidType(), slot)
        return before

    return types.int32(types.int32), generate


FLUSH_SUBNORMALS = 0x9FC0  # units that have died would otherwise slow the late epochs


@device_function
def prefetch_row(at: Any, size: int) -> None:
    for i in range(0, size + 15, 16):
        prefetch(at + i)


@device_function
def padded(size: int) -> int:
    return (size + LANES - 1) // LANES * LANES


@device_function
def aligned(size: int) -> np.ndarray:
    """Uninitialised float32 that start on a cache line. A pointer into them lasts only while the array is in use."""
    memory = np.empty(size + 16, np.float32)
    start = -np.int64(memory.ctypes.data) // 4 % 16
    return memory[start : start + size]


@subroutine
def copy_transposed(to: Any, to_stride: int, source: Any, source_stride: int, rows: int, columns: int) -> None:
    """to[j, i] = source[i, j], touching nothing outside the two matrices."""
    tile = local_tile()
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            for i in range(min(LANES, rows - row)):
                store(tile + i * LANES, load_first(source + ((row + i) * source_stride + column), columns - column))
            transpose(tile, tile, LANES)
            for j in range(min(LANES, columns - column)):
                store_first(to + ((column + j) * to_stride + row), rows - row, load(tile + j * LANES))
