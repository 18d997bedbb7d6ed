"""A precision matrix, dense or as a multiple of the identity plus a term of low rank."""

from typing import NamedTuple

import torch
from torch import Tensor


class LowRank(NamedTuple):
    """The n × n matrix base · I + basisᵀ diag(gains) basis. Its eigenvalues are `base + gains` and `base`.

    Parameters
    ----------
    base : Tensor of shape (...)
    basis : Tensor of shape (..., k, n)
        The rows whose gain is not zero are orthonormal.
    gains : Tensor of shape (..., k)

    Examples
    --------
    >>> import torch
    >>> from aebgpu import linalg
    >>> columns = linalg.LowRank(torch.tensor(1.0), torch.eye(3)[:1], torch.tensor([9.0]))  # diag(10, 1, 1)
    >>> linalg.kron_penalty([torch.ones(1, 3)], [torch.eye(1)], [columns]).item()
    12.0
    """

    base: Tensor
    basis: Tensor
    gains: Tensor


Precision = Tensor | LowRank


def parts(matrix: Precision) -> tuple[Tensor, ...]:
    return tuple(matrix) if isinstance(matrix, LowRank) else (matrix,)


def from_parts(tensors: list[Tensor]) -> Precision:
    return LowRank(*tensors) if len(tensors) > 1 else tensors[0]


def times(x: Tensor, matrix: Precision) -> Tensor:
    """x Ω, in the dtype of x."""
    if not isinstance(matrix, LowRank):
        return x @ matrix.to(x.dtype)
    basis = matrix.basis.to(x.dtype)
    return torch.addcmul((x @ basis.mT * matrix.gains[..., None, :]) @ basis, matrix.base[..., None, None], x)


def dense(matrix: Precision, size: int | None = None) -> Tensor:
    """The matrix written out, or only its first `size` rows and columns."""
    if not isinstance(matrix, LowRank):
        return matrix[..., :size, :size]
    basis = matrix.basis[..., :size]
    result = basis.mT * matrix.gains[..., None, :] @ basis
    result.diagonal(dim1=-2, dim2=-1).add_(matrix.base[..., None])
    return result


def diagonal(matrix: Precision) -> Tensor:
    if not isinstance(matrix, LowRank):
        return matrix.diagonal(dim1=-2, dim2=-1)
    return matrix.base[..., None] + (matrix.gains[..., None] * matrix.basis.square()).sum(-2)


def inverse(matrix: Precision) -> Precision:
    if not isinstance(matrix, LowRank):
        return torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    base = matrix.base[..., None]
    return LowRank(1 / matrix.base, matrix.basis, 1 / (base + matrix.gains) - 1 / base)


def log_determinant(matrix: Precision) -> Tensor:
    if not isinstance(matrix, LowRank):
        return torch.logdet(matrix)
    rank, size = matrix.basis.shape[-2:]
    return (size - rank) * matrix.base.log() + (matrix.base[..., None] + matrix.gains).log().sum(-1)
