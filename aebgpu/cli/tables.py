"""Opening a table of any supported format. pandas does the reading."""

import abc
import argparse
import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from aebgpu.cli.layout import Record, check_width, find_layout, records
from aebgpu.cli.limits import MAXIMA, check_limit
from aebgpu.cli.messages import count, listed, note, quoted
from aebgpu.cli.notation import MISSING, name_key, tidy

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (EOFError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error)


class Table(abc.ABC):
    """A file whose columns are known. Without a header, they are called by their position."""

    decimal: str | None

    def __init__(self, path: Path, header: Sequence[str] | None, width: int) -> None:
        self.path = path
        self.has_header = header is not None
        self.names = [tidy(name) or f"Unnamed: {i}" for i, name in enumerate(header or map(str, range(width)))]
        self._positions = {name: position for position, name in enumerate(self.names)}
        if repeated := [name for name, times in Counter(self.names).items() if times > 1]:
            raise ValueError(
                f"{path} has several columns called {quoted(repeated[0])}. Rename one; "
                "if that line is not the header, pass --skip-lines or --no-header."
            )

    @abc.abstractmethod
    def read(self, as_text: Collection[int] = ()) -> pd.DataFrame:
        """All rows, with the columns numbered from 0. Those in `as_text` keep their spelling, such as "007"."""

    def place(self, row: int) -> str:
        """Where the user finds a row of the frame."""
        return f"{self.path}, row {row + 1}"

    def position(self, name: str, reserved: Collection[str] = ()) -> int:
        """The column called `name`, or else the only one that differs from it in letter case and is not `reserved`."""
        if name in self._positions:
            return self._positions[name]
        alike = [position for position, other in enumerate(self.names) if name_key(other) == name_key(name)]
        if len(alike) == 1 and self.names[alike[0]] not in reserved:
            return alike[0]
        known = f"Its columns are {listed([*map(quoted, self.names)])}. If those are a title, pass --skip-lines."
        numbered = f"It has no header, so its columns are 0 to {len(self.names) - 1}. If it has one, pass --header."
        raise ValueError(f"{self.path} has no column {quoted(name)}. {known if self.has_header else numbered}")

    def select(self, references: Sequence[str]) -> list[int]:
        """The columns that a user gave by name or position. A name wins."""
        positions = (
            int(text)
            if text not in self._positions and text.isdecimal() and int(text) < len(self.names)
            else self.position(text)
            for text in references
        )
        return list(dict.fromkeys(positions))


def open_table(options: argparse.Namespace, known_names: Collection[str] = ()) -> Table:
    path = options.table
    check_limit(path, path.stat().st_size, "bytes")
    if not path.is_file():
        raise ValueError(f"{path} is a folder or a pipe. Pass a file.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".npz", ".feather", ".pkl"):
        raise ValueError(f"{path} is in a format that aebgpu does not read. Save it as CSV, Parquet or .npy.")
    if path.name.lower().endswith((".parquet", ".parquet.gzip", ".pq", ".npy")):
        return _BinaryTable(path, options.decimal)
    return _TextTable(path, options, known_names)


class _BinaryTable(Table):
    def __init__(self, path: Path, decimal: str | None) -> None:
        self.decimal = decimal
        frame = _read_array(path) if path.suffix.lower() == ".npy" else _read_parquet(path)
        is_numbered = [*map(str, frame.columns)] == [*map(str, range(frame.shape[1]))]
        super().__init__(path, None if is_numbered else [*map(str, frame.columns)], frame.shape[1])
        self._frame = frame.set_axis(range(frame.shape[1]), axis=1)

    def read(self, as_text: Collection[int] = ()) -> pd.DataFrame:
        for position, column in self._frame.items():
            if position not in as_text and pd.api.types.infer_dtype(column) == "decimal":
                self._frame[position] = column.astype(float)
            elif position in as_text or column.dtype.kind not in "iuf":
                self._frame[position] = column.astype(object).map(str, na_action="ignore")
        return self._frame


def _read_array(path: Path) -> pd.DataFrame:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not a readable .npy file: {error}") from error
    if array.ndim not in (1, 2):
        raise ValueError(f"{path} holds an array of shape {array.shape}. Save one of rows by columns.")
    _check_shape(path, len(array), array.shape[1] if array.ndim == 2 else 1)
    return pd.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False))


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file)
            _check_shape(path, parquet.metadata.num_rows, parquet.metadata.num_columns)
            frame = parquet.read().to_pandas()
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is not a readable Parquet file: {error}") from error
    return frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)


def _check_shape(path: Path, n_rows: int, n_columns: int) -> None:
    if n_rows * n_columns == 0:
        raise ValueError(f"{path} has no rows.")
    check_limit(path, n_columns, "columns")
    check_limit(path, n_rows * n_columns, "values")


class _TextTable(Table):
    def __init__(self, path: Path, options: argparse.Namespace, known_names: Collection[str]) -> None:
        self._encoding = options.encoding
        with _open_text(path, self._encoding) as file:
            self._layout = find_layout(path, file, options, known_names)
        self.decimal = self._layout.decimal
        super().__init__(path, self._layout.header, self._layout.width)

    def read(self, as_text: Collection[int] = ()) -> pd.DataFrame:
        width = self._layout.width
        try:
            frame = self._parse(set(range(width)) - self._layout.numeric | set(as_text))
        except pd.errors.ParserError as error:
            if "Calling read" in str(error):  # this is how pandas passes on Ctrl-C
                raise KeyboardInterrupt from error
            last_line = [record.line for record in self._records()][-1]  # raises at a ragged row
            if "EOF inside string" in str(error):
                raise ValueError(f"{self.path}, line {last_line} opens a quote that is never closed.") from error
            raise ValueError(f"{self.path}: {error}") from error
        _check_shape(self.path, len(frame), width)
        # pandas pads a short row and cuts a long one in silence.
        if frame[width - 1].notna().all() and self._is_one_full_line_each(len(frame)):
            return frame
        has_value = self._check_records()
        # Rows of bare delimiters go. Rows that spell out their missing values stay.
        return frame.dropna(how="all").set_axis(np.flatnonzero(has_value)).reindex(range(len(has_value)))

    def place(self, row: int) -> str:
        return f"{self.path}, line {next(itertools.islice(self._records(), row, None)).line}"

    def _parse(self, text_columns: set[int]) -> pd.DataFrame:
        layout = self._layout
        with _open_text(self.path, self._encoding) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # text among numbers is reported later, by line
            for _ in range(layout.lines_above_rows):
                file.readline()
            return pd.read_csv(
                file,
                sep=r"\s+" if layout.delimiter == " " else layout.delimiter,
                decimal=layout.decimal or ".",
                names=range(layout.width),
                usecols=range(layout.width),
                index_col=False,
                dtype=dict.fromkeys(text_columns, object),
                na_values=MISSING,
                keep_default_na=False,
                skipinitialspace=True,
                nrows=MAXIMA["values"] // layout.width + 1,
            )

    def _records(self) -> Iterator[Record]:
        with _open_text(self.path, self._encoding) as file:
            for record in records(file, self._layout.delimiter, self._layout.lines_above_rows):
                check_width(self.path, record, self._layout.width)
                yield record

    def _is_one_full_line_each(self, n_rows: int) -> bool:
        """Whether the rows are as many lines of the right width. This takes a fraction of `_check_records`'s time."""
        delimiter = self._layout.delimiter
        with _open_text(self.path, self._encoding) as file:
            lines = itertools.islice(file, self._layout.lines_above_rows, None)
            widths = (len(line.split()) if delimiter == " " else line.count(delimiter) + 1 for line in lines)
            is_full = sum(width == self._layout.width for width in itertools.islice(widths, n_rows)) == n_rows
            return is_full and all(map(str.isspace, lines))

    def _check_records(self) -> list[bool]:
        """Refuse a ragged row, note where rows and lines part ways, and say which rows have a value."""
        has_value, joined, empty = list[bool](), list[int](), list[int]()
        expected = self._layout.lines_above_rows + 1
        for line, fields in self._records():
            has_value.append(not MISSING.issuperset(fields))
            empty += range(expected, line)
            if n_breaks := "".join(fields).count("\n"):
                joined.append(line)
            expected = line + n_breaks + 1
        if empty:
            note(f"Skipped {count(len(empty), 'empty row')}, the first at {self.path}, line {empty[0]}.")
        if joined:  # two stray quotes turn the rows between them into one value, which looks like a real one
            note(f"{self.path}, line {joined[0]}: a quoted value runs over several lines, which are read as one row.")
        return has_value


@contextlib.contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    opener = _open_only_member if path.suffix.lower() == ".zip" else _OPENERS.get(path.suffix.lower(), open)
    try:
        with io.TextIOWrapper(opener(path, "rb"), encoding) as file:
            yield file
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or pass --encoding: "
            "Excel on Windows writes cp1252, or utf-16 for Unicode text."
        ) from error
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged or cut short: {error}.") from error


def _open_only_member(path: Path, _mode: str) -> Any:
    with zipfile.ZipFile(path) as archive:  # an open member keeps the file open
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not Path(member.filename).name.startswith(".")  # macOS adds hidden files
        ]
        if len(members) != 1:
            names = listed([quoted(member.filename) for member in members]) or "nothing"
            raise ValueError(f"{path} must hold one file, but holds {names}. Unpack it and pass the table.")
        check_limit(path, members[0].file_size, "bytes")
        return archive.open(members[0])
