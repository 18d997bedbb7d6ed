"""Training rows as the caller holds them."""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aebgpu.pbp import arrays
from aebgpu.pbp.arrays import Array, Index, Table

Block = tuple[Tensor, Tensor, Tensor | None]
_read_raw = functools.partial(arrays.read, name="X")


class Data:
    """Features (rows, features), targets (rows, targets) and weights. Rows of zero weight are as good as absent."""

    def __init__(self, x: Table, y: Array, sample_weight: Any) -> None:
        if len(y) != len(x):
            raise ValueError(f"X and y have inconsistent numbers of samples: {len(x)} and {len(y)}.")
        self.x, self.y, self.weight = x, y.reshape(len(y), -1), _checked_weights(sample_weight, len(x))
        self._kept = None if self.weight is None or self.weight.all() else np.flatnonzero(self.weight)

    def __len__(self) -> int:
        return len(self.x if self._kept is None else self._kept)

    def blocks(
        self, device: torch.device, rows: np.ndarray | None = None, read_x: Callable[..., Tensor] = _read_raw
    ) -> Iterator[tuple[slice, Block]]:
        """All the rows, or those listed, each block with its place among them."""
        for place in arrays.blocks(len(self if rows is None else rows), self.x.shape[1] + self.y.shape[1], device):
            index = self._original(place if rows is None else rows[place])
            weight = None if self.weight is None else arrays.read(self.weight, index, device, "sample_weight")
            yield place, (read_x(self.x, index, device), arrays.read(self.y, index, device, "y"), weight)

    def sample_targets(self, most: int) -> Tensor:
        rows = np.arange(0, len(self), len(self) // most + 1)
        return arrays.read(self.y, self._original(rows), torch.device("cpu"), "y")

    def digest(self) -> int:
        """A checksum of every row, by which a checkpoint knows its data."""
        checksum = 0
        for _, block in self.blocks(torch.device("cpu")):
            for part in block:
                checksum = checksum if part is None else zlib.crc32(part.contiguous().numpy().data, checksum)
        return checksum

    def _original(self, index: Index) -> Index:
        return index if self._kept is None else self._kept[index]


def _checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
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
