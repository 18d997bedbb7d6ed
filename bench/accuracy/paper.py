"""The PBP paper's benchmark: `paper()` beside the published figures and the authors' C program."""

import argparse

import numpy as np

from aebgpu import PBPRegressor, datasets
from bench.accuracy import published, splits
from bench.accuracy.splits import Result, mean_and_error, measure
from bench.report import Cell, Table, Target

Results = dict[str, Result]


def add_options(parser: argparse.ArgumentParser) -> None:
    splits.add_option(parser, splits.ALL)


def run(options: argparse.Namespace) -> list[Table]:
    n_splits = splits.chosen(options, splits.ALL)
    data = splits.load(n_splits)

    def results(depth: int) -> Results:
        return {
            name: measure(PBPRegressor.paper, (splits.width(name),) * depth, data[name], options.device)
            for name in data
        }

    by_depth = {depth: results(depth) for depth in published.SLIDES_RMSE_BY_DEPTH}
    protocol = f"{splits.describe(n_splits)} There are {splits.WIDTHS}."
    if n_splits < splits.ALL:
        protocol += " Other people's figures are over all splits, so comparisons with them are only a hint."
    table = _paper_table(by_depth[1], protocol)
    if options.device.type == "cuda" and n_splits == splits.ALL:
        seconds = sum(result.seconds for result in by_depth[1].values())
        table.targets.append(Target("Seconds for all fits on an H100", seconds, most=3))
    return [table, _depth_table(by_depth, protocol)]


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
            "Level with C": "yes" if matches_c_program(name, result) else "no",
            "Seconds": result.seconds,
            "Seconds, C": c_seconds[name],
        }
        for name, result in results.items()
    ]
    rows.append(splits.total(results) | {"Seconds, C": sum(c_seconds.values())})
    method = (
        f"`PBPRegressor.paper()` with one hidden layer. {protocol} Beside it are {published.SLIDES}, and "
        f"{published.C_PROGRAM}. Level means no worse than the C program by more than its "
        "standard error or 2% (0.02 in log-likelihood), whichever is larger. Seconds are for one `fit_many` call over "
        "a set's splits, from NumPy arrays, once compiled. Naval has a "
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
        seconds[heading] = splits.total(results)["Seconds"]
    method = f"Test RMSE of `paper()` by the number of hidden layers, with the slides' figure in brackets. {protocol}"
    return Table("Deeper networks", method, [*rows, seconds])


def _quoted(mean_and_its_error: tuple[float, float]) -> str:
    return " ± ".join(np.format_float_positional(figure, min_digits=2) for figure in mean_and_its_error)
