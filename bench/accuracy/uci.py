"""The default on the nine UCI sets of the PBP paper, beside the best published figures."""

import argparse
from pathlib import Path

import numpy as np
import torch

from aebgpu import PBPRegressor, datasets
from bench.accuracy import published, splits
from bench.accuracy.splits import Result, mean_and_error, measure
from bench.report import Row, Table, Target

_FIRST_RELEASE = (-2.243, -2.851, -0.499, 1.302, 7.671, -2.747, -2.672, -0.899, 0.204)
"""The log-likelihoods of version 0.1.0's default over all splits, in the order of `datasets.UCI`."""


def add_options(parser: argparse.ArgumentParser) -> None:
    splits.add_option(parser, splits.ALL)
    parser.add_argument(
        "--year-subset", type=Path, metavar="NPZ", help="some rows of Year, as x_train, y_train, x_test and y_test"
    )


def run(options: argparse.Namespace) -> list[Table]:
    n_splits = splits.chosen(options, splits.ALL)
    year = [_year_subset(options.year_subset, options.device)] if options.year_subset else []
    results = {
        name: measure(PBPRegressor, "auto", data, options.device) for name, data in splits.load(n_splits).items()
    }
    rows: list[Row] = []
    for name, result in results.items():
        best, holder = published.BEST_LOG_LIKELIHOOD[name]
        comparison: Row = {
            "Best published": f"{best:.2f} ({holder})",
            "Our lead": f"{result.log_likelihood.mean() - best:+.2f}",
            "RMSE, published PBP": published.SLIDES_RMSE[name],
        }
        rows.append({"Set": name.capitalize()} | _scores(result) | comparison)
    method = (
        f"`PBPRegressor()`. {splits.describe(n_splits)} Beside it is {published.BEST}. They are over all splits. The "
        "comparison is not like for like: the default is an ensemble of networks with up to three hidden layers and "
        "a Gaussian-process head, and these sets were looked at during its development."
    )
    gains = {
        name: float(result.log_likelihood.mean() - earlier)
        for (name, result), earlier in zip(results.items(), _FIRST_RELEASE, strict=True)
    }
    coverages = {name: float(result.coverage.mean()) for name, result in results.items()}
    targets = [Target("90% coverage", coverages, 0.87, 0.93)]
    if n_splits == splits.ALL:
        targets.append(Target("Log-likelihood above version 0.1.0's", gains, least=0))
    return [Table("The default on the UCI sets", method, [*rows, splits.total(results)], targets=targets), *year]


def _year_subset(path: Path, device: torch.device) -> Table:
    with np.load(path) as arrays:
        split = datasets.Split(*(arrays[key] for key in ("x_train", "y_train", "x_test", "y_test")))
    paper = measure(PBPRegressor.paper, (100,), [split], device)
    default = measure(PBPRegressor, "auto", [split], device)
    rows: list[Row] = [{"Model": "paper(), 100 units"} | _scores(paper), {"Model": "Default"} | _scores(default)]
    method = (
        f"{len(split.y):,} training and {len(split.y_test):,} test rows of YearPredictionMSD: wide, noisy data, not "
        "comparable with the paper's figure."
    )
    return Table("Year subset", method, rows, targets=[Target("RMSE on the Year subset", default.rmse[0], most=8.9)])


def _scores(result: Result) -> Row:
    return {
        "RMSE": mean_and_error(result.rmse),
        "Log-likelihood": mean_and_error(result.log_likelihood),
        "90% coverage": f"{result.coverage.mean():.1%}",
        "Seconds": result.seconds,
    }
