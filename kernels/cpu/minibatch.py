"""Minibatch steps, one core a network. A step has three phases, between which several processes add up their sums."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.cpu import likelihoods, simd, slab
from aebgpu.kernels.cpu.gamma import absorb_log_noise
from aebgpu.kernels.cpu.jit import device_function, kernel, subroutine
from aebgpu.kernels.cpu.moments import rectify_backward
from aebgpu.kernels.cpu.order import start_order
from aebgpu.kernels.cpu.simd import LANES, load, maximum, padded, pointer, splat, store
from aebgpu.kernels.cpu.slab import apply_weights, multiply
from aebgpu.kernels.cpu.threads import run_in_parallel
from aebgpu.kernels.stack import Combine, Stack, Visits

SUM, MEASURE, APPLY = 1, 2, 4
STIFFNESS, INVERSE_REPEATS, EXTRAS = -2 * LANES, -LANES, 2 * LANES  # the rows' extras lie just before their slab
_GROUP = 8  # slabs whose sums share one addition across the lanes


@device_function
def _observe(
    kind: int, layer: Any, noise: Any, visit: Any, chosen: Any, live: int, kept: Any, spare: Any, tally: Any
) -> Any:
    """Replace the outputs' moments by their deltas, add to the noises' sums, and return the rows' extras."""
    size, targets = layer.width * LANES, max(len(noise), 1)
    weights = spare
    outputs = likelihoods.locate_outputs(LANES, size, kept + layer.mean, kept + layer.var, spare + LANES)
    _, _, y, base, mean, var, slope, curvature, d_noise = outputs
    for k in range(len(noise)):
        store(base + k * LANES, noise[k, 1] / (noise[k, 0] - 1))
    for lane in range(LANES):
        weights[lane] = 0 if lane >= live else pointer(visit[2])[chosen[lane]] if visit[2] else 1
        for k in range(targets):
            y[k * LANES + lane] = pointer(visit[1])[chosen[lane] * targets + k]
    likelihoods.differentiate(kind, outputs)
    weight, bent, sloped = load(weights), splat(0), splat(0)
    times, inverse = likelihoods.repeats(outputs, weight)
    for at in range(0, size, LANES):
        g, c = load(slope + at), load(curvature + at)
        bent += load(var + at) * maximum(c, 0)
        sloped += load(var + at) * g * g
        store(mean + at, times * g)
        store(var + at, 0.5 * times * (g * g - c))
    for k in range(len(noise)):
        count, change = simd.totals(weight, weight * load(d_noise + k * LANES))
        tally[2 * k] += count
        tally[2 * k + 1] += change
    return maximum(bent / maximum(sloped, 1e-20), 1), inverse


@device_function
def _backward(layer: Any, below: Any, mean: Any, var: Any, square: Any, kept: Any, scratch: Any) -> None:
    """Replace the moments of the layer below by their deltas."""
    d_mean, d_var, through_var = kept + below.mean, kept + below.var, scratch + layer.z_square
    for out, weights, deltas in ((d_mean, mean, layer.mean), (through_var, var, layer.var), (d_var, square, layer.var)):
        multiply(
            out, LANES, weights + layer.weights, 1, layer.inputs, kept + deltas, LANES, below.width, layer.width, False
        )
    z, cdf, density, scale = kept + layer.z, scratch + layer.cdf, scratch + layer.density, layer.scale
    for at in range(0, below.width * LANES, LANES):
        by_mean = (load(d_mean + at) + 2 * load(z + at) * load(through_var + at)) * scale
        by_var = (load(d_var + at) + load(through_var + at)) * (scale * scale)
        by_mean, by_var = rectify_backward(
            load(z + at) * (1 / scale), load(cdf + at), load(density + at), by_mean, by_var
        )
        store(d_mean + at, by_mean)
        store(d_var + at, by_var)


@device_function
def _sum_first_layer(layer: Any, rows: Any, kept: Any, slopes: Any, curvatures: Any) -> None:
    stride, d_mean, bends = padded(layer.inputs), kept + layer.mean, kept + layer.var
    for at in range(0, layer.width * LANES, LANES):
        store(bends + at, load(d_mean + at) * load(kept + INVERSE_REPEATS) * load(d_mean + at) - 2 * load(bends + at))
    for i in range(0, stride, LANES):
        multiply(slopes + i, stride, d_mean, LANES, 1, rows + i, stride, layer.width, LANES, True)
        for at in range(i, LANES * stride, stride):
            store(rows + at, load(rows + at) * load(rows + at))
        multiply(curvatures + i, stride, bends, LANES, 1, rows + i, stride, layer.width, LANES, True)


@device_function
def _sum_layer(layer: Any, mean: Any, kept: Any, slab_size: int, slabs: int, slopes: Any, curvatures: Any) -> None:
    stride = padded(layer.inputs)
    for i in range(layer.inputs):
        z, z_var = kept + (layer.z + i * LANES), kept + (layer.z_var + i * LANES)
        for j in range(layer.width):
            d_mean, d_var = kept + (layer.mean + j * LANES), kept + (layer.var + j * LANES)
            twice_mean = splat(2 * mean[layer.weights + j * layer.inputs + i])
            slope = squares = bends = splat(0)
            for at in range(0, slabs * slab_size, slab_size):
                g = load(d_mean + at) * load(z + at) + twice_mean * (load(d_var + at) * load(z_var + at))
                slope += g
                squares += g * load(kept + (at + INVERSE_REPEATS)) * g
                bends += load(d_var + at) * (load(z + at) * load(z + at) + load(z_var + at))
            total_slope, total_curvature = simd.totals(slope, squares - 2 * bends)
            slopes[layer.sums + j * stride + i] += total_slope
            curvatures[layer.sums + j * stride + i] += total_curvature


@subroutine
def _sum(
    plan: Any,
    kind: int,
    mean: Any,
    var: Any,
    noise: Any,
    visit: Any,
    turn: int,
    start: int,
    stop: int,
    sums: Any,
    memory: Any,
) -> None:
    first, total, order, chosen = plan[0], plan[-1], start_order(visit, turn), np.empty(LANES, np.int64)
    square, _, scratch, rows, spare, slabs = memory
    slab_size, curvatures, tally = total.z + EXTRAS, sums + total.sums, sums + 2 * total.sums
    for i in range(2 * total.sums + 2 * len(noise)):
        sums[i] = 0
    for i in range(plan[1].weights, total.weights):
        square[i] = mean[i] * mean[i]
    for group in range(start, stop, _GROUP * LANES):
        grouped = slabs + (group - start) // LANES * slab_size
        count = min(_GROUP, padded(stop - group) // LANES)
        for index in range(count):
            kept, position = grouped + index * slab_size, group + index * LANES
            slab.gather(visit, order, position, stop, first, chosen, rows)
            slab.forward(plan, rows, mean, var, square, kept, scratch)
            extras = _observe(kind, plan[-2], noise, visit, chosen, stop - position, kept, spare, tally)
            store(kept + STIFFNESS, extras[0])
            store(kept + INVERSE_REPEATS, extras[1])
            for layer in range(len(plan) - 2, 0, -1):
                _backward(plan[layer], plan[layer - 1], mean, var, square, kept, scratch)
            _sum_first_layer(first, rows, kept, sums, curvatures)
        for layer in range(1, len(plan) - 1):
            _sum_layer(plan[layer], mean, grouped, slab_size, count, sums, curvatures)


@device_function
def _batch_var(var: np.float32, curvature: np.float32) -> np.float32:
    return var / max(np.float32(1) + var * curvature, np.float32(0.5))


@subroutine
def _measure(plan: Any, mean: Any, var: Any, count: int, sums: Any, memory: Any, gain: Any) -> None:
    """Find the undamped step, and each row's derivative of log Z along it."""
    total = plan[-1]
    moved_square, step, _, _, spare, slabs = memory
    for index in range(len(plan) - 1):
        layer = plan[index]
        inputs = layer.inputs
        for j in range(layer.width):
            flat, slopes = layer.weights + j * inputs, sums + (layer.sums + j * padded(inputs))
            curvatures = slopes + total.sums
            for i in range(inputs):
                step[flat + i] = _batch_var(var[flat + i], curvatures[i]) * slopes[i]
    for i in range(plan[1].weights, total.weights):
        moved_square[i] = np.float32(2) * mean[i] * step[i]
    rise = bend = splat(0)
    for position in range(0, count, LANES):
        kept, change = slabs + position // LANES * (total.z + EXTRAS), splat(0)
        for index in range(len(plan) - 1):
            layer = plan[index]
            for weights, inputs, deltas in ((step, layer.z, layer.mean), (moved_square, layer.z_var, layer.var)):
                apply_weights(spare, weights + layer.weights, kept + inputs, layer, False)
                for at in range(0, layer.width * LANES, LANES):
                    change += load(spare + at) * load(kept + (deltas + at))
                if index == 0:  # its inputs have no variance
                    break
        rise += change
        bend += change * load(kept + INVERSE_REPEATS) * change * load(kept + STIFFNESS)
    gain[0], gain[1] = simd.totals(rise, bend)


@subroutine
def _apply(plan: Any, mean: Any, var: Any, noise: Any, sums: Any, step: Any, gain: Any) -> None:
    total = plan[-1]
    share = max(gain[0] / gain[1], np.float32(0)) if gain[1] > max(gain[0], 0) else np.float32(1)
    for index in range(len(plan) - 1):
        layer = plan[index]
        inputs = layer.inputs
        for j in range(layer.width):
            flat, curvatures = layer.weights + j * inputs, sums + (total.sums + layer.sums + j * padded(inputs))
            for i in range(inputs):
                var[flat + i] = _batch_var(var[flat + i], share * curvatures[i])
    for i in range(total.weights):
        mean[i] += share * step[i]
    for k in range(len(noise)):
        count, change = np.float64(sums[2 * total.sums + 2 * k]), np.float64(sums[2 * total.sums + 2 * k + 1])
        noise[k, 0], noise[k, 1] = absorb_log_noise(noise[k, 0], noise[k, 1], count, change)


@kernel
def _steps(
    thread: int,
    threads: int,
    phases: int,
    bounds: Any,
    plan: Any,
    kind: int,
    means: Any,
    variances: Any,
    noises: Any,
    table: Any,
    turn: int,
    all_sums: Any,
    gains: Any,
    memories: Any,
    starts: Any,
) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    for network in range(thread, len(means), threads):
        slot = thread if phases == SUM | MEASURE | APPLY else network
        base, sums, gain = pointer(memories[slot].ctypes.data), pointer(all_sums[slot].ctypes.data), gains[slot]
        memory = (
            base,
            base + starts[0],
            base + starts[1],
            base + starts[2],
            base + starts[3],
            base + (starts[4] + EXTRAS),
        )
        mean, var, noise = pointer(means[network].ctypes.data), pointer(variances[network].ctypes.data), noises[network]
        for step in range(bounds.shape[1] - 1):
            start, stop = bounds[network, step], bounds[network, step + 1]
            if phases & SUM:
                _sum(plan, kind, mean, var, noise, table[network], turn, start, stop, sums, memory)
            if phases & MEASURE:
                _measure(plan, mean, var, stop - start, sums, memory, gain)
            if phases & APPLY:
                _apply(plan, mean, var, noise, sums, memory[1], gain)
    simd.swap_float_mode(mode)


def minibatch(stack: Stack, visits: Visits, turn: int, bounds: Tensor, combine: Combine) -> None:
    shape, networks = stack.shape, len(bounds)
    plan = slab.lay_out(shape.sizes)
    total, batches = plan[-1], bounds.diff()
    pieces = [
        *[total["weights"]] * 2,
        total["z_square"],
        LANES * (shape.sizes[0] + LANES),
        LANES + likelihoods.room_for_outputs(LANES * max(shape.sizes[1:])),
        (int(batches.max()) // LANES + 1) * (total["z"] + EXTRAS),
    ]
    starts = np.cumsum(-(-np.array(pieces) // 16) * 16)  # in cache lines
    slots = networks if combine else min(networks, torch.get_num_threads())
    sizes = (2 * total["sums"] + 16 * (shape.noises // 8 + 1), 16, starts[-1])
    sums, gains, memory = (torch.empty(slots, size, dtype=torch.float32) for size in sizes)
    arguments = (
        plan,
        likelihoods.address_of(shape.likelihood),
        *stack[1:],
        visits.table,
        turn,
        sums,
        gains,
        memory,
        starts,
    )
    work = shape.weights * int(batches.sum())
    if combine is None:
        return run_in_parallel(_steps, slots, work, SUM | MEASURE | APPLY, bounds, *arguments)
    for step in range(batches.shape[1]):
        for phase, result in ((SUM, sums), (MEASURE, gains), (APPLY, None)):
            run_in_parallel(
                _steps, slots, work // batches.shape[1], phase, bounds[:, step : step + 2].contiguous(), *arguments
            )
            if result is not None:
                combine(result)
    return None
