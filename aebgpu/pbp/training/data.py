"""Training rows as the caller holds them."""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aebgpu.pbp.inputs import arrays
from aebgpu.pbp.inputs.arrays import CPU, Index, Table
from aebgpu.pbp.model import Mass

_SMALL_UNIT = 10
_DIGEST_NUMBERS = 2**19  # in a block. The checksum depends on it, so checkpoints do too


class NoUsableRow(ValueError):
    pass


class Block(NamedTuple):
    own: Tensor
    """(rows, used columns): the columns' own numbers."""
    y: Tensor
    """(rows, targets) float64"""
    weight: Tensor | None
    tally_folds: Tensor | None


class Data:
    """Rows of zero weight are as good as absent: the methods count and index only the others."""

    def __init__(self, table: Table, y: np.ndarray, weight: np.ndarray | None) -> None:
        self.table = table
        self._kept = kept_rows(weight)
        self.y = y[self._kept]
        self.weight = None if weight is None else weight[self._kept]
        self.units: np.ndarray | None = None
        """For each row, a number that it shares with the rows that must be in its fold."""
        self.by_date = False
        self.tally_folds: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def mass(self) -> Mass:
        if self.weight is None:
            return Mass(len(self), len(self), 1.0)
        total = float(self.weight.sum())
        return Mass(len(self), total, float(self.weight / total @ self.weight))

    @property
    def rows_a_unit(self) -> float:
        """How many rows say as much as one independent row: all of a small unit, and part of a large one."""
        if self.units is None or self.by_date:
            return 1.0
        sizes = np.unique(self.units, return_counts=True)[1]
        return min(float(sizes @ sizes / len(self)), _SMALL_UNIT)

    def kept(self, values: np.ndarray) -> np.ndarray:
        """Of one value for each of the caller's rows."""
        return values[self._kept]

    def read(self, rows: Index, device: torch.device = CPU) -> Block:
        own = arrays.take(self.table, rows if isinstance(self._kept, slice) else self._kept[rows], device)
        y = arrays.take(self.y, rows, device).double()
        weight = None if self.weight is None else arrays.take(self.weight, rows, device)
        folds = None if self.tally_folds is None else torch.from_numpy(self.tally_folds[rows]).to(device, torch.int64)
        return Block(own, y, weight, folds)

    def blocks(self, device: torch.device = CPU) -> Iterator[Block]:
        for rows in arrays.blocks(len(self), self.table.shape[1] + self.y.shape[1], device):
            yield self.read(rows, device)

    def digest(self) -> int:
        """A checksum of every row, by which a checkpoint knows its data."""
        checksum = 0
        step = max(_DIGEST_NUMBERS // (self.table.shape[1] + self.y.shape[1]), 1)
        for start in range(0, len(self), step):
            own, y, weight, _ = self.read(slice(start, start + step))
            for part in (own, y) if weight is None else (own, y, weight):
                checksum = zlib.crc32(part.double().contiguous().numpy().data, checksum)
        return checksum


def kept_rows(weight: np.ndarray | None) -> np.ndarray | slice:
    return slice(None) if weight is None or weight.all() else np.flatnonzero(weight)


def usable_weights(weight: np.ndarray | None, is_usable: np.ndarray | None) -> np.ndarray | None:
    """`weight`, with zeros for the rows that are not usable."""
    if is_usable is None:
        return weight
    weight = is_usable * (1.0 if weight is None else weight)
    if not weight.any():
        raise NoUsableRow("Every row's target is a placeholder, or has a weight of zero.")
    return weight


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weight = np.asarray(arrays.on_host(sample_weight), np.float64)
    weight = np.full(rows, weight) if weight.ndim == 0 else weight
    if weight.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weight.shape}, but X has {rows} rows. Give one weight a row.")
    if len(bad := np.flatnonzero(~((weight >= 0) & (weight < 1e100)))):
        raise ValueError(
            f"sample_weight is {weight[bad[0]]} in row {bad[0]}. A weight says how much a row counts "
            "beside the others, so it cannot be negative, NaN or infinite."
        )
    if not weight.any():
        raise ValueError("Every sample_weight is zero. At least one row needs a positive weight.")
    return None if (weight == 1).all() else weight
