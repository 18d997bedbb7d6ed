"""`aebgpu predict`: one prediction for each row of a table, in order."""

import argparse
import sys
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet

from aebgpu.cli.messages import count, note, reworded
from aebgpu.cli.models import load_model_and_rows
from aebgpu.cli.outputs import check_output
from aebgpu.cli.reading.files import COMPRESSORS
from aebgpu.cli.reading.notation import amount
from aebgpu.files import replacing


def run(options: argparse.Namespace) -> None:
    path = options.out
    suffix = path.suffix.lower() if path else ""
    check_output(path, options.model, options.table)
    if suffix in (".npy", ".npz", ".xlsx", ".xls", ".ods", ".json", ".zip", ".zst", ".tar"):
        raise ValueError(f"Cannot write {path} in that format. End its name in .csv, .tsv or .parquet.")
    model, X, names = load_model_and_rows(options)
    is_text = suffix not in (".parquet", ".pq")
    with reworded(X.index):
        columns = _classes(model, X, is_text) if hasattr(model, "classes_") else _numbers(model, X, names, options)
    if path is None:
        return _write_text(columns, sys.stdout.buffer, ",")
    with replacing(path) as draft, COMPRESSORS.get(suffix, lambda file, _: nullcontext(file))(draft, "wb") as file:
        if is_text:
            _write_text(columns, file, "\t" if ".tsv" in path.name.lower() else ",")
        else:
            pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return note(f"Wrote {count(len(X), 'row')} to {path}.")


def _classes(model: Any, X: pd.DataFrame, is_text: bool) -> dict[str, np.ndarray]:
    """In text, an apostrophe goes before each label that a spreadsheet would run as a formula."""
    probabilities = model.predict_proba(X)
    names = [*map(str, model.classes_)]
    inert = [f"'{name}" if name[1:] and name[0] in "=+-@" and not amount(name) else name for name in names]
    labels = (np.array(inert, object) if is_text else model.classes_)[probabilities.argmax(axis=1)]
    return {"label": labels} | {f"probability_{name}": probabilities[:, i] for i, name in enumerate(names)}


def _numbers(model: Any, X: pd.DataFrame, targets: list[str], options: argparse.Namespace) -> dict[str, np.ndarray]:
    distribution = model.predict_distribution(X)
    lower, upper = distribution.interval(options.level)
    summaries = {"mean": distribution.mean, "std": distribution.std, "lower": lower, "upper": upper}
    if len(targets) == 1:
        return {key: values.ravel() for key, values in summaries.items()}
    return {f"{key}_{name}": values[:, i] for i, name in enumerate(targets) for key, values in summaries.items()}


def _write_text(columns: dict[str, np.ndarray], file: Any, delimiter: str) -> None:
    """Arrow writes numbers ten times as fast as pandas, but quotes either all text or none."""
    header = pd.DataFrame(columns=[*columns]).to_csv(index=False, sep=delimiter, lineterminator="\n")
    file.write(header.encode())
    quoting = "needed" if '"' in header else "none"
    style = pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
    pyarrow.csv.write_csv(pyarrow.table(columns), file, style)
