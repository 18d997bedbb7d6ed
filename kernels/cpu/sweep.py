"""The exact sweep: each network absorbs its rows one at a time, on one core, with its weights in cache.

The first layer has its units along the lanes, so one pass over it applies a row's update and runs the next row
forward, and leaves out the inputs that are zero in both. Later layers have their inputs along the lanes, which leaves
the delta recursion without sums across lanes.
"""

from typing import Any

import numpy as np
from torch import Tensor

from aebgpu.kernels.cpu import likelihoods, packing, shuffles, simd
from aebgpu.kernels.cpu.gamma import absorb_log_noise, absorb_precision
from aebgpu.kernels.cpu.jit import device_function, kernel, section
from aebgpu.kernels.cpu.moments import rectify, rectify_backward
from aebgpu.kernels.cpu.order import row_at, start_order
from aebgpu.kernels.cpu.packing import PAIR, locate
from aebgpu.kernels.cpu.shuffles import QUAD
from aebgpu.kernels.cpu.simd import LANES, absolute, load, padded, pointer, splat, store, where
from aebgpu.kernels.cpu.slab import read_inputs
from aebgpu.kernels.cpu.threads import run_interruptibly
from aebgpu.kernels.stack import GAUSSIAN, Stack, Visits

_DENSE = 0.85  # a share of active inputs above which their list costs more than it saves
_RISKY = 0.99  # a share of a variance that, with rounding, might be all of it


@device_function
def _read_row(x: Any, first: Any, now: Any, before: Any, active: Any) -> int:
    """Put a row's scaled inputs and their squares in `now`, and list and count those `active` in it or `before`."""
    squares = now + padded(first.inputs)
    count = 0
    for i in range(0, first.inputs, LANES):
        inputs = read_inputs(x, i, first)
        store(now + i, inputs)
        store(squares + i, inputs * inputs)
        nonzero = absolute(inputs) + absolute(load(before + i)) != 0
        shuffles.list_lanes(active + count, nonzero, i)
        count += simd.count(nonzero)
    return count


@device_function
def _absorb(at: Any, mean: Any, var: Any) -> int:
    """Store a vector of weights, except those whose variance would not stay positive, and count these."""
    valid = var > 0
    old_var = load(at + LANES)
    store(at, where(valid, mean, load(at)))
    store(at + LANES, where(valid, var, old_var))
    return simd.count(old_var > 0) - simd.count(valid)


@device_function
def _update_and_forward(first: Any, before: Any, now: Any, active: Any, count: int, back: int) -> None:
    """The first layer's pass. Going `back` on every other row starts with the weights that are still in L1."""
    squares = now + padded(first.inputs)
    dense = count > _DENSE * first.inputs
    for step in range(0, first.size, LANES):
        unit = first.size - LANES - step if back else step
        weights = first.weights + 2 * unit * first.inputs
        slope = load(first.d_mean + unit)
        curvature = load(first.d_var + unit)
        mean = var = other_mean = other_var = splat(0)  # two sums take turns, so that neither waits for the last
        for index in range(first.inputs if dense else count):
            i = index if dense else shuffles.listed(active + index)
            at = weights + i * PAIR
            v = load(at + LANES)
            gain = v * before[i]
            m = load(at) + gain * slope
            v -= gain * curvature * gain
            store(at, m)
            store(at + LANES, v)
            mean, other_mean = other_mean, mean + m * now[i]
            var, other_var = other_var, var + v * squares[i]
        store(first.mean + unit, mean + other_mean)
        store(first.var + unit, var + other_var)


@device_function
def _queue_update(first: Any, inputs: Any, inverse: Any) -> int:
    """Leave the first layer's update for its next pass, except where a variance could turn negative."""
    skipped = 0
    for unit in range(0, first.size, LANES):
        slope = load(first.d_mean + unit)
        curvature = slope * inverse * slope - 2 * load(first.d_var + unit)
        store(first.d_var + unit, curvature)
        if simd.count(curvature * load(first.var + unit) > _RISKY):
            for i in range(first.inputs):
                at = first.weights + (2 * unit * first.inputs + i * PAIR)
                v = load(at + LANES)
                gain = v * inputs[i]
                skipped += _absorb(at, load(at) + gain * slope, v - gain * curvature * gain)
            store(first.d_mean + unit, 0)
            store(first.d_var + unit, 0)
    return skipped


@device_function
def _rectify(layer: Any) -> None:
    for unit in range(0, layer.size, LANES):
        z, z_var, cdf, density = rectify(load(layer.mean + unit), load(layer.var + unit))
        store(layer.z + unit, z)
        store(layer.z_var + unit, z_var)
        store(layer.z_square + unit, z * z + z_var)
        store(layer.cdf + unit, cdf)
        store(layer.density + unit, density)


@device_function
def _add_products(sums: Any, at: Any, below: Any, i: int) -> Any:
    mean, var = sums
    m = load(at)
    mean += m * load(below.z + i)
    var += load(at + LANES) * load(below.z_square + i)
    return mean, var + m * m * load(below.z_var + i)


@device_function
def _forward(below: Any, layer: Any) -> None:
    for unit in range(0, layer.height, QUAD):
        a = b = c = d = splat(0), splat(0)
        for i in range(0, below.size, LANES):
            at = layer.weights + (2 * i * layer.height + unit * PAIR)
            a = _add_products(a, at, below, i)
            b = _add_products(b, at + PAIR, below, i)
            c = _add_products(c, at + 2 * PAIR, below, i)
            d = _add_products(d, at + 3 * PAIR, below, i)
        store(layer.mean_quads + unit * (LANES // QUAD), shuffles.quad_sums(a[0], b[0], c[0], d[0]))
        store(layer.var_quads + unit * (LANES // QUAD), shuffles.quad_sums(a[1], b[1], c[1], d[1]))
    for unit in range(0, layer.size, LANES):
        mean = shuffles.join_quad_sums(layer.mean_quads + unit * (LANES // QUAD))
        var = shuffles.join_quad_sums(layer.var_quads + unit * (LANES // QUAD))
        store(layer.mean + unit, mean * layer.scale)
        store(layer.var + unit, var * (layer.scale * layer.scale))


@device_function
def _scale_deltas(layer: Any) -> bool:
    """Fold the scale into the deltas, double those of the variances, and say whether a variance could turn negative.

    No weight loses more than 2 (δm² v + δv² v² + |δv| v) of its variance, where v is the variance of its unit.
    """
    risky = 0
    for unit in range(0, layer.size, LANES):
        d_mean = load(layer.d_mean + unit)
        d_var = load(layer.d_var + unit)
        var = load(layer.var + unit)
        bend = absolute(d_var) * var
        risky += simd.count(d_mean * d_mean * var + bend * bend + bend > _RISKY / 2)
        store(layer.d_mean + unit, d_mean * layer.scale)
        store(layer.d_var + unit, d_var * (layer.scale * (layer.scale + layer.scale)))
    return risky > 0


@device_function
def _backward(below: Any, layer: Any, weighted: bool, inverse: Any) -> int:
    """Pass a layer's deltas to the layer below, and update its weights."""
    guarded = _scale_deltas(layer) or weighted
    skipped = 0
    for i in range(0, below.size, LANES):
        weights = layer.weights + 2 * i * layer.height
        z = load(below.z + i)
        z_var = load(below.z_var + i)
        z_square = load(below.z_square + i)
        by_mean = by_var = through_var = splat(0)
        for unit in range(layer.width):
            at = weights + unit * PAIR
            m = load(at)
            v = load(at + LANES)
            d_mean = splat(layer.d_mean[unit])
            twice_d_var = splat(layer.d_var[unit])
            pull = twice_d_var * m
            growth = twice_d_var * v
            by_mean += d_mean * m
            by_var += pull * m
            through_var += growth
            slope = d_mean * z + pull * z_var
            shift = slope * v
            if guarded:
                skipped += _absorb(at, m + shift, v + v * (growth * z_square - slope * inverse * shift))
            else:
                store(at, m + shift)
                store(at + LANES, v + v * (growth * z_square - slope * shift))
        by_mean += z * through_var
        by_var = 0.5 * (by_var + through_var)
        by_mean, by_var = rectify_backward(z, load(below.cdf + i), load(below.density + i), by_mean, by_var)
        store(below.d_mean + i, by_mean)
        store(below.d_var + i, by_var)
    return skipped


@device_function
def _set_output_deltas(outputs: Any, last: Any, weight: float) -> Any:
    """Returns the inverse of the row's repeats."""
    times = inverse = splat(1)
    if weight != 1:
        times, inverse = likelihoods.repeats(outputs, splat(weight))
    for unit in range(0, last.size, LANES):
        slope = load(outputs.slope + unit)
        bend = slope * slope - load(outputs.curvature + unit)
        store(last.d_mean + unit, times * slope)
        store(last.d_var + unit, 0.5 * times * bend)
    return inverse


@device_function
def _update_noise(noise: Any, outputs: Any, weight: float, published: bool) -> None:
    """The `published` update holds for Gaussian noise and rows of weight one."""
    for k in range(len(noise)):
        a = noise[k, 0]
        b = noise[k, 1]
        if published and weight == 1:
            error = np.float64(outputs.slope[k] / outputs.curvature[k])
            a, b = absorb_precision(a, b, np.float64(outputs.var[k]), error, True)
        else:
            a, b = absorb_log_noise(a, b, np.float64(weight), np.float64(weight * outputs.d_noise[k]))
        noise[k, 0] = a
        noise[k, 1] = b


@section
def _sweep(
    cancelled: Any,
    plan: Any,
    likelihood: int,
    published: bool,
    noise: Any,
    visit: Any,
    turn: int,
    stop: int,
    memory: Any,
) -> int:
    first = locate(plan[0], memory)
    last = locate(plan[-1], memory)
    features = first.inputs - 1
    targets = max(len(noise), 1)
    now = memory
    before = now + 2 * padded(first.inputs)
    active = before + 2 * padded(first.inputs)
    outputs = likelihoods.locate_outputs(1, last.width, last.mean, last.var, active + padded(first.inputs))
    x = pointer(visit[0])
    y = pointer(visit[1])
    row_weights = pointer(visit[2])
    order = start_order(visit, turn)
    row = row_at(order, 0)
    following = row_at(order, min(1, stop - 1))
    count = _read_row(x + row * features, first, now, before, active)
    skipped = 0
    for position in range(stop + 1):
        weight = row_weights[row] if visit[2] else np.float32(1)
        for k in range(targets):
            outputs.y[k] = y[row * targets + k]
        for k in range(len(noise)):
            outputs.noise[k] = noise[k, 1] / (noise[k, 0] - 1)
        _update_and_forward(first, before, now, active, count, position % 2)
        if position == stop or cancelled[0]:  # the last round only applies the last row's update
            break
        for index in range(1, len(plan)):
            below = locate(plan[index - 1], memory)
            _rectify(below)
            _forward(below, locate(plan[index], memory))
        likelihoods.differentiate(likelihood, outputs)

        # The core fetches the next rows while it waits for the likelihood's long chain of operations.
        row = following
        now, before = before, now
        count = _read_row(x + row * features, first, now, before, active)
        following = row_at(order, min(position + 2, stop - 1))
        simd.prefetch_row(x + following * features, features)
        simd.prefetch(y + following * targets)

        inverse = _set_output_deltas(outputs, last, weight)
        for index in range(len(plan) - 1, 0, -1):
            skipped += _backward(locate(plan[index - 1], memory), locate(plan[index], memory), weight != 1, inverse)
        skipped += _queue_update(first, before, inverse)
        _update_noise(noise, outputs, weight, published)
    return skipped


@kernel
def _sweep_networks(
    thread: int,
    threads: int,
    cancelled: Any,
    plan: Any,
    floats: int,
    likelihood: int,
    published: bool,
    means: Any,
    variances: Any,
    noises: Any,
    table: Any,
    turn: int,
    stops: Any,
    skipped: Any,
) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    room = simd.aligned(floats)
    for network in range(thread, len(means), threads):
        stop = stops[network]
        if stop == 0:
            continue
        memory = pointer(room.ctypes.data)
        mean = pointer(means[network].ctypes.data)
        var = pointer(variances[network].ctypes.data)
        for at in range(0, floats, LANES):
            store(memory + at, 0)
        packing.exchange(plan, memory, mean, var, True)
        skipped[network] += _sweep(
            cancelled, plan, likelihood, published, noises[network], table[network], turn, stop, memory
        )
        packing.exchange(plan, memory, mean, var, False)
    simd.swap_float_mode(mode)


def sweep(stack: Stack, visits: Visits, turn: int, stops: Tensor, skipped: Tensor) -> None:
    shape, *state = stack
    likelihood = likelihoods.address_of(shape.likelihood), shape.likelihood == GAUSSIAN
    arguments = *packing.lay_out(shape.sizes), *likelihood, *state, visits.table, turn, stops, skipped
    run_interruptibly(_sweep_networks, len(stops), shape.weights * sum(stops.tolist()), *arguments)
