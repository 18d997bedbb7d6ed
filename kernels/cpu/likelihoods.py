"""The likelihoods, for one vector of rows.

Each reads output k's moments at `mean + k * LANES` and `var + k * LANES`, and target k at `y + k * LANES`.
It writes the slope and curvature of log Z by each output's mean, laid out alike.
"""

from typing import Any

from aebgpu.kernels.constants import LOG_NOISE_PULL, MAX_ERROR, MAX_LOG_NOISE
from aebgpu.kernels.cpu.jit import device_function
from aebgpu.kernels.cpu.moments import mills_ratio
from aebgpu.kernels.cpu.simd import LANES, absolute, exp, load, maximum, minimum, splat, sqrt, store, where
from aebgpu.kernels.stack import KINDS

GAUSSIAN, HETEROSCEDASTIC, PROBIT, SOFTMAX = range(len(KINDS))


@device_function
def _clip(value: Any, limit: Any) -> Any:
    return minimum(maximum(value, 0 - limit), limit)


@device_function
def _gaussian(error: Any, var: Any, noise: Any) -> Any:
    precision = 1 / (var + noise)
    slope = _clip(error * precision, MAX_ERROR * sqrt(precision))
    return slope, precision, 0.5 * noise * (slope * slope - precision)


@device_function
def _heteroscedastic(error: Any, var: Any, log_mean: Any, log_var: Any, base: float) -> Any:
    log_mean = _clip(log_mean, splat(MAX_LOG_NOISE))
    noise = base * exp(log_mean)
    slope, precision, d_log = _gaussian(error, var, noise)
    information = noise * precision * (0.5 * noise * precision + maximum(d_log, 0)) + LOG_NOISE_PULL
    damping = 1 / (1 + log_var * information)
    return slope, precision, (d_log - LOG_NOISE_PULL * log_mean) * damping, information * damping, d_log


@device_function
def _probit(y: Any, mean: Any, var: Any) -> Any:
    scale = (2 * y - 1) / sqrt(1 + var)
    z = mean * scale
    pdf, mills = 0.3989422804014327 * exp(-0.5 * z * z), mills_ratio(absolute(z))
    hazard = where(z > 0, pdf / (1 - pdf * mills), 1 / mills)
    return hazard * scale, _clip(hazard * (hazard + z), splat(1)) * scale * scale


@device_function
def _softmax(classes: int, y: Any, mean: Any, var: Any, slope: Any, curvature: Any) -> None:
    true_mean = true_var = top = total = first = second = splat(0)
    for k in range(classes):
        other = absolute(y - k) > 0.5
        true_mean = where(other, true_mean, load(mean + k * LANES))
        true_var = where(other, true_var, load(var + k * LANES))
    for k in range(classes):  # `curvature` holds each margin's scale, and `slope` the margin and then its odds
        scale = 1 / sqrt(1 + 0.39269908169872414 * (true_var + load(var + k * LANES)))
        margin = (load(mean + k * LANES) - true_mean) * scale
        top = maximum(top, margin)
        store(slope + k * LANES, margin)
        store(curvature + k * LANES, where(absolute(y - k) > 0.5, scale, 0))
    for k in range(classes):
        odds, scale = exp(load(slope + k * LANES) - top), load(curvature + k * LANES)
        store(slope + k * LANES, odds)
        total += odds
        first += odds * scale
        second += odds * scale * scale
    inverse = 1 / total
    first, second = first * inverse, second * inverse
    for k in range(classes):
        other, p, scale = absolute(y - k) > 0.5, load(slope + k * LANES) * inverse, load(curvature + k * LANES)
        store(slope + k * LANES, where(other, 0 - p * scale, first))
        store(curvature + k * LANES, where(other, p * (1 - p) * scale * scale, second - first * first))


@device_function
def differentiate(
    kind: int, outputs: int, y: Any, noise: Any, mean: Any, var: Any, slope: Any, curvature: Any, d_noise: Any
) -> None:
    """`noise` is the network's Gamma posteriors; `d_noise` gets ∂log Z/∂log(noise variance) for each of them."""
    for k in range(len(noise)):
        at, base = k * LANES, noise[k, 1] / (noise[k, 0] - 1)
        error = load(y + at) - load(mean + at)
        if kind == GAUSSIAN:
            g, c, d_log = _gaussian(error, load(var + at), base)
        else:
            log_at = at + len(noise) * LANES
            log_mean, log_var = load(mean + log_at), load(var + log_at)
            g, c, g_log, c_log, d_log = _heteroscedastic(error, load(var + at), log_mean, log_var, base)
            store(slope + log_at, g_log)
            store(curvature + log_at, c_log)
        store(slope + at, g)
        store(curvature + at, c)
        store(d_noise + at, d_log)
    if kind == PROBIT:
        g, c = _probit(load(y), load(mean), load(var))
        store(slope, g)
        store(curvature, c)
    elif kind == SOFTMAX:
        _softmax(outputs, load(y), mean, var, slope, curvature)


@device_function
def repeats(weight: Any, outputs: int, var: Any, curvature: Any) -> Any:
    """`ops.pbp.likelihoods.repeats` and its inverse. Deltas take the first, so their squares need the second."""
    explained = splat(0)
    for at in range(0, outputs * LANES, LANES):
        explained = maximum(explained, load(var + at) * load(curvature + at))
    times = weight / maximum(1 + (weight - 1) * explained, 1e-6)
    return times, 1 / maximum(times, 1e-20)
