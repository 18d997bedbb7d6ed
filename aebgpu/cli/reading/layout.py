"""Where the table is in a text file, and how it is split, judged from the first lines."""

import argparse
import csv
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from aebgpu.cli.arguments import DELIMITERS
from aebgpu.cli.messages import count, note, quoted
from aebgpu.cli.reading.notation import MISSING, amount
from aebgpu.cli.reading.table import name_key, tidy

_ALIGNED_NUMBERS = re.compile(r"\d\.? {2,}[-+.]?\d")
_SPACED_DECIMAL_COMMAS = re.compile(r"\s*[-+]?\d+,\d+( +[-+]?\d+(,\d+)?)+\s*")


def split(lines: Iterable[str], delimiter: str) -> Any:
    csv.field_size_limit(2**31 - 1)
    return csv.reader(squeezed(lines, delimiter), delimiter=delimiter, skipinitialspace=True)


def squeezed(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    return (" ".join(line.split()) + "\n" for line in lines) if delimiter == " " else iter(lines)


class Layout:
    """What `options` leave open is inferred. `keys` are of the expected names; `had_header`, of the training file."""

    def __init__(self, lines: list[str], options: argparse.Namespace, keys: set[str], had_header: bool | None) -> None:
        above = skip = options.skip_lines or 0
        self.delimiter = DELIMITERS.get(options.delimiter, options.delimiter) or _find_delimiter(lines[skip:], keys)
        records = {}  # by the number of lines above them
        for fields in (reader := split(lines[skip:], self.delimiter)):
            if len(fields) > 1 or "".join(fields).strip():
                records[above] = [tidy(field) for field in fields]
            above = skip + reader.line_num
        if not records:
            raise ValueError(f"{options.table} has no rows.")
        self.width = width = max(statistics.multimode(map(len, records.values())))
        starts = (at for at, fields in records.items() if _starts_table(fields, width, keys))
        start = next(starts, min(records)) if options.skip_lines is None else min(records)
        body = [fields for at, fields in records.items() if at > start and len(fields) == width]

        has_header = _is_header(records[start], body, keys) if options.header is None else options.header
        if has_header is None and had_header is not False:
            raise ValueError(f"{options.table}, line {start + 1} may be names or values. Pass --header or --no-header.")
        if not has_header:  # then a line above is a title only if it cannot be a row, even a damaged one
            start = next(at for at in records if at == start or not _is_title(records[at], width, had_header))
        if titles := [fields[0] for at, fields in records.items() if at < start and any(fields)]:
            note(f"Skipped {count(len(titles), 'line')} above the table, from {quoted(titles[0])} on.")
        self.lines_above = start
        self.header = records[start] if has_header else None
        self.sample = [row for at, row in records.items() if at >= start + bool(has_header) and len(row) == width]


def _find_delimiter(lines: list[str], keys: set[str]) -> str:
    """The one that gives the most rows the same width. Spaces, which occur in any text, come last."""
    if keys == set(map(name_key, lines[:1])):
        return "\t"  # one column, in which spaces and commas belong to the values
    if 2 * sum(bool(_SPACED_DECIMAL_COMMAS.fullmatch(line)) for line in lines) > len(lines):
        return " "
    fits = {}
    for delimiter in DELIMITERS.values():
        rows = [fields for fields in split(lines, delimiter) if any(fields)]
        # In a space-aligned table, a tab or a comma may set off one field and leave the others joined.
        joined = sum(any(map(_ALIGNED_NUMBERS.search, fields)) for fields in rows)
        if 2 * joined < len(rows) and (width := max(statistics.multimode(map(len, rows)))) > 1:
            fits[delimiter] = sum(len(fields) == width for fields in rows)
    return max(fits, key=lambda delimiter: (delimiter != " ", fits[delimiter]), default=",")


def _starts_table(fields: list[str], width: int, keys: set[str]) -> bool:
    """A row over half full does; spreadsheets pad titles. So does a line of half the known names and no others."""
    names = [name_key(field) for field in fields if field]
    return width == len(fields) < 2 * len(names) or (keys.issuperset(names) and 1 < len(keys) <= 2 * len(names))


def _is_title(fields: list[str], width: int, had_header: bool | None) -> bool:
    could_be_row = any(map(amount, fields)) or (had_header is False and len(fields) == width)
    return 2 * sum(map(bool, fields)) <= width and not could_be_row


def _is_header(fields: list[str], body: list[list[str]], keys: set[str]) -> bool | None:
    """None if it cannot be told. Names that are numbers count only if all the expected ones are there."""
    known = keys.intersection(map(name_key, fields))
    if known and (known == keys or not all(map(amount, known))):
        return True
    columns = [(top, set(cells) - MISSING) for top, *cells in zip(fields, *body, strict=False) if top not in MISSING]
    tops = [top for top, cells in columns if 2 * sum(map(bool, map(amount, cells))) > len(cells)]
    if not tops:
        return False if any(amount(top) or top in cells for top, cells in columns) else None
    if len(tops) > 2 and tops[0].isdecimal() and tops == [str(int(tops[0]) + i) for i in range(len(tops))]:
        return None  # years count up, and so do the names that pandas gives to columns
    return False if all(map(amount, tops)) else None if any(map(amount, tops)) else True
