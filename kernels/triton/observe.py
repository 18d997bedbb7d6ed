"""The first phase of a minibatch step: each tile of rows goes forward, meets the likelihood, and comes back."""

import triton
import triton.language as tl

from aebgpu.kernels.triton import likelihoods, network, visits
from aebgpu.kernels.triton.plan import Plan, layer_at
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
def _meet_likelihood(
    work: Workspace, size: tl.tensor, capacity: tl.tensor, LAYER: tl.constexpr, PLAN: tl.constexpr
) -> None:
    """Record the derivatives by the outputs, each row's stiffness, and the tile's tallies."""
    AT_ONCE: tl.constexpr = max(min(_LIKELIHOOD_TILE // PLAN.columns, ROWS), 1)
    column = tl.arange(0, PLAN.columns)[None, :]
    real, target = column < LAYER.units, column % PLAN.targets
    visit, gamma = own(work.table, visits.FIELDS), own(work.noise, 2 * PLAN.targets) + 2 * target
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
        means = own_rows(work.records, index, capacity, PLAN.record) + LAYER.planes
        var = tl.load(means + LAYER.width + column, real, 0.0)
        slope, curvature, d_noise = likelihoods.differentiate(y, means, means + LAYER.width, noise, column, real, PLAN)
        times = likelihoods.repeats(weight, var, curvature)
        inverse = 1 / tl.maximum(times, 1e-20)
        tl.store(own_rows(work.inverse_repeats, index, capacity, 1), inverse)
        tl.store(means + 2 * LAYER.width + column, times * slope, real)
        tl.store(means + 3 * LAYER.width + column, 0.5 * times * (slope * slope - curvature), real)
        bent = tl.sum(var * tl.maximum(curvature, 0.0), 1, keep_dims=True)
        sloped = tl.maximum(tl.sum(var * slope * slope, 1, keep_dims=True), 1e-20)
        tl.store(own_rows(work.stiffness, index, capacity, 1), tl.maximum(bent / sloped, 1.0))
        weights += weight
        d_noises += weight * d_noise
    tally = own_rows(work.tallies, tl.program_id(0), capacity // ROWS, 2 * PLAN.columns) + column
    tl.store(tally, tl.sum(weights, 0, keep_dims=True))
    tl.store(tally + PLAN.columns, tl.sum(d_noises, 0, keep_dims=True))


@triton.jit(do_not_specialize=["capacity"])
def _observe(work: Workspace, capacity: tl.tensor, FIRST: tl.constexpr, STOP: tl.constexpr, PLAN: tl.constexpr) -> None:
    """Stages FIRST up to STOP of: gather the rows, each layer forward, the likelihood, each hidden layer back."""
    bounds = own(tl.load(work.cursor).to(tl.pointer_type(tl.int64)), 1)
    start = tl.load(bounds)
    size = (tl.load(bounds + tl.num_programs(2)) - start).to(tl.int32)
    if FIRST == 0:
        tl.store(own(work.counts, 1), size, tl.program_id(0) == 0)
    if tl.program_id(0) * ROWS >= size:
        return

    LAYERS: tl.constexpr = len(PLAN.layers)
    index, tile = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    weights = own(work.weights, WEIGHT_PLANES * PLAN.plane)
    records = own_rows(work.records, index[None, :], capacity, PLAN.record)
    for stage in tl.static_range(FIRST, STOP):
        if stage == 0:
            visit, row = own(work.table, visits.FIELDS), _rows(work, start, size, index)
            tl.store(own_rows(work.chosen, index, capacity, 1), row)
            network.gather(network.locate(visit, row, PLAN), records, layer_at(PLAN, 0))
        elif stage <= LAYERS:
            network.forward(weights, records, tile, layer_at(PLAN, stage - 1), PLAN, True)
        elif stage == LAYERS + 1:
            _meet_likelihood(work, size, capacity, layer_at(PLAN, LAYERS - 1), PLAN)
        else:
            network.backward(
                weights, records, tile, layer_at(PLAN, 2 * LAYERS - stage), layer_at(PLAN, 2 * LAYERS - stage + 1), PLAN
            )
        tl.debug_barrier()


def observe(work: Workspace, plan: Plan) -> None:
    """One launch where every layer is one tile. Otherwise each stage has its own, with a program for each tile."""
    networks, capacity, _ = work.records.shape
    forward = [count(layer.width, layer.tile) for layer in plan.layers]
    stages = [1, *forward, 1, *reversed(forward[:-1])]
    fused = len(stages) if plan.tiles == 1 else 1
    for first in range(0, len(stages), fused):
        grid = capacity // ROWS.value, stages[first], networks
        _observe[grid](work, capacity, first, first + fused, plan, **plan.options)
