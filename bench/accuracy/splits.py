"""The PBP paper's protocol on the nine UCI sets: its splits, its widths and its way of averaging."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from aebgpu import datasets, fit_many
from aebgpu.cli.arguments import positive
from aebgpu.cli.metrics import regression_scores
from bench.report import Row
from bench.timing import seconds_once

ALL = 20
WIDTHS = "50 units a hidden layer (Protein: 100)"


class Result(NamedTuple):
    """One score a split, and the time to fit them all."""

    rmse: np.ndarray
    log_likelihood: np.ndarray
    coverage: np.ndarray
    seconds: float


def measure(
    make: Callable[..., Any],
    layers: tuple[int, ...] | str,
    data: list[datasets.Split],
    device: torch.device,
    first_seed: int = 0,
) -> Result:
    """Fit all splits side by side, each with its own seed."""
    seeds = range(first_seed, first_seed + len(data))
    estimators = [make(hidden_layer_sizes=layers, device=str(device), random_state=seed) for seed in seeds]
    fit_many(estimators[:2], [(split.X[:50], split.y[:50]) for split in data[:2]])  # compile off the clock
    models: list[Any] = []
    seconds = seconds_once(lambda: models.extend(fit_many(estimators, [split[:2] for split in data])), device)
    scores = [
        regression_scores(model.predict_distribution(split.X_test), split.y_test)[0]
        for model, split in zip(models, data, strict=True)
    ]
    return Result(**{key: np.array([score[key] for score in scores]) for key in scores[0]}, seconds=seconds)


def add_option(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--splits", type=positive, metavar="N", help=f"the first N splits, of Protein a quarter (default: {default})"
    )


def chosen(options: argparse.Namespace, default: int) -> int:
    return min(options.splits or (1 if options.quick else default), ALL)


def count(name: str, n_splits: int) -> int:
    return math.ceil(n_splits * datasets.N_SPLITS[name] / ALL)


def load(n_splits: int) -> dict[str, list[datasets.Split]]:
    return {name: [datasets.load(name, split) for split in range(count(name, n_splits))] for name in datasets.UCI}


def describe(n_splits: int) -> str:
    return (
        f"{'All' if n_splits == ALL else 'The first'} {n_splits} of the paper's splits (Protein: "
        f"{count('protein', n_splits)}). Scores are means ± standard errors."
    )


def total(results: dict[str, Result]) -> Row:
    n_fits = sum(len(result.rmse) for result in results.values())
    return {"Set": f"All {n_fits} fits", "Seconds": sum(result.seconds for result in results.values())}


def width(name: str) -> int:
    return 100 if name == "protein" else 50


def mean_and_error(values: Sequence[float] | np.ndarray) -> str:
    """With three significant digits of the mean, and three decimals at least."""
    mean = float(np.mean(values))
    decimals = max(3, 2 - math.floor(math.log10(abs(mean)))) if 0 < abs(mean) < math.inf else 3
    if len(values) == 1:
        return f"{mean:.{decimals}f}"
    return f"{mean:.{decimals}f} ± {np.std(values, ddof=1) / math.sqrt(len(values)):.{decimals}f}"
