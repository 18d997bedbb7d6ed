"""The command line: `aebgpu --help`, and `aebgpu fit` on a synthetic text file of Year's size and form."""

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
from aebgpu.cli.fit import read_examples
from aebgpu.cli.tables import open_table
from aebgpu.datasets import YEAR_TRAINING_ROWS
from bench.report import Cell, Table
from bench.timing import seconds_once

YEAR_ROWS = 515_345
_BLOCK_ROWS = 20_000
_CPU = torch.device("cpu")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--epochs", type=positive, help="fewer than the default's, to shorten a run on a CPU")


def run(options: argparse.Namespace) -> list[Table]:
    n_rows = _BLOCK_ROWS if options.quick else YEAR_ROWS
    with tempfile.TemporaryDirectory() as folder:
        path, tiny_path = Path(folder) / "year.txt", Path(folder) / "tiny.txt"
        write_like_year(path, n_rows)
        write_like_year(tiny_path, 200)
        megabytes = path.stat().st_size / 1e6
        settings = ["--target", "0", "--out", f"{folder}/model.safetensors", "--device", str(options.device), "--quiet"]
        settings += ["--epochs", str(options.epochs)] if options.epochs else []
        arguments = ["fit", str(path), *settings, "--train-rows", str(n_rows * YEAR_TRAINING_ROWS // YEAR_ROWS)]

        help_seconds = float(np.median([_cost(["--help"]).seconds for _ in range(5)]))
        baseline = [_cost(["fit", str(tiny_path), *settings, "--holdout", "0.1"]) for _ in range(2)][-1]
        whole = _cost(arguments)
        parsed = build_parser().parse_args(arguments)
        library = seconds_once(lambda: pd.read_csv(path, header=None), _CPU)
        reading = seconds_once(lambda: open_table(parsed).read(), _CPU)
        with contextlib.redirect_stdout(None):
            preparing = seconds_once(lambda: read_examples(parsed), _CPU)

    figures = [
        ("`aebgpu --help`, seconds", help_seconds, "0.3"),
        ("`aebgpu fit` on 200 rows (start-up), seconds", baseline.seconds, None),
        ("`aebgpu fit` in all, seconds", whole.seconds, "15 on an H100"),
        ("`pandas.read_csv` alone, seconds", library, None),
        ("Reading, against that", reading / library, "1.5"),
        ("Reading, checking and encoding, against that", preparing / library, None),
        ("Peak memory, GB", whole.gigabytes, None),
        ("Peak memory beyond the fit on 200 rows, GB", whole.gigabytes - baseline.gigabytes, "2"),
    ]
    rows: list[dict[str, Cell]] = [{"What": what, "Measured": value, "Target": aim} for what, value, aim in figures]
    method = (
        f"A synthetic file in YearPredictionMSD's form: {n_rows:,} rows of a year and 90 numbers, {megabytes:,.0f} MB. "
        f"`fit` trains the default model{f' (`--epochs {options.epochs}`)' if options.epochs else ''} on nine tenths "
        "and scores the rest. Each command is a new process, with the kernels already compiled."
    )
    return [Table("Command line", method, rows)]


def write_like_year(path: Path, n_rows: int) -> None:
    generator = np.random.default_rng(0)
    scales, weights = np.exp(generator.uniform(2, 7, 90)), generator.normal(size=90) / 90**0.5
    with path.open("w") as file:
        for start in range(0, n_rows, _BLOCK_ROWS):
            x = generator.normal(size=(min(_BLOCK_ROWS, n_rows - start), 90))
            year = 1998 + 8 * np.tanh(x @ weights) + generator.normal(0, 9, len(x))
            np.savetxt(file, np.column_stack([year, x * scales]), ["%d", *["%.5f"] * 90], delimiter=",")


def _cost(arguments: list[str]) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "aebgpu", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return Cost(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)
