"""The likelihoods. To add one, write a function of `Outputs` under `@likelihood`, with the name of its kind.

Each is compiled on its own when it is first needed, and kernels call it by its address.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from aebgpu.kernels.constants import LOG_NOISE_PULL, MAX_ERROR, MAX_LOG_NOISE
from aebgpu.kernels.cpu import shuffles, simd
from aebgpu.kernels.cpu.jit import device_function, kernel
from aebgpu.kernels.cpu.moments import mills_ratio
from aebgpu.kernels.cpu.simd import LANES, absolute, exp, load, maximum, minimum, splat, sqrt, store, where
from aebgpu.kernels.stack import LikelihoodKind


class Outputs(NamedTuple):
    """A network's outputs for one row or for LANES rows. Output or target k of row r is at `k * rows + r`.

    A vector may be read or written from any element on. Its lanes past the end mean nothing.
    """

    rows: int
    size: int
    """Rows times outputs."""
    y: Any
    noise: Any
    """The variance of each target's noise."""
    mean: Any
    var: Any
    slope: Any
    """Gets ∂log Z/∂mean."""
    curvature: Any
    """Gets −∂²log Z/∂mean²."""
    d_noise: Any
    """Gets ∂log Z/∂log(noise variance)."""


_OUTPUTS = types.NamedTuple([types.int64] * 2 + [simd.floats] * 7, Outputs)
LIKELIHOODS: dict[str, Any] = {}


def room_for_outputs(size: int) -> int:
    return 5 * (simd.padded.py_func(size) + LANES)


@device_function
def locate_outputs(rows: int, size: int, mean: Any, var: Any, room: Any) -> Outputs:
    pitch = simd.padded(size) + LANES
    return Outputs(rows, size, room, room + pitch, mean, var, room + 2 * pitch, room + 3 * pitch, room + 4 * pitch)


def likelihood(function: Callable[[Outputs], None]) -> Callable[[Outputs], None]:
    LIKELIHOODS[function.__name__] = kernel(function)
    return function


def address_of(kind: LikelihoodKind) -> int:
    """What `differentiate` needs to call a likelihood."""
    if kind.name not in LIKELIHOODS:
        raise NotImplementedError(
            f"The CPU kernels have no likelihood {kind.name!r}, only {', '.join(LIKELIHOODS)}. "
            f"Write a function of that name under @likelihood, as in {__name__}."
        )
    return _compile(LIKELIHOODS[kind.name])


@functools.cache
def _compile(function: Any) -> int:
    compiled = function.get_compile_result(types.void(_OUTPUTS))
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@intrinsic
def differentiate(_: Any, address: Any, outputs: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        address, outputs = values
        prototype = context.call_conv.get_function_type(types.void, [_OUTPUTS])
        function = builder.inttoptr(address, prototype.as_pointer())
        context.call_conv.call_function(builder, function, types.void, [_OUTPUTS], [outputs])

    return types.void(types.int64, _OUTPUTS), generate


@device_function
def _clip(value: Any, limit: Any) -> Any:
    return minimum(maximum(value, 0 - limit), limit)


@device_function
def _normal(outputs: Any, at: int, noise: Any) -> Any:
    """Differentiate log N(y | mean, var + noise), and return the precision and the derivative by log noise."""
    var = load(outputs.var + at) + noise
    precision = 1 / var
    error = load(outputs.y + at) - load(outputs.mean + at)
    slope = _clip(error, MAX_ERROR * sqrt(var)) * precision
    d_noise = 0.5 * noise * (slope * slope - precision)
    store(outputs.slope + at, slope)
    store(outputs.curvature + at, precision)
    store(outputs.d_noise + at, d_noise)
    return precision, d_noise


@likelihood
def gaussian(outputs: Outputs) -> None:
    for at in range(0, outputs.size, LANES):
        _normal(outputs, at, load(outputs.noise + at))


@likelihood
def heteroscedastic(outputs: Outputs) -> None:
    half = outputs.size // 2
    for at in range(simd.padded(half) - LANES, -1, -LANES):  # the last vector of means overlaps the first log noises
        log_at = half + at
        log_noise = _clip(load(outputs.mean + log_at), splat(MAX_LOG_NOISE))
        noise = load(outputs.noise + at) * exp(log_noise)
        precision, d_noise = _normal(outputs, at, noise)
        share = noise * precision
        information = share * (0.5 * share + maximum(d_noise, 0)) + LOG_NOISE_PULL
        damping = 1 / (1 + load(outputs.var + log_at) * information)
        store(outputs.slope + log_at, (d_noise - LOG_NOISE_PULL * log_noise) * damping)
        store(outputs.curvature + log_at, information * damping)


@likelihood
def probit(outputs: Outputs) -> None:
    scale = (2 * load(outputs.y) - 1) / sqrt(1 + load(outputs.var))
    z = load(outputs.mean) * scale
    pdf = 0.3989422804014327 * exp(-0.5 * z * z)
    mills = mills_ratio(absolute(z))
    hazard = where(z > 0, pdf / (1 - pdf * mills), 1 / mills)
    store(outputs.slope, hazard * scale)
    store(outputs.curvature, _clip(hazard * (hazard + z), splat(1)) * scale * scale)


@device_function
def _output_indices(outputs: Any, at: int) -> Any:
    return simd.lane_indices() + at if outputs.rows == 1 else splat(at // LANES)


@device_function
def _row_totals(outputs: Any, lanes: Any) -> Any:
    return shuffles.total(lanes) if outputs.rows == 1 else lanes


@device_function
def _row_maxima(outputs: Any, lanes: Any) -> Any:
    return shuffles.largest(lanes) if outputs.rows == 1 else lanes


@likelihood
def softmax(outputs: Outputs) -> None:
    label = splat(outputs.y[0]) if outputs.rows == 1 else load(outputs.y)
    true_mean = true_var = top = total = first = second = splat(0)
    for at in range(0, outputs.size, LANES):
        wrong = _output_indices(outputs, at) != label
        true_mean = where(wrong, true_mean, load(outputs.mean + at))
        true_var = where(wrong, true_var, load(outputs.var + at))
    true_mean = _row_totals(outputs, true_mean)
    true_var = _row_totals(outputs, true_var)

    margins = odds = outputs.slope
    scales = outputs.curvature
    for at in range(0, outputs.size, LANES):
        scale = 1 / sqrt(1 + 0.39269908169872414 * (true_var + load(outputs.var + at)))
        margin = (load(outputs.mean + at) - true_mean) * scale
        margin = where(simd.lane_indices() < outputs.size - at, margin, -1e30)
        top = maximum(top, margin)
        store(margins + at, margin)
        store(scales + at, where(_output_indices(outputs, at) != label, scale, 0))
    top = _row_maxima(outputs, top)

    for at in range(0, outputs.size, LANES):
        chance = exp(load(margins + at) - top)
        scale = load(scales + at)
        store(odds + at, chance)
        total += chance
        first += chance * scale
        second += chance * scale * scale
    inverse = 1 / _row_totals(outputs, total)
    first = _row_totals(outputs, first) * inverse
    second = _row_totals(outputs, second) * inverse

    for at in range(0, outputs.size, LANES):
        wrong = _output_indices(outputs, at) != label
        p = load(odds + at) * inverse
        scale = load(scales + at)
        store(outputs.slope + at, where(wrong, 0 - p * scale, first))
        store(outputs.curvature + at, where(wrong, p * (1 - p) * scale * scale, second - first * first))


@device_function
def repeats(outputs: Any, weight: Any) -> Any:
    """`ops.pbp.likelihoods.repeats` and its inverse. Deltas take the first, so their squares need the second."""
    explained = splat(0)
    for at in range(0, outputs.size, LANES):
        var = simd.load_first(outputs.var + at, outputs.size - at)
        explained = maximum(explained, var * load(outputs.curvature + at))
    times = weight / maximum(1 + (weight - 1) * _row_maxima(outputs, explained), 1e-6)
    return times, 1 / maximum(times, 1e-20)
