"""`aebgpu evaluate`: score a model on a table that has the targets."""

import argparse
import json
from typing import Any

import numpy as np
import pandas as pd

from aebgpu.cli.messages import count, listed, note, place, quoted, reworded
from aebgpu.cli.metrics import classification_scores, print_scores, regression_scores
from aebgpu.cli.models import load_model_and_rows
from aebgpu.cli.outputs import check_output
from aebgpu.pbp.inputs.categories import spelling
from aebgpu.pbp.likelihoods.placeholders import find_placeholders


def run(options: argparse.Namespace) -> None:
    check_output(options.plot, options.model, options.table)
    model, frame, targets = load_model_and_rows(options)
    rows, scores = score(model, with_targets(frame, targets), targets, options.level, options.plot)
    if options.json:
        level = {} if hasattr(model, "classes_") else {"level": options.level}
        print(json.dumps({"rows": rows, **level, **(scores[targets[0]] if len(scores) == 1 else {"targets": scores})}))
    else:
        print_scores(scores, count(rows, "row"), options.level)


def with_targets(frame: pd.DataFrame, targets: list[str]) -> pd.DataFrame:
    lacks = frame[targets].isna().any(axis=1)
    if lacks.all():
        raise ValueError(f"no row has a target, from {place(frame.index, 0)} on.")
    if lacks.any():
        note(f"Left out {count(lacks.sum(), 'row')} without a target, first {place(frame.index, lacks.argmax())}.")
    return frame[~lacks] if lacks.any() else frame


def score(model: Any, frame: pd.DataFrame, targets: list[str], level: float, plot: Any) -> tuple[int, dict]:
    """The number of rows that count, and each target's scores. Placeholders such as −9999 do not count."""
    X = frame.drop(columns=targets)
    if hasattr(model, "classes_"):
        y = _class_codes(frame[targets[0]], [*map(spelling, model.classes_)])
        with reworded(X.index):
            scores = [classification_scores(model.predict_proba(X), y)]
    else:
        seen = model.model_.likelihood.seen
        ranges = zip(frame[targets].to_numpy(float).T, seen.low.tolist(), seen.high.tolist(), strict=True)
        with reworded(X.index):
            counts = ~np.any([find_placeholders(column, False, (low, high)) for column, low, high in ranges], axis=0)
        X = X[counts]
        y = frame[targets].to_numpy(float)[counts]
        with reworded(X.index):
            distribution = model.predict_distribution(X)
            scores = regression_scores(distribution, y, level)
        crps = distribution.crps(y).reshape(y.shape).mean(axis=0).tolist()
        scores = [each | {"crps": value} for each, value in zip(scores, crps, strict=True)]
    if plot:
        from aebgpu.cli.plots import draw_report

        draw_report(model, X, y, targets, plot)
    return len(y), dict(zip(targets, scores, strict=True))


def _class_codes(labels: pd.Series, classes: list[str]) -> np.ndarray:
    """Each label's place among the `classes`, in another letter case if need be, or -1."""
    places = {name.casefold(): at for at, name in enumerate(classes)} | {name: at for at, name in enumerate(classes)}
    codes, distinct = pd.factorize(labels)
    y = np.array([places.get(name, places.get(name.casefold(), -1)) for name in map(spelling, distinct)])[codes]
    if (is_new := y < 0).any():
        first = f"{place(labels.index, is_new.argmax())}: {quoted(spelling(labels[is_new].iloc[0]))}"
        problem = f"{first} is not among the model's classes, {listed([*map(quoted, classes)])}"
        if is_new.all():
            raise ValueError(f"{problem}, nor is any other label.")
        note(f"{problem}. Such rows ({is_new.sum():,}) count as errors and are left out of the log-loss.")
    return y
