"""How a table's columns become a model's inputs and targets. It is stored in the model file as plain JSON."""

import dataclasses
from typing import Any, Self

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from aebgpu.cli.limits import check_limit
from aebgpu.cli.messages import count, listed, note, quoted
from aebgpu.cli.notation import has_unit, is_code, is_date
from aebgpu.cli.rows import Rows
from aebgpu.cli.tables import Table


@dataclasses.dataclass(frozen=True)
class Column:
    name: str
    position: int
    mean: float | None = None
    """What stands in for a missing number."""
    categories: list[str] | None = None
    """The values of a text column. "" is the missing value, which is a category of its own."""

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


@dataclasses.dataclass(frozen=True)
class Schema:
    features: list[Column]
    targets: list[Column]
    n_columns: int
    has_header: bool

    @classmethod
    def learn(cls, rows: Rows, features: list[int], targets: list[int], as_text: list[int], task: str | None) -> Self:
        learned = [_learn_feature(rows, position, position in as_text) for position in features]
        schema = cls(
            [column for column in learned if column],
            [_learn_target(rows, position, "classification" if position in as_text else task) for position in targets],
            len(rows.table.names),
            rows.table.has_header,
        )
        if not schema.features:
            raise ValueError(f"{rows.table.path} has no column left to predict from. If it has more, pass --delimiter.")
        if len(targets) > 1 and (labels := [column for column in schema.targets if column.categories]):
            raise ValueError(f"Several targets must all be numbers, but {quoted(labels[0].name)} holds classes.")
        return schema

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        features, targets = ([Column(**column) for column in stored[part]] for part in ("features", "targets"))
        return cls(features, targets, stored["n_columns"], stored["has_header"])

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def classes(self) -> list[str] | None:
        """A classifier is trained on positions in this list."""
        return self.targets[0].categories

    def matched(self, table: Table, needs_targets: bool) -> Self:
        """This schema with the positions that its columns have in another table."""
        wanted = self.features + self.targets if needs_targets else self.features
        if self.has_header and table.has_header:
            names = {column.name for column in self.features + self.targets}
            positions = [table.position(column.name, reserved=names) for column in wanted]
        else:
            positions = self._positions_by_order(table, wanted, needs_targets)
        moved = [dataclasses.replace(column, position=at) for column, at in zip(wanted, positions, strict=True)]
        n_features = len(self.features)
        return dataclasses.replace(self, features=moved[:n_features], targets=moved[n_features:] or self.targets)

    def inputs(self, rows: Rows) -> np.ndarray:
        widths = [column.width for column in self.features]
        cure = "Use fewer rows, or --drop text columns with many categories."
        check_limit(f"{rows.table.path}, once encoded,", len(rows) * sum(widths), "values", cure)
        X = np.empty((len(rows), sum(widths)), order="F")
        for column, end in zip(self.features, np.cumsum(widths), strict=True):
            X[:, end - column.width : end] = (_impute if column.categories is None else _one_hot)(rows, column)
        return X

    def outputs(self, rows: Rows) -> np.ndarray:
        if self.classes is None:
            y = np.column_stack([rows.numbers(column.position) for column in self.targets])
            return y[:, 0] if len(self.targets) == 1 else y
        codes = {label: code for code, label in enumerate(self.classes)}
        return np.array([codes.get(label, -1) for label in rows.texts(self.targets[0].position)])  # -1: a new class

    def _positions_by_order(self, table: Table, wanted: list[Column], needs_targets: bool) -> list[int]:
        widths = [self.n_columns] if needs_targets else [self.n_columns, self.n_columns - len(self.targets)]
        if len(table.names) not in widths:
            raise ValueError(
                f"{table.path} has {count(len(table.names), 'column')}. Without names in both files, columns are "
                f"matched by order, so it needs the training file's {self.n_columns}"
                + ("." if needs_targets else f", or {widths[1]} without the target.")
            )
        if self.has_header or table.has_header:
            note(f"Only one of {table.path} and the training file has a header, so columns are matched by order.")
        absent = self.targets if len(table.names) < self.n_columns else []
        return [column.position - sum(target.position < column.position for target in absent) for column in wanted]


def _learn_feature(rows: Rows, position: int, is_text: bool) -> Column | None:
    name = rows.table.names[position]
    if not is_text and rows.is_numeric(position):
        numbers = rows.numbers(position, " Or pass the column to --text or --drop.")
        if name == "Unnamed: 0" and len(np.unique(numbers)) == len(numbers) and not (numbers % 1).any():
            note("Left out the first column as row numbers. To keep it, give it a name.")  # pandas and R write them
            return None
        _note_codes(rows, position, "--text")
        return Column(name, position, mean=float(np.nanmean(numbers)))
    texts = rows.texts(position)
    values = texts[texts != ""]
    if not len(values):
        note(f"Left out {quoted(name)}, which is empty.")
        return None
    _note_dates(name, values)
    if not is_text and _is_identifier(rows, position, values):
        note(f"Left out {quoted(name)} as an identifier: over half of its values are distinct. --text keeps it.")
        return None
    categories = sorted(set(texts))
    check_limit(f"{rows.table.path}, column {quoted(name)}", len(categories), "categories", "Pass it to --drop.")
    return Column(name, position, categories=categories)


def _learn_target(rows: Rows, position: int, task: str | None) -> Column:
    name = rows.table.names[position]
    if task == "regression" or (task is None and rows.is_numeric(position)):
        rows.numbers(position, " Or, if the target holds classes, pass --task classification.")
        _note_codes(rows, position, "--task classification")
        return Column(name, position)
    labels = rows.texts(position)
    _note_dates(name, labels)
    subject = f"{rows.table.path}, column {quoted(name)}"
    if task is None and _is_identifier(rows, position, labels):
        raise ValueError(
            f"{subject} holds text such as {quoted(labels[0])}, over half of it distinct. "
            "If these really are classes, pass --task classification."
        )
    classes = sorted(set(labels))
    check_limit(subject, len(classes), "classes", "Merge the rare ones.")
    if len(classes) == 1:
        raise ValueError(f"{subject} has only the class {quoted(classes[0])}. Classification needs two or more.")
    return Column(name, position, categories=classes)


def _is_identifier(rows: Rows, position: int, values: np.ndarray) -> bool:
    """Whether over half of the values are distinct. Measurements with a unit are too, and must not pass as that."""
    distinct = set(values)
    if 2 * len(distinct) <= len(values):
        return False
    if 2 * sum(map(has_unit, distinct)) > len(distinct):
        row, text = next((row, text) for row, text in enumerate(rows.texts(position)) if has_unit(text))
        raise ValueError(
            f"{rows.place(row, position)}: {quoted(text)} is a number with a unit. "
            "Remove the units, or pass the column to --text or --drop."
        )
    return True


def _note_codes(rows: Rows, position: int, option: str) -> None:
    if code := next(filter(is_code, rows.spellings(position)), None):
        name = quoted(rows.table.names[position])
        note(f"Read {name} as numbers, though it holds {quoted(code)}. If these are codes, use {option}.")


def _note_dates(name: str, values: np.ndarray) -> None:
    if all(map(is_date, values)):
        note(
            f"{quoted(name)} holds dates or times, such as {quoted(values[0])}, which count as text without an order. "
            "To learn a trend, convert them to numbers."
        )


def _impute(rows: Rows, column: Column) -> np.ndarray:
    numbers = rows.numbers(column.position)[:, None]
    if not (n_missing := np.isnan(numbers).sum()):
        return numbers
    note(f"Filled {count(n_missing, 'missing value')} of {quoted(column.name)} with the mean, {column.mean:.6g}.")
    return SimpleImputer().fit([[column.mean]]).transform(numbers)


def _one_hot(rows: Rows, column: Column) -> np.ndarray:
    texts = rows.texts(column.position)
    if n_missing := (texts == "").sum():
        note(f"Treated {count(n_missing, 'missing value')} of {quoted(column.name)} as a category.")
    if unseen := sorted(set(texts).difference(column.categories or ())):
        names = listed([quoted(text) if text else "missing" for text in unseen])
        note(f"Not seen in training, so predicted without {quoted(column.name)}: {names}.")
    encoder = OneHotEncoder(categories=[column.categories], handle_unknown="ignore", sparse_output=False, dtype=bool)
    return encoder.fit_transform(texts[:, None])
