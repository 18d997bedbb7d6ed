"""The estimates by which `device="auto"` chooses, beside measured times, and what a GPU costs to start."""

import functools
import os
import tempfile
from unittest import mock

import torch

from aebgpu.kernels.stack import GAUSSIAN, HETEROSCEDASTIC, SOFTMAX, Shape
from aebgpu.ops import cost, devices, selfcheck
from aebgpu.ops.cost import Work
from aebgpu.ops.pbp.minibatch import minibatch
from aebgpu.ops.pbp.predict import predict_all
from aebgpu.ops.pbp.schedule import Schedule
from aebgpu.ops.pbp.sweep import sweep
from bench.report import Cell, Table, Target, column
from bench.speed.step import even_batches, problem
from bench.timing import seconds, seconds_once

_SHAPES = (
    Shape((13, 50, 1), GAUSSIAN),
    Shape((90, 100, 2), HETEROSCEDASTIC),
    Shape((30, 47, 47, 2), HETEROSCEDASTIC),
    Shape((16, 127, 63, 26), SOFTMAX),
    Shape((784, 50, 1), GAUSSIAN),
    Shape((16, 50, 100), SOFTMAX),
)
_DEEP = Shape((20, *[50] * 16, 2), HETEROSCEDASTIC)
_ROWS = 8192
_BATCH = 512
_CPU = torch.device("cpu")


def device_tables(device: torch.device) -> list[Table]:
    method = (
        f"Microseconds a row for one network, over {_ROWS:,} synthetic rows: measured, and then as `ops/cost.py` "
        f"estimates. The CPU has one core, and the batches are those of a first epoch."
    )
    rows = [_compare(shape, each) for shape in _SHAPES for each in dict.fromkeys([_CPU, device])]
    ratios = {
        f"{case}, {call}": column(rows, f"{call}, estimated")[case] / measured
        for call in ("Sweep", "Minibatches", "Prediction")
        for case, measured in column(rows, call).items()
    }
    table = Table("Choosing a device", method, rows, targets=[Target("Estimate over measured time", ratios, 0.5, 2)])
    if device.type == "cpu":
        return [table]
    sweeps = column(rows, "Sweep")
    for shape in ("784-50-1", "16-50-100"):
        what = f"The sweep at {shape} on an H100, µs, against a CPU core's"
        table.targets.append(Target(what, sweeps[f"{shape}, cuda"], most=sweeps[f"{shape}, cpu"]))
    return [table, _start_up(device)]


def _calls(shape: Shape, device: torch.device) -> dict[str, tuple[Work, functools.partial]]:
    stack, visits = problem(shape, _ROWS, device)
    skipped = torch.zeros(1, dtype=torch.int64, device=device)
    bounds = Schedule.of(shape, _BATCH, 1, device.type).bounds(0, _ROWS)
    batches = even_batches(1, _BATCH)._replace(bounds=torch.from_numpy(bounds)[None])
    stops = batches.bounds[:, -1]
    return {
        "Sweep": (Work(shape, 1, _ROWS, 1, 1), functools.partial(sweep, stack, visits, 0, stops, skipped)),
        "Minibatches": (Work(shape, 1, _ROWS, 1, _BATCH), functools.partial(minibatch, stack, visits, 0, batches)),
        "Prediction": (Work(shape, 1, _ROWS), functools.partial(predict_all, stack, visits.rows[0].x)),
    }


def _compare(shape: Shape, device: torch.device) -> dict[str, Cell]:
    row: dict[str, Cell] = {"Shape": "-".join(map(str, shape.sizes)), "Device": device.type}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for name, (work, call) in _calls(shape, device).items():
        if device.type == "cuda":
            estimate = cost.gpu_load(work, torch.cuda.get_device_properties(device).multi_processor_count).seconds
        else:
            estimate = cost.cpu_seconds([work], cores=1)
        row[name] = 1e6 * seconds(call, device, 0.2) / _ROWS
        row[f"{name}, estimated"] = 1e6 * estimate / _ROWS
    torch.set_num_threads(threads)
    return row


def _start_up(device: torch.device) -> Table:
    checks = [selfcheck.verdict(each, device, torch.float32) for each in devices.FOR_TRAINING]
    calls = [call for _, call in _calls(_DEEP, device).values()]
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=empty, CUPY_CACHE_DIR=empty),
    ):
        first = sum(seconds_once(call, device) for call in calls)
    again = sum(seconds_once(call, device) for call in calls)
    checking = sum(check.seconds for check in checks)
    row: dict[str, Cell] = {"The estimators' self-checks": checking, "Compiling for 16 hidden layers": first - again}
    method = (
        "Seconds. The self-checks were the first launches of this process, so their time includes starting CuPy and "
        "Triton. Compiling covers the sweep, minibatches and prediction, from an empty cache."
    )
    targets = [Target("The self-checks, s", checking, most=0.05), Target("Compiling, s", first - again, most=15)]
    return Table("Starting a GPU", method, [row], targets=targets)
