"""The forward pass of a stack of networks, all layers in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.stack import Stack, Visits, upload
from aebgpu.kernels.triton import network
from aebgpu.kernels.triton.plan import Layer, Plan, matrices, plan_for, read_layer, read_sizes
from aebgpu.kernels.triton.tiles import card, count
from aebgpu.kernels.triton.visits import COUNT, FIELDS, row_at

_ROWS = tl.constexpr(32)  # in a tile
_FEW_OUTPUTS = 4
_SLICED = "table", "all_out"
_SCRATCH_FLOATS = 2**25  # for the padded weights of some networks, and as many again for the records


@triton.jit
def _start(
    job: tl.tensor, table: tl.tensor, weights: tl.tensor, plane: tl.tensor, out: tl.tensor, rows: tl.tensor,
    first: Layer, last: Layer,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A job is one tile of one network's rows: pointers to its weights, inputs and first output, and how many live."""
    tiles = tl.cdiv(rows, _ROWS)
    index = job // tiles
    start = job % tiles * _ROWS
    visit = table + index * FIELDS
    live = tl.minimum(tl.load(visit + COUNT) - start, _ROWS).to(tl.int32)
    row = tl.arange(0, _ROWS)
    x = network.locate(visit, row_at(visit, tl.where(row < live, start + row, 0)), first)
    return weights + index * 2 * plane, x, out + (index * rows + start) * last.units, live


@triton.jit
def _one_output(
    weights: tl.tensor, plane: tl.tensor, z: tl.tensor, z_var: tl.tensor, last: Layer, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The moments (1, rows) of the output with these `weights`. Its bias lies past the tile if the units fill that."""
    feature = tl.arange(0, TILE)
    weight_mean = tl.load(weights + feature, feature < last.depth, 0.0)[:, None]
    weight_var = tl.load(weights + plane + feature, feature < last.depth, 0.0)[:, None]
    mean = tl.sum(weight_mean * z, 0, keep_dims=True)
    var = tl.sum(weight_var * z * z + (weight_mean * weight_mean + weight_var) * z_var, 0, keep_dims=True)
    mean += tl.load(weights + TILE, last.inputs > TILE, 0.0) * (TILE + 1) ** -0.5
    var += tl.load(weights + plane + TILE, last.inputs > TILE, 0.0) * (1 / (TILE + 1))
    return mean, var


@triton.jit(do_not_specialize=["rows", "to_variances"], do_not_specialize_on_alignment=_SLICED)
def _predict_in_registers(
    layout: tl.tensor, table: tl.tensor, all_weights: tl.tensor, all_out: tl.tensor, rows: tl.int64,
    to_variances: tl.int64, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """For one hidden layer under a few outputs. These go one by one, as tensor cores would multiply mostly padding."""
    plane = read_sizes(layout).plane
    hidden = read_layer(layout, 0)
    last = read_layer(layout, 1)
    job = tl.program_id(0).to(tl.int64)
    weights, x, out, live = _start(job, table, all_weights, plane, all_out, rows, hidden, last)
    if live <= 0:
        return
    unit = network.tile_of_units(0, TILE)
    mean, var = network.linear(weights, plane, x, unit, hidden, True, True)
    z, z_var, _cdf, _density = network.activate(mean, var, unit, hidden)
    row = tl.arange(0, _ROWS)[None, :]
    for output in range(last.units):
        out_mean, out_var = _one_output(weights + last.weights + output * last.depth, plane, z, z_var, last, TILE)
        tl.store(out + output + row * last.units, out_mean, row < live)
        tl.store(out + to_variances + output + row * last.units, out_var, row < live)


@triton.jit
def _forward(
    layout: tl.tensor, weights: tl.tensor, records: tl.tensor, index: tl.tensor, TILE: tl.constexpr,
    CERTAIN: tl.constexpr,
) -> None:  # fmt: skip
    sizes = read_sizes(layout)
    layer = read_layer(layout, index)
    is_hidden = index < sizes.layers - 1
    for tile in range(tl.cdiv(layer.height, TILE)):
        network.forward(weights, sizes.plane, records, tile, layer, is_hidden, TILE, CERTAIN, False)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["rows", "to_variances", "jobs"], do_not_specialize_on_alignment=_SLICED)
def _predict_through_records(
    layout: tl.tensor, table: tl.tensor, all_weights: tl.tensor, all_out: tl.tensor, rows: tl.int64,
    to_variances: tl.int64, all_records: tl.tensor, jobs: tl.int64, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """For any shape. Each program takes job after job through one tile of records, which so stays in the cache."""
    sizes = read_sizes(layout)
    first = read_layer(layout, 0)
    last = read_layer(layout, sizes.layers - 1)
    job = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, _ROWS)[None, :]
    records = all_records + (job * _ROWS + row) * sizes.record
    while job < jobs:
        weights, x, out, live = _start(job, table, all_weights, sizes.plane, all_out, rows, first, last)
        if live > 0:
            network.gather(x, records, first)
            tl.debug_barrier()
            _forward(layout, weights, records, 0, TILE, True)
            for index in range(1, sizes.layers):
                _forward(layout, weights, records, index, TILE, False)
            for tile in range(tl.cdiv(last.units, 16)):
                unit = network.tile_of_units(tile, 16)
                means = records + last.planes + unit
                at = row * last.units + unit
                wanted = (row < live) & (unit < last.units)
                tl.store(out + at, tl.load(means, wanted), wanted)
                tl.store(out + to_variances + at, tl.load(means + last.width, wanted), wanted)
        job += tl.num_programs(0)


def predict(stack: Stack, visits: Visits, out: Tensor) -> None:
    """`out` is contiguous, and the rows are taken in order."""
    plan = plan_for(stack.shape)
    at_once = max(_SCRATCH_FLOATS // (2 * plan.sizes.plane), 1)
    with torch.cuda.device_of(out):
        for first in range(0, len(stack.mean), at_once):
            some = slice(first, first + at_once)
            part = stack._replace(mean=stack.mean[some], var=stack.var[some])
            _launch(plan, part, visits.table[some], out[:, some])


def _launch(plan: Plan, stack: Stack, table: Tensor, out: Tensor) -> None:
    _, networks, rows, outputs = out.shape
    sizes = plan.sizes
    weights = stack.mean.new_zeros(networks, 2, sizes.plane)
    for original, copy in matrices(plan, stack, weights):
        copy.copy_(original)
    common = upload(plan.table, out.device), table, weights, out, rows, out.stride(0)
    jobs = networks * count(rows, _ROWS.value)
    if sizes.layers == 2 and sizes.tiles == 1 and outputs <= _FEW_OUTPUTS:
        _predict_in_registers[(jobs,)](*common, plan.tile, **plan.options)
    else:
        room = max(_SCRATCH_FLOATS // (_ROWS.value * sizes.record), 1)
        programs = min(jobs, room, 2 * card(out.device).multiprocessors)
        records = out.new_empty(programs, _ROWS.value, sizes.record)
        _predict_through_records[(programs,)](*common, records, jobs, plan.tile, **plan.options)
