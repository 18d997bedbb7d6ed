"""The moments of f(x) for x ~ N(m, s²), and their derivatives: the definitions of the activations' kernels.

The ReLU, leaky or not, has a closed form. A smooth f has none, and takes one of three rules, by s:

    tiny     its Taylor series, since differences of f would be lost to rounding
    narrow   Gauss-Hermite quadrature, with nodes that follow the Gaussian
    wide     the closed form of its outline, a ramp or a step, plus quadrature of the rest at fixed nodes near zero

A smooth activation is thus one function here, and one in each kernel language, that gives f, f′ and f″ at a point.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from aebgpu.kernels.activation import GELU_CUBIC, GELU_GAIN, HERMITE, TAYLOR_REACH, Activation, Outline
from aebgpu.ops import moments

Curve = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
"""From x to f(x), f′(x) and f″(x)."""

_NODES_A_SIDE = 12


class Activated(NamedTuple):
    """The output's moments, and their derivatives by the input's."""

    mean: Tensor
    var: Tensor
    mean_by_mean: Tensor
    mean_by_var: Tensor
    var_by_mean: Tensor
    var_by_var: Tensor


def activate(mean: Tensor, var: Tensor, activation: Activation) -> Activated:
    if activation.name == "relu":
        return _leaky(mean, var, activation.leak)
    curve = CURVES[activation.name]
    outline = OUTLINES[activation.name]
    std = var.sqrt()
    reach = TAYLOR_REACH * (torch.finfo(mean.dtype).eps / torch.finfo(torch.float32).eps) ** (1 / 3)
    is_tiny = std < reach * (1 + mean.abs())
    is_wide = std > outline.wide_std
    rules = zip(
        _taylor(mean, var, curve),
        _hermite(mean, std.clamp(min=reach), curve),
        _outlined(mean, var.clamp(min=outline.wide_std**2), outline),
        strict=True,
    )
    return Activated(*(wide.where(is_wide, tiny.where(is_tiny, narrow)) for tiny, narrow, wide in rules))


def _sigmoid(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    value = x.sigmoid()
    rest = (-x).sigmoid()
    slope = value * rest
    return value, slope, slope * (rest - value)


def _tanh(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    _, slope, bend = _sigmoid(2 * x)
    return x.tanh(), 4 * slope, 8 * bend


def _gated(x: Tensor, gate: Tensor, slope: Tensor, bend: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x times a gate with this slope and bend."""
    return x * gate, gate + x * slope, 2 * slope + x * bend


def _silu(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _gated(x, *_sigmoid(x))


def _gelu(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    pdf = _pdf(x)
    return _gated(x, torch.erfc(-math.sqrt(0.5) * x) / 2, pdf, -x * pdf)


def _gelu_tanh(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    near = x.clamp(-20, 20)  # the gate is flat beyond, and the powers would overflow
    gate, slope, bend = _sigmoid(GELU_GAIN * near * (1 + GELU_CUBIC * near * near))
    inner_slope = GELU_GAIN * (1 + 3 * GELU_CUBIC * near * near)
    inner_bend = 6 * GELU_GAIN * GELU_CUBIC * near
    return _gated(x, gate, slope * inner_slope, bend * inner_slope.square() + slope * inner_bend)


def _pdf(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)


def _leaky(mean: Tensor, var: Tensor, leak: float) -> Activated:
    """f(x) = leak x + (1 − leak) max(x, 0), whose two terms have the covariance v Φ(m/s)."""
    out = moments.rectify(mean, var)
    ramp = _ramp(out)
    if leak == 0:
        return ramp
    kink = 1 - leak
    cross = 2 * leak * kink
    return Activated(
        leak * mean + kink * ramp.mean,
        (leak**2 + cross * out.cdf) * var + kink**2 * ramp.var,
        leak + kink * ramp.mean_by_mean,
        kink * ramp.mean_by_var,
        cross * var * out.density + kink**2 * ramp.var_by_mean,
        leak**2 + cross * (out.cdf - mean * out.density / 2) + kink**2 * ramp.var_by_var,
    )


def _ramp(out: moments.Rectified) -> Activated:
    density = out.density
    return Activated(out.mean, out.var, out.cdf, density / 2, 2 * out.mean * out.tail, out.cdf - out.mean * density)


def _taylor(mean: Tensor, var: Tensor, curve: Curve) -> Activated:
    value, slope, bend = curve(mean)
    shift = var * bend / 2
    return Activated(
        value + shift,
        var * (slope.square() + shift * bend),
        slope,
        bend / 2,
        4 * shift * slope,
        slope.square() + 2 * shift * bend,
    )


def _hermite(mean: Tensor, std: Tensor, curve: Curve) -> Activated:
    """Sums of the deviations from f(m), which do not cancel as those of f would."""
    z, weight = mean.new_tensor(HERMITE).unbind(1)
    centre = curve(mean)[0]
    value, slope, _ = curve(mean[..., None] + std[..., None] * z)
    deviation = value - centre[..., None]
    shift = (weight * deviation).sum(-1)
    deviation = deviation - shift[..., None]
    by_mean = weight * slope
    by_var = by_mean * z / (2 * std[..., None])
    return Activated(
        centre + shift,
        (weight * deviation.square()).sum(-1),
        by_mean.sum(-1),
        by_var.sum(-1),
        2 * (deviation * by_mean).sum(-1),
        2 * (deviation * by_var).sum(-1),
    )


def _outlined(mean: Tensor, var: Tensor, outline: Outline) -> Activated:
    """With R₁ = E[f − b] and R₂ = E[f² − b²]: mean = E b + R₁, and var = Var b + R₂ − R₁ (2 E b + R₁)."""
    out = moments.rectify(mean, var)
    base = _ramp(out) if outline.gain else _step(mean, var, out, outline)
    x, first, second = mean.new_tensor(outline.nodes).unbind(1)
    std = out.std[..., None]
    z = ((x - mean[..., None]) / std).clamp(-40, 40)
    density = _pdf(z) / std
    excess = (first * density).sum(-1)
    out_mean = base.mean + excess
    on_var = second - 2 * out_mean[..., None] * first
    by_mean = density * z / std
    by_var = density * (z * z - 1) / (2 * var[..., None])
    return Activated(
        out_mean,
        (base.var + (second * density).sum(-1) - excess * (base.mean + out_mean)).clamp(min=0),
        base.mean_by_mean + (first * by_mean).sum(-1),
        base.mean_by_var + (first * by_var).sum(-1),
        base.var_by_mean - 2 * excess * base.mean_by_mean + (on_var * by_mean).sum(-1),
        base.var_by_var - 2 * excess * base.mean_by_var + (on_var * by_var).sum(-1),
    )


def _step(mean: Tensor, var: Tensor, out: moments.Rectified, outline: Outline) -> Activated:
    by_mean = outline.rise * out.density
    by_var = -by_mean * mean / (2 * var)
    lean = outline.rise * (out.tail - out.cdf)
    out_var = outline.rise**2 * out.cdf * out.tail
    return Activated(outline.low + outline.rise * out.cdf, out_var, by_mean, by_var, lean * by_mean, lean * by_var)


def _outline(curve: Curve, *, wide_std: float, reach: float, low: float = 0, rise: float = 0) -> Outline:
    """The outline is a step if it has a `rise`, and else a ramp. Beyond ±`reach`, f is within 1e-6 of it."""
    gain = 0 if rise else 1
    points, weights = (torch.from_numpy(array) * reach / 2 for array in leggauss(_NODES_A_SIDE))
    x = torch.cat([points - reach / 2, points + reach / 2])
    value = curve(x)[0]
    base = low + rise * (x > 0) + gain * x.relu()
    first = weights.repeat(2) * (value - base)
    nodes = torch.stack([x, first, first * (value + base)], 1)
    return Outline(float(low), float(rise), float(gain), wide_std, tuple(map(tuple, nodes.tolist())))


CURVES: dict[str, Curve] = {"gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": _silu, "tanh": _tanh, "sigmoid": _sigmoid}
OUTLINES = {
    "gelu": _outline(_gelu, wide_std=0.6, reach=5.5),
    "gelu_tanh": _outline(_gelu_tanh, wide_std=0.6, reach=5.5),
    "silu": _outline(_silu, wide_std=1.3, reach=17),
    "tanh": _outline(_tanh, wide_std=0.65, reach=8.5, low=-1, rise=2),
    "sigmoid": _outline(_sigmoid, wide_std=1.3, reach=17, rise=1),
}
