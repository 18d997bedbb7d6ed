"""Fully connected layers and the ReLU."""

import torch
from torch import Tensor

from aebgpu.nn.gaussian import Gaussian, certain, split
from aebgpu.nn.layer import MomentLayer
from aebgpu.ops.layers.linear import linear
from aebgpu.ops.layers.relu import relu


class Linear(MomentLayer, torch.nn.Linear):  # type: ignore[misc]
    """(..., in) → (..., out): mean = M m + bias, var = V (m² + v) + M² v + bias_var."""

    channel_dim = -1

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: torch.device | str | None = None,
        dtype: torch.dtype | None = None, *, init_var: float | None = None,
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype, init_var=init_var)

    def transform(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def affine(self, mean: Tensor, var: Tensor | None, relu: bool = False) -> Gaussian:
        return Gaussian(*linear(mean, var, self.weight, self.weight_log_var, self.bias, self.bias_log_var, relu))


class LinearReLU(Linear):
    """`Linear` and then `ReLU`, in one kernel."""

    def activate(self, x: Gaussian) -> Gaussian:
        return Gaussian(*relu(x.mean, x.var))

    def propagate(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        return self.affine(mean, var, relu=True)


class ReLU(torch.nn.Module):
    """The mean and the variance of max(x, 0). `inplace` is accepted and has no effect."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        mean, var = split(x)
        return certain(mean.relu()) if var is None else Gaussian(*relu(mean, var))
