"""Year MSD, or synthetic rows of its shape: whole fits, single steps, a memory-mapped file, and prediction."""

import argparse
import functools
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone

from aebgpu import PBPRegressor, datasets
from aebgpu.cli.metrics import regression_scores
from bench import synthetic
from bench.memory import peak_megabytes
from bench.report import Row, Table, Target, column
from bench.speed import authors, step
from bench.timing import seconds, seconds_once

FEATURES = 90
WIDTH = 100
TEST_ROWS = 51_630
_OTHER_TABLE = 40_000, 83  # to compile off the clock, and start both of a CPU's ways
_SMALL_TABLE = 6000, 30
_SWEEP = "`paper()`, the exact sweep"
_DEFAULT = "Default"
_SMALL = "Default, on {:,} × {} synthetic rows".format(*_SMALL_TABLE)
_CATBOOST = "CatBoost's GPU defaults"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        help="YearPredictionMSD.txt or its zip; or an .npz with some of its rows as x_train, whose correlations the "
        "synthetic rows then take",
    )
    authors.add_option(parser)


def run(options: argparse.Namespace) -> list[Table]:
    device = options.device
    count = datasets.YEAR_TRAINING_ROWS // (50 if options.quick else 1)
    if options.path and options.path.suffix != ".npz":
        table = pd.read_csv(options.path, header=None, dtype=np.float32).to_numpy()
        x = np.ascontiguousarray(table[:, 1:])
        y = table[:, 0]
        source = "YearPredictionMSD with its official split. The slides give RMSE 8.881 and log-likelihood −3.603."
    else:
        x, y = synthetic.rows(count + TEST_ROWS, FEATURES)
        source = "Synthetic rows of Year MSD's shape, whose noise allows an RMSE of 0.8."
        if options.path:
            x = synthetic.correlated_like(x, np.load(options.path)["x_train"])
            source += " Their columns have the correlations of a sample of the real rows."
    split = datasets.Split(x[:count], y[:count], x[-TEST_ROWS:], y[-TEST_ROWS:])
    paper = functools.partial(PBPRegressor.paper, hidden_layer_sizes=(WIDTH,), device=device, random_state=0)
    models = {
        _DEFAULT: PBPRegressor(device=device, random_state=0),
        _SWEEP: paper(),
        f"`paper(batch_size={step.BATCH})`": paper(batch_size=step.BATCH),
    }
    return [
        _fits(models, split, source, options),
        _prediction({name: models[name] for name in (_DEFAULT, _SWEEP)}, split, options),
        step.step_table(device),
        _memory_mapped(count, device),
    ]


def _fits(models: dict[str, PBPRegressor], split: datasets.Split, source: str, options: argparse.Namespace) -> Table:
    device = options.device
    on_gpu = device.type == "cuda"

    def row(name: str, model: PBPRegressor, X: Any, y: Any) -> Row:
        clone(model).set_params(n_epochs=3).fit(*synthetic.rows(*_OTHER_TABLE))
        cost = _cost(model, X, y, device)
        (scores,) = regression_scores(model.predict_distribution(split.X_test), split.y_test)
        return {
            "Fit": name,
            **cost,
            "RMSE": f"{scores['rmse']:.4f}",
            "Log-likelihood": f"{scores['log_likelihood']:.4f}",
        }

    rows = [row(name, model, split.X, split.y) for name, model in models.items()]
    if on_gpu:
        tensors = [torch.tensor(part, device=device) for part in split[:2]]
        rows.append(row("Default, from device tensors", clone(models[_DEFAULT]), *tensors))
        small = _cost(clone(models[_DEFAULT]), *synthetic.rows(*_SMALL_TABLE), device)
        rows.append({"Fit": _SMALL, **small})
        if importlib.util.find_spec("catboost"):
            rows.append(_catboost(split, device))
    if options.c_library:
        theirs = authors.Network(options.c_library, (FEATURES, WIDTH, 1))
        sample = min(len(split.y), 100_000)
        each = seconds_once(lambda: theirs.fit(split.X[:sample], split.y[:sample], 1), device) / sample
        name = f"The C program, at its rate over {sample:,} rows"
        rows.append({"Fit": name, "Seconds": 40 * len(split.y) * each, "Epochs": 40})
    megabytes = split.X.nbytes / 1e6
    method = (
        f"{source} {len(split.y):,} × {FEATURES} float32 ({megabytes:.0f} MB) in NumPy arrays, scaling included, after "
        f"a fit of another table. `paper()` has {WIDTH} hidden units. Memory is the peak beyond the caller's arrays."
    )
    what = f"The default on {'an H100' if on_gpu else 'two cores'}, s"
    targets = [
        Target(what, column(rows, "Seconds")[_DEFAULT], most=1 if on_gpu else 20),
        Target("Host MB, against two copies of the rows", column(rows, "Host MB"), most=2 * megabytes),
    ]
    times = column(rows, "Seconds")
    if on_gpu:
        targets.append(Target("The default on a small table on an H100, s", times[_SMALL], most=0.2))
    if _CATBOOST in times:
        errors = {row["Fit"]: float(str(row["RMSE"])) for row in rows if "RMSE" in row}
        targets.append(Target("Time over CatBoost's", times[_DEFAULT] / times[_CATBOOST], most=0.5))
        targets.append(Target("RMSE over CatBoost's", errors[_DEFAULT] / errors[_CATBOOST], most=1))
    return Table("Fitting Year", method, rows, targets=targets)


def _cost(model: PBPRegressor, X: Any, y: Any, device: torch.device) -> Row:
    taken: list[float] = []
    memory = peak_megabytes(lambda: taken.append(seconds_once(lambda: model.fit(X, y), device)), device)
    steps = sum(entry["steps"] for entry in model.history_)
    return {"Seconds": taken[0], "Epochs": len(model.history_), "Steps": steps, **memory}


def _catboost(split: datasets.Split, device: torch.device) -> Row:
    from catboost import CatBoostRegressor

    quiet = functools.partial(CatBoostRegressor, task_type="GPU", verbose=False, allow_writing_files=False)
    quiet(iterations=3).fit(*synthetic.rows(*_OTHER_TABLE))
    model = quiet(random_seed=0)
    taken = seconds_once(lambda: model.fit(split.X, split.y), device)
    rmse = np.sqrt(np.mean((model.predict(split.X_test) - split.y_test) ** 2))
    return {"Fit": _CATBOOST, "Seconds": taken, "RMSE": f"{rmse:.4f}"}


def _prediction(models: dict[str, PBPRegressor], split: datasets.Split, options: argparse.Namespace) -> Table:
    device = options.device
    on_gpu = device.type == "cuda"
    x: Any = torch.randn(10**7, FEATURES, device=device) if on_gpu else split.X
    rates = {
        name: len(x) / seconds(functools.partial(model.predict, x, return_std=True), device)
        for name, model in models.items()
    }
    if options.c_library:
        theirs = authors.Network(options.c_library, (FEATURES, WIDTH, 1))
        rates["The C program"] = TEST_ROWS / seconds(lambda: theirs.predict(split.X_test), device)
    kind = "a device tensor" if on_gpu else "a NumPy array"
    method = f"Rows a second for `predict(X, return_std=True)` by those models, on {len(x):,} rows in {kind}."
    targets = [Target("One network's rows a second on an H100", rates[_SWEEP], least=1e9)] if on_gpu else []
    return Table("Prediction", method, [{**rates}], targets=targets)


def _memory_mapped(count: int, device: torch.device) -> Table:
    model = PBPRegressor((WIDTH,), n_estimators=1, n_epochs=3, device=device, random_state=0)
    with tempfile.TemporaryDirectory() as folder:
        x = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", np.float32, (10 * count, FEATURES))
        y = np.empty(len(x), np.float32)
        for part in range(10):
            some = slice(part * count, (part + 1) * count)
            x[some], y[some] = synthetic.rows(count, FEATURES, part)
        x.flush()
        model.fit(x[:2000], y[:2000])  # compile off the clock
        rows: list[Row] = [{"Rows": size, **_cost(model, x[:size], y[:size], device)} for size in (count, len(x))]
    method = f"One member with {WIDTH} hidden units, on synthetic rows in a memory-mapped file in the page cache."
    small, large = column(rows, "Seconds").values()
    targets = [
        Target("Ten times the rows, times as long", large / small, most=11),
        Target("Memory-mapped, host MB", column(rows, "Host MB"), most=1000),
    ]
    return Table("Ten times Year, memory-mapped", method, rows, targets=targets)
