"""The first phase of a minibatch step: each tile of rows goes forward, meets the likelihood, and comes back."""

import triton
import triton.language as tl

from aebgpu.kernels.triton import network, visits
from aebgpu.kernels.triton.likelihoods import Outputs
from aebgpu.kernels.triton.plan import Plan, Sizes, read_layer, read_sizes
from aebgpu.kernels.triton.tiles import count
from aebgpu.kernels.triton.workspace import MEANS, ROWS, Workspace, own, own_plane, own_rows

_LIKELIHOOD_TILE = tl.constexpr(1024)
_GATHER, _FIRST_LAYER, _LATER_LAYERS, _LIKELIHOOD, _BACKWARD, _ALL = map(tl.constexpr, (1, 2, 4, 8, 16, 31))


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
    work: Workspace, size: tl.tensor, capacity: tl.tensor, sizes: Sizes, LIKELIHOOD: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Record the derivatives by the outputs, each row's stiffness, and the tile's tallies."""
    AT_ONCE: tl.constexpr = max(min(_LIKELIHOOD_TILE // COLUMNS, ROWS), 1)
    layer = read_layer(work.layout, sizes.layers - 1)
    column = tl.arange(0, COLUMNS)[None, :]
    real = column < layer.units
    target = column % sizes.targets
    visit = own(work.table, visits.FIELDS)
    gamma = own(work.noise, 2 * sizes.targets) + 2 * target
    noise = tl.load(gamma + 1).to(tl.float32) / (tl.load(gamma) - 1).to(tl.float32)
    weighted_rows = tl.where(tl.load(visit + visits.WEIGHT) == 0, 0, size)

    weights = tl.zeros((AT_ONCE, column.shape[1]), tl.float32)
    d_noises = tl.zeros_like(weights)
    for first in range(0, ROWS, AT_ONCE):
        index = tl.program_id(0) * ROWS + first + tl.arange(0, AT_ONCE)[:, None]
        row = tl.load(own_rows(work.chosen, index, capacity, 1))
        y = tl.load(visits.floats(visit, visits.Y) + row * sizes.targets + target)
        weight = tl.load(visits.floats(visit, visits.WEIGHT) + row, index < weighted_rows, 1.0)
        weight = tl.where(index < size, weight, 0.0)
        means = own_rows(work.records, index, capacity, sizes.record) + layer.planes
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
    tally = own_rows(work.tallies, tl.program_id(0), capacity // ROWS, 2 * COLUMNS) + column
    tl.store(tally, tl.sum(weights, 0, keep_dims=True))
    tl.store(tally + COLUMNS, tl.sum(d_noises, 0, keep_dims=True))


@triton.jit(do_not_specialize=["capacity", "only"])
def _observe(
    work: Workspace, capacity: tl.tensor, only: tl.tensor, STAGES: tl.constexpr, LIKELIHOOD: tl.constexpr,
    COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """All the stages, or else one of them, for the `only` layer if it has several."""
    bounds = own(tl.load(work.cursor).to(tl.pointer_type(tl.int64)), 1)
    start = tl.load(bounds)
    size = (tl.load(bounds + tl.num_programs(2)) - start).to(tl.int32)
    if _GATHER & STAGES:
        tl.store(own(work.counts, 1), size, tl.program_id(0) == 0)
    if tl.program_id(0) * ROWS >= size:
        return

    sizes = read_sizes(work.layout)
    last = sizes.layers - 1
    index = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = tl.program_id(1)
    weights = own_plane(work, sizes, MEANS)
    records = own_rows(work.records, index[None, :], capacity, sizes.record)
    first = read_layer(work.layout, 0)
    if _GATHER & STAGES:
        row = _rows(work, start, size, index)
        tl.store(own_rows(work.chosen, index, capacity, 1), row)
        network.gather(network.locate(own(work.table, visits.FIELDS), row, first), records, first)
        tl.debug_barrier()
    if _FIRST_LAYER & STAGES:
        network.forward(weights, sizes.plane, records, tile, first, last > 0, TILE, True, True)
        tl.debug_barrier()
    if _LATER_LAYERS & STAGES:
        for turn in range(last if STAGES == _ALL else 1):
            at = 1 + turn if STAGES == _ALL else only
            layer = read_layer(work.layout, at)
            network.forward(weights, sizes.plane, records, tile, layer, at < last, TILE, False, True)
            tl.debug_barrier()
    if _LIKELIHOOD & STAGES:
        _meet_likelihood(work, size, capacity, sizes, LIKELIHOOD, COLUMNS)
        tl.debug_barrier()
    if _BACKWARD & STAGES:
        for turn in range(last if STAGES == _ALL else 1):
            at = last - 1 - turn if STAGES == _ALL else only
            layer = read_layer(work.layout, at)
            network.backward(weights, sizes.plane, records, tile, layer, read_layer(work.layout, at + 1), TILE)
            tl.debug_barrier()


def observe(work: Workspace, plan: Plan, likelihood: triton.JITFunction) -> None:
    """One launch where every layer is one tile. Otherwise each layer has its own, with a program for each tile."""
    networks, capacity, _ = work.records.shape

    def launch(stage: tl.constexpr, layer: int | None = None) -> None:
        tiles = 1 if layer is None else count(plan.layers[layer].height, plan.tile)
        launcher = _observe[capacity // ROWS.value, tiles, networks]
        launcher(work, capacity, layer or 0, stage.value, likelihood, plan.columns, plan.tile, **plan.options)

    if plan.sizes.tiles == 1:
        launch(_ALL)
        return
    launch(_GATHER)
    for layer in range(len(plan.layers)):
        launch(_LATER_LAYERS if layer else _FIRST_LAYER, layer)
    launch(_LIKELIHOOD)
    for layer in reversed(range(len(plan.layers) - 1)):
        launch(_BACKWARD, layer)
