"""The predictive distribution of a classification."""

import functools
from typing import Any

import torch
from torch import Tensor

from aebgpu.ops.categorical import DRAWS, class_log_probs, entropy, epistemic_entropy
from aebgpu.pbp import arrays
from aebgpu.pbp.modes import ordinary_tensors
from aebgpu.pbp.posterior import Posterior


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
        return self._kind.give(entropy(self._probs))

    @property
    def epistemic_entropy(self) -> Any:
        """What the label would say about the weights: the part of the entropy that more data would remove."""
        return self._kind.give(self._epistemic)

    @property
    def aleatoric_entropy(self) -> Any:
        """The rest of the entropy: how far the classes overlap."""
        return self._kind.give(entropy(self._probs) - self._epistemic)

    @functools.cached_property
    def _probs(self) -> Tensor:
        mean, var = self._outputs.double()
        return class_log_probs(mean, var, self._sharpness).exp().mean(0)

    @functools.cached_property
    @ordinary_tensors()
    def _epistemic(self) -> Tensor:
        _, members, count, outputs = self._outputs.shape
        blocks = arrays.blocks(count, DRAWS * members * outputs, self._outputs.device)
        parts = (self._outputs[:, :, rows] for rows in blocks)
        return torch.cat([epistemic_entropy(mean, var, self._sharpness) for mean, var in parts])
