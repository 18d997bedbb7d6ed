"""Fully connected layers."""

import torch
from torch import Tensor

from aebgpu.kernels.activation import Activation
from aebgpu.nn.activations import Activating, ReLU, activated
from aebgpu.nn.gaussian import Gaussian, require_alike
from aebgpu.nn.layer import MomentLayer
from aebgpu.ops.layers.linear import linear


class Linear(MomentLayer, torch.nn.Linear):  # type: ignore[misc]
    """`torch.nn.Linear` with Gaussian weights, from (..., in_features) to (..., out_features).

    For weights with means M and variances V, and an input with mean m and variance v, the output has exactly the mean
    M m + bias and the variance V (m² + v) + M² v + bias_var. `MomentLayer` lists the attributes.

    Parameters
    ----------
    in_features, out_features, bias, device, dtype
        As in `torch.nn.Linear`.
    activation : ReLU, LeakyReLU, GELU, SiLU, Tanh or Sigmoid, optional
        A module of `aebgpu.nn` to apply to the output. On a GPU both run in one kernel.
    init_var : float, optional
        The variance at which every weight starts. By default 1.2 / (in_features + 1).

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> mean, var = nn.Linear(3, 5, activation=nn.GELU())(torch.ones(8, 3))
    >>> var.shape
    torch.Size([8, 5])
    """

    channel_dim = -1
    activation: Activation | None = None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: torch.device | str | None = None,
        dtype: torch.dtype | None = None, *, activation: Activating | None = None, init_var: float | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(activation, Activating | None):
            raise TypeError(f"activation must be a module of aebgpu.nn, such as nn.GELU(), not {activation!r}")
        super().__init__(in_features, out_features, bias, device, dtype, init_var=init_var)
        if activation is not None:
            self.activation = activation.activation

    def forward(self, x: Tensor | Gaussian) -> Gaussian:  # type: ignore[override]
        mean, var = self._checked(x)
        key = self.tape_key()
        if not key or mean.ndim == 2:
            return Gaussian(*linear(mean, var, *self._operands(), self.activation, key))
        out = self._tapped(self.affine(mean, var), mean, var)  # the operator would flatten the rows away
        return activated(out, self.activation) if self.activation else out

    def transform(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def affine(self, mean: Tensor, var: Tensor | None) -> Gaussian:
        return Gaussian(*linear(mean, var, *self._operands()))

    def extra_repr(self) -> str:
        fused = "activation" in vars(self) and self.activation
        return super().extra_repr() + (f", activation={'leaky_' * bool(fused.leak)}{fused.name}" if fused else "")

    def _operands(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The kernels trust these to fit each other, which they no longer do if a user has replaced only some."""
        operands = self.weight, self.weight_log_var, self.bias, self.bias_log_var
        weight, log_var, bias, bias_log_var = operands
        _require_fit("weight_log_var", log_var, weight.shape, weight)
        if bias is not None or bias_log_var is not None:
            units = weight.shape[:1]
            _require_fit("bias", bias, units, weight)
            _require_fit("bias_log_var", bias_log_var, units, weight)
        return operands


class LinearReLU(Linear):
    """`Linear` with `activation=ReLU()`.

    Parameters
    ----------
    in_features, out_features, bias, device, dtype, init_var
        As in `Linear`.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> net = torch.nn.Sequential(nn.LinearReLU(10, 50), nn.Linear(50, 1))
    >>> net(torch.ones(8, 10)).shape
    torch.Size([8, 1])
    """

    activation = ReLU.activation


def _require_fit(name: str, tensor: Tensor | None, shape: torch.Size, weight: Tensor) -> None:
    if tensor is None or tensor.shape != shape:
        found = None if tensor is None else tuple(tensor.shape)
        raise ValueError(f"the layer's {name} is {found}, but its weight needs {tuple(shape)}")
    require_alike(name, tensor, "the layer's weight", weight)
