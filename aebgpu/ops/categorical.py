"""Class probabilities and their entropy, from the means and variances of the logits."""

import math

import torch
from torch import Tensor

DRAWS = 32
"""Draws of each member's logits behind the epistemic entropy. A caller's memory grows by this factor."""


def class_log_probs(mean: Tensor, var: Tensor | None, sharpness: Tensor | float) -> Tensor:
    """(..., classes), for logits with these moments, times `sharpness`.

    One logit is a probit of the second class, Φ(m / √(1 + v)). More give softmax(m / √(1 + π v̄ / 4)), where v̄ is
    the mean of their variances.
    """
    mean = mean * sharpness
    var = mean.new_zeros(1) if var is None else var * sharpness**2
    if mean.shape[-1] == 1:
        z = mean * (1 + var).rsqrt()
        return torch.special.log_ndtr(torch.cat([-z, z], -1))
    return (mean * (1 + math.pi / 4 * var.mean(-1, keepdim=True)).rsqrt()).log_softmax(-1)


def entropy(probs: Tensor) -> Tensor:
    """−Σ p log p over the last dimension, in nats."""
    return torch.special.entr(probs).sum(-1)


def epistemic_entropy(mean: Tensor, var: Tensor, sharpness: Tensor | float) -> Tensor:
    """What each row's label would say about the weights, H(E p) − E H(p), for logits (members, rows, outputs).

    The expectations are over members and over fixed draws of the logits, so a row's result does not depend on the
    other rows. It is float64, and lies between zero and the entropy of the members' mean `class_log_probs`.
    """
    members, _, outputs = mean.shape
    draws = _standard_draws(members, outputs).to(mean.device)
    probs = class_log_probs(mean + var.sqrt() * draws, None, sharpness).exp()
    information = entropy(probs.mean((0, 1))) - entropy(probs).mean((0, 1))
    predicted = class_log_probs(mean.double(), var.double(), sharpness).exp().mean(0)
    return information.clamp(min=0).minimum(entropy(predicted))


def _standard_draws(members: int, outputs: int) -> Tensor:
    """(DRAWS, members, 1, outputs), in opposite pairs, with a mean of exactly zero and a variance of exactly one."""
    generator = torch.Generator().manual_seed(0)
    half = torch.randn(DRAWS // 2, members, 1, outputs, generator=generator, dtype=torch.float64)
    return torch.cat([half, -half]) / half.square().mean(0).sqrt()
