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
    """The eigendecompositions of a batch of symmetric matrices, with the conventions of `torch.linalg.eigh`.

    Parameters
    ----------
    a : Tensor of shape (..., n, n)
        float32 or float64. Complex input, and input that needs a gradient, go to torch.
    UPLO : {"L", "U"}, default "L"
        The triangle that is read.
    check_errors : bool, default True
        If False, a matrix that fails gets NaN eigenvalues, and the kernel's caller does not wait for the GPU.

    Returns
    -------
    eigenvalues : Tensor of shape (..., n)
        Ascending.
    eigenvectors : Tensor of shape (..., n, n)
        In columns, so that a = Q diag(eigenvalues) Qᵀ.

    Raises
    ------
    torch.linalg.LinAlgError
        If a matrix is not finite, or the solver does not converge on it. The message gives its index.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import linalg
    >>> linalg.eigh(torch.tensor([[2.0, 1.0], [1.0, 2.0]])).eigenvalues
    tensor([1., 3.])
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

    For a ⪰ 0 this is the Ω with u I ⪯ Ω ⪯ v I that minimises tr(Ω a) − scale · log det Ω. It works in float64, and is
    not differentiable.

    Parameters
    ----------
    a : Tensor of shape (..., n, n), or a list of such tensors of any sizes
        The lower triangle is read.
    scale : float, or one for each tensor of the list
    bounds : pair of float, default (1e-3, 1e3)
        (u, v), with 0 < u ≤ v.

    Returns
    -------
    Tensor, or a list of them
        With the shape and the dtype of `a`.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import linalg
    >>> linalg.inv_threshold(torch.tensor([0.0, 2.0, 100.0]).diag(), scale=4, bounds=(0.5, 10)).diagonal().tolist()
    [10.0, 2.0, 0.5]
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

    The gradient by W is 2 Ω_r W Ω_c. The arithmetic is float64.

    Parameters
    ----------
    weights : list of Tensor
        One of shape (p, ...) is read as p × d.
    row_precisions, column_precisions : list of Tensor or LowRank
        For each weight, a constant symmetric matrix of size p × p, and one of size d × d.

    Returns
    -------
    Tensor
        A number of the weights' dtype, or float32 if that is wider.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import linalg
    >>> weight = torch.ones(2, 3, requires_grad=True)
    >>> penalty = linalg.kron_penalty([weight], [5 * torch.eye(2)], [torch.eye(3)])
    >>> penalty.backward()
    >>> penalty.item(), weight.grad[0].tolist()
    (30.0, [10.0, 10.0, 10.0])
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
