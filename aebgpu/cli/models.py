"""A model file together with the schema of the table that it was trained on."""

import argparse
from pathlib import Path
from typing import Any

import aebgpu
from aebgpu.cli.rows import Rows
from aebgpu.cli.schema import Schema
from aebgpu.cli.tables import open_table

_ANNOTATION = "table"


def save_model(model: Any, schema: Schema, path: Path) -> None:
    model.annotations_[_ANNOTATION] = schema.to_json()
    model.save(path)


def load_model_and_rows(options: argparse.Namespace, needs_targets: bool) -> tuple[Any, Schema, Rows]:
    """The model, its schema matched to the table, and the table's rows."""
    for path in (options.model, options.table):
        path.stat()  # a mistyped name is reported before the slow imports
    model = aebgpu.load(options.model, device=options.device)
    try:
        schema = Schema.from_json(model.annotations_[_ANNOTATION])
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{options.model} does not describe a table's columns. "
            "Train it with `aebgpu fit`, or use it from Python with aebgpu.load."
        ) from error
    table = open_table(options, [column.name for column in schema.features + schema.targets])
    schema = schema.matched(table, needs_targets)
    used = schema.features + schema.targets if needs_targets else schema.features
    return model, schema, Rows.read(table, [column.position for column in used if column.categories])
