"""The AEB paper's first experiment: a small convolutional network on MNIST, by training size."""

from argparse import Namespace

import torch
from matplotlib.figure import Figure
from torch import nn

from aebgpu import datasets
from bench.accuracy.regularisers import METHODS, Dropout, Experiment, summary
from bench.report import Cell, Table

SIZES = (60, 120, 300, 600, 1_200, 3_000, 6_000, 12_000, 20_000, 30_000, 60_000)
QUICK_SIZES = (60, 600, 6_000)


def network() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), Dropout()),
        *(nn.Linear(320, 50), nn.ReLU(), Dropout()),
        nn.Linear(50, 10),
    )


def run(options: Namespace) -> list[Table]:
    x, y, x_test, y_test = (torch.tensor(array, device=options.device) for array in datasets.load("mnist"))
    experiment = Experiment(
        network,
        loss=nn.functional.cross_entropy,
        score=lambda logits, labels: 100 * (logits.argmax(1) == labels).float().mean(0, keepdim=True),
        data=[x[:, None] / 255, y.long(), x_test[:, None] / 255, y_test.long()],
        seeds=3 if options.quick else 10,
        candidates=3,
        steps=300 if options.quick else 1_500,
        batch_size=48 if options.quick else 256,
    )
    results = {size: experiment.compare(size) for size in (QUICK_SIZES if options.quick else SIZES)}

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for method in METHODS:
        scores = torch.cat([outcomes[method].scores for outcomes in results.values()], dim=1)
        axes.errorbar(list(results), scores.mean(0), scores.std(0), label=method, marker="o", capsize=3)
    axes.set(xscale="log", xlabel="training images", ylabel="test accuracy, %", title="MNIST")
    axes.legend()
    picture = f"mnist-{options.device.type}.png"
    figure.savefig(options.figures / picture)

    rows: list[dict[str, Cell]] = [
        {"Images": size, **{method: summary(scores, 1, setting) for method, (setting, scores) in outcomes.items()}}
        for size, outcomes in results.items()
    ]
    method = f"Percent correct on the 10,000 test images, with the paper's network. {experiment.describe()}"
    return [Table("MNIST accuracy by training size", method, rows, picture)]
