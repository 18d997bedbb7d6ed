"""Values as people write them: numbers with a decimal mark, groups and a unit; dates, times and durations."""

import re
import warnings
from collections.abc import Iterable

import pandas as pd
import pyarrow.compute

MISSING = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})
CURRENCY = "[A-Z]{0,2}[$€£¥₹₩₽]|USD|EUR|GBP|CHF"
UNCLEAR = "?"

# Thousands must come in strict groups of three. Under pandas's own `thousands` option "1.5" would be 15.
_GROUPS = {".": "[, '’\xa0\u202f]", ",": "[. '’\xa0\u202f]"}
_NUMBER = {
    mark: re.compile(rf"[-+]?((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?")
    for mark, group in _GROUPS.items()
}
_DIGITS = r"[.,]?\d(?:[\d.,'’\s]*\d)?\.?(?:[eE][-+]?\d+)?"
_AMOUNT = re.compile(rf"[-+−(]?({CURRENCY})?\s*[-−(]?({_DIGITS})[-)]?\s*((?!th$)[^-+\d\s.,:()][^\d()]{{0,9}}[23]?)?\)?")

SHORT_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)"  # its order must be found
_SHORT_YEARS = [(r"^((69|[7-9]\d)-\d)", r"19\1"), (r"^(\d\d-\d)", r"20\1"), (r"^(\D{3}-\d\d)$", r"1-\1")]
_ORDERS = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2", "ymd": r"\1-\2-\3"}
_TO_ISO = {order: [(SHORT_DATE, parts), *_SHORT_YEARS] for order, parts in _ORDERS.items()}
_MONTH = r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*\.?[-/ ]?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?,?[-/ ]?"
_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
_DATES = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d{{4}}-(0\d|1[012])|(0\d|1[012])/\d{{4}}|{_MONTH}(\d\d|-)\d\d"
    rf"|([a-z]{{3,9}},? )?({_DAY}{_MONTH}|{_MONTH}{_DAY}\b)(\d\d)?\d\d"
)
TIMES = {
    "date": rf"(?i:({_DATES})((t|,? +){_CLOCK} ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)?)?)",
    "time of day": rf"(?i:{_CLOCK})",
    "duration": r"(-?\d+ days?|(-?\d+ days?,? \+?)?\d+:[0-5]\d(:\d\d(\.\d+)?)?)",
}


def amount(text: str) -> tuple[str, str] | None:
    """The digits and the unit, which may be empty, of a text such as "-$1,200" or "12.5 kg"."""
    found = _AMOUNT.fullmatch(text)
    if not found or not any(pattern.fullmatch(found[2]) for pattern in _NUMBER.values()):
        return None
    return found[2], found[1] or found[3] or ""


def decimal_mark(texts: Iterable[str]) -> str:
    """The mark that most of the numbers need, if any does. A column like 950, 1.200 may well have thousands."""
    digits = [digits for digits, _ in filter(None, map(amount, texts))]
    if lead := sum(bool(_NUMBER["."].fullmatch(text)) - bool(_NUMBER[","].fullmatch(text)) for text in digits):
        return "." if lead > 0 else ","
    return UNCLEAR if any(map(str.isdecimal, digits)) and any("." in text for text in digits) else ""


def read_numbers(texts: pd.Series, mark: str, unit: str) -> pd.Series:
    """NaN for whatever is not a number with this decimal mark and this unit. (5) and 5- are negative."""
    if unit:
        texts = texts.where(texts.str.contains(f"{re.escape(unit)}|^0$", na=False)).str.replace(unit, "").str.strip()
    texts = _replaced(texts, [(r"^[-−(]\s*(.*?)\s*\)?$|^(.*)-$", r"-\1\2")])
    digits = _replaced(texts.where(texts.str.fullmatch(_NUMBER[mark].pattern)), [(_GROUPS[mark], ""), (",", ".")])
    return digits.astype("double[pyarrow]").astype(float)


def date_order(texts: pd.Series, expected: str | None) -> str:
    """The one order under which the most dates exist, if there is one. Few put a short year first, and with dashes."""
    days = texts[texts.str.match(SHORT_DATE)].str.replace(r"[ T,].*", "", regex=True).drop_duplicates()
    orders = ["dmy", "mdy", *["ymd"] * (expected == "ymd" or bool(days.str.fullmatch(r"\d\d-\d\d-\d\d").any()))]
    parsed = (pd.to_datetime(_replaced(days, _TO_ISO[each]), format="ISO8601", errors="coerce") for each in orders)
    counts = [each.count() for each in parsed]
    return orders[counts.index(max(counts))] if counts.count(max(counts)) == 1 else ""


def read_times(texts: pd.Series, kind: str, order: str) -> pd.Series:
    """A gap for whatever is not of this kind. A date with a time zone is converted to UTC."""
    texts = texts.where(texts.str.fullmatch(TIMES[kind]))
    if kind == "duration":
        return pd.to_timedelta(texts.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True), errors="coerce")
    texts = _replaced(texts, _TO_ISO[order]) if kind == "date" else "2000-01-01 " + texts
    moments = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    for spelling in (None, "mixed"):  # that of the first text that is left, and only then value by value
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            rest = pd.to_datetime(texts[moments.isna()].dropna(), format=spelling, errors="coerce", utc=True)
        moments = moments.fillna(rest)
    return moments.dt.tz_localize(None) if kind == "date" else moments.dt.time


def _replaced(texts: pd.Series, changes: list[tuple[str, str]]) -> pd.Series:
    """pandas would do this in Python, several times as slowly."""
    array = pyarrow.array(texts)
    for old, new in changes:
        array = pyarrow.compute.replace_substring_regex(array, old, new)
    return pd.Series(array, texts.index, texts.dtype)
