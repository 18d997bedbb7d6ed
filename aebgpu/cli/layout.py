"""Where the table is in a text file, and how it is written, judged from the first lines."""

import argparse
import csv
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from aebgpu.cli.arguments import DELIMITERS
from aebgpu.cli.limits import check_limit
from aebgpu.cli.messages import count, note, quoted
from aebgpu.cli.notation import MISSING, decimal_mark, is_code, is_number, name_key, tidy

_SAMPLE_LINES = 300
_SAMPLE_CHARACTERS = 2**22
_ALIGNED_NUMBERS = re.compile(r"\d\.? {2,}[-+.]?\d")
_SPACED_DECIMAL_COMMAS = re.compile(r"\s*[-+]?\d+,\d+( +[-+]?\d+(,\d+)?)+\s*")


class Record(NamedTuple):
    line: int
    """Where it starts, counted from 1."""
    fields: list[str]


class Layout(NamedTuple):
    delimiter: str
    decimal: str | None
    header: list[str] | None
    width: int
    lines_above_rows: int
    numeric: set[int]
    """The columns that begin with numbers, and have no leading zeros to keep."""


def records(lines: Iterable[str], delimiter: str, skip: int = 0) -> Iterator[Record]:
    """The rows that are not empty, split as pandas splits them, with the line numbers that pandas does not give."""
    csv.field_size_limit(2**31 - 1)
    lines = itertools.islice(lines, skip, None)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = skip + 1
    for fields in reader:
        if any(fields) and (len(fields) > 1 or fields[0].strip(" \t")):
            yield Record(start, fields)
        start = skip + reader.line_num + 1


def find_layout(path: Path, file: TextIO, options: argparse.Namespace, known_names: Collection[str]) -> Layout:
    """What `options` leave open is inferred. A first row that holds one of `known_names` is a header."""
    skip = options.skip_lines or 0
    lines = [*itertools.islice(file, skip), *file.readlines(_SAMPLE_CHARACTERS)[:_SAMPLE_LINES]]
    delimiter = DELIMITERS.get(options.delimiter, options.delimiter) or _find_delimiter(lines[skip:])
    sample = list(records(lines, delimiter, skip))
    if not sample:
        raise ValueError(f"{path} has no rows.")
    width = _usual_width(sample)
    check_limit(path, width, "columns")
    n_lines = [1 + "".join(fields).count("\n") for _, fields in sample]
    sample = [Record(line, [tidy(field) for field in fields]) for line, fields in sample]

    keys = {name_key(name) for name in known_names if not is_number(name)}
    first = 0
    if options.skip_lines is None:
        first = next((i for i, (_, fields) in enumerate(sample) if _starts_table(fields, width, keys)), 0)
    body = [fields for _, fields in sample[first + 1 :] if len(fields) == width]
    has_header = _is_header(path, sample[first], body, keys) if options.header is None else options.header
    if not has_header:  # then a line above is a title only if it cannot be a damaged row
        rows = (i for i in range(first) if not _is_title(sample[i].fields, width))
        first = next(rows, first)
    check_width(path, sample[first], width)
    if first:
        note(f"Skipped {count(first, 'line')} above the table in {path}, from {quoted(sample[0].fields[0])} on.")

    data = sample[first + has_header :]
    if not data:
        raise ValueError(f"{path} has a header and no rows. If its one line is a row, pass --no-header.")
    if has_header and (n_empty := data[0].line - sample[first].line - n_lines[first]):
        note(f"Skipped {count(n_empty, 'empty row')} below the header of {path}.")
    decimal = options.decimal or _find_decimal(path, data, delimiter)
    full = [fields for _, fields in data if len(fields) == width]
    numeric = {position for position in _numeric_columns(full) if not any(is_code(row[position]) for row in full)}
    return Layout(delimiter, decimal, sample[first].fields if has_header else None, width, data[0].line - 1, numeric)


def check_width(path: Path, record: Record, width: int) -> None:
    if len(record.fields) != width:
        raise ValueError(
            f"{path}, line {record.line} has {count(len(record.fields), 'value')} where the table has {width}: "
            f"it begins {quoted(record.fields[0])}. Mend or remove it; if the table was misread, pass --delimiter "
            "or --skip-lines."
        )


def _find_delimiter(lines: list[str]) -> str:
    """The one that gives the most rows the same width. Spaces, which occur in any text, come last."""
    if 2 * sum(bool(_SPACED_DECIMAL_COMMAS.fullmatch(line)) for line in lines) > len(lines):
        return " "
    fits = {}
    for delimiter in DELIMITERS.values():
        sample = list(records(lines, delimiter))
        # In a space-aligned table, a tab or a comma may set off one field and leave the others joined.
        joined = sum(any(map(_ALIGNED_NUMBERS.search, fields)) for _, fields in sample)
        if 2 * joined < len(sample) and (width := _usual_width(sample)) > 1:
            fits[delimiter] = sum(len(fields) == width for _, fields in sample)
    return max(fits, key=lambda delimiter: (delimiter != " ", fits[delimiter]), default=",")


def _usual_width(sample: list[Record]) -> int:
    return max(statistics.multimode(len(fields) for _, fields in sample))


def _is_sparse(fields: list[str], width: int) -> bool:
    """Spreadsheets pad a title with delimiters, so its length does not give it away."""
    return 2 * sum(map(bool, fields)) <= width


def _starts_table(fields: list[str], width: int, keys: set[str]) -> bool:
    """A full row does. So does a line of half the known names and no others, even if the rows below do not fit it."""
    names = set(map(name_key, filter(None, fields)))
    is_full = len(fields) == width and not _is_sparse(fields, width)
    return is_full or (names <= keys and 1 < len(keys) <= 2 * len(names))


def _is_title(fields: list[str], width: int) -> bool:
    return _is_sparse(fields, width) and not any(map(is_number, fields))


def _numeric_columns(rows: list[list[str]]) -> set[int]:
    return {
        position
        for position, column in enumerate(zip(*rows, strict=True))
        if 2 * sum(map(is_number, column)) > sum(text not in MISSING for text in column)
    }


def _is_header(path: Path, first: Record, body: list[list[str]], keys: set[str]) -> bool:
    fields = first.fields
    if keys & set(map(name_key, fields)):
        return True
    if not body:
        return not any(map(is_number, fields))
    over_numbers = [fields[position] for position in _numeric_columns(body) if fields[position] not in MISSING]
    if over_numbers and not any(map(is_number, over_numbers)):
        return True
    if over_numbers:
        is_row = all(map(is_number, over_numbers)) and not _counts_up(over_numbers)
    else:
        recurs = (text == row[position] for row in body for position, text in enumerate(fields) if text)
        is_row = any(map(is_number, fields)) or any(recurs)
    if not is_row:
        raise ValueError(f"{path}, line {first.line} may hold names or values. Pass --header or --no-header.")
    return False


def _counts_up(texts: list[str]) -> bool:
    """As years do, and the names that pandas gives to columns."""
    return len(texts) > 2 and texts[0].isdecimal() and texts == [str(int(texts[0]) + i) for i in range(len(texts))]


def _find_decimal(path: Path, data: list[Record], delimiter: str) -> str | None:
    if decimal := decimal_mark(text for _, fields in data for text in fields):
        return decimal
    doubtful = {",", "."} if delimiter == ";" else {","}  # semicolons come from countries that write 1.234 for 1234
    for line, fields in data:
        for text in filter(is_number, fields):
            if doubtful.intersection(text):
                raise ValueError(
                    f"{path}, line {line}: {quoted(text)} may have decimals or thousands. "
                    "Pass the file's decimal mark, as --decimal '.' or --decimal ','."
                )
    return None
