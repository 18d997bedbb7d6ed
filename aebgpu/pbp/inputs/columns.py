"""The caller's columns, and the features that they give: each column's own number, then those derived from it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import Table
from aebgpu.pbp.inputs.categories import Category
from aebgpu.pbp.inputs.frames import Frame, is_frame, stacked
from aebgpu.pbp.inputs.kinds import Column, LeftOut, Number
from aebgpu.pbp.inputs.survey import Gather, Reader, agree

_FLAGS_IN_ALL = 2048  # shared among the columns of categories
_FEWEST_FLAGS = 8


class Learnt(NamedTuple):
    columns: "Columns"
    table: Table
    tallied: list[int]
    """The categories, by their place among the used columns, that still need their tallies."""


@dataclass(frozen=True, eq=False)
class Columns:
    count: int
    named: bool
    typed: tuple[Column, ...] = ()
    """One for each column, or none if they are unnamed numbers."""

    @classmethod
    def learn(
        cls, source: Frame | Table, kept: np.ndarray | slice, target: np.ndarray, growing: bool, gather: Gather
    ) -> Learnt:
        """From the `kept` rows, which have the values `target`. `growing` is for a stream that has barely begun."""
        count = source.shape[1]
        if not isinstance(source, Frame):
            return Learnt(cls(count, named=False), source, [])
        names = source.names or [f"x{position}" for position in range(count)]
        readers = list[Reader]()

        def survey() -> list[Any]:
            readers.extend(Reader(source, position, name, kept, target) for position, name in enumerate(names))
            return [reader.survey for reader in readers]

        surveys = [list(each) for each in zip(*gather(survey), strict=True)]
        categories = sum(any(each.kind is Category for each in column) for column in surveys)
        most_flags = max(_FLAGS_IN_ALL // max(categories, 1), _FEWEST_FLAGS)
        agreed = [agree(name, column, most_flags, growing) for name, column in zip(names, surveys, strict=True)]
        used = [
            (reader, *each) for reader, each in zip(readers, agreed, strict=True) if not isinstance(each[0], LeftOut)
        ]
        if not used:
            raise ValueError(f"X has no column to predict from. {names[0]!r} is {agreed[0][0].description}.")
        columns = cls(count, source.names is not None, tuple(column for column, _ in agreed))
        table = stacked([reader.read(column) for reader, column, _ in used])
        return Learnt(columns, table, [place for place, (*_, is_tallied) in enumerate(used) if is_tallied])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.typed] or [f"x{position}" for position in range(self.count)]

    @cached_property
    def used(self) -> tuple[Column, ...]:
        return tuple(column for column in self.typed if not isinstance(column, LeftOut))

    @cached_property
    def all_numbers(self) -> bool:
        return all(isinstance(column, Number) for column in self.used)

    @cached_property
    def levels(self) -> list[range]:
        """For each feature, the values that get a flag."""
        own = [column.levels[0] for column in self.used] or [range(0)] * self.count
        return own + [levels for column in self.used for levels in column.levels[1:]]

    @property
    def origins(self) -> list[int]:
        """For each feature, the position of its column."""
        derived = (position for position in self._positions for _ in self.typed[position].levels[1:])
        return [*self._positions, *derived] if self.typed else self._positions

    def source(self, X: Any) -> Frame | Table:
        """`X` in a form that `read` takes. An array serves only if the model's columns were numbers."""
        if is_frame(X):
            return Frame(X)
        if self.all_numbers or isinstance(X, Tensor) or arrays.is_cupy(X):
            return arrays.as_table(X)
        cells = np.asarray(X, object)
        if cells.ndim != 2:
            raise ValueError(f"X has shape {cells.shape}, but needs 2 dimensions. Pass a DataFrame.")
        return Frame(cells)

    def read(self, source: Frame | Table) -> Table:
        """The own numbers of the used columns."""
        if isinstance(source, Frame):
            columns = self.used or [Number(name) for name in self.names]
            positions = self._positions_in(source)
            return stacked([column.read(source.values(at)) for column, at in zip(columns, positions, strict=True)])
        self._check_width(source)
        if not self.all_numbers:
            raise ValueError("The model was fitted on columns that are not all numbers. Pass a DataFrame.")
        return source if len(self._positions) == self.count else source[:, self._positions]

    def features(self, own: Tensor, folds: Tensor | None = None) -> Tensor:
        """(rows, features) from the own numbers. Training rows give their `folds`."""
        if not self._deriving:
            return own
        own = own.double()
        derived = [feature for place in self._deriving for feature in self.used[place].derive(own[:, place], folds)]
        return torch.cat([own, torch.stack(derived, 1)], 1)

    def grown(self, source: Frame | Table) -> Self:
        """With the categories that are new in `source`."""
        if self.all_numbers or not isinstance(source, Frame):
            return self
        columns = zip(self.used, self._positions_in(source), strict=True)
        return self.with_used(
            [column.grown(source.values(at)) if isinstance(column, Category) else column for column, at in columns]
        )

    def with_used(self, used: list[Column]) -> Self:
        typed = list(self.typed)
        for position, column in zip(self._positions, used, strict=True):
            typed[position] = column
        return dataclasses.replace(self, typed=tuple(typed))

    def with_tallies(self, tallies: dict[int, Tensor]) -> Self:
        """`tallies` is by place among the used columns."""
        used: list[Any] = list(self.used)
        for place, tally in tallies.items():
            used[place] = dataclasses.replace(used[place], tallies=tally)
        return self.with_used(used) if tallies else self

    @property
    def tallies(self) -> dict[int, Tensor]:
        categories = {place: column for place, column in enumerate(self.used) if isinstance(column, Category)}
        return {place: column.tallies for place, column in categories.items() if column.tallies.numel()}

    def name_of(self, place: int) -> str:
        """For a message about one of the used columns."""
        return f"column {self.used[place].name!r}" if self.named else f"column {self._positions[place]}"

    @cached_property
    def _positions(self) -> list[int]:
        used = [position for position, column in enumerate(self.typed) if not isinstance(column, LeftOut)]
        return used or list(range(self.count))

    @cached_property
    def _deriving(self) -> list[int]:
        return [place for place, column in enumerate(self.used) if len(column.levels) > 1]

    def _positions_in(self, frame: Frame) -> list[int]:
        if self.named and frame.names:
            return frame.positions([column.name for column in self.used])
        self._check_width(frame)
        return self._positions

    def _check_width(self, source: Frame | Table) -> None:
        if source.shape[1] != self.count:
            raise ValueError(
                f"X has {source.shape[1]} features, but aebgpu is expecting {self.count} features as input."
            )


def training_source(X: Any) -> Frame | Table:
    return Frame(X) if is_frame(X) else arrays.as_table(X)
