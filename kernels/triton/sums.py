"""The second phase of a minibatch step: each weight's slope and curvature, summed over the rows in two stages."""

import triton
import triton.language as tl

from aebgpu.kernels.stack import Combine
from aebgpu.kernels.triton.network import add_dot, locate_weights
from aebgpu.kernels.triton.plan import MOST_SPLITS, Layer, Plan, Sizes, read_sizes
from aebgpu.kernels.triton.tiles import FUSING, count
from aebgpu.kernels.triton.workspace import BLOCK, HALF, MEANS, ROWS, Workspace, own, own_plane, own_rows, own_weights

_SUMMED = tl.constexpr(16)  # rows at once
_ADDED = tl.constexpr(256)  # weights for one program
_TALLIED = tl.constexpr(256)  # columns of tiles at once


@triton.jit
def _stretch(size: tl.tensor, sizes: Sizes) -> tl.tensor:
    """The rows in each part of a sum over the batch."""
    return tl.maximum(tl.cdiv(size, sizes.splits * ROWS), 1) * ROWS


@triton.jit
def _sum_products(
    records: tl.tensor, inverses: tl.tensor, tiles: tl.tensor, unit: tl.tensor, feature: tl.tensor, layer: Layer,
    sizes: Sizes, CERTAIN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The three products of `ops.pbp.minibatch.batch_sums`, over `tiles` of rows from these pointers on."""
    row = tl.arange(0, _SUMMED) * sizes.record
    deltas = layer.planes + 2 * layer.width + unit + row[None, :]
    inputs = layer.source + feature + row[:, None]
    slope = tl.zeros((BLOCK, HALF), tl.float32)
    through_var, curvature = tl.zeros_like(slope), tl.zeros_like(slope)
    for _ in range(tiles):
        d_mean = tl.load(records + deltas, unit < layer.height, 0.0)
        d_var = tl.load(records + layer.width + deltas, unit < layer.height, 0.0)
        z = tl.load(records + inputs, feature < layer.depth, 0.0)
        inverse = tl.load(inverses + tl.arange(0, _SUMMED)[None, :])
        slope = add_dot(slope, d_mean, z)
        square = z * z
        if not CERTAIN:
            z_var = tl.load(records + layer.depth + inputs, feature < layer.depth, 0.0)
            through_var = add_dot(through_var, d_var, z_var)
            square += z_var
        curvature = add_dot(curvature, d_mean * inverse * d_mean - 2 * d_var, square)
        records += _SUMMED * sizes.record
        inverses += _SUMMED
    return slope, through_var, curvature


@triton.jit(do_not_specialize=["capacity"])
def _sum_parts(work: Workspace, capacity: tl.tensor) -> None:
    """Each program sums its weights over one stretch of rows."""
    sizes = read_sizes(work.layout)
    layer, first_unit, first_feature = own_weights(work)
    size = tl.load(own(work.counts, 1))
    start = tl.program_id(1) * _stretch(size, sizes)
    if start >= size:
        return
    tiles = tl.cdiv(tl.minimum(size - start, _stretch(size, sizes)), _SUMMED)
    tl.assume(tiles > 0)  # a path around the loops would make ptxas run the tensor-core instructions one at a time

    unit = first_unit + tl.arange(0, BLOCK)[:, None]
    feature = first_feature + tl.arange(0, HALF)[None, :]
    records = own_rows(work.records, start, capacity, sizes.record)
    inverses = own_rows(work.inverse_repeats, start, capacity, 1)
    if layer.weights == 0:
        slope, through_var, curvature = _sum_products(records, inverses, tiles, unit, feature, layer, sizes, True)
    else:
        slope, through_var, curvature = _sum_products(records, inverses, tiles, unit, feature, layer, sizes, False)
    at, inside = locate_weights(unit, feature, layer)
    slope += 2 * tl.load(own_plane(work, sizes, MEANS) + at, inside, 0.0) * through_var
    part = own_rows(work.parts, tl.program_id(1), tl.num_programs(1), 2 * sizes.plane)
    tl.store(part + at, slope, inside)
    tl.store(part + sizes.plane + at, curvature, inside)


@triton.jit
def noise_sums(work: Workspace, sizes: Sizes, COLUMNS: tl.constexpr) -> tl.tensor:
    return own(work.sums + tl.num_programs(2).to(tl.int64) * 2 * sizes.plane, 2 * COLUMNS)


@triton.jit
def _add_tallies(work: Workspace, size: tl.tensor, capacity: tl.tensor, sizes: Sizes, COLUMNS: tl.constexpr) -> None:
    AT_ONCE: tl.constexpr = max(_TALLIED // COLUMNS, 1)
    column, tiles = tl.arange(0, 2 * COLUMNS), tl.cdiv(size, ROWS)
    total = tl.zeros((AT_ONCE, column.shape[0]), tl.float32)
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)[:, None]
        tallies = own_rows(work.tallies, tile, capacity // ROWS, 2 * COLUMNS)
        total += tl.load(tallies + column[None, :], tile < tiles, 0.0)
    tl.store(noise_sums(work, sizes, COLUMNS) + column, tl.sum(total, 0))


@triton.jit(do_not_specialize=["capacity"])
def _add_parts(work: Workspace, capacity: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """The last program adds the tallies instead."""
    sizes = read_sizes(work.layout)
    size = tl.load(own(work.counts, 1))
    if tl.program_id(0) == tl.num_programs(0) - 1:
        _add_tallies(work, size, capacity, sizes, COLUMNS)
        return
    at = tl.program_id(0) * _ADDED + tl.arange(0, _ADDED)
    split = tl.arange(0, MOST_SPLITS)[:, None]
    parts = own_rows(work.parts, split, tl.minimum(capacity // ROWS, sizes.splits), 2 * sizes.plane)
    used = (split * _stretch(size, sizes) < size) & (at[None, :] < 2 * sizes.plane)
    total = tl.sum(tl.load(parts + at[None, :], used, 0.0), 0)
    tl.store(own(work.sums, 2 * sizes.plane) + at, total, at < 2 * sizes.plane)


def sum_over_rows(work: Workspace, plan: Plan, combine: Combine) -> None:
    """From the records that `observe` left, to `work.sums`."""
    networks, capacity, _ = work.records.shape
    grid = len(work.weight_blocks), work.parts.shape[1], networks
    _sum_parts[grid](work, capacity, num_warps=4, num_stages=3, **FUSING)
    _add_parts[count(2 * plan.sizes.plane, _ADDED.value) + 1, 1, networks](work, capacity, plan.columns, **FUSING)
    if combine:
        combine(work.sums)
