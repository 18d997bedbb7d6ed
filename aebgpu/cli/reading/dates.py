"""Dates, times of day and durations in their usual spellings."""

import warnings

import pandas as pd

SHORT_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)"  # its order must be found
_TO_ISO = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2", "ymd": r"\1-\2-\3"}
_MONTH = r"(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*\.?[-/ ]?"
_DAY = r"\d\d?(st|nd|rd|th|\.)?,?[-/ ]?"
_CLOCK = r"([01]?\d|2[0-3]):[0-5]\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
_DATES = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d{{4}}-(0\d|1[012])|{_MONTH}\d{{4}}|([a-z]{{3,9}},? )?({_DAY}{_MONTH}|{_MONTH}{_DAY}\b)(\d\d)?\d\d"
)
PATTERNS = {
    "date": rf"(?i:({_DATES})((t|,? +){_CLOCK} ?(z|utc|gmt|[-+]\d\d(:?\d\d)?)?)?)",
    "time of day": rf"(?i:{_CLOCK})",
    "duration": r"(-?\d+ days?|(-?\d+ days?,? \+?)?\d+:[0-5]\d(:\d\d(\.\d+)?)?)",
}


def date_order(texts: pd.Series, expected: str | None) -> str:
    """The one order under which the most dates exist, if there is one. Few put a short year first, and with dashes."""
    days = texts[texts.str.match(SHORT_DATE)].str.replace(r"[ T,].*", "", regex=True).drop_duplicates()
    orders = ["dmy", "mdy", *["ymd"] * (expected == "ymd" or bool(days.str.fullmatch(r"\d\d-\d\d-\d\d").any()))]
    counts = {order: pd.to_datetime(_iso(days, order), format="ISO8601", errors="coerce").count() for order in orders}
    best = [order for order in orders if counts[order] == max(counts.values())]
    return best[0] if len(best) == 1 else ""


def read_times(texts: pd.Series, kind: str, order: str) -> pd.Series:
    """A gap for whatever is not of this kind. A date with a time zone is converted to UTC."""
    texts = texts.where(texts.str.fullmatch(PATTERNS[kind]))
    if kind == "duration":
        return pd.to_timedelta(texts.str.replace(r"^(\d+:\d\d)$", r"\1:00", regex=True), errors="coerce")
    return _moments(_iso(texts, order)) if kind == "date" else _moments("2000-01-01 " + texts).dt.time


def _iso(texts: pd.Series, order: str) -> pd.Series:
    """A short year lies between 1969 and 2068, as in POSIX."""
    for old, new in (SHORT_DATE, _TO_ISO[order]), (r"^((69|[7-9]\d)-\d)", r"19\1"), (r"^(\d\d-\d)", r"20\1"):
        texts = texts.str.replace(old, new, regex=True)
    return texts


def _moments(texts: pd.Series) -> pd.Series:
    """One format at a time is quick, so only what is left is read value by value."""
    moments = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    for spelling in (None, "mixed"):  # None is that of the first text
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            rest = pd.to_datetime(texts[moments.isna()].dropna(), format=spelling, errors="coerce", utc=True)
        moments = moments.fillna(rest)
    return moments.dt.tz_localize(None)
