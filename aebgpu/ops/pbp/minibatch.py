"""Minibatch steps: networks absorb many rows at once, by a Kronecker-factored move that is damped not to overshoot."""

from collections.abc import Callable

import torch
from torch import Tensor

from aebgpu.kernels.constants import MOMENTUM
from aebgpu.kernels.stack import Batches, Combine, Stack, Visits
from aebgpu.ops import backend, trials
from aebgpu.ops.operation import Operation
from aebgpu.ops.pbp import adf, kronecker, network
from aebgpu.ops.pbp.order import row_order

Total = Callable[[Tensor], Tensor]
"""From a sum over this process's rows to that over the rows of all."""


def minibatch(stack: Stack, visits: Visits, turn: int, batches: Batches, combine: Combine = None) -> None:
    """One pass. The factors are estimated at its start, and the momentum starts from rest, so neither outlives it."""
    backend.require_rows_beside(stack.mean, visits)
    if batches.bounds.shape[1] > 1:
        backend.implementation(OPERATION, definition, stack.mean)(stack, visits, turn, batches, combine)


def definition(stack: Stack, visits: Visits, turn: int, batches: Batches, combine: Combine) -> None:
    def total(own: Tensor) -> Tensor:
        if combine:
            combine(own)
        return own

    for index, rows in enumerate(visits.rows):
        order = row_order(rows, turn)
        probe = network.observe(stack, index, rows, order[: batches.probed[index]])
        inverses = inverse_factors(probe, batches.memory[index], total)
        velocity = torch.zeros_like(stack.mean[index])
        for batch in order.tensor_split(batches.bounds[index])[1:-1]:
            step(stack, index, network.observe(stack, index, rows, batch), inverses, velocity, total)


def inverse_factors(probe: network.Observation, memory: Tensor, total: Total) -> list[kronecker.Inverses]:
    inverses = []
    for layer, deltas in zip(probe.layers, probe.deltas, strict=True):
        _, curvature = batch_sums(layer, deltas, probe.repeats)
        learnt = kronecker.learnt_share(layer.weight_var, total(curvature), memory)
        of_units = kronecker.inverse_factor(total(kronecker.second_moments(deltas[0], probe.repeats)), learnt.mean(1))
        of_inputs = kronecker.inverse_factor(total(kronecker.second_moments(layer.mean, probe.repeats)), learnt.mean(0))
        inverses.append(kronecker.Inverses(of_units, of_inputs))
    return inverses


def step(
    stack: Stack,
    index: int,
    seen: network.Observation,
    inverses: list[kronecker.Inverses],
    velocity: Tensor,
    total: Total,
) -> None:
    """The precisions count every row in full, even if the move is damped. Without rows, nothing changes."""
    variances, moves = [], []
    change = torch.zeros_like(seen.repeats[:, 0])
    for layer, (d_mean, d_var), inverse in zip(seen.layers, seen.deltas, inverses, strict=True):
        slope, curvature = map(total, batch_sums(layer, (d_mean, d_var), seen.repeats))
        var = adf.batch_var(layer.weight_var, curvature)
        move = kronecker.move(var, slope, inverse)
        change += (d_mean * (layer.mean @ move.T) + 2 * d_var * (layer.var @ (layer.weight_mean * move).T)).sum(-1)
        variances.append(var.flatten())
        moves.append(move.flatten())

    stiffness = adf.stiffness(seen.out_var, *seen.deltas[-1])
    rise = total(change @ seen.repeats)
    bend = total((stiffness * change**2) @ seen.repeats)
    velocity.mul_(MOMENTUM).add_(adf.damping(rise, bend) * torch.cat(moves))
    stack.mean[index] += velocity * (bend != 0)
    stack.var[index] = torch.cat(variances)
    a, b = stack.noise[index].unbind(-1)
    a[:], b[:] = adf.absorb_log_noise(a, b, total(seen.total_weight), total(seen.d_log_noise))


def batch_sums(layer: network.Layer, deltas: tuple[Tensor, Tensor], repeats: Tensor) -> tuple[Tensor, Tensor]:
    """Each weight's slope, and its curvature: that of log Z by its unit's mean, times its input's mean square."""
    d_mean, d_var = deltas
    slope = (repeats * d_mean).T @ layer.mean + 2 * layer.weight_mean * ((repeats * d_var).T @ layer.var)
    curvature = (repeats * (d_mean.square() - 2 * d_var)).T @ (layer.mean.square() + layer.var)
    return slope, curvature


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """The first pass is launched, and the second replayed from graphs."""
    stack, visits = trials.network(trials.DEEP, 12, 1, trials.Numbers(device, dtype))
    batches = Batches(torch.tensor([[0, 9]]), torch.tensor([12]), torch.tensor([[2.0, 0.5]], dtype=torch.float32))

    def passes() -> None:
        for turn in range(2):
            minibatch(stack, visits, turn, batches)

    return trials.changes(stack[1:], passes)


OPERATION = Operation("minibatch", {"triton": (torch.float32,), "numba": (torch.float32,)}, _trial)
