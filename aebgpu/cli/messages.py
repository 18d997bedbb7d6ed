"""Talking to the user. Remarks go to standard error, so that standard output holds only results."""

import sys
from collections.abc import Sequence

_MOST_LISTED = 12


def note(message: str) -> None:
    print(message, file=sys.stderr)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def quoted(text: str) -> str:
    """A user's text, shortened, with its control characters spelled out."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
