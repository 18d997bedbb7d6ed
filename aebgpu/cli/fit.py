"""`aebgpu fit`: train a model on a table."""

import argparse
import time
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

import aebgpu
from aebgpu.cli.evaluate import score, with_targets
from aebgpu.cli.messages import count, listed, note, quoted, reworded
from aebgpu.cli.metrics import leading_importances, print_scores
from aebgpu.cli.models import ANNOTATION
from aebgpu.cli.outputs import check_output, is_model
from aebgpu.cli.reading.columns import read_columns
from aebgpu.cli.reading.files import open_table
from aebgpu.cli.reading.table import Form
from aebgpu.pbp.inputs.categories import spelling
from aebgpu.pbp.training import data, folds


def run(options: argparse.Namespace) -> None:
    check_output(options.out, options.table, replaces=is_model)
    frame, form, group = read_training_table(options)
    last_trained = frame.index[: options.train_rows][-1]
    frame = with_targets(frame, form.targets)
    labels = _class_labels(frame[form.targets], options)
    with reworded(frame.index):
        groups = folds.units_of_groups(frame.pop(group), len(frame)) if group else None
    is_held_out = _drawn(frame, form.targets, groups, options) if options.holdout else frame.index > last_trained
    if is_held_out.all():
        raise ValueError(f"{options.table} has no row left to train on. Hold out fewer, or give more groups.")
    if options.train_rows and not is_held_out.any():
        note(f"No row is held out: {options.table} has none with a target after the first {options.train_rows:,}.")
    held_out = frame[is_held_out]
    frame = frame[~is_held_out] if len(held_out) else frame

    model = _estimator(labels is not None, options)
    y = frame[form.targets].squeeze(axis=1) if labels is None else labels[~is_held_out]
    frame = frame.drop(columns=form.targets)
    start = time.perf_counter()
    with reworded(frame.index):
        model.fit(frame, y, groups=None if groups is None else groups[~is_held_out])
    seconds = time.perf_counter() - start
    rows, scores = score(model, held_out, form.targets, 0.9, None) if len(held_out) else (0, {})
    model.annotations_[ANNOTATION] = vars(form)
    model.save(options.out)
    _describe(model, form.targets)
    print(f"Trained on {count(len(y), 'row')} in {seconds:.1f} s on {model.device_}. Wrote {options.out}.")
    print_scores(scores, count(rows, "held-out row"))


def read_training_table(options: argparse.Namespace) -> tuple[pd.DataFrame, Form, str | None]:
    """The typed columns that are not dropped, the file's form, and the name of the column of groups."""
    references = options.target, options.drop, options.groups, options.text, options.numbers
    table = open_table(options, [text for texts in references for text in texts if not text.isdecimal()])
    targets, dropped, groups, as_text, as_numbers = map(table.select, references)
    if both := targets.keys() & (dropped | groups):
        raise ValueError(f"column {quoted(min(both))} is given to both --target and --drop or --groups.")
    positions = {name: at for at, name in enumerate(table.names) if name not in dropped} | groups
    if len(positions) == len(targets | groups):
        raise ValueError(f"{table.path} has no column left to predict from. If it has more, pass --delimiter.")
    kinds = dict.fromkeys(as_text | groups, "category") | dict.fromkeys(as_numbers, "number")
    if options.task:
        kinds |= dict.fromkeys(targets, "category" if options.task == "classification" else "number")
    form = Form(targets=[*targets], has_header=table.has_header)
    frame = read_columns(table, positions, kinds, form, options)
    form.names = table.names
    for name, column in frame.items():  # only integers are taken for identifiers, and exports write 1 as 1.0
        is_whole = column.dtype == float and np.array_equal(column, column.to_numpy().round().clip(-1e15, 1e15))
        if is_whole or name in as_numbers:
            frame[name] = column.astype(float if name in as_numbers else int)
    header = "with" if table.has_header else "without"
    print(f"Read {count(len(frame), 'row')} and {count(len(table.names), 'column')}, {header} a header.", flush=True)
    return frame, form, next(iter(groups), None)


def _class_labels(y: pd.DataFrame, options: argparse.Namespace) -> pd.Series | None:
    """None for a regression. The labels are integers or Booleans where those keep their spelling."""
    others = [name for name, column in y.items() if column.dtype.kind not in "iuf"]
    column = y[others[0]] if others else y.iloc[:, 0]
    must_be_numbers = y.shape[1] > 1 or options.paper or options.task not in (None, "classification")
    if must_be_numbers and others and pd.api.types.infer_dtype(column) != "boolean":
        raise ValueError(f"{quoted(column.name)} holds classes, but several targets or --paper take only numbers.")
    if must_be_numbers or (not others and column.nunique() != 2):
        return None
    labels = column.astype(object).map({value: spelling(value) for value in column.unique()})
    distinct = labels.drop_duplicates()
    if column.dtype != "category" and (column.dtype.kind in "mM" or len(distinct) > max(len(labels) / 2, 2)):
        problem = f"the target {quoted(column.name)} holds no numbers, but values such as {quoted(distinct.iloc[0])}"
        raise ValueError(f"{problem}. If these really are classes, pass --task classification.")
    if distinct.str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all():
        return labels.astype(np.int64)
    return labels == "True" if set(distinct) == {"True", "False"} else labels


def _drawn(frame: pd.DataFrame, targets: list[str], units: Any, options: argparse.Namespace) -> np.ndarray:
    """Whether each row is held out. Groups, or else copies of a row, stay together as in the estimator's folds."""
    if units is None:
        x, y = (pd.util.hash_pandas_object(part, index=False) for part in (frame.drop(columns=targets), frame[targets]))
        units = folds.units_of_copies(data.Data(x.to_numpy(float)[:, None], y.to_numpy(float)[:, None], None))
    codes = np.arange(len(frame)) if units is None else pd.factorize(units)[0]
    turns = np.random.default_rng(options.seed).permutation(codes.max() + 1)[codes]
    return turns <= np.sort(turns)[max(round(options.holdout * len(frame)), 1) - 1]


def _estimator(has_classes: bool, options: argparse.Namespace) -> Any:
    sizes = {"hidden_layer_sizes": tuple(options.hidden or ()), "n_estimators": options.members}
    target = None if options.task in ("regression", "classification") else options.task
    settings = sizes | {"n_epochs": options.epochs, "target": target}
    regressor = aebgpu.PBPRegressor.paper if options.paper else aebgpu.PBPRegressor
    make = aebgpu.PBPClassifier if has_classes else regressor
    given = {name: value for name, value in settings.items() if value}
    return make(device=options.device, random_state=options.seed, verbose=not options.quiet, **given)


def _describe(model: Any, targets: list[str]) -> None:
    classes = [quoted(str(label)) for label in getattr(model, "classes_", ())]
    task = f"classification, {len(classes):,} classes: {listed(classes)}" if classes else "regression"
    lines = defaultdict(list, {f"Target ({task})": [*map(quoted, targets)]})
    for column in model.model_.columns.typed:
        size = f" ({len(column.names):,} values)" if column.kind == "category" else ""
        lines[column.kind.capitalize()].append(quoted(column.name) + size)
    lines["Most important"] = [f"{quoted(name)} {share:.0%}" for name, share in leading_importances(model).items()]
    print(*(f"  {title}: {listed(items)}" for title, items in lines.items()), sep="\n")
