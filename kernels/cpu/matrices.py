"""Products of small matrices where they lie, with any strides, by tiles of sums that stay in registers."""

from typing import Any, NamedTuple

from numba import int64

from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, subroutine
from aebgpu.kernels.cpu.simd import LANES, load, store


class Matrix(NamedTuple):
    """A pointer, and the floats from one entry to the next in each direction."""

    at: Any
    down: int
    across: int


@device_function
def matrix(at: Any, down: int, across: int) -> Matrix:
    """Numba would make a type of each constant, and compile the products again for it."""
    return Matrix(at, int64(down), int64(across))


def _product_of_strips(strips: int, height: int) -> Any:
    """`multiply` for so many strips, by tiles of `height` × `strips` sums that stay in registers."""

    @subroutine
    def product(out: Any, a: Any, b: Any, count: int, depth: int, add: bool) -> None:
        sums = simd.local_tile()
        more_sums = simd.local_tile()
        for first in range(0, count, height):
            last = count - 1 - first
            for i in range(height):
                store(sums + i * LANES, 0)
                store(more_sums + i * LANES, 0)
            for k in range(depth):
                lanes = load(b.at + k * b.down)
                more_lanes = load(b.at + (k * b.down + (strips - 1) * b.across))
                for i in range(height):  # past the end, the last row is repeated
                    number = (a.at + (first + (i if i < last else last)) * a.down)[k * a.across]
                    store(sums + i * LANES, load(sums + i * LANES) + lanes * number)
                    store(more_sums + i * LANES, load(more_sums + i * LANES) + more_lanes * number)
            for i in range(height):
                if i <= last:
                    to = out.at + (first + i) * out.down
                    store(to, load(to) + load(sums + i * LANES) if add else load(sums + i * LANES))
                    if strips == 2:
                        to = to + out.across
                        store(to, load(to) + load(more_sums + i * LANES) if add else load(more_sums + i * LANES))

    return product


_one_strip = _product_of_strips(1, 8)
_two_strips = _product_of_strips(2, 8 if LANES == 16 else 6)


@subroutine
def multiply(out: Matrix, a: Matrix, b: Matrix, count: int, depth: int, strips: int, add: bool) -> None:
    """Set, or `add` to, `out` (count, strips) the product of the numbers `a` (count, depth) and `b` (depth, strips).

    The entries of `out` and `b` are vectors. Two strips at a time need few enough loads to keep the core multiplying.
    """
    for strip in range(0, strips, 2):
        to = Matrix(out.at + strip * out.across, out.down, out.across)
        right = Matrix(b.at + strip * b.across, b.down, b.across)
        if strip + 1 < strips:
            _two_strips(to, a, right, count, depth, add)
        else:
            _one_strip(to, a, right, count, depth, add)
