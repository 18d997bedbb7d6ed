"""The forward pass of a stack of networks, all layers in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.stack import Stack, Visits
from aebgpu.kernels.triton import network
from aebgpu.kernels.triton.plan import layer_at, matrices, plan_for
from aebgpu.kernels.triton.tiles import card, count
from aebgpu.kernels.triton.visits import COUNT, FIELDS, row_at

_REGISTER_ROWS, _RECORD_ROWS = tl.constexpr(64), tl.constexpr(32)  # in a tile of each kernel


@triton.jit
def _start(
    job: tl.tensor, table: tl.tensor, weights: tl.tensor, out: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A job is one tile of one network's rows: pointers to its weights, inputs and output means, and its live rows."""
    tiles = tl.cdiv(rows, ROWS)
    index, position = job // tiles, job % tiles * ROWS + tl.arange(0, ROWS)
    visit = table + index * FIELDS
    live = position < tl.load(visit + COUNT)
    x = network.locate(visit, row_at(visit, tl.where(live, position, 0)), PLAN)
    out += (index * rows + position) * PLAN.layers[-1].units
    return weights + index * 2 * PLAN.plane, x, out[None, :], live[None, :]


@triton.jit(do_not_specialize=["rows", "to_variances"])
def _predict_in_registers(
    table: tl.tensor, all_weights: tl.tensor, all_out: tl.tensor, rows: tl.int64, to_variances: tl.int64,
    HIDDEN: tl.constexpr, LAST: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """For one hidden layer under a thin one."""
    job = tl.program_id(0).to(tl.int64)
    weights, x, out, live = _start(job, table, all_weights, all_out, rows, _REGISTER_ROWS, PLAN)
    if tl.max(live.to(tl.int32)) == 0:
        return
    unit = network.tile_of_units(0, HIDDEN)
    mean, var = network.linear(weights, x, unit, HIDDEN, PLAN, True)
    z, z_var, _cdf, _density = network.activate(mean, var, unit, HIDDEN)
    for output in range(LAST.units):
        out_mean, out_var = network.thin_linear(weights, z, z_var, output, LAST, PLAN)
        tl.store(out + output, out_mean, live)
        tl.store(out + to_variances + output, out_var, live)


@triton.jit(do_not_specialize=["rows", "to_variances", "jobs"])
def _predict_through_records(
    table: tl.tensor, all_weights: tl.tensor, all_out: tl.tensor, rows: tl.int64, to_variances: tl.int64,
    all_records: tl.tensor, jobs: tl.int64, LAST: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """For any shape. Each program takes job after job through one tile of records, which so stays in the cache."""
    job = tl.program_id(0).to(tl.int64)
    records = all_records + (job * _RECORD_ROWS + tl.arange(0, _RECORD_ROWS)[None, :]) * PLAN.record
    while job < jobs:
        weights, x, out, live = _start(job, table, all_weights, all_out, rows, _RECORD_ROWS, PLAN)
        if tl.max(live.to(tl.int32)) > 0:
            network.gather(x, records, layer_at(PLAN, 0))
            tl.debug_barrier()
            for i in tl.static_range(len(PLAN.layers)):
                for tile in range(tl.cdiv(PLAN.layers[i].width, PLAN.layers[i].tile)):
                    network.forward(weights, records, tile, layer_at(PLAN, i), PLAN, False)
                tl.debug_barrier()
            for tile in range(tl.cdiv(LAST.units, LAST.tile)):
                unit = network.tile_of_units(tile, LAST)
                means, wanted = records + LAST.planes + unit, live & (unit < LAST.units)
                tl.store(out + unit, tl.load(means, wanted), wanted)
                tl.store(out + to_variances + unit, tl.load(means + LAST.width, wanted), wanted)
        job += tl.num_programs(0)


def predict(stack: Stack, visits: Visits, out: Tensor) -> None:
    """`out` is contiguous, and the rows are taken in order."""
    plan, (_, networks, rows, _) = plan_for(stack.shape), out.shape
    weights = stack.mean.new_zeros(networks, 2, plan.plane)
    for original, copy in matrices(plan, stack, weights):
        copy.copy_(original)
    shared = visits.table, weights, out, rows, out[0].numel()
    with torch.cuda.device_of(out):
        if len(plan.layers) == 2 and plan.layers[1].is_thin:
            jobs = networks * count(rows, _REGISTER_ROWS.value)
            _predict_in_registers[(jobs,)](*shared, *plan.layers, plan, **plan.options)
        else:
            jobs = networks * count(rows, _RECORD_ROWS.value)
            programs = min(jobs, 2 * card(out.device).multiprocessors)
            records = out.new_empty(programs, _RECORD_ROWS.value, plan.record)
            _predict_through_records[(programs,)](*shared, records, jobs, plan.layers[-1], plan, **plan.options)
