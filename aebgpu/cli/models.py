"""A model file together with the schema of the table that it was trained on."""

import argparse
from pathlib import Path
from typing import Any

import aebgpu
from aebgpu.cli.messages import count, note
from aebgpu.cli.notation import category, tidy
from aebgpu.cli.rows import Rows
from aebgpu.cli.schema import Column, Schema
from aebgpu.cli.tables import Table, open_table

_ANNOTATION = "table"


def save_model(model: Any, schema: Schema, path: Path) -> None:
    model.annotations_[_ANNOTATION] = schema.to_json()
    model.save(path)


def load_model_and_rows(options: argparse.Namespace, needs_targets: bool) -> tuple[Any, Schema, Rows]:
    """The model, its schema matched to the table, and the table's rows."""
    for path in (options.model, options.table):
        path.stat()  # a mistyped name is reported before the slow imports
    model = aebgpu.load(options.model, device=options.device)
    names = [*map(tidy, getattr(model, "feature_names_in_", ()))]
    if names:
        del model.feature_names_in_  # they are matched here, and the model gets an array
    if _ANNOTATION not in model.annotations_:
        table = open_table(options, names + options.target + options.drop)
        schema = _python_schema(model, names, table, options, needs_targets)
    elif options.target or options.drop:
        raise ValueError(f"{options.model} knows its columns. --target and --drop are for a model saved from Python.")
    else:
        schema = Schema.from_json(model.annotations_[_ANNOTATION])
        table = open_table(options, [column.name for column in schema.features + schema.targets])
        schema = schema.matched(table, needs_targets)
    used = schema.features + schema.targets if needs_targets else schema.features
    return model, schema, Rows.read(table, [column.position for column in used if column.categories])


def _python_schema(
    model: Any, names: list[str], table: Table, options: argparse.Namespace, needs_targets: bool
) -> Schema:
    """A model saved from Python takes numbers, and does not know what its targets were called."""
    classes = [category(str(label)) for label in model.classes_] if hasattr(model, "classes_") else None
    n_targets = 1 if classes else model.posterior_.shape.targets
    given = table.select(options.target)
    if len(given) != n_targets and (given or needs_targets):
        raise ValueError(f"{options.model} was saved from Python. Pass its {count(n_targets, 'target')} to --target.")
    targets = [Column(table.names[position], position, categories=classes) for position in given]

    if names and table.has_header:
        positions = [table.position(name, reserved=names) for name in names]
    else:
        positions = sorted(set(range(len(table.names))).difference(given, table.select(options.drop)))
        if len(positions) != model.n_features_in_:
            raise ValueError(
                f"{options.model} takes {count(model.n_features_in_, 'column')} by order, and {table.path} offers "
                f"{len(positions):,}. Leave the others out with --target and --drop."
            )
        if names or table.has_header:
            note(f"Only one of {table.path} and the model names its columns, so they are matched by order.")
    means = model.posterior_.seen.x_mean.tolist()
    features = [Column(table.names[position], position, mean) for position, mean in zip(positions, means, strict=True)]
    unnamed = [Column(str(i), -1, categories=classes) for i in range(n_targets)]
    return Schema(features, targets or unnamed, len(table.names), table.has_header)
