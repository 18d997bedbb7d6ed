"""Acting on uncertainty: optimisation, active learning and a bandit, beside a Gaussian process and simpler choices."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from aebgpu import datasets
from aebgpu.cli.arguments import positive
from bench.accuracy import active_learning, bandit, optimisation
from bench.accuracy.splits import mean_and_error
from bench.accuracy.surrogates import GP, PBP, SURROGATES
from bench.report import Cell, Table

MOST_REGRET = {"Branin": 0.005, "Hartmann-6": 0.02}
MOST_TIME = 0.2  # of the Gaussian process's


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
        missed = _missed(regret=regrets[PBP] > MOST_REGRET[name])
        rows.append({"Function": name, **regrets, "Target": MOST_REGRET[name], "Missed": missed})
    method = (
        f"Median regret over {len(seeds)} seeds, after {start} random points and {steps} chosen by expected "
        "improvement among 1,000 candidates. PBP is `PBPModel`, and the Gaussian process BoTorch's `SingleTaskGP`. "
        "Both are fitted anew for each point."
    )
    return Table("Optimisation", method, rows, _plot(options, "optimisation", panels, "Points", "Regret", "log"))


def _large_optimisation(options: argparse.Namespace) -> Table:
    start = 200 if options.quick else 2000
    steps = 1 if options.quick else 5
    seeds = _seeds(options, 2)
    proposers = optimisation.proposers(optimisation.by_gradient)
    for propose in proposers.values():  # compile off the clock
        optimisation.optimise(optimisation.SMALL["Branin"], propose, 10, 1, 0)
    panels = []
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
        missed = _missed(regret=regrets[PBP] > regrets[GP], time=seconds[PBP] > MOST_TIME * seconds[GP])
        rows.append({"Function": name, **regrets, **times, "Missed": missed})
    method = (
        f"Median regret over {len(seeds)} seeds, after {start:,} random points and {steps} proposals. Each time is "
        "that of a new fit and of `optimize_acqf` on `qLogExpectedImprovement`, with "
        f"{optimisation.RESTARTS} restarts from {optimisation.RAW_SAMPLES} samples. Targets: regret no worse than "
        f"`SingleTaskGP`'s, in {MOST_TIME:.0%} of its time."
    )
    figure = _plot(options, "optimisation-20", panels, "Proposals", "Regret", "log")
    return Table("Optimisation in 20 dimensions", method, rows, figure)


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
                "Missed": _missed(error=name == PBP and excess.mean() > 0),
            }
        )
    method = (
        f"Test RMSE on Concrete with {counts[-1]} labels, as means ± standard errors over {len(seeds)} splits. The "
        f"first {counts[0]} are random. Each of the others is the row with the largest epistemic variance, or a random "
        "one. PBP has the regressor's defaults and a real target. Target: choosing by variance is no worse."
    )
    figure = _plot(options, "active-learning", [Panel("Concrete", np.array(counts), curves)], "Labels", "Test RMSE")
    return Table("Active learning", method, rows, figure)


def _bandit(options: argparse.Namespace) -> Table:
    rounds = 15 if options.quick else 150
    seeds = _seeds(options, 5)
    shown = bandit.BATCH * np.arange(1, rounds + 1)
    curves = {
        name: np.stack([bandit.rewards(arm, rounds, seed) for seed in seeds]).cumsum(1) / shown
        for name, arm in bandit.ARMS.items()
    }
    earned = {name: each[:, -1] for name, each in curves.items()}
    missed = _missed(reward=earned[PBP].mean() <= earned[bandit.LINEAR].mean())
    rows: list[dict[str, Cell]] = [{**{name: mean_and_error(each) for name, each in earned.items()}, "Missed": missed}]
    method = (
        f"Mean reward over {shown[-1]:,} of scikit-learn's digits, as 16 principal components, and {len(seeds)} seeds. "
        f"Each digit is an arm with its own model, which pays 1 if it is right. Every {bandit.BATCH} images, the arms "
        "are chosen by Thompson sampling and learn their rewards, PBP by `partial_fit`. Target: more than the linear "
        "model earns."
    )
    figure = _plot(options, "bandit", [Panel("Digits", shown, curves)], "Images", "Mean reward so far")
    return Table("Bandit", method, rows, figure)


PARTS = {"small": _small_optimisation, "large": _large_optimisation, "active": _active_learning, "bandit": _bandit}


def _seeds(options: argparse.Namespace, full: int) -> range:
    return range(options.seeds or (1 if options.quick else full))


def _missed(**is_missed: bool) -> str:
    return ", ".join(target for target in is_missed if is_missed[target])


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
