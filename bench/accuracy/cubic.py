"""The slides' toy problem: 20 noisy points of a cubic, and what the model says far from them."""

import argparse

import numpy as np
from matplotlib.figure import Figure

from aebgpu import PBPRegressor
from bench.report import Cell, Table, Target, column

FIGURE = "cubic.png"


def run(options: argparse.Namespace) -> list[Table]:
    models = {"paper()": PBPRegressor.paper(hidden_layer_sizes=(100,)), "Default": PBPRegressor()}
    generator = np.random.default_rng(0)
    x = generator.uniform(-4, 4, 20)
    y = x**3 + generator.normal(0, 3, len(x))
    grid = np.linspace(-8, 8, 161)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    rows: list[dict[str, Cell]] = []
    for (name, model), axes in zip(models.items(), figure.subplots(1, len(models), sharey=True), strict=True):
        model.set_params(device=options.device, random_state=0).fit(x[:, None], y)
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
    figure.savefig(options.figures / FIGURE, dpi=110)
    method = (
        "20 points with x uniform on [-4, 4] and y = x³ + N(0, 9); `paper()` has 100 hidden units. The table has the "
        "model's own standard deviation, without the noise, and the picture includes the noise. The ratio is that of "
        "the smaller of the values at x = ±8 to the value at 0."
    )
    target = Target("The default's ratio", column(rows, "Ratio")["Default"], least=3)
    return [Table("Toy cubic", method, rows, FIGURE, [target])]
