"""The later phases of a minibatch step, which `ops/pbp/minibatch.py` and `ops/pbp/adf.py` define.

Sum the rows' slopes and curvatures for each weight, propose a step, measure its gain on the rows, and apply a share.
"""

import triton
import triton.language as tl

from aebgpu.kernels.stack import Combine
from aebgpu.kernels.triton.network import add_dot, derivative_along, thin_slope
from aebgpu.kernels.triton.plan import FUSING, Layer, Plan, group_at, layer_at
from aebgpu.kernels.triton.tiles import count
from aebgpu.kernels.triton.workspace import ROWS, WEIGHT_PLANES, Workspace, own, own_rows

_WEIGHTS = tl.constexpr(512)  # for one program of an elementwise kernel
_SUMMED = tl.constexpr(2048)  # elements at once, where one program sums over a whole batch


@triton.jit
def _stretch(size: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """The rows in each part of a sum over the batch."""
    return tl.maximum(tl.cdiv(size, PLAN.splits * ROWS), 1) * ROWS


@triton.jit
def _sum_products(
    mean: tl.tensor, deltas: tl.tensor, inputs: tl.tensor, has_unit: tl.tensor, has_feature: tl.tensor,
    inverses: tl.tensor, tiles: tl.tensor, layer: Layer, GROUP: tl.constexpr, PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`ops.pbp.network.weight_sums`, over `tiles` of rows. `deltas` and `inputs` point into the first row's record."""
    row = tl.arange(0, ROWS) * PLAN.record
    slope, curvature = tl.zeros_like(mean), tl.zeros_like(mean)
    through_var, cross, square = tl.zeros_like(mean), tl.zeros_like(mean), tl.zeros_like(mean)
    for _ in range(tiles):
        d_mean = tl.load(deltas + row[None, :], has_unit, 0.0)
        d_var = tl.load(deltas + layer.width + row[None, :], has_unit, 0.0)
        z = tl.load(inputs + row[:, None], has_feature, 0.0)
        inverse = tl.load(inverses + tl.arange(0, ROWS)[None, :])
        slope = add_dot(slope, d_mean, z, PLAN)
        curvature = add_dot(curvature, d_mean * inverse * d_mean - 2 * d_var, z * z, PLAN)
        if not GROUP.is_first:
            z_var = tl.load(inputs + layer.depth + row[:, None], has_feature, 0.0)
            through_var = add_dot(through_var, d_var, z_var, PLAN)
            cross = add_dot(cross, d_mean * inverse * d_var, z * z_var, PLAN)
            square = add_dot(square, d_var * inverse * d_var, z_var * z_var, PLAN)
        deltas += ROWS * PLAN.record
        inputs += ROWS * PLAN.record
        inverses += ROWS
    if not GROUP.is_first:
        slope += 2 * mean * through_var
        curvature += 4 * mean * (cross + mean * square) - 2 * through_var
    return slope, curvature


@triton.jit
def _sum_thin(
    mean: tl.tensor, deltas: tl.tensor, inputs: tl.tensor, has_feature: tl.tensor, inverses: tl.tensor,
    tiles: tl.tensor, layer: Layer, PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`_sum_products` for one output, row by row."""
    row = tl.arange(0, ROWS)[:, None] * PLAN.record
    slope = tl.zeros((ROWS, mean.shape[1]), tl.float32)
    curvature = tl.zeros_like(slope)
    for _ in tl.range(tiles, num_stages=3):
        d_mean, d_var = tl.load(deltas + row), tl.load(deltas + layer.width + row)
        z, z_var = tl.load(inputs + row, has_feature, 0.0), tl.load(inputs + layer.depth + row, has_feature, 0.0)
        g = thin_slope(mean, z, z_var, d_mean, d_var)
        slope += g
        curvature += g * tl.load(inverses + tl.arange(0, ROWS)[:, None]) * g - 2 * d_var * (z * z + z_var)
        deltas += ROWS * PLAN.record
        inputs += ROWS * PLAN.record
        inverses += ROWS
    return tl.sum(slope, 0, keep_dims=True), tl.sum(curvature, 0, keep_dims=True)


@triton.jit
def _sum_block(
    work: Workspace, start: tl.tensor, capacity: tl.tensor, tiles: tl.tensor, GROUP: tl.constexpr, PLAN: tl.constexpr
) -> None:
    index = GROUP.first
    block = tl.program_id(0) - PLAN.first_blocks[GROUP.first]
    for later in tl.static_range(tl.constexpr(GROUP.first + 1), tl.constexpr(GROUP.stop)):
        if tl.program_id(0) >= PLAN.first_blocks[later]:
            index += 1
            block = tl.program_id(0) - PLAN.first_blocks[later]
    layer = layer_at(index, GROUP, PLAN)

    across = tl.cdiv(layer.depth, GROUP.block_inputs)
    unit = block // across * GROUP.block_units + tl.arange(0, GROUP.block_units)[:, None]
    feature = block % across * GROUP.block_inputs + tl.arange(0, GROUP.block_inputs)[None, :]
    has_unit = unit < layer.height
    has_feature = feature < layer.depth
    inside = has_unit & has_feature
    at = layer.weights + unit * layer.depth + feature
    mean = tl.load(own(work.weights, WEIGHT_PLANES * PLAN.plane) + at, inside, 0.0)
    record = own_rows(work.records, start, capacity, PLAN.record)
    deltas = record + layer.planes + 2 * layer.width + unit
    inputs = record + layer.source + feature
    inverses = own_rows(work.inverse_repeats, start, capacity, 1)
    if GROUP.thin_inputs > 0:
        slope, curvature = _sum_thin(mean, deltas, inputs, has_feature, inverses, tiles, layer, PLAN)
    else:
        slope, curvature = _sum_products(
            mean, deltas, inputs, has_unit, has_feature, inverses, tiles, layer, GROUP, PLAN
        )
    part = own_rows(work.parts, tl.program_id(1), tl.num_programs(1), 2 * PLAN.plane)
    tl.store(part + at, slope, inside)
    tl.store(part + PLAN.plane + at, curvature, inside)


@triton.jit(do_not_specialize=["capacity"])
def _sum_parts(work: Workspace, capacity: tl.tensor, PLAN: tl.constexpr) -> None:
    """Each program sums one block of some layer's weights over one stretch of rows."""
    size, block = tl.load(own(work.counts, 1)), tl.program_id(0)
    start = tl.program_id(1) * _stretch(size, PLAN)
    if start >= size:
        return
    tiles = tl.cdiv(tl.minimum(size - start, _stretch(size, PLAN)), ROWS)
    tl.assume(tiles > 0)  # a path around the loops would make ptxas run the tensor-core instructions one at a time
    for i in tl.static_range(len(PLAN.groups)):
        if (block >= PLAN.first_blocks[PLAN.groups[i].first]) & (block < PLAN.first_blocks[PLAN.groups[i].stop]):
            _sum_block(work, start, capacity, tiles, group_at(PLAN, i), PLAN)


@triton.jit
def _noise_sums(work: Workspace, PLAN: tl.constexpr) -> tl.tensor:
    return own(work.sums + tl.num_programs(2).to(tl.int64) * 2 * PLAN.plane, 2 * PLAN.columns)


@triton.jit
def _add_tallies(work: Workspace, size: tl.tensor, capacity: tl.tensor, PLAN: tl.constexpr) -> None:
    AT_ONCE: tl.constexpr = max(_SUMMED // (8 * PLAN.columns), 1)
    column, tiles = tl.arange(0, 2 * PLAN.columns), tl.cdiv(size, ROWS)
    total = tl.zeros((AT_ONCE, column.shape[0]), tl.float32)
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)[:, None]
        tallies = own_rows(work.tallies, tile, capacity // ROWS, 2 * PLAN.columns)
        total += tl.load(tallies + column[None, :], tile < tiles, 0.0)
    tl.store(_noise_sums(work, PLAN) + column, tl.sum(total, 0))


@triton.jit
def _batch_var(var: tl.tensor, curvature: tl.tensor) -> tl.tensor:
    return var / tl.maximum(1 + var * curvature, 0.5)


@triton.jit(do_not_specialize=["capacity"])
def _propose(work: Workspace, capacity: tl.tensor, ADD_PARTS: tl.constexpr, PLAN: tl.constexpr) -> None:
    """Find the undamped step, from the parts or from sums that are already there. The last program adds the tallies."""
    size, at = tl.load(own(work.counts, 1)), tl.program_id(0) * _WEIGHTS + tl.arange(0, _WEIGHTS)
    inside, sums = at < PLAN.plane, own(work.sums, 2 * PLAN.plane) + at
    weights = own(work.weights, WEIGHT_PLANES * PLAN.plane) + at
    var = tl.load(weights + PLAN.plane, inside, 0.0)
    if ADD_PARTS:
        slope, curvature, stretch = tl.zeros_like(var), tl.zeros_like(var), _stretch(size, PLAN)
        parts = own_rows(work.parts, 0, tl.minimum(capacity // ROWS, PLAN.splits), 2 * PLAN.plane) + at
        SPLITS: tl.constexpr = PLAN.splits
        for split in tl.static_range(SPLITS):
            used = at < tl.where(split * stretch < size, PLAN.plane, 0)
            slope += tl.load(parts + split * 2 * PLAN.plane, used, 0.0)
            curvature += tl.load(parts + (split * 2 + 1) * PLAN.plane, used, 0.0)
        tl.store(sums, slope, inside)
        tl.store(sums + PLAN.plane, curvature, inside)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            _add_tallies(work, size, capacity, PLAN)
    else:
        slope, curvature = tl.load(sums, inside, 0.0), tl.load(sums + PLAN.plane, inside, 0.0)
    tl.store(weights + 2 * PLAN.plane, _batch_var(var, curvature) * slope, inside)


@triton.jit
def _measure_group(
    weights: tl.tensor, records: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    change = tl.zeros((ROWS,), tl.float32)
    for index in range(GROUP.first, GROUP.stop):
        layer = layer_at(index, GROUP, PLAN)
        if tile * GROUP.tile < layer.height:
            change += derivative_along(weights, weights + 2 * PLAN.plane, records, tile, layer, GROUP, PLAN)
    return change


@triton.jit(do_not_specialize=["capacity"])
def _measure(work: Workspace, capacity: tl.tensor, PLAN: tl.constexpr) -> None:
    """Each program takes one tile of rows, and the same tile of units in every layer that has it."""
    if tl.program_id(0) * ROWS >= tl.load(own(work.counts, 1)):
        return
    index, tile = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    weights = own(work.weights, WEIGHT_PLANES * PLAN.plane)
    records = own_rows(work.records, index[None, :], capacity, PLAN.record)
    change = tl.zeros((ROWS,), tl.float32)
    for i in tl.static_range(len(PLAN.groups)):
        change += _measure_group(weights, records, tile, group_at(PLAN, i), PLAN)
    tl.store(own_rows(work.changes, index, capacity, PLAN.tiles) + tile, change)


@triton.jit
def _gain(work: Workspace, capacity: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    size = tl.load(own(work.counts, 1))
    rise, bend = tl.zeros((_SUMMED,), tl.float32), tl.zeros((_SUMMED,), tl.float32)
    for first in range(0, size, _SUMMED):
        index, change = first + tl.arange(0, _SUMMED), tl.zeros((_SUMMED,), tl.float32)
        stiffness = tl.load(own_rows(work.stiffness, index, capacity, 1), index < size, 0.0)
        inverse = tl.load(own_rows(work.inverse_repeats, index, capacity, 1), index < size, 0.0)
        for tile in range(PLAN.tiles):
            change += tl.load(own_rows(work.changes, index, capacity, PLAN.tiles) + tile, index < size, 0.0)
        rise += change
        bend += change * inverse * change * stiffness
    return tl.sum(rise), tl.sum(bend)


@triton.jit(do_not_specialize=["capacity"])
def _store_gain(work: Workspace, capacity: tl.tensor, PLAN: tl.constexpr) -> None:
    rise, bend = _gain(work, capacity, PLAN)
    tl.store(own(work.gains, 2), rise)
    tl.store(own(work.gains, 2) + 1, bend)


@triton.jit
def _absorb_log_noise(work: Workspace, PLAN: tl.constexpr) -> None:
    column = tl.arange(0, PLAN.columns)
    real, gamma = column < PLAN.noises, own(work.noise, 2 * PLAN.targets) + 2 * column
    sums = _noise_sums(work, PLAN) + column
    half_count, d_log_noise = tl.load(sums).to(tl.float64) / 2, tl.load(sums + PLAN.columns).to(tl.float64)
    a, b = tl.load(gamma, real, 2.0), tl.load(gamma + 1, real, 2.0)
    tl.debug_barrier()  # several threads read each posterior
    tl.store(gamma, a + half_count, real)
    tl.store(gamma + 1, b + b / (a - 1) * tl.maximum(half_count + d_log_noise, 0.0), real)


@triton.jit(do_not_specialize=["capacity"])
def _apply(work: Workspace, capacity: tl.tensor, STORED_GAIN: tl.constexpr, PLAN: tl.constexpr) -> None:
    """Take the damped step. The last program updates the noise, and the first network's moves the cursor on."""
    if tl.program_id(0) == tl.num_programs(0) - 1:
        _absorb_log_noise(work, PLAN)
        if tl.program_id(2) == 0:
            tl.store(work.cursor, tl.load(work.cursor) + 8 * tl.num_programs(2))
        return
    at = tl.program_id(0) * _WEIGHTS + tl.arange(0, _WEIGHTS)
    inside, weights = at < PLAN.plane, own(work.weights, WEIGHT_PLANES * PLAN.plane) + at
    mean, var = tl.load(weights, inside), tl.load(weights + PLAN.plane, inside, 0.0)
    step = tl.load(weights + 2 * PLAN.plane, inside)
    curvature = tl.load(own(work.sums, 2 * PLAN.plane) + PLAN.plane + at, inside, 0.0)
    if STORED_GAIN:
        rise, bend = tl.load(own(work.gains, 2)), tl.load(own(work.gains, 2) + 1)
    else:
        rise, bend = _gain(work, capacity, PLAN)
    overshoots = bend > tl.maximum(rise, 0.0)
    share = tl.where(overshoots, tl.maximum(rise, 0.0), 1.0) / tl.where(overshoots, bend, 1.0)
    tl.store(weights, mean + share * step, inside)
    tl.store(weights + PLAN.plane, _batch_var(var, share * curvature), inside)


def absorb(work: Workspace, plan: Plan, combine: Combine) -> None:
    """Update the weights and the noise from the records that `observe` left."""
    networks, capacity, _ = work.records.shape
    elementwise = count(plan.plane, _WEIGHTS.value) + 1, 1, networks
    _sum_parts[plan.first_blocks[-1], work.parts.shape[1], networks](
        work, capacity, plan, num_warps=4, num_stages=3, **FUSING
    )
    _propose[elementwise](work, capacity, True, plan, **FUSING)
    if combine:
        combine(work.sums)
        _propose[elementwise](work, capacity, False, plan, **FUSING)
    _measure[capacity // ROWS.value, plan.tiles, networks](work, capacity, plan, **plan.options)
    stored_gain = combine is not None or plan.tiles > 1  # the few programs of a narrow network each find it again
    if stored_gain:
        _store_gain[1, 1, networks](work, capacity, plan, **FUSING)
    if combine:
        combine(work.gains)
    _apply[elementwise](work, capacity, stored_gain, plan, **FUSING)
