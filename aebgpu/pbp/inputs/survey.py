"""Which kind each column of a training frame is."""

import datetime
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from aebgpu.pbp.inputs.categories import Category, case_matters, counted
from aebgpu.pbp.inputs.frames import Coded, Values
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
_FEWEST_IN_A_STREAM = 900  # texts; fewer may be categories that have yet to recur
_IDENTIFIER_SHARE = 0.9  # of the rows have a text of their own
_MOST_TEXTS_TRIED = 500
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d[\d:.+\-Z]*)?")
_OTHER_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3,9})\3\d{4})([ T]\d.*)?")
_SHORT_DATE = re.compile(r"(\d\d?/\d\d?/\d\d|\d\d?-[A-Za-z]{3}-\d\d|[A-Za-z]{3,9}\.? \d\d?, \d{4})( \d.*)?")
_TIME = re.compile(r"([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?")
_FRACTION = re.compile(r"[-+$€£ ]*\d[\d,]*\.\d+ ?[%€]?")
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


@dataclass(frozen=True)
class Survey:
    """What one rank sees in a column."""

    kind: type[Column] | None
    """None if it has neither a value nor a type."""
    is_empty: bool = False
    is_identifier: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    keeps_case: bool = False
    days: tuple[float, ...] = ()
    """The first and the last."""
    has_times: bool = False

    @classmethod
    def of(cls, name: str, values: Values, kept: np.ndarray | slice, target: np.ndarray, may_count: bool) -> "Survey":
        """From the `kept` rows, which have the values `target`. Only a column that `may_count` can be a counter."""
        kind = _kind_of_objects(name, values) if isinstance(values, Coded) else _KINDS_OF_DTYPE[values.dtype.kind]
        if kind is Date:
            days = Date(name).read(values)[kept]
            days = days[~np.isnan(days)]
            ends = (days.min(), days.max()) if len(days) else ()
            return cls(Date, is_empty=not ends, days=ends, has_times=bool((days % 1).any()))
        if isinstance(values, Coded):
            return cls._of_categories(values, kept, target) if kind is Category else cls(kind, is_empty=kind is None)
        if values.dtype.kind in "iu":
            return cls(kind, is_identifier=may_count and _is_numeric_identifier(name, values[kept]))
        return cls(kind, is_empty=bool(np.isnan(values[0]) and np.isnan(values).all()))

    @classmethod
    def _of_categories(cls, values: Coded, kept: np.ndarray | slice, target: np.ndarray) -> "Survey":
        counts = counted(values, kept)
        is_varied = len(counts) > max(_IDENTIFIER_SHARE * counts.total(), _FEWEST_IDENTIFIERS)
        is_identifier = is_varied and not values.is_declared
        keeps_case = not is_identifier and case_matters(values, kept, counts, target)
        return cls(Category, is_identifier=is_identifier, counts=counts, keeps_case=keeps_case)


def agree(name: str, surveys: list[Survey], most_flags: int, growing: bool) -> tuple[Column, bool]:
    """The column that the ranks' surveys describe, and whether it keeps tallies of the targets."""
    surveys = [survey for survey in surveys if not survey.is_empty] or surveys[:1]
    kind = surveys[0].kind
    if any(survey.kind is not kind for survey in surveys):
        raise ValueError(f"The ranks disagree on the type of column {name!r}. Convert it to one type on all of them.")
    if kind is None and not growing:
        return LeftOut(name, "it is empty"), False
    counts = sum((survey.counts for survey in surveys), Counter[str]())
    is_too_early = growing and 0 < len(counts) < _FEWEST_IN_A_STREAM
    if all(survey.is_identifier for survey in surveys) and not is_too_early:
        cure = "Declare it a category" if kind is Category else "Convert it to floats"
        return LeftOut(name, f"an identifier. {cure} to keep it"), False
    if kind is None or kind is Category:
        return Category.learn(name, counts, any(survey.keeps_case for survey in surveys), most_flags, growing)
    if kind is Date:
        days = [day for survey in surveys for day in survey.days] or [0]
        span = np.inf if growing else max(days) - min(days)
        return Date(name, cycles_within(span, any(survey.has_times for survey in surveys))), False
    return kind(name), False


def _kind_of_objects(name: str, values: Coded) -> type[Column] | None:
    present = [value for value in values.distinct if not is_gap(value)]
    if not present:
        return None
    types = set(map(type, present))
    kinds = (kind for kind, wanted in _KINDS_OF_TYPE.items() if all(issubclass(each, wanted) for each in types))
    kind = next(kinds, None)
    if kind is Category:
        return _kind_of_texts(name, present, values.is_declared)
    if values.is_declared and kind in (Number, None):
        return Category
    if kind is None:
        raise ValueError(
            f"Column {name!r} holds objects of the types {sorted(each.__name__ for each in types)}. "
            "Convert it to numbers, text, dates, times or durations, or drop it."
        )
    return kind


def _kind_of_texts(name: str, distinct: list[str], is_declared: bool) -> type[Column]:
    """That of most of them, so that a stray cell is an error instead of making categories of the others."""
    some = [text.strip() for text in sorted(distinct)[:: len(distinct) // _MOST_TEXTS_TRIED + 1]]

    def usual_example(pattern: re.Pattern[str]) -> str | None:
        matches = list(filter(pattern.fullmatch, some))
        return matches[0] if 2 * len(matches) > len(some) else None

    if usual_example(_ISO_DATE):
        return Date
    if is_declared:
        return Category
    if usual_example(_TIME):
        return TimeOfDay
    if example := usual_example(_OTHER_DATE) or usual_example(_SHORT_DATE):
        raise ValueError(
            f"Column {name!r} holds dates as text, such as {example!r}. Convert it with the right format, "
            "for instance by pandas.to_datetime. If they are no dates, declare it a category."
        )
    if len(distinct) > _FEWEST_IDENTIFIERS and (example := usual_example(_FRACTION)):
        raise ValueError(
            f"Column {name!r} holds numbers as text, such as {example!r}. Convert it, for instance by "
            "pandas.to_numeric, or declare it a category."
        )
    return Category


def _is_numeric_identifier(name: str, values: np.ndarray) -> bool:
    """Distinct integers that are named like an identifier, or that count the rows and are not named like a time."""
    if len(values) < _FEWEST_IDENTIFIERS:
        return False
    span = int(values.max()) - int(values.min())
    is_counter = span < 2 * len(values) and not _TIME_NAME.search(name)
    if not (is_counter or _IDENTIFIER_NAME.search(name)):
        return False
    return all(len(np.unique(part)) == len(part) for part in (values[:1000], values))  # most fail early
