"""The KL term of variational inference."""

import math

import torch
from torch import Tensor

from aebgpu.nn.layer import MomentLayer


def kl_divergence(net: torch.nn.Module, *, prior_var: float | None = None) -> Tensor:
    """KL(weights ‖ N(0, prior_var)), summed over every weight and bias of the moment layers in `net`.

    By default each layer has its own `prior_var`: 1.2 / n for n inputs to a unit.
    """
    if prior_var is not None and not 0 < prior_var < math.inf:
        raise ValueError(f"prior_var must be positive and finite, not {prior_var}")
    terms = []
    for layer in net.modules():
        if isinstance(layer, MomentLayer):
            prior = prior_var or layer.prior_var
            for mean, log_var in layer.posteriors():
                log_ratio = log_var - math.log(prior)
                terms.append((mean.square() / prior + log_ratio.expm1() - log_ratio).sum() / 2)
    if not terms:
        raise ValueError(f"{type(net).__name__} has no moment layers: build it from aebgpu.nn, or call nn.convert")
    return torch.stack(terms).sum()
