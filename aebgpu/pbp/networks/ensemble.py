"""The forward pass. A member is a weighted average of one network from each view, and of the head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.kernels.stack import Stack
from aebgpu.ops.pbp import network
from aebgpu.ops.precision import unrounded
from aebgpu.pbp.networks.head import Head
from aebgpu.pbp.networks.view import View, base_noise

Run = Callable[[Stack, Tensor], Sequence[Tensor] | Tensor]
"""Gives the means and the variances (networks, rows, outputs) of a stack: `predict_all`, or `in_torch`."""


def in_torch(stack: Stack, inputs: Tensor) -> Sequence[Tensor]:
    """Differentiable, and exportable."""
    mean, var, _ = network.forward(stack.shape, *map(unrounded, (stack.mean, stack.var, inputs)))
    return mean.to(inputs.dtype), var.to(inputs.dtype)


class Outputs(NamedTuple):
    mean: Tensor
    """(members, rows, outputs)"""
    var: Tensor
    log_noise: Tensor
    """(members, 1 or rows, noises): the logarithm of each base noise variance."""
    doubt: Tensor
    """(rows, 1 or more): a further variance for rows unlike the training rows, which calibration leaves alone."""

    def doubting(self, more: Tensor) -> "Outputs":
        return Outputs(self.mean, self.var, self.log_noise, self.doubt + more.to(self.doubt.dtype))


class Parts(NamedTuple):
    """What each row's outputs are pooled from."""

    mean: Tensor
    """(members, rows, outputs): the views' means times their shares, summed."""
    var: Tensor
    head_mean: Tensor | None
    """(rows, the outputs that the head has)"""
    head_factor: Tensor
    """(rows, features)"""


@dataclass(frozen=True)
class Ensemble:
    views: tuple[View, ...]
    shares: tuple[float, ...]
    """Of the views among themselves, each times the likelihood's unit for it."""
    head: Head | None = None
    head_share: float = 0.0
    span: tuple[float, float] | None = None
    """The likelihood's."""

    @classmethod
    def even(cls, views: Sequence[View], span: tuple[float, float] | None) -> "Ensemble":
        return cls(tuple(views), (1 / len(views),) * len(views), span=span)

    @property
    def members(self) -> int:
        return self.views[0].mean.shape[0]

    @cached_property
    def voting(self) -> list[tuple[View, float]]:
        return [(view, share) for view, share in zip(self.views, self.shares, strict=True) if share]

    def __call__(self, inputs: Tensor, run: Run) -> Outputs:
        return self.pool(self.parts(inputs, run))

    def parts(self, inputs: Tensor, run: Run) -> Parts:
        (view, share), *others = self.voting
        mean, var = run(view.stack, inputs[:, : view.inputs])
        mean = share * mean
        var = share**2 * var
        for view, share in others:
            own_mean, own_var = run(view.stack, inputs[:, : view.inputs])
            mean = mean.add(own_mean, alpha=share)
            var = var.add(own_var, alpha=share**2)
        if self.head is None:
            return Parts(mean, var, None, inputs[:, :0])
        return Parts(mean, var, *self.head(inputs))

    def pool(self, parts: Parts) -> Outputs:
        """(1 − h) views + h head for the head's share h, and its variance. The views alone shape the noise."""
        mean, var, head_mean, head_factor = parts
        if self.head is None or head_mean is None:
            return Outputs(mean, var, self.log_noise, torch.zeros_like(mean[0, :, :1]))
        share = self.head_share
        head_var = head_factor.square().sum(1, keepdim=True)
        own_doubt, dispute = self.head.doubts(head_var, self.difference(head_mean, mean))
        located = head_mean.shape[1]
        pooled_mean = torch.cat([mean[..., :located].lerp(head_mean, share), mean[..., located:]], -1)
        pooled_var = torch.add(share**2 * head_var.clamp(max=self.head.familiar), var, alpha=(1 - share) ** 2)
        return Outputs(pooled_mean, pooled_var, self.log_noise, torch.addcmul(own_doubt, dispute, dispute))

    def difference(self, head_mean: Tensor, views_mean: Tensor) -> Tensor:
        """Of the head's mean (rows, located) from the members' (members, rows, outputs), as far as it matters."""
        centre = views_mean[..., : head_mean.shape[1]].mean(0)
        return head_mean - centre if self.span is None else head_mean.clamp(*self.span) - centre.clamp(*self.span)

    @cached_property
    def log_noise(self) -> Tensor:
        of_views = torch.stack([share * base_noise(view.noise).log() for view, share in self.voting]).sum(0)
        of_head = 0 if self.head is None else math.log(self.head.posterior.noise)
        return ((1 - self.head_share) * of_views + self.head_share * of_head).float()[:, None]
