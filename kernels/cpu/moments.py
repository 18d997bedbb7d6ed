"""The moments of a ReLU and their derivatives, on vectors."""

from typing import Any

from aebgpu.kernels.constants import MILLS
from aebgpu.kernels.cpu.jit import device_function
from aebgpu.kernels.cpu.simd import absolute, exp, maximum, minimum, sqrt, where


@device_function
def mills_ratio(t: Any) -> Any:
    """Φ(−t) / φ(t) for t ≥ 0."""
    u = 1 / (1 + 0.25 * t)
    square = u * u
    low = (MILLS[0] + u * MILLS[1]) + square * (MILLS[2] + u * MILLS[3])
    high = (MILLS[4] + u * MILLS[5]) + square * (MILLS[6] + u * MILLS[7])
    return u * (low + square * square * high)


@device_function
def rectify(mean: Any, var: Any) -> Any:
    """The mean and variance of max(a, 0), P(a > 0), and the density of a at zero."""
    var = maximum(var, 1e-30)
    inverse = 1 / sqrt(var)
    t = minimum(absolute(mean) * inverse, 12)
    pdf = 0.3989422804014327 * exp(-0.5 * t * t)
    tail = pdf * mills_ratio(t)
    excess, cdf = pdf - t * tail, where(mean > 0, 1 - tail, tail)
    return maximum(mean, 0) + var * inverse * excess, var * (cdf - excess * (t + excess)), cdf, pdf * inverse


@device_function
def rectify_backward(mean: Any, cdf: Any, density: Any, d_mean: Any, d_var: Any) -> Any:
    return d_mean * cdf + d_var * (2 * mean * (1 - cdf)), d_mean * (0.5 * density) + d_var * (cdf - mean * density)
