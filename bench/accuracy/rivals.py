"""Both of our estimators against other methods, on exactly the same splits of the nine UCI sets."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable

import joblib
import numpy as np
import torch

from aebgpu import datasets
from bench.accuracy import splits
from bench.accuracy.rival_methods import NETWORK_TRAINING, RIVALS
from bench.report import Cell, Table

DEFAULT_SPLITS = 4
_MOST_WORKERS = 8
_METHODS = [*splits.ESTIMATORS, *RIVALS]


def add_options(parser: argparse.ArgumentParser) -> None:
    splits.add_option(parser, DEFAULT_SPLITS)


def run(options: argparse.Namespace) -> list[Table]:
    n_splits = splits.chosen(options, DEFAULT_SPLITS)
    trials = [
        (name, method, datasets.load(name, split), split)
        for name in datasets.UCI
        for split in range(splits.count(name, n_splits))
        for method in _METHODS
    ]
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        workers = joblib.Parallel(min(joblib.cpu_count(), _MOST_WORKERS), max_nbytes=None)
        outcomes = workers(joblib.delayed(_trial)(*trial, options.device) for trial in trials)
    results = defaultdict(list)
    for (name, method, *_), outcome in zip(trials, outcomes, strict=True):
        results[name, method].append(outcome)

    def rows(column: int, summarise: Callable[[list[float]], Cell]) -> list[dict[str, Cell]]:
        return [
            {"Method": method}
            | {
                name.capitalize(): summarise([result[column] for result in results[name, method]])
                for name in datasets.UCI
            }
            for method in _METHODS
        ]

    protocol = f"{splits.describe(n_splits)} Every method sees the same rows."
    timing = (
        "Seconds to fit one split, with the rivals' search over settings and their predictions. "
        f"Each trial has one CPU core; our two estimators run on {options.device.type.upper()}."
    )
    settings: list[dict[str, Cell]] = [{"Method": name, "Settings": rival.settings} for name, rival in RIVALS.items()]
    caveat = "Their budget is seconds a fit. Longer training and wider searches, as in their papers, may do better."
    return [
        Table("Rivals: test log-likelihood", f"{protocol} Higher is better.", rows(1, splits.mean_and_error)),
        Table("Rivals: test RMSE", "The same fits. Lower is better.", rows(0, splits.mean_and_error)),
        Table("Rivals: time", timing, rows(2, lambda seconds: float(np.mean(seconds)))),
        Table("Rivals: settings", f"{NETWORK_TRAINING} {caveat}", settings),
    ]


def _trial(name: str, method: str, split: datasets.Split, seed: int, device: torch.device) -> tuple[float, ...]:
    """RMSE, log-likelihood and seconds."""
    width = splits.width(name)
    if method in RIVALS:
        start = time.perf_counter()
        return *RIVALS[method](*split, width, seed), time.perf_counter() - start
    result = splits.measure(splits.ESTIMATORS[method], (width,), [split], device, first_seed=seed)
    return result.rmse[0], result.log_likelihood[0], result.seconds
