"""Minibatch steps, one core a network. A step has three phases, between which several processes add up their sums.

The probe comes first, as a step whose second phase inverts the Kronecker factors, and which has no third.
"""

from typing import Any

import numpy as np
import torch

from aebgpu.kernels.constants import MOMENTUM
from aebgpu.kernels.cpu import kronecker, likelihoods, simd, slab, sums
from aebgpu.kernels.cpu.gamma import absorb_log_noise
from aebgpu.kernels.cpu.jit import device_function, kernel, section
from aebgpu.kernels.cpu.order import start_order
from aebgpu.kernels.cpu.simd import LANES, load, load_first, maximum, padded, pointer, splat, store, store_first
from aebgpu.kernels.cpu.sums import EXTRAS, GROUP, INVERSE_REPEATS, PAIR, STIFFNESS, Workspace
from aebgpu.kernels.cpu.threads import run_interruptibly
from aebgpu.kernels.stack import Batches, Combine, Stack, Visits

SUM, MEASURE, APPLY = 1, 2, 4
PROBE = -1
_LINE = 16  # floats in a cache line


@section
def _sum(
    cancelled: Any, plan: Any, likelihood: int, network: Any, visit: Any, turn: int, batch: Any, room: Any
) -> None:
    mean, var, noise = network
    start, stop, is_probe = batch
    first = plan[0]
    total = plan[-1]
    slab_size = total.z + EXTRAS
    order = start_order(visit, turn)
    chosen = np.empty((PAIR, LANES), np.int64)
    for at in range(0, 2 * (total.sums + len(noise)), LANES):
        store(room.slopes + at, 0)
    for at in range(0, total.factors if is_probe else 0, LANES):
        store(room.factors + at, 0)
    slab.square_means(plan, mean, room.square)
    for group_start in range(start, stop, GROUP * LANES):
        if cancelled[0]:
            return
        group = room.slabs + (group_start - start) // LANES * slab_size
        slabs = slab.together(LANES, min(GROUP, padded(stop - group_start) // LANES), slab_size)
        for index in range(0, slabs.count, PAIR):
            pair = slab.together(slabs.rows, min(PAIR, slabs.count - index), slab_size)
            kept = group + index * slab_size
            position = group_start + index * LANES
            for own in range(pair.count):
                slab.choose(visit, order, position + own * LANES, stop, first.inputs - 1, chosen[own])
            for own in range(pair.count):
                slab.gather(pointer(visit[0]), chosen[own], first, kept + own * slab_size + first.z)
            slab.forward(plan, pair, mean, var, room.square, kept, room.scratch)
            for own in range(pair.count):
                live = stop - position - own * LANES
                sums.observe(likelihood, plan[-2], noise, visit, chosen[own], live, kept + own * slab_size, room)
            for layer in range(len(plan) - 2, 0, -1):
                sums.backward(plan[layer - 1], plan[layer], mean, var, kept, pair, room)
        for layer in range(len(plan) - 1):
            sums.add_layer(plan[layer], mean, group, slabs, room)
            if is_probe:
                kronecker.add_second_moments(plan[layer], group, slabs, room)


@device_function
def _add_change(changes: Any, weights: Any, inputs: Any, deltas: Any, layer: Any, pair: Any, scratch: Any) -> None:
    slab.apply_weights(scratch, weights, inputs, layer, pair, np.False_)
    for index in range(pair.count):
        own = index * pair.stride
        change = load(changes + index * LANES)
        for at in range(own, own + layer.width * LANES, LANES):
            change += load(scratch + at) * load(deltas + at)
        store(changes + index * LANES, change)


@device_function
def _measure(cancelled: Any, plan: Any, rows: int, room: Any, gain: Any) -> None:
    """Sum up each row's derivative of log Z along the move, as `ops.pbp.adf.damping` needs it."""
    slab_size = plan[-1].z + EXTRAS
    changes = simd.local_tile()
    rise = bend = splat(0)
    for position in range(0, rows, PAIR * LANES):
        if cancelled[0]:
            return
        kept = room.slabs + position // LANES * slab_size
        pair = slab.together(LANES, min(PAIR, padded(rows - position) // LANES), slab_size)
        for index in range(PAIR):
            store(changes + index * LANES, 0)
        for index in range(len(plan) - 1):
            layer = plan[index]
            _add_change(changes, room.step, kept + layer.z, kept + layer.mean, layer, pair, room.scratch)
            if index > 0:
                _add_change(changes, room.square, kept + layer.z_var, kept + layer.var, layer, pair, room.scratch)
        for index in range(pair.count):
            own = kept + index * slab_size
            change = load(changes + index * LANES)
            rise += change
            bend += change * load(own + INVERSE_REPEATS) * change * load(own + STIFFNESS)
    gain[0], gain[1] = simd.totals(rise, bend)


@device_function
def _apply(plan: Any, network: Any, room: Any, gain: Any) -> None:
    mean, _, noise = network
    rise = gain[0]
    bend = gain[1]
    share = maximum(rise / bend, 0) if bend > 0 and bend > rise else splat(1)
    end = plan[-1].weights
    for at in range(0, end, LANES):
        velocity = MOMENTUM * load(room.velocity + at) + share * load(room.step + at)
        store(room.velocity + at, velocity)
        store_first(mean + at, end - at if bend != 0 else 0, load_first(mean + at, end - at) + velocity)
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
    steps: Any,
    bounds: Any,
    probed: Any,
    memories: Any,
    plan: Any,
    likelihood: int,
    means: Any,
    variances: Any,
    noises: Any,
    table: Any,
    turn: int,
    all_sums: Any,
    factors: Any,
    gains: Any,
    rooms: Any,
    starts: Any,
) -> None:
    mode = simd.swap_float_mode(simd.FLUSH_SUBNORMALS)
    total = plan[-1]
    for index in range(thread, len(means), threads):
        slot = thread if phases == SUM | MEASURE | APPLY else index
        memory = pointer(rooms[slot].ctypes.data)
        slopes = pointer(all_sums[slot].ctypes.data)
        room = Workspace(
            square=memory,
            step=memory + starts[0],
            velocity=memory + starts[1],
            spare=memory + starts[2],
            scratch=memory + starts[3],
            slabs=memory + starts[4] + EXTRAS,
            slopes=slopes,
            curvatures=slopes + total.sums,
            tally=slopes + 2 * total.sums,
            factors=pointer(factors[slot].ctypes.data),
        )
        mean = pointer(means[index].ctypes.data)
        var = pointer(variances[index].ctypes.data)
        network = mean, var, noises[index]
        for step in range(*steps):
            start, stop = (0, probed[index]) if step == PROBE else (bounds[index, step], bounds[index, step + 1])
            if phases & SUM:
                _sum(cancelled, plan, likelihood, network, table[index], turn, (start, stop, step == PROBE), room)
            if phases & MEASURE and step == PROBE:
                for layer in range(len(plan) - 1):
                    kronecker.invert_factors(plan[layer], var, memories[index], room)
                for at in range(0, total.weights, LANES):
                    store(room.velocity + at, 0)
            elif phases & MEASURE:
                for layer in range(len(plan) - 1):
                    kronecker.propose(plan[layer], mean, var, room)
                _measure(cancelled, plan, stop - start, room, gains[slot])
            if cancelled[0]:
                break
            if phases & APPLY and step != PROBE:
                _apply(plan, network, room, gains[slot])
    simd.swap_float_mode(mode)


def _whole_lines(floats: Any) -> Any:
    return -(-floats // _LINE) * _LINE


def minibatch(stack: Stack, visits: Visits, turn: int, batches: Batches, combine: Combine) -> None:
    shape, *state = stack
    likelihood = likelihoods.address_of(shape.likelihood)
    plan = slab.lay_out(shape.sizes)
    total = plan[-1]
    sizes = np.c_[batches.probed.numpy(), np.diff(batches.bounds.numpy())]
    square = step = velocity = total["weights"] + LANES
    spare = max(sums.room_to_spare(shape.sizes), kronecker.room_to_spare(shape.sizes))
    slab_size = total["z"] + EXTRAS
    scratch = PAIR * slab_size
    slabs = (sizes.max() // LANES + 1) * slab_size + LANES * LANES  # a transposition reads whole tiles
    starts = _whole_lines(np.array([square, step, velocity, spare, scratch, slabs])).cumsum()

    slots = len(sizes) if combine else min(len(sizes), torch.get_num_threads())
    all_sums = stack.mean.new_empty(slots, _whole_lines(2 * (total["sums"] + shape.noises)))
    factors = stack.mean.new_empty(slots, total["factors"])
    gains = stack.mean.new_empty(slots, _LINE)
    rooms = stack.mean.new_empty(slots, starts[-1])
    arguments = *batches, plan, likelihood, *state, visits.table, turn, all_sums, factors, gains, rooms, starts

    def run(phases: int, first: int, stop: int) -> None:
        work = shape.weights * int(sizes[:, first - PROBE : stop - PROBE].sum())
        run_interruptibly(_steps, slots, work, phases, (first, stop), *arguments)

    steps = batches.bounds.shape[1] - 1
    if combine is None:
        run(SUM | MEASURE | APPLY, PROBE, steps)
        return
    for step in range(PROBE, steps):
        run(SUM, step, step + 1)
        combine(all_sums)
        if step == PROBE:
            combine(factors)
        run(MEASURE, step, step + 1)
        if step != PROBE:
            combine(gains)
            run(APPLY, step, step + 1)
