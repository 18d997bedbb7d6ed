"""`aebgpu fit`: train a model on a table."""

import argparse
import time
from typing import Any

import numpy as np

import aebgpu
from aebgpu.cli.evaluate import encode_test_rows, print_scores, score
from aebgpu.cli.messages import count, listed, note, quoted
from aebgpu.cli.models import save_model
from aebgpu.cli.outputs import check_output
from aebgpu.cli.rows import Rows
from aebgpu.cli.schema import Schema
from aebgpu.cli.tables import open_table

Examples = tuple[np.ndarray, np.ndarray]


def run(options: argparse.Namespace) -> None:
    check_output(options.out, options.table)
    schema, training, held_out = read_examples(options)
    model = _estimator(schema, options)
    start = time.perf_counter()
    model.fit(*training)
    seconds = time.perf_counter() - start
    save_model(model, schema, options.out)
    print(f"Trained on {count(len(training[1]), 'row')} in {seconds:.1f} s on {model.device_}. Wrote {options.out}.")
    if held_out:
        print_scores(score(model, schema, *held_out), count(len(held_out[1]), "held-out row"))


def read_examples(options: argparse.Namespace) -> tuple[Schema, Examples, Examples | None]:
    """The schema, the training rows and the held-out rows. The table itself is freed before training."""
    table = open_table(options, options.target + options.drop + options.text)
    targets, dropped, as_text = (table.select(names) for names in (options.target, options.drop, options.text))
    if both := set(targets) & set(dropped):
        raise ValueError(f"Column {quoted(table.names[min(both)])} is given to both --target and --drop.")
    rows = Rows.read(table, as_text + targets if options.task == "classification" else as_text)
    header = "with" if table.has_header else "without"
    print(f"Read {count(len(rows), 'row')} and {count(len(table.names), 'column')}, {header} a header.", flush=True)

    training, held_out = _split(rows.with_targets(targets), options)
    features = [position for position in range(len(table.names)) if position not in targets + dropped]
    schema = Schema.learn(training, features, targets, as_text, options.task)
    print(_describe(schema), flush=True)
    examples = schema.inputs(training), schema.outputs(training)
    return schema, examples, encode_test_rows(schema, held_out) if len(held_out) else None


def _split(rows: Rows, options: argparse.Namespace) -> tuple[Rows, Rows]:
    is_held_out = np.zeros(len(rows), bool)
    if options.train_rows:
        is_held_out = rows.index >= options.train_rows
    elif options.holdout:
        n_held_out = max(round(options.holdout * len(rows)), 1)
        is_held_out = np.random.default_rng(options.seed).permutation(len(rows)) < n_held_out
    if is_held_out.all():
        raise ValueError(f"{rows.table.path} has no row left to train on. Hold out fewer.")
    if options.train_rows and not is_held_out.any():
        note(f"No row is held out: {rows.table.path} has none with a target after the first {options.train_rows:,}.")
    return rows[~is_held_out], rows[is_held_out]


def _describe(schema: Schema) -> str:
    task = f"classification, {len(schema.classes):,} classes" if schema.classes else "regression"
    kinds = {
        f"Target ({task})": [quoted(column.name) for column in schema.targets],
        "Numbers": [quoted(column.name) for column in schema.features if not column.categories],
        "Text, one-hot encoded": [f"{quoted(c.name)} ({c.width:,} values)" for c in schema.features if c.categories],
    }
    return "\n".join(f"  {kind}: {listed(names)}" for kind, names in kinds.items() if names)


def _estimator(schema: Schema, options: argparse.Namespace) -> Any:
    if schema.classes and options.paper:
        raise ValueError("--paper is for regression only, and the target holds classes.")
    settings = {
        "hidden_layer_sizes": options.hidden and tuple(options.hidden),
        "n_epochs": options.epochs,
        "n_estimators": options.members,
        "device": options.device,
        "random_state": options.seed,
        "verbose": not options.quiet,
    }
    regressor = aebgpu.PBPRegressor.paper if options.paper else aebgpu.PBPRegressor
    make = aebgpu.PBPClassifier if schema.classes else regressor
    return make(**{name: value for name, value in settings.items() if value is not None})
