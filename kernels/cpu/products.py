"""Matrix products for the layers and the prior, by tiles of sums that stay in registers.

The right factor of a product is a *panel*: a few vectors wide, at most `DEPTH` deep, and so held in the first cache.
Whoever stages one can square or exponentiate on the way, which a BLAS would need another pass over memory for.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, type_callable

from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.simd import LANES, aligned, load_first, pointer, store, store_first

_ROWS = 6
VECTORS = 4 if LANES == 16 else 2
"""A panel's width in vectors. With `_ROWS` rows of them, the sums take three quarters of the registers."""
WIDTH = VECTORS * LANES
DEPTH = 128
STRIP = DEPTH * LANES
"""A panel lies in memory as one strip of `DEPTH` vectors after another."""
PANEL = VECTORS * STRIP
_HEIGHT = 384  # rows of a float64 product that share the staging of a panel

_DOUBLES = types.CPointer(types.float64)
type_callable(operator.add)(lambda _: lambda at, step: at if at == _DOUBLES and step in types.integer_domain else None)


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


@intrinsic
def doubles(_: Any, address: Any) -> Any:
    """A pointer to float64 from an integer address."""
    return _DOUBLES(address), lambda _c, builder, _s, values: builder.inttoptr(values[0], ir.DoubleType().as_pointer())


@subroutine
def _stage_doubles(panel: int, b: int, strides: Any, depth: int, width: int) -> None:
    """Two float32 lanes carry each number where a row can be copied as it lies."""
    lanes = LANES // 2
    for column in range(0, width, lanes):
        live = min(lanes, width - column)
        for k in range(depth):
            to = pointer(panel) + 2 * (column * DEPTH + k * lanes)
            store(to, load_first(pointer(b) + 2 * (k * strides[0] + column), 2 * live if strides[1] == 1 else 0))
        for lane in range(0 if strides[1] == 1 else live):
            source = doubles(b) + (column + lane) * strides[1]
            for k in range(depth):
                doubles(panel)[column * DEPTH + k * lanes + lane] = source[k * strides[0]]


@subroutine
def _product(a: int, a_strides: Any, b: int, b_strides: Any, rows: int, total_depth: int, columns: int) -> Any:
    out = np.empty((rows, columns))
    if total_depth == 0:
        out[:] = 0
        return out
    memory = aligned(PANEL + min(rows, _HEIGHT) * WIDTH)
    panel = np.int64(memory.ctypes.data)
    sums = panel + 4 * PANEL
    for top in range(0, rows, _HEIGHT):
        height = min(_HEIGHT, rows - top)
        for left in range(0, columns, WIDTH // 2):
            width = min(WIDTH // 2, columns - left)
            vectors = pieces(2 * width, LANES)
            for first in range(0, total_depth, DEPTH):
                depth = min(DEPTH, total_depth - first)
                _stage_doubles(panel, b + 8 * (first * b_strides[0] + left * b_strides[1]), b_strides, depth, width)
                factor = doubles(a) + (top * a_strides[0] + first * a_strides[1])
                multiply(doubles(sums), factor, a_strides, doubles(panel), height, depth, vectors, first > 0)
            for row in range(height):
                to = pointer(out.ctypes.data) + 2 * ((top + row) * columns + left)
                for at in range(0, 2 * width, LANES):
                    store_first(to + at, 2 * width - at, load_first(pointer(sums) + (row * WIDTH + at), LANES))
    memory[0] = 0  # keeps it alive until here
    return out


@device_function
def product(a: Any, b: Any) -> Any:
    """a @ b, for float64 matrices in any layout."""
    a_strides = a.strides[0] // 8, a.strides[1] // 8
    b_strides = b.strides[0] // 8, b.strides[1] // 8
    return _product(np.int64(a.ctypes.data), a_strides, np.int64(b.ctypes.data), b_strides, *a.shape, b.shape[1])


@device_function
def pieces(size: int, piece: int) -> int:
    return (size + piece - 1) // piece
