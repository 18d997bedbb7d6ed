"""Sums and means over dimensions."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.nn.gaussian import Gaussian, certain, rule_for, split


class _Reduction(torch.nn.Module):
    def __init__(self, dim: int | tuple[int, ...], keepdim: bool = False) -> None:
        super().__init__()
        self.dim = dim
        self.keepdim = keepdim

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}"


class Sum(_Reduction):
    """The exact moments of a sum of independent Gaussians: Σ m and Σ v.

    As a call, this is `torch.sum(x, dim)`.

    Parameters
    ----------
    dim : int or tuple of int
        The dimensions to take away.
    keepdim : bool, default False
        Whether they stay, with a size of one.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> nn.Sum(dim=1)(nn.Gaussian(torch.ones(2, 4), torch.ones(2, 4))).var
    tensor([4., 4.])
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        return _sum(x, self.dim, self.keepdim)


class Mean(_Reduction):
    """The exact moments of a mean of independent Gaussians: Σ m / n and Σ v / n².

    As a call, this is `torch.mean(x, dim)`.

    Parameters
    ----------
    dim : int or tuple of int
        The dimensions to take away.
    keepdim : bool, default False
        Whether they stay, with a size of one.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> nn.Mean(dim=1)(nn.Gaussian(torch.ones(2, 4), torch.ones(2, 4))).var
    tensor([0.2500, 0.2500])
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        return _mean(x, self.dim, self.keepdim)


@rule_for(torch.sum, "sum")
def _sum(input: Tensor | Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
    mean, var = split(input)
    total = mean.sum(*args, **kwargs)
    return certain(total) if var is None else Gaussian(total, var.sum(*args, **kwargs))


@rule_for(torch.mean)  # not the method, whose name a Gaussian has given to its mean
def _mean(input: Tensor | Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
    mean, var = split(input)
    average = mean.mean(*args, **kwargs)
    if var is None:
        return certain(average)
    count: Any = var.numel() // torch.sym_max(average.numel(), 1)
    return Gaussian(average, var.mean(*args, **kwargs) / count)
