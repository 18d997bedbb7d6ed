"""The activations' moments and their derivatives, in float32. `ops/activations.py` defines and explains them.

The linear kernels call `moments` and `deltas`. The kernel here is for an activation that they cannot fuse.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels import activation as shared
from aebgpu.kernels.activation import Activation, Outline
from aebgpu.kernels.triton.moments import mills_ratio, rectify
from aebgpu.kernels.triton.tiles import FUSING

_BLOCK = 512
_TAYLOR_REACH = tl.constexpr(shared.TAYLOR_REACH)
_GELU_CUBIC = tl.constexpr(shared.GELU_CUBIC)
_GELU_GAIN = tl.constexpr(shared.GELU_GAIN)
_HERMITE = tl.constexpr(shared.HERMITE)
_HERMITE_NODES = tl.constexpr(len(shared.HERMITE))


@triton.constexpr_function
def _entry(table: tuple, row: int, column: int) -> float:
    return table[row][column]


@triton.jit
def _sigmoid(x: tl.tensor) -> tuple[tl.tensor, ...]:
    ratio = tl.exp(-tl.abs(x))
    large = 1 / (1 + ratio)
    small = ratio * large
    slope = large * small
    return tl.where(x > 0, large, small), slope, slope * tl.where(x > 0, small - large, large - small)


@triton.jit
def _pdf(z: tl.tensor) -> tl.tensor:
    return 0.3989422804014327 * tl.exp(-0.5 * z * z)


@triton.jit
def _curve(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, ...]:
    """f, f′ and f″."""
    if ACTIVATION.name == "gelu":
        slope = _pdf(x)
        small = slope * mills_ratio(tl.abs(x))
        value = tl.where(x > 0, 1 - small, small)
        bend = -x * slope
    elif ACTIVATION.name == "gelu_tanh":
        near = tl.minimum(tl.maximum(x, -20.0), 20.0)
        value, slope, bend = _sigmoid(near * _GELU_GAIN * (1 + near * near * _GELU_CUBIC))
        inner_slope = (1 + 3 * near * near * _GELU_CUBIC) * _GELU_GAIN
        bend = bend * inner_slope * inner_slope + slope * (6 * near * _GELU_GAIN * _GELU_CUBIC)
        slope *= inner_slope
    elif ACTIVATION.name == "tanh":
        value, slope, bend = _sigmoid(2 * x)
        value = 2 * value - 1
        slope *= 4
        bend *= 8
    else:
        value, slope, bend = _sigmoid(x)
    if ACTIVATION.name != "tanh" and ACTIVATION.name != "sigmoid":  # x times that gate
        bend = 2 * slope + x * bend
        slope = value + x * slope
        value *= x
    return value, slope, bend


@triton.jit
def _leaky(mean: tl.tensor, var: tl.tensor, LEAK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The six fields of `Activated`, as all the rules give them. Those left unused cost nothing."""
    out_mean, out_var, cdf, tail, density = rectify(mean, var)
    out = out_mean, out_var, cdf, 0.5 * density, 2 * out_mean * tail, cdf - out_mean * density
    if LEAK != 0:
        kink: tl.constexpr = 1 - LEAK
        cross: tl.constexpr = 2 * LEAK * kink
        out = (
            LEAK * mean + kink * out[0],
            (LEAK * LEAK + cross * cdf) * var + kink * kink * out[1],
            LEAK + kink * out[2],
            kink * out[3],
            cross * var * density + kink * kink * out[4],
            LEAK * LEAK + cross * (cdf - 0.5 * mean * density) + kink * kink * out[5],
        )
    return out


@triton.jit
def _hermite(mean: tl.tensor, std: tl.tensor, centre: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, ...]:
    shift = tl.zeros_like(mean)
    square = tl.zeros_like(mean)
    mean_by_mean = tl.zeros_like(mean)
    mean_by_std = tl.zeros_like(mean)
    square_by_mean = tl.zeros_like(mean)
    square_by_std = tl.zeros_like(mean)
    for node in tl.static_range(_HERMITE_NODES):
        value, slope, _ = _curve(mean + std * _entry(_HERMITE, node, 0), ACTIVATION)
        deviation = value - centre
        by_mean = slope * _entry(_HERMITE, node, 1)
        by_std = by_mean * _entry(_HERMITE, node, 0)
        shift += deviation * _entry(_HERMITE, node, 1)
        square += deviation * _entry(_HERMITE, node, 1) * deviation
        mean_by_mean += by_mean
        mean_by_std += by_std
        square_by_mean += by_mean * deviation
        square_by_std += by_std * deviation
    return (
        centre + shift,
        square - shift * shift,
        mean_by_mean,
        0.5 * mean_by_std / std,
        2 * (square_by_mean - shift * mean_by_mean),
        (square_by_std - shift * mean_by_std) / std,
    )


@triton.jit
def _step(mean: tl.tensor, var: tl.tensor, LOW: tl.constexpr, RISE: tl.constexpr) -> tuple[tl.tensor, ...]:
    _, _, cdf, tail, density = rectify(mean, var)
    by_mean = RISE * density
    by_var = -0.5 * by_mean * mean / var
    lean = RISE * (tail - cdf)
    return LOW + RISE * cdf, RISE * RISE * cdf * tail, by_mean, by_var, lean * by_mean, lean * by_var


@triton.jit
def _outlined(mean: tl.tensor, var: tl.tensor, OUTLINE: tl.constexpr) -> tuple[tl.tensor, ...]:
    inverse = tl.rsqrt(var)
    first = tl.zeros_like(mean)
    first_z = tl.zeros_like(mean)
    first_zz = tl.zeros_like(mean)
    second = tl.zeros_like(mean)
    second_z = tl.zeros_like(mean)
    second_zz = tl.zeros_like(mean)
    for node in tl.static_range(len(OUTLINE.nodes)):
        z = (_entry(OUTLINE.nodes, node, 0) - mean) * inverse
        pdf = _pdf(z)
        first += pdf * _entry(OUTLINE.nodes, node, 1)
        second += pdf * _entry(OUTLINE.nodes, node, 2)
        first_z += pdf * z * _entry(OUTLINE.nodes, node, 1)
        second_z += pdf * z * _entry(OUTLINE.nodes, node, 2)
        first_zz += pdf * z * z * _entry(OUTLINE.nodes, node, 1)
        second_zz += pdf * z * z * _entry(OUTLINE.nodes, node, 2)
    base = _step(mean, var, OUTLINE.low, OUTLINE.rise) if OUTLINE.gain == 0 else _leaky(mean, var, 0)
    excess = first * inverse
    out_mean = base[0] + excess
    first_by_var = 0.5 * (first_zz - first) * inverse / var
    second_by_var = 0.5 * (second_zz - second) * inverse / var
    return (
        out_mean,
        base[1] + second * inverse - excess * (base[0] + out_mean),
        base[2] + first_z / var,
        base[3] + first_by_var,
        base[4] - 2 * excess * base[2] + (second_z - 2 * out_mean * first_z) / var,
        base[5] - 2 * excess * base[3] + second_by_var - 2 * out_mean * first_by_var,
    )


@triton.jit
def _choose(condition: tl.tensor, yes: tl.tuple, no: tl.tuple) -> tuple[tl.tensor, ...]:
    return (
        tl.where(condition, yes[0], no[0]),
        tl.where(condition, yes[1], no[1]),
        tl.where(condition, yes[2], no[2]),
        tl.where(condition, yes[3], no[3]),
        tl.where(condition, yes[4], no[4]),
        tl.where(condition, yes[5], no[5]),
    )


@triton.jit
def _smooth(mean: tl.tensor, var: tl.tensor, ACTIVATION: tl.constexpr, OUTLINE: tl.constexpr) -> tuple[tl.tensor, ...]:
    std = tl.sqrt(var)
    is_tiny = std < (1 + tl.abs(mean)) * _TAYLOR_REACH
    is_wide = std > OUTLINE.wide_std
    value, slope, bend = _curve(mean, ACTIVATION)
    shift = 0.5 * var * bend
    narrow = _hermite(mean, tl.where(is_tiny, 1.0, std), value, ACTIVATION)
    square = slope * slope
    tiny = value + shift, var * (square + shift * bend), slope, 0.5 * bend, 4 * shift * slope, square + 2 * shift * bend
    out = _choose(is_tiny, tiny, narrow)
    if tl.max(is_wide.to(tl.int32)) > 0:  # a trained network seldom needs the costliest rule
        out = _choose(is_wide, _outlined(mean, tl.where(is_wide, var, 1.0), OUTLINE), out)
    return out[0], tl.where(out[1] < 0, 0.0, out[1]), out[2], out[3], out[4], out[5]  # tl.maximum would hide a NaN


@triton.jit
def _activated(
    mean: tl.tensor, var: tl.tensor, ACTIVATION: tl.constexpr, OUTLINE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    return _leaky(mean, var, ACTIVATION.leak) if OUTLINE is None else _smooth(mean, var, ACTIVATION, OUTLINE)


@triton.jit
def moments(mean: tl.tensor, var: tl.tensor, ACTIVATION: tl.constexpr, OUTLINE: tl.constexpr) -> tuple[tl.tensor, ...]:
    out = _activated(mean, var, ACTIVATION, OUTLINE)
    return out[0], out[1]


@triton.jit
def deltas(
    mean: tl.tensor, var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor, ACTIVATION: tl.constexpr,
    OUTLINE: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Turn derivatives by the moments after the activation into derivatives by those before it."""
    out = _activated(mean, var, ACTIVATION, OUTLINE)
    return d_mean * out[2] + d_var * out[4], d_mean * out[3] + d_var * out[5]


@triton.jit
def _activate(
    mean: tl.tensor, var: tl.tensor, d_mean: tl.tensor, d_var: tl.tensor, out_mean: tl.tensor, out_var: tl.tensor,
    size: tl.tensor, ACTIVATION: tl.constexpr, OUTLINE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < size
    m = tl.load(mean + at, live, 0.0)
    v = tl.load(var + at, live, 0.0)
    if d_mean is None:
        first, second = moments(m, v, ACTIVATION, OUTLINE)
    else:
        dm = tl.load(d_mean + at, live, 0.0)
        dv = tl.load(d_var + at, live, 0.0)
        first, second = deltas(m, v, dm, dv, ACTIVATION, OUTLINE)
    tl.store(out_mean + at, first, live)
    tl.store(out_var + at, second, live)


def activate(
    x: list[Tensor], deltas: list[Tensor], out: list[Tensor], activation: Activation, outline: Outline | None
) -> None:
    """Write the output's mean and variance, or, given the derivatives by those, the derivatives by the input's."""
    size = x[0].numel()
    with torch.cuda.device_of(x[0]):
        _activate[(triton.cdiv(size, _BLOCK),)](
            *x, *(deltas or (None, None)), *out, size, activation, outline, _BLOCK, **FUSING
        )
