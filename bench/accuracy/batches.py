"""The schedule that a GPU takes, against the exact sweep, on a folder of tables."""

import argparse

import joblib
import numpy as np
import torch
from scipy.stats import gmean

from aebgpu.cli.arguments import positive
from bench import problems
from bench.accuracy import peers
from bench.problems import Problem
from bench.report import Row, Table, Target, column

_BATCH_SIZE = 4096


def add_options(parser: argparse.ArgumentParser) -> None:
    problems.add_options(parser)
    parser.add_argument("--seeds", type=positive, metavar="N", help="default: 3, or 1 with --quick")


def run(options: argparse.Namespace) -> list[Table]:
    seeds = options.seeds or (1 if options.quick else 3)
    workers = joblib.Parallel(torch.get_num_threads() if options.device.type == "cpu" else 1)
    rows = workers(joblib.delayed(_compare)(problem, seeds, options.device) for problem in problems.chosen(options))
    ratios = column(rows, "Error ratio")
    steps = column(rows, "Steps")
    worst = max(ratios, key=ratios.__getitem__)
    mean = float(gmean(list(ratios.values())))
    summary: Row = {
        "Tables": len(rows),
        "Error ratio": f"{mean:.3f}",
        "Median": f"{np.median(list(ratios.values())):.3f}",
        "Worst": f"{ratios[worst]:.3f} ({worst})",
        "Most steps": int(max(steps.values())),
    }
    method = (
        f"The default estimators with `batch_size={_BATCH_SIZE}`, which is a GPU's schedule, over the same with "
        f"`batch_size=1`. The error is the test RMSE or log-loss, in the mean over seeds ({seeds}), and the ratio over "
        "the tables is a geometric mean. Steps are those that follow each other in a whole fit, for the seed with the "
        "most. The step's constants were chosen on these tables."
    )
    targets = [
        Target("Error over the sweep's, mean", mean, most=1),
        Target("Error over the sweep's, each", ratios, most=1.05),
        Target("Steps", steps, most=4000),
    ]
    for row in rows:
        row["Error ratio"] = f"{row['Error ratio']:.3f}"
    return [
        Table("Minibatches against the exact sweep", method, [summary], targets=targets),
        Table("Table by table", "The same fits. The sweep's spread is that of its errors over the seeds.", rows),
    ]


def _compare(problem: Problem, seeds: int, device: torch.device) -> Row:
    def fits(batch_size: int) -> tuple[np.ndarray, int]:
        errors, steps = [], []
        for seed in range(seeds):
            model = problem.estimator(batch_size=batch_size, device=device, random_state=seed).fit(problem.X, problem.y)
            errors.append(peers.error(model, problem))
            steps.append(sum(entry["steps"] for entry in model.history_))
        return np.array(errors), max(steps)

    (swept, swept_steps), (batched, steps) = fits(1), fits(_BATCH_SIZE)
    return {
        "Table": problem.name,
        "Rows": len(problem.y),
        "Error ratio": float(batched.mean() / swept.mean()),
        "The sweep's spread": f"{np.ptp(swept) / swept.mean():.1%}",
        "Steps": steps,
        "The sweep's steps": swept_steps,
    }
