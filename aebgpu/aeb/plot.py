"""Draw a weight's learned correlations."""

from typing import TYPE_CHECKING

from aebgpu.ops.linalg.lowrank import Precision, dense, diagonal, inverse

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_correlations(rows: Precision, columns: Precision, max_size: int) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib. Run `pip install matplotlib`.") from error

    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, side, precision in zip(figure.subplots(1, 2), ("rows", "columns"), (rows, columns), strict=True):
        covariance = dense(inverse(precision), max_size).cpu()
        std = covariance.diagonal().sqrt()
        image = axes.imshow((covariance / std.outer(std)).numpy(), cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set_title(f"Between the {'first ' if len(std) < len(diagonal(precision)) else ''}{len(std)} {side}")
    figure.colorbar(image, label="correlation")
    return figure
