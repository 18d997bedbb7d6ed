"""The activations' moments and their derivatives, on vectors. `ops/activations.py` defines and explains them."""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.activation import GELU_CUBIC, GELU_GAIN, HERMITE, NAMES, TAYLOR_REACH, Activation, Outline
from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.jit import device_function, kernel, subroutine
from aebgpu.kernels.cpu.simd import LANES, absolute, exp, load_first, maximum, pointer, splat, store_first, where
from aebgpu.kernels.cpu.team import share, team_for

_RELU, _GELU, _GELU_TANH, _SILU, _TANH, _SIGMOID = range(len(NAMES))
_HERMITE = np.array(HERMITE, np.float32)
_FAR_TAIL = 12.6  # standard deviations, at which `exp` reaches its floor


@device_function
def _sigmoid(x: Any) -> Any:
    ratio = exp(0 - absolute(x))
    large = 1 / (1 + ratio)
    small = ratio * large
    slope = large * small
    return where(x > 0, large, small), slope, slope * where(x > 0, small - large, large - small)


@device_function
def _gated(x: Any, gate: Any, slope: Any, bend: Any) -> Any:
    return x * gate, gate + x * slope, 2 * slope + x * bend


@device_function
def _pdf(z: Any) -> Any:
    return 0.3989422804014327 * exp(-0.5 * z * z)


@device_function
def _mills_ratio(t: Any) -> Any:
    """Φ(−t) / φ(t), by the fit of `triton/moments.py`. That of the estimators' kernels has a digit less."""
    u = 1 / (1 + 0.35 * t)
    high = 0.399357942 + u * (-0.641295571 + u * (0.361033045 - u * 0.0730881911))
    return u * (0.349978714 + u * (0.35058587 + u * (0.300347224 + u * (0.264581692 + u * (u * high - 0.0581866275)))))


@device_function
def _tail(mean: Any, var: Any) -> Any:
    """1/s, t = |m|/s, φ(t) and the Mills ratio. Without variance, t is as far out as can be."""
    certain = absolute(var) < 1.2e-38
    inverse = 1 / simd.sqrt(where(certain, 1, var))
    t = where(certain, 2 * _FAR_TAIL, simd.minimum(absolute(mean) * inverse, 2 * _FAR_TAIL))
    return inverse, t, where(t > _FAR_TAIL, 0, _pdf(t)), _mills_ratio(t)


@device_function
def _curve(kind: int, x: Any) -> Any:
    """f, f′ and f″."""
    if kind == _GELU:
        pdf = _pdf(x)
        small = pdf * _mills_ratio(absolute(x))
        return _gated(x, where(x > 0, 1 - small, small), pdf, 0 - x * pdf)
    if kind == _GELU_TANH:
        near = simd.minimum(maximum(x, -20), 20)
        gate, slope, bend = _sigmoid(GELU_GAIN * near * (1 + GELU_CUBIC * near * near))
        inner_slope = GELU_GAIN * (1 + 3 * GELU_CUBIC * near * near)
        inner_bend = 6 * GELU_GAIN * GELU_CUBIC * near
        return _gated(x, gate, slope * inner_slope, bend * inner_slope * inner_slope + slope * inner_bend)
    gate, slope, bend = _sigmoid(2 * x if kind == _TANH else x)
    if kind == _SILU:
        return _gated(x, gate, slope, bend)
    if kind == _TANH:
        return 2 * gate - 1, 4 * slope, 8 * bend
    return gate, slope, bend


@device_function
def _leaky(mean: Any, var: Any, leak: float) -> Any:
    """The six fields of `Activated`, as all the rules give them."""
    inverse, t, pdf, ratio = _tail(mean, var)
    small = pdf * ratio
    excess = pdf * maximum(1 - t * ratio, 0)
    cdf = where(mean > 0, 1 - small, small)
    density = pdf * inverse
    ramp_mean = maximum(mean, 0) + var * inverse * excess
    ramp_var = var * maximum(cdf - excess * (t + excess), 0)
    var_by_mean = 2 * ramp_mean * where(mean > 0, small, 1 - small)
    var_by_var = cdf - ramp_mean * density
    if leak == 0:
        return ramp_mean, ramp_var, cdf, 0.5 * density, var_by_mean, var_by_var
    kink = 1 - leak
    cross = 2 * leak * kink
    return (
        leak * mean + kink * ramp_mean,
        (leak * leak + cross * cdf) * var + kink * kink * ramp_var,
        leak + kink * cdf,
        0.5 * kink * density,
        cross * var * density + kink * kink * var_by_mean,
        leak * leak + cross * (cdf - 0.5 * mean * density) + kink * kink * var_by_var,
    )


@device_function
def _taylor(var: Any, value: Any, slope: Any, bend: Any) -> Any:
    shift = 0.5 * var * bend
    square = slope * slope
    return value + shift, var * (square + shift * bend), slope, 0.5 * bend, 4 * shift * slope, square + 2 * shift * bend


@device_function
def _hermite(kind: int, mean: Any, std: Any, centre: Any) -> Any:
    shift = square = mean_by_mean = mean_by_std = square_by_mean = square_by_std = splat(0)
    for node in range(len(_HERMITE)):
        z = _HERMITE[node, 0]
        weight = _HERMITE[node, 1]
        value, slope, _ = _curve(kind, mean + std * z)
        deviation = value - centre
        shift += weight * deviation
        square += weight * deviation * deviation
        mean_by_mean += weight * slope
        mean_by_std += weight * z * slope
        square_by_mean += weight * slope * deviation
        square_by_std += weight * z * slope * deviation
    inverse = 1 / std
    return (
        centre + shift,
        maximum(square - shift * shift, 0),
        mean_by_mean,
        0.5 * mean_by_std * inverse,
        2 * (square_by_mean - shift * mean_by_mean),
        (square_by_std - shift * mean_by_std) * inverse,
    )


@device_function
def _base(mean: Any, var: Any, outline: Any) -> Any:
    low, rise, gain, _ = outline
    if gain:
        return _leaky(mean, var, np.float32(0))
    inverse, _, pdf, ratio = _tail(mean, var)
    small = pdf * ratio
    cdf = where(mean > 0, 1 - small, small)
    by_mean = rise * pdf * inverse
    by_var = -0.5 * by_mean * mean / var
    lean = rise * (1 - 2 * cdf)
    return low + rise * cdf, rise * rise * small * (1 - small), by_mean, by_var, lean * by_mean, lean * by_var


@device_function
def _outlined(mean: Any, var: Any, outline: Any, nodes: Any) -> Any:
    inverse = 1 / simd.sqrt(var)
    first = first_z = first_zz = second = second_z = second_zz = splat(0)
    for node in range(len(nodes)):
        z = simd.minimum(maximum((nodes[node, 0] - mean) * inverse, -40), 40)
        density = _pdf(z) * inverse
        first += nodes[node, 1] * density
        second += nodes[node, 2] * density
        first_z += nodes[node, 1] * (density * z)
        second_z += nodes[node, 2] * (density * z)
        first_zz += nodes[node, 1] * (density * z * z)
        second_zz += nodes[node, 2] * (density * z * z)
    base_mean, base_var, mean_by_mean, mean_by_var, var_by_mean, var_by_var = _base(mean, var, outline)
    out_mean = base_mean + first
    first_by_var = 0.5 * (first_zz - first) / var
    second_by_var = 0.5 * (second_zz - second) / var
    return (
        out_mean,
        maximum(base_var + second - first * (base_mean + out_mean), 0),
        mean_by_mean + first_z * inverse,
        mean_by_var + first_by_var,
        var_by_mean - 2 * first * mean_by_mean + (second_z - 2 * out_mean * first_z) * inverse,
        var_by_var - 2 * first * mean_by_var + second_by_var - 2 * out_mean * first_by_var,
    )


@device_function
def _choose(condition: Any, yes: Any, no: Any) -> Any:
    return (
        where(condition, yes[0], no[0]),
        where(condition, yes[1], no[1]),
        where(condition, yes[2], no[2]),
        where(condition, yes[3], no[3]),
        where(condition, yes[4], no[4]),
        where(condition, yes[5], no[5]),
    )


@device_function
def _smooth(kind: int, mean: Any, var: Any, outline: Any, nodes: Any) -> Any:
    """A rule that no lane needs is left out."""
    std = simd.sqrt(var)
    is_wide = std > outline[3]
    is_tiny = std < TAYLOR_REACH * (1 + absolute(mean))
    value, slope, bend = _curve(kind, mean)
    out = _taylor(var, value, slope, bend)
    if simd.count(is_wide) < LANES and simd.count(is_tiny) < LANES:
        out = _choose(is_tiny, out, _hermite(kind, mean, std, value))
    if simd.count(is_wide):
        out = _choose(is_wide, _outlined(mean, var, outline, nodes), out)
    return out


@device_function
def _write(out: Any, deltas: Any, results: Any, at: int, live: int) -> None:
    first, second = results[0], results[1]
    if deltas is not None:
        d_mean = load_first(pointer(deltas[0]) + at, live)
        d_var = load_first(pointer(deltas[1]) + at, live)
        first = d_mean * results[2] + d_var * results[4]
        second = d_mean * results[3] + d_var * results[5]
    store_first(pointer(out[0]) + at, live, first)
    store_first(pointer(out[1]) + at, live, second)


@subroutine
def _activate_share(
    thread: int, threads: int, x: Any, deltas: Any, out: Any, size: int, kind: int, leak: float, smooth: Any
) -> None:
    """Without `deltas` the forward pass, and without `smooth` a ReLU. Numba compiles each case when it is met."""
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    length = simd.padded(size // threads + 1)
    for at in range(thread * length, min((thread + 1) * length, size), LANES):
        mean = load_first(pointer(x[0]) + at, size - at)
        var = load_first(pointer(x[1]) + at, size - at)
        if smooth is None:
            results = _leaky(mean, var, np.float32(leak))
        else:
            outline = smooth[0, 0], smooth[0, 1], smooth[0, 2], smooth[0, 3]
            results = _smooth(kind, mean, var, outline, smooth[1:])
        _write(out, deltas, results, at, size - at)
    simd.swap_float_mode(mode)


@kernel
def _activate(team: Any, *arguments: Any) -> None:
    share(_activate_share, team, arguments)


@functools.cache
def _table(outline: Outline) -> np.ndarray:
    """The outline's four numbers, and then a row for each node."""
    return np.array([outline[:4], *((*node, 0) for node in outline.nodes)], np.float32)


def activate(
    x: list[Tensor], deltas: list[Tensor], out: list[Tensor], activation: Activation, outline: Outline | None
) -> None:
    """Write the output's mean and variance, or, given the derivatives by those, the derivatives by the input's."""
    size = x[0].numel()
    pairs = [(pair[0].data_ptr(), pair[1].data_ptr()) if pair else None for pair in (x, deltas, out)]
    table = outline and _table(outline)
    team = team_for(size // LANES, size * (1000 if outline else 100))
    _activate(team, *pairs, size, NAMES.index(activation.name), activation.leak, table)
