"""The InvThresholding step of approximate empirical Bayes: Q diag(r) Qᵀ becomes Q diag(clip(scale / r)) Qᵀ.

It takes float64 stacks, and marks a matrix that fails with NaN as `eigh` does.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from aebgpu.kernels.cuda import jacobi
from aebgpu.ops import trials
from aebgpu.ops.linalg.eigh import eigh, library_eigh, route
from aebgpu.ops.linalg.lowrank import LowRank
from aebgpu.ops.operation import Operation

Bounds = tuple[float, float]


def checked_bounds(bounds: Bounds) -> Bounds:
    try:
        lower, upper = map(float, bounds)
    except (TypeError, ValueError):
        lower = upper = math.nan
    if not 0 < lower <= upper < math.inf:
        raise ValueError(f"bounds must be two finite numbers (u, v) with 0 < u ≤ v, not {bounds!r}")
    return lower, upper


def inv_threshold(stacks: Sequence[Tensor], scales: Sequence[float], bounds: Bounds) -> list[Tensor]:
    """The result for each (batch, n, n) stack and its scale."""

    def kernel(indices: list[int]) -> list[Tensor]:
        return jacobi.inv_threshold([stacks[i] for i in indices], [scales[i] for i in indices], bounds)

    def library(indices: list[int]) -> list[Tensor]:
        results = []
        for index, (values, vectors) in zip(indices, library_eigh([stacks[i] for i in indices]), strict=True):
            product = vectors * _clipped_inverse(values, scales[index], bounds)[:, None] @ vectors.mT
            results.append((product + product.mT) / 2)
        return results

    return route(OPERATION, stacks, kernel, library)


def inv_threshold_of_gram(factors: Sequence[Tensor], scales: Sequence[float], bounds: Bounds) -> list[LowRank]:
    """The result for Fᵀ F, given (batch, k, n) stacks F with k < n, from the k × k eigenproblem of F Fᵀ."""
    results = []
    for factor, scale, (values, vectors) in zip(factors, scales, eigh([f @ f.mT for f in factors]), strict=True):
        values, vectors = values.flip(1), vectors.flip(2)  # the largest first, as they are the most accurate
        rounding = 16 * factor.shape[1] * torch.finfo(factor.dtype).eps * values[:, :1]
        gains = _clipped_inverse(values.masked_fill(values < rounding, 0), scale, bounds) - bounds[1]
        unused = gains == 0
        directions = vectors.mT @ factor * values.rsqrt().masked_fill(unused, 0)[..., None]
        # F Fᵀ squares the condition number. A Cholesky QR restores the orthogonality that the bounds rest on.
        root = cholesky(directions @ directions.mT + unused.diag_embed())
        basis = torch.linalg.solve_triangular(root, directions, upper=False)
        results.append(LowRank(factor.new_full(factor.shape[:1], bounds[1]), basis, gains))
    return results


def cholesky(stack: Tensor) -> Tensor:
    """Lower Cholesky factors, NaN where there is none."""
    root, info = torch.linalg.cholesky_ex(stack)
    return root.masked_fill(info[:, None, None] != 0, torch.nan)


def _clipped_inverse(values: Tensor, scale: float, bounds: Bounds) -> Tensor:
    """An eigenvalue at or below zero, of either sign of zero, goes to the upper bound."""
    return (scale / values).masked_fill(values <= 0, torch.inf).clamp(*bounds)


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    return inv_threshold([trials.Numbers(device, dtype).symmetric(2, 7)], [2.0], (0.5, 3.0))


OPERATION = Operation("inv_threshold", {"cuda": (torch.float64,)}, _trial)
