"""The memory of a minibatch step. Kernels reach the user's data only through it, so one graph serves every call."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.triton import visits
from aebgpu.kernels.triton.plan import Plan

ROWS = tl.constexpr(32)
"""In a tile. The last tile of a batch is filled up with rows of no weight."""
WEIGHT_PLANES = tl.constexpr(3)


class Workspace(NamedTuple):
    cursor: Tensor
    """int64: the address of the current step's bounds, which lie as (steps + 1, networks), and the turn."""
    table: Tensor
    """A copy of `Visits.table`."""
    counts: Tensor
    """(networks,) in int32: the rows in the current step."""
    weights: Tensor
    """(networks, 3, plane): means, variances and the undamped step."""
    noise: Tensor
    """(networks, targets, 2), as in the stack."""
    chosen: Tensor
    """(networks, capacity) in int64: the batch's indices in `x`."""
    records: Tensor
    """(networks, capacity, record)"""
    stiffness: Tensor
    """(networks, capacity)"""
    inverse_repeats: Tensor
    """(networks, capacity). A row's deltas carry its repeats, so a square of them has one too many."""
    changes: Tensor
    """(networks, capacity, tiles): each tile of units' part in a row's derivative along the step."""
    parts: Tensor
    """(networks, splits, 2, plane): slopes and curvatures, summed over a stretch of rows."""
    tallies: Tensor
    """(networks, capacity / ROWS, 2, columns): a tile of rows' weight, and its derivatives by the log noises."""
    sums: Tensor
    """The totals of the parts (networks, 2, plane) and then of the tallies (networks, 2, columns), flat."""
    gains: Tensor
    """(networks, 2): the `rise` and `bend` of `ops.pbp.adf.damping`."""


def allocate(plan: Plan, networks: int, capacity: int, device: torch.device) -> Workspace:
    """Room for batches of up to `capacity` rows, a multiple of `ROWS`. What belongs to padded outputs stays zero."""

    def empty(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(networks, *size, dtype=dtype, device=device)

    return Workspace(
        cursor=torch.empty(2, dtype=torch.int64, device=device),
        table=empty(visits.FIELDS.value, dtype=torch.int64),
        counts=empty(dtype=torch.int32),
        weights=empty(WEIGHT_PLANES.value, plan.plane),
        noise=empty(plan.targets, 2, dtype=torch.float64).fill_(2),  # finite for a likelihood without noise
        chosen=empty(capacity, dtype=torch.int64),
        records=empty(capacity, plan.record).zero_(),
        stiffness=empty(capacity),
        inverse_repeats=empty(capacity),
        changes=empty(capacity, plan.tiles),
        parts=empty(min(plan.splits, capacity // ROWS.value), 2, plan.plane).zero_(),
        tallies=empty(capacity // ROWS.value, 2, plan.columns),
        sums=empty(2, plan.plane + plan.columns).flatten(),
        gains=empty(2),
    )


@triton.jit
def own(buffer: tl.tensor, size: tl.tensor) -> tl.tensor:
    """This program's network's share of a buffer. The last axis of every grid is the networks."""
    return buffer + tl.program_id(2).to(tl.int64) * size


@triton.jit
def own_rows(buffer: tl.tensor, row: tl.tensor, capacity: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return buffer + (own(0, capacity) + row) * SIZE
