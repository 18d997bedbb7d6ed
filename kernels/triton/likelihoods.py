"""Device functions for the likelihoods of `ops/likelihoods.py`, on tiles of (rows, outputs).

Each returns the slope and the curvature of log Z by every output's mean, and ∂log Z/∂log(noise variance) in the first
columns. Column k of `y` and `noise` belongs to target k modulo the number of targets.
"""

import triton
import triton.language as tl

from aebgpu.kernels import constants
from aebgpu.kernels.stack import Likelihood
from aebgpu.kernels.triton.moments import mills_ratio

_GAUSSIAN = tl.constexpr(Likelihood.GAUSSIAN.value)
_HETEROSCEDASTIC = tl.constexpr(Likelihood.HETEROSCEDASTIC.value)
_PROBIT = tl.constexpr(Likelihood.PROBIT.value)
_SOFTMAX = tl.constexpr(Likelihood.SOFTMAX.value)
_MAX_ERROR, _MAX_LOG_NOISE = tl.constexpr(constants.MAX_ERROR), tl.constexpr(constants.MAX_LOG_NOISE)
_LOG_NOISE_SPREAD, _LOG_NOISE_PULL = tl.constexpr(constants.LOG_NOISE_SPREAD), tl.constexpr(constants.LOG_NOISE_PULL)
_NODES, _NODE_WEIGHTS = tl.constexpr(constants.NODES), tl.constexpr(constants.NODE_WEIGHTS)
_N_NODES = tl.constexpr(len(constants.NODES))


@triton.jit
def _clip(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))  # tl.maximum would hide a NaN


@triton.jit
def _gaussian(y: tl.tensor, mean: tl.tensor, var: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    precision = 1 / (var + noise)
    slope = _clip(y - mean, _MAX_ERROR * tl.sqrt(var + noise)) * precision
    return slope, precision, 0.5 * noise * (slope * slope - precision)


@triton.jit
def _heteroscedastic(
    y: tl.tensor, means: tl.tensor, variances: tl.tensor, noise: tl.tensor, column: tl.tensor, TARGETS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Both of a target's columns do its quadrature, and each keeps its own part."""
    target = column % TARGETS
    var, spread = tl.load(variances + target), tl.sqrt(tl.load(variances + TARGETS + target) + _LOG_NOISE_SPREAD)
    log_mean = _clip(tl.load(means + TARGETS + target), _MAX_LOG_NOISE)
    widest = var + noise * tl.exp(tl.minimum(log_mean + spread * _NODES[_N_NODES - 1], _MAX_LOG_NOISE))
    error = _clip(y - tl.load(means + target), _MAX_ERROR * tl.sqrt(widest))
    total, first, second, shift, square = 0.0, 0.0, 0.0, 0.0, 0.0
    for j in tl.static_range(_N_NODES):
        precision = 1 / (var + noise * tl.exp(tl.minimum(log_mean + spread * _NODES[j], _MAX_LOG_NOISE)))
        share = tl.sqrt(precision) * tl.exp(0.5 * error * error * (1 / widest - precision)) * _NODE_WEIGHTS[j]
        total += share
        first += share * precision
        second += share * precision * precision
        shift += share * _NODES[j]
        square += share * _NODES[j] * _NODES[j]
    first, second, shift, square = first / total, second / total, shift / total, square / total
    slope = tl.where(column < TARGETS, error * first, shift / spread - log_mean * _LOG_NOISE_PULL)
    log_curvature = (1 - square + shift * shift) / (spread * spread) + _LOG_NOISE_PULL
    curvature = tl.where(column < TARGETS, first - error * error * (second - first * first), log_curvature)
    return slope, curvature, shift / spread


@triton.jit
def _probit(y: tl.tensor, mean: tl.tensor, var: tl.tensor) -> tuple[tl.tensor, ...]:
    scale = (2 * y - 1) * tl.rsqrt(1 + var)
    z = mean * scale
    pdf, ratio = 0.3989422804014327 * tl.exp(-0.5 * z * z), mills_ratio(tl.abs(z))
    hazard = tl.where(z > 0, pdf / (1 - pdf * ratio), 1 / ratio)
    return hazard * scale, tl.clamp(hazard * (hazard + z), 0.0, 1.0) * scale * scale, tl.zeros_like(z)


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def _softmax(
    y: tl.tensor, mean: tl.tensor, var: tl.tensor, column: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, ...]:
    true = column == y.to(tl.int32)
    scale = tl.where(true, 0.0, tl.rsqrt(1 + 0.39269908169872414 * (var + _row_sum(tl.where(true, var, 0.0)))))
    margin = tl.where(real, (mean - _row_sum(tl.where(true, mean, 0.0))) * scale, -float("inf"))
    odds = tl.exp(margin - tl.max(margin, 1, keep_dims=True))
    p = odds / _row_sum(odds)
    first, second = _row_sum(p * scale), _row_sum(p * scale * scale)
    curvature = tl.where(true, second - first * first, p * (1 - p) * scale * scale)
    return tl.where(true, first, -p * scale), curvature, tl.zeros_like(p)


@triton.jit
def differentiate(
    y: tl.tensor, means: tl.tensor, variances: tl.tensor, noise: tl.tensor, column: tl.tensor, real: tl.tensor,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """`means` and `variances` point to each row's outputs, and `real` marks the columns that are not padding."""
    mean, var = tl.load(means + column, real, 0.0), tl.load(variances + column, real, 0.0)
    if PLAN.likelihood == _GAUSSIAN:
        derivatives = _gaussian(y, mean, var, noise)
    elif PLAN.likelihood == _HETEROSCEDASTIC:
        derivatives = _heteroscedastic(y, means, variances, noise, column, PLAN.targets)
    elif PLAN.likelihood == _PROBIT:
        derivatives = _probit(y, mean, var)
    else:
        tl.static_assert(PLAN.likelihood == _SOFTMAX)
        derivatives = _softmax(y, mean, var, column, real)
    return derivatives


@triton.jit
def repeats(weight: tl.tensor, var: tl.tensor, curvature: tl.tensor) -> tl.tensor:
    explained = tl.maximum(tl.max(var * curvature, 1, keep_dims=True), 0.0)
    return weight / tl.maximum(1 + (weight - 1) * explained, 1e-6)
