"""Layers without weights that move or rescale their input."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.nn.gaussian import Gaussian, certain, split


class Flatten(torch.nn.Flatten):
    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        mean, var = split(x)
        flat = super().forward(mean)
        return certain(flat) if var is None else Gaussian(flat, super().forward(var))


class Rearrange(torch.nn.Module):
    """Applies the tensor method `name`, which must only move elements, to the mean and to the variance."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor | Gaussian, *args: Any, **kwargs: Any) -> Gaussian:
        mean, var = split(x)
        moved = getattr(mean, self.name)(*args, **kwargs)
        return certain(moved) if var is None else Gaussian(moved, getattr(var, self.name)(*args, **kwargs))

    def extra_repr(self) -> str:
        return self.name


class Concatenate(torch.nn.Module):
    def forward(self, tensors: list[Tensor | Gaussian], dim: int = 0) -> Gaussian:
        parts = [part if isinstance(part, Gaussian) else certain(part) for part in tensors]
        return Gaussian(torch.cat([part.mean for part in parts], dim), torch.cat([part.var for part in parts], dim))


class Mean(torch.nn.Module):
    """The mean alone, for code that asks a Gaussian for its shape."""

    def forward(self, x: Tensor | Gaussian) -> Tensor:
        return split(x)[0]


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
        shape = (-1, *[1] * (mean.ndim - 2))
        scale, shift = self.scale.view(shape), self.shift.view(shape)
        return certain(mean * scale + shift) if var is None else Gaussian(mean, var) * scale + shift
