"""Lines 3 and 4 of the paper's Algorithm 1, for many weights at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aebgpu.ops import backend
from aebgpu.ops.layers.layer_support import kernels
from aebgpu.ops.linalg.inv_threshold import Bounds, cholesky, inv_threshold, inv_threshold_of_gram
from aebgpu.ops.linalg.lowrank import LowRank, Precision, dense, diagonal, from_parts, parts, times
from aebgpu.ops.operation import Operation

_OPERATION = Operation("precisions", {"numba": (torch.float32, torch.float64)})
_LARGE = 4096  # a weight's shorter side times the number of threads


class _Batch(NamedTuple):
    """Weights of one shape, stacked in float64, and the precision of their columns."""

    mean: Tensor
    var: Tensor | None
    columns: Precision

    @property
    def has_low_rank_rows(self) -> bool:
        return self.var is None and self.mean.shape[1] > self.mean.shape[2]

    def transposed(self, rows: Precision) -> "_Batch":
        return _Batch(self.mean.mT, None if self.var is None else self.var.mT, rows)

    def scatter(self) -> Tensor:
        """The expectation of W Ω_c Wᵀ: M Ω_c Mᵀ + diag(V diag Ω_c)."""
        scatter = times(self.mean, self.columns) @ self.mean.mT
        if self.var is not None:
            scatter += (self.var * diagonal(self.columns)[:, None]).sum(2).diag_embed()
        return scatter

    def scatter_root(self) -> Tensor:
        """F with Fᵀ F = W Ω_c Wᵀ, as short as W is narrow."""
        return cholesky(dense(self.columns)).mT @ self.mean.mT


def updated_precisions(
    means: Sequence[Tensor], variances: Sequence[Tensor | None], rows: Sequence[Precision],
    columns: Sequence[Precision], bounds: Bounds,
) -> tuple[list[Precision], list[Precision], list[int]]:  # fmt: skip
    """Each weight's new Ω_r and then its new Ω_c, and the indices of the weights for which they are not finite."""
    if not all(map(_suits_kernel, means, variances)):
        return definition(means, variances, columns, bounds)
    new_rows, new_columns = ([_empty_like(matrix) for matrix in side] for side in (rows, columns))
    old = [[part.contiguous() for part in parts(matrix)] for matrix in columns]
    new = [(*parts(row), *parts(column)) for row, column in zip(new_rows, new_columns, strict=True)]
    failed = kernels("numba", "precisions").update([mean.contiguous() for mean in means], old, new, bounds)
    return new_rows, new_columns, failed


def _suits_kernel(mean: Tensor, var: Tensor | None) -> bool:
    """The kernel gives each weight one core. With many cores, torch is quicker on a large one."""
    is_large = min(mean.shape[0], mean.numel() // mean.shape[0]) * torch.get_num_threads() > _LARGE
    return var is None and not is_large and backend.choose(_OPERATION, mean.device, mean.dtype).backend == "numba"


def _empty_like(matrix: Precision) -> Precision:
    return from_parts([part.new_empty(part.shape) for part in parts(matrix)])


def definition(
    means: Sequence[Tensor], variances: Sequence[Tensor | None], columns: Sequence[Precision], bounds: Bounds
) -> tuple[list[Precision], list[Precision], list[int]]:
    groups: dict[object, list[int]] = {}
    for index, (mean, var) in enumerate(zip(means, variances, strict=True)):
        groups.setdefault((mean.shape, var is None), []).append(index)
    batches = [_stack([(means[i], variances[i], columns[i]) for i in group]) for group in groups.values()]

    new_rows = _best_rows(batches, bounds)
    new_columns = _best_rows([batch.transposed(rows) for batch, rows in zip(batches, new_rows, strict=True)], bounds)

    # A NaN in Ω_r always reaches Ω_c. This is the one place where the host waits for the device.
    finite = torch.cat([_totals(matrix) for matrix in new_columns]).isfinite().tolist()
    order = [index for group in groups.values() for index in group]
    failed = sorted(index for index, is_finite in zip(order, finite, strict=True) if not is_finite)
    return _unstack(new_rows, order), _unstack(new_columns, order), failed


def _best_rows(batches: list[_Batch], bounds: Bounds) -> list[Precision]:
    """InvThresholding(W Ω_c Wᵀ, d, u, v). For the columns, the same is done to Wᵀ."""
    tall = [batch for batch in batches if batch.has_low_rank_rows]
    rest = [batch for batch in batches if not batch.has_low_rank_rows]
    low_rank = iter(inv_threshold_of_gram([b.scatter_root() for b in tall], [b.mean.shape[2] for b in tall], bounds))
    full_rank = iter(inv_threshold([b.scatter() for b in rest], [b.mean.shape[2] for b in rest], bounds))
    return [next(low_rank) if batch.has_low_rank_rows else next(full_rank) for batch in batches]


def _stack(members: list[tuple[Tensor, Tensor | None, Precision]]) -> _Batch:
    means, variances, columns = zip(*members, strict=True)
    return _Batch(
        torch.stack(means).flatten(2).double(),
        None if variances[0] is None else torch.stack(variances).flatten(2).double(),
        from_parts([torch.stack(same_part) for same_part in zip(*map(parts, columns), strict=True)]),
    )


def _unstack(stacks: list[Precision], order: list[int]) -> list[Precision]:
    each = (from_parts(list(tensors)) for stack in stacks for tensors in zip(*parts(stack), strict=True))
    by_index = dict(zip(order, each, strict=True))
    return [by_index[index] for index in range(len(order))]


def _totals(stack: Precision) -> Tensor:
    """One number a matrix, finite only if all of the matrix is."""
    return stack.basis.sum((1, 2)) + stack.gains.sum(1) if isinstance(stack, LowRank) else stack.sum((1, 2))
