"""The first phase of a minibatch step: each tile of rows goes forward, meets the likelihood, and comes back."""

import triton
import triton.language as tl

from aebgpu.kernels.triton import network, visits
from aebgpu.kernels.triton.likelihoods import Outputs
from aebgpu.kernels.triton.plan import Group, Layer, Plan, group_at, layer_at
from aebgpu.kernels.triton.tiles import count
from aebgpu.kernels.triton.workspace import ROWS, WEIGHT_PLANES, Workspace, own, own_rows

_LIKELIHOOD_TILE = tl.constexpr(1024)


@triton.jit
def _rows(work: Workspace, start: tl.tensor, size: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The rows of `x` at some indices of the batch. Its last row stands in for those past its end."""
    visit = own(work.table, visits.FIELDS)
    position = visits.shuffled(visit, tl.load(work.cursor + 1), start + tl.minimum(index, size - 1))
    return visits.row_at(visit, position)


@triton.jit
def _repeats(weight: tl.tensor, var: tl.tensor, curvature: tl.tensor) -> tl.tensor:
    """`ops.pbp.likelihoods.repeats`"""
    explained = tl.maximum(tl.max(var * curvature, 1, keep_dims=True), 0.0)
    return weight / tl.maximum(1 + (weight - 1) * explained, 1e-6)


@triton.jit
def _meet_likelihood(
    work: Workspace, size: tl.tensor, capacity: tl.tensor, layer: Layer, LIKELIHOOD: tl.constexpr, PLAN: tl.constexpr
) -> None:
    """Record the derivatives by the outputs, each row's stiffness, and the tile's tallies."""
    AT_ONCE: tl.constexpr = max(min(_LIKELIHOOD_TILE // PLAN.columns, ROWS), 1)
    column = tl.arange(0, PLAN.columns)[None, :]
    real = column < layer.units
    target = column % PLAN.targets
    visit = own(work.table, visits.FIELDS)
    gamma = own(work.noise, 2 * PLAN.targets) + 2 * target
    noise = tl.load(gamma + 1).to(tl.float32) / (tl.load(gamma) - 1).to(tl.float32)
    weighted_rows = tl.where(tl.load(visit + visits.WEIGHT) == 0, 0, size)

    weights = tl.zeros((AT_ONCE, column.shape[1]), tl.float32)
    d_noises = tl.zeros_like(weights)
    for first in range(0, ROWS, AT_ONCE):
        index = tl.program_id(0) * ROWS + first + tl.arange(0, AT_ONCE)[:, None]
        row = tl.load(own_rows(work.chosen, index, capacity, 1))
        y = tl.load(visits.floats(visit, visits.Y) + row * PLAN.targets + target)
        weight = tl.load(visits.floats(visit, visits.WEIGHT) + row, index < weighted_rows, 1.0)
        weight = tl.where(index < size, weight, 0.0)
        means = own_rows(work.records, index, capacity, PLAN.record) + layer.planes
        mean = tl.load(means + column, real, 0.0)
        var = tl.load(means + layer.width + column, real, 0.0)
        slope, curvature, d_noise = LIKELIHOOD(
            y, mean, var, noise, Outputs(layer.units, column, means, means + layer.width)
        )
        slope = tl.where(real, slope, 0.0)
        curvature = tl.where(real, curvature, 0.0)
        times = _repeats(weight, var, curvature)
        tl.store(own_rows(work.inverse_repeats, index, capacity, 1), 1 / tl.maximum(times, 1e-20))
        tl.store(means + 2 * layer.width + column, times * slope, real)
        tl.store(means + 3 * layer.width + column, 0.5 * times * (slope * slope - curvature), real)
        bent = tl.sum(var * tl.maximum(curvature, 0.0), 1, keep_dims=True)
        sloped = tl.maximum(tl.sum(var * slope * slope, 1, keep_dims=True), 1e-20)
        tl.store(own_rows(work.stiffness, index, capacity, 1), tl.maximum(bent / sloped, 1.0))
        weights += weight
        d_noises += weight * d_noise
    tally = own_rows(work.tallies, tl.program_id(0), capacity // ROWS, 2 * PLAN.columns) + column
    tl.store(tally, tl.sum(weights, 0, keep_dims=True))
    tl.store(tally + PLAN.columns, tl.sum(d_noises, 0, keep_dims=True))


@triton.jit
def _forward(weights: tl.tensor, records: tl.tensor, only: tl.tensor, GROUP: tl.constexpr, PLAN: tl.constexpr) -> None:
    """All of a group's layers, or if the stages are launched apart, `only` that one."""
    for turn in range(GROUP.stop - GROUP.first if PLAN.tiles == 1 else 1):
        layer = layer_at(GROUP.first + turn if PLAN.tiles == 1 else only, GROUP, PLAN)
        network.forward(weights, records, tl.program_id(1), layer, GROUP, PLAN, True)
        tl.debug_barrier()


@triton.jit
def _backward(
    weights: tl.tensor, records: tl.tensor, only: tl.tensor, GROUP: tl.constexpr, GROUP_ABOVE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:  # fmt: skip
    for turn in range(GROUP.stop - GROUP.first if PLAN.tiles == 1 else 1):
        index = GROUP.stop - 1 - turn if PLAN.tiles == 1 else only
        layer = layer_at(index, GROUP, PLAN)
        above = layer_at(index + 1, GROUP_ABOVE, PLAN)
        network.backward(weights, records, tl.program_id(1), layer, above, GROUP, GROUP_ABOVE, PLAN)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["capacity", "only"])
def _observe(
    work: Workspace, capacity: tl.tensor, only: tl.tensor, FIRST: tl.constexpr, STOP: tl.constexpr,
    LIKELIHOOD: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """Stages FIRST up to STOP of: gather the rows, each group forward, the likelihood, back from each later group."""
    bounds = own(tl.load(work.cursor).to(tl.pointer_type(tl.int64)), 1)
    start = tl.load(bounds)
    size = (tl.load(bounds + tl.num_programs(2)) - start).to(tl.int32)
    if FIRST == 0:
        tl.store(own(work.counts, 1), size, tl.program_id(0) == 0)
    if tl.program_id(0) * ROWS >= size:
        return

    GROUPS: tl.constexpr = len(PLAN.groups)
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weights = own(work.weights, WEIGHT_PLANES * PLAN.plane)
    records = own_rows(work.records, index[None, :], capacity, PLAN.record)
    for stage in tl.static_range(FIRST, STOP):
        if stage == 0:
            row = _rows(work, start, size, index)
            tl.store(own_rows(work.chosen, index, capacity, 1), row)
            network.gather(network.locate(own(work.table, visits.FIELDS), row, PLAN), records, PLAN.features)
            tl.debug_barrier()
        elif stage <= GROUPS:
            _forward(weights, records, only, group_at(PLAN, stage - 1), PLAN)
        elif stage == GROUPS + 1:
            _meet_likelihood(work, size, capacity, layer_at(0, group_at(PLAN, -1), PLAN), LIKELIHOOD, PLAN)
            tl.debug_barrier()
        else:
            _backward(
                weights, records, only, group_at(PLAN, 2 * GROUPS + 1 - stage, True),
                group_at(PLAN, 2 * GROUPS + 1 - stage), PLAN,
            )  # fmt: skip


def observe(work: Workspace, plan: Plan, likelihood: triton.JITFunction) -> None:
    """One launch where every layer is one tile. Otherwise each layer has its own, with a program for each tile."""
    networks, capacity, _ = work.records.shape

    def launch(first: int, stop: int, layer: int = 0, tiles: int = 1) -> None:
        grid = capacity // ROWS.value, tiles, networks
        _observe[grid](work, capacity, layer, first, stop, likelihood, plan, **plan.options)

    def each_layer(group: Group) -> list[tuple[int, int]]:
        return [(index, count(plan.layers[index].height, group.tile)) for index in range(group.first, group.stop)]

    forward = [each_layer(group) for group in plan.groups]
    backward = [each_layer(group)[::-1] for group in reversed(plan.groups_below)]
    stages = [[(0, 1)], *forward, [(0, 1)], *backward]
    if plan.tiles == 1:
        launch(0, len(stages))
        return
    for stage, launches in enumerate(stages):
        for layer, tiles in launches:
            launch(stage, stage + 1, layer, tiles)
