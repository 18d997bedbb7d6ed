"""Convolutions, on torch's own kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from aebgpu.nn.bilinear import bilinear
from aebgpu.nn.gaussian import Gaussian
from aebgpu.nn.layer import MomentLayer
from aebgpu.nn.pooling import on_images


class _Convolution(MomentLayer):
    _conv_forward: Callable[..., Tensor]

    def transform(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return on_images(lambda images: self._conv_forward(images, weight, bias), x, self.channel_dim)

    def affine(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        bias = None if self.bias is None else (self.bias, self.bias_var)
        return bilinear(self.transform, (mean, var), (self.weight, self.weight_var), bias)


class Conv1d(_Convolution, torch.nn.Conv1d):  # type: ignore[misc]
    """`Linear` at every position of an input (..., in_channels, length). `MomentLayer` lists the attributes.

    Each output's moments are exact. Positions share their weights, and the correlation that this gives them is dropped.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        As in `torch.nn.Conv1d`.
    init_var : float, optional
        The variance at which every weight starts. By default 1.2 / (the inputs to a unit + 1).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> nn.Conv1d(3, 5, 3)(torch.ones(8, 3, 10)).shape
    torch.Size([8, 5, 8])
    """

    channel_dim = -2


class Conv2d(_Convolution, torch.nn.Conv2d):  # type: ignore[misc]
    """`Linear` at every position of an input (..., in_channels, height, width). `MomentLayer` lists the attributes.

    Each output's moments are exact. Positions share their weights, and the correlation that this gives them is dropped.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        As in `torch.nn.Conv2d`.
    init_var : float, optional
        The variance at which every weight starts. By default 1.2 / (the inputs to a unit + 1).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> nn.Conv2d(3, 5, (3, 1))(torch.ones(8, 3, 10, 10)).shape
    torch.Size([8, 5, 8, 10])
    """

    channel_dim = -3
