"""Operations that move numbers between the lanes of vectors."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from aebgpu.kernels.cpu.jit import subroutine
from aebgpu.kernels.cpu.simd import load, load_first, local_tile, store, store_first, transpose
from aebgpu.kernels.cpu.vectors import INTS, LANES, broadcast, call_llvm, lanewise, larger, shuffle, vector, vector_at

QUAD = 4


def _add_halves(builder: Any, a: Any, b: Any, lanes: list[int], gap: int) -> Any:
    return builder.fadd(shuffle(builder, a, b, lanes), shuffle(builder, a, b, [lane + gap for lane in lanes]))


@intrinsic
def quad_sums(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """A vector of quads of lanes which, if added up, give the totals of a, b, c and d."""
    evens = [quad + lane for quad in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]

    def emit(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        low = _add_halves(builder, a, b, evens, 1)
        high = _add_halves(builder, c, d, evens, 1)
        return _add_halves(builder, low, high, evens, 1)

    return lanewise(vector, emit, a, b, c, d)


@intrinsic
def join_quad_sums(_: Any, at: Any) -> Any:
    """The LANES totals that LANES / 4 consecutive results of `quad_sums` stand for."""
    evens = [quad + lane for quad in range(0, 2 * LANES, 8) for lane in range(4)]

    def emit(builder: Any, at: Any) -> Any:
        sums = [builder.load(vector_at(builder, at, index), align=4) for index in range(LANES // QUAD)]
        while len(sums) > 1:
            sums = [_add_halves(builder, a, b, evens, 4) for a, b in zip(sums[::2], sums[1::2], strict=True)]
        return sums[0]

    return lanewise(vector, emit, at)


def _across_lanes(builder: Any, combine: Callable[..., Any], lanes: Any) -> Any:
    for gap in (1 << bit for bit in range(LANES.bit_length() - 1)):
        lanes = combine(builder, lanes, shuffle(builder, lanes, lanes, [lane ^ gap for lane in range(LANES)]))
    return lanes


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes, in every lane."""
    return lanewise(vector, lambda builder, a: _across_lanes(builder, ir.IRBuilder.fadd, a), a)


@intrinsic
def largest(_: Any, a: Any) -> Any:
    """The largest of the lanes, in every lane."""
    return lanewise(vector, lambda builder, a: _across_lanes(builder, larger, a), a)


@intrinsic
def list_lanes(_: Any, to: Any, condition: Any, offset: Any) -> Any:
    """Write `offset` plus the index of each true lane, for `listed` to read. LANES places may be overwritten."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        to, condition, offset = values
        word = ir.IntType(32)
        indices = builder.add(broadcast(builder, builder.trunc(offset, word)), ir.Constant(INTS, list(range(LANES))))
        if LANES == 16:
            packed = call_llvm(builder, "x86.avx512.mask.compress.v16i32", INTS, indices, indices, condition)
            builder.store(packed, builder.bitcast(to, INTS.as_pointer()), align=4)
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

    return lanewise(types.int64, emit, at)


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
