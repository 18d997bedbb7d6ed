"""The picture of a model's quality: predicted against actual, and calibration."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from aebgpu.cli.schema import Schema
from aebgpu.files import replacing

_MOST_ROWS = 5_000
_MOST_TARGETS = 12
_MOST_NAMED_CLASSES = 30
_LEVELS = np.linspace(0.05, 0.95, 10)


def draw_report(model: Any, schema: Schema, X: np.ndarray, y: np.ndarray, path: Path) -> None:
    shown = np.random.default_rng(0).permutation(len(y))[:_MOST_ROWS]
    names = [column.name for column in schema.targets[:_MOST_TARGETS]]
    with matplotlib.rc_context({"text.parse_math": False}):  # a name with dollar signs is not a formula
        figure = Figure(figsize=(10, 4.5 * len(names)), layout="constrained")
        axes = figure.subplots(len(names), 2, squeeze=False)
        if schema.classes:
            _draw_classification(axes[0], model.predict_proba(X[shown]), y[shown], schema.classes)
        else:
            _draw_regression(axes, model.predict_distribution(X[shown]), y[shown], names)
        if len(shown) < len(y):
            figure.suptitle(f"{len(shown):,} of {len(y):,} rows, drawn at random")
        with replacing(path) as draft:
            figure.savefig(draft, format=path.suffix[1:] or "png", dpi=120)


def _draw_regression(axes: np.ndarray, distribution: Any, y: np.ndarray, names: list[str]) -> None:
    def by_target(values: np.ndarray) -> np.ndarray:
        return values.reshape(len(y), -1).T

    y = y.reshape(distribution.mean.shape)
    intervals = (distribution.interval(level) for level in _LEVELS)
    coverages = np.stack([by_target((lower <= y) & (y <= upper)).mean(axis=1) for lower, upper in intervals], axis=1)
    panels = zip(axes, names, by_target(y), by_target(distribution.mean), by_target(distribution.std), strict=False)
    for ((left, right), name, actual, mean, std), coverage in zip(panels, coverages, strict=False):
        left.errorbar(actual, mean, std, fmt=".", markersize=4, elinewidth=0.5, ecolor="#1f77b440")
        left.axline((mean[0], mean[0]), slope=1, color="grey", linestyle="--")
        left.set(title=f"Target {name}", xlabel="Actual", ylabel="Predicted, ± one standard deviation")
        _draw_calibration(right, _LEVELS, coverage, "Probability of the interval", "Share of rows inside it")


def _draw_classification(axes: np.ndarray, probabilities: np.ndarray, y: np.ndarray, classes: list[str]) -> None:
    left, right = axes
    predicted, codes = probabilities.argmax(axis=1), range(len(classes))
    image = left.imshow(confusion_matrix(y, predicted, labels=codes).T, cmap="Blues", origin="lower")
    left.figure.colorbar(image, label="Rows")
    left.set(title="Predicted against actual", xlabel="Actual", ylabel="Predicted")
    if len(classes) <= _MOST_NAMED_CLASSES:
        names = [label[:20] for label in classes]
        left.set_xticks(codes, names, rotation=45, horizontalalignment="right")
        left.set_yticks(codes, names)
    confidence = probabilities.max(axis=1).clip(max=1)
    correct, stated = calibration_curve(predicted == y, confidence, pos_label=True, n_bins=10, strategy="quantile")
    _draw_calibration(right, stated, correct, "Probability of the predicted class", "Share of rows that have it")


def _draw_calibration(axes: Axes, stated: np.ndarray, observed: np.ndarray, x_label: str, y_label: str) -> None:
    axes.plot([0, 1], [0, 1], "--", color="grey", label="Ideal")
    axes.plot(stated, observed, "o-", label="Model")
    axes.set(title="Calibration", xlabel=x_label, ylabel=y_label)
    axes.legend()
