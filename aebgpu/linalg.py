"""The batched linear algebra behind the matrix-normal prior."""

import math
from collections.abc import Sequence
from typing import NamedTuple, overload

import torch
from torch import Tensor

from aebgpu.ops.linalg import eigh as _eigh
from aebgpu.ops.linalg import inv_threshold as _inv_threshold
from aebgpu.ops.linalg import kron_penalty as _kron_penalty
from aebgpu.ops.linalg.inv_threshold import Bounds, checked_bounds
from aebgpu.ops.linalg.lowrank import LowRank, Precision, parts

__all__ = ["LowRank", "eigh", "inv_threshold", "kron_penalty"]


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def eigh(a: Tensor, UPLO: str = "L", *, check_errors: bool = True) -> Eigh:
    """Ascending eigenvalues (..., n), and eigenvectors in columns (..., n, n), as `torch.linalg.eigh` gives them.

    Only the triangle that `UPLO` names is read. A matrix that is not finite, or on which the solver does not
    converge, raises `torch.linalg.LinAlgError`. With `check_errors=False` it gets NaN eigenvalues instead, and the
    kernel's caller does not wait for the GPU. Complex input, and input that needs a gradient, go to torch.
    """
    _check_square(a, "a")
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', not {UPLO!r}")
    if a.is_complex() or (a.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return Eigh(*torch.linalg.eigh(a, UPLO))
    if a.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"eigh takes float32 or float64, not {a.dtype}. Convert with a.float().")
    [(values, vectors)] = _eigh.eigh([_as_stack(a if UPLO.upper() == "L" else a.mT)])
    if check_errors:
        _check_solved(values, a, "a")
    if a.ndim != 3:
        values, vectors = values.view(a.shape[:-1]), vectors.reshape(a.shape)
    return Eigh(values, vectors)


@overload
def inv_threshold(a: Tensor, scale: float, *, bounds: Bounds = ...) -> Tensor: ...
@overload
def inv_threshold(a: Sequence[Tensor], scale: float | Sequence[float], *, bounds: Bounds = ...) -> list[Tensor]: ...
@torch.no_grad()
def inv_threshold(
    a: Tensor | Sequence[Tensor], scale: float | Sequence[float], *, bounds: Bounds = (1e-3, 1e3)
) -> Tensor | list[Tensor]:
    """Q diag(clip(scale / r, u, v)) Qᵀ for a = Q diag(r) Qᵀ of shape (..., n, n). An r ≤ 0 gives v.

    For a ⪰ 0 this is the Ω with u I ⪯ Ω ⪯ v I that minimises tr(Ω a) − scale · log det Ω. Given a list of tensors of
    any sizes, with one scale or one each, it returns a list. It reads the lower triangle, works in float64, returns
    the dtype of `a`, and is not differentiable.
    """
    matrices = [a] if isinstance(a, Tensor) else list(a)
    names = ["a"] if isinstance(a, Tensor) else [f"a[{index}]" for index in range(len(matrices))]
    scales = [float(each) for each in (scale if isinstance(scale, Sequence) else [scale] * len(matrices))]
    if len(scales) != len(matrices) or not all(0 < each < math.inf for each in scales):
        raise ValueError(f"scale must be a positive number, or one for each of {len(matrices)} tensors, not {scale}")
    for matrix, name in zip(matrices, names, strict=True):
        _check_square(matrix, name)
        _check_real(matrix, name, matrices[0].device)
    stacks = _inv_threshold.inv_threshold([_as_stack(m).double() for m in matrices], scales, checked_bounds(bounds))
    results = []
    for stack, matrix, name in zip(stacks, matrices, names, strict=True):
        _check_solved(stack.diagonal(dim1=1, dim2=2), matrix, name)
        results.append(stack.to(matrix.dtype).view(matrix.shape))
    return results[0] if isinstance(a, Tensor) else results


def kron_penalty(
    weights: Sequence[Tensor], row_precisions: Sequence[Precision], column_precisions: Sequence[Precision]
) -> Tensor:
    """The sum of tr(Ω_r W Ω_c Wᵀ) over weights of any shapes, differentiable by the weights.

    A weight of shape (p, ...) is read as p × d. Its precisions are constant and symmetric, p × p and d × d, each a
    tensor or a `LowRank`. The arithmetic is float64; the result has the weights' dtype, or float32 if that is wider.
    """
    if isinstance(weights, Tensor) or not 0 < len(weights) == len(row_precisions) == len(column_precisions):
        raise ValueError("kron_penalty takes three lists of one length, at least 1: weights and their two precisions")
    device = weights[0].device
    for index, (weight, rows, columns) in enumerate(zip(weights, row_precisions, column_precisions, strict=True)):
        if weight.ndim < 2:
            raise ValueError(f"weights[{index}] has shape {tuple(weight.shape)}, but must have two axes or more")
        _check_real(weight, f"weights[{index}]", device)
        _check_precision(rows, weight.shape[0], f"row_precisions[{index}]", device)
        _check_precision(columns, math.prod(weight.shape[1:]), f"column_precisions[{index}]", device)
    return _kron_penalty.kron_penalty(weights, row_precisions, column_precisions)


def _as_stack(a: Tensor) -> Tensor:
    return a if a.ndim == 3 else a.reshape(math.prod(a.shape[:-2]), *a.shape[-2:])


def _check_square(a: Tensor, name: str) -> None:
    if not isinstance(a, Tensor):
        raise TypeError(f"{name} must be a torch tensor, not {type(a).__name__}")
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name} must be square matrices of shape (..., n, n), not {tuple(a.shape)}")


def _check_real(a: Tensor, name: str, device: torch.device) -> None:
    if not a.is_floating_point():
        raise TypeError(f"{name} must hold real floating-point numbers, not {a.dtype}")
    if a.device != device:
        raise ValueError(f"{name} is on {a.device}, but the first tensor is on {device}")


def _check_precision(matrix: Precision, size: int, name: str, device: torch.device) -> None:
    shapes = [tuple(part.shape) for part in parts(matrix)]
    rank = matrix.gains.numel() if isinstance(matrix, LowRank) else None
    expected = [(size, size)] if rank is None else [(), (rank, size), (rank,)]
    if shapes != expected:
        raise ValueError(f"{name} has shapes {shapes}, but its weight needs {expected}")
    for part in parts(matrix):
        _check_real(part, name, device)
        if part.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but only weights get one. Pass it detached.")


def _check_solved(diagonals: Tensor, a: Tensor, name: str) -> None:
    if diagonals.numel() and math.isnan(diagonals.max()):  # one reduction, since the maximum keeps a NaN
        failed = diagonals.isnan().any(1).view(a.shape[:-2]).nonzero()[0].tolist()
        cause = "the eigensolver did not converge on" if a[tuple(failed)].isfinite().all() else "NaN or infinity in"
        raise torch.linalg.LinAlgError(f"{cause} {name}{failed or ''}")
