"""The caller's columns, and the features that they give: each column's own number, then those derived from it."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import Table
from aebgpu.pbp.inputs.categories import UNSEEN, Category
from aebgpu.pbp.inputs.frames import FEW_ROWS, Frame, Values, coded, is_frame, repeated_column, stacked
from aebgpu.pbp.inputs.kinds import Column, LeftOut, Number
from aebgpu.pbp.inputs.survey import Gather, Survey, agree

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
        """From the `kept` rows, which have the values `target`. `growing` is for a stream, which brings more."""
        count = source.shape[1]
        if not isinstance(source, Frame):
            return Learnt(cls(count, named=False), source, [])
        names = source.names or [f"x{position}" for position in range(count)]
        values = list[Values]()

        def survey() -> list[Survey]:
            if repeated := [name for name, times in Counter(names).items() if times > 1]:
                raise repeated_column(repeated[0])
            values.extend(map(source.values, range(count)))
            may_count = source.names is not None and count > 1
            return [Survey.of(name, each, kept, target, may_count) for name, each in zip(names, values, strict=True)]

        surveys = [list(of_ranks) for of_ranks in zip(*gather(survey), strict=True)]
        categories = sum(any(each.kind is Category for each in of_ranks) for of_ranks in surveys)
        most_flags = max(_FLAGS_IN_ALL // max(categories, 1), _FEWEST_FLAGS)
        agreed = [agree(name, of_ranks, most_flags, growing) for name, of_ranks in zip(names, surveys, strict=True)]
        typed, is_tallied = zip(*agreed, strict=True)
        columns = cls(count, source.names is not None, typed)
        if not columns.used:
            raise ValueError(f"X has no column to predict from. {names[0]!r} is {typed[0].description}.")

        own = list[np.ndarray]()
        gather(lambda: own.extend(typed[position].read(values[position]) for position in columns._positions))
        tallied = [place for place, position in enumerate(columns._positions) if is_tallied[position]]
        return Learnt(columns, stacked(own), tallied)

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
        """`X` in a form that `read` takes."""
        if not isinstance(X, np.ndarray) and is_frame(X):
            return Frame.of(X)
        is_plain = self.all_numbers and len(self._positions) == self.count
        if is_plain or isinstance(X, Tensor) or arrays.is_cupy(X) or sparse.issparse(X):
            return arrays.as_table(X)
        return Frame.of(np.asarray(X) if isinstance(X, np.ndarray) else np.asarray(X, object))

    def read(self, source: Frame | Table) -> Table:
        """The own numbers of the used columns."""
        if not isinstance(source, Frame):
            self._check_width(source)
            if not self.all_numbers:
                raise ValueError("The model was fitted on columns that are not all numbers. Pass a DataFrame.")
            return source if len(self._positions) == self.count else source[:, self._positions]
        placed = list(zip(self._readers, self._positions_in(source), strict=True))
        if source.shape[0] <= FEW_ROWS:
            return np.array([[column.number(row[at]) for column, at in placed] for row in source.cells()], np.float64)
        return stacked([column.read(source.values(at)) for column, at in placed])

    def features(self, own: Tensor, folds: Tensor | None = None) -> Tensor:
        """(rows, features) from the own numbers. Training rows give their `folds`."""
        if not self._deriving:
            return own
        own = own.double()
        derived = [feature for place in self._deriving for feature in self.used[place].derive(own[:, place], folds)]
        return torch.cat([own, torch.stack(derived, 1)], 1)

    def grown(self, source: Frame | Table, gather: Gather) -> Self:
        """With the categories that are new in any rank's `source`."""
        categories = {place: column for place, column in enumerate(self.used) if isinstance(column, Category)}
        if not categories:
            return self

        def unseen() -> dict[int, Counter[str]]:
            table = self.read(source)  # which refuses anything but a frame
            assert isinstance(source, Frame)
            positions = self._positions_in(source)
            return {
                place: column.unseen(coded(source.values(positions[place])))
                for place, column in categories.items()
                if (table[:, place] == UNSEEN).any()
            }

        used = list(self.used)
        of_ranks = gather(unseen)
        places = {place for own in of_ranks for place in own}
        for place in places:
            counts = sum((own[place] for own in of_ranks if place in own), Counter[str]())
            used[place] = categories[place].grown(counts)
        return self._with_used(used) if places else self

    def with_tallies(self, tallies: dict[int, Tensor]) -> Self:
        """`tallies` is by place among the used columns."""
        used: list[Any] = list(self.used)
        for place, tally in tallies.items():
            used[place] = dataclasses.replace(used[place], tallies=tally)
        return self._with_used(used) if tallies else self

    @property
    def tallies(self) -> dict[int, Tensor]:
        categories = {place: column for place, column in enumerate(self.used) if isinstance(column, Category)}
        return {place: column.tallies for place, column in categories.items() if column.tallies.numel()}

    def name_of(self, place: int) -> str:
        """For a message about one of the used columns."""
        return f"column {self.used[place].name!r}" if self.named else f"column {self._positions[place]}"

    def _with_used(self, used: list[Column]) -> Self:
        typed = list(self.typed)
        for position, column in zip(self._positions, used, strict=True):
            typed[position] = column
        return dataclasses.replace(self, typed=tuple(typed))

    @cached_property
    def _readers(self) -> Sequence[Column]:
        return self.used or [Number(name) for name in self.names]

    @cached_property
    def _used_names(self) -> list[str]:
        return [column.name for column in self.used]

    @cached_property
    def _positions(self) -> list[int]:
        used = [position for position, column in enumerate(self.typed) if not isinstance(column, LeftOut)]
        return used or list(range(self.count))

    @cached_property
    def _deriving(self) -> list[int]:
        return [place for place, column in enumerate(self.used) if len(column.levels) > 1]

    def _positions_in(self, frame: Frame) -> Sequence[int]:
        if self.named and frame.names:
            return frame.positions(self._used_names)
        self._check_width(frame)
        return self._positions

    def _check_width(self, source: Frame | Table) -> None:
        if source.shape[1] != self.count:
            raise ValueError(
                f"X has {source.shape[1]} features, but aebgpu is expecting {self.count} features as input."
            )


def training_source(X: Any) -> Frame | Table:
    return Frame.of(X) if is_frame(X) else arrays.as_table(X)
