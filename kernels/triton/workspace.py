"""The memory of a minibatch step. Kernels reach the user's data only through it, so one graph serves every call."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels import constants
from aebgpu.kernels.stack import upload
from aebgpu.kernels.triton import visits
from aebgpu.kernels.triton.plan import Layer, Plan, Sizes, read_layer

ROWS = tl.constexpr(32)
"""In a tile. The last tile of a batch is filled up with rows of no weight."""
BLOCK = tl.constexpr(constants.BLOCK)
HALF = tl.constexpr(constants.BLOCK // 2)
MEANS, VARIANCES, MOVES, VELOCITIES, _PLANES = map(tl.constexpr, range(5))


class Workspace(NamedTuple):
    layout: Tensor
    """`Plan.table`"""
    weight_blocks: Tensor
    factor_blocks: Tensor
    """(blocks, 3) in int32, as `Plan` lists them."""
    cursor: Tensor
    """int64: the address of the current step's bounds, which lie as (any, networks), and the turn."""
    table: Tensor
    """A copy of `Visits.table`."""
    memory: Tensor
    """A copy of `Batches.memory`."""
    counts: Tensor
    """(networks,) in int32: the rows in the current step."""
    weights: Tensor
    """(networks, 4, plane): means, variances, the undamped move and the last move."""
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
    """(networks, capacity, tiles): each tile of units' part in a row's derivative along the move."""
    parts: Tensor
    """(networks, splits, 2, plane): slopes and curvatures, summed over a stretch of rows."""
    tallies: Tensor
    """(networks, capacity / ROWS, 2, columns): a tile of rows' weight, and its derivatives by the log noises."""
    sums: Tensor
    """The totals of the parts (networks, 2, plane) and then of the tallies (networks, 2, columns), flat."""
    gains: Tensor
    """(networks, 2): the `rise` and `bend` of `ops.pbp.adf.damping`."""
    factors: Tensor
    """(networks, blocks, BLOCK, BLOCK): the probe's second moments, and then the Kronecker factors."""
    inverses: Tensor


def allocate(plan: Plan, networks: int, capacity: int, device: torch.device) -> Workspace:
    """Room for batches of up to `capacity` rows, a multiple of `ROWS`. What belongs to padded outputs stays zero."""

    def empty(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(networks, *size, dtype=dtype, device=device)

    def listed(blocks: list[tuple[int, int, int]]) -> Tensor:
        return upload(torch.tensor(blocks, dtype=torch.int32, device="cpu"), device)

    sizes = plan.sizes
    return Workspace(
        layout=upload(plan.table, device),
        weight_blocks=listed(plan.weight_blocks()),
        factor_blocks=listed(plan.factor_blocks()),
        cursor=torch.empty(2, dtype=torch.int64, device=device),
        table=empty(visits.FIELDS.value, dtype=torch.int64),
        memory=empty(2),
        counts=empty(dtype=torch.int32),
        weights=empty(_PLANES.value, sizes.plane),
        noise=empty(sizes.targets, 2, dtype=torch.float64).fill_(2),  # finite for a likelihood without noise
        chosen=empty(capacity, dtype=torch.int64),
        records=empty(capacity, sizes.record).zero_(),
        stiffness=empty(capacity),
        inverse_repeats=empty(capacity),
        changes=empty(capacity, sizes.tiles),
        parts=empty(min(sizes.splits, capacity // ROWS.value), 2, sizes.plane),
        tallies=empty(capacity // ROWS.value, 2, plan.columns),
        sums=empty(2, sizes.plane + plan.columns).flatten(),
        gains=empty(2),
        factors=empty(sizes.factors, BLOCK.value, BLOCK.value),
        inverses=empty(sizes.factors, BLOCK.value, BLOCK.value),
    )


@triton.jit
def own(buffer: tl.tensor, size: tl.tensor) -> tl.tensor:
    """This program's network's share of a buffer. The last axis of every grid is the networks."""
    return buffer + tl.program_id(2).to(tl.int64) * size


@triton.jit
def own_rows(buffer: tl.tensor, row: tl.tensor, capacity: tl.tensor, size: tl.tensor) -> tl.tensor:
    return buffer + (own(0, capacity) + row) * size


@triton.jit
def own_plane(work: Workspace, sizes: Sizes, WHICH: tl.constexpr) -> tl.tensor:
    return own_rows(work.weights, WHICH, _PLANES, sizes.plane)


@triton.jit
def own_weights(work: Workspace) -> tuple[Layer, tl.tensor, tl.tensor]:
    """This program's BLOCK × HALF of weights: their layer, their first unit and their first input."""
    entry = work.weight_blocks + 3 * tl.program_id(0)
    return read_layer(work.layout, tl.load(entry)), tl.load(entry + 1) * BLOCK, tl.load(entry + 2) * HALF


@triton.jit
def own_factor(work: Workspace) -> tuple[Layer, tl.tensor, tl.tensor]:
    """This program's block of a Kronecker factor: its layer, whether it is of the units, and the first of them."""
    entry = work.factor_blocks + 3 * tl.program_id(0)
    return read_layer(work.layout, tl.load(entry)), tl.load(entry + 1) == 1, tl.load(entry + 2) * BLOCK


@triton.jit
def move_cursor(work: Workspace, STEPS: tl.constexpr) -> None:
    """One program of each network calls this, in a launch that does not read the cursor otherwise."""
    if tl.program_id(2) == 0:
        address = tl.load(work.cursor)
        tl.debug_barrier()  # every thread reads it, and one writes it
        tl.store(work.cursor, address + 8 * STEPS * tl.num_programs(2))
