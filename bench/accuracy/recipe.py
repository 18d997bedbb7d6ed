"""What each ingredient of the default is worth, and how the default bears long training and awkward columns."""

import argparse
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from aebgpu import PBPRegressor, datasets
from aebgpu.cli.metrics import regression_scores
from bench.accuracy import splits
from bench.report import Cell, Table

VARIANTS: dict[str, dict[str, Any]] = {
    "No forgetting": {"retention": 1},
    "No averaging": {"average": False},
    "No whitening": {"whiten": False},
    "Constant noise": {"heteroscedastic": False},
    "One member": {"n_estimators": 1},
    "Nothing left out": {"validation_fraction": 0},
    "200 epochs": {"n_epochs": 200},
}
_SPLITS = 4
Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]
_COLUMNS: dict[str, Change] = {
    "200 noise columns": lambda x, random: random.standard_normal((len(x), 200)),
    "Each column 3 more times": lambda x, _: np.tile(x, 3),
    "50 rare one-hot columns": lambda x, random: random.integers(len(x) // 2, size=(len(x), 1)) == np.arange(50),
    "300 noisy mixtures, 100 rows": lambda x, random: (
        (x - x.mean(0)) / x.std(0) @ random.normal(size=(x.shape[1], 300)) + random.standard_normal((len(x), 300))
    ),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    splits.add_option(parser, _SPLITS)


def run(options: argparse.Namespace) -> list[Table]:
    n_splits, device = splits.chosen(options, _SPLITS), options.device
    data = {name: [datasets.load(name, i) for i in range(splits.count(name, n_splits))] for name in datasets.UCI}

    def log_likelihood(name: str, make: Callable[..., PBPRegressor], parts: list[datasets.Split]) -> float:
        return float(splits.measure(make, (splits.width(name),), parts, device).log_likelihood.mean())

    ablation: list[dict[str, Cell]] = []
    for name, parts in data.items():
        default = log_likelihood(name, PBPRegressor, parts)
        changes = {
            variant: f"{log_likelihood(name, functools.partial(PBPRegressor, **settings), parts) - default:+.3f}"
            for variant, settings in VARIANTS.items()
        }
        ablation.append({"Set": name.capitalize(), "Default": f"{default:.3f}", **changes})
    awkward: list[dict[str, Cell]] = []
    for name in ("boston", "concrete", "energy", "wine", "yacht"):
        awkward.append({"Set": name.capitalize()})
        for columns, change in _COLUMNS.items():
            parts = [_widened(split, change, 100 if "rows" in columns else None) for split in data[name]]
            gain = log_likelihood(name, PBPRegressor, parts) - log_likelihood(name, PBPRegressor.paper, parts)
            awkward[-1][columns] = f"{gain:+.2f}"
    protocol = splits.describe(n_splits).partition(" Scores")[0]
    return [
        Table(
            "One change at a time",
            f"The default's test log-likelihood, and how each change moves it. {protocol} Target: 200 epochs lose at "
            "most 0.05.",
            ablation,
        ),
        Table(
            "Awkward columns",
            "The default's test log-likelihood minus `paper()`'s, on the same splits with columns added. Target: never "
            "below −0.05.",
            awkward,
        ),
        _several_targets(device),
    ]


def _widened(split: datasets.Split, change: Change, rows: int | None) -> datasets.Split:
    x = np.r_[split.X, split.X_test]
    x = np.c_[x, change(x, np.random.default_rng(0))]
    kept = np.random.default_rng(0).permutation(len(split.y))[:rows]
    return datasets.Split(x[kept], split.y[kept], x[len(split.y) :], split.y_test)


def _several_targets(device: torch.device) -> Table:
    with warnings.catch_warnings(action="ignore", category=datasets.PartialDataWarning):
        _, _, x, y = datasets.load("sarcos")
    test = np.random.default_rng(0).random(len(x)) < 0.25
    model = PBPRegressor((100,), device=device, random_state=0).fit(x[~test], y[~test])
    distribution = model.predict_distribution(x[test])
    rows: list[dict[str, Cell]] = [
        {
            "Torque": torque + 1,
            "Explained variance": 1 - scores["rmse"] ** 2 / float(y[test, torque].var()),
            "RMSE": scores["rmse"],
            "Predicted standard deviation": float(np.sqrt(np.mean(distribution.std[:, torque] ** 2))),
            "90% coverage": f"{scores['coverage']:.1%}",
        }
        for torque, scores in enumerate(regression_scores(distribution, y[test]))
    ]
    method = f"One default model of 100 units for all seven torques. SARCOS's {len(x):,} test rows are split 3 to 1."
    return Table("Several targets", method, rows)
