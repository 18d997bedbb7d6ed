"""Some rows of a table, read column by column as numbers or as text."""

import dataclasses
import re
from typing import Self

import numpy as np
import pandas as pd

from aebgpu.cli.messages import count, note, quoted
from aebgpu.cli.notation import MISSING, is_number, tidy, to_number
from aebgpu.cli.tables import Table

_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0$")
_TOTAL = re.compile(r" *((grand )?totals?|sum):? *", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Rows:
    table: Table
    frame: pd.DataFrame
    index: np.ndarray
    """Which rows of the frame these are. A selection shares the frame, which may fill much of the memory."""

    @classmethod
    def read(cls, table: Table, as_text: list[int]) -> Self:
        frame = table.read(as_text)
        return cls(table, frame, np.arange(len(frame)))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, selection: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, index=self.index[selection])

    def place(self, row: int, position: int) -> str:
        return f"{self.table.place(self.index[row])}, column {quoted(self.table.names[position])}"

    def texts(self, position: int) -> np.ndarray:
        """Tidy strings, with "" for a missing value. 3.0 is "3", as an export with gaps writes whole numbers."""
        codes, distinct = pd.factorize(self.frame[position].iloc[self.index])
        texts = (_WHOLE_NUMBER.sub(r"\1", tidy(str(value))) for value in distinct)
        return np.array([*("" if text in MISSING else text for text in texts), ""], dtype=object)[codes]

    def numbers(self, position: int, cure: str = "") -> np.ndarray:
        """Finite numbers, with NaN for a missing value. Anything else is an error."""
        numbers, is_text = self._parse(position)
        if (is_bad := is_text | np.isinf(numbers)).any():
            row = int(is_bad.argmax())
            text = self[row : row + 1].texts(position)[0]
            if is_number(text):
                cure = f" The decimal mark was taken to be {self.table.decimal!r}; --decimal sets it."
            raise ValueError(f"{self.place(row, position)}: {quoted(text)} is not a finite number. Mend it.{cure}")
        return numbers

    def is_missing(self, position: int) -> np.ndarray:
        numbers, is_text = self._parse(position)
        return np.isnan(numbers) & ~is_text

    def is_mostly_numbers(self, position: int) -> bool:
        numbers, is_text = self._parse(position)
        return bool(np.count_nonzero(~np.isnan(numbers)) > np.count_nonzero(is_text))

    def with_targets(self, positions: list[int]) -> Self:
        """The rows that have every target. The others are counted aloud."""
        self._refuse_totals()
        lacks = np.any([self.is_missing(position) for position in positions], axis=0)
        if lacks.all():
            raise ValueError(f"{self.table.path} has no row with a target.")
        if lacks.any():
            first = self.table.place(self.index[lacks.argmax()])
            note(f"Left out {count(lacks.sum(), 'row')} without a target, the first at {first}.")
        return self[~lacks]

    def _refuse_totals(self) -> None:
        """A spreadsheet's row of sums would count as one enormous outlier."""
        for position, value in enumerate(self.frame.iloc[self.index[-1]]):
            if isinstance(value, str) and _TOTAL.fullmatch(value) and (self.frame[position] == value).sum() == 1:
                place = self.place(len(self) - 1, position)
                raise ValueError(f"{place}: {quoted(value)} marks a row of totals. Remove that row.")

    def _parse(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Each value as a number or NaN, and whether it is text."""
        column = self.frame[position]
        if column.dtype.kind in "iuf":
            return column.to_numpy(np.float64, na_value=np.nan)[self.index], np.zeros(len(self), bool)
        codes, distinct = pd.factorize(column.iloc[self.index])
        values = [*(tidy(value) if isinstance(value, str) else value for value in distinct), ""]  # code -1 is missing
        numbers = np.array([to_number(v, self.table.decimal) if isinstance(v, str) else v for v in values], np.float64)
        is_text = np.isnan(numbers) & np.array([value not in MISSING for value in values])
        return numbers[codes], is_text[codes]
