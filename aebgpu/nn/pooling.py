"""Pooling of independent Gaussians."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from aebgpu.nn.gaussian import Gaussian, certain, rule_for, split
from aebgpu.ops.layers.activation import RELU, activate


class AvgPool2d(torch.nn.AvgPool2d):
    """The exact moments of each window's average: a sum divided by d has its variances' sum divided by d².

    Parameters
    ----------
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
        As in `torch.nn.AvgPool2d`. The input is (..., channels, height, width).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> images = nn.Gaussian(torch.zeros(8, 3, 4, 4), torch.ones(8, 3, 4, 4))
    >>> nn.AvgPool2d(2)(images).var.unique()
    tensor([0.2500])
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        mean, var = split(x)
        average = super().forward
        if var is None:
            return certain(on_images(average, mean))
        filled = average(var.new_ones((1, *var.shape[-2:])))[0]  # a window's cells over its divisor
        heights, widths = (self._cells_along(dim, var.shape[dim], filled) for dim in (-2, -1))
        return Gaussian(on_images(average, mean), on_images(average, var) * (filled / (heights[:, None] * widths)))

    def _cells_along(self, dim: int, length: int, out: Tensor) -> Tensor:
        """How many cells of the input each window covers."""
        size, stride, padding = (_along(dim, option) for option in (self.kernel_size, self.stride, self.padding))
        starts = torch.arange(out.shape[dim], device=out.device) * stride - padding
        return (starts + size).clamp(max=length) - starts.clamp(min=0)


class AdaptiveAvgPool2d(torch.nn.AdaptiveAvgPool2d):
    """The exact moments of the averages over windows that give an output of a set size.

    Parameters
    ----------
    output_size : int or pair of int
        As in `torch.nn.AdaptiveAvgPool2d`. The input is (..., channels, height, width).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> images = nn.Gaussian(torch.zeros(8, 3, 4, 4), torch.ones(8, 3, 4, 4))
    >>> nn.AdaptiveAvgPool2d(1)(images).var.unique()
    tensor([0.0625])
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        mean, var = split(x)
        out = on_images(super().forward, mean)
        if var is None:
            return certain(out)
        heights, widths = (_adaptive_windows(var.shape[dim], out.shape[dim], var.device) for dim in (-2, -1))
        return Gaussian(out, on_images(super().forward, var) / (heights[:, None] * widths))


class MaxPool2d(torch.nn.MaxPool2d):
    """Takes maxima two at a time, down each window and then across it, matching moments after each.

    This is exact for windows of two elements. For larger ones it understates the variance.

    Parameters
    ----------
    kernel_size, stride, padding, dilation, ceil_mode
        As in `torch.nn.MaxPool2d`. The input is (..., channels, height, width).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> images = nn.Gaussian(torch.zeros(8, 3, 4, 4), torch.ones(8, 3, 4, 4))
    >>> nn.MaxPool2d((1, 2))(images).mean[0, 0, 0]  # 1 / √π
    tensor([0.5642, 0.5642])
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        if self.return_indices:
            raise ValueError("the maximum of Gaussians has no index: pass return_indices=False")
        mean, var = split(x)
        if var is None:
            return certain(on_images(super().forward, mean))
        shape = on_images(super().forward, mean.detach()).shape
        out = Gaussian(mean, var)
        for dim in (-2, -1):
            out = self._pool_along(out, dim, shape[dim])
        return out

    def _pool_along(self, x: Gaussian, dim: int, windows: int) -> Gaussian:
        options = self.kernel_size, self.stride, self.padding, self.dilation
        size, stride, padding, dilation = (_along(dim, option) for option in options)
        reach = (windows - 1) * stride + 1
        after = max(reach + (size - 1) * dilation - padding - x.mean.shape[dim], 0)
        margins = (padding, after) if dim == -1 else (0, 0, padding, after)
        lowest = torch.finfo(x.mean.dtype).min / 4  # finite, since -inf minus -inf is NaN
        padded = functional.pad(x.mean, margins, value=lowest), functional.pad(x.var, margins)
        rest = (slice(None),) * (-1 - dim)
        cells: list[tuple] = [(..., slice(k * dilation, k * dilation + reach, stride), *rest) for k in range(size)]
        return functools.reduce(_maximum, [Gaussian(padded[0][cell], padded[1][cell]) for cell in cells])


def on_images(function: Callable[[Tensor], Tensor], x: Tensor, channel_dim: int = -3) -> Tensor:
    """Apply a function of (batch, channels, ...) under any leading dimensions."""
    if x.ndim <= 1 - channel_dim:
        return function(x)
    return function(x.flatten(0, channel_dim - 1)).unflatten(0, x.shape[:channel_dim])


def _pooler(kind: type[torch.nn.Module]) -> Callable[..., Gaussian]:
    return lambda input, *args, **kwargs: kind(*args, **kwargs)(input)


rule_for(functional.avg_pool2d)(_pooler(AvgPool2d))
rule_for(functional.adaptive_avg_pool2d)(_pooler(AdaptiveAvgPool2d))
rule_for(functional.max_pool2d)(_pooler(MaxPool2d))


def _along(dim: int, option: int | Sequence[int]) -> int:
    return option if isinstance(option, int) else option[dim % len(option)]


def _adaptive_windows(size: int, windows: int, device: torch.device) -> Tensor:
    """Window k spans ⌊k size / windows⌋ to ⌈(k + 1) size / windows⌉."""
    edges = torch.arange(windows + 1, device=device) * size
    return (edges[1:] + windows - 1) // windows - edges[:-1] // windows


def _maximum(a: Gaussian, b: Gaussian) -> Gaussian:
    """max = high + relu(low − high), where high has the larger mean, so that no term of the variance cancels."""
    a_is_high = a.mean >= b.mean
    high_mean, high_var = torch.where(a_is_high, a.mean, b.mean), torch.where(a_is_high, a.var, b.var)
    gap, spread = torch.where(a_is_high, b.mean, a.mean) - high_mean, a.var + b.var
    gain_mean, gain_var = activate(gap, spread, RELU)
    floor = max(torch.finfo(spread.dtype).tiny, 1e-24)  # keeps the derivative of rsqrt finite
    lead = torch.erf(-gap * spread.clamp(min=floor).rsqrt() / math.sqrt(2))  # P(high wins) − P(low wins)
    return Gaussian(high_mean + gain_mean, gain_var + high_var * lead)
