"""The kinds of column, apart from categories. Each reads its values as one number a row, and may derive more."""

import datetime
import decimal
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

NUMBER_TYPES = numbers.Real, decimal.Decimal, np.bool_
_DAY = np.timedelta64(1, "D")
_SECOND = np.timedelta64(1, "s")
_DAYS_IN_YEAR = 365.2425
_COMMON_NUMBER_TYPES = frozenset({float, int, bool})


def is_gap(value: Any) -> bool:
    """None, NaN, NaT and pandas' NA, which refuses to say whether it equals itself."""
    if value is None or type(value).__name__ == "NAType":
        return True
    return not isinstance(value, np.ndarray) and bool(value != value)


@dataclass(frozen=True)
class Column:
    name: str

    kind: ClassVar[str]
    """For the model file, and for the user."""

    @property
    def levels(self) -> list[range]:
        """For the column's own number and then each derived one: the values that get a flag, if it is a category."""
        return [range(0)]

    @property
    def description(self) -> str:
        return self.kind

    def read(self, values: np.ndarray) -> np.ndarray:
        """One number for each value, and NaN for a gap."""
        raise NotImplementedError

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        """Further features (rows,) from the column's `own` numbers, in torch so that they can be exported."""
        return []

    def retyped(self, found: Any) -> ValueError:
        return ValueError(
            f"Column {self.name!r} was fitted as a {self.kind}, but now holds {found!r:.60}. Convert it back."
        )

    def _one_by_one(self, values: np.ndarray, types: Any, convert: Callable[[Any], float]) -> np.ndarray:
        """`read` for objects, and for an array of another type, which must hold only gaps."""
        if values.dtype.kind in "mM":
            values = values.astype(f"{values.dtype.char}8[us]")  # whose list holds Python's own types, and None

        def number(value: Any) -> float:
            if is_gap(value):
                return math.nan
            if not isinstance(value, types):
                raise self.retyped(value)
            return convert(value)

        return np.fromiter(map(number, values.tolist()), np.float64, len(values))


@dataclass(frozen=True)
class LeftOut(Column):
    reason: str

    kind: ClassVar[str] = "left out"

    @property
    def description(self) -> str:
        return f"left out: {self.reason}"


@dataclass(frozen=True)
class Number(Column):
    """Booleans too."""

    kind: ClassVar[str] = "number"

    def read(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind in "biuf":
            return values
        if values.dtype == object and _COMMON_NUMBER_TYPES.issuperset(map(type, values)):
            return values.astype(np.float64)
        return self._one_by_one(values, NUMBER_TYPES, float)


@dataclass(frozen=True)
class Duration(Column):
    """In seconds."""

    kind: ClassVar[str] = "duration"

    def read(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "m":
            return values / _SECOND
        return self._one_by_one(values, datetime.timedelta, lambda value: value.total_seconds())


@dataclass(frozen=True)
class TimeOfDay(Column):
    """As a share of the day."""

    kind: ClassVar[str] = "time of day"

    @property
    def levels(self) -> list[range]:
        return [range(0)] * 3

    def read(self, values: np.ndarray) -> np.ndarray:
        return self._one_by_one(values, datetime.time, _share_of_day)

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        return _cycle(own)[1:]


@dataclass(frozen=True)
class Date(Column):
    """In days since 1970, in UTC if it has a time zone. That is the trend; the cycles are derived from it."""

    cycles: tuple[str, ...] = ()
    """Those of "day", "week" and "year" that the training rows went through."""

    kind: ClassVar[str] = "date"

    @property
    def levels(self) -> list[range]:
        by_cycle = ([range(7)] if cycle == "week" else [range(0)] * 3 for cycle in self.cycles)
        return [range(0), *(levels for cycle in by_cycle for levels in cycle)]

    def read(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "M":
            return (values.astype("M8[us]") - np.datetime64(0, "us")) / _DAY
        return self._one_by_one(values, (datetime.date, str), self._days)

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        features = []
        for cycle in self.cycles:
            if cycle == "week":
                features.append((own + 3 - 7 * ((own + 3) / 7).floor()).floor())  # Monday is 0
            else:
                features += _cycle(own / _DAYS_IN_YEAR if cycle == "year" else own)
        return features

    def _days(self, value: datetime.date | str) -> float:
        try:
            moment = datetime.datetime.fromisoformat(value.strip() if isinstance(value, str) else value.isoformat())
        except ValueError:
            raise self.retyped(value) from None
        since = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - datetime.datetime.fromtimestamp(0, datetime.UTC)
        return since / datetime.timedelta(days=1)


def cycles_within(span: float, has_times: bool) -> tuple[str, ...]:
    """The cycles that can be told from a trend over `span` days."""
    wanted = {"day": has_times and span >= 1, "week": span >= 13, "year": span >= 360}
    return tuple(cycle for cycle, is_wanted in wanted.items() if is_wanted)


def _share_of_day(time: datetime.time) -> float:
    return (3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6) / 86_400


def _cycle(turns: Tensor) -> list[Tensor]:
    """The phase, on which ramps draw any shape, and its cosine and sine, which join the ends."""
    phase = turns - turns.floor()
    angle = 2 * math.pi * phase.float()
    return [phase, torch.cos(angle).double(), torch.sin(angle).double()]
