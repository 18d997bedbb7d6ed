"""The moments of the outputs of a stack of networks."""

import torch
from torch import Tensor

from aebgpu.kernels.stack import Rows, Stack, Visits
from aebgpu.ops import backend, trials
from aebgpu.ops.operation import Operation
from aebgpu.ops.pbp import network
from aebgpu.ops.pbp.order import row_order


def predict(stack: Stack, visits: Visits) -> Tensor:
    """Means and variances (2, networks, rows, outputs) for each network's own rows, and zeros past their end."""
    backend.require_rows_beside(stack.mean, visits)
    counts = [rows.count for rows in visits.rows]
    allocate = stack.mean.new_empty if min(counts) == max(counts) else stack.mean.new_zeros
    out = allocate(2, len(counts), max(counts), stack.shape.sizes[-1])
    if max(counts):
        backend.implementation(OPERATION, definition, out)(stack, visits, out)
    return out


def predict_all(stack: Stack, x: Tensor) -> Tensor:
    """`predict`, with the same rows for every network."""
    x = x.contiguous()
    return predict(stack, Visits([Rows(x, x, None, 0, x.shape[0], -1)] * stack.mean.shape[0]))


def definition(stack: Stack, visits: Visits, out: Tensor) -> None:
    for index, rows in enumerate(visits.rows):
        mean, var, _ = network.forward(stack.shape, stack.mean[index], stack.var[index], rows.x[row_order(rows, 0)])
        out[:, index, : rows.count] = torch.stack([mean, var])


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Each shape has a kernel of its own."""
    numbers = trials.Numbers(device, dtype)
    return [
        moment for shape in (trials.SHALLOW, trials.DEEP) for moment in predict(*trials.network(shape, 5, -1, numbers))
    ]


OPERATION = Operation("predict", {"triton": (torch.float32,), "numba": (torch.float32,)}, _trial)
