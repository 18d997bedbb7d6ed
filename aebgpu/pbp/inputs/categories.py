"""A column of categories: flags for the common ones, and for all of them the mean of their targets."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from aebgpu.kernels.caching import cached_property
from aebgpu.pbp.inputs.frames import tidy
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


class _Numbering(dict[Any, int]):
    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]


def factorise(values: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    """For each value its place among the distinct ones, and those. It raises a TypeError for lists and the like."""
    if values.dtype != object:
        distinct, places = np.unique(values, return_inverse=True)
        return places, list(distinct)
    numbering = _Numbering()
    return np.fromiter(map(numbering.__getitem__, values), np.int32, len(values)), list(numbering)


def spelling(value: Any) -> str:
    """One spelling for what libraries and exports respell: 3.0 is "3". A gap is empty."""
    return "" if is_gap(value) else _WHOLE_NUMBER.sub(r"\1", tidy(str(value)))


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
        merged = Counter[str]()
        for each, count in counts.items():
            merged[each if keeps_case else each.casefold()] += count
        names = tuple(sorted(merged, key=lambda each: (-merged[each], each))[:MAX_CATEGORIES])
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

    def read(self, values: np.ndarray) -> np.ndarray:
        if len(values) == 1 and type(values[0]) is str:
            return np.array([self._number(values[0])], np.float32)
        return self.numbered(*self._factorised(values))

    def numbered(self, places: np.ndarray, distinct: list[Any]) -> np.ndarray:
        """`read`, for what `factorise` made of the values."""
        return np.array([self._number(value) for value in distinct], np.float32)[places]

    def derive(self, own: Tensor, folds: Tensor | None) -> list[Tensor]:
        """How far the category's means are to be trusted, and those means."""
        if not self.tallies.numel():
            return []
        slots = _slots(own)
        if folds is None:
            return list(_described(self.tallies.sum(0), slots).unbind(1))
        return list(self._left_out_tables.to(own.device)[folds, slots].unbind(1))

    def grown(self, values: np.ndarray) -> Self:
        """With the categories that are new among `values`."""
        keys = dict.fromkeys(self._key(value) for value in self._factorised(values)[1] if self._number(value) == UNSEEN)
        new = tuple(keys)[: MAX_CATEGORIES - len(self.names)]
        if not new or (len(self.names) >= self.flags and not self.tallies.numel()):
            return self
        tallies = torch.nn.functional.pad(self.tallies, (0, 0, 0, len(new))) if self.tallies.numel() else self.tallies
        return dataclasses.replace(self, names=self.names + new, tallies=tallies)

    def tally(self, own: np.ndarray, terms: np.ndarray, folds: np.ndarray, fold_count: int) -> Tensor:
        """`tallies` for rows with the numbers `own` and the `terms` (rows, 1 + summaries)."""
        size = _SPECIAL + len(self.names)
        cells = folds.astype(np.int64) * size + _slots(torch.from_numpy(own)).numpy()
        sums = [np.bincount(cells, term, fold_count * size) for term in terms.T]
        return torch.from_numpy(np.stack(sums, -1)).view(fold_count, size, -1)

    @cached_property
    def _left_out_tables(self) -> Tensor:
        tallies = self.tallies.cpu()
        every_slot = torch.arange(tallies.shape[1])
        return torch.stack([_described(tallies.sum(0) - fold, every_slot) for fold in tallies])

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def _key(self, value: Any) -> str:
        return spelling(value) if self.keeps_case else spelling(value).casefold()

    def _number(self, value: Any) -> float:
        key = self._key(value)
        if key in self._places or not key:
            return self._places.get(key, math.nan)
        is_numbered = self.names[0].lstrip("-").replace(".", "", 1).isdigit() if self.names else True
        if not (isinstance(value, str) or (is_numbered and isinstance(value, NUMBER_TYPES))):
            raise self.retyped(value)
        return UNSEEN

    def _factorised(self, values: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        try:
            return factorise(values)
        except TypeError:
            raise self.retyped("lists or the like") from None


def case_matters(spellings: list[str], places: np.ndarray, target: np.ndarray) -> bool:
    """Whether two common spellings that differ only in letter case go with clearly different targets."""
    families = defaultdict(set)
    for each in spellings:
        families[each.casefold()].add(each)
    if all(len(family) == 1 for family in families.values()):
        return False
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    counts = np.bincount(places, minlength=len(spellings))
    for each, *total in zip(spellings, counts, np.bincount(places, target, len(spellings)), strict=True):
        totals[each] += total
    for family in (family for family in families.values() if len(family) > 1):
        (rows, total), (other_rows, other_total) = sorted((tuple(totals[each]) for each in family), reverse=True)[:2]
        is_common = other_rows >= max(rows / 4, 10)
        if is_common and (total / rows - other_total / other_rows) ** 2 > 20 * target.var() * (
            1 / rows + 1 / other_rows
        ):
            return True
    return False


def _slots(own: Tensor) -> Tensor:
    return torch.where(own.isnan(), -_SPECIAL, own).long() + _SPECIAL


def _described(tallies: Tensor, slots: Tensor) -> Tensor:
    """n / (n + n₀), and (Σ y − n ȳ) / (n + n₀) for each summary y, where ȳ is its mean over all categories."""
    overall = tallies.sum(0)
    own = tallies.index_select(0, slots)
    weight = own[:, :1]
    excess = own[:, 1:] - weight * (overall[1:] / overall[0].clamp(min=1e-30))
    return torch.cat([weight, excess], 1) / (weight + _PRIOR_ROWS)
