"""Means and variances through a linear map and a ReLU: the definitions that every kernel is checked against."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_FAR_TAIL = 40.0  # standard deviations at which the density is zero even in float64


class Rectified(NamedTuple):
    """The moments of max(a, 0) for a ~ N(m, v), and what their derivatives need."""

    mean: Tensor
    var: Tensor
    cdf: Tensor
    """P(a > 0)."""
    tail: Tensor
    """P(a < 0), without the cancellation of 1 - cdf."""
    density: Tensor
    """The density of a at zero."""


def rectify(mean: Tensor, var: Tensor) -> Rectified:
    """With s = √v, α = m/s, t = |α| and r = φ(t) − t Φ(−t): mean = max(m, 0) + s r, var = v (Φ(α) − r (t + r)).

    At v = 0 this is the ordinary ReLU. Differentiate with `rectify_backward`: autograd is wrong at m = 0.
    """
    std = var.sqrt()
    t = (mean.abs() / std).nan_to_num(_FAR_TAIL).clamp(max=_FAR_TAIL)
    pdf = torch.exp(-0.5 * t * t) / math.sqrt(2 * math.pi)
    small = 0.5 * torch.erfc(t / math.sqrt(2))
    excess = (pdf - t * small).clamp(min=0)
    positive = mean.sign().clamp(min=0)  # a CPU multiplies by this much faster than it runs `torch.where`
    signed = (1 - 2 * positive) * small
    cdf, tail = positive + signed, (1 - positive) - signed
    return Rectified(
        mean=mean.clamp(min=0) + std * excess,
        var=var * (cdf - excess * (t + excess)).clamp(min=0),
        cdf=cdf,
        tail=tail,
        density=pdf / std.clamp(min=torch.finfo(std.dtype).tiny),
    )


def rectify_backward(out: Rectified, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
    """Turn derivatives by the moments after the ReLU into derivatives by those before it."""
    return (
        d_mean * out.cdf + d_var * 2 * out.mean * out.tail,
        d_mean * 0.5 * out.density + d_var * (out.cdf - out.mean * out.density),
    )


def linear(mean: Tensor, var: Tensor | None, weight_mean: Tensor, weight_var: Tensor) -> tuple[Tensor, Tensor]:
    """M m and V (m² + v) + M² v, for inputs (..., rows, in) and independent weights (..., out, in)."""
    out_mean = mean @ weight_mean.mT
    if var is None:
        return out_mean, mean.square() @ weight_var.mT
    return out_mean, (mean.square() + var) @ weight_var.mT + var @ weight_mean.square().mT


def linear_backward(
    mean: Tensor, weight_mean: Tensor, weight_var: Tensor, d_mean: Tensor, d_var: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta recursion: derivatives by the input's moments, from those by the output's."""
    through_var = d_var @ weight_var
    return d_mean @ weight_mean + 2 * mean * through_var, d_var @ weight_mean.square() + through_var


def linear_weight_backward(
    mean: Tensor, var: Tensor | None, weight_mean: Tensor, d_mean: Tensor, d_var: Tensor
) -> tuple[Tensor, Tensor]:
    """Derivatives by the weights' means and variances, summed over rows."""
    if var is None:
        return d_mean.mT @ mean, d_var.mT @ mean.square()
    return linear_backward(weight_mean, mean, var, d_mean.mT, d_var.mT)  # the product is symmetric in its factors
