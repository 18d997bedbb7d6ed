"""Acting on uncertainty: optimisation, active learning and a bandit, beside a Gaussian process and simpler choices."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from aebgpu import datasets
from aebgpu.cli.arguments import positive
from bench.accuracy import active_learning, bandit, optimisation
from bench.accuracy.splits import mean_and_error
from bench.accuracy.surrogates import GP, PBP, SURROGATES
from bench.report import Cell, Table, Target, column

MOST_REGRET = {"Branin": 0.005, "Hartmann-6": 0.02}


class Panel(NamedTuple):
    title: str
    steps: np.ndarray
    curves: dict[str, np.ndarray]
    """For each method, (seeds, steps)."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, help="of the data sets (default: their cache)")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=positive, metavar="N", help="instead of each part's own number")


def run(options: argparse.Namespace) -> list[Table]:
    return [PARTS[part](options) for part in options.parts]


def _small_optimisation(options: argparse.Namespace) -> Table:
    start = 10
    steps = 5 if options.quick else 50
    seeds = _seeds(options, 10)
    proposers = optimisation.proposers(optimisation.among_candidates)
    panels = []
    rows: list[dict[str, Cell]] = []
    for name, problem in optimisation.SMALL.items():
        curves = {
            method: np.stack([optimisation.optimise(problem, propose, start, steps, seed).regrets for seed in seeds])
            for method, propose in proposers.items()
        }
        panels.append(Panel(name, start + np.arange(steps + 1), curves))
        regrets = {method: float(np.median(each[:, -1])) for method, each in curves.items()}
        rows.append({"Function": name, **regrets})
    method = (
        f"Median regret over {len(seeds)} seeds, after {start} random points and {steps} chosen by expected "
        "improvement among 1,000 candidates. PBP is `PBPModel`, and the Gaussian process BoTorch's `SingleTaskGP`. "
        "Both are fitted anew for each point."
    )
    targets = [
        Target(f"Regret on {name}", regret, most=MOST_REGRET[name]) for name, regret in column(rows, PBP).items()
    ]
    figure = _plot(options, "optimisation", panels, "Points", "Regret", "log")
    return Table("Optimisation", method, rows, figure, targets)


def _large_optimisation(options: argparse.Namespace) -> Table:
    start = 200 if options.quick else 2000
    steps = 1 if options.quick else 3
    seeds = _seeds(options, 1)
    proposers = optimisation.proposers(optimisation.by_gradient)
    for propose in proposers.values():  # compile off the clock
        optimisation.optimise(optimisation.SMALL["Branin"], propose, 10, 1, 0)
    panels = []
    targets = []
    rows: list[dict[str, Cell]] = []
    for name, problem in optimisation.LARGE.items():
        curves = {}
        seconds = {}
        for method, propose in proposers.items():
            courses = [optimisation.optimise(problem, propose, start, steps, seed) for seed in seeds]
            curves[method] = np.stack([course.regrets for course in courses])
            seconds[method] = float(np.mean([course.seconds for course in courses]))
        panels.append(Panel(name, np.arange(steps + 1), curves))
        regrets = {method: float(np.median(each[:, -1])) for method, each in curves.items()}
        times = {f"{method}, s": seconds[method] for method in (PBP, GP)}
        rows.append({"Function": name, **regrets, **times})
        targets.append(Target(f"{name}: regret, against the Gaussian process's", regrets[PBP], most=regrets[GP]))
        targets.append(Target(f"{name}: time over the Gaussian process's", seconds[PBP] / seconds[GP], most=0.2))
    method = (
        f"Median regret (seeds: {len(seeds)}), after {start:,} random points and {steps} proposals. Each time is "
        "that of a new fit and of `optimize_acqf` on `qLogExpectedImprovement`, with "
        f"{optimisation.RESTARTS} restarts from {optimisation.RAW_SAMPLES} samples "
        f"(CPU threads: {torch.get_num_threads()})."
    )
    figure = _plot(options, "optimisation-20", panels, "Proposals", "Regret", "log")
    return Table("Optimisation in 20 dimensions", method, rows, figure, targets)


def _active_learning(options: argparse.Namespace) -> Table:
    counts = range(10, 21 if options.quick else 61, 5)
    seeds = _seeds(options, 20)
    splits = [datasets.load("concrete", seed % datasets.N_SPLITS["concrete"], options.folder) for seed in seeds]
    curves = dict[str, np.ndarray]()
    rows: list[dict[str, Cell]] = []
    for name, surrogate in SURROGATES.items():
        by_variance, at_random = (
            np.stack([active_learning.errors(surrogate, splits[seed], counts, is_active, seed) for seed in seeds])
            for is_active in (True, False)
        )
        curves |= {f"{name}, by variance": by_variance, f"{name}, at random": at_random}
        excess = by_variance[:, -1] - at_random[:, -1]
        rows.append(
            {
                "Model": name,
                "By variance": mean_and_error(by_variance[:, -1]),
                "At random": mean_and_error(at_random[:, -1]),
                "Difference": mean_and_error(excess),
            }
        )
    method = (
        f"Test RMSE on Concrete with {counts[-1]} labels, as means ± standard errors over {len(seeds)} splits. The "
        f"first {counts[0]} are random. Each of the others is the row with the largest epistemic variance, or a random "
        "one. PBP has the regressor's defaults and a real target."
    )
    figure = _plot(options, "active-learning", [Panel("Concrete", np.array(counts), curves)], "Labels", "Test RMSE")
    excess = curves[f"{PBP}, by variance"] - curves[f"{PBP}, at random"]
    target = Target("RMSE by variance, less that at random", excess[:, -1].mean(), most=0)
    return Table("Active learning", method, rows, figure, [target])


def _bandit(options: argparse.Namespace) -> Table:
    rounds = 15 if options.quick else 150
    seeds = _seeds(options, 5)
    shown = bandit.BATCH * np.arange(1, rounds + 1)
    curves = {
        name: np.stack([bandit.rewards(arm, rounds, seed) for seed in seeds]).cumsum(1) / shown
        for name, arm in bandit.ARMS.items()
    }
    earned = {name: each[:, -1] for name, each in curves.items()}
    target = Target("Reward, against the linear model's", earned[PBP].mean(), least=earned[bandit.LINEAR].mean())
    rows: list[dict[str, Cell]] = [{name: mean_and_error(each) for name, each in earned.items()}]
    method = (
        f"Mean reward over {shown[-1]:,} of scikit-learn's digits, as 16 principal components, and {len(seeds)} seeds. "
        f"Each digit is an arm with its own model, which pays 1 if it is right. Every {bandit.BATCH} images, the arms "
        "are chosen by Thompson sampling and learn their rewards, PBP by `partial_fit`."
    )
    figure = _plot(options, "bandit", [Panel("Digits", shown, curves)], "Images", "Mean reward so far")
    return Table("Bandit", method, rows, figure, [target])


PARTS = {"small": _small_optimisation, "large": _large_optimisation, "active": _active_learning, "bandit": _bandit}


def _seeds(options: argparse.Namespace, full: int) -> range:
    return range(options.seeds or (1 if options.quick else full))


def _plot(options: argparse.Namespace, name: str, panels: list[Panel], x: str, y: str, scale: str = "linear") -> str:
    """The medians over the seeds, and their middle halves. It returns the file's name."""
    figure = Figure(figsize=(1.5 + 3.5 * len(panels), 3.6), layout="constrained")
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        for method, curves in panel.curves.items():
            lower, median, upper = np.quantile(curves, [0.25, 0.5, 0.75], axis=0)
            axes.plot(panel.steps, median, label=method)
            axes.fill_between(panel.steps, lower, upper, alpha=0.2)
        axes.set(title=panel.title, xlabel=x, ylabel=y, yscale=scale)
    figure.axes[0].legend()
    figure.savefig(options.figures / f"{name}.png", dpi=110)
    return f"{name}.png"
