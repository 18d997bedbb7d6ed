"""Some rows of a table, read column by column as numbers or as text."""

import dataclasses
import re
from collections import Counter
from typing import Self

import numpy as np
import pandas as pd

from aebgpu.cli.messages import count, note, quoted
from aebgpu.cli.notation import MISSING, category, is_number, tidy, to_number
from aebgpu.cli.tables import Table

_MOST_NUMBERED_CATEGORIES = 10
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
        """Tidy strings, with "" for a missing value."""
        codes, distinct = pd.factorize(self.frame[position].iloc[self.index])
        texts = (category(str(value)) for value in distinct)
        return np.array([*("" if text in MISSING else text for text in texts), ""], dtype=object)[codes]

    def numbers(self, position: int, cure: str = "") -> np.ndarray:
        """Finite numbers, with NaN for a missing value. Anything else is an error."""
        numbers, is_text = self._parse(position)
        if (is_bad := is_text | np.isinf(numbers)).any():
            row = int(is_bad.argmax())
            text = self[row : row + 1].texts(position)[0]
            if is_number(text):
                cure = f" If the decimal mark was misjudged, pass --decimal.{cure}"
            raise ValueError(f"{self.place(row, position)}: {quoted(text)} is not a finite number. Mend it.{cure}")
        return numbers

    def spellings(self, position: int) -> np.ndarray:
        """The texts of a column that was read as text. A column of numbers has lost them."""
        return self[:0].texts(position) if self.frame[position].dtype.kind in "iuf" else self.texts(position)

    def is_missing(self, position: int) -> np.ndarray:
        numbers, is_text = self._parse(position)
        return np.isnan(numbers) & ~is_text

    def is_numeric(self, position: int) -> bool:
        """Whether most values are numbers, or many distinct ones stand among a few words such as "None"."""
        if self.frame[position].dtype.kind in "iuf":
            return not self.is_missing(position).all()
        times = Counter(filter(None, self.texts(position)))
        numbers = [n for text, n in times.items() if is_number(text)]
        return 2 * sum(numbers) > times.total() or len(numbers) > max(len(times) / 2, _MOST_NUMBERED_CATEGORIES)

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
