"""The exact sweep: each network absorbs its rows one at a time, on one core, with its weights in cache.

The first layer has its units along the lanes, so one pass over it applies a row's update and runs the next row
forward. Later layers have their inputs along the lanes, which leaves the delta recursion without sums across lanes.
"""

import functools
from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.cpu import simd
from aebgpu.kernels.cpu.gamma import absorb_log_noise, absorb_precision
from aebgpu.kernels.cpu.jit import device_function, kernel
from aebgpu.kernels.cpu.likelihoods import GAUSSIAN, differentiate, repeats
from aebgpu.kernels.cpu.moments import rectify, rectify_backward
from aebgpu.kernels.cpu.order import row_at, start_order
from aebgpu.kernels.cpu.simd import LANES, load, padded, pointer, splat, store, where
from aebgpu.kernels.cpu.threads import run_in_parallel
from aebgpu.kernels.stack import KINDS, Stack, Visits

# A layer's units keep these fields, one vector of each for every LANES units.
MEAN, VAR, Z, Z_VAR, Z_SQUARE, CDF, DENSITY, D_MEAN, D_VAR, FIELDS = range(0, 10 * LANES, LANES)
PAIR = 2 * LANES  # a vector of weights' means, then their variances
_LAYER = np.dtype(
    [*((name, np.int64) for name in ("inputs", "width", "blocks", "weights", "units")), ("scale", "f4")], True
)


@device_function
def _field(units: Any, unit: int) -> Any:
    return units + (unit // LANES * FIELDS + unit % LANES)


@device_function
def _update_and_forward(weights: Any, units: Any, blocks: int, inputs: int, before: Any, now: Any, back: int) -> None:
    """The first layer's pass. Going `back` on every other row starts with the weights that are still in L1."""
    for block in range(blocks):
        block = blocks - 1 - block if back else block
        at, own = weights + block * inputs * PAIR, units + block * FIELDS
        slope, curvature = load(own + D_MEAN), load(own + D_VAR)
        mean = var = splat(0)
        for i in range(inputs):
            v = load(at + LANES)
            step = v * before[i]
            m = load(at) + step * slope
            v -= step * curvature * step
            store(at, m)
            store(at + LANES, v)
            mean += m * now[i]
            var += v * now[inputs + i]
            at = at + PAIR
        store(own + MEAN, mean)
        store(own + VAR, var)


@device_function
def _queue_update(weights: Any, units: Any, blocks: int, inputs: int, x: Any, inverse: Any) -> int:
    """Leave the first layer's update for its next pass, except where a variance could turn negative."""
    skipped = 0
    for block in range(blocks):
        own = units + block * FIELDS
        slope = load(own + D_MEAN)
        curvature = slope * inverse * slope - 2 * load(own + D_VAR)
        store(own + D_VAR, curvature)
        if simd.count(curvature * load(own + VAR) > 0.99):
            for i in range(inputs):
                at = weights + (block * inputs + i) * PAIR
                step = load(at + LANES) * x[i]
                skipped += _absorb(at, step * slope, step * curvature * step)
            store(own + D_MEAN, 0)
            store(own + D_VAR, 0)
    return skipped


@device_function
def _absorb(at: Any, shift: Any, shrink: Any) -> int:
    mean, var = load(at), load(at + LANES)
    valid = var > shrink
    store(at, where(valid, mean + shift, mean))
    store(at + LANES, where(valid, var - shrink, var))
    return LANES - simd.count(valid)


@device_function
def _rectify_units(units: Any, blocks: int) -> None:
    for block in range(blocks):
        own = units + block * FIELDS
        z, z_var, cdf, density = rectify(load(own + MEAN), load(own + VAR))
        store(own + Z, z)
        store(own + Z_VAR, z_var)
        store(own + Z_SQUARE, z * z + z_var)
        store(own + CDF, cdf)
        store(own + DENSITY, density)
        store(own + D_MEAN, 0)
        store(own + D_VAR, 0)


@device_function
def _rectify_deltas(units: Any, blocks: int) -> None:
    for block in range(blocks):
        own = units + block * FIELDS
        d_mean, d_var = load(own + D_MEAN), load(own + D_VAR)
        d_mean, d_var = rectify_backward(load(own + Z), load(own + CDF), load(own + DENSITY), d_mean, d_var)
        store(own + D_MEAN, d_mean)
        store(own + D_VAR, d_var)


@device_function
def _forward(memory: Any, lower: Any, layer: Any) -> None:
    weights, units, below = memory + layer.weights, memory + layer.units, memory + lower.units
    blocks, scale = lower.blocks, layer.scale
    for j in range(layer.width):
        mean = var = spread_var = splat(0)
        for block in range(blocks):
            m, own = load(weights), below + block * FIELDS
            mean += m * load(own + Z)
            var += load(weights + LANES) * load(own + Z_SQUARE)
            spread_var += m * m * load(own + Z_VAR)
            weights = weights + PAIR
        total_mean, total_var = simd.totals(mean, var + spread_var)
        unit = _field(units, j)
        unit[MEAN], unit[VAR] = total_mean * scale, total_var * scale * scale


@device_function
def _backward(memory: Any, lower: Any, layer: Any, inverse: Any) -> int:
    """Pass a layer's deltas to the layer below, and update its weights."""
    below, blocks, scale, skipped = memory + lower.units, lower.blocks, layer.scale, 0
    for j in range(layer.width - 1, -1, -1):
        unit, at = _field(memory + layer.units, j), memory + (layer.weights + j * blocks * PAIR)
        d_mean, d_var = splat(unit[D_MEAN] * scale), splat(unit[D_VAR] * scale * scale)
        twice = 2 * d_var
        for block in range(blocks):
            m, v, own = load(at), load(at + LANES), below + block * FIELDS
            z, twice_v = load(own + Z), twice * v
            store(own + D_MEAN, load(own + D_MEAN) + d_mean * m + twice_v * z)
            store(own + D_VAR, load(own + D_VAR) + d_var * (m * m + v))
            shift = d_mean * v * z + twice_v * m * load(own + Z_VAR)
            skipped += _absorb(at, shift, shift * inverse * shift - twice_v * v * load(own + Z_SQUARE))
            at = at + PAIR
    return skipped


@device_function
def _observe(kind: int, outputs: int, units: Any, y: Any, targets: int, weight: float, noise: Any, spare: Any) -> Any:
    """Set the outputs' deltas from the likelihood, update the noise, and return the inverse of the row's repeats."""
    size = outputs * LANES
    mean, var, slope, curvature = spare, spare + size, spare + 2 * size, spare + 3 * size
    target, d_noise = spare + 4 * size, spare + 5 * size
    for k in range(outputs):
        store(mean + k * LANES, _field(units, k)[MEAN])
        store(var + k * LANES, _field(units, k)[VAR])
    for k in range(targets):
        store(target + k * LANES, y[k])
    differentiate(kind, outputs, target, noise, mean, var, slope, curvature, d_noise)
    times, inverse = (splat(1), splat(1)) if weight == 1 else repeats(splat(weight), outputs, var, curvature)
    for k in range(outputs):
        g, c, unit = load(slope + k * LANES), load(curvature + k * LANES), _field(units, k)
        unit[D_MEAN], unit[D_VAR] = simd.first(times * g), simd.first(0.5 * times * (g * g - c))
    for k in range(len(noise)):
        a, b = noise[k, 0], noise[k, 1]
        if kind == GAUSSIAN and weight == 1:
            error = np.float64(slope[k * LANES] / curvature[k * LANES])
            noise[k, 0], noise[k, 1] = absorb_precision(a, b, np.float64(var[k * LANES]), error, True)
        else:
            noise[k, 0], noise[k, 1] = absorb_log_noise(
                a, b, np.float64(weight), np.float64(weight * d_noise[k * LANES])
            )
    return inverse


@device_function
def _sweep(plan: Any, kind: int, noise: Any, visit: Any, turn: int, stop: int, memory: Any) -> int:
    first, last, targets = plan[0], plan[-1], max(len(noise), 1)
    inputs, features, scale = first.inputs, first.inputs - 1, first.scale
    now = memory + (last.units + last.blocks * FIELDS)
    before, spare = now + padded(2 * inputs), now + 2 * padded(2 * inputs)
    x, y, row_weights, order = pointer(visit[0]), pointer(visit[1]), pointer(visit[2]), start_order(visit, turn)
    skipped, following = 0, row_at(order, 0)
    for position in range(stop + 1):  # the last round only applies the last row's update
        row, following = following, row_at(order, min(position + 1, stop - 1))
        simd.prefetch_row(x + following * features, features)
        simd.prefetch(y + following * targets)
        now, before = before, now
        for i in range(inputs):
            value = x[row * features + i] * scale if i < features else scale
            now[i], now[inputs + i] = value, value * value
        _update_and_forward(memory, memory + first.units, first.blocks, inputs, before, now, position % 2)
        if position == stop:
            break
        for index in range(1, len(plan)):
            below, layer = plan[index - 1], plan[index]
            _rectify_units(memory + below.units, below.blocks)
            _forward(memory, below, layer)
        weight = row_weights[row] if visit[2] else np.float32(1)
        inverse = _observe(kind, last.width, memory + last.units, y + row * targets, targets, weight, noise, spare)
        for index in range(len(plan) - 1, 0, -1):
            below, layer = plan[index - 1], plan[index]
            skipped += _backward(memory, below, layer, inverse)
            _rectify_deltas(memory + below.units, below.blocks)
        skipped += _queue_update(memory, memory + first.units, first.blocks, inputs, now, inverse)
    return skipped


@kernel
def _sweep_networks(
    thread: int,
    threads: int,
    plan: Any,
    places: Any,
    blank: Any,
    kind: int,
    mean: Any,
    var: Any,
    noise: Any,
    table: Any,
    turn: int,
    stops: Any,
    skipped: Any,
) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    memory = simd.aligned(len(blank))
    for network in range(thread, len(mean), threads):
        if stops[network] == 0:
            continue
        for i in range(len(blank)):
            memory[i] = blank[i]
        for i in range(len(places)):
            memory[places[i]], memory[places[i] + LANES] = mean[network, i], var[network, i]
        start = pointer(memory.ctypes.data)
        skipped[network] += _sweep(plan, kind, noise[network], table[network], turn, stops[network], start)
        for i in range(len(places)):
            mean[network, i], var[network, i] = memory[places[i]], memory[places[i] + LANES]
    simd.swap_float_mode(mode)


@functools.lru_cache(maxsize=8)
def _lay_out(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each layer lies in a core's working memory, where each weight's mean does, and the memory at the start."""
    plan: Any = np.zeros(len(sizes) - 1, _LAYER).view(np.recarray)
    plan.inputs, plan.width = np.add(sizes[:-1], 1), sizes[1:]
    plan.blocks, plan.scale = plan.width // LANES + 1, plan.inputs**-0.5
    extents = np.r_[plan.inputs[0] * plan.blocks[0] * PAIR, plan.blocks[:-1] * plan.width[1:] * PAIR]
    starts = np.cumsum([0, *extents, *(plan.blocks * FIELDS)])
    plan.weights, plan.units = starts[:-1].reshape(2, -1)

    blank = np.zeros(starts[-1] + 4 * (plan.inputs[0] + LANES) + 6 * LANES * sizes[-1], np.float32)
    blank[: plan.units[0]].reshape(-1, 2, LANES)[:, 1] = 1e-30  # padding never counts as a skipped update
    places = []
    for index, layer in enumerate(plan):
        unit, i = np.ogrid[: layer.width + 1, : layer.inputs]
        if index == 0:
            at = (unit // LANES * layer.inputs + i) * PAIR + unit % LANES
            blank[at[-1, -1]] = 1 / layer.scale  # one more unit, which is always 1, feeds the next layer's biases
        else:
            at = layer.weights + (unit * plan.blocks[index - 1] + i // LANES) * PAIR + i % LANES
            blank[layer.units + layer.width // LANES * FIELDS + layer.width % LANES + MEAN] = 1
        places.append(at[:-1].ravel())
    return np.asarray(plan), np.concatenate(places), blank


def sweep(stack: Stack, visits: Visits, turn: int, stops: Tensor, skipped: Tensor) -> None:
    shape, *state = stack
    arguments = *_lay_out(shape.sizes), KINDS.index(shape.likelihood), *state, visits.table, turn, stops, skipped
    run_in_parallel(_sweep_networks, len(stops), shape.weights * sum(stops.tolist()), *arguments)
