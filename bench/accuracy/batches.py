"""Minibatches against the exact sweep, on real data."""

import argparse
import functools
from collections.abc import Callable

import numpy as np

from aebgpu import PBPRegressor, datasets
from bench.accuracy import splits
from bench.report import Cell, Table, Target, column

SETS = ("protein", "naval", "kin8nm", "power")
_MEMBERS = 2


def run(options: argparse.Namespace) -> list[Table]:
    seeds = 1 if options.quick else 5
    makers: dict[str, Callable[..., PBPRegressor]] = {
        "Ensemble": functools.partial(PBPRegressor, n_estimators=_MEMBERS),
        "paper()": PBPRegressor.paper,
    }
    growing: list[dict[str, Cell]] = []
    given: list[dict[str, Cell]] = []
    rmse_changes = {}
    log_likelihood_changes = {}

    def measure(name: str, make: Callable[..., PBPRegressor], depth: int, batch_size: int | str) -> splits.Result:
        layers, data = (splits.width(name),) * depth, [datasets.load(name)] * seeds
        return splits.measure(functools.partial(make, batch_size=batch_size), layers, data, options.device)

    for name in SETS:
        for settings, make in makers.items():
            label: dict[str, Cell] = {"Set": name.capitalize(), "Settings": settings}
            growing.append(dict(label))
            for depth in (1, 2):
                exact, auto = (measure(name, make, depth, batch_size) for batch_size in (1, "auto"))
                case = f"{name}, {settings}, {depth} hidden"
                rmse_changes[case] = float(auto.rmse.mean() / exact.rmse.mean() - 1)
                log_likelihood_changes[case] = float(np.mean(auto.log_likelihood - exact.log_likelihood))
                growing[-1][f"RMSE, {depth} hidden"] = f"{rmse_changes[case]:+.1%}"
                growing[-1][f"Log-likelihood, {depth} hidden"] = f"{log_likelihood_changes[case]:+.3f}"
            split = datasets.load(name)
            baseline = np.sqrt(np.mean((split.y_test - split.y.mean()) ** 2))
            sizes = {"1": 1, "16": 16, "256": 256, "4,096": 4096, "All rows": len(split.y)}
            given.append(
                label | {key: float(measure(name, make, 1, size).rmse.max() / baseline) for key, size in sizes.items()}
            )
    protocol = (
        f"The first split, {seeds} seeds, the paper's widths. The ensemble is the default with those widths and "
        f"{_MEMBERS} members."
    )
    return [
        Table(
            "The growing schedule",
            f'How `batch_size="auto"` differs from the exact sweep, in the mean. {protocol} Where the difference is '
            "exactly zero, the schedule found that batches would not pay.",
            growing,
            targets=[
                Target("Relative change of the RMSE", rmse_changes, most=0.02),
                Target("Change of the log-likelihood", log_likelihood_changes, least=-0.03),
            ],
        ),
        Table(
            "Given batch sizes",
            f"The worst seed's test RMSE over that of predicting the mean, with one hidden layer. {protocol}",
            given,
            targets=[Target(f"Batch size {size}: RMSE over the mean's", column(given, size), most=1) for size in sizes],
        ),
    ]
