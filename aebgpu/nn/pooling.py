"""Pooling of independent Gaussians."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from aebgpu.nn.gaussian import Gaussian, certain, split
from aebgpu.ops.layers.relu import relu


class AvgPool2d(torch.nn.AvgPool2d):
    """A sum divided by d has its variances' sum divided by d²."""

    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        mean, var = split(x)
        average = super().forward
        if var is None:
            return certain(on_images(average, mean))
        ones = var.new_ones((1, *var.shape[-2:]))
        cells = functional.avg_pool2d(ones, self.kernel_size, self.stride, self.padding, self.ceil_mode, True, 1)
        return Gaussian(on_images(average, mean), on_images(average, var) * (average(ones) / cells))


class AdaptiveAvgPool2d(torch.nn.AdaptiveAvgPool2d):
    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        mean, var = split(x)
        out = on_images(super().forward, mean)
        if var is None:
            return certain(out)
        heights, widths = (_adaptive_windows(var.shape[dim], out.shape[dim], var.device) for dim in (-2, -1))
        return Gaussian(out, on_images(super().forward, var) / (heights[:, None] * widths))


class MaxPool2d(torch.nn.MaxPool2d):
    """Takes maxima two at a time, down each window and then across it, matching moments after each."""

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        if self.return_indices:
            raise ValueError("the maximum of Gaussians has no index: pass return_indices=False")
        mean, var = split(x)
        if var is None:
            return certain(on_images(super().forward, mean))
        shape, out = on_images(super().forward, mean.detach()).shape, Gaussian(mean, var)
        for dim in (-2, -1):
            out = self._pool_along(out, dim, shape[dim])
        return out

    def _pool_along(self, x: Gaussian, dim: int, windows: int) -> Gaussian:
        size, stride, padding, dilation = (
            option if isinstance(option, int) else option[dim % len(option)]
            for option in (self.kernel_size, self.stride, self.padding, self.dilation)
        )
        reach = (windows - 1) * stride + 1
        after = max(reach + (size - 1) * dilation - padding - x.mean.shape[dim], 0)
        margins = (padding, after) if dim == -1 else (0, 0, padding, after)
        lowest = torch.finfo(x.mean.dtype).min / 4  # finite, since -inf minus -inf is NaN
        padded = functional.pad(x.mean, margins, value=lowest), functional.pad(x.var, margins)
        rest = (slice(None),) * (-1 - dim)
        cells: list[tuple] = [(..., slice(k * dilation, k * dilation + reach, stride), *rest) for k in range(size)]
        return functools.reduce(_maximum, [Gaussian(padded[0][cell], padded[1][cell]) for cell in cells])


def on_images(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a function of (batch, channels, height, width) under any leading dimensions."""
    return function(x) if x.ndim <= 4 else function(x.flatten(0, -4)).unflatten(0, x.shape[:-3])


def _adaptive_windows(size: int, windows: int, device: torch.device) -> Tensor:
    """Window k spans ⌊k size / windows⌋ to ⌈(k + 1) size / windows⌉."""
    edges = torch.arange(windows + 1, device=device) * size
    return (edges[1:] + windows - 1) // windows - edges[:-1] // windows


def _maximum(a: Gaussian, b: Gaussian) -> Gaussian:
    """max = high + relu(low − high), where high has the larger mean, so that no term of the variance cancels."""
    a_is_high = a.mean >= b.mean
    high_mean, high_var = torch.where(a_is_high, a.mean, b.mean), torch.where(a_is_high, a.var, b.var)
    gap, spread = torch.where(a_is_high, b.mean, a.mean) - high_mean, a.var + b.var
    gain_mean, gain_var = relu(gap, spread)
    floor = max(torch.finfo(spread.dtype).tiny, 1e-24)  # keeps the derivative of rsqrt finite
    lead = torch.erf(-gap * spread.clamp(min=floor).rsqrt() / math.sqrt(2))  # P(high wins) − P(low wins)
    return Gaussian(high_mean + gain_mean, gain_var + high_var * lead)
