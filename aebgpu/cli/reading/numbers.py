"""Numbers as people write them: with either decimal mark, grouped digits, and a currency or a unit."""

import re
from collections.abc import Iterable

import pandas as pd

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
    signed = texts.str.replace(r"^[-−(]\s*(.*?)\s*\)?$|^(.*)-$", r"-\1\2", regex=True)
    digits = signed.where(signed.str.fullmatch(_NUMBER[mark].pattern)).str.replace(_GROUPS[mark], "", regex=True)
    return digits.str.replace(",", ".").astype("double[pyarrow]").astype(float)
