"""The kinds of column, apart from categories. Each reads its values as one number a row, and may derive more."""

import datetime
import decimal
import math
import numbers
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from aebgpu.pbp.inputs.frames import Values, coded

NUMBER_TYPES = numbers.Real, decimal.Decimal, np.bool_
_SECONDS_IN_DAY = 86_400
_DAYS_IN_YEAR = 365.2425
_FIRST_WEEKDAY = 3  # 1970 began on a Thursday, and Monday is 0
_ORIGIN = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def is_gap(value: Any) -> bool:
    """None, NaN, NaT, blank text, and pandas' NA, which refuses to say whether it equals itself."""
    if isinstance(value, str):
        return not value.strip()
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

    def read(self, values: Values) -> np.ndarray:
        """`number` of each of the values."""
        places, distinct, _ = coded(values)
        return np.fromiter(map(self.number, distinct), np.float64, len(distinct))[places]

    def number(self, value: Any) -> float:
        """NaN for a gap."""
        if is_gap(value):
            return math.nan
        try:
            return self._converted(value)
        except (TypeError, ValueError, OverflowError):
            raise self._retyped(value) from None

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        """Further features (rows,) from the column's `own` numbers, in torch so that they can be exported."""
        return []

    def _converted(self, value: Any) -> float:
        """It raises a TypeError or a ValueError for a value of another kind."""
        raise NotImplementedError

    def _retyped(self, value: Any) -> ValueError:
        return ValueError(
            f"Column {self.name!r} is read as a {self.kind}, but holds {value!r:.60}. Convert that, or make it a gap."
        )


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

    def read(self, values: Values) -> np.ndarray:
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            return values
        return super().read(values)

    def number(self, value: Any) -> float:
        return float(value) if isinstance(value, float | np.integer) else super().number(value)

    def _converted(self, value: Any) -> float:
        if not isinstance(value, NUMBER_TYPES):
            raise TypeError
        return float(value)


@dataclass(frozen=True)
class Duration(Column):
    """In seconds."""

    kind: ClassVar[str] = "duration"

    def read(self, values: Values) -> np.ndarray:
        if isinstance(values, np.ndarray) and values.dtype.kind == "m":
            return values / np.timedelta64(1, "s")
        return super().read(values)

    def _converted(self, value: Any) -> float:
        if not isinstance(value, datetime.timedelta):
            raise TypeError
        return value.total_seconds()


@dataclass(frozen=True)
class TimeOfDay(Column):
    """As a share of the day."""

    kind: ClassVar[str] = "time of day"

    @property
    def levels(self) -> list[range]:
        return [range(0)] * 3

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        _, cosine, sine = _cycle(own)
        return [cosine, sine]

    def _converted(self, value: Any) -> float:
        time = value if isinstance(value, datetime.time) else datetime.time.fromisoformat(_padded_hour(value))
        seconds = 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6
        return seconds / _SECONDS_IN_DAY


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

    def read(self, values: Values) -> np.ndarray:
        if isinstance(values, np.ndarray) and values.dtype.kind == "M":
            return (values.astype("M8[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        return super().read(values)

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        features = []
        for cycle in self.cycles:
            if cycle == "week":
                day = own.floor() + _FIRST_WEEKDAY
                features.append(day - 7 * (day / 7).floor())
            else:
                features += _cycle(own / _DAYS_IN_YEAR if cycle == "year" else own)
        return features

    def _converted(self, value: Any) -> float:
        text = value.isoformat() if isinstance(value, datetime.date) else str.strip(value)
        moment = datetime.datetime.fromisoformat(text)
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=datetime.UTC)
        return (moment - _ORIGIN) / datetime.timedelta(days=1)


def cycles_within(span: float, has_times: bool) -> tuple[str, ...]:
    """The cycles that can be told from a trend over `span` days."""
    wanted = {"day": has_times and span >= 1, "week": span >= 13, "year": span >= 360}
    return tuple(cycle for cycle, is_wanted in wanted.items() if is_wanted)


def _padded_hour(text: str) -> str:
    hour, rest = str.strip(text).split(":", 1)
    return f"{hour:0>2}:{rest}"


def _cycle(turns: Tensor) -> list[Tensor]:
    """The phase, on which ramps draw any shape, and its cosine and sine, which join the ends."""
    phase = turns - turns.floor()
    angle = 2 * math.pi * phase.float()
    return [phase, torch.cos(angle).double(), torch.sin(angle).double()]
