"""The picture of a model's quality: predicted against actual, calibration, and the leading columns."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import ConfusionMatrixDisplay

from aebgpu.cli.metrics import leading_importances
from aebgpu.files import replacing

_MOST_ROWS = 5_000
_MOST_TARGETS = 12
_MOST_NAMED_CLASSES = 30
_LEVELS = np.linspace(0.05, 0.95, 10)


@matplotlib.rc_context({"text.parse_math": False, "axes.formatter.limits": (-3, 5)})  # $ begins no formula
def draw_report(model: Any, X: Any, y: np.ndarray, targets: list[str], path: Path) -> None:
    shown = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    n_targets = min(len(targets), _MOST_TARGETS)
    figure = Figure(figsize=(15, 4.5 * n_targets), layout="constrained")
    axes = figure.subplots(n_targets, 3, squeeze=False)
    if hasattr(model, "classes_"):
        _draw_classification(axes[0], model.predict_proba(X.iloc[shown]), y[shown], model.classes_)
    else:
        _draw_regression(axes, model.predict_distribution(X.iloc[shown]), y[shown], targets)
    importances = leading_importances(model)
    axes[0, 2].barh(range(len(importances)), importances.values(), tick_label=[name[:30] for name in importances])
    axes[0, 2].set(title="Most important columns", xlabel="Share of importance", ylim=(len(importances), -1))
    for spare in axes[1:, 2]:
        spare.remove()
    figure.suptitle(f"{len(shown):,} of {len(y):,} rows, drawn at random" if len(shown) < len(y) else "")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:] or "png", dpi=120)


def _draw_regression(axes: np.ndarray, distribution: Any, y: np.ndarray, names: list[str]) -> None:
    mean = distribution.mean.reshape(y.shape)
    std = distribution.std.reshape(y.shape)
    lower, upper = np.stack([distribution.interval(level) for level in _LEVELS], 1).reshape(2, -1, *y.shape)
    coverage = ((lower <= y) & (y <= upper)).mean(axis=1)
    for i, (left, right, _) in enumerate(axes):
        left.errorbar(y[:, i], mean[:, i], std[:, i], fmt=".", markersize=4, elinewidth=0.5, ecolor="#1f77b440")
        left.axline((mean[0, i], mean[0, i]), slope=1, color="grey", linestyle="--")
        left.set(title=f"Target {names[i]}", xlabel="Actual", ylabel="Predicted, ± one standard deviation")
        _draw_calibration(right, _LEVELS, coverage[:, i], "Probability of the interval", "Share of rows inside it")


def _draw_classification(axes: np.ndarray, probabilities: np.ndarray, y: np.ndarray, classes: np.ndarray) -> None:
    left, right, _ = axes
    predicted = probabilities.argmax(axis=1)
    names = [str(label)[:20] if len(classes) <= _MOST_NAMED_CLASSES else "" for label in classes]
    style = {"include_values": len(classes) <= 10, "xticks_rotation": "vertical", "cmap": "Blues", "ax": left}
    ConfusionMatrixDisplay.from_predictions(y, predicted, labels=range(len(names)), display_labels=names, **style)
    confidence = probabilities.max(axis=1).clip(max=1)
    correct, stated = calibration_curve(predicted == y, confidence, pos_label=True, n_bins=10, strategy="quantile")
    _draw_calibration(right, stated, correct, "Probability of the predicted class", "Share of rows that have it")


def _draw_calibration(axes: Any, stated: np.ndarray, observed: np.ndarray, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], "--", color="grey", label="Ideal")
    axes.plot(stated, observed, "o-", label="Model")
    axes.set(title="Calibration", xlabel=x_label, ylabel=y_label)
    axes.legend()
