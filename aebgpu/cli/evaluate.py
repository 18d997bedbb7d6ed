"""`aebgpu evaluate`: score a model on a table that has the targets."""

import argparse
import json
from typing import Any

import numpy as np

from aebgpu.cli.messages import count, note, quoted
from aebgpu.cli.metrics import Scores, classification_scores, format_scores, regression_scores
from aebgpu.cli.models import load_model_and_rows
from aebgpu.cli.outputs import check_output
from aebgpu.cli.rows import Rows
from aebgpu.cli.schema import Schema


def run(options: argparse.Namespace) -> None:
    check_output(options.plot, options.model, options.table)
    model, schema, rows = load_model_and_rows(options, needs_targets=True)
    X, y = encode_test_rows(schema, rows.with_targets([column.position for column in schema.targets]))
    scores = score(model, schema, X, y, options.level)
    if options.plot:
        from aebgpu.cli.plots import draw_report

        draw_report(model, schema, X, y, options.plot)
    if options.json:
        level = {} if schema.classes else {"level": options.level}
        body = next(iter(scores.values())) if len(scores) == 1 else {"targets": scores}
        print(json.dumps({"rows": len(y), **level, **body}))
    else:
        print_scores(scores, count(len(y), "row"), options.level)


def encode_test_rows(schema: Schema, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    y = schema.outputs(rows)
    if schema.classes and (is_new := y < 0).any():
        row, position = int(is_new.argmax()), schema.targets[0].position
        problem = f"{rows.place(row, position)}: the class {quoted(rows.texts(position)[row])} was not seen in training"
        if is_new.all():
            raise ValueError(f"{problem}, nor was any other row's.")
        note(f"{problem}. Such rows ({is_new.sum():,}) count as errors and are left out of the log-loss.")
    return schema.inputs(rows), y


def score(model: Any, schema: Schema, X: np.ndarray, y: np.ndarray, level: float = 0.9) -> dict[str, Scores]:
    if schema.classes:
        scores = [classification_scores(model.predict_proba(X), y)]
    else:
        scores = regression_scores(model.predict_distribution(X), y, level)
    return {column.name: result for column, result in zip(schema.targets, scores, strict=True)}


def print_scores(scores: dict[str, Scores], rows: str, level: float = 0.9) -> None:
    for name, result in scores.items():
        print(f"Target {quoted(name)} on {rows}:", format_scores(result, level), sep="\n")
