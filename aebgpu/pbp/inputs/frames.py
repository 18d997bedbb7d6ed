"""A DataFrame of any library, as one NumPy array for each column."""

import collections
import unicodedata
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe, is_pyarrow_table

_FEW_ROWS = 16  # are quicker as Python objects than column by column
_WIDEST_STACK = 512


def is_frame(X: Any) -> bool:
    return is_pandas_dataframe(X) or is_polars_dataframe(X) or is_pyarrow_table(X)


def tidy(text: str) -> str:
    """Remove differences that nobody sees: outer spaces, no-break spaces and composed or separate accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


class Frame:
    """A pandas, polars or Arrow table, or a two-dimensional array of objects."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self.shape: tuple[int, ...] = native.shape
        if 0 in self.shape:
            raise ValueError(f"X has shape {self.shape}, but needs at least one row and one column.")
        self._cells = native if isinstance(native, np.ndarray) else None
        self._wrapped: Any = None
        if self.shape[0] <= _FEW_ROWS and is_pandas_dataframe(native):
            self._cells = native.to_numpy(object)

    @property
    def names(self) -> list[str] | None:
        """None unless every column's name is text."""
        if isinstance(self._native, np.ndarray):
            return None
        names = self._native.columns.tolist() if is_pandas_dataframe(self._native) else self._frame.columns
        return names if all(isinstance(name, str) for name in names) else None

    def rows(self, rows: slice) -> "Frame":
        if rows.stop - rows.start == self.shape[0]:
            return self
        return Frame(self._native[rows] if isinstance(self._native, np.ndarray) else self._frame[rows].to_native())

    def values(self, position: int) -> np.ndarray:
        """The column, without a copy where that is possible."""
        return self.typed_values(position) if self._cells is None else self._cells[:, position]

    def typed_values(self, position: int) -> np.ndarray:
        """Numbers, `datetime64` in UTC, `timedelta64` or objects."""
        values = self._frame[:, position].to_numpy()
        return values if values.ndim == 1 and values.dtype.kind != "V" else np.fromiter(map(list, values), object)

    def is_declared_category(self, position: int) -> bool:
        return self._frame[:, position].dtype in (nw.Categorical, nw.Enum)

    def positions(self, wanted: Sequence[str]) -> list[int]:
        """Where the `wanted` columns are. A name that is not there exactly may differ in its letter case and spaces."""
        names = self.names or []
        if names == wanted:
            return list(range(len(names)))
        exact = collections.defaultdict(list)
        for position, name in enumerate(names):
            exact[name].append(position)
        similar: dict[str, list[int]] = collections.defaultdict(list)
        if not all(name in exact for name in wanted):
            for name in exact.keys() - set(wanted):
                similar[tidy(name).casefold()] += exact[name]

        found = [exact.get(name) or similar.pop(tidy(name).casefold(), []) for name in wanted]
        if missing := [name for name, places in zip(wanted, found, strict=True) if not places]:
            raise ValueError(f"X lacks the columns {missing[:10]}, which the model was fitted with.")
        if repeated := [name for name, places in zip(wanted, found, strict=True) if len(places) > 1]:
            raise _repeated(repeated[0])
        return [place for (place,) in found]

    @property
    def _frame(self) -> Any:
        if self._wrapped is None:
            if is_pandas_dataframe(self._native) and not self._native.columns.is_unique:
                raise _repeated(self._native.columns[self._native.columns.duplicated()][0])
            self._wrapped = nw.from_native(self._native, eager_only=True)
        return self._wrapped


def _repeated(name: object) -> ValueError:
    return ValueError(f"X has more than one column called {name!r}. Rename or drop the others.")


class ColumnStack:
    """Columns of numbers as a table, whose rows are put together only when they are read."""

    def __init__(self, columns: Sequence[np.ndarray]) -> None:
        self._columns = columns
        self.shape = len(columns[0]), len(columns)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            return self._columns[index[1]][index[0]]
        return np.array([column[index] for column in self._columns], np.float64).T


def stacked(columns: Sequence[np.ndarray]) -> Any:
    """A table of the `columns`. Every read of a `ColumnStack` takes time for each column, so a wide one is copied."""
    is_narrow = len(columns) <= _WIDEST_STACK and len(columns[0]) > _FEW_ROWS
    return ColumnStack(columns) if is_narrow else np.array(columns, np.float64).T
