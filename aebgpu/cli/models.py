"""A model file, and the columns of a new table that it needs."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

import aebgpu
from aebgpu.cli.messages import count, listed, note, quoted
from aebgpu.cli.reading.columns import read_columns
from aebgpu.cli.reading.files import open_table
from aebgpu.cli.reading.notation import MISSING
from aebgpu.cli.reading.table import Form, Table

ANNOTATION = "command_line"


def load_model_and_rows(options: argparse.Namespace) -> tuple[Any, pd.DataFrame, list[str]]:
    """The model, its columns with the targets that `evaluate` needs, and the targets' names."""
    model = aebgpu.load(options.model, device=options.device)
    columns = model.model_.columns
    categories = [column for column in columns.used if column.kind == "category"]
    form = _form_of(model, categories)
    kinds = {} if columns.named else dict.fromkeys(columns.names, "category" if columns.typed else "number")
    kinds |= {column.name: column.kind for column in columns.used}
    needs_targets = options.command == "evaluate"
    wanted = [*kinds, *form.targets] if needs_targets and not options.target else [*kinds]
    references = [text for text in options.target + options.drop if not text.isdecimal()]
    table = open_table(options, (wanted if form.has_header else []) + references, form.has_header)

    given = table.select(options.target)
    n_targets = 1 if hasattr(model, "classes_") else model.model_.likelihood.located
    if len(given or form.targets) != n_targets and (given or needs_targets):
        raise ValueError(f"{options.model} predicts {count(n_targets, 'column')}. Pass as many to --target.")
    targets = form.targets or [*given] or [*map(str, range(n_targets))]
    positions = _positions(table, form, wanted, others=given | table.select(options.drop))
    if needs_targets:
        positions |= dict(zip(targets, given.values(), strict=False))
        are_numbers = pd.Series(getattr(model, "classes_", []), dtype=str).str.match(r"-?(0|[1-9]\d*)(\.\d+)?$").all()
        kinds |= dict.fromkeys(targets, "number" if are_numbers else "category")
    frame = read_columns(table, positions, kinds, form, options)
    for column in categories:
        values = np.asarray(frame[column.name].dropna().unique(), object)
        if unseen := [*map(quoted, values[column.read(values) < 0])]:
            note(f"Not seen in training, so less certain, in {quoted(column.name)}: {listed(unseen)}.")
    return model, frame, targets


def _form_of(model: Any, categories: list[Any]) -> Form:
    if ANNOTATION in model.annotations_:
        return Form(**model.annotations_[ANNOTATION])
    if isinstance(old := model.annotations_.get("table"), dict) and "n_columns" in old:  # as 0.1.0 wrote it
        names = {column["position"]: column["name"] for column in old["features"] + old["targets"]}
        targets = [column["name"] for column in old["targets"]]
        return Form([names.get(position, "") for position in range(old["n_columns"])], targets, old["has_header"])
    marks = np.array([*MISSING], object)  # a model from Python may know some of them as labels
    known = [mark for column in categories for mark in marks[column.read(marks) >= 0]]
    known += MISSING.intersection(getattr(model, "classes_", ()))
    return Form(model.model_.columns.names, has_header=model.model_.columns.named or None, not_missing=known)


def _positions(table: Table, form: Form, wanted: list[str], others: dict[str, int]) -> dict[str, int]:
    if form.has_header and table.has_header:
        reserved = set(form.names)
        return {name: table.position(name, reserved) for name in wanted}
    offered = [position for position, name in enumerate(table.names) if name not in others]
    is_whole = len(offered) == len(form.names) or set(wanted) & set(form.targets)
    names = [name for name in form.names if is_whole or name not in form.targets]
    if len(offered) != len(names):
        problem = f"takes {count(len(names), 'column')} by order, and {table.path} offers {len(offered):,}"
        raise ValueError(f"the model {problem}. Leave any others out with --target and --drop.")
    if form.has_header or table.has_header:
        note(f"Only one of {table.path} and the model names its columns, so they are matched by order.")
    positions = dict(zip(names, offered, strict=True))
    return {name: positions[name] for name in wanted}
