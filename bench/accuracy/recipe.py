"""What each ingredient of the default is worth, on the main tables of a folder."""

import argparse
from typing import Any

import pandas as pd
from scipy.stats import gmean

from aebgpu.cli.arguments import positive
from bench import problems
from bench.accuracy import peers
from bench.problems import Problem
from bench.report import Row, Table

CHANGES: list[dict[str, Any]] = [
    {"ramps": False},
    {"relevance": False},
    {"head": False},
    {"whiten": False},
    {"heteroscedastic": False},
    {"hidden_layer_sizes": (47, 47)},
    {"average": False},
    {"n_estimators": 1},
    {"n_estimators": 1, "average": False},
]


def add_options(parser: argparse.ArgumentParser) -> None:
    problems.add_options(parser)
    parser.add_argument("--seeds", type=positive, default=1, metavar="N", help="default: 1")


def run(options: argparse.Namespace) -> list[Table]:
    chosen = problems.chosen(options)
    if not options.only:
        chosen = [problem for problem in chosen if problem.group == problems.MAIN] or chosen
    tasks = dict.fromkeys(problem.task for problem in chosen)
    return [_ablation([problem for problem in chosen if problem.task == task], options) for task in tasks]


def _ablation(group: list[Problem], options: argparse.Namespace) -> Table:
    first = group[0]

    def scores(change: dict[str, Any]) -> pd.DataFrame:
        """A row a table, of means over the seeds."""
        first.estimator(n_epochs=1, device=options.device, **change).fit(first.X, first.y)  # compile off the clock
        trials = [(problem, seed) for problem in group for seed in range(options.seeds)]
        found = [peers.aebgpu(problem, seed, options.device, **change) for problem, seed in trials]
        return pd.DataFrame(found, [problem.name for problem, _ in trials]).groupby(level=0).mean()

    default = scores({})
    rows = []
    for change in CHANGES:
        if not change.keys() <= first.estimator().get_params().keys():
            continue
        changed = scores(change)
        errors = changed.error / default.error
        row: Row = {
            "Change": ", ".join(f"`{name}={value}`" for name, value in change.items()),
            "Error": f"{gmean(errors):.3f}",
            "Best table": f"{errors.min():.2f} ({errors.idxmin()})",
            "Worst table": f"{errors.max():.2f} ({errors.idxmax()})",
        }
        if first.is_regression:
            row["CRPS"] = f"{gmean(changed.crps / default.crps):.3f}"
        rows.append(row | {"Time": f"{changed.seconds.sum() / default.seconds.sum():.2f}"})
    method = (
        f"Each change's test {first.error}, as a ratio to the default's, so above 1 means that the ingredient helps. "
        f"Ratios are geometric means over the tables ({len(group)}), of means over seeds ({options.seeds}). Time is a "
        "ratio of the total seconds to fit. Given `hidden_layer_sizes`, there is one view of the inputs, in 8 members."
    )
    return Table(f"One change at a time: {first.task.lower()}", method, rows)
