"""Both of our estimators against other methods, on exactly the same splits of the nine UCI sets."""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import joblib
import numpy as np
import torch

from aebgpu import PBPRegressor, datasets
from bench.accuracy import splits
from bench.accuracy.rival_methods import NETWORK_TRAINING, RIVALS
from bench.report import Cell, Row, Table, published_rows

DEFAULT_SPLITS = 4
_MOST_WORKERS = 8
_OURS = ["paper()", "Default"]


def add_options(parser: argparse.ArgumentParser) -> None:
    splits.add_option(parser, DEFAULT_SPLITS)
    parser.add_argument("--ours", action="store_true", help="run our two alone, and keep the rivals' published rows")


def run(options: argparse.Namespace) -> list[Table]:
    n_splits = splits.chosen(options, DEFAULT_SPLITS)
    if options.ours and n_splits != DEFAULT_SPLITS:
        sys.exit(f"The rivals' published rows are for {DEFAULT_SPLITS} splits. Leave out --splits and --quick.")
    methods = _OURS if options.ours else [*_OURS, *RIVALS]
    trials = [
        (name, method, split, seed)
        for name, data in splits.load(n_splits).items()
        for seed, split in enumerate(data)
        for method in methods
    ]
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        workers = joblib.Parallel(min(joblib.cpu_count(), _MOST_WORKERS), max_nbytes=None)
        outcomes = workers(joblib.delayed(_trial)(*trial, options.device) for trial in trials)
    results = defaultdict(list)
    for (name, method, *_), outcome in zip(trials, outcomes, strict=True):
        results[name, method].append(outcome)

    def table(title: str, description: str, score: int, summarise: Callable[[list[float]], Cell]) -> Table:
        rows: list[Row] = [{"Method": method} for method in methods]
        for row, method in zip(rows, methods, strict=True):
            for name in datasets.UCI:
                row[name.capitalize()] = summarise([result[score] for result in results[name, method]])
        if options.ours:
            rows += [row for row in published_rows("rivals", title) if row["Method"] in RIVALS]
        return Table(title, description, rows)

    protocol = (
        f"{splits.describe(n_splits)} Every method sees the same rows. `paper()` and the rival networks have "
        f"{splits.WIDTHS}, and the default is `PBPRegressor()`."
    )
    timing = (
        "Seconds to fit one split, with the rivals' search over settings and their predictions. "
        f"Each trial has one CPU core; our two estimators run on {options.device.type.upper()}."
    )
    if options.ours:
        timing += " The rivals' rows are from a separate run, of `python -m bench rivals`."
    settings: list[dict[str, Cell]] = [{"Method": name, "Settings": rival.settings} for name, rival in RIVALS.items()]
    caveat = "Their budget is seconds a fit. Longer training and wider searches, as in their papers, may do better."
    return [
        table("Rivals: test log-likelihood", f"{protocol} Higher is better.", 1, splits.mean_and_error),
        table("Rivals: test RMSE", "The same fits. Lower is better.", 0, splits.mean_and_error),
        table("Rivals: time", timing, 2, lambda seconds: float(np.mean(seconds))),
        Table("Rivals: settings", f"{NETWORK_TRAINING} {caveat}", settings),
    ]


def _trial(name: str, method: str, split: datasets.Split, seed: int, device: torch.device) -> tuple[float, ...]:
    """RMSE, log-likelihood and seconds."""
    width = splits.width(name)
    if method in RIVALS:
        start = time.perf_counter()
        return *RIVALS[method](*split, width, seed), time.perf_counter() - start
    if method == "Default":
        result = splits.measure(PBPRegressor, "auto", [split], device, first_seed=seed)
    else:
        result = splits.measure(PBPRegressor.paper, (width,), [split], device, first_seed=seed)
    return result.rmse[0], result.log_likelihood[0], result.seconds
