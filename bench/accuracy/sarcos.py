"""The AEB paper's second experiment: the seven torques of the SARCOS arm from one network."""

from argparse import Namespace

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from aebgpu import datasets
from bench.accuracy.regularisers import METHODS, Dropout, Experiment, Outcome, summary
from bench.report import Cell, Table


def network() -> nn.Sequential:
    return nn.Sequential(nn.Linear(21, 256), nn.ReLU(), nn.Linear(256, 100), nn.ReLU(), Dropout(), nn.Linear(100, 7))


def explained_variance(predictions: Tensor, targets: Tensor) -> Tensor:
    return 1 - (predictions - targets).square().mean(0) / targets.var(0, correction=0)


def run(options: Namespace) -> list[Table]:
    x, y, x_test, y_test = (torch.tensor(array).to(options.device, torch.float32) for array in datasets.load("sarcos"))
    experiment = Experiment(
        network,
        loss=nn.functional.mse_loss,
        score=explained_variance,
        data=[(part - like.mean(0)) / like.std(0) for part, like in ((x, x), (y, y), (x_test, x), (y_test, y))],
        seeds=3 if options.quick else 10,
        candidates=3 if options.quick else 5,
        steps=1_000 if options.quick else 5_000,
        batch_size=64 if options.quick else 256,
    )
    sizes = [60, 600, 6_000, len(x)]
    results = {size: experiment.compare(size) for size in sizes}

    picture = f"sarcos-{options.device.type}.png"
    _draw(results[len(x)], "SARCOS").savefig(options.figures / picture)
    by_size: list[dict[str, Cell]] = [
        {"Rows": size, **{name: summary(scores.mean(1), 3, setting) for name, (setting, scores) in outcomes.items()}}
        for size, outcomes in results.items()
    ]
    by_torque: list[dict[str, Cell]] = [
        {"Torque": torque + 1, **{name: summary(scores[:, torque], 3) for name, (_, scores) in results[len(x)].items()}}
        for torque in range(y.shape[1])
    ]
    method = (
        "Explained variance on the test rows, averaged over the torques, with the paper's network. "
        "The test rows are taken out of the training file, and all training rows set the standardisation. "
        f"{experiment.describe()}"
    )
    return [
        Table("SARCOS by training size", method, by_size),
        Table("SARCOS by torque", f"The runs on {len(x):,} rows, torque by torque.", by_torque, picture),
    ]


def _draw(outcomes: dict[str, Outcome], title: str) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for offset, method in zip(np.linspace(-0.2, 0.2, len(METHODS)), METHODS, strict=True):
        scores = outcomes[method].scores
        torques = np.arange(1, scores.shape[1] + 1) + offset
        axes.errorbar(torques, scores.mean(0), scores.std(0), label=method, fmt="o", capsize=3)
    axes.set(xlabel="torque", ylabel="explained variance on the test rows", title=title)
    axes.legend()
    return figure
