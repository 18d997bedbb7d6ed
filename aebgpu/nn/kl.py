"""The KL term of variational inference."""

import math

import torch
from torch import Tensor

from aebgpu.nn.layer import MomentLayer


def kl_divergence(net: torch.nn.Module, *, prior_var: float | None = None) -> Tensor:
    """KL(weights ‖ N(0, prior_var)), summed over every weight and bias of the moment layers in `net`.

    Each weight with mean m and variance v adds [(m² + v) / prior_var − 1 − log(v / prior_var)] / 2.

    Parameters
    ----------
    net : torch.nn.Module
        A network with at least one moment layer.
    prior_var : float, optional
        By default each layer has its own: 1.2 / n for n inputs to a unit.

    Returns
    -------
    Tensor
        A differentiable number. Divide it by the number of rows if the rest of the loss is a mean over them.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> layer = nn.Linear(2, 1, bias=False, init_var=1.0)
    >>> _ = torch.nn.init.ones_(layer.weight)
    >>> nn.kl_divergence(layer, prior_var=1.0).item()
    1.0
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
