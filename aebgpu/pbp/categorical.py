"""The predictive distribution of a classification."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from aebgpu.pbp import arrays
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.posterior import Posterior

_DRAWS = 16  # pairs of opposite draws of each member's logits


def class_log_probs(mean: Tensor, var: Tensor | None, sharpness: Tensor | float) -> Tensor:
    """(..., classes), for logits with these moments, times `sharpness`. One logit is a probit of the second class."""
    mean, var = mean * sharpness, mean.new_zeros(1) if var is None else var * sharpness**2
    if mean.shape[-1] == 1:
        z = mean * (1 + var).rsqrt()
        return torch.special.log_ndtr(torch.cat([-z, z], -1))
    return (mean * (1 + math.pi / 4 * var.mean(-1, keepdim=True)).rsqrt()).log_softmax(-1)


class Categorical:
    """The class probabilities of each row, and its uncertainty in nats, split into the model's and the data's."""

    def __init__(self, posterior: Posterior, outputs: Tensor, kind: arrays.Kind) -> None:
        self._outputs, self._sharpness, self._kind = outputs, posterior.spread, kind

    @property
    def probs(self) -> Any:
        """(rows, classes)"""
        return self._kind.give(self._probs)

    @property
    def entropy(self) -> Any:
        return self._kind.give(_entropy(self._probs))

    @property
    def epistemic_entropy(self) -> Any:
        """What the label would say about the weights: the part of the entropy that more data would remove."""
        return self._kind.give(self._epistemic)

    @property
    def aleatoric_entropy(self) -> Any:
        """The rest of the entropy: how far the classes overlap."""
        return self._kind.give(_entropy(self._probs) - self._epistemic)

    @functools.cached_property
    def _probs(self) -> Tensor:
        mean, var = self._outputs.double()
        return class_log_probs(mean, var, self._sharpness).exp().mean(0)

    @functools.cached_property
    @ordinary_tensors()
    def _epistemic(self) -> Tensor:
        """The mutual information over fixed draws of the logits, so a row's does not depend on the others."""
        _, members, count, outputs = self._outputs.shape
        draws = torch.randn(
            _DRAWS, members, 1, outputs, generator=torch.Generator().manual_seed(0), dtype=torch.float64
        )
        draws = (torch.cat([draws, -draws]) / draws.square().mean(0).sqrt()).to(self._outputs.device)
        parts = []
        for rows in arrays.blocks(count, draws.numel(), draws.device):
            mean, var = self._outputs[:, :, rows]
            probs = class_log_probs(mean + var.sqrt() * draws, None, self._sharpness).exp()
            parts.append(_entropy(probs.mean((0, 1))) - _entropy(probs).mean((0, 1)))
        return torch.cat(parts).clamp(min=0).minimum(_entropy(self._probs))


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)
