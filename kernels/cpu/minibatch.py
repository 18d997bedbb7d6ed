"""Minibatch steps, one core a network. A step has three phases, between which several processes add up their sums."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.cpu import likelihoods, simd, slab, sums
from aebgpu.kernels.cpu.gamma import absorb_log_noise
from aebgpu.kernels.cpu.jit import device_function, kernel, section
from aebgpu.kernels.cpu.order import start_order
from aebgpu.kernels.cpu.simd import LANES, load, load_first, maximum, padded, pointer, splat, store, store_first
from aebgpu.kernels.cpu.sums import EXTRAS, GROUP, INVERSE_REPEATS, STIFFNESS, Workspace
from aebgpu.kernels.cpu.threads import run_interruptibly
from aebgpu.kernels.stack import Combine, Stack, Visits

SUM, MEASURE, APPLY = 1, 2, 4
_LINE = 16  # floats in a cache line


@section
def _sum(
    cancelled: Any, plan: Any, likelihood: int, network: Any, visit: Any, turn: int, batch: Any, room: Any
) -> None:
    mean, var, noise = network
    start, stop = batch
    first = plan[0]
    total = plan[-1]
    slab_size = total.z + EXTRAS
    order = start_order(visit, turn)
    chosen = np.empty(LANES, np.int64)
    for at in range(0, 2 * (total.sums + len(noise)), LANES):
        store(room.slopes + at, 0)
    slab.square_means(plan, mean, room.square)
    for group_start in range(start, stop, GROUP * LANES):
        if cancelled[0]:
            return
        group = room.slabs + (group_start - start) // LANES * slab_size
        slabs = min(GROUP, padded(stop - group_start) // LANES)
        for index in range(slabs):
            kept = group + index * slab_size
            scratch = room.scratch + index * total.z_square
            position = group_start + index * LANES
            slab.choose(visit, order, position, stop, first.inputs - 1, chosen)
            slab.gather(pointer(visit[0]), chosen, first, kept + first.z)
            slab.forward(plan, np.int64(LANES), mean, var, room.square, kept, scratch)
            sums.observe(likelihood, plan[-2], noise, visit, chosen, stop - position, kept, room)
            for layer in range(len(plan) - 2, 0, -1):
                sums.backward(plan[layer - 1], plan[layer], mean, var, kept, scratch, room)
        sums.add_first_layer(plan, group, slabs, room)
        for layer in range(1, len(plan) - 1):
            sums.add_layer(plan[layer], total, mean, group, slabs, visit[2] != 0, room)


@device_function
def _batch_var(var: Any, curvature: Any) -> Any:
    return var / maximum(1 + var * curvature, 0.5)


@device_function
def _propose(layer: Any, mean: Any, var: Any, room: Any) -> None:
    """Find a layer's undamped step, and put in `room.square` how fast that changes the squared means."""
    for unit in range(layer.width):
        for i in range(0, layer.inputs, LANES):
            at = layer.weights + unit * layer.inputs + i
            sum_at = layer.sums + unit * padded(layer.inputs) + i
            left = layer.inputs - i
            step = _batch_var(load_first(var + at, left), load(room.curvatures + sum_at)) * load(room.slopes + sum_at)
            store(room.step + at, step)
            if layer.weights > 0:  # the first layer's inputs have no variance
                store(room.square + at, 2 * load_first(mean + at, left) * step)


@device_function
def _change(weights: Any, inputs: Any, deltas: Any, layer: Any, spare: Any) -> Any:
    slab.apply_weights(spare, weights, inputs, layer, np.int64(LANES), np.False_)
    change = splat(0)
    for at in range(0, layer.width * LANES, LANES):
        change += load(spare + at) * load(deltas + at)
    return change


@device_function
def _measure(cancelled: Any, plan: Any, rows: int, room: Any, gain: Any) -> None:
    """Sum up each row's derivative of log Z along the step, as `ops.pbp.adf.damping` needs it."""
    rise = bend = splat(0)
    for position in range(0, rows, LANES):
        if cancelled[0]:
            return
        kept = room.slabs + position // LANES * (plan[-1].z + EXTRAS)
        change = splat(0)
        for index in range(len(plan) - 1):
            layer = plan[index]
            change += _change(room.step, kept + layer.z, kept + layer.mean, layer, room.spare)
            if index > 0:
                change += _change(room.square, kept + layer.z_var, kept + layer.var, layer, room.spare)
        rise += change
        bend += change * load(kept + INVERSE_REPEATS) * change * load(kept + STIFFNESS)
    gain[0], gain[1] = simd.totals(rise, bend)


@device_function
def _apply(plan: Any, network: Any, room: Any, gain: Any) -> None:
    mean, var, noise = network
    rise = gain[0]
    bend = gain[1]
    share = maximum(rise / bend, 0) if bend > 0 and bend > rise else splat(1)
    for index in range(len(plan) - 1):
        layer = plan[index]
        for unit in range(layer.width):
            for i in range(0, layer.inputs, LANES):
                at = layer.weights + unit * layer.inputs + i
                left = layer.inputs - i
                curvature = load(room.curvatures + layer.sums + unit * padded(layer.inputs) + i)
                store_first(var + at, left, _batch_var(load_first(var + at, left), share * curvature))
    end = plan[-1].weights
    for at in range(0, end, LANES):
        store_first(mean + at, end - at, load_first(mean + at, end - at) + share * load(room.step + at))
    for k in range(len(noise)):
        count = np.float64(room.tally[2 * k])
        change = np.float64(room.tally[2 * k + 1])
        noise[k, 0], noise[k, 1] = absorb_log_noise(noise[k, 0], noise[k, 1], count, change)


@kernel
def _steps(
    thread: int,
    threads: int,
    cancelled: Any,
    phases: int,
    bounds: Any,
    plan: Any,
    likelihood: int,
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
    total = plan[-1]
    for index in range(thread, len(means), threads):
        slot = thread if phases == SUM | MEASURE | APPLY else index
        memory = pointer(memories[slot].ctypes.data)
        slopes = pointer(all_sums[slot].ctypes.data)
        room = Workspace(
            square=memory,
            step=memory + starts[0],
            spare=memory + starts[1],
            scratch=memory + starts[2],
            slabs=memory + starts[3] + EXTRAS,
            slopes=slopes,
            curvatures=slopes + total.sums,
            tally=slopes + 2 * total.sums,
        )
        mean = pointer(means[index].ctypes.data)
        var = pointer(variances[index].ctypes.data)
        network = mean, var, noises[index]
        for step in range(bounds.shape[1] - 1):
            start = bounds[index, step]
            stop = bounds[index, step + 1]
            if phases & SUM:
                _sum(cancelled, plan, likelihood, network, table[index], turn, (start, stop), room)
            if phases & MEASURE:
                for layer in range(len(plan) - 1):
                    _propose(plan[layer], mean, var, room)
                _measure(cancelled, plan, stop - start, room, gains[slot])
            if cancelled[0]:
                break
            if phases & APPLY:
                _apply(plan, network, room, gains[slot])
    simd.swap_float_mode(mode)


def _whole_lines(floats: Any) -> Any:
    return -(-floats // _LINE) * _LINE


def minibatch(stack: Stack, visits: Visits, turn: int, bounds: Tensor, combine: Combine) -> None:
    shape, *state = stack
    likelihood = likelihoods.address_of(shape.likelihood)
    plan = slab.lay_out(shape.sizes)
    total = plan[-1]
    batches = np.diff(bounds.numpy())
    square = step = total["weights"] + LANES
    scratch = GROUP * total["z_square"]
    slabs = (batches.max() // LANES + 1) * (total["z"] + EXTRAS)
    starts = _whole_lines(np.array([square, step, sums.room_to_spare(shape.sizes), scratch, slabs])).cumsum()

    slots = len(bounds) if combine else min(len(bounds), torch.get_num_threads())
    all_sums = stack.mean.new_empty(slots, _whole_lines(2 * (total["sums"] + shape.noises)))
    gains = stack.mean.new_empty(slots, _LINE)
    memories = stack.mean.new_empty(slots, starts[-1])
    arguments = plan, likelihood, *state, visits.table, turn, all_sums, gains, memories, starts

    work = shape.weights * int(batches.sum())
    if combine is None:
        run_interruptibly(_steps, slots, work, SUM | MEASURE | APPLY, bounds, *arguments)
        return
    for index, batch in enumerate(batches.T):
        one_step = bounds[:, index : index + 2].contiguous()
        work = shape.weights * int(batch.sum())
        for phase, result in ((SUM, all_sums), (MEASURE, gains), (APPLY, None)):
            run_interruptibly(_steps, slots, work, phase, one_step, *arguments)
            if result is not None:
                combine(result)
