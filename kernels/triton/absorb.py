"""The last phase of a minibatch step: measure the proposed move's gain on the rows, and take a share of it."""

import triton
import triton.language as tl

from aebgpu.kernels import constants
from aebgpu.kernels.stack import Combine
from aebgpu.kernels.triton.kronecker import new_var
from aebgpu.kernels.triton.network import derivative_along
from aebgpu.kernels.triton.plan import Plan, Sizes, read_layer, read_sizes
from aebgpu.kernels.triton.sums import noise_sums
from aebgpu.kernels.triton.tiles import FUSING, count
from aebgpu.kernels.triton.workspace import (
    MEANS,
    MOVES,
    ROWS,
    VARIANCES,
    VELOCITIES,
    Workspace,
    move_cursor,
    own,
    own_plane,
    own_rows,
)

_MOMENTUM = tl.constexpr(constants.MOMENTUM)
_WEIGHTS = tl.constexpr(512)  # for one program of an elementwise kernel
_SUMMED = tl.constexpr(1024)  # elements at once, where one program sums over a whole batch


@triton.jit(do_not_specialize=["capacity"])
def _measure(work: Workspace, capacity: tl.tensor, TILE: tl.constexpr) -> None:
    """Each program takes one tile of rows, and the same tile of units in every layer that has it."""
    if tl.program_id(0) * ROWS >= tl.load(own(work.counts, 1)):
        return
    sizes = read_sizes(work.layout)
    row, tile = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    means, moves = own_plane(work, sizes, MEANS), own_plane(work, sizes, MOVES)
    records = own_rows(work.records, row[None, :], capacity, sizes.record)
    change = derivative_along(means, moves, records, tile, read_layer(work.layout, 0), TILE, True)
    for index in range(1, sizes.layers):
        layer = read_layer(work.layout, index)
        if tile * TILE < layer.height:
            change += derivative_along(means, moves, records, tile, layer, TILE, False)
    tl.store(own_rows(work.changes, row, capacity, sizes.tiles) + tile, change)


@triton.jit
def _gain(work: Workspace, capacity: tl.tensor, sizes: Sizes) -> tuple[tl.tensor, tl.tensor]:
    size = tl.load(own(work.counts, 1))
    rise, bend = tl.zeros((_SUMMED,), tl.float32), tl.zeros((_SUMMED,), tl.float32)
    for first in range(0, size, _SUMMED):
        index, change = first + tl.arange(0, _SUMMED), tl.zeros((_SUMMED,), tl.float32)
        stiffness = tl.load(own_rows(work.stiffness, index, capacity, 1), index < size, 0.0)
        inverse = tl.load(own_rows(work.inverse_repeats, index, capacity, 1), index < size, 0.0)
        for tile in range(sizes.tiles):
            change += tl.load(own_rows(work.changes, index, capacity, sizes.tiles) + tile, index < size, 0.0)
        rise += change
        bend += change * inverse * change * stiffness
    return tl.sum(rise), tl.sum(bend)


@triton.jit(do_not_specialize=["capacity"])
def _store_gain(work: Workspace, capacity: tl.tensor) -> None:
    rise, bend = _gain(work, capacity, read_sizes(work.layout))
    tl.store(own(work.gains, 2), rise)
    tl.store(own(work.gains, 2) + 1, bend)


@triton.jit
def _absorb_log_noise(work: Workspace, sizes: Sizes, COLUMNS: tl.constexpr) -> None:
    column = tl.arange(0, COLUMNS)
    real, gamma = column < sizes.noises, own(work.noise, 2 * sizes.targets) + 2 * column
    sums = noise_sums(work, sizes, COLUMNS) + column
    half_count, d_log_noise = tl.load(sums).to(tl.float64) / 2, tl.load(sums + COLUMNS).to(tl.float64)
    a, b = tl.load(gamma, real, 2.0), tl.load(gamma + 1, real, 2.0)
    tl.debug_barrier()  # several threads read each posterior
    tl.store(gamma, a + half_count, real)
    tl.store(gamma + 1, b + b / (a - 1) * tl.maximum(half_count + d_log_noise, 0.0), real)


@triton.jit(do_not_specialize=["capacity"])
def _apply(work: Workspace, capacity: tl.tensor, STORED_GAIN: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """Update the weights. The last program updates the noise instead, and moves the cursor on."""
    sizes = read_sizes(work.layout)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        _absorb_log_noise(work, sizes, COLUMNS)
        move_cursor(work, 1)
        return
    at = tl.program_id(0) * _WEIGHTS + tl.arange(0, _WEIGHTS)
    inside = at < sizes.plane
    means, velocities = own_plane(work, sizes, MEANS) + at, own_plane(work, sizes, VELOCITIES) + at
    mean, velocity = tl.load(means, inside), tl.load(velocities, inside)
    move = tl.load(own_plane(work, sizes, MOVES) + at, inside)
    tl.store(own_plane(work, sizes, VARIANCES) + at, new_var(work, at, inside, sizes), inside)
    if STORED_GAIN:
        rise, bend = tl.load(own(work.gains, 2)), tl.load(own(work.gains, 2) + 1)
    else:
        rise, bend = _gain(work, capacity, sizes)
    overshoots = bend > tl.maximum(rise, 0.0)
    share = tl.where(overshoots, tl.maximum(rise, 0.0), 1.0) / tl.where(overshoots, bend, 1.0)
    velocity = velocity * _MOMENTUM + share * move
    tl.store(velocities, velocity, inside)
    tl.store(means, tl.where(bend != 0, mean + velocity, mean), inside)


def absorb(work: Workspace, plan: Plan, combine: Combine) -> None:
    """Update the weights and the noise, once a move has been proposed."""
    networks, capacity, _ = work.records.shape
    sizes = plan.sizes
    _measure[capacity // ROWS.value, sizes.tiles, networks](work, capacity, plan.tile, **plan.options)
    stored_gain = combine is not None or sizes.tiles > 1  # the few programs of a narrow network each find it again
    if stored_gain:
        _store_gain[1, 1, networks](work, capacity, **FUSING)
    if combine:
        combine(work.gains)
    _apply[count(sizes.plane, _WEIGHTS.value) + 1, 1, networks](work, capacity, stored_gain, plan.columns, **FUSING)
