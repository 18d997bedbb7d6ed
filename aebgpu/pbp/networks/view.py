"""A view: one network for each member, all of one shape, which read the first so many of the inputs."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from aebgpu.kernels.stack import Shape, Stack
from aebgpu.ops.pbp import adf

GAMMA_START = 6.0
"""Both parameters of the Gamma prior on the noise precision, and the shape of the one on the weights' precision."""
_LEAST_NOISE = 1e-8  # of the target's variance: float32 resolves no less


class Affine(NamedTuple):
    """new = ratio × old + offset, for each of some inputs or outputs."""

    ratio: Tensor
    offset: Tensor


@dataclass(frozen=True)
class View:
    """Nothing changes it in place, so a fit that fails leaves the last one whole."""

    shape: Shape
    mean: Tensor
    """(members, weights)"""
    var: Tensor
    noise: Tensor
    """(members, noises, 2): the Gamma posteriors of the noise precisions."""
    column_var: Tensor
    """(members, inputs): each input's factor on the prior variance of its weights."""
    later_var: float
    """The like factor for the layers after the first."""
    prior: Tensor
    """(members, 2): the Gamma posterior of the weights' precision."""
    factors: Tensor
    """(members, 3, weights): the prior's EP factors, or none if the prior is not refined."""
    power: float
    """How strongly `column_var` follows the weights. Zero leaves it alone."""
    absorbed: int
    """How many rows a member remembers. It sets the size of the batches."""

    @property
    def stack(self) -> Stack:
        return Stack(self.shape, self.mean, self.var, self.noise)

    @property
    def inputs(self) -> int:
        return self.shape.sizes[0]

    def prior_precision(self, prior_var: float) -> Tensor:
        """(members, weights)"""
        if self.factors.numel():
            return self.factors[:, 0]
        precision = torch.full_like(self.var, 1 / (prior_var * self.later_var))
        first = self.shape.layers(precision)[0]
        first[..., :-1] = 1 / (prior_var * self.column_var[:, None])
        first[..., -1] = 1 / prior_var
        return precision

    def forgotten(self, retention: float, noise_retention: float, prior_var: float) -> Self:
        """With only those shares of what it has learnt about the weights' precisions and the noise."""
        stack = Stack(self.shape, self.mean, self.var.clone(), self.noise.clone())
        forget(stack, self.prior_precision(prior_var), retention, noise_retention)
        return dataclasses.replace(self, var=stack.var, noise=stack.noise, absorbed=int(self.absorbed * retention))

    def restarted(self, prior_var: float) -> Self:
        """With the prior's variances and noise."""
        noise = start_noise(self.shape, len(self.mean)).to(self.mean.device)
        return dataclasses.replace(self.forgotten(0, 0, prior_var), noise=noise)

    def converted(self, inputs: Affine, outputs: Affine | None, prior_var: float) -> Self:
        """The same networks, as nearly as independent weights allow, on plain inputs and outputs in new units."""
        prior = self.prior_precision(prior_var)
        mean = self.mean.double()
        learnt = (1 / self.var.double() - prior).clamp(min=0)
        noise = self.noise.clone()
        first, *_, last = self.shape.layers(mean)
        first_learnt, *_, last_learnt = self.shape.layers(learnt)

        plain = slice(len(inputs.ratio))
        limit = (2 * first[..., :-1].norm(dim=-1, keepdim=True)).clamp(min=3 * prior_var**0.5)
        first[..., plain] = (first[..., plain] / inputs.ratio).clamp(-limit, limit)
        first[..., -1] -= first[..., plain] @ inputs.offset
        first_learnt[..., plain] *= inputs.ratio.square()

        if outputs is not None:
            located = slice(len(outputs.ratio))
            ratio = outputs.ratio[:, None]
            last[:, located] *= ratio
            last[:, located, -1] += outputs.offset * last.shape[-1] ** 0.5
            last_learnt[:, located] /= ratio.square()
            noise[..., 1:] *= ratio.square()
        return dataclasses.replace(self, mean=mean.float(), var=(1 / (learnt + prior)).float(), noise=noise)


def forget(stack: Stack, precision: Tensor, weight_retention: Tensor | float, noise_retention: float) -> None:
    """Move the precisions part of the way back to the prior's, in place, and keep the means."""
    stack.var.copy_(adf.forget(stack.var, precision, weight_retention))
    variance = base_noise(stack.noise).clamp_(min=_LEAST_NOISE)
    a, b = stack.noise.unbind(-1)
    a.sub_(GAMMA_START).mul_(noise_retention).add_(GAMMA_START)
    torch.mul(a - 1, variance, out=b)


def log_noise_weights(shape: Shape, flat: Tensor) -> Tensor:
    """A view of the weights of the outputs that shape the noise, which come last. Most likelihoods have none."""
    outputs = shape.sizes[-1] - shape.noises if shape.noises else 0
    return flat[..., shape.weights - outputs * (shape.sizes[-2] + 1) :]


def base_noise(noise: Tensor) -> Tensor:
    """The expected noise variances under Gamma posteriors (..., 2) on their precisions."""
    a, b = noise.unbind(-1)
    return b / (a - 1)


def start_noise(shape: Shape, members: int) -> Tensor:
    return torch.full((members, shape.noises, 2), GAMMA_START, dtype=torch.float64)
