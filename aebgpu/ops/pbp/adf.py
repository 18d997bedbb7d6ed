"""Assumed density filtering: how Gaussian weights and Gamma precisions absorb rows.

For a weight with mean m and variance v, and one row's evidence Z, g = ∂log Z/∂m and h = ∂log Z/∂v.
`slope` is g and `curvature` is g² − 2h, each summed over the rows of a batch.
"""

import torch
from torch import Tensor

_LEAST_MEMORY = 400  # rows' worth of precision that forgetting leaves


def absorb_row(mean: Tensor, var: Tensor, slope: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The published update, and which weights it skipped because their variance would not stay positive."""
    updated = var - var * var * curvature
    valid = updated > 0
    return torch.where(valid, mean + var * slope, mean), torch.where(valid, updated, var), ~valid


def batch_var(var: Tensor, curvature: Tensor) -> Tensor:
    """The variance after a batch: precisions add, and a variance at most doubles."""
    return var / (1 + var * curvature).clamp(min=0.5)


def batch_step(var: Tensor, slope: Tensor, curvature: Tensor) -> Tensor:
    """Where a batch would move each mean if no other weight moved."""
    return batch_var(var, curvature) * slope


def stiffness(out_var: Tensor, d_mean: Tensor, d_var: Tensor) -> Tensor:
    """Each row's curvature of log Z over its squared slope, from the derivatives by its outputs (last axis).

    It is at least one, so that a row that is confidently wrong, and so has no curvature, still limits the step.
    """
    squares = d_mean.square()
    curvature = (out_var * (squares - 2 * d_var).clamp(min=0)).sum(-1)
    return (curvature / (out_var * squares).sum(-1).clamp(min=1e-20)).clamp(min=1)


def damping(rise: Tensor, bend: Tensor) -> Tensor:
    """The share of `batch_step` that does not overshoot, since the weights all move at once.

    With s the derivative of one row's log Z along the step, `rise` is Σ s and `bend` is Σ stiffness s².
    Their ratio bend / rise is the step's gain; at a gain of one the step lands on the batch's optimum.
    """
    return torch.where(bend > rise.clamp(min=0), (rise / bend).clamp(min=0), 1)


def absorb_batch(mean: Tensor, var: Tensor, slope: Tensor, curvature: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The minibatch update, counting each row `share` times."""
    return mean + share * batch_step(var, slope, curvature), batch_var(var, share * curvature)


def absorb_precision(a: Tensor, b: Tensor, var: Tensor, error: Tensor, guarded: bool = True) -> tuple[Tensor, Tensor]:
    """Match the moments of a Gamma(a, b) precision after seeing `error` ~ N(0, var + 1 / precision).

    This is the published update, arranged so that nothing cancels when `a` is in the millions. Two guards, idle on
    ordinary rows, let one outlier multiply `b` by about e at most and keep `a` from falling below two.
    The published refinement of the prior does without them: it passes through such states on ordinary data.
    """
    t0, t1, t2 = var + b / (a - 1), var + b / a, var + b / (a + 1)
    h1, h2 = b / (a * (a - 1)), b / (a * (a + 1))
    bow = 2 * h1 / (a + 1) * t1
    surprise = (0.5 * error * error * h1 / (t0 * t1)).clamp(max=1 if guarded else 30)
    first = 0.5 * torch.log1p(h1 / t1) - surprise  # log Z1/Z0
    second = 0.5 * torch.log1p((h1 * h2 - bow) / (t0 * t2)) - surprise * (2 * h2 - bow / h1) / t2  # log Z0 Z2/Z1²
    excess = (a + 1) * torch.expm1(second)
    shrink = 1 + (torch.minimum(excess, (a / 2 - 1).clamp(min=0)) if guarded else excess)
    return a / shrink, b * torch.exp(-first) / shrink


def absorb_log_noise(a: Tensor, b: Tensor, count: Tensor, d_log_noise: Tensor) -> tuple[Tensor, Tensor]:
    """The noise update for batches and weighted rows: each row adds 1/2 to `a` and half its expected squared noise
    to `b`. `d_log_noise` is Σ ∂log Z/∂log(noise variance) over `count` rows.
    """
    return a + count / 2, b + b / (a - 1) * (count / 2 + d_log_noise).clamp(min=0)


def forget(var: Tensor, prior_precision: Tensor | float, retention: Tensor | float) -> Tensor:
    """The variance once only `retention` of the learnt precision is left: 1/v ← 1/v₀ + retention (1/v − 1/v₀)."""
    learnt = var.reciprocal() - prior_precision
    return (learnt * retention + prior_precision).reciprocal()


def weight_retention(retention: float, rows: float) -> float:
    """The weights' retention between epochs of so many rows. It is higher on a small set, so that they settle."""
    return max(retention, _LEAST_MEMORY / (_LEAST_MEMORY + rows))
