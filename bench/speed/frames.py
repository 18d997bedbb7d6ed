"""DataFrames: encoding a large one, many categories, many names, and one row beside CatBoost."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import torch
from catboost import CatBoostRegressor

from aebgpu import PBPRegressor
from aebgpu.pbp.estimators.base import Call
from aebgpu.pbp.training.ranks import Ranks
from bench.memory import peak_megabytes
from bench.report import Cell, Table
from bench.timing import seconds, seconds_once

_LIBRARIES: dict[str, Callable[[pd.DataFrame], Any]] = {"pandas": lambda frame: frame, "polars": pl.from_pandas}

Row = dict[str, Cell]


def run(options: argparse.Namespace) -> list[Table]:
    device = options.device
    scale = 10 if options.quick else 1
    PBPRegressor(n_epochs=1, device=device).fit(*_frame(500, 10, 200))  # which compiles
    rows = [
        *_encoding(1_000_000 // scale, device),
        *_many_categories(100_000 // scale, 9000 // scale, device),
        *_many_names(10_000, device),
        *_one_row(device),
    ]
    method = (
        "Synthetic frames, in which every fifth column is text. Encoding is all that `fit` does before its first "
        "epoch, and then every row's inputs. Memory is the peak on the host, beyond the frame. The targets are for "
        "the full sizes, on two cores."
    )
    return [Table("Frames", method, rows)]


def _frame(rows: int, columns: int, categories: int) -> tuple[pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(0)
    names = np.array([f"Category {number}" for number in range(categories)], object)
    codes = random.integers(categories, size=(len(range(0, columns, 5)), rows))
    frame = pd.DataFrame(
        {
            f"column {position}": random.standard_normal(rows) if position % 5 else names[codes[position // 5]]
            for position in range(columns)
        }
    )
    return frame, np.sin(codes[0]) + frame["column 1"].to_numpy() + 0.3 * random.standard_normal(rows)


def _row(what: str, figure: float, unit: str, most: float | None = None) -> Row:
    verdict = None if most is None else "met" if figure <= most else "MISSED"
    return {"What": what, "Figure": figure, "Unit": unit, "At most": most, "Target": verdict}


def _encoding(rows: int, device: torch.device) -> list[Row]:
    frame, y = _frame(rows, 50, 20)
    results = []
    for library, convert in _LIBRARIES.items():
        X = convert(frame)

        def encode(X: Any = X) -> int:
            model = PBPRegressor(device=device)._prepare(Call(X, y), Ranks(distributed=False)).model
            model.for_each_block(model.columns.source(X), lambda _rows, _inputs: None)
            return model.scaling.encoding.width

        what = f"Encoding {rows:,} × 50 from {library}"
        one_copy = 4e-6 * rows * encode()
        results.append(_row(what, min(seconds_once(encode, device) for _ in range(3)), "s", 2))
        results.append(_row(what, _megabytes(encode, device), "MB", one_copy))
    return results


def _many_categories(rows: int, categories: int, device: torch.device) -> list[Row]:
    def measured(factor: int) -> tuple[str, float, float]:
        X, y = _frame(factor * rows, 5, factor * categories)
        times = []

        def fit() -> None:
            times.append(seconds_once(lambda: PBPRegressor(random_state=0, device=device).fit(X, y), device))

        memory = _megabytes(fit, device)
        return f"Fitting {len(X):,} rows with {factor * categories:,} categories", times[0], memory

    small, small_time, small_memory = measured(1)
    large, large_time, large_memory = measured(10)
    return [
        _row(small, small_time, "s"),
        _row(small, small_memory, "MB", 500),
        _row(large, large_time, "s", 10 * small_time),
        _row(large, large_memory, "MB"),
    ]


def _many_names(columns: int, device: torch.device) -> list[Row]:
    values = np.random.default_rng(0).standard_normal((50, columns))
    frame = pd.DataFrame(values).add_prefix("column ")
    model = PBPRegressor(5, n_epochs=1, device=device).fit(frame, values[:, 0])
    results = []
    for library, convert in _LIBRARIES.items():
        X = convert(frame.rename(columns=str.upper).iloc[:, ::-1])
        time = seconds(lambda X=X: model.predict(X), device)  # type: ignore[misc]
        results.append(_row(f"Predicting from {columns:,} names in another letter case, {library}", time, "s", 1))
    return results


def _one_row(device: torch.device) -> list[Row]:
    frame, y = _frame(2000, 30, 20)
    model = PBPRegressor(random_state=0, device=device).fit(frame, y)
    columns = model.model_.columns
    texts = frame.columns[::5].tolist()
    rival = CatBoostRegressor(cat_features=texts, verbose=False, allow_writing_files=False).fit(frame, y)
    row = frame[:1]
    forms = {
        "pandas": row,
        "pandas categories": row.astype(dict.fromkeys(texts, "category")),
        "polars": pl.from_pandas(row),
    }

    def microseconds(call: Callable[[Any], object], X: Any) -> float:
        return 1e6 * seconds(lambda: call(X), device)

    rival_time = microseconds(rival.predict, row)
    results = [_row("One row of 30 columns, pandas: CatBoost's `predict`", rival_time, "µs")]
    for form, X in forms.items():
        reading = microseconds(lambda X: columns.read(columns.source(X)), X)
        results.append(_row(f"One row, {form}: reading it", reading, "µs", 150))
        results.append(_row(f"One row, {form}: `predict`", microseconds(model.predict, X), "µs", min(500, rival_time)))
    return results


def _megabytes(call: Callable[[], object], device: torch.device) -> float:
    return peak_megabytes(call, device)["Host MB"] or float("nan")
