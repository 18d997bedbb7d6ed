"""Opening a table of any supported format."""

import argparse
import bz2
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import pyarrow.parquet
from python_calamine import CalamineError

from aebgpu.cli.messages import listed, note, quoted
from aebgpu.cli.reading.table import Table, check_limits, name_key
from aebgpu.cli.reading.text import TextTable

COMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = EOFError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error
_LIKE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def open_table(options: argparse.Namespace, names: Collection[str] = (), had_header: bool | None = None) -> Table:
    """A first row that holds the expected `names` is a header. `had_header` is of the training file."""
    path = options.table
    suffix = path.suffix.lower()
    check_limits(path, {"bytes": path.stat().st_size})
    if not path.is_file() or suffix in (".npz", ".feather", ".pkl", ".json", ".zst"):
        raise ValueError(f"{path} is not a file that aebgpu reads. Pass one of text, Excel, Parquet or .npy.")
    if not path.name.lower().endswith((".parquet", ".parquet.gzip", ".pq", ".npy")):
        sheet = _sheet_as_text(path, options.sheet) if suffix in (".xlsx", ".xlsm", ".xls", ".ods") else None
        opener = (lambda: _open_text(path, options.encoding)) if sheet is None else lambda: io.StringIO(sheet)
        return TextTable(opener, options, set(map(name_key, names)), had_header)
    frame = _read_array(path) if suffix == ".npy" else _read_parquet(path)
    header = None if [*map(str, frame)] == [*map(str, range(frame.shape[1]))] else list(frame)
    frame.index = pd.RangeIndex(1, len(frame) + 1, name=f"{path}, row")
    frame.columns = range(frame.shape[1])
    return Table(path, header, frame.shape[1], frame)


@contextlib.contextmanager
def _blamed_for(path: Path, *errors: Any) -> Iterator[None]:
    try:
        yield
    except errors + _DAMAGE as error:
        raise ValueError(f"{path} is damaged, cut short, or not what its name says: {error}") from error


def _read_array(path: Path) -> pd.DataFrame:
    with _blamed_for(path, ValueError):
        array = np.atleast_1d(np.lib.format.open_memmap(path, mode="r"))
    check_limits(path, {"columns": array[:1].size, "values": array.size})
    return pd.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False))


def _read_parquet(path: Path) -> pd.DataFrame:
    """Text is read as a dictionary, so that a long value takes its room once, however often it is repeated."""
    with path.open("rb") as file, _blamed_for(path, pyarrow.ArrowException, OSError):
        metadata = pyarrow.parquet.read_metadata(file)
        groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        values = sum(group.column(i).num_values for group in groups for i in range(group.num_columns))
        size = sum(group.total_byte_size for group in groups)
        check_limits(path, {"columns": metadata.num_columns, "values": values, "bytes": size})
        texts = [field.name for field in metadata.schema.to_arrow_schema() if field.type in ("string", "large_string")]
        frame = pyarrow.parquet.ParquetFile(file, read_dictionary=texts).read().to_pandas()
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    return frame.astype({name: object for name in texts if name in frame})


def _sheet_as_text(path: Path, sheet: str | None) -> str:
    """A sheet has titles and typed-in values as a text file has. Its row numbers become the line numbers."""

    def text(cell: Any) -> str:
        spelling = " ".join(str(cell).splitlines())
        return f"{spelling}0" if isinstance(cell, float) and _LIKE_THOUSANDS.fullmatch(spelling) else spelling

    with _blamed_for(path, CalamineError):
        members = zipfile.ZipFile(path).infolist() if zipfile.is_zipfile(path) else []
        check_limits(path, {"bytes": sum(member.file_size for member in members)})
        with pd.ExcelFile(path, engine="calamine") as book:
            if sheet not in book.sheet_names and (sheet or len(book.sheet_names) > 1):
                note(f"{path} has the sheets {listed([*map(quoted, book.sheet_names)])}. --sheet chooses one.")
            cells = pd.read_excel(book, sheet or 0, header=None, dtype=object, na_filter=False)
    return cells.map(text).to_csv(header=False, index=False, lineterminator="\n")


@contextlib.contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    opener = (COMPRESSORS | {".zip": _open_only_member}).get(path.suffix.lower(), open)
    codec = re.sub("(?i)^utf.?8$", "utf-8-sig", encoding)  # the same, less a byte-order mark
    try:
        with _blamed_for(path), io.TextIOWrapper(opener(path, "rb"), codec) as file:
            yield file
    except (UnicodeError, LookupError) as error:
        cure = "Save it as UTF-8, or pass --encoding: Excel on Windows writes cp1252, or utf-16 for Unicode text."
        raise ValueError(f"{path} is not {encoding} text. {cure}") from error


def _open_only_member(path: Path, _mode: str) -> Any:
    with zipfile.ZipFile(path) as archive:  # an open member keeps the file open; macOS adds hidden ones
        names = [name for name in archive.namelist() if name[-1] != "/" and not Path(name).name.startswith(".")]
        if len(names) != 1:
            raise ValueError(f"{path} must hold one file, not {len(names):,}. Unpack it and pass the table.")
        return archive.open(names[0])
