"""A column of categories: flags for the common ones, and for all of them the mean of their targets."""

import dataclasses
import datetime
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.pbp.inputs.frames import Coded, Values, tidy
from aebgpu.pbp.inputs.kinds import NUMBER_TYPES, Column, is_gap

FOLDS = 5
"""A training row's category is described by the other folds' rows, so that it does not give its own target away."""
MAX_CATEGORIES = 250_000
"""Rarer ones count as unseen."""
UNSEEN = -1
_FEW = 32  # categories all get flags, and need no means
_MOST_FLAGS = 128
_LEAST_ROWS_FOR_A_FLAG = 3
_PRIOR_ROWS = 5  # a category's mean starts as this many rows at the overall one
_SPECIAL = 2  # a gap and an unseen category come first in the tallies
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0$")
_NUMERAL = re.compile(r"-?\d+(\.\d+)?|true|false", re.IGNORECASE)
_NEVER_CATEGORIES = list, dict, set, np.ndarray, datetime.date, datetime.time, datetime.timedelta
_CASE_ROWS = 10  # at least, in each of two letter cases, to tell them apart
_CLEAR_DIFFERENCE = 20  # squared standard errors


def spelling(value: Any) -> str:
    """One spelling for what libraries and exports respell: 3.0 is "3". A gap is empty."""
    if not isinstance(value, str):
        value = "" if is_gap(value) else str(value.item() if isinstance(value, np.generic) else value)
    text = tidy(value)
    return _WHOLE_NUMBER.sub(r"\1", text) if text.endswith(".0") else text


def counted(values: Coded, kept: np.ndarray | slice = slice(None)) -> Counter[str]:
    """How many of the `kept` rows have each spelling. Gaps do not count."""
    counts = Counter[str]()
    rows = np.bincount(values.places[kept], minlength=len(values.distinct)).tolist()
    for text, count in zip(map(spelling, values.distinct), rows, strict=True):
        if text and count:
            counts[text] += count
    return counts


@dataclass(frozen=True, eq=False)
class Category(Column):
    names: tuple[str, ...]
    """The most common first. A row's number is its category's place here."""
    flags: int
    """How many of the first places get a flag."""
    keeps_case: bool
    tallies: Tensor
    """(folds, 2 + names, 1 + summaries): the rows' weight, then their weighted sums. It is empty if none is kept."""

    kind: ClassVar[str] = "category"

    @classmethod
    def learn(
        cls, name: str, counts: Counter[str], keeps_case: bool, most_flags: int, growing: bool
    ) -> tuple[Self, bool]:
        """The column without tallies, and whether it needs them. If `growing`, it leaves room for more categories."""
        merged = _merged(counts, keeps_case)
        names = _commonest(merged, MAX_CATEGORIES)
        flags = _FEW if growing else len(names)
        if len(names) > _FEW:
            flags = min(sum(count >= _LEAST_ROWS_FOR_A_FLAG for count in merged.values()), _MOST_FLAGS)
        flags = min(flags, most_flags)
        column = cls(name, names, flags, keeps_case, torch.empty(0, 0, 0, dtype=torch.float64))
        return column, growing or flags < len(names)

    @property
    def levels(self) -> list[range]:
        return [range(UNSEEN, self.flags), *[range(0)] * self.tallies.shape[2]]

    @property
    def description(self) -> str:
        return f"category of {len(self.names):,} values"

    def read(self, values: Values) -> np.ndarray:
        return super().read(values).astype(np.float32)

    def number(self, value: Any) -> float:
        key = spelling(value) if self.keeps_case else spelling(value).casefold()
        if key in self._places:
            return self._places[key]
        if not key:
            return math.nan
        if isinstance(value, _NEVER_CATEGORIES) or (isinstance(value, NUMBER_TYPES) and not self._may_be_numbers):
            raise self._retyped(value)
        return UNSEEN

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        """How far the category's means are to be trusted, and those means."""
        if not self.tallies.numel():
            return []
        if folds is None:
            return list(self._table.index_select(0, _slots(own)).unbind(1))
        return list(self._left_out_tables.to(own.device)[folds, _slots(own)].unbind(1))

    def unseen(self, values: Coded) -> Counter[str]:
        """`counted`, for the categories that are new."""
        counts = counted(values, self.read(values) == UNSEEN)
        is_text = all(isinstance(value, str) or is_gap(value) for value in values.distinct)
        if not (self.names or is_text or values.is_declared):
            raise ValueError(
                f"Column {self.name!r} had no value and no type in the first call, and was taken for text. "
                "Start again with the column's type set, as by astype(float)."
            )
        return counts

    def grown(self, unseen: Counter[str]) -> Self:
        """With those categories too, if it has flags to spare or keeps tallies."""
        new = _commonest(_merged(unseen, self.keeps_case), MAX_CATEGORIES - len(self.names))
        keeps_tallies = self.tallies.numel() > 0
        if not new or not (keeps_tallies or len(self.names) < self.flags):
            return self
        tallies = torch.nn.functional.pad(self.tallies, (0, 0, 0, len(new))) if keeps_tallies else self.tallies
        return dataclasses.replace(self, names=self.names + new, tallies=tallies)

    def tally(self, own: np.ndarray, terms: np.ndarray, folds: np.ndarray, fold_count: int) -> Tensor:
        """`tallies` for rows with the numbers `own` and the `terms` (rows, 1 + summaries)."""
        size = _SPECIAL + len(self.names)
        cells = folds.astype(np.int64) * size + _slots(torch.from_numpy(own)).numpy()
        sums = [np.bincount(cells, term, fold_count * size) for term in terms.T]
        return torch.from_numpy(np.stack(sums, -1)).view(fold_count, size, -1)

    @cached_property
    def _table(self) -> Tensor:
        return _described(self.tallies.sum(0))

    @cached_property
    def _left_out_tables(self) -> Tensor:
        return _described(self.tallies.sum(0) - self.tallies)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def _may_be_numbers(self) -> bool:
        return not self.names or any(map(_NUMERAL.fullmatch, self.names))


def case_matters(values: Coded, kept: np.ndarray | slice, counts: Counter[str], target: np.ndarray) -> bool:
    """Whether two common spellings that differ only in letter case go with clearly different targets."""
    families = defaultdict(list)
    for text in _commonest(counts, len(counts)):
        families[text.casefold()].append(text)
    rivals = (family[:2] for family in families.values() if len(family) > 1)
    pairs = [(usual, other) for usual, other in rivals if counts[other] >= max(counts[usual] / 4, _CASE_ROWS)]
    if not pairs:
        return False

    totals: dict[str, float] = defaultdict(float)
    sums = np.bincount(values.places[kept], target, len(values.distinct))
    for value, total in zip(values.distinct, sums, strict=True):
        totals[spelling(value)] += total
    variance = target.var()

    def differ(usual: str, other: str) -> bool:
        difference = totals[usual] / counts[usual] - totals[other] / counts[other]
        squared_error = variance * (1 / counts[usual] + 1 / counts[other])
        return bool(difference**2 > _CLEAR_DIFFERENCE * squared_error > 0)

    return any(differ(*pair) for pair in pairs)


def _merged(counts: Counter[str], keeps_case: bool) -> Counter[str]:
    merged = Counter[str]()
    for text, count in counts.items():
        merged[text if keeps_case else text.casefold()] += count
    return merged


def _commonest(counts: Counter[str], most: int) -> tuple[str, ...]:
    """Ties go by the alphabet, so that neither the rows' order nor the library has a say."""
    return tuple(sorted(sorted(counts), key=counts.__getitem__, reverse=True)[:most])


def _slots(own: Tensor) -> Tensor:
    return torch.where(own.isnan(), -_SPECIAL, own).long() + _SPECIAL


def _described(tallies: Tensor) -> Tensor:
    """n / (n + n₀), and (Σ y − n ȳ) / (n + n₀) for each summary y, where ȳ is its mean over all categories."""
    weight = tallies[..., :1]
    sums = tallies[..., 1:]
    overall_mean = sums.sum(-2, keepdim=True) / weight.sum(-2, keepdim=True).clamp(min=1e-30)
    excess = sums - weight * overall_mean
    return torch.cat([weight, excess], -1) / (weight + _PRIOR_ROWS)
