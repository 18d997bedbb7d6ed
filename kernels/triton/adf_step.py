"""A step of ADF on fully connected layers, in three launches a layer and one more. `ops/layers/adf_step.py` defines it.

A weight's `gain` is its variance times its curvature Σ (g² − 2h): the share by which the batch raises its precision.
The bias is one more column of the weight, whose input is one. Sums add in a fixed order, so runs repeat exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels import adf_step as shared
from aebgpu.kernels.adf_step import Noise, Posterior, Rows
from aebgpu.kernels.triton import tiles
from aebgpu.kernels.triton.tiles import FUSING, add_product, rounded, variance

_TILE = tl.constexpr(32)
_BLOCK = tl.constexpr(256)
_AGREEMENT = tl.constexpr(shared.AGREEMENT)
_NOT_SUMMED = tl.constexpr(shared.NOT_SUMMED)
_NOT_FINITE = tl.constexpr(shared.NOT_FINITE)
_NOT_THE_ROWS = tl.constexpr(shared.NOT_THE_ROWS)
_ROWS = tl.constexpr(shared.ROWS)
_LEFT_OUT = tl.constexpr(-1.0)  # in place of the share


@triton.jit
def _span(tile: tl.tensor) -> tl.tensor:
    return tile.to(tl.int64) * _TILE + tl.arange(0, _TILE)


@triton.jit
def _read(weight: tl.tensor, bias: tl.tensor, unit: tl.tensor, column: tl.tensor, shape: tl.tuple) -> tl.tensor:
    units, inputs = shape
    values = tl.load(weight + unit * inputs + column, (unit < units) & (column < inputs), 0.0)
    if bias is not None:
        values += tl.load(bias + unit + 0 * column, (unit < units) & (column == inputs), 0.0)
    return values


@triton.jit
def _inputs(
    mean: tl.tensor, var: tl.tensor, row: tl.tensor, column: tl.tensor, rows: tl.tensor, inputs: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    live = (row < rows) & (column < inputs)
    m = tl.where(column == inputs, 1.0, tl.load(mean + row * inputs + column, live, 0.0))
    return m, tl.zeros_like(m) if var is None else tl.load(var + row * inputs + column, live, 0.0)


@triton.jit(do_not_specialize=["rows"])
def _propose(
    weight: tl.tensor, log_var: tl.tensor, d_weight: tl.tensor, d_log_var: tl.tensor,
    bias_log_var: tl.tensor, d_bias: tl.tensor, d_bias_log_var: tl.tensor,
    mean: tl.tensor, var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor,
    steps: tl.tensor, gains: tl.tensor, claims: tl.tensor, rows: tl.tensor, units: tl.tensor, inputs: tl.tensor,
    PRODUCTS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's full steps and gains, and its claim: Σ g · step, which is NaN if a gain is not finite."""
    across = tl.cdiv(inputs + 1, _TILE)
    unit = _span(tl.program_id(0) // across)[:, None]
    column = _span(tl.program_id(0) % across)[None, :]
    squares = tl.zeros((_TILE, _TILE), tl.float32)
    cross = tl.zeros((_TILE, _TILE), tl.float32)
    var_squares = tl.zeros((_TILE, _TILE), tl.float32)
    for first in range(0, rows, _TILE):
        row = first + tl.arange(0, _TILE).to(tl.int64)
        live = (unit < units) & (row[None, :] < rows)
        dm = tl.load(d_mean + row[None, :] * units + unit, live, 0.0)
        m, v = _inputs(mean, var, row[:, None], column, rows, inputs)
        squares = add_product(squares, dm * dm, rounded(m * m, PRODUCTS), PRODUCTS)
        if var is not None:
            dv = tl.load(d_var + row[None, :] * units + unit, live, 0.0)
            cross = add_product(cross, dm * dv, rounded(m * v, PRODUCTS), PRODUCTS)
            var_squares = add_product(var_squares, dv * dv, rounded(v * v, PRODUCTS), PRODUCTS)

    shape = units, inputs
    own_mean = _read(weight, None, unit, column, shape)
    own_var = variance(_read(log_var, bias_log_var, unit, column, shape), "ieee")
    slope = -_read(d_weight, d_bias, unit, column, shape)
    squares += 4 * own_mean * (cross + own_mean * var_squares)
    gain = own_var * squares + 2 * _read(d_log_var, d_bias_log_var, unit, column, shape)
    step = own_var * slope / tl.maximum(1 + gain, 0.5)
    inside = (unit < units) & (column <= inputs)
    tl.store(steps + unit * (inputs + 1) + column, step, inside)
    tl.store(gains + unit * (inputs + 1) + column, gain, inside)
    tl.store(claims + tl.program_id(0), tl.sum(tl.where(_is_finite(gain), slope * step, float("nan"))))


@triton.jit(do_not_specialize=["rows"])
def _slopes_along(
    weight: tl.tensor, steps: tl.tensor, mean: tl.tensor, var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor,
    along: tl.tensor, rows: tl.tensor, units: tl.tensor, inputs: tl.tensor, PRODUCTS: tl.constexpr,
) -> None:  # fmt: skip
    """What a tile of the inputs adds to g · step, for a tile of the rows."""
    across = tl.cdiv(inputs + 1, _TILE)
    own_rows = _span(tl.program_id(0) // across)
    part = tl.program_id(0) % across
    row = own_rows[:, None]
    column = _span(part)[None, :]
    by_mean = tl.zeros((_TILE, _TILE), tl.float32)
    by_var = tl.zeros((_TILE, _TILE), tl.float32)
    for first in range(0, units, _TILE):
        unit = first + tl.arange(0, _TILE).to(tl.int64)
        live = (row < rows) & (unit[None, :] < units)
        at = row * units + unit[None, :]
        step = _read(steps, None, unit[:, None], column, (units, inputs + 1))
        by_mean = add_product(by_mean, tl.load(d_mean + at, live, 0.0), rounded(step, PRODUCTS), PRODUCTS)
        if var is not None:
            step *= 2 * _read(weight, None, unit[:, None], column, (units, inputs))
            by_var = add_product(by_var, tl.load(d_var + at, live, 0.0), rounded(step, PRODUCTS), PRODUCTS)
    m, v = _inputs(mean, var, row, column, rows, inputs)
    tl.store(along + part.to(tl.int64) * rows + own_rows, -tl.sum(m * by_mean + v * by_var, 1), own_rows < rows)


@triton.jit
def _is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def _sum_of(values: tl.tensor, size: tl.tensor) -> tl.tensor:
    total = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, size, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        total += tl.load(values + at, at < size, 0.0)
    return tl.sum(total)


@triton.jit
def _stiffness(
    out_var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor, row: tl.tensor, rows: tl.tensor, outputs: tl.tensor
) -> tl.tensor:
    curvature = tl.zeros((_BLOCK,), tl.float32)
    square = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, outputs, 8):
        output = first + tl.arange(0, 8)[None, :]
        at = row[:, None] * outputs + output
        live = (row[:, None] < rows) & (output < outputs)
        var = tl.load(out_var + at, live, 0.0)
        dm = tl.load(d_mean + at, live, 0.0)
        curvature += tl.sum(var * tl.maximum(dm * dm + 2 * tl.load(d_var + at, live, 0.0), 0.0), 1)
        square += tl.sum(var * dm * dm, 1)
    return tl.maximum(curvature / tl.maximum(square, 1e-20), 1.0)


@triton.jit(do_not_specialize=["rows", "parts", "claim_count", "targets"])
def _judge(
    along: tl.tensor, claims: tl.tensor, out_var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor, d_log_z: tl.tensor,
    a: tl.tensor, log_noise_var: tl.tensor, d_log_noise: tl.tensor, targets: tl.tensor, levels: tl.tensor,
    share: tl.tensor, tally: tl.tensor, rows: tl.tensor, outputs: tl.tensor, parts: tl.tensor, claim_count: tl.tensor,
) -> None:  # fmt: skip
    """One program decides on the share of the step that is taken, counts the step, and updates the noise."""
    rises = tl.zeros((_BLOCK,), tl.float32)
    bends = tl.zeros((_BLOCK,), tl.float32)
    scales = tl.zeros((_BLOCK,), tl.float32)
    unsummed = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, rows, _BLOCK):
        row = first + tl.arange(0, _BLOCK).to(tl.int64)
        slope = tl.zeros((_BLOCK,), tl.float32)
        for part in range(parts):
            slope += tl.load(along + tl.cast(part, tl.int64) * rows + row, row < rows, 0.0)
        rises += slope
        bends += _stiffness(out_var, d_mean, d_var, row, rows, outputs) * slope * slope
        scales += tl.abs(slope)
        if d_log_z is not None:
            weight = tl.load(d_log_z + row, row < rows, -1.0)
            unsummed += tl.where(_is_finite(weight), tl.abs(weight + 1), 0.0)
    rise = tl.sum(rises)
    bend = tl.sum(bends)
    claimed = _sum_of(claims, claim_count)
    everything = claimed + bend
    if a is not None:
        everything += _sum_of(d_log_noise, levels)

    is_summed = tl.sum(unsummed) == 0
    is_finite = _is_finite(everything)
    is_sound = is_summed & is_finite & (tl.abs(claimed - rise) <= tl.sum(scales) * _AGREEMENT + 1e-9)
    damping = tl.where(bend > tl.maximum(rise, 0.0), tl.maximum(rise / tl.maximum(bend, 1e-37), 0.0), 1.0)
    tl.store(share, tl.where(is_sound, damping, _LEFT_OUT))
    counter = tl.where(
        is_sound, _ROWS, tl.where(is_summed, tl.where(is_finite, _NOT_THE_ROWS, _NOT_FINITE), _NOT_SUMMED)
    )
    tl.atomic_add(tally + counter, tl.where(is_sound, rows, 1).to(tl.int64))

    if a is not None:
        for first in range(0, tl.where(is_sound, levels, 0), _BLOCK):
            at = first + tl.arange(0, _BLOCK)
            live = at < levels
            shape = tl.load(a + at, live, 2.0)
            evidence = tl.maximum(0.5 * targets - tl.load(d_log_noise + at, live, 0.0), 0.0)
            change = tl.log((shape - 1 + evidence) / (shape - 1 + 0.5 * targets))
            level = tl.load(log_noise_var + at, live, 0.0)
            tl.debug_barrier()  # several threads may hold one element, and each must read it before any writes
            tl.store(log_noise_var + at, level + change, live)
            tl.store(a + at, shape + 0.5 * targets, live)


@triton.jit
def _add(
    weight: tl.tensor, bias: tl.tensor, unit: tl.tensor, column: tl.tensor, shape: tl.tuple, change: tl.tensor
) -> None:
    units, inputs = shape
    updated = _read(weight, bias, unit, column, shape) + change
    tl.store(weight + unit * inputs + column, updated, (unit < units) & (column < inputs))
    if bias is not None:
        tl.store(bias + unit + 0 * column, updated, (unit < units) & (column == inputs))


@triton.jit
def _absorb(
    weight: tl.tensor, log_var: tl.tensor, bias: tl.tensor, bias_log_var: tl.tensor, steps: tl.tensor, gains: tl.tensor,
    share: tl.tensor, units: tl.tensor, inputs: tl.tensor,
) -> None:  # fmt: skip
    taken = tl.load(share)
    if taken != _LEFT_OUT:
        across = tl.cdiv(inputs + 1, _TILE)
        unit = _span(tl.program_id(0) // across)[:, None]
        column = _span(tl.program_id(0) % across)[None, :]
        step = _read(steps, None, unit, column, (units, inputs + 1))
        gain = _read(gains, None, unit, column, (units, inputs + 1))
        _add(weight, bias, unit, column, (units, inputs), taken * step)
        _add(log_var, bias_log_var, unit, column, (units, inputs), -tl.log(tl.maximum(1 + taken * gain, 0.5)))


def step(
    layers: list[tuple[list[Posterior], Rows]], last: Rows, d_log_z: Tensor | None, noise: Noise | None, tally: Tensor,
    products: str,
) -> None:  # fmt: skip
    """Every tensor is contiguous."""
    like = last.d_mean
    rows, outputs = like.shape
    shapes = [posteriors[0].mean.shape for posteriors, _ in layers]
    parts = [tiles.count(inputs + 1, _TILE.value) for _, inputs in shapes]
    programs = [tiles.count(units, _TILE.value) * across for (units, _), across in zip(shapes, parts, strict=True)]
    along = like.new_empty((sum(parts), rows))
    claims = like.new_empty(sum(programs))
    share = like.new_empty(())
    updates = []
    with torch.cuda.device_of(like):
        for ((weight, *bias), seen), layer_along, layer_claims in zip(
            layers, along.split(parts), claims.split(programs), strict=True
        ):
            units, inputs = weight.mean.shape
            biases = bias[0] if bias else (None,) * 4
            steps, gains = like.new_empty((2, units, inputs + 1))
            moments = seen.mean, seen.var, seen.d_mean, seen.d_var
            sizes = rows, units, inputs, products
            _propose[layer_claims.shape](*weight, *biases[1:], *moments, steps, gains, layer_claims, *sizes, **FUSING)
            grid = (tiles.count(rows, _TILE.value) * len(layer_along),)
            _slopes_along[grid](weight.mean, steps, *moments, layer_along, *sizes, num_warps=8, **FUSING)
            updates.append((*weight[:2], *biases[:2], steps, gains, share, units, inputs))
        noises = (*noise, len(noise.a)) if noise else (None, None, None, 0, 0)
        _judge[(1,)](
            along,
            claims,
            *last[2:],
            d_log_z,
            *noises,
            share,
            tally,
            rows,
            outputs,
            len(along),
            len(claims),
            num_warps=8,
            **FUSING,
        )
        for count, update in zip(programs, updates, strict=True):
            _absorb[(count,)](*update, **FUSING)
