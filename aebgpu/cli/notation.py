"""How one value is written: numbers, missing values and names."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})

# Thousands must come in strict groups of three. Under pandas's own `thousands` option "1.5" would be 15.
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    )
    for decimal, other in (".,", ",.")
}
_AS_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_QUANTITY = re.compile(r"[-+]?(?:[$€£¥] ?-?[\d.,' ]+|[\d.,' ]+[^\d\s]{1,4}\d?)")


def tidy(text: str) -> str:
    """Remove differences that nobody sees: outer spaces, no-break spaces and composed or separate accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def name_key(name: str) -> str:
    return tidy(name).casefold()


def to_number(text: str, decimal: str) -> float:
    """The value of tidy `text`, or NaN if it is not a number with this decimal mark."""
    return float(text.translate(_AS_PYTHON[decimal])) if _NUMBER[decimal].fullmatch(text) else math.nan


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _NUMBER.values())


def has_unit(text: str) -> bool:
    """Whether `text` is like "12.5 kg", "$1,200" or "15%"."""
    return bool(_QUANTITY.fullmatch(text))


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that most of the numbers in `texts` need, or None if all that have a comma read both ways."""
    lead_of_point, has_comma = 0, False
    for text in texts:
        with_point, with_comma = (bool(_NUMBER[decimal].fullmatch(text)) for decimal in ".,")
        lead_of_point += with_point - with_comma
        has_comma |= with_comma and "," in text
    if lead_of_point < 0:
        return ","
    return None if has_comma and lead_of_point == 0 else "."
