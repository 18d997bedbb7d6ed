"""The likelihoods: how the log evidence log Z of each row depends on the moments of the network's outputs.

Each returns the slope ∂log Z/∂m and the curvature −∂²log Z/∂m² by every output's mean, and ∂log Z/∂log(noise
variance) for every noise. The derivative by an output's variance follows, as (slope² − curvature) / 2.
"""

import math

import torch
from torch import Tensor

from aebgpu.kernels.constants import LOG_NOISE_PULL, MAX_ERROR, MAX_LOG_NOISE

Derivatives = tuple[Tensor, Tensor, Tensor]


def gaussian(y: Tensor, mean: Tensor, var: Tensor, noise: Tensor) -> Derivatives:
    """Z = N(y | m, v + noise)."""
    precision = 1 / (var + noise)
    limit = MAX_ERROR * (var + noise).sqrt()
    slope = (y - mean).clamp(-limit, limit) * precision
    return slope, precision, 0.5 * noise * (slope.square() - precision)


def heteroscedastic(y: Tensor, mean: Tensor, var: Tensor, noise: Tensor) -> Derivatives:
    """Z = N(y | m, v + noise × exp(s)), with a Newton step on the log noise s and a weak prior that it is zero.

    Integrating s out would give heavy tails, and those draw the mean of a skewed target towards its mode.
    """
    (mean, log_mean), (var, log_var) = mean.chunk(2, -1), var.chunk(2, -1)
    log_mean = log_mean.clamp(-MAX_LOG_NOISE, MAX_LOG_NOISE)
    noise = noise * log_mean.exp()
    slope, precision, d_log = gaussian(y, mean, var, noise)
    # The larger of the expected and the observed information, so that no row moves s by much more than one.
    information = noise * precision * (0.5 * noise * precision + d_log.clamp(min=0)) + LOG_NOISE_PULL
    damping = 1 / (1 + log_var * information)
    log_slope = (d_log - LOG_NOISE_PULL * log_mean) * damping
    return torch.cat([slope, log_slope], -1), torch.cat([precision, information * damping], -1), d_log


def probit(y: Tensor, mean: Tensor, var: Tensor, _noise: Tensor) -> Derivatives:
    """Z = Φ(±m / √(1 + v))."""
    scale = (2 * y - 1) * (1 + var).rsqrt()
    z = mean * scale
    hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-z / math.sqrt(2))
    return hazard * scale, (hazard * (hazard + z)).clamp(max=1) * scale.square(), y[:, :0]


def softmax(y: Tensor, mean: Tensor, var: Tensor, _noise: Tensor) -> Derivatives:
    """Z = 1 / Σ_k exp((m_k − m_y) / √(1 + π (v_k + v_y) / 8)): each margin shrinks by its own uncertainty."""
    true = y.long()
    scale = (1 + math.pi / 8 * (var + var.gather(-1, true))).rsqrt().scatter(-1, true, 0)
    p = ((mean - mean.gather(-1, true)) * scale).softmax(-1)
    first, second = (p * scale).sum(-1, keepdim=True), (p * scale.square()).sum(-1, keepdim=True)
    curvature = (p * (1 - p) * scale.square()).scatter(-1, true, second - first.square())
    return (-p * scale).scatter(-1, true, first), curvature, y[:, :0]


LIKELIHOODS = {function.__name__: function for function in (gaussian, heteroscedastic, probit, softmax)}


def repeats(weight: Tensor, var: Tensor, curvature: Tensor) -> Tensor:
    """How many times the update of a row of that `weight` is applied: each repeat would find less left to explain.

    This is exact for a linear model with Gaussian noise. Dividing the noise by the weight instead would make every
    heavy row a surprise, which inflates the variances without end.
    """
    explained = (var * curvature).amax(-1, keepdim=True).clamp(min=0)
    return weight / (1 + (weight - 1) * explained).clamp(min=1e-6)
