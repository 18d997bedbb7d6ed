"""`aebgpu predict`: one prediction for each row of a table, in order."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from aebgpu.cli.messages import count, note
from aebgpu.cli.models import load_model_and_rows
from aebgpu.cli.outputs import check_output, write_table


def run(options: argparse.Namespace) -> None:
    check_output(options.out, options.model, options.table)
    model, schema, rows = load_model_and_rows(options, needs_targets=False)
    X = schema.inputs(rows)
    if schema.classes:
        columns = _class_columns(model.predict_proba(X), schema.classes)
    else:
        names = [column.name for column in schema.targets]
        columns = _number_columns(model.predict_distribution(X), names, options.level)
    write_table(pd.DataFrame(columns), options.out)
    if options.out:
        note(f"Wrote {count(len(X), 'row')} to {options.out}.")


def _class_columns(probabilities: np.ndarray, classes: list[str]) -> dict[str, np.ndarray]:
    labels = np.array(classes, dtype=object)[probabilities.argmax(axis=1)]
    return {"label": labels} | {f"probability_{label}": probabilities[:, i] for i, label in enumerate(classes)}


def _number_columns(distribution: Any, targets: list[str], level: float) -> dict[str, np.ndarray]:
    lower, upper = distribution.interval(level)
    summaries = {"mean": distribution.mean, "std": distribution.std, "lower": lower, "upper": upper}
    if len(targets) == 1:
        return {key: values.ravel() for key, values in summaries.items()}
    return {f"{key}_{name}": values[:, i] for i, name in enumerate(targets) for key, values in summaries.items()}
