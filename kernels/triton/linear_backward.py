"""A moment layer's backward pass.

The output is a product of two independent Gaussians, so its derivatives by either factor have one form. With
(δm, δv) the derivatives by the output before the activation:

    by own mean = δm · other mean + 2 own mean ∘ (δv · other var)        by own var = δv · (other mean² + other var)

Summed over units this is the delta recursion, and summed over rows it is the weight gradient. One kernel does both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.activation import Activation, Outline
from aebgpu.kernels.triton import activation as activations
from aebgpu.kernels.triton import tiles
from aebgpu.kernels.triton.tiles import FUSING, add_product, pad, rounded, variance, window

_STAGE_ROWS, _STAGE_UNITS = 64, 32
_LEAST_SPLIT = 256  # a shorter stretch of a sum is not worth its own partial result


@triton.jit
def _stage_deltas(
    d_mean: tl.tensor, d_var: tl.tensor, before_mean: tl.tensor, before_var: tl.tensor, bias_log_var: tl.tensor,
    by_row: tl.tensor, by_unit: tl.tensor, d_bias: tl.tensor, rows: tl.tensor, height: tl.tensor,
    UNITS: tl.constexpr, WIDTH: tl.constexpr, PRODUCTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr, OUTLINE: tl.constexpr,
) -> None:  # fmt: skip
    """Go back through the activation, write the deltas as (row, unit) and as (unit, row), and sum them for the bias."""
    program, across = tl.program_id(0).to(tl.int64), tl.cdiv(UNITS, COLUMNS)
    units = program % across * COLUMNS + tl.arange(0, COLUMNS)
    row, unit = (program // across * ROWS + tl.arange(0, ROWS))[:, None], units[None, :]
    at, live = row * UNITS + unit, (row < rows) & (unit < UNITS)
    dm, dv = tl.load(d_mean + at, live, 0.0), tl.load(d_var + at, live, 0.0)
    if ACTIVATION is not None:
        mean = tl.load(before_mean + at, live, 0.0)
        var = tl.load(before_var + at, live, 0.0)
        dm, dv = activations.deltas(mean, var, dm, dv, ACTIVATION, OUTLINE)

    if d_bias is not None:
        d_bias += program // across * 2 * UNITS + units
        bias_var = variance(tl.load(bias_log_var + units, units < UNITS, 0.0), PRODUCTS)
        tl.store(d_bias, tl.sum(dm, 0), units < UNITS)
        tl.store(d_bias + UNITS, tl.sum(dv, 0) * bias_var, units < UNITS)
    dm, dv = rounded(dm, PRODUCTS), rounded(dv, PRODUCTS)
    inside, plane = (row < height) & (unit < WIDTH), tl.cast(height, tl.int64) * WIDTH
    if by_row is not None:
        tl.store(by_row + row * WIDTH + unit, dm, inside)
        tl.store(by_row + plane + row * WIDTH + unit, dv, inside)
    if by_unit is not None:
        tl.store(by_unit + unit * height + row, dm, inside)
        tl.store(by_unit + plane + unit * height + row, dv, inside)


@triton.jit(do_not_specialize=["depth", "count"])
def _factor_gradients(
    own_mean: tl.tensor, own_var: tl.tensor, other_mean: tl.tensor, other_var: tl.tensor, deltas: tl.tensor,
    out: tl.tensor, depth: tl.tensor, count: tl.tensor, stretch: tl.tensor, depth_stride: tl.tensor,
    own_stride: tl.tensor, INPUTS: tl.constexpr, OWN_IS_WEIGHT: tl.constexpr, PRODUCTS: tl.constexpr,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Own factor (count, INPUTS), other factor (depth, INPUTS). The weights' variances come as logarithms."""
    program, split, across = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.cdiv(INPUTS, LEFT)
    feature, own, other = program % across * LEFT, (program // across).to(tl.int64) * RIGHT, split * stretch
    padded_depth, padded_count = pad(depth), pad(count)
    length, width = tl.minimum(depth - other, stretch).to(tl.int32), tl.minimum(count - own, RIGHT).to(tl.int32)
    tl.assume(length > 0)  # a path around the loops would make ptxas run the tensor-core instructions one at a time
    corner, plane = other * INPUTS + feature, tl.cast(padded_depth, tl.int64) * padded_count
    deltas += other * depth_stride + own * own_stride

    through_var, by_var = tl.zeros((LEFT, RIGHT), tl.float32), tl.zeros((LEFT, RIGHT), tl.float32)
    for first in range(0, length, DEPTH):
        at, live = window(LEFT, DEPTH, 1, INPUTS, INPUTS - feature, length - first)
        staged, inside = window(DEPTH, RIGHT, depth_stride, own_stride, pad(length - first), pad(width))
        step = tl.cast(first, tl.int64)
        dv = tl.load(deltas + plane + step * depth_stride + staged, inside, 0.0)
        m = tl.load(other_mean + corner + step * INPUTS + at, live, 0.0)
        second_moment = m * m
        if other_var is not None:
            v = tl.load(other_var + corner + step * INPUTS + at, live, 0.0)
            if not OWN_IS_WEIGHT:
                v = variance(v, PRODUCTS)
            through_var = add_product(through_var, v, dv, PRODUCTS)
            second_moment += v
        if own_var is not None:
            by_var = add_product(by_var, second_moment, dv, PRODUCTS)

    # Finishing the variance's part first keeps two totals in registers, where three would spill.
    start, size = own * INPUTS + feature, tl.cast(count, tl.int64) * INPUTS
    cells, wanted = window(LEFT, RIGHT, 1, INPUTS, INPUTS - feature, width)
    out += split * size + start
    if own_var is not None:
        out += split * size
        if OWN_IS_WEIGHT:
            by_var *= variance(tl.load(own_var + start + cells, wanted, 0.0), PRODUCTS)
        tl.store(out + size + cells, by_var, wanted)

    by_mean = tl.zeros((LEFT, RIGHT), tl.float32)
    for first in range(0, length, DEPTH):
        at, live = window(LEFT, DEPTH, 1, INPUTS, INPUTS - feature, length - first)
        staged, inside = window(DEPTH, RIGHT, depth_stride, own_stride, pad(length - first), pad(width))
        step = tl.cast(first, tl.int64)
        m = tl.load(other_mean + corner + step * INPUTS + at, live, 0.0)
        by_mean = add_product(by_mean, m, tl.load(deltas + step * depth_stride + staged, inside, 0.0), PRODUCTS)
    if other_var is not None:
        by_mean += 2 * tl.load(own_mean + start + cells, wanted, 0.0) * through_var
    tl.store(out + cells, by_mean, wanted)


def backward(
    d_mean: Tensor, d_var: Tensor, before_mean: Tensor | None, before_var: Tensor | None, mean: Tensor,
    var: Tensor | None, weight: Tensor, log_var: Tensor, bias_log_var: Tensor | None, *,
    activation: Activation | None, outline: Outline | None, for_input: bool, for_weights: bool, products: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The stacked derivatives by the input, the weight and the bias; empty where unwanted. Operands are contiguous."""
    rows, units = d_mean.shape
    # Tensor cores want the summed dimension contiguous; plain multiply-adds want the other one.
    want_by_row, want_by_unit = (for_weights, for_input) if products == "ieee" else (for_input, for_weights)
    by_row = tiles.empty_staged(mean, 2, rows, units, products) if want_by_row else None
    by_unit = tiles.empty_staged(mean, 2, units, rows, products) if want_by_unit else None
    row_tiles = tiles.count(rows, _STAGE_ROWS)
    d_bias = mean.new_empty((row_tiles, 2, units)) if for_weights and bias_log_var is not None else None
    input_deltas, weight_deltas = (by_unit, by_row) if products == "ieee" else (by_row, by_unit)
    with torch.cuda.device_of(mean):
        _stage_deltas[(row_tiles * tiles.count(units, _STAGE_UNITS),)](
            d_mean, d_var, before_mean, before_var, bias_log_var, by_row, by_unit, d_bias, rows, tiles.padded(rows),
            units, tiles.padded(units), products, _STAGE_ROWS, _STAGE_UNITS, activation, outline, num_warps=8,
            **FUSING,
        )  # fmt: skip
        return (
            _gradients(mean, var, weight, log_var, input_deltas, False, products),
            _gradients(weight, log_var, mean, var, weight_deltas, True, products),
            mean.new_empty(0) if d_bias is None else d_bias.sum(0),
        )


def _gradients(
    own_mean: Tensor, own_var: Tensor | None, other_mean: Tensor, other_var: Tensor | None, deltas: Tensor | None,
    own_is_weight: bool, products: str,
) -> Tensor:  # fmt: skip
    """A long sum with few outputs is split among programs. The parts add in a fixed order, so runs repeat exactly."""
    if deltas is None:
        return own_mean.new_empty(0)
    (count, inputs), depth, gpu = own_mean.shape, other_mean.shape[0], tiles.card(own_mean.device)
    most_splits = max(depth // _LEAST_SPLIT, 1)
    tile = tiles.choose(inputs, count, most_splits, products, gpu)
    programs = tiles.count(inputs, tile.LEFT) * tiles.count(count, tile.RIGHT)
    resident = gpu.multiprocessors * 8 // tile.num_warps
    stretch = tiles.count(depth, tile.DEPTH * min(max(resident // programs, 1), most_splits)) * tile.DEPTH
    splits = tiles.count(depth, stretch)
    shape = (1 if own_var is None else 2, count, inputs)
    out = own_mean.new_empty(shape if splits == 1 else (splits, *shape))
    strides = (deltas.shape[2], 1) if products == "ieee" else (1, deltas.shape[2])
    _factor_gradients[(programs, splits)](
        own_mean, own_var, other_mean, other_var, deltas, out, depth, count, stretch, *strides,
        inputs, own_is_weight, products, **tile._asdict(), **FUSING,
    )  # fmt: skip
    return out if splits == 1 else out.sum(0)
