"""The moments of a ReLU and their derivatives, on vectors."""

from typing import Any

from aebgpu.kernels.constants import MILLS
from aebgpu.kernels.cpu.jit import device_function
from aebgpu.kernels.cpu.simd import absolute, exp2, maximum, minimum, sqrt, where

_FAR_TAIL = 12.0  # standard deviations
_HALF_LOG2_E = 0.7213475204444817


@device_function
def _mills_polynomial(u: Any) -> Any:
    square = u * u
    low = (MILLS[0] + u * MILLS[1]) + square * (MILLS[2] + u * MILLS[3])
    high = (MILLS[4] + u * MILLS[5]) + square * (MILLS[6] + u * MILLS[7])
    return u * (low + square * square * high)


@device_function
def mills_ratio(t: Any) -> Any:
    """Φ(−t) / φ(t) for t ≥ 0."""
    return _mills_polynomial(1 / (1 + 0.25 * t))


@device_function
def rectify(mean: Any, var: Any) -> Any:
    """The mean and variance of max(a, 0), P(a > 0), and the density of a at zero.

    The sweep waits for this, so the exponential does not wait for the root, nor the Mills ratio for t.
    """
    var = maximum(var, 1e-30)
    precision = 1 / var
    std = sqrt(var)
    pdf = 0.3989422804014327 * exp2(maximum(-_HALF_LOG2_E * mean * mean * precision, -_HALF_LOG2_E * _FAR_TAIL**2))
    tail = pdf * _mills_polynomial(std / (std + 0.25 * absolute(mean)))
    t = minimum(absolute(mean) * (std * precision), _FAR_TAIL)
    excess = pdf - t * tail
    cdf = where(mean > 0, 1 - tail, tail)
    return maximum(mean, 0) + std * excess, var * (cdf - excess * (t + excess)), cdf, pdf * (std * precision)


@device_function
def rectify_backward(mean: Any, cdf: Any, density: Any, d_mean: Any, d_var: Any) -> Any:
    return d_mean * cdf + d_var * (2 * mean * (1 - cdf)), d_mean * (0.5 * density) + d_var * (cdf - mean * density)
