"""A minibatch step's Kronecker factors, and the move that they shape. `ops/pbp/kronecker.py` defines them."""

import triton
import triton.language as tl

from aebgpu.kernels import constants
from aebgpu.kernels.cuda import jacobi
from aebgpu.kernels.stack import Combine
from aebgpu.kernels.triton.network import add_dot, locate_weights
from aebgpu.kernels.triton.plan import Sizes, read_sizes
from aebgpu.kernels.triton.tiles import FUSING
from aebgpu.kernels.triton.workspace import (
    BLOCK,
    HALF,
    MOVES,
    ROWS,
    VARIANCES,
    Workspace,
    move_cursor,
    own,
    own_factor,
    own_plane,
    own_rows,
    own_weights,
)

_RIDGE = tl.constexpr(constants.RIDGE)
_INVERSE_EIGENVALUES = 1 / constants.BLOCK, 1 / constants.RIDGE  # only rounding takes one outside


@triton.jit
def _own_entries(work: Workspace, sizes: Sizes) -> tl.tensor:
    lane = tl.arange(0, BLOCK)
    return (
        own_rows(work.factors, tl.program_id(0), sizes.factors, BLOCK * BLOCK) + lane[:, None] * BLOCK + lane[None, :]
    )


@triton.jit(do_not_specialize=["capacity"])
def _second_moments(work: Workspace, capacity: tl.tensor) -> None:
    """One block a program. Deltas carry their rows' repeats already, and inputs do not."""
    sizes = read_sizes(work.layout)
    layer, of_units, first = own_factor(work)
    lane = first + tl.arange(0, BLOCK)[None, :]
    offset = tl.where(of_units, layer.planes + 2 * layer.width, layer.source)
    is_real = lane < tl.where(of_units, layer.height, layer.depth)
    second = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, tl.load(own(work.counts, 1)), ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        values = tl.load(own_rows(work.records, row, capacity, sizes.record) + offset + lane, is_real, 0.0)
        inverse = tl.load(own_rows(work.inverse_repeats, row, capacity, 1))
        second = add_dot(second, (values * tl.where(of_units, inverse, 1 / inverse)).T, values)
    tl.store(_own_entries(work, sizes), second)


@triton.jit
def _correlate(work: Workspace) -> None:
    """One block a program, from second moments to its factor. The first program moves the cursor past the probe."""
    sizes = read_sizes(work.layout)
    layer, of_units, first = own_factor(work)
    remembered = tl.load(own(work.memory, 2))
    new = tl.load(own(work.memory, 2) + 1)
    lane = tl.arange(0, BLOCK)
    others = tl.where(of_units, layer.inputs, layer.units)
    learnt = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, others, 16):
        mine, other = first + lane[:, None], start + tl.arange(0, 16)[None, :]
        at, inside = locate_weights(tl.where(of_units, mine, other), tl.where(of_units, other, mine), layer)
        curvature = tl.load(own(work.sums, 2 * sizes.plane) + sizes.plane + at, inside, 0.0)
        by_probe = tl.load(own_plane(work, sizes, VARIANCES) + at, inside, 0.0) * tl.maximum(curvature, 0.0)
        learnt += tl.sum(tl.minimum(by_probe * remembered / (1 + by_probe * new), 1.0), 1)

    entries = _own_entries(work, sizes)
    second = tl.load(entries)
    is_off_diagonal = lane[:, None] != lane[None, :]
    diagonal = tl.sum(tl.where(is_off_diagonal, 0.0, second), 1)
    scale = tl.sqrt(learnt / others * (1 - _RIDGE) / (diagonal + 1e-30))
    tl.store(entries, tl.where(is_off_diagonal, scale[:, None] * second * scale[None, :], 1.0))
    if tl.program_id(0) == 0:
        move_cursor(work, 2)


@triton.jit
def _inverse(work: Workspace, block: tl.tensor, row: tl.tensor, column: tl.tensor, sizes: Sizes) -> tl.tensor:
    """The eigensolver gives NaN throughout if it fails. The gain then damps a step that ignores these correlations."""
    inverse = tl.load(own_rows(work.inverses, block, sizes.factors, BLOCK * BLOCK) + row * BLOCK + column)
    return tl.where(inverse == inverse, inverse, tl.where(row == column, 1.0, 0.0))


@triton.jit
def new_var(work: Workspace, at: tl.tensor, inside: tl.tensor, sizes: Sizes) -> tl.tensor:
    """`ops.pbp.adf.batch_var`, of the weights `at` some places."""
    var = tl.load(own_plane(work, sizes, VARIANCES) + at, inside, 0.0)
    curvature = tl.load(own(work.sums, 2 * sizes.plane) + sizes.plane + at, inside, 0.0)
    return var / tl.maximum(1 + var * curvature, 0.5)


@triton.jit
def _propose(work: Workspace) -> None:
    """Find the undamped move of this program's weights, which depends on the slopes of their whole block."""
    sizes = read_sizes(work.layout)
    layer, first_unit, first_feature = own_weights(work)
    block_start = first_feature // BLOCK * BLOCK
    of_inputs = layer.factors + first_feature // BLOCK
    of_units = layer.factors + tl.cdiv(layer.depth, BLOCK) + first_unit // BLOCK
    row = tl.arange(0, BLOCK)[:, None]
    column = first_feature - block_start + tl.arange(0, HALF)[None, :]

    halfway = tl.zeros((BLOCK, HALF), tl.float32)
    for start in tl.static_range(0, BLOCK, HALF):
        inner = start + tl.arange(0, HALF)
        at, inside = locate_weights(first_unit + row, block_start + inner[None, :], layer)
        slope = tl.load(own(work.sums, 2 * sizes.plane) + at, inside, 0.0)
        scaled = tl.sqrt(new_var(work, at, inside, sizes)) * slope
        halfway = add_dot(halfway, scaled, _inverse(work, of_inputs, inner[:, None], column, sizes))
    move = add_dot(tl.zeros_like(halfway), _inverse(work, of_units, row, tl.arange(0, BLOCK)[None, :], sizes), halfway)
    at, inside = locate_weights(first_unit + row, block_start + column, layer)
    tl.store(own_plane(work, sizes, MOVES) + at, tl.sqrt(new_var(work, at, inside, sizes)) * move, inside)


def invert_factors(work: Workspace, combine: Combine) -> None:
    """Of all layers and networks at once, from the probe's records and sums."""
    networks, capacity, _ = work.records.shape
    grid = len(work.factor_blocks), 1, networks
    _second_moments[grid](work, capacity, **FUSING)
    if combine:
        combine(work.factors)
    _correlate[grid](work, **FUSING)
    jacobi.invert(work.factors, _INVERSE_EIGENVALUES, out=work.inverses)


def propose(work: Workspace) -> None:
    _propose[len(work.weight_blocks), 1, len(work.weights)](work, num_warps=8, **FUSING)
