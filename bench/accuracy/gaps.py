"""Uncertainty where there are no rows: real tables with the middle third of one column cut out of training."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from aebgpu import PBPRegressor, datasets
from aebgpu.cli.arguments import positive
from aebgpu.cli.metrics import regression_scores
from bench.accuracy.rival_methods import RIVALS, Rival
from bench.accuracy.rival_networks import Examples
from bench.accuracy.surrogates import gaussian_process
from bench.report import Cell, Table, Target, column

SETS = "concrete", "energy", "kin8nm", "naval", "power", "yacht"
MOST_EXACT_ROWS = 1000
INDUCING_POINTS = 200


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, help="of the data sets (default: their cache)")
    parser.add_argument("--sets", nargs="+", choices=datasets.UCI, default=SETS)
    parser.add_argument("--columns", type=positive, metavar="N", help="only the first N columns of each set")


def run(options: argparse.Namespace) -> list[Table]:
    most_columns = options.columns or (1 if options.quick else None)
    rows: list[dict[str, Cell]] = []
    for name in options.sets:
        X, y, X_test, y_test = datasets.load(name, 0, options.folder)
        splits = list(gap_splits(np.r_[X, X_test], np.r_[y, y_test]))[:most_columns]
        rows.append({"Set": name, **compare(splits, str(options.device))})
    method = (
        "The rows are sorted by one column, and the middle third is the test set, for each column that varies. The "
        "scores are means over those columns, of the default regressor and of a Gaussian process with a length for "
        f"each input: BoTorch's exact `SingleTaskGP` up to {MOST_EXACT_ROWS:,} training rows, and beyond that "
        f"GPyTorch's variational one with {INDUCING_POINTS} inducing points. The coverage is that of 90% intervals."
    )
    of_process = column(rows, "The process's")
    leads = {name: own - of_process[name] for name, own in column(rows, "Log-likelihood").items()}
    targets = [
        Target("90% coverage in the gap", column(rows, "Coverage"), least=0.8),
        Target("Log-likelihood above the Gaussian process's", leads, least=0),
    ]
    return [Table("Gaps", method, rows, targets=targets)]


def gap_splits(X: np.ndarray, y: np.ndarray) -> Iterator[datasets.Split]:
    """Rows that tie keep their order, which `datasets.load` has shuffled."""
    for values in X.T[np.ptp(X, axis=0) > 0]:
        low, middle, high = np.array_split(values.argsort(kind="stable"), 3)
        kept = np.sort(np.r_[low, high])
        yield datasets.Split(X[kept], y[kept], X[middle], y[middle])


def compare(splits: list[datasets.Split], device: str) -> dict[str, Cell]:
    is_exact = len(splits[0].y) <= MOST_EXACT_ROWS
    process = Rival(_exact_process, "") if is_exact else RIVALS["Sparse GP"]
    found = []
    for seed, split in enumerate(splits):
        model = PBPRegressor(device=device, random_state=seed).fit(split.X, split.y)
        (scores,) = regression_scores(model.predict_distribution(split.X_test), split.y_test)
        _, of_process = process(*split, INDUCING_POINTS, seed)
        found.append((scores["coverage"], scores["log_likelihood"], of_process))

    coverage, own, rival = np.transpose(found)
    return {
        "Coverage": float(coverage.mean()),
        "Least coverage": float(coverage.min()),
        "Log-likelihood": float(own.mean()),
        "The process's": float(rival.mean()),
        "Process": "exact" if is_exact else "sparse",
        "Columns won": f"{(own > rival).sum()} of {len(own)}",
    }


def _exact_process(rows: Examples, x_test: Tensor, _width: int) -> Normal:
    model = gaussian_process(rows.x.double(), rows.y.double()[:, None])
    with torch.no_grad():
        posterior = model.posterior(x_test.double(), observation_noise=True)
        return Normal(posterior.mean.T, posterior.variance.sqrt().T)
