"""The PBP paper's benchmark: `paper()` beside the published figures, and the default beside the best published."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from aebgpu import PBPRegressor, datasets
from bench.accuracy import cubic, published, splits
from bench.accuracy.splits import Result, mean_and_error, measure
from bench.report import Cell, Table

Results = dict[str, Result]


def add_options(parser: argparse.ArgumentParser) -> None:
    splits.add_option(parser, splits.ALL)
    parser.add_argument("--rivals", action="store_true", help="also run `python -m bench rivals`")


def run(options: argparse.Namespace) -> list[Table]:
    n_splits = splits.chosen(options, splits.ALL)
    data = {name: [datasets.load(name, i) for i in range(splits.count(name, n_splits))] for name in datasets.UCI}

    def results(make: Callable[..., Any], depth: int) -> Results:
        return {name: measure(make, (splits.width(name),) * depth, data[name], options.device) for name in data}

    by_depth = {depth: results(PBPRegressor.paper, depth) for depth in published.SLIDES_RMSE_BY_DEPTH}
    protocol = splits.describe(n_splits)
    if n_splits < splits.ALL:
        protocol += " Other people's figures are over all splits, so comparisons with them are only a hint."
    tables = [
        _paper_table(by_depth[1], protocol),
        _depth_table(by_depth, protocol),
        _default_table(results(PBPRegressor, 1), protocol),
        *_year_tables(options.device),
        cubic.table(options.device, options.figures),
    ]
    if options.rivals:
        from bench.accuracy import rivals  # needs GPyTorch and NGBoost

        tables += rivals.run(options)
    return tables


def matches_c_program(name: str, result: Result) -> bool:
    (rmse, rmse_error), (log_likelihood, error) = published.C_RMSE[name], published.C_LOG_LIKELIHOOD[name]
    return bool(
        result.rmse.mean() <= rmse + max(rmse_error, 0.02 * rmse)
        and result.log_likelihood.mean() >= log_likelihood - max(error, 0.02)
    )


def _paper_table(results: Results, protocol: str) -> Table:
    c_seconds = {name: published.C_SECONDS[name] * len(result.rmse) for name, result in results.items()}
    rows: list[dict[str, Cell]] = [
        {
            "Set": name.capitalize(),
            "RMSE": mean_and_error(result.rmse),
            "RMSE, C": _quoted(published.C_RMSE[name]),
            "RMSE, slides": published.SLIDES_RMSE[name],
            "Log-likelihood": mean_and_error(result.log_likelihood),
            "Log-likelihood, C": _quoted(published.C_LOG_LIKELIHOOD[name]),
            "Log-likelihood, slides": published.SLIDES_LOG_LIKELIHOOD[name],
            "Level with C": _yes_no(matches_c_program(name, result)),
            "Seconds": result.seconds,
            "Seconds, C": c_seconds[name],
        }
        for name, result in results.items()
    ]
    rows.append(_total(results) | {"Seconds, C": sum(c_seconds.values())})
    method = (
        f"`PBPRegressor.paper()` with one hidden layer. {protocol} Beside it are {published.SLIDES}, and "
        f"{published.C_PROGRAM}. Level means no worse than the C program by more than its "
        "standard error or 2% (0.02 in log-likelihood), whichever is larger. Seconds are for one `fit_many` call over "
        "a set's splits, from NumPy arrays, once compiled. Target on an H100: 3 s for all 165 fits. Naval has a "
        "constant column that rounding in the C program's scaling turns into a second bias input; given zeros there, "
        "as ours is, it does no better than ours."
    )
    return Table("The published algorithm", method, rows)


def _depth_table(by_depth: dict[int, Results], protocol: str) -> Table:
    rows: list[dict[str, Cell]] = [{"Set": name.capitalize()} for name in datasets.UCI]
    seconds: dict[str, Cell] = {"Set": "Seconds"}
    for depth, results in by_depth.items():
        heading, slides = f"{depth} hidden", published.SLIDES_RMSE_BY_DEPTH[depth]
        for row, (name, result) in zip(rows, results.items(), strict=True):
            row[heading] = f"{mean_and_error(result.rmse)} ({slides[name]})"
        seconds[heading] = _total(results)["Seconds"]
    method = f"Test RMSE of `paper()` by the number of hidden layers, with the slides' figure in brackets. {protocol}"
    return Table("Deeper networks", method, [*rows, seconds])


def _default_table(results: Results, protocol: str) -> Table:
    rows: list[dict[str, Cell]] = []
    for name, result in results.items():
        best, holder = published.BEST_LOG_LIKELIHOOD[name]
        comparison: dict[str, Cell] = {
            "Best published": f"{best:.2f} ({holder})",
            "At or above it": _yes_no(result.log_likelihood.mean() >= best),
            "RMSE at most the slides'": _yes_no(result.rmse.mean() <= float(published.SLIDES_RMSE[name])),
        }
        rows.append({"Set": name.capitalize()} | _scores(result) | comparison)
    method = (
        f"`PBPRegressor()` with one hidden layer and one setting for all sets. {protocol} Beside it is "
        f"{published.BEST}. Targets: at or above that on 8 of the 9 sets, RMSE no worse than published PBP on any, "
        "and 90% intervals that cover 87% to 93% on each."
    )
    return Table("The default", method, [*rows, _total(results)])


def _year_tables(device: torch.device) -> list[Table]:
    try:
        split = datasets.load("year_subset")
    except FileNotFoundError as error:
        print(f"Skipping the Year subset. {error}", file=sys.stderr)
        return []
    rows: list[dict[str, Cell]] = [
        {"Model": name, "Hidden units": width} | _scores(measure(make, (width,), [split], device))
        for name, make in splits.ESTIMATORS.items()
        for width in (50, 100)
    ]
    method = (
        f"{len(split.y):,} training and {len(split.y_test):,} test rows of YearPredictionMSD: wide, noisy data, not "
        "comparable with the paper's figure. Target for the default: RMSE at most 9.2, log-likelihood at least -3.50."
    )
    return [Table("Year subset", method, rows)]


def _scores(result: Result) -> dict[str, Cell]:
    return {
        "RMSE": mean_and_error(result.rmse),
        "Log-likelihood": mean_and_error(result.log_likelihood),
        "90% coverage": f"{result.coverage.mean():.1%}",
        "Seconds": result.seconds,
    }


def _total(results: Results) -> dict[str, Cell]:
    n_fits = sum(len(result.rmse) for result in results.values())
    return {"Set": f"All {n_fits} fits", "Seconds": sum(result.seconds for result in results.values())}


def _quoted(mean_and_its_error: tuple[float, float]) -> str:
    return " ± ".join(np.format_float_positional(figure, min_digits=2) for figure in mean_and_its_error)


def _yes_no(condition: bool) -> str:
    return "yes" if condition else "no"
