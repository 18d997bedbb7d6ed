"""Device functions for the likelihoods of `ops/pbp/likelihoods.py`, on tiles of (rows, outputs).

Each returns the slope and the curvature of log Z by every output's mean, and ∂log Z/∂log(noise variance) in the first
columns. Column k of `y` and `noise` belongs to target k modulo the number of targets.
"""

import triton
import triton.language as tl

from aebgpu.kernels import constants
from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, KINDS, PROBIT, SOFTMAX
from aebgpu.kernels.triton.moments import mills_ratio

_GAUSSIAN = tl.constexpr(KINDS.index(GAUSSIAN))
_HETEROSCEDASTIC = tl.constexpr(KINDS.index(HETEROSCEDASTIC))
_PROBIT = tl.constexpr(KINDS.index(PROBIT))
_SOFTMAX = tl.constexpr(KINDS.index(SOFTMAX))
_MAX_ERROR, _MAX_LOG_NOISE = tl.constexpr(constants.MAX_ERROR), tl.constexpr(constants.MAX_LOG_NOISE)
_LOG_NOISE_PULL = tl.constexpr(constants.LOG_NOISE_PULL)


@triton.jit
def _clip(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))  # tl.maximum would hide a NaN


@triton.jit
def _gaussian(y: tl.tensor, mean: tl.tensor, var: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, ...]:
    precision = 1 / (var + noise)
    slope = _clip(y - mean, tl.sqrt(var + noise) * _MAX_ERROR) * precision
    return slope, precision, 0.5 * noise * (slope * slope - precision)


@triton.jit
def _heteroscedastic(
    y: tl.tensor, means: tl.tensor, variances: tl.tensor, noise: tl.tensor, column: tl.tensor, TARGETS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Both of a target's columns do its work, and each keeps its own part."""
    target = column % TARGETS
    log_mean, log_var = _clip(tl.load(means + TARGETS + target), _MAX_LOG_NOISE), tl.load(variances + TARGETS + target)
    row_noise = noise * tl.exp(log_mean)
    slope, precision, d_log = _gaussian(y, tl.load(means + target), tl.load(variances + target), row_noise)
    information = row_noise * precision * (0.5 * row_noise * precision + tl.maximum(d_log, 0.0)) + _LOG_NOISE_PULL
    damping = 1 / (1 + log_var * information)
    slope = tl.where(column < TARGETS, slope, (d_log - log_mean * _LOG_NOISE_PULL) * damping)
    return slope, tl.where(column < TARGETS, precision, information * damping), d_log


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
