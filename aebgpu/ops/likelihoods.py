"""The likelihoods: how the log evidence log Z of each row depends on the moments of the network's outputs.

Each returns the slope ∂log Z/∂m and the curvature −∂²log Z/∂m² by every output's mean, and ∂log Z/∂log(noise
variance) for every noise. The derivative by an output's variance follows, as (slope² − curvature) / 2.
"""

import math

import torch
from torch import Tensor

from aebgpu.kernels.constants import LOG_NOISE_PULL, LOG_NOISE_SPREAD, MAX_ERROR, MAX_LOG_NOISE, NODE_WEIGHTS, NODES
from aebgpu.kernels.stack import Likelihood

Derivatives = tuple[Tensor, Tensor, Tensor]


def gaussian(y: Tensor, mean: Tensor, var: Tensor, noise: Tensor) -> Derivatives:
    """Z = N(y | m, v + noise)."""
    precision = 1 / (var + noise)
    slope = _clip(y - mean, var + noise) * precision
    return slope, precision, 0.5 * noise * (slope.square() - precision)


def heteroscedastic(y: Tensor, mean: Tensor, var: Tensor, noise: Tensor) -> Derivatives:
    """Z = E N(y | m, v + noise × exp(s)) over the log noise s, by quadrature. A weak prior pulls s towards zero."""
    (mean, log_mean), (var, log_var) = mean.chunk(2, -1), var.chunk(2, -1)
    nodes, node_weights = (mean.new_tensor(each)[:, None, None] for each in (NODES, NODE_WEIGHTS))
    spread = (log_var + LOG_NOISE_SPREAD).sqrt()
    log_mean = log_mean.clamp(-MAX_LOG_NOISE, MAX_LOG_NOISE)
    total = var + noise * (log_mean + spread * nodes).clamp(max=MAX_LOG_NOISE).exp()
    error = _clip(y - mean, total[-1])
    shares = (node_weights.log() - 0.5 * (total.log() + error.square() / total)).softmax(0)

    def expect(value: Tensor) -> Tensor:
        return (shares * value).sum(0)

    slope, shift = expect(error / total), expect(nodes)
    curvature = expect(1 / total) - expect((error / total - slope).square())
    log_slope = shift / spread - LOG_NOISE_PULL * log_mean
    log_curvature = (1 - expect((nodes - shift).square())) / spread.square() + LOG_NOISE_PULL
    return torch.cat([slope, log_slope], -1), torch.cat([curvature, log_curvature], -1), shift / spread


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


LIKELIHOODS = {
    Likelihood.GAUSSIAN: gaussian,
    Likelihood.HETEROSCEDASTIC: heteroscedastic,
    Likelihood.PROBIT: probit,
    Likelihood.SOFTMAX: softmax,
}


def repeats(weight: Tensor, var: Tensor, curvature: Tensor) -> Tensor:
    """How many times the update of a row of that `weight` is applied: each repeat would find less left to explain.

    This is exact for a linear model with Gaussian noise. Dividing the noise by the weight instead would make every
    heavy row a surprise, which inflates the variances without end.
    """
    explained = (var * curvature).amax(-1, keepdim=True).clamp(min=0)
    return weight / (1 + (weight - 1) * explained).clamp(min=1e-6)


def _clip(error: Tensor, var: Tensor) -> Tensor:
    limit = MAX_ERROR * var.sqrt()
    return error.clamp(-limit, limit)
