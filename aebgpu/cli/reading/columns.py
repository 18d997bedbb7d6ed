"""Giving each column its type. Text is converted one distinct value at a time."""

import argparse
import re
import statistics

import numpy as np
import pandas as pd

from aebgpu.cli.messages import listed, note, place, quoted
from aebgpu.cli.reading import notation
from aebgpu.cli.reading.table import Form, Table

_KINDS_OF_DTYPE = {"M": "date", "m": "duration", **dict.fromkeys("biuf", "number")}
_BOOLEANS = {"true": True, "false": False}
_FEW = 10  # distinct numbers may be the names of categories
_TOTAL = re.compile(r" *((grand )?totals?|sum):? *", re.IGNORECASE)


def read_columns(table: Table, positions: dict, kinds: dict, form: Form, options: argparse.Namespace) -> pd.DataFrame:
    """The columns at `positions`, of the `kinds` given or else found, by name. What they show joins the `form`."""
    as_text = {name for name in positions if kinds.get(name, "number") != "number" or form.units.get(name) == "%"}
    cells, marks = table.read({positions[name] for name in as_text})
    if cells.empty:
        raise ValueError(f"{table.path} has no rows. If it has one line, and that is a row, pass --no-header.")
    for position, value in enumerate(cells.iloc[-1] if options.command != "predict" else ()):
        if isinstance(value, str) and _TOTAL.fullmatch(value) and (cells[position] == value).sum() == 1:
            raise ValueError(f"{place(cells.index, -1)}: {quoted(value)} marks a row of totals. Remove that row.")
    form.missing += options.missing
    form.not_missing += options.not_missing
    columns = {name: pd.Series(cells[position], name=name) for name, position in positions.items()}
    untyped = [name for name in columns if not _is(columns[name], kinds.get(name)) or form.units.get(name) == "%"]
    texts = {name: _Text(columns[name], kinds.get(name), form) for name in untyped}

    shown = {name: marks[position] for name, position in positions.items() if position in marks}
    shown |= {name: notation.decimal_mark(text.some) for name, text in texts.items() if text.kind == "number"}
    form.decimals = _settled(shown, options.decimal, form.decimals)
    expected = {name: options.date_order or form.date_orders.get(name) for name in texts if texts[name].kind == "date"}
    shown = {name: notation.date_order(texts[name].distinct.dropna(), order) for name, order in expected.items()}
    form.date_orders = _settled(shown, options.date_order, form.date_orders)
    columns |= {name: text.typed(table.delimiter == ";") for name, text in texts.items()}

    placeholders = pd.to_numeric(form.missing, errors="coerce")
    for name, column in columns.items():
        if form.missing and column.dtype.kind in "iuf":
            columns[name] = column.mask(column.isin(placeholders.astype("f4" if column.dtype == "f4" else "f8")))
    if gaps := [f"{quoted(name)} ({n:,})" for name, column in columns.items() if (n := pd.isna(column.values).sum())]:
        note(f"Missing values: {listed(gaps)}.")
    return pd.DataFrame(columns, copy=False)


def _is(column: pd.Series, kind: str | None) -> bool:
    own_kind = _KINDS_OF_DTYPE.get(column.dtype.kind, "text")
    return (kind or own_kind) == own_kind != "text" and not (own_kind == "number" and np.isinf(column.values).any())


def _settled(shown: dict[str, str], option: str | None, earlier: dict[str, str]) -> dict[str, str]:
    """For each column, the convention that it shows, or else the option, the training file's or its neighbours'."""
    clear = {name: each for name, each in shown.items() if each not in ("", notation.UNCLEAR)}
    if any((earlier.get(name) or each) != each for name, each in clear.items()):
        earlier = {}  # this file comes from elsewhere
    usual = next(iter(clear.values())) if len(set(clear.values())) == 1 else ""
    return {name: clear.get(name) or option or earlier.get(name) or shown[name] or usual for name in shown}


class _Text:
    """A column as its `distinct` texts, of which the missing ones are gaps, and each row's place among them."""

    def __init__(self, column: pd.Series, kind: str | None, form: Form) -> None:
        self._column = column
        self._form = form
        self._is_training = not form.names
        try:
            self._codes, values = pd.factorize(column)
        except TypeError:
            raise ValueError(f"Column {quoted(column.name)} holds lists. Split it, or pass it to --drop.") from None
        self._all = pd.Series(values.astype(str), dtype="string[pyarrow]").str.strip()
        self.distinct = self._all.mask(self._all.isin([*notation.MISSING, *form.missing]))
        self.some = self.distinct.dropna()[:: len(values) // 500 + 1].tolist()
        amounts = {text: found[1] for text in self.some if (found := notation.amount(text))}
        self._unit = statistics.mode(amounts.values() or [""])
        self._is_declared = kind == "category" or (column.dtype == "category" and not kind)
        self.kind = "category" if self._is_declared else kind or self._likely_kind(amounts)

    def typed(self, has_semicolons: bool) -> pd.Series:
        values = self.distinct.str.lower().map(_BOOLEANS)
        if self.kind == "category":
            values = self._categories(values)
        elif self.kind != "number" or not 0 < values.count() == self.distinct.count():
            values = self._numbers(has_semicolons) if self.kind == "number" else self._times()
            is_stray = values.isna() & self.distinct.notna() & ("stray" not in self._form.missing)
            cure = "Mend it, or pass it to --missing; --missing stray covers all such cells."
            cure += " If the column holds something else, pass it to --text or --drop." * self._is_training
            self._refuse(is_stray, f"is not a {self.kind} like the rest. {cure}")
        rows = pd.api.extensions.take(values.values, self._codes, allow_fill=True)
        return pd.Series(rows, self._column.index, rows.dtype)

    def _likely_kind(self, amounts: dict[str, str]) -> str:
        """That of most values. A few numbers with a unit, or beside a word that recurs ("3+"), name categories."""
        fits = {kind: len([*filter(re.compile(each).fullmatch, self.some)]) for kind, each in notation.TIMES.items()}
        alike = [text for text, unit in amounts.items() if unit == self._unit]
        others = np.flatnonzero(self.distinct.notna() & ~self.distinct.isin(alike))
        is_bare = re.fullmatch(f"%|{notation.CURRENCY}|", self._unit)
        if len(alike) > _FEW or (is_bare and np.isin(self._codes, others).sum() == len(others)):
            fits["number"] = len(alike)
        kind = max(fits, key=fits.__getitem__)
        are_booleans = self.some and all(text.lower() in _BOOLEANS for text in self.some)
        return "number" if are_booleans else kind if 2 * fits[kind] > len(self.some) else "category"

    def _categories(self, booleans: pd.Series) -> pd.Series:
        form = self._form
        if self._is_training and self._column.name in form.targets and "NA" not in form.missing + form.not_missing:
            self._refuse(self._all == "NA", "may be a class or a gap. Pass --not-missing NA or --missing NA.")
        kept = self.distinct.mask(self._all.isin(form.not_missing), self._all)
        return kept.mask(booleans.notna(), booleans.astype(str)).astype("category" if self._is_declared else object)

    def _numbers(self, has_semicolons: bool) -> pd.Series:
        name = self._column.name
        earlier = self._form.units.setdefault(name, self._unit if self._is_training else "")
        if self.some and earlier != self._unit and ((earlier and self._unit) or "%" in (earlier, self._unit)):
            self._refuse(self.distinct.notna(), f"differs from training, which had {earlier or 'no unit'}. Convert it.")
        if self._is_training and (code := next(filter(re.compile(r"0\d+").fullmatch, self.some), None)):
            note(f"Read {quoted(name)} as numbers, though it holds {quoted(code)}. If these are codes, use --text.")
        if (mark := self._form.decimals[name]) not in (".", ","):  # with semicolons, 1.234 is often 1234
            is_doubtful = self.distinct.str.contains(r"\d[.,]\d" if mark or has_semicolons else r"\d,\d")
            self._refuse(is_doubtful, "may have decimals or thousands. Pass its decimal mark, . or , to --decimal.")
        values = notation.read_numbers(self.distinct, "," if mark == "," else ".", self._unit)
        return values.mask(np.isinf(values))

    def _times(self) -> pd.Series:
        if (order := self._form.date_orders.get(self._column.name)) == "":
            is_short = self.distinct.str.match(notation.SHORT_DATE)
            self._refuse(is_short, "may begin with the day or the month. Pass --date-order dmy, mdy or ymd.")
        return notation.read_times(self.distinct, self.kind, order or "dmy")

    def _refuse(self, is_bad: pd.Series, problem: str) -> None:
        for code in np.flatnonzero(is_bad.fillna(False))[:1]:
            where = place(self._column.index, int(np.argmax(self._codes == code)))
            raise ValueError(f"{where}, column {quoted(self._column.name)}: {quoted(self._all[code])} {problem}")
