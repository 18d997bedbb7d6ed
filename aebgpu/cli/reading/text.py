"""Delimited or space-aligned text. Each line is checked on its way to pandas, which pads and cuts rows in silence."""

import argparse
import itertools
import re
import types
import warnings
from collections.abc import Callable, Iterator

import pandas as pd

from aebgpu.cli.messages import count, quoted
from aebgpu.cli.reading.layout import Layout, split, squeezed
from aebgpu.cli.reading.notation import MISSING, decimal_mark
from aebgpu.cli.reading.table import Table, check_limits

_BLOCK = 2**18  # characters
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d*)")  # and no code such as 007
_RAGGED = "Mend it or, if the table was misread, pass --delimiter or --skip-lines."


class TextTable(Table):
    def __init__(self, opener: Callable, options: argparse.Namespace, keys: set[str], had_header: bool | None) -> None:
        self._open = opener
        self._joined = ""
        self._keeps_empty_rows = options.command == "predict"
        n_lines = size = 1
        with opener() as file:  # first a block at a time, however far the file expands
            while block := file.read(_BLOCK):
                n_lines += block.count("\n")
                size += len(block)
                check_limits(options.table, {"bytes": size, "values": n_lines, "characters a line": size // n_lines})
        with opener() as file:  # 300 lines, or as few as 10 long ones
            lines = [*itertools.islice(file, (options.skip_lines or 0) + 10), *file.readlines(_BLOCK)[:290]]
        self._layout = layout = Layout(lines, options, keys, had_header)
        check_limits(options.table, {"columns": layout.width, "values": n_lines * layout.width})
        super().__init__(options.table, layout.header, layout.width)
        self.delimiter = layout.delimiter

    def read(self, as_text: set[int]) -> tuple[pd.DataFrame, dict[int, str]]:
        """pandas converts the columns that begin with plain numbers, and leaves the others as text."""
        samples = [set(cells) - MISSING for cells in zip(*self._layout.sample, strict=True)]
        marks = [decimal_mark(texts) for texts in samples]
        decimal = "," if marks.count(",") > marks.count(".") and self.delimiter != "," else "."
        patterns = [re.compile(rf"[-+\d{decimal}eE]+") if mark == decimal else _WHOLE for mark in marks]
        plain = {at for at, texts in enumerate(samples) if texts and all(map(patterns[at].fullmatch, texts))} - as_text
        is_long = any(len(text) > 16 for at in plain for text in samples[at])  # older pandas would round it
        rows = self._checked_rows(starts := list[int]())
        warnings.filterwarnings("ignore", category=pd.errors.DtypeWarning)
        try:
            frame = pd.read_csv(
                types.SimpleNamespace(read=lambda _size: "".join(itertools.islice(rows, 256)), __iter__=None),
                sep=self.delimiter,
                decimal=decimal,
                names=range(len(self.names)),
                dtype=dict.fromkeys(set(range(len(self.names))) - plain, object),
                na_values=dict.fromkeys(plain, MISSING),
                keep_default_na=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                **{"float_precision": "round_trip"} if is_long and pd.__version__ < "3.1" else {},
            )
        except pd.errors.ParserError as error:  # "Calling read failed" is how pandas passes on Ctrl-C
            raise KeyboardInterrupt if "Calling read" in str(error) else error from None
        # Further down there may have been text or, after whole numbers, thousands such as 1.200.
        odd = {at for at in plain if frame[at].dtype.kind not in "iuf"}
        odd |= {at for at in plain - odd if not marks[at] and (frame[at] % 1 > 0).any()}
        frame.index = pd.Index(starts, name=f"{self.path}, line")
        return self.read(as_text | odd) if odd else (frame, {at: marks[at] for at in plain})

    def _checked_rows(self, starts: list[int]) -> Iterator[str]:
        """The text of each row, whose line joins the `starts`."""
        blank = ' \t\n"' + self.delimiter
        header = None
        with self._open() as file:
            lines = itertools.islice(enumerate(squeezed(file, self.delimiter), 1), self._layout.lines_above, None)
            for line, text in lines:
                unquoted = "".join(text.split('"')[::2]) if '"' in text else text
                width = unquoted.count(self.delimiter) + 1
                if unquoted is not text and (width != len(self.names) or not unquoted.endswith("\n")):
                    width = len(next(split(self._continued(pieces := [text], lines, line), self.delimiter)))
                    text = "".join(pieces)
                if not text.strip(blank) and not (self._keeps_empty_rows and width == len(self.names)):
                    continue
                if width != len(self.names):
                    found = f"{count(width, 'value')} where the table has {len(self.names)}: {quoted(text.strip())}"
                    raise ValueError(f"{self.path}, line {line} has {found}. {_RAGGED}")
                if text.removeprefix("\ufeff") == header:
                    raise ValueError(f"{self.path}, line {line} repeats the header. Remove it.")
                if self.has_header and header is None:
                    header = text
                else:
                    starts.append(line)
                    yield text

    def _continued(self, pieces: list[str], lines: Iterator[tuple[int, str]], line: int) -> Iterator[str]:
        """A line and, while a quote is open, the next ones, which join the `pieces`. Two stray quotes join rows too."""
        yield pieces[0]
        self._joined = self._joined or f"{self.path}, line {line}: a quoted value runs over several lines, as one row."
        warnings.warn(self._joined, stacklevel=1)  # which is shown once
        for _, text in lines:
            pieces.append(text)
            yield text
        raise ValueError(f"{self.path}, line {line} opens a quote that is never closed.")
