"""Year MSD, or synthetic rows of its shape: whole fits, single steps, a memory-mapped file, and prediction."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from aebgpu import PBPRegressor, datasets
from aebgpu.cli.metrics import regression_scores
from aebgpu.pbp import training
from bench import synthetic
from bench.memory import peak_megabytes
from bench.report import Cell, Table
from bench.speed import authors, step
from bench.timing import seconds, seconds_once

FEATURES, WIDTH, TEST_ROWS = 90, 100, 51_630


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", nargs="?", type=Path, help="YearPredictionMSD.txt or its zip; else synthetic rows")
    authors.add_option(parser)


def run(options: argparse.Namespace) -> list[Table]:
    count, device = datasets.YEAR_TRAINING_ROWS, options.device
    if options.path:
        table = pd.read_csv(options.path, header=None, dtype=np.float32).to_numpy()
        x, y = np.ascontiguousarray(table[:, 1:]), table[:, 0]
        source = "YearPredictionMSD with its official split. The slides give RMSE 8.881 and log-likelihood −3.603."
    else:
        x, y = synthetic.rows(count + TEST_ROWS, FEATURES)
        source = "Synthetic rows of Year MSD's shape, whose noise allows an RMSE of 0.8."
    split, epochs = datasets.Split(x[:count], y[:count], x[count:], y[count:]), 2 if options.quick else 40
    make = functools.partial(PBPRegressor, (WIDTH,), device=device, random_state=0)
    return [
        _fits(split, epochs, device, source, options.c_library),
        step.step_table(device),
        _memory_mapped(make(n_estimators=1, n_epochs=epochs if device.type == "cuda" else epochs // 8 + 1), device),
        _prediction(make, split, device, options.c_library),
    ]


def _fits(split: datasets.Split, epochs: int, device: torch.device, source: str, library: Path | None) -> Table:
    def row(name: str, make: Callable[..., PBPRegressor], data: Any = split[:2], **options: Any) -> dict[str, Cell]:
        model = make(hidden_layer_sizes=(WIDTH,), device=device, random_state=0, **options)
        model.set_params(n_epochs=min(epochs, 3) if device.type == "cuda" else 1).fit(*data)  # compile off the clock
        model.set_params(n_epochs=epochs)
        cost = _cost(lambda: model.fit(*data), device, epochs * len(split.y))
        (scores,) = regression_scores(model.predict_distribution(split.X_test), split.y_test)
        return (
            {"Fit": name}
            | cost
            | {"RMSE": f"{scores['rmse']:.4f}", "Log-likelihood": f"{scores['log_likelihood']:.4f}"}
        )

    batches = functools.partial(PBPRegressor.paper, batch_size=step.BATCH)
    rows = [row("`paper()`, the exact sweep", PBPRegressor.paper), row(f"`paper(batch_size={step.BATCH})`", batches)]
    with mock.patch.object(training, "minibatch", step.CompiledMinibatch()):
        rows.append(row("The same, its full steps under `torch.compile`", batches))
    rows += [row("Default, one member", PBPRegressor, n_estimators=1), row("Default, 8 members", PBPRegressor)]
    if device.type == "cuda":
        tensors = [torch.tensor(part, device=device) for part in split[:2]]
        rows.append(row("Default, one member, from device tensors", PBPRegressor, tensors, n_estimators=1))
    if library:
        theirs, sample = authors.Network(library, (FEATURES, WIDTH, 1)), 100_000
        rate = sample / seconds_once(lambda: theirs.fit(split.X[:sample], split.y[:sample], 1), device)
        name = f"The C program, at its rate over {sample:,} rows"
        rows.append({"Fit": name, "Seconds": epochs * len(split.y) / rate, "Rows a second": rate})
    method = (
        f"{source} {len(split.y):,} × {FEATURES} float32 ({split.X.nbytes / 1e6:.0f} MB) in NumPy arrays, {WIDTH} "
        f"hidden units, {epochs} epochs, scaling included, once compiled. Memory is the peak beyond the caller's "
        "arrays. Targets: on an H100, 1 s for 8 members and 0.35 s for one from device tensors; on two cores, one "
        "member at 30 times the C program's rate; at most two float32 copies of the data."
    )
    return Table("Fitting Year", method, rows)


def _cost(call: Callable[[], object], device: torch.device, rows: int) -> dict[str, Cell]:
    taken: list[float] = []
    memory = peak_megabytes(lambda: taken.append(seconds_once(call, device)), device)
    return {"Seconds": taken[0], "Rows a second": rows / taken[0], **memory}


def _memory_mapped(model: PBPRegressor, device: torch.device) -> Table:
    count, rows = datasets.YEAR_TRAINING_ROWS, []
    with tempfile.TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", np.float32, (10 * count, FEATURES))
        y = np.empty(len(x), np.float32)
        for part in range(10):
            x[part * count : (part + 1) * count], y[part * count : (part + 1) * count] = synthetic.rows(
                count, FEATURES, part
            )
        x.flush()
        for size in (count, 10 * count):
            fit = functools.partial(model.fit, x[:size], y[:size])
            rows.append({"Rows": size} | _cost(fit, device, model.n_epochs * size))
    method = (
        f"The default with one member and {model.n_epochs} epochs, on synthetic rows in a memory-mapped file in "
        "the page cache. Target: ten times the rows take at most 11 times as long and under 1,000 MB of host memory."
    )
    return Table("Ten times Year, memory-mapped", method, rows)


def _prediction(
    make: Callable[..., PBPRegressor], split: datasets.Split, device: torch.device, library: Path | None
) -> Table:
    on_gpu, rows = device.type == "cuda", list[dict[str, Cell]]()
    x: Any = torch.randn(10**7, FEATURES, device=device) if on_gpu else synthetic.rows(10**6, FEATURES)[0]
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if on_gpu else precision)
    plain = {"n_estimators": 1, "whiten": False, "heteroscedastic": False}
    for name, options in (("One member, 90-100-1, no whitening", plain), ("Default, 8 members", {})):
        model = make(n_epochs=1, **options).fit(split.X[:5000], split.y[:5000])
        each = seconds(functools.partial(model.predict, x, return_std=True), device) / len(x)
        rows.append({"Model": name, "Rows a second": 1 / each, "µs a row and member": 1e6 * each / model.n_estimators})
    torch.set_float32_matmul_precision(precision)
    if library:
        theirs = authors.Network(library, (FEATURES, WIDTH, 1))
        each = seconds(functools.partial(theirs.predict, split.X_test.astype(float)), device) / len(split.X_test)
        rows.append({"Model": "The C program", "Rows a second": 1 / each, "µs a row and member": 1e6 * each})
    kind = "a device tensor, tf32 allowed" if on_gpu else "a NumPy array"
    method = (
        f"`predict(X, return_std=True)` on {len(x):,} rows, {kind}. "
        "Targets: 1e9 rows a second for one member on an H100; 15 times the C program for each member on two cores."
    )
    return Table("Prediction", method, rows)
