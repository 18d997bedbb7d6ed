"""Means and variances through a linear map and a ReLU: the definitions that every kernel is checked against."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_FAR_TAIL = 40.0  # standard deviations at which the density is zero even in float64


class Rectified(NamedTuple):
    """The moments of max(a, 0) for a ~ N(m, v), and the terms of their derivatives.

    With s = √v, α = m/s, t = |α| and r = φ(t) − t Φ(−t): mean = max(m, 0) + s r, var = v (Φ(α) − r (t + r)).
    The properties are worked out when they are read, since no pass needs them all.
    """

    mean: Tensor
    cdf: Tensor
    """P(a > 0)."""
    input_var: Tensor
    std: Tensor
    t: Tensor
    pdf: Tensor
    excess: Tensor
    small: Tensor
    """Φ(−t)."""
    positive: Tensor
    """One where m > 0, and zero elsewhere. A CPU does sums with it much faster than it runs `torch.where`."""

    @property
    def var(self) -> Tensor:
        return torch.addcmul(self.cdf, self.excess, self.t + self.excess, value=-1).clamp_(min=0).mul_(self.input_var)

    @property
    def tail(self) -> Tensor:
        """P(a < 0), without the cancellation of 1 - cdf."""
        return (self.positive - 1).add_(self.small).abs_()

    @property
    def density(self) -> Tensor:
        """The density of a at zero."""
        return self.pdf / self.std.clamp(min=torch.finfo(self.std.dtype).tiny)


def rectify(mean: Tensor, var: Tensor) -> Rectified:
    """At v = 0 this is the ordinary ReLU. Differentiate with `rectify_backward`: autograd is wrong at m = 0."""
    std = var.sqrt()
    t = mean.abs().div_(std).nan_to_num_(_FAR_TAIL)
    pdf = (t * -0.5).mul_(t).sub_(math.log(2 * math.pi) / 2).exp_()
    small = (t * math.sqrt(0.5)).erfc_().mul_(0.5)
    excess = torch.addcmul(pdf, t, small, value=-1).clamp_(min=0)
    positive = mean.sign().clamp_(min=0)
    cdf = (positive - small).abs_()
    return Rectified(mean.clamp(min=0).addcmul_(std, excess), cdf, var, std, t, pdf, excess, small, positive)


def rectify_backward(out: Rectified, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
    """Turn derivatives by the moments after the ReLU into derivatives by those before it.

    By the mean: δm cdf + 2 δv mean tail. By the variance: δv cdf + (δm − 2 δv mean) density / 2.
    """
    through_mean = d_var * out.mean
    return (
        (d_mean * out.cdf).addcmul_(through_mean, out.tail, value=2),
        (d_var * out.cdf).addcmul_(d_mean.sub(through_mean, alpha=2), out.density, value=0.5),
    )


def linear(mean: Tensor, var: Tensor | None, weight_mean: Tensor, weight_var: Tensor) -> tuple[Tensor, Tensor]:
    """M m and V (m² + v) + M² v, for inputs (..., rows, in) and independent weights (..., out, in)."""
    out_mean = mean @ weight_mean.mT
    if var is None:
        return out_mean, (mean * mean) @ weight_var.mT
    return out_mean, (torch.addcmul(var, mean, mean) @ weight_var.mT).add_(var @ (weight_mean * weight_mean).mT)


def linear_backward(
    mean: Tensor, weight_mean: Tensor, weight_var: Tensor, d_mean: Tensor, d_var: Tensor
) -> tuple[Tensor, Tensor]:
    """The delta recursion: derivatives by the input's moments, from those by the output's."""
    through_var = d_var @ weight_var
    return (
        (d_mean @ weight_mean).addcmul_(mean, through_var, value=2),
        (d_var @ (weight_mean * weight_mean)).add_(through_var),
    )


def linear_weight_backward(
    mean: Tensor, var: Tensor | None, weight_mean: Tensor, d_mean: Tensor, d_var: Tensor
) -> tuple[Tensor, Tensor]:
    """Derivatives by the weights' means and variances, summed over rows."""
    if var is None:
        return d_mean.mT @ mean, d_var.mT @ mean.square()
    return linear_backward(weight_mean, mean, var, d_mean.mT, d_var.mT)  # the product is symmetric in its factors
