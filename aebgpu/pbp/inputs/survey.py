"""Which kind each column of a training frame is."""

import datetime
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from aebgpu.pbp.inputs.categories import Category, case_matters, factorise, spelling
from aebgpu.pbp.inputs.frames import Frame
from aebgpu.pbp.inputs.kinds import (
    NUMBER_TYPES,
    Column,
    Date,
    Duration,
    LeftOut,
    Number,
    TimeOfDay,
    cycles_within,
    is_gap,
)

Gather = Callable[[Callable[[], Any]], list[Any]]
"""Gives every rank's result of a call."""

_FEWEST_IDENTIFIERS = 20  # distinct values; fewer are no evidence
_ISO_DATE = re.compile(r"\s*\d{4}-\d\d-\d\d([ T]\d\d:\d\d[\d:.+\-Z]*)?\s*")
_OTHER_DATE = re.compile(r"\s*(\d{4}([/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3})\3\d{4})([ T]\d.*)?")
_IDENTIFIER_NAME = re.compile(r"(^|[\W_])(?i:id|idx|index|key|row(name)?s?|unnamed: 0)$|[a-z]I[dD]$")
_TIME_NAME = re.compile(r"^t$|time|year|month|week|day|hour|minute|second|step|epoch|period|age|date", re.IGNORECASE)
_KINDS_OF_DTYPE: dict[str, type[Column]] = {"M": Date, "m": Duration, **dict.fromkeys("biuf", Number)}
_KINDS_OF_TYPE: dict[type[Column], Any] = {
    Category: str,
    Date: datetime.date,
    Duration: datetime.timedelta,
    TimeOfDay: datetime.time,
    Number: NUMBER_TYPES,
}


class Survey(NamedTuple):
    """What one rank sees in a column."""

    kind: type[Column] | None
    """None if it is empty."""
    is_identifier: bool = False
    counts: Counter[str] = Counter()  # noqa: RUF012
    keeps_case: bool = False
    days: tuple[float, ...] = ()
    """The first and the last."""
    has_times: bool = False


class Reader:
    """One column of the training frame, which is looked at once and then read."""

    def __init__(self, frame: Frame, position: int, name: str, kept: np.ndarray | slice, target: np.ndarray) -> None:
        self._name = name
        self._values = frame.typed_values(position)
        self._factorised: tuple[np.ndarray, list[Any]] | None = None
        is_declared = frame.is_declared_category(position)
        kind = _KINDS_OF_DTYPE.get(self._values.dtype.kind)
        if kind is None or is_declared:
            kind = self._kind_of_objects(is_declared)

        self.survey = Survey(kind)
        if kind is Category:
            self.survey = self._survey_categories(kept, target, is_declared)
            self._values = self._values[:0]
        elif kind is Date:
            days = self.read(Date(name))[kept]
            days = days[~np.isnan(days)]
            self.survey = Survey(Date, days=(days.min(), days.max()) if len(days) else (), has_times=(days % 1).any())
        elif self._values.dtype.kind in "iu" and frame.names and frame.shape[1] > 1:
            self.survey = Survey(Number, is_identifier=_is_numeric_identifier(name, self._values[kept]))

    def read(self, column: Column) -> np.ndarray:
        if self._factorised is None:
            return column.read(self._values)
        places, distinct = self._factorised
        if isinstance(column, Category):
            return column.numbered(places, distinct)
        return column.read(np.fromiter(distinct, object, len(distinct)))[places]

    def _kind_of_objects(self, is_declared: bool) -> type[Column] | None:
        try:
            self._factorised = factorise(self._values)
        except TypeError:
            raise ValueError(
                f"Column {self._name!r} holds lists or the like. Give each of their parts a column, or drop it."
            ) from None
        present = [value for value in self._factorised[1] if not is_gap(value)]
        if not present:
            return None
        types = set(map(type, present))
        kinds = (kind for kind, wanted in _KINDS_OF_TYPE.items() if all(issubclass(each, wanted) for each in types))
        kind = next(kinds, None)
        if kind is Category and all(map(_ISO_DATE.fullmatch, present)):
            return Date
        if is_declared:
            return Date if kind is Date else Category
        if kind is None:
            raise ValueError(
                f"Column {self._name!r} holds objects of the types {sorted(each.__name__ for each in types)}. "
                "Convert it to numbers, text, dates, times or durations, or drop it."
            )
        if kind is Category and all(map(_OTHER_DATE.fullmatch, present)):
            raise ValueError(
                f"Column {self._name!r} holds dates as text, such as {present[0]!r}. Convert it with the right format, "
                "for instance by pandas.to_datetime."
            )
        return kind

    def _survey_categories(self, kept: np.ndarray | slice, target: np.ndarray, is_declared: bool) -> Survey:
        assert self._factorised is not None
        places, distinct = self._factorised
        spellings = [spelling(value) for value in distinct]
        counts = Counter[str]()
        for each, count in zip(spellings, np.bincount(places[kept], minlength=len(distinct)).tolist(), strict=True):
            if each and count:
                counts[each] += count
        is_identifier = not is_declared and len(counts) > max(0.9 * counts.total(), _FEWEST_IDENTIFIERS)
        keeps_case = not is_identifier and case_matters(spellings, places[kept], target)
        return Survey(Category, is_identifier, counts, keeps_case)


def agree(name: str, surveys: list[Survey], most_flags: int, growing: bool) -> tuple[Column, bool]:
    """The column that the ranks' surveys describe, and whether it keeps tallies of the targets."""
    kinds = {survey.kind for survey in surveys} - {None}
    if len(kinds) > 1:
        raise ValueError(f"The ranks disagree on the type of column {name!r}. Convert it to one type on all of them.")
    kind = kinds.pop() if kinds else Category if growing else None
    if kind is None:
        return LeftOut(name, "it is empty"), False
    if all(survey.is_identifier for survey in surveys) and not (growing and kind is Category):
        cure = "Declare it a category" if kind is Category else "Convert it to floats"
        return LeftOut(name, f"an identifier. {cure} to keep it"), False
    if kind is Category:
        counts = sum((survey.counts for survey in surveys), Counter[str]())
        return Category.learn(name, counts, any(survey.keeps_case for survey in surveys), most_flags, growing)
    if kind is Date:
        days = [day for survey in surveys for day in survey.days] or [0]
        span = np.inf if growing else max(days) - min(days)
        return Date(name, cycles_within(span, any(survey.has_times for survey in surveys))), False
    return kind(name), False


def _is_numeric_identifier(name: str, values: np.ndarray) -> bool:
    """Distinct integers that are named like an identifier, or that count the rows and are not named like a time."""
    if len(values) < _FEWEST_IDENTIFIERS:
        return False
    is_counter = int(values.max()) - int(values.min()) < 2 * len(values) and not _TIME_NAME.search(name)
    if not (is_counter or _IDENTIFIER_NAME.search(name)):
        return False
    return all(len(np.unique(part)) == len(part) for part in (values[:1000], values))
