"""Scores of a model on rows with known targets."""

from typing import Any

import numpy as np

Scores = dict[str, float]
_LABELS = {"rmse": "RMSE", "crps": "CRPS", "coverage": "Coverage of {:.4g}% intervals"}


def regression_scores(distribution: Any, y: np.ndarray, level: float = 0.9) -> list[Scores]:
    """One set of scores for each output. The log-likelihood is the mean over rows."""
    y = y.reshape(distribution.mean.shape)  # a model fitted to one column of a matrix predicts one
    lower, upper = distribution.interval(level)
    per_row = (distribution.mean - y) ** 2, distribution.log_prob(y), (lower <= y) & (y <= upper)
    means = (values.reshape(len(y), -1).mean(axis=0, dtype=np.float64).tolist() for values in per_row)
    return [
        {"rmse": squared_error**0.5, "log_likelihood": log_likelihood, "coverage": coverage}
        for squared_error, log_likelihood, coverage in zip(*means, strict=True)
    ]


def classification_scores(probabilities: np.ndarray, y: np.ndarray) -> Scores:
    """`y` holds column numbers. -1, a class that the model lacks, is an error that the log-loss cannot price."""
    of_truth = probabilities[y >= 0, y[y >= 0]].clip(np.finfo(probabilities.dtype).tiny)
    return {"accuracy": float(np.mean(probabilities.argmax(axis=1) == y)), "log_loss": float(-np.log(of_truth).mean())}


def leading_importances(model: Any) -> dict[str, float]:
    shares = zip(model.column_kinds_, model.feature_importances_, strict=True)
    return {name: share for name, share in sorted(shares, key=lambda each: -each[1])[:10] if share >= 0.005}


def print_scores(by_target: dict[str, Scores], rows: str, level: float = 0.9) -> None:
    for name, scores in by_target.items():
        print(f"Target {name!r} on {rows}:")
        for key, value in scores.items():
            label = _LABELS.get(key, key.replace("_", "-").capitalize()).format(100 * level)
            print(f"  {label:<28}{value:{'.1%' if key in ('coverage', 'accuracy') else '.5g'}}")
