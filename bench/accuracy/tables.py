"""The default estimators on a folder of tables, beside the defaults of CatBoost and of other peers."""

import argparse
import functools
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from scipy.stats import gmean

from aebgpu.cli.arguments import positive
from bench import problems
from bench.accuracy import peers
from bench.problems import MAIN, Problem
from bench.report import Row, Table, Target

OURS = "aebgpu"
REFERENCE = "CatBoost"
_UNCERTAIN = "CatBoost with uncertainty"
_REAL = "aebgpu with a real target"


class Result(NamedTuple):
    problem: Problem
    scores: dict[str, peers.Scores]
    """For each method, the means over the seeds."""

    def ratio(self, score: str, method: str = OURS, against: str = REFERENCE) -> float:
        return self.scores[method][score] / self.scores[against][score]


def add_options(parser: argparse.ArgumentParser) -> None:
    problems.add_options(parser)
    parser.add_argument("--seeds", type=positive, metavar="N", help="default: 3, or 1 with --quick")
    parser.add_argument(
        "--peers", nargs="*", choices=peers.OPTIONAL, default=["LightGBM"], help="besides CatBoost (default: LightGBM)"
    )
    parser.add_argument("--real", action="store_true", help="fit targets that are never negative as 'real' ones too")


def run(options: argparse.Namespace) -> list[Table]:
    seeds = options.seeds or (1 if options.quick else 3)
    methods = [OURS, REFERENCE, *options.peers]
    results = [_measure(problem, seeds, options) for problem in problems.chosen(options)]
    groups: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda each: not each.problem.is_regression):
        groups.setdefault(f"{result.problem.task}, {result.problem.group}", []).append(result)

    figure = f"tables-{options.device.type}.png"
    _draw(results, methods, options.figures / figure)
    summary = [_summary(title, group, method) for title, group in groups.items() for method in methods]
    tables = [
        Table("Real tables", _method(results, seeds, options), summary, figure, _targets(results)),
        *(_by_table(title, group, methods) for title, group in groups.items()),
        _never_negative([result for result in results if _is_never_negative(result.problem)]),
    ]
    return [table for table in tables if table.rows]


def _measure(problem: Problem, seeds: int, options: argparse.Namespace) -> Result:
    ours = functools.partial(peers.aebgpu, device=options.device)
    methods: dict[str, Callable[[Problem, int], peers.Scores]] = {OURS: ours, REFERENCE: peers.catboost}
    methods |= {name: peers.OPTIONAL[name] for name in options.peers}
    if problem.is_regression:
        methods[_UNCERTAIN] = peers.catboost_with_uncertainty
    if options.real and _is_never_negative(problem):
        methods[_REAL] = functools.partial(ours, target="real")

    problem.estimator(n_epochs=1, device=options.device).fit(problem.X, problem.y)  # compile off the clock
    scores = {}
    for name, method in methods.items():
        by_seed = pd.DataFrame([method(problem, seed) for seed in range(seeds)])
        scores[name] = {
            score: float(each.min() if score == "least bound" else each.mean()) for score, each in by_seed.items()
        }
    result = Result(problem, scores)
    print(f"{problem.name}: error {result.ratio('error'):.3f}, time {result.ratio('seconds'):.2f}", file=sys.stderr)
    return result


def _method(results: list[Result], seeds: int, options: argparse.Namespace) -> str:
    packages = ["catboost", *({"LightGBM": "lightgbm", "RealMLP": "pytabkit"}[name] for name in options.peers)]
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    is_published = any(Path(result.problem.name).name in problems.SOURCES for result in results)
    tuning = (
        " **aebgpu's defaults were chosen on the main tables, and the others were looked at during development too.** "
        "The peers' defaults were not, so expect a smaller lead on a new table."
    )
    return (
        f"Every method has its defaults ({versions}), in one run, with the same rows and CPU threads "
        f"({torch.get_num_threads()}). aebgpu takes each table as it is. The peers get text as their native "
        "categories, and dates as days. The error is the test RMSE or log-loss on one split, as a ratio to CatBoost's, "
        f"so below 1 is better. CRPS is from {len(peers.LEVELS)} quantiles, as a ratio to that of CatBoost's "
        "`RMSEWithUncertainty`, stopped by its RMSE on an eighth of the training rows. Scores are means over seeds "
        f"({seeds}), and ratios are then geometric means over the tables. Seconds are for one `fit` of each table, "
        f"once compiled. The main tables are the folder's own, and each subfolder stands apart.{tuning * is_published}"
    )


def _summary(title: str, group: list[Result], method: str) -> Row:
    errors = _ratios(group, "error", method)
    row: Row = {"Tables": f"{title} ({len(group)})", "Method": method, "Seconds": _seconds(group, method)}
    row["Error"] = _mean(errors)
    if method != REFERENCE:
        row["Wins"] = sum(ratio < 1 for ratio in errors.values())
        row["Worst error"] = _worst(errors)
    if method == OURS and group[0].problem.is_regression:
        crps = _ratios(group, "crps", against=_UNCERTAIN)
        row |= {"CRPS": _mean(crps), "Worst CRPS": _worst(crps)}
    return row


def _by_table(title: str, group: list[Result], methods: list[str]) -> Table:
    rows = []
    for result in group:
        problem, scores = result
        row: Row = {
            "Table": problem.name,
            "Rows × columns": "{:,} × {:,}".format(*problem.X.shape),
            "Test rows": len(problem.y_test),
            f"CatBoost's {problem.error}": scores[REFERENCE]["error"],
            **{f"Ratio, {method}": result.ratio("error", method) for method in methods if method != REFERENCE},
        }
        if problem.is_regression:
            row["CRPS ratio"] = result.ratio("crps", against=_UNCERTAIN)
            row["90% coverage"] = f"{scores[OURS]['coverage']:.1%}"
        row |= {f"Seconds, {method}": scores[method]["seconds"] for method in methods}
        rows.append(row | {"Model file, MB": scores[OURS]["megabytes"], "Source": problem.source})
    return Table(
        title, "The same fits, table by table. Ratios are to CatBoost, and the rows are those trained on.", rows
    )


def _never_negative(group: list[Result]) -> Table:
    bounds = _own(group, "least bound")
    totals = _own(group, "total")
    crps = _ratios([result for result in group if _REAL in result.scores], "crps", against=_REAL)
    rows: list[Row] = [
        {"Table": name, "Least lower bound": bounds[name], "Predicted total over actual": f"{totals[name]:.3f}"}
        for name in bounds
    ]
    for row, ratio in zip(rows, crps.values(), strict=False):
        row['CRPS over that with `target="real"`'] = f"{ratio:.3f}"
    method = (
        "The least lower bound of a 90% interval over the test rows and the seeds, and the sum of the predicted means "
        "over that of the targets on the training rows."
    )
    targets = [
        Target("Least lower bound", bounds, least=0),
        Target("Predicted total over actual", totals, 0.97, 1.03),
        Target('CRPS over that with target="real" (--real)', crps, most=1),
    ]
    return Table("Targets that are never negative", method, rows, targets=targets)


def _targets(results: list[Result]) -> list[Target]:
    def kind(is_regression: bool, is_main: bool) -> list[Result]:
        of_task = [result for result in results if result.problem.is_regression == is_regression]
        return [result for result in of_task if (result.problem.group == MAIN) == is_main]

    def mean_and_each(what: str, ratios: dict[str, float], mean: float, each: float) -> list[Target]:
        return [Target(f"{what}, mean", _mean(ratios), most=mean), Target(f"{what}, each", ratios, most=each)]

    def time(what: str, group: list[Result]) -> Target:
        return Target(f"{what}: time over CatBoost's", _seconds(group, OURS) / _seconds(group, REFERENCE), most=0.5)

    targets = []
    if group := kind(is_regression=True, is_main=True):
        targets += mean_and_each("Main regression: RMSE", _ratios(group, "error"), 0.86, 1.05)
        targets += mean_and_each("Main regression: CRPS", _ratios(group, "crps", against=_UNCERTAIN), 0.65, 1)
        targets.append(time("Main regression", group))
    if group := kind(is_regression=False, is_main=True):
        targets += mean_and_each("Main classification: log-loss", _ratios(group, "error"), 0.95, 1.03)
        targets.append(time("Main classification", group))
    if group := kind(is_regression=False, is_main=False):
        targets += mean_and_each("Other classification: log-loss", _ratios(group, "error"), 1, 1.15)
        targets.append(time("Other classification", group))
    if group := kind(is_regression=True, is_main=False):
        targets.append(Target("Other regression: RMSE", _ratios(group, "error"), most=1))
        targets.append(Target("Other regression: time over CatBoost's", _ratios(group, "seconds"), most=1))
    well_tested = [result for result in results if result.problem.is_regression and len(result.problem.y_test) >= 500]
    return [
        *targets,
        Target("90% coverage, with 500 test rows or more", _own(well_tested, "coverage"), 0.87, 0.93),
        Target("Model file, MB", _own(results, "megabytes"), most=5),
    ]


def _draw(results: list[Result], methods: list[str], path: Path) -> None:
    tasks = sorted({result.problem.task for result in results}, reverse=True)
    figure = Figure(figsize=(4.8 * len(tasks), 3.9), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        group = [result for result in results if result.problem.task == task]
        for position, method in enumerate(methods):
            seconds = [result.scores[method]["seconds"] for result in group]
            errors = list(_ratios(group, "error", method).values())
            colour = f"C{position}"
            axes.scatter(seconds, errors, 14, colour, alpha=0.35, linewidths=0)
            axes.scatter(gmean(seconds), gmean(errors), 150, colour, edgecolors="black", label=method, zorder=3)
        axes.axhline(1, color="grey", linewidth=0.6, zorder=0)
        error = group[0].problem.error
        axes.set(title=f"{task}, {len(group)} tables", xlabel="Seconds to fit", ylabel=f"Test {error} over CatBoost's")
        axes.set(xscale="log", yscale="log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.1, 1.25, 1.5, 2, 3, 4, 5, 6, 7, 8, 9)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    figure.axes[0].legend(markerscale=0.7)
    figure.supxlabel("Lower and further left is better. Small dots are tables; large ones, geometric means.", size=9)
    figure.savefig(path, dpi=110)


def _is_never_negative(problem: Problem) -> bool:
    return problem.is_regression and bool(np.r_[problem.y, problem.y_test].min() >= 0)


def _ratios(group: list[Result], score: str, method: str = OURS, against: str = REFERENCE) -> dict[str, float]:
    return {result.problem.name: result.ratio(score, method, against) for result in group}


def _own(group: list[Result], score: str) -> dict[str, float]:
    return {result.problem.name: result.scores[OURS][score] for result in group}


def _seconds(group: list[Result], method: str) -> float:
    return sum(result.scores[method]["seconds"] for result in group)


def _mean(ratios: dict[str, float]) -> float:
    return float(gmean(list(ratios.values())))


def _worst(ratios: dict[str, float]) -> str:
    name = max(ratios, key=ratios.__getitem__)
    return f"{ratios[name]:.3g} ({name})"
