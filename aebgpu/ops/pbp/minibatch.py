"""Minibatch steps: networks absorb many rows at once, damped so that they cannot overshoot."""

import torch
from torch import Tensor

from aebgpu.kernels.stack import Combine, Shape, Stack, Visits
from aebgpu.ops import backend
from aebgpu.ops.pbp import adf, network
from aebgpu.ops.pbp.order import row_order

KERNELS: backend.Kernels = {"triton": (torch.float32,), "numba": (torch.float32,)}


def minibatch(stack: Stack, visits: Visits, turn: int, bounds: Tensor, combine: Combine = None) -> None:
    """In step s, network n absorbs positions `bounds[n, s]` up to `bounds[n, s + 1]` of its order, which may be none.

    `bounds` is int64, on the CPU.
    """
    backend.require_rows_beside(stack.mean, visits)
    if bounds.shape[1] > 1:
        backend.implementation(KERNELS, definition, "minibatch", stack.mean)(stack, visits, turn, bounds, combine)


def definition(stack: Stack, visits: Visits, turn: int, bounds: Tensor, combine: Combine) -> None:
    def total(*parts: Tensor) -> tuple[Tensor, ...]:
        if combine:
            for part in parts:
                combine(part)
        return parts

    for index, rows in enumerate(visits.rows):
        mean, var, (a, b) = stack.mean[index], stack.var[index], stack.noise[index].unbind(-1)
        for batch in row_order(rows, turn).tensor_split(bounds[index])[1:-1]:
            seen = network.observe(stack, index, rows, batch)
            slope, curvature = total(*network.weight_sums(seen.layers, seen.deltas, seen.repeats))
            change = _derivative_along(stack.shape, adf.batch_step(var, slope, curvature), seen)
            stiffness = adf.stiffness(seen.out_var, *seen.deltas[-1])
            share = adf.damping(*total(change @ seen.repeats, (stiffness * change.square()) @ seen.repeats))
            mean[:], var[:] = adf.absorb_batch(mean, var, slope, curvature, share)
            a[:], b[:] = adf.absorb_log_noise(a, b, *total(seen.total_weight, seen.d_log_noise))


def _derivative_along(shape: Shape, step: Tensor, seen: network.Observation) -> Tensor:
    """How fast each row's log Z changes as the weights' means move along `step`."""
    changes = [
        (d_mean * (layer.mean @ move.T) + 2 * d_var * (layer.var @ (layer.weight_mean * move).T)).sum(-1)
        for layer, (d_mean, d_var), move in zip(seen.layers, seen.deltas, shape.layers(step), strict=True)
    ]
    return torch.stack(changes).sum(0)
