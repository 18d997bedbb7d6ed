"""The matrix-normal prior written out with dense matrices, as the paper gives it."""

import torch

BOUNDS = (1e-3, 1e3)
KINDS = ("wide", "tall", "square", "wide rank 1", "tall rank 1", "zero")


def weight(kind, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shape = (23, 7) if "tall" in kind else (9, 9) if kind == "square" else (7, 23)
    rank = 1 if "rank 1" in kind else 0 if kind == "zero" else 30
    left, right = (torch.randn(size, rank, generator=generator, dtype=torch.float64) for size in shape)
    return (left @ right.T / max(rank, 1) ** 0.5).to(dtype)


def inv_threshold(a, scale, bounds=BOUNDS):
    values, vectors = torch.linalg.eigh(a)
    return vectors * (scale / values.clamp(min=1e-30)).clamp(*bounds)[..., None, :] @ vectors.mT


def update(mean, columns, var=None, bounds=BOUNDS):
    p, d = mean.shape
    var = torch.zeros_like(mean) if var is None else var
    rows = inv_threshold(mean @ columns @ mean.T + (var @ columns.diag()).diag(), d, bounds)
    return rows, inv_threshold(mean.T @ rows @ mean + (var.T @ rows.diag()).diag(), p, bounds)


def penalty(w, rows, columns):
    """The value and the gradient, through the Kronecker product itself."""
    product = torch.kron(rows.contiguous(), columns.contiguous()) @ w.flatten()
    return w.flatten() @ product, 2 * product.view_as(w)


def error(actual, expected):
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm().clamp(min=1e-300))
