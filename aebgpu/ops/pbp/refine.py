"""Expectation propagation on the prior's factors, weight by weight."""

import torch
from torch import Tensor

from aebgpu.ops import backend, trials
from aebgpu.ops.operation import Operation
from aebgpu.ops.pbp import adf


def refine(mean: Tensor, var: Tensor, prior: Tensor, factors: Tensor, least_precision: float = 0.0) -> None:
    """Refine, in place, networks with weights (networks, weights) and a Gamma `prior` (networks, 2) on their precision.

    `factors` (networks, 3, weights) holds each weight's share of its own precision, and of the Gamma's a and b.
    The Gaussian factors keep mean zero and at least `least_precision`. `prior` and `factors` are float64.
    """
    backend.implementation(OPERATION, definition, mean)(mean, var, prior, factors, least_precision)


def definition(mean: Tensor, var: Tensor, prior: Tensor, factors: Tensor, least_precision: float) -> None:
    for i in range(mean.shape[1]):
        pull, precision = mean[:, i] / var[:, i].double(), 1 / var[:, i].double() - factors[:, 0, i]
        cavity = prior - factors[:, 1:, i]
        a, b = cavity.unbind(-1)
        valid = (precision > 1e-6) & (a > 1) & (b > 0)
        updated = adf.absorb_precision(a, b, 1 / precision, pull / precision, guarded=False)
        prior[valid] = torch.stack(updated, -1)[valid]
        factors[valid, :, i] = torch.column_stack([((a - 1) / b).clamp(min=least_precision), prior - cavity])[valid]
        precision = precision + factors[:, 0, i]
        mean[valid, i], var[valid, i] = (pull / precision)[valid].to(mean.dtype), (1 / precision)[valid].to(var.dtype)


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = trials.Numbers(device, dtype)
    mean = numbers.normal(1, 3)
    var = numbers.positive(1, 3)
    prior = mean.new_full((1, 2), 6, dtype=torch.float64)
    factors = prior.new_zeros(1, 3, 3)
    return trials.changes((mean, var, prior), lambda: refine(mean, var, prior, factors))


OPERATION = Operation("refine", {"cuda": (torch.float32,), "numba": (torch.float32,)}, _trial)
