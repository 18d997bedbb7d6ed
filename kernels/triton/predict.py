"""The forward pass of a stack of networks, all layers in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.stack import Stack, Visits
from aebgpu.kernels.triton import network
from aebgpu.kernels.triton.plan import Layer, Plan, group_at, layer_at, matrices, plan_for
from aebgpu.kernels.triton.tiles import card, count
from aebgpu.kernels.triton.visits import COUNT, FIELDS, row_at

_REGISTER_ROWS = tl.constexpr(64)  # in a tile of each kernel
_RECORD_ROWS = tl.constexpr(32)
_SCRATCH_FLOATS = 2**25  # for the padded weights of some networks, and as many again for the records


@triton.jit
def _start(
    job: tl.tensor, table: tl.tensor, weights: tl.tensor, out: tl.tensor, rows: tl.tensor, last: Layer,
    ROWS: tl.constexpr, PLAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A job is one tile of one network's rows: pointers to its weights, inputs and output means, and its live rows."""
    tiles = tl.cdiv(rows, ROWS)
    index = job // tiles
    position = job % tiles * ROWS + tl.arange(0, ROWS)
    visit = table + index * FIELDS
    live = position < tl.load(visit + COUNT)
    x = network.locate(visit, row_at(visit, tl.where(live, position, 0)), PLAN)
    out += (index * rows + position) * last.units
    return weights + index * 2 * PLAN.plane, x, out[None, :], live[None, :]


@triton.jit(do_not_specialize=["rows", "to_variances"])
def _predict_in_registers(
    table: tl.tensor, all_weights: tl.tensor, all_out: tl.tensor, rows: tl.int64, to_variances: tl.int64,
    HIDDEN: tl.constexpr, LAST: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """For one hidden layer under a thin one."""
    hidden = layer_at(0, HIDDEN, PLAN)
    last = layer_at(1, LAST, PLAN)
    job = tl.program_id(0).to(tl.int64)
    weights, x, out, live = _start(job, table, all_weights, all_out, rows, last, _REGISTER_ROWS, PLAN)
    if tl.max(live.to(tl.int32)) == 0:
        return
    unit = network.tile_of_units(0, HIDDEN)
    mean, var = network.linear(weights, x, unit, hidden, HIDDEN, PLAN, True)
    z, z_var, _cdf, _density = network.activate(mean, var, unit, hidden)
    for output in range(last.units):
        out_mean, out_var = network.thin_linear(weights, z, z_var, output, last, LAST, PLAN)
        tl.store(out + output, out_mean, live)
        tl.store(out + to_variances + output, out_var, live)


@triton.jit
def _forward(weights: tl.tensor, records: tl.tensor, GROUP: tl.constexpr, PLAN: tl.constexpr) -> None:
    for index in range(GROUP.first, GROUP.stop):
        layer = layer_at(index, GROUP, PLAN)
        for tile in range(1 if PLAN.tiles == 1 else tl.cdiv(layer.height, GROUP.tile)):
            network.forward(weights, records, tile, layer, GROUP, PLAN, False)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["rows", "to_variances", "jobs"])
def _predict_through_records(
    table: tl.tensor, all_weights: tl.tensor, all_out: tl.tensor, rows: tl.int64, to_variances: tl.int64,
    all_records: tl.tensor, jobs: tl.int64, LAST: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """For any shape. Each program takes job after job through one tile of records, which so stays in the cache."""
    last = layer_at(0, LAST, PLAN)
    job = tl.program_id(0).to(tl.int64)
    records = all_records + (job * _RECORD_ROWS + tl.arange(0, _RECORD_ROWS)[None, :]) * PLAN.record
    while job < jobs:
        weights, x, out, live = _start(job, table, all_weights, all_out, rows, last, _RECORD_ROWS, PLAN)
        if tl.max(live.to(tl.int32)) > 0:
            network.gather(x, records, PLAN.features)
            tl.debug_barrier()
            for group in tl.static_range(len(PLAN.groups)):
                _forward(weights, records, group_at(PLAN, group), PLAN)
            for tile in range(tl.cdiv(last.units, LAST.tile)):
                unit = network.tile_of_units(tile, LAST)
                means = records + last.planes + unit
                wanted = live & (unit < last.units)
                tl.store(out + unit, tl.load(means, wanted), wanted)
                tl.store(out + to_variances + unit, tl.load(means + last.width, wanted), wanted)
        job += tl.num_programs(0)


def predict(stack: Stack, visits: Visits, out: Tensor) -> None:
    """`out` is contiguous, and the rows are taken in order."""
    plan = plan_for(stack.shape)
    at_once = max(_SCRATCH_FLOATS // (2 * plan.plane), 1)
    with torch.cuda.device_of(out):
        for first in range(0, len(stack.mean), at_once):
            some = slice(first, first + at_once)
            part = stack._replace(mean=stack.mean[some], var=stack.var[some])
            _launch(plan, part, visits.table[some], out[:, some])


def _launch(plan: Plan, stack: Stack, table: Tensor, out: Tensor) -> None:
    _, networks, rows, _ = out.shape
    weights = stack.mean.new_zeros(networks, 2, plan.plane)
    for original, copy in matrices(plan, stack, weights):
        copy.copy_(original)
    common = table, weights, out, rows, out.stride(0)
    last = plan.groups[-1]
    if len(plan.layers) == 2 and last.thin_inputs:
        jobs = networks * count(rows, _REGISTER_ROWS.value)
        options = plan.options | {"maxnreg": 255}  # with room for two programs, its large tiles would spill
        _predict_in_registers[(jobs,)](*common, *plan.groups, plan, **options)
    else:
        jobs = networks * count(rows, _RECORD_ROWS.value)
        room = max(_SCRATCH_FLOATS // (_RECORD_ROWS.value * plan.record), 1)
        programs = min(jobs, room, 2 * card(out.device).multiprocessors)
        records = out.new_empty(programs, _RECORD_ROWS.value, plan.record)
        _predict_through_records[(programs,)](*common, records, jobs, last, plan, **plan.options)
