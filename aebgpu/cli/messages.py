"""Talking to the user. Remarks go to standard error, so that standard output holds only results."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

_MOST_LISTED = 12
_IN_OPTIONS = {
    "Declare it a category": "Pass it to --text",
    "Convert it to floats": "Pass it to --numbers",
    "drop those rows": "pass it to --missing",
    "its `target`": "the model's --task",
    r"target='(\w+)'|another target, such as '(\w+)'": r"--task \1\2",
    r"device='([\w:]+)'": r"--device \1",
    "n_estimators": "--members",
    "hidden_layer_sizes": "--hidden",
    "^groups(?= has)": "--groups",
    r"\by(?= (is|has|contains))": "the target",
    r"\bX(?='s| (has|contains))": "the table",
}


def note(message: str) -> None:
    print(message, file=sys.stderr)


@contextlib.contextmanager
def reworded(index: Any = ()) -> Iterator[None]:
    """Give the estimator's warnings and errors in options, and in the places of the rows that have this `index`."""

    def reword(message: object) -> str:
        text = str(message).replace(" (counting from 0)", "")
        for python, option in _IN_OPTIONS.items():
            text = re.sub(f"(?<!')(?:{python})", option, text)  # not in a quoted name
        return re.sub(r"(?<!')\brow (\d+)", lambda row: place(index, int(row[1])), text) if len(index) else text

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(reword(message))
        try:
            yield
        except (ValueError, RuntimeError, MemoryError) as error:
            raise ValueError(reword(error) or "out of memory. Use fewer rows or columns.") from error


def place(index: Any, row: int) -> str:
    """Where the user finds a row of a frame that was read, such as "train.csv, line 7"."""
    return f"{index.name} {index[row]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def quoted(text: str) -> str:
    """A user's text, shortened, with its control characters spelled out."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
