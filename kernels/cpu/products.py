"""Matrix products for the layers and the prior, by tiles of sums that stay in registers.

The right factor of a product is a *panel*: a few vectors wide, at most `DEPTH` deep, and so held in the first cache.
Whoever stages one can square or exponentiate on the way, which a BLAS would need another pass over memory for.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.simd import LANES
from aebgpu.kernels.cpu.threads import run_in_parallel

_LITTLE_WORK = 1_000_000
_ROWS = 6
VECTORS = 4 if LANES == 16 else 2
"""A panel's width in vectors. With `_ROWS` rows of them, the sums take three quarters of the registers."""
WIDTH = VECTORS * LANES
DEPTH = 128
STRIP = DEPTH * LANES
"""A panel lies in memory as one strip of `DEPTH` vectors after another."""
PANEL = VECTORS * STRIP


@intrinsic(prefer_literal=True)
def _tile(_: Any, vectors: Any, out: Any, a: Any, a_strides: Any, panel: Any, rows: Any, depth: Any, add: Any) -> Any:
    """`multiply` for up to `_ROWS` rows and a constant number of vectors. The last row stands in for missing ones."""
    if not isinstance(vectors, types.IntegerLiteral):
        return None
    count = vectors.literal_value
    lanes = LANES * 32 // out.dtype.bitwidth

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        _, out_at, a_at, strides, panel_at, height, length, adding = values
        a_row, a_depth = cgutils.unpack_tuple(builder, strides)
        kind = ir.VectorType(context.get_value_type(out.dtype), lanes)
        zeros = ir.Constant(kind, None)
        index = ir.IntType(64)

        def vector_at(start: Any, offset: int) -> Any:
            return builder.bitcast(builder.gep(start, [index(offset)]), kind.as_pointer())

        def splat(number: Any) -> Any:
            one = builder.insert_element(zeros, number, ir.IntType(32)(0))
            return builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(ir.IntType(32), lanes), None))

        last = builder.sub(height, index(1))
        tile_rows = [builder.select(builder.icmp_signed("<", index(i), last), index(i), last) for i in range(_ROWS)]
        a_rows = [builder.gep(a_at, [builder.mul(row, a_row)]) for row in tile_rows]
        sums = [[cgutils.alloca_once_value(builder, zeros) for _ in range(count)] for _ in tile_rows]
        with cgutils.for_range(builder, length) as loop:
            level = builder.gep(panel_at, [builder.mul(loop.index, index(lanes))])
            right = [builder.load(vector_at(level, j * DEPTH * lanes), align=4) for j in range(count)]
            offset = builder.mul(loop.index, a_depth)
            for start, row_sums in zip(a_rows, sums, strict=True):
                left = splat(builder.load(builder.gep(start, [offset])))
                for total, factor in zip(row_sums, right, strict=True):
                    product = builder.fmul(left, factor, flags=("contract",))
                    builder.store(builder.fadd(builder.load(total), product, flags=("contract",)), total)

        out_rows = [builder.gep(out_at, [builder.mul(row, index(VECTORS * lanes))]) for row in tile_rows]
        cells = [(vector_at(out_rows[i], j * lanes), sums[i][j]) for i in range(_ROWS) for j in range(count)]
        with builder.if_then(adding):  # every load comes before any store, since rows may repeat
            for target, total in cells:
                builder.store(builder.fadd(builder.load(total), builder.load(target, align=4)), total)
        for target, total in cells:
            builder.store(builder.load(total), target, align=4)

    pair = types.UniTuple(types.int64, 2)
    return types.void(vectors, out, a, pair, panel, types.int64, types.int64, types.boolean), generate


@subroutine
def multiply(out: Any, a: Any, a_strides: Any, panel: Any, rows: int, depth: int, vectors: int, add: bool) -> None:
    """Set, or `add` to, the first `vectors` of each row of `out` the product of a (rows, depth) and the panel.

    A row of `out` is as wide as a whole panel. All three point to float32, or all to float64.
    """
    width = WIDTH if _is_single(out) else WIDTH // 2
    for row in range(0, rows, _ROWS):
        to = out + row * width
        left = a + row * a_strides[0]
        if vectors == VECTORS:
            _tile(VECTORS, to, left, a_strides, panel, rows - row, depth, add)
        elif vectors == 1:
            _tile(1, to, left, a_strides, panel, rows - row, depth, add)
        elif vectors == 2:
            _tile(2, to, left, a_strides, panel, rows - row, depth, add)
        else:
            _tile(3, to, left, a_strides, panel, rows - row, depth, add)


@intrinsic
def _is_single(_: Any, at: Any) -> Any:
    return types.boolean(at), lambda *_: ir.IntType(1)(at.dtype == types.float32)


def launch(kernel: Callable[..., None], jobs: int, work: int, *arguments: Any) -> None:
    """`run_in_parallel` for arguments that are no tensors. Sharing out little work would take longer than doing it."""
    return kernel(0, 1, *arguments) if work < _LITTLE_WORK else run_in_parallel(kernel, jobs, work, *arguments)


@device_function
def pieces(size: int, piece: int) -> int:
    return (size + piece - 1) // piece
