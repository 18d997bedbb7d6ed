"""Σ tr(L X R Xᵀ) and its gradients 2 L X R, for any number of layers in three launches.

X (m × n) is a weight or its transpose, L is dense, and R is dense or base · I + Bᵀ diag(gains) B with B (k × n):

    Z = L X          T = Z Bᵀ diag(gains)          L X R = base · Z + T B,  or Z R

Each launch is one grouped matrix product. A program looks up its tile in one table and that tile's layer in another.
All arithmetic is float64, which data-centre GPUs run on tensor cores as fast as plain float32.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.triton.tiles import FUSING

Layer = tuple[bool, Sequence[Tensor]]
"""Whether X is the weight's transpose; and, contiguous, the weight, L, and either R or base, B and gains."""

TILE = tl.constexpr(64)
DEPTH = tl.constexpr(16)

# The columns of the table of shapes, and those of the table of addresses.
M, N, K, TRANSPOSED, GRADIENT_START, Z_START, T_START, SHAPE_FIELDS = map(tl.constexpr, range(8))
WEIGHT, LEFT, BASE, RIGHT, GAINS, ADDRESS_FIELDS = map(tl.constexpr, range(6))


@triton.jit
def _locate(tiles: tl.tensor, shapes: tl.tensor, addresses: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's row in each of the layers' tables, and the rows and columns of its tile."""
    tile = tiles + 3 * tl.program_id(0)
    layer = tl.load(tile)
    rows = tl.load(tile + 1) + tl.arange(0, TILE)
    columns = tl.load(tile + 2) + tl.arange(0, TILE)
    return shapes + layer * SHAPE_FIELDS, addresses + layer * ADDRESS_FIELDS, rows, columns


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(address).to(tl.pointer_type(dtype))


@triton.jit
def _product(
    a: tl.tensor, b: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    height: tl.tensor, width: tl.tensor, depth: tl.tensor, b_transposed: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of a b. The layout of b is a constant so that the compiler can coalesce the loads."""
    steps = tl.arange(0, DEPTH)
    a += rows[:, None] * depth + steps[None, :]
    b += (steps[:, None] + columns[None, :] * depth) if b_transposed else (steps[:, None] * width + columns[None, :])
    total = tl.zeros((TILE, TILE), tl.float64)
    for start in range(0, depth.to(tl.int32), DEPTH):
        inside = start + steps < depth
        x = tl.load(a, (rows < height)[:, None] & inside[None, :], other=0)
        y = tl.load(b, inside[:, None] & (columns < width)[None, :], other=0)
        total = tl.dot(x.to(tl.float64), y.to(tl.float64), total, input_precision="ieee", out_dtype=tl.float64)
        a += DEPTH
        b += DEPTH if b_transposed else DEPTH * width
    return total


@triton.jit
def _apply_left(
    tiles: tl.tensor, shapes: tl.tensor, addresses: tl.tensor, scratch: tl.tensor,
    weights: tl.constexpr, precisions: tl.constexpr,
) -> None:  # fmt: skip
    shape, address, rows, columns = _locate(tiles, shapes, addresses)
    m, n = tl.load(shape + M), tl.load(shape + N)
    left, weight = _pointer(address + LEFT, precisions), _pointer(address + WEIGHT, weights)
    if tl.load(shape + TRANSPOSED) != 0:
        z = _product(left, weight, rows, columns, m, n, m, True)
    else:
        z = _product(left, weight, rows, columns, m, n, m, False)
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(scratch + tl.load(shape + Z_START) + rows[:, None] * n + columns[None, :], z, inside)


@triton.jit
def _project(
    tiles: tl.tensor, shapes: tl.tensor, addresses: tl.tensor, scratch: tl.tensor,
    precisions: tl.constexpr,
) -> None:  # fmt: skip
    shape, address, rows, columns = _locate(tiles, shapes, addresses)
    m, n, k = tl.load(shape + M), tl.load(shape + N), tl.load(shape + K)
    z, basis = scratch + tl.load(shape + Z_START), _pointer(address + RIGHT, precisions)
    gains = tl.load(_pointer(address + GAINS, precisions) + columns, columns < k, other=0)
    t = _product(z, basis, rows, columns, m, k, n, True) * gains.to(tl.float64)[None, :]
    inside = (rows < m)[:, None] & (columns < k)[None, :]
    tl.store(scratch + tl.load(shape + T_START) + rows[:, None] * k + columns[None, :], t, inside)


@triton.jit
def _apply_right(
    tiles: tl.tensor, shapes: tl.tensor, addresses: tl.tensor, scratch: tl.tensor,
    gradient: tl.tensor, precisions: tl.constexpr,
) -> None:  # fmt: skip
    """A dense R stands in for B, with Z for T and no base. The tile's share of the trace opens the scratch."""
    shape, address, rows, columns = _locate(tiles, shapes, addresses)
    m, n, k = tl.load(shape + M), tl.load(shape + N), tl.load(shape + K)
    t, right = scratch + tl.load(shape + T_START), _pointer(address + RIGHT, precisions)
    product = _product(t, right, rows, columns, m, n, k, False)
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    in_z = rows[:, None] * n + columns[None, :]
    if tl.load(address + BASE) != 0:
        base = tl.load(_pointer(address + BASE, precisions)).to(tl.float64)
        product += base * tl.load(scratch + tl.load(shape + Z_START) + in_z, inside, other=0)

    weight = _pointer(address + WEIGHT, gradient.dtype.element_ty)
    gradient += tl.load(shape + GRADIENT_START)
    if tl.load(shape + TRANSPOSED) != 0:
        trace = _finish(product, weight, gradient, rows[:, None] + columns[None, :] * m, inside)
    else:
        trace = _finish(product, weight, gradient, in_z, inside)
    tl.store(scratch + tl.program_id(0), trace)


@triton.jit
def _finish(
    product: tl.tensor, weight: tl.tensor, gradient: tl.tensor, offsets: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    tl.store(gradient + offsets, (2 * product).to(gradient.dtype.element_ty), inside)
    return tl.sum(product * tl.load(weight + offsets, inside, other=0).to(tl.float64))


class _Plan(NamedTuple):
    shapes: Tensor
    left_tiles: Tensor
    projection_tiles: Tensor
    right_tiles: Tensor
    scratch_size: int
    gradient_size: int


def value_and_gradient(layers: Sequence[Layer]) -> tuple[Tensor, Tensor]:
    """The sum, and the weights' gradients end to end. The weights share one dtype, and so do the precisions."""
    weight, left = layers[0][1][:2]
    plan = _plan(tuple(map(_shape, layers)), weight.device)
    tables = plan.shapes, _table(tuple(map(_addresses, layers)), weight.device)
    scratch, gradient = weight.new_empty(plan.scratch_size, dtype=torch.float64), weight.new_empty(plan.gradient_size)
    weights, precisions = (tl.float32 if x.dtype == torch.float32 else tl.float64 for x in (weight, left))
    stages = (
        (_apply_left, plan.left_tiles, (weights, precisions), 4),
        (_project, plan.projection_tiles, (precisions,), 4),
        (_apply_right, plan.right_tiles, (gradient, precisions), 8),  # four warps would spill registers
    )
    with torch.cuda.device_of(weight):
        for kernel, tiles, arguments, warps in stages:
            if count := tiles.shape[0]:
                kernel[(count,)](
                    tiles, *tables, scratch, *arguments, num_warps=warps, num_stages=3, maxnreg=255, **FUSING
                )
    # Summed in a fixed order, not by atomics, so that replicas of a model agree to the bit.
    return scratch[: plan.right_tiles.shape[0]].sum().to(weight.dtype), gradient


def _shape(layer: Layer) -> tuple[int, int, int | None, bool]:
    transposed, (_, left, *right) = layer
    if len(right) == 1:
        return left.shape[0], right[0].shape[0], None, transposed
    rank, n = right[1].shape
    return left.shape[0], n, rank, transposed


def _addresses(layer: Layer) -> tuple[int, ...]:
    weight, left, *right = map(Tensor.data_ptr, layer[1])
    return (weight, left, *right) if len(right) > 1 else (weight, left, 0, right[0], 0)


@functools.lru_cache(maxsize=256)
def _table(rows: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Kept, because weights and precisions change in place and an upload makes the host wait."""
    return torch.tensor(rows, dtype=torch.int64, device=device)


@functools.lru_cache(maxsize=64)
def _plan(layers: tuple[tuple[int, int, int | None, bool], ...], device: torch.device) -> _Plan:
    left = _tiles([(m, n, m) for m, n, _, _ in layers])
    projection = _tiles([(m, k or 0, n) for m, n, k, _ in layers])
    right = _tiles([(m, n, n if k is None else k) for m, n, k, _ in layers])
    shapes, gradient_size, scratch_size = [], 0, len(right)
    for m, n, k, transposed in layers:
        depth, t_start = (n, scratch_size) if k is None else (k, scratch_size + m * n)
        shapes.append((m, n, depth, int(transposed), gradient_size, scratch_size, t_start))
        gradient_size, scratch_size = gradient_size + m * n, t_start + m * depth
    tables = [torch.tensor(rows, dtype=torch.int64, device=device) for rows in (shapes, left, projection, right)]
    return _Plan(tables[0], tables[1], tables[2], tables[3], scratch_size, gradient_size)


def _tiles(products: list[tuple[int, int, int]]) -> list[tuple[int, ...]]:
    """(layer, row, column) of every tile of each (height, width, depth), the slowest first so that none straggles."""
    return [
        (layer, *corner)
        for layer, (height, width, _) in sorted(enumerate(products), key=lambda item: -item[1][2])
        for corner in itertools.product(range(0, height, TILE.value), range(0, width, TILE.value))
    ]
