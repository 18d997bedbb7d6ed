"""The command line, on synthetic files: one of Year's size and form, and one as a spreadsheet exports it."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from aebgpu.cli.arguments import build_parser, positive
from aebgpu.cli.fit import read_training_table
from aebgpu.datasets import YEAR_TRAINING_ROWS
from bench.report import Cell, Table, Target
from bench.timing import seconds_once

YEAR_ROWS = 515_345
_SALES_ROWS = 300_000
_BLOCK_ROWS = 20_000
_CPU = torch.device("cpu")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=positive, help="fewer than the default's, to shorten a run on a CPU")


def run(options: argparse.Namespace) -> list[Table]:
    n_rows = _BLOCK_ROWS if options.quick else YEAR_ROWS
    n_sales = _BLOCK_ROWS if options.quick else _SALES_ROWS
    with tempfile.TemporaryDirectory() as name:
        year, tiny, sales, model = (Path(name) / each for each in ("year.txt", "tiny.txt", "sales.csv", "model"))
        write_like_year(year, n_rows)
        write_like_year(tiny, 200)
        write_sales(sales, n_sales)
        device = ["--device", options.device]
        fit = [
            "--target",
            0,
            "--out",
            model,
            "--quiet",
            *device,
            *(["--epochs", options.epochs] * bool(options.epochs)),
        ]
        predict = ["--out", Path(name) / "predictions.csv", *device]

        help_seconds = float(np.median([_cost("--help").seconds for _ in range(5)]))
        small_fit = min(_cost("fit", tiny, *fit, "--holdout", 0.1) for _ in range(2))
        small_predict = _cost("predict", model, tiny, *predict)
        large_fit = _cost("fit", year, *fit, "--train-rows", n_rows * YEAR_TRAINING_ROWS // YEAR_ROWS)
        large_predict = _cost("predict", model, year, *predict)
        pandas_year = seconds_once(lambda: pd.read_csv(year, header=None), _CPU)
        pandas_sales = seconds_once(lambda: _sales_by_hand(sales), _CPU)
        reading = _reading_seconds(year) / pandas_year
        memory = large_fit.gigabytes - small_fit.gigabytes
        figures = {
            "`aebgpu --help`, seconds": help_seconds,
            "`aebgpu fit` on 200 rows (start-up), seconds": small_fit.seconds,
            "`aebgpu predict` on 200 rows, seconds": small_predict.seconds,
            "`aebgpu fit` in all, seconds": large_fit.seconds,
            "`aebgpu predict` in all, seconds": large_predict.seconds,
            "`pandas.read_csv` alone, seconds": pandas_year,
            "Reading and checking, against that": reading,
            "The sales by pandas with every format given, seconds": pandas_sales,
            "Reading and checking the sales, against that": _reading_seconds(sales) / pandas_sales,
            "Peak memory, GB": large_fit.gigabytes,
            "Peak memory beyond the fit on 200 rows, GB": memory,
        }
        megabytes = year.stat().st_size / 1e6
    rows: list[dict[str, Cell]] = [{"What": what, "Measured": value} for what, value in figures.items()]
    method = (
        f"A synthetic file in YearPredictionMSD's form: {n_rows:,} rows of a year and 90 numbers, {megabytes:,.0f} MB. "
        f"`fit` trains the default model{f' (`--epochs {options.epochs}`)' if options.epochs else ''} on nine tenths "
        "and scores the rest. Each command is a new process, with the kernels already compiled. "
        f"The sales are {n_sales:,} synthetic rows with amounts, percentages, day-first times, quoted text and gaps."
    )
    targets = [
        Target("--help, s", help_seconds, most=0.3),
        Target("Reading and checking, over pandas' time", reading, most=1.5),
        Target("Peak memory beyond a small fit's, GB", memory, most=2),
    ]
    if options.device.type == "cuda":
        targets.append(Target("The whole fit on an H100, s", large_fit.seconds, most=15))
    return [Table("Command line", method, rows, targets=targets)]


def write_like_year(path: Path, n_rows: int) -> None:
    generator = np.random.default_rng(0)
    scales = np.exp(generator.uniform(2, 7, 90))
    weights = generator.normal(size=90) / 90**0.5
    with path.open("w") as file:
        for start in range(0, n_rows, _BLOCK_ROWS):
            x = generator.normal(size=(min(_BLOCK_ROWS, n_rows - start), 90))
            year = 1998 + 8 * np.tanh(x @ weights) + generator.normal(0, 9, len(x))
            np.savetxt(file, np.column_stack([year, x * scales]), ["%d", *["%.5f"] * 90], delimiter=",")


def write_sales(path: Path, n_rows: int) -> None:
    generator = np.random.default_rng(0)
    moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(generator.integers(0, 10**8, n_rows), "s")
    columns = {
        "price": [f"${value:,.2f}" for value in generator.lognormal(8, 1, n_rows)],
        "order": [f"A-{number}" for number in range(n_rows)],
        "sold": moments.strftime("%d/%m/%Y %H:%M:%S"),
        "discount": [f"{value:.1f}%" for value in generator.uniform(0, 40, n_rows)],
        "shop": [f"Shop {number}, Oslo" for number in generator.integers(0, 900, n_rows)],
        "member": generator.random(n_rows) < 0.3,
        "weight": np.where(generator.random(n_rows) < 0.1, np.nan, generator.gamma(3, size=n_rows).round(2)),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def _sales_by_hand(path: Path) -> pd.DataFrame:
    frame = pd.read_csv(path, parse_dates=["sold"], date_format="%d/%m/%Y %H:%M:%S")
    amounts = {name: frame[name].str.replace("[$,%]", "", regex=True).astype(float) for name in ("price", "discount")}
    return frame.assign(**amounts)


def _reading_seconds(path: Path) -> float:
    options = build_parser().parse_args(["fit", str(path), "--target", "0", "--out", "unused"])
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None):
        return seconds_once(lambda: read_training_table(options), _CPU)


def _cost(*arguments: object) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "aebgpu", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Cost(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)
