"""The exact sweep: networks absorb their rows one at a time."""

import torch
from torch import Tensor

from aebgpu.kernels.stack import GAUSSIAN, Stack, Visits
from aebgpu.ops import backend, trials
from aebgpu.ops.operation import Operation
from aebgpu.ops.pbp import adf, network
from aebgpu.ops.pbp.order import row_order


def sweep(stack: Stack, visits: Visits, turn: int, stops: Tensor, skipped: Tensor) -> None:
    """Network n absorbs the first `stops[n]` rows of its order, and adds its skipped updates to `skipped[n]`.

    `stops` is on the CPU; both are int64.
    """
    backend.require_rows_beside(stack.mean, visits)
    backend.implementation(OPERATION, definition, stack.mean)(stack, visits, turn, stops, skipped)


def definition(stack: Stack, visits: Visits, turn: int, stops: Tensor, skipped: Tensor) -> None:
    for index, rows in enumerate(visits.rows):
        mean, var, (a, b) = stack.mean[index], stack.var[index], stack.noise[index].unbind(-1)
        for row in row_order(rows, turn)[: stops[index], None]:
            seen = network.observe(stack, index, rows, row)
            mean[:], var[:], invalid = adf.absorb_row(
                mean, var, *network.weight_sums(seen.layers, seen.deltas, seen.repeats)
            )
            skipped[index] += invalid.sum()
            if stack.shape.likelihood == GAUSSIAN and seen.total_weight == 1:
                error = seen.deltas[-1][0][0] * (seen.out_var[0] + b / (a - 1))  # as the likelihood clipped it
                a[:], b[:] = adf.absorb_precision(a, b, seen.out_var[0], error)
            else:
                a[:], b[:] = adf.absorb_log_noise(a, b, seen.total_weight, seen.d_log_noise)


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    stack, visits = trials.network(trials.DEEP, 3, 1, trials.Numbers(device, dtype))
    skipped = torch.zeros(1, dtype=torch.int64, device=device)
    return trials.changes(stack[1:], lambda: sweep(stack, visits, 0, torch.tensor([3]), skipped))


OPERATION = Operation("sweep", {"cuda": (torch.float32,), "numba": (torch.float32,)}, _trial)
