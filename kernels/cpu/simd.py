"""Functions of vectors and raw pointers for Numba, so that speed does not hang on the auto-vectoriser."""

import platform
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from aebgpu.kernels.cpu.jit import device_function
from aebgpu.kernels.cpu.vectors import (
    FLOATS,
    INTS,
    LANES,
    broadcast,
    call_llvm,
    floats,
    lanewise,
    larger,
    shuffle,
    vector,
)

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return lanewise(vector, lambda _builder, lanes: lanes, number)


@intrinsic
def lane_indices(_: Any) -> Any:
    return lanewise(vector, lambda _builder: ir.Constant(FLOATS, [float(lane) for lane in range(LANES)]))


@intrinsic
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    return lanewise(vector, lambda builder, *lanes: builder.select(*lanes), condition, yes, no)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return lanewise(vector, larger, a, b)


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return lanewise(vector, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a), a, b)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return lanewise(vector, lambda builder, a: call_llvm(builder, f"fabs.v{LANES}f32", FLOATS, a), a)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return lanewise(vector, lambda builder, a: call_llvm(builder, f"sqrt.v{LANES}f32", FLOATS, a), a)


@intrinsic
def _power_of_two(_: Any, biased: Any) -> Any:
    """2 to the integer that adding 1.5 × 2²³ + 127 has left in the low bits of `biased`."""

    def emit(builder: Any, biased: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(biased, INTS), ir.Constant(INTS, [23] * LANES)), FLOATS)

    return lanewise(vector, emit, biased)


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
    return lanewise(vector, lambda builder, a: builder.sitofp(builder.bitcast(a, INTS), FLOATS), a)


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
    return lanewise(types.float32, lambda builder, a: builder.extract_element(a, ir.IntType(32)(0)), a)


@intrinsic
def count(_: Any, condition: Any) -> Any:
    """How many lanes are true."""

    def emit(builder: Any, lanes: Any) -> Any:
        return builder.zext(builder.ctpop(builder.bitcast(lanes, ir.IntType(LANES))), ir.IntType(64))

    return lanewise(types.int64, emit, condition)


@intrinsic
def totals(_: Any, a: Any, b: Any) -> Any:
    """The sums of the lanes of two vectors, in one tree of additions."""
    pair = types.UniTuple(types.float32, 2)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        (a, b), half = values, LANES // 2
        low = [*range(half), *range(LANES, LANES + half)]
        sums = builder.fadd(shuffle(builder, a, b, low), shuffle(builder, a, b, [i + half for i in low]))
        for step in (half >> shift for shift in range(1, half.bit_length())):
            sums = builder.fadd(sums, shuffle(builder, sums, sums, [i ^ step for i in range(LANES)]))
        return context.make_tuple(builder, pair, [builder.extract_element(sums, ir.IntType(32)(i)) for i in (0, half)])

    return pair(a, b), generate


@intrinsic
def local_tile(_: Any) -> Any:
    """Room for LANES vectors, until the calling function returns."""

    def emit(builder: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(FLOATS, LANES)), ir.FloatType().as_pointer())

    return lanewise(floats, emit)


@intrinsic
def load(_: Any, at: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load(builder.bitcast(values[0], FLOATS.as_pointer()), align=4)

    return vector(at), generate


@intrinsic
def store(_: Any, at: Any, value: Any) -> Any:
    def emit(builder: Any, at: Any, lanes: Any) -> None:
        builder.store(lanes, builder.bitcast(at, FLOATS.as_pointer()), align=4)

    return lanewise(types.void, emit, at, value)


def _first_lanes(builder: Any, count: Any) -> Any:
    count = builder.select(builder.icmp_signed("<", count, count.type(LANES)), count, count.type(LANES))
    counts = broadcast(builder, builder.trunc(count, ir.IntType(32)))
    return builder.icmp_signed("<", ir.Constant(INTS, list(range(LANES))), counts)


@intrinsic
def load_first(_: Any, at: Any, count: Any) -> Any:
    """Up to `count` numbers, and zeros in the other lanes, whose memory is not touched."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address = builder.bitcast(values[0], FLOATS.as_pointer())
        operands = (address, ir.IntType(32)(4), _first_lanes(builder, values[1]), ir.Constant(FLOATS, None))
        return call_llvm(builder, f"masked.load.v{LANES}f32.p0", FLOATS, *operands)

    return vector(at, types.int64), generate


@intrinsic
def store_first(_: Any, at: Any, count: Any, value: Any) -> Any:
    """Write no more than the first `count` lanes."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        address = builder.bitcast(values[0], FLOATS.as_pointer())
        operands = (values[2], address, ir.IntType(32)(4), _first_lanes(builder, values[1]))
        call_llvm(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), *operands)

    return types.void(at, types.int64, vector), generate


@intrinsic
def transpose(_: Any, to: Any, source: Any, stride: Any) -> Any:
    """Write the transpose of LANES vectors, `stride` apart, as LANES consecutive vectors."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        def at(start: Any, step: Any, index: int) -> Any:
            return builder.bitcast(builder.gep(start, [builder.mul(step, step.type(index))]), FLOATS.as_pointer())

        half = LANES // 2
        low = [i // 2 + i % 2 * LANES for i in range(LANES)]
        rows = [builder.load(at(values[1], values[2], index), align=4) for index in range(LANES)]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [shuffle(builder, a, b, [i + shift for i in low]) for a, b in pairs for shift in (0, half)]
        for index, row in enumerate(rows):
            builder.store(row, at(values[0], ir.IntType(64)(LANES), index), align=4)

    return types.void(to, source, types.int64), generate


@intrinsic
def prefetch(_: Any, at: Any) -> Any:
    def emit(builder: Any, at: Any) -> None:
        read, keep, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        call_llvm(builder, "prefetch.p0", ir.VoidType(), at, read, keep, data)

    return lanewise(types.void, emit, at)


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
        slot_bytes = builder.bitcast(slot, cgutils.voidptr_t)
        call_llvm(builder, "x86.sse.stmxcsr", ir.VoidType(), slot_bytes)
        before = builder.load(slot)
        builder.store(values[0], slot)
        call_llvm(builder, "x86.sse.ldmxcsr", ir.VoidType(), slot_bytes)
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
