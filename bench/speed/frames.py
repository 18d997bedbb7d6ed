"""DataFrames: encoding a large one, many categories and many names."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import torch

from aebgpu import PBPRegressor
from aebgpu.pbp.estimators.base import Call
from aebgpu.pbp.training.ranks import Ranks
from bench import synthetic
from bench.memory import peak_megabytes
from bench.report import Row, Table, Target
from bench.timing import seconds, seconds_once

_LIBRARIES: dict[str, Callable[[pd.DataFrame], Any]] = {"pandas": lambda frame: frame, "polars": pl.from_pandas}


class Figure(NamedTuple):
    what: str
    value: float
    most: float | None = None


def run(options: argparse.Namespace) -> list[Table]:
    device = options.device
    scale = 10 if options.quick else 1
    PBPRegressor(n_epochs=1, device=device).fit(*synthetic.frame(500, 10, 200))  # which compiles
    figures = [
        *_encoding(1_000_000 // scale, device),
        *_many_categories(100_000 // scale, 9000 // scale, device),
        *_many_names(10_000, device),
    ]
    method = (
        "Synthetic frames, in which every fifth column is text. Encoding is all that `fit` does before its first "
        "epoch, and then every row's inputs. Memory is the peak on the host, beyond the frame."
    )
    rows: list[Row] = [{"What": figure.what, "Measured": figure.value} for figure in figures]
    targets = [Target(what, value, most=most) for what, value, most in figures if most is not None]
    return [Table("Frames", method, rows, targets=targets)]


def _encoding(rows: int, device: torch.device) -> list[Figure]:
    frame, y = synthetic.frame(rows, 50, 20)
    results = []
    for library, convert in _LIBRARIES.items():
        X = convert(frame)

        def encode(X: Any = X) -> int:
            model = PBPRegressor(device=device)._prepare(Call(X, y), Ranks(distributed=False)).model
            model.for_each_block(model.columns.source(X), lambda _rows, _inputs: None)
            return model.scaling.encoding.width

        what = f"Encoding {rows:,} × 50 from {library}"
        one_copy = 4e-6 * rows * encode()
        results.append(Figure(f"{what}, s", min(seconds_once(encode, device) for _ in range(3)), most=2))
        results.append(Figure(f"{what}, MB", _megabytes(encode, device), most=one_copy))
    return results


def _many_categories(rows: int, categories: int, device: torch.device) -> list[Figure]:
    def measured(factor: int) -> tuple[str, float, float]:
        X, y = synthetic.frame(factor * rows, 5, factor * categories)
        times = []

        def fit() -> None:
            times.append(seconds_once(lambda: PBPRegressor(random_state=0, device=device).fit(X, y), device))

        memory = _megabytes(fit, device)
        return f"Fitting {len(X):,} rows with {factor * categories:,} categories", times[0], memory

    small, small_time, small_memory = measured(1)
    large, large_time, large_memory = measured(10)
    return [
        Figure(f"{small}, s", small_time),
        Figure(f"{small}, MB", small_memory, most=500),
        Figure(f"{large}, s", large_time, most=10 * small_time),
        Figure(f"{large}, MB", large_memory),
    ]


def _many_names(columns: int, device: torch.device) -> list[Figure]:
    values = np.random.default_rng(0).standard_normal((50, columns))
    frame = pd.DataFrame(values).add_prefix("column ")
    model = PBPRegressor(5, n_epochs=1, device=device).fit(frame, values[:, 0])
    results = []
    for library, convert in _LIBRARIES.items():
        X = convert(frame.rename(columns=str.upper).iloc[:, ::-1])
        time = seconds(lambda X=X: model.predict(X), device)  # type: ignore[misc]
        results.append(Figure(f"Predicting from {columns:,} names in another letter case, {library}, s", time, most=1))
    return results


def _megabytes(call: Callable[[], object], device: torch.device) -> float:
    return peak_megabytes(call, device)["Host MB"] or float("nan")
