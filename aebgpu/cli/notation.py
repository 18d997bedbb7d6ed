"""How one value is written: numbers, missing values and names."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})

# Thousands must come in strict groups of three. Under pandas's own `thousands` option "1.5" would be 15.
# None is a decimal mark that nothing has settled: "1.5" is then a number, and "1,234" is not.
_NUMBER = {
    decimal: re.compile(
        rf"[-+−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for decimal, mark, group in ((".", ".", ","), (",", ",", "."), (None, ".", ""))
}
_FROM_POINT, _FROM_COMMA = str.maketrans("−", "-", ", '"), str.maketrans("−,", "-.", ". '")
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0$")
_CODE = re.compile(r"0\d+")
_DATE = re.compile(r"\d{1,4}([-/.])(?:\d\d?|[A-Za-z]{3})\1\d{1,4}(?:[ T]\d.*)?|\d\d?:\d\d.*|\d{4}-[01]\d")
_QUANTITY = re.compile(r"[-+]?(?:[$€£¥] ?-?[\d.,' ]+|[\d.,' ]+[^\d\s]{1,4}\d?)")


def tidy(text: str) -> str:
    """Remove differences that nobody sees: outer spaces, no-break spaces and composed or separate accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: str) -> str:
    return tidy(name).casefold()


def category(text: str) -> str:
    """One spelling for what exports respell: 3.0 is "3", and TRUE is "True"."""
    text = tidy(text)
    return text.capitalize() if text.lower() in ("true", "false") else _WHOLE_NUMBER.sub(r"\1", text)


def to_number(text: str, decimal: str | None) -> float:
    """The value of tidy `text`, or NaN if it is not a number with this decimal mark."""
    if not _NUMBER[decimal].fullmatch(text):
        return math.nan
    return float(text.translate(_FROM_COMMA if decimal == "," else _FROM_POINT))


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBER.values())


def is_code(text: str) -> bool:
    """Whether `text` is like "007"."""
    return bool(_CODE.fullmatch(text))


def is_date(text: str) -> bool:
    """Whether `text` is like "2024-03-01", "1/3/24" or "12:30"."""
    return bool(_DATE.fullmatch(text))


def has_unit(text: str) -> bool:
    """Whether `text` is like "12.5 kg", "$1,200" or "15%"."""
    return bool(_QUANTITY.fullmatch(text))


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that most of the numbers in `texts` need, if any does."""
    lead = sum(bool(_NUMBER["."].fullmatch(text)) - bool(_NUMBER[","].fullmatch(text)) for text in texts)
    return None if lead == 0 else "." if lead > 0 else ","
