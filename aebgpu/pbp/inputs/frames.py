"""A DataFrame of any library, read one column at a time, or a few rows at a time."""

import collections
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_dataframe, is_polars_dataframe, is_polars_lazyframe, is_pyarrow_table

from aebgpu.kernels.caching import cached_property

FEW_ROWS = 16
"""So many are quicker to read as Python objects than column by column."""
_WIDEST_STACK = 512
_DECLARED = nw.Categorical, nw.Enum


class Coded(NamedTuple):
    """A column of text or other objects, so that each distinct value is looked at once."""

    places: np.ndarray
    """Of each row's value among `distinct`."""
    distinct: list[Any]
    is_declared: bool = False
    """Whether its type is the library's one for categories."""


Values = np.ndarray | Coded


class _Numbering(dict[Any, int]):
    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]


def coded(values: Values) -> Coded:
    """It raises a TypeError for lists and the like."""
    if isinstance(values, Coded):
        return values
    if values.dtype == object:
        numbering = _Numbering()
        return Coded(np.fromiter(map(numbering.__getitem__, values), np.int32, len(values)), list(numbering))
    distinct, places = np.unique(values, return_inverse=True)
    if distinct.dtype.kind in "mM":
        distinct = distinct.astype(f"{distinct.dtype.char}8[us]")  # whose list holds Python's own types
    return Coded(places, distinct.tolist())


def is_frame(X: Any) -> bool:
    if is_polars_lazyframe(X):
        raise ValueError("X is a LazyFrame. Pass X.collect().")
    return is_pandas_dataframe(X) or is_polars_dataframe(X) or is_pyarrow_table(X)


def tidy(text: str) -> str:
    """Remove differences that nobody sees: outer spaces, no-break spaces and composed or separate accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


class Frame:
    """Columns that may be of any type. `of` gives the subclass for a library's frame, or for a NumPy array."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self.shape: tuple[int, ...] = native.shape
        if len(self.shape) != 2 or 0 in self.shape:
            raise ValueError(f"X has shape {self.shape}, but needs 2 dimensions, with a row and a column at least.")

    @staticmethod
    def of(native: Any) -> "Frame":
        if isinstance(native, np.ndarray):
            return _ArrayFrame(native)
        if is_pandas_dataframe(native):
            return _PandasFrame(native)
        return _ArrowFrame(nw.from_native(native, eager_only=True))

    @cached_property
    def names(self) -> list[str] | None:
        """None if no column's name is text."""
        labels = self._labels()
        return list(map(str, labels)) if any(isinstance(label, str) for label in labels) else None

    def rows(self, rows: slice) -> "Frame":
        is_all = rows.stop - rows.start == self.shape[0]
        return self if is_all else type(self)(getattr(self._native, "iloc", self._native)[rows])

    def values(self, position: int) -> Values:
        """Numbers, `datetime64` in UTC or `timedelta64`, without a copy if that is possible; or else codes."""
        try:
            values = self._values(position)
            if isinstance(values, np.ndarray) and values.ndim > 1:  # as polars gives arrays and structs
                raise TypeError
            return values if isinstance(values, Coded) or values.dtype.kind in "biufmM" else coded(values)
        except (TypeError, NotImplementedError):
            name = self.names[position] if self.names else position
            raise ValueError(
                f"Column {name!r} holds lists or the like. Give each of their parts a column, or drop it."
            ) from None

    def cells(self) -> Sequence[Sequence[Any]]:
        """Each row's values, as Python objects."""
        raise NotImplementedError

    def positions(self, wanted: list[str]) -> Sequence[int]:
        """Where the `wanted` columns are. A name that is not there exactly may differ in its letter case and spaces."""
        names = self.names or []
        if names == wanted:
            return range(len(names))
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
            raise repeated_column(repeated[0])
        return [place for (place,) in found]

    def _labels(self) -> list[Any]:
        return []

    def _values(self, position: int) -> Values:
        raise NotImplementedError


class _ArrayFrame(Frame):
    def cells(self) -> Sequence[Sequence[Any]]:
        return self._native.tolist()

    def _values(self, position: int) -> Values:
        return self._native[:, position]


class _PandasFrame(Frame):
    def cells(self) -> Sequence[Sequence[Any]]:
        return [[array[row] for array in self._arrays] for row in range(self.shape[0])]

    def _labels(self) -> list[Any]:
        return self._native.columns.tolist()

    def _values(self, position: int) -> Values:
        array = self._arrays[position]
        if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
            return array
        series = self._native.iloc[:, position]
        if series.dtype.kind not in "OU":
            return nw.from_native(series.rename(None), series_only=True).to_numpy()
        places, distinct = series.factorize()  # a gap is at −1
        is_declared = series.dtype.name.startswith(("category", "dictionary"))
        return Coded(places.astype(np.int32) + 1, [None, *distinct.tolist()], is_declared)

    @cached_property
    def _arrays(self) -> list[Any]:
        """The public way builds a Series for each column, which takes longer than predicting a row."""
        if hasattr(self._native, "_iter_column_arrays"):
            return list(self._native._iter_column_arrays())
        return [series.array for _, series in self._native.items()]


class _ArrowFrame(Frame):
    """A polars or an Arrow table, through narwhals."""

    def cells(self) -> Sequence[Sequence[Any]]:
        return self._native.rows()

    def _labels(self) -> list[Any]:
        return self._native.columns

    def _values(self, position: int) -> Values:
        assert self.names is not None
        series = self._native.get_column(self.names[position])
        dtype = series.dtype
        if dtype in (nw.Int128, nw.UInt128):  # which NumPy lacks
            return series.cast(nw.Float64).to_numpy()
        if dtype not in (nw.String, *_DECLARED):
            return series.to_numpy()
        text = series.cast(nw.String).fill_null("")
        distinct = text.unique().to_list()
        places = text.replace_strict(distinct, list(range(len(distinct))), return_dtype=nw.Int32)
        return Coded(places.to_numpy(), distinct, dtype in _DECLARED)


def repeated_column(name: str) -> ValueError:
    return ValueError(f"X has more than one column called {name!r}. Rename or drop the others.")


class ColumnStack:
    """Columns of numbers as a table, whose rows are put together only when they are read."""

    def __init__(self, columns: Sequence[np.ndarray]) -> None:
        self._columns = columns
        self.shape = len(columns[0]), len(columns)

    def __getitem__(self, index: Any) -> np.ndarray:
        if isinstance(index, tuple):
            rows, position = index
            return self._columns[position][rows]
        return np.array([column[index] for column in self._columns], np.float64).T


def stacked(columns: Sequence[np.ndarray]) -> Any:
    """A table of the `columns`. Every read of a `ColumnStack` takes time for each column, so a wide one is copied."""
    if len(columns) <= _WIDEST_STACK:
        return ColumnStack(columns)
    return np.array(columns, np.result_type(np.float32, *{column.dtype for column in columns})).T
