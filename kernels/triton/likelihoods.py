"""The likelihoods of `ops/pbp/likelihoods.py`, on tiles of (rows, outputs). A step finds one here by its name.

Each is a device function of `(y, mean, var, noise, outputs)`. It returns the slope and the curvature of log Z by every
output's mean, and ∂log Z/∂log(noise variance) in the first columns. Column k of `y` and `noise` belongs to target k
modulo the number of targets. What it returns for a column of padding is ignored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from aebgpu.kernels import constants
from aebgpu.kernels.triton import moments

_MAX_ERROR = tl.constexpr(constants.MAX_ERROR)
_MAX_LOG_NOISE = tl.constexpr(constants.MAX_LOG_NOISE)
_LOG_NOISE_PULL = tl.constexpr(constants.LOG_NOISE_PULL)


class Outputs(NamedTuple):
    """For a likelihood whose columns depend on each other."""

    count: tl.tensor
    column: tl.tensor
    """(1, columns): each column's index. Those from `count` on are padding."""
    means: tl.tensor
    variances: tl.tensor
    """(rows, 1): pointers to each row's first output."""


def find(name: str) -> triton.JITFunction:
    function = globals().get(name)
    if not isinstance(function, triton.KernelInterface):
        raise NotImplementedError(
            f"The Triton kernels do not know the likelihood {name!r}. Add `{name}` to kernels/triton/likelihoods.py."
        )
    return function


@triton.jit
def _clip(value: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))  # tl.maximum would hide a NaN


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def gaussian(y: tl.tensor, mean: tl.tensor, var: tl.tensor, noise: tl.tensor, outputs: Outputs) -> tuple:
    precision = 1 / (var + noise)
    slope = _clip(y - mean, tl.sqrt(var + noise) * _MAX_ERROR) * precision
    return slope, precision, 0.5 * noise * (slope * slope - precision)


@triton.jit
def heteroscedastic(y: tl.tensor, mean: tl.tensor, var: tl.tensor, noise: tl.tensor, outputs: Outputs) -> tuple:
    """Both of a target's columns do its work, and each keeps its own part."""
    targets = outputs.count // 2
    target = outputs.column % targets
    log_mean = _clip(tl.load(outputs.means + targets + target), _MAX_LOG_NOISE)
    log_var = tl.load(outputs.variances + targets + target)
    row_noise = noise * tl.exp(log_mean)
    slope, precision, d_log = gaussian(
        y, tl.load(outputs.means + target), tl.load(outputs.variances + target), row_noise, outputs
    )
    information = row_noise * precision * (0.5 * row_noise * precision + tl.maximum(d_log, 0.0)) + _LOG_NOISE_PULL
    damping = 1 / (1 + log_var * information)
    slope = tl.where(outputs.column < targets, slope, (d_log - log_mean * _LOG_NOISE_PULL) * damping)
    return slope, tl.where(outputs.column < targets, precision, information * damping), d_log


@triton.jit
def probit(y: tl.tensor, mean: tl.tensor, var: tl.tensor, noise: tl.tensor, outputs: Outputs) -> tuple:
    scale = (2 * y - 1) * tl.rsqrt(1 + var)
    z = mean * scale
    pdf = 0.3989422804014327 * tl.exp(-0.5 * z * z)
    ratio = moments.mills_ratio(tl.abs(z))
    hazard = tl.where(z > 0, pdf / (1 - pdf * ratio), 1 / ratio)
    return hazard * scale, tl.clamp(hazard * (hazard + z), 0.0, 1.0) * scale * scale, tl.zeros_like(z)


@triton.jit
def softmax(y: tl.tensor, mean: tl.tensor, var: tl.tensor, noise: tl.tensor, outputs: Outputs) -> tuple:
    true = outputs.column == y.to(tl.int32)
    scale = tl.where(true, 0.0, tl.rsqrt(1 + 0.39269908169872414 * (var + _row_sum(tl.where(true, var, 0.0)))))
    margin = (mean - _row_sum(tl.where(true, mean, 0.0))) * scale
    margin = tl.where(outputs.column < outputs.count, margin, -float("inf"))
    odds = tl.exp(margin - tl.max(margin, 1, keep_dims=True))
    p = odds / _row_sum(odds)
    first = _row_sum(p * scale)
    second = _row_sum(p * scale * scale)
    curvature = tl.where(true, second - first * first, p * (1 - p) * scale * scale)
    return tl.where(true, first, -p * scale), curvature, tl.zeros_like(p)
