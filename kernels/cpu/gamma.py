"""Updates of a Gamma posterior on a precision, in float64."""

import math

from aebgpu.kernels.cpu.jit import device_function


@device_function
def absorb_precision(a: float, b: float, var: float, error: float, guarded: bool) -> tuple[float, float]:
    """`ops.pbp.adf.absorb_precision`, with square roots in place of its logarithms."""
    noise0, noise1, noise2 = b / (a - 1), b / a, b / (a + 1)
    t0, t1, t2 = var + noise0, var + noise1, var + noise2
    h1, h2 = noise0 / a, noise2 / a
    bow = 2 * t1 / (a + 1)
    surprise = min(0.5 * error * error * h1 / (t0 * t1), 1.0 if guarded else 30.0)
    change = h1 * (h2 - bow) / (t0 * t2)
    root = math.sqrt(1 + change)
    second = change / (1 + root) + root * math.expm1(surprise * (bow - 2 * h2) / t2)
    shrink = 1 + min((a + 1) * second, max(a / 2 - 1, 0.0) if guarded else math.inf)
    return a / shrink, b * math.sqrt(t1 / t0) * math.exp(surprise) / shrink


@device_function
def absorb_log_noise(a: float, b: float, count: float, d_log_noise: float) -> tuple[float, float]:
    return a + count / 2, b + b / (a - 1) * max(count / 2 + d_log_noise, 0.0)
