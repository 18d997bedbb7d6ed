"""The slides' toy problem: 20 noisy points of a cubic, and what the model says far from them."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from bench.accuracy.splits import ESTIMATORS
from bench.report import Cell, Table

FIGURE = "cubic.png"


def table(device: torch.device, figures: Path) -> Table:
    generator = np.random.default_rng(0)
    x = generator.uniform(-4, 4, 20)
    y = x**3 + generator.normal(0, 3, len(x))
    grid = np.linspace(-8, 8, 161)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    rows: list[dict[str, Cell]] = []
    for (name, make), axes in zip(ESTIMATORS.items(), figure.subplots(1, len(ESTIMATORS), sharey=True), strict=True):
        model = make(hidden_layer_sizes=(100,), device=str(device), random_state=0).fit(x[:, None], y)
        distribution = model.predict_distribution(grid[:, None])
        mean, band = distribution.mean, 3 * distribution.std
        axes.fill_between(grid, mean - band, mean + band, alpha=0.25, label="± 3 standard deviations")
        axes.plot(grid, mean, label="Predicted mean")
        axes.plot(grid, grid**3, "k--", linewidth=1, label="x³")
        axes.plot(x, y, "k.", label="Training rows")
        axes.set(title=name, xlabel="x", xlim=(-8, 8), ylim=(-250, 250))
        left, centre, right = np.sqrt(distribution.epistemic_var[[0, len(grid) // 2, -1]]).tolist()
        rows.append(
            {"Model": name, "x = -8": left, "x = 0": centre, "x = 8": right, "Ratio": min(left, right) / centre}
        )
    figure.axes[0].legend(loc="upper left")
    figure.savefig(figures / FIGURE, dpi=110)
    method = (
        "20 points with x uniform on [-4, 4] and y = x³ + N(0, 9); 100 hidden units. The table has the model's own "
        "standard deviation, without the noise, and the picture includes the noise. Target: for the default, the "
        "smaller of the values at x = ±8 is at least 3 times that at 0."
    )
    return Table("Toy cubic", method, rows, FIGURE)
