"""Layers and functions without uncertain weights that move or rescale their input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from aebgpu.nn.gaussian import Gaussian, certain, moved, rule_for, split
from aebgpu.nn.whereabouts import refusal

VIEWS = ("contiguous", "flatten", "permute", "reshape", "squeeze", "transpose", "unflatten", "unsqueeze", "view")
_CONVERSIONS = ("clone", "cpu", "cuda", "detach", "double", "float", "to")
DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d)


class Flatten(torch.nn.Flatten):
    """`torch.nn.Flatten`, applied to the mean and to the variance.

    Parameters
    ----------
    start_dim, end_dim : int, default 1 and -1
        The first and the last of the dimensions that become one.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> nn.Flatten()(torch.ones(8, 2, 3)).shape
    torch.Size([8, 6])
    """

    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        return moved(x, super().forward)


class ChannelAffine(torch.nn.Module):
    """x · scale + shift along dimension 1: what batch normalisation is in evaluation mode."""

    scale: Tensor
    shift: Tensor

    def __init__(self, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("shift", shift)

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        mean, var = split(x)
        if mean.ndim < 2 or mean.shape[1] != len(self.scale):
            raise ValueError(f"the input has shape {tuple(mean.shape)}, but needs {len(self.scale)} on dimension 1")
        return _by_channel(mean, var, self.scale, self.shift)


def batch_norm_affine(mean: Tensor, var: Tensor, weight: Any, bias: Any, eps: float) -> tuple[Tensor, Tensor]:
    """The scale and the shift that a batch normalisation with these running statistics applies."""
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _by_channel(mean: Tensor, var: Tensor | None, scale: Tensor, shift: Tensor) -> Gaussian:
    shape = (-1, *[1] * (mean.ndim - 2))
    out_mean = mean * scale.view(shape) + shift.view(shape)
    return certain(out_mean) if var is None else Gaussian(out_mean, var * scale.view(shape).square())


@rule_for(functional.batch_norm)
def _batch_norm(
    input: Gaussian, running_mean: Tensor, running_var: Tensor, weight: Tensor | None = None,
    bias: Tensor | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Gaussian:  # fmt: skip
    if training:
        raise TypeError(refusal("batch_norm takes a Gaussian only in evaluation mode (call .eval())"))
    return _by_channel(*split(input), *batch_norm_affine(running_mean, running_var, weight, bias, eps))


@rule_for(torch.cat, torch.concat)
def _concatenate(tensors: list[Tensor | Gaussian], dim: int = 0, *, axis: int | None = None) -> Gaussian:
    parts = [part if isinstance(part, Gaussian) else certain(part) for part in tensors]
    dim = dim if axis is None else axis
    return Gaussian(torch.cat([part.mean for part in parts], dim), torch.cat([part.var for part in parts], dim))


def _mover(name: str) -> Callable[..., Gaussian]:
    method = "reshape" if name == "view" else name  # a variance may be laid out unlike its mean
    return lambda input, *args, **kwargs: moved(input, lambda tensor: getattr(tensor, method)(*args, **kwargs))


def _dropper(dropout: Callable[..., Tensor]) -> Callable[..., Gaussian]:
    """In training, the mask is drawn as it would be for a tensor, and counts as known."""

    def drop(input: Gaussian, p: float = 0.5, training: bool = True, inplace: bool = False) -> Gaussian:
        return input * dropout(torch.ones_like(input.mean), p) if training else input

    return drop


for _name in VIEWS + _CONVERSIONS:
    rule_for(_name)(_mover(_name))
for _name in set(VIEWS) - {"contiguous", "view"}:
    rule_for(getattr(torch, _name))(_mover(_name))
for _dropout in DROPOUTS:
    rule_for(_dropout)(_dropper(_dropout))


# Networks that version 0.1.0 converted and pickled hold these three.


class Rearrange(torch.nn.Module):
    name: str

    def forward(self, x: Tensor | Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
        return _mover(self.name)(x, *args, **kwargs)


class Concatenate(torch.nn.Module):
    forward = staticmethod(_concatenate)


class Mean(torch.nn.Module):
    def forward(self, x: Tensor | Gaussian) -> Tensor:
        return split(x)[0]
