"""Activations, as modules and as rules for torch's functions. `ops/activations.py` has their mathematics."""

import torch
from torch import Tensor
from torch.nn import functional

from aebgpu.kernels.activation import Activation
from aebgpu.nn.gaussian import Gaussian, certain, rule_for, split
from aebgpu.ops.layers.activation import RELU, activate

_ORDINARY = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def activated(x: Tensor | Gaussian, activation: Activation) -> Gaussian:
    mean, var = split(x)
    if var is not None:
        return Gaussian(*activate(mean, var, activation))
    if activation.name != "relu":
        return certain(_ORDINARY[activation.name](mean))
    return certain(functional.leaky_relu(mean, activation.leak) if activation.leak else mean.relu())


class Activating(torch.nn.Module):
    """Acts on each element of an input of any shape."""

    activation: Activation
    inplace = False

    def forward(self, x: Tensor | Gaussian) -> Gaussian:
        return activated(x, self.activation)


class ReLU(Activating, torch.nn.ReLU):  # type: ignore[misc]
    """The exact mean and variance of max(x, 0).

    Parameters
    ----------
    inplace : bool, default False
        Accepted, and without effect.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> mean, var = nn.ReLU()(nn.Gaussian(torch.zeros(1), torch.ones(1)))
    >>> round(mean.item(), 3), round(var.item(), 3)
    (0.399, 0.341)
    """

    activation = RELU


class LeakyReLU(Activating, torch.nn.LeakyReLU):  # type: ignore[misc]
    """The exact mean and variance of max(x, 0) + negative_slope · min(x, 0).

    Parameters
    ----------
    negative_slope : float, default 0.01
    inplace : bool, default False
        Accepted, and without effect.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> mean, var = nn.LeakyReLU(0.1)(nn.Gaussian(torch.zeros(1), torch.ones(1)))
    >>> round(mean.item(), 3), round(var.item(), 3)
    (0.359, 0.376)
    """

    @property
    def activation(self) -> Activation:  # type: ignore[override]
        return Activation("relu", float(self.negative_slope))


class GELU(Activating, torch.nn.GELU):  # type: ignore[misc]
    """The mean and variance of x Φ(x), by quadrature, within 1% of the output's standard deviation.

    Parameters
    ----------
    approximate : {"none", "tanh"}, default "none"
        Which of torch's two forms of the function is meant.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> mean, var = nn.GELU()(nn.Gaussian(torch.zeros(1), torch.ones(1)))
    >>> round(mean.item(), 3), round(var.item(), 3)
    (0.282, 0.346)
    """

    @property
    def activation(self) -> Activation:  # type: ignore[override]
        return _gelu_form(self.approximate)


class SiLU(Activating, torch.nn.SiLU):  # type: ignore[misc]
    """The mean and variance of x σ(x), by quadrature, within 1% of the output's standard deviation.

    Parameters
    ----------
    inplace : bool, default False
        Accepted, and without effect.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> mean, var = nn.SiLU()(nn.Gaussian(torch.zeros(1), torch.ones(1)))
    >>> round(mean.item(), 3), round(var.item(), 3)
    (0.207, 0.313)
    """

    activation = Activation("silu")


class Tanh(Activating, torch.nn.Tanh):  # type: ignore[misc]
    """The mean and variance of tanh(x), by quadrature, within 1% of the output's standard deviation.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> mean, var = nn.Tanh()(nn.Gaussian(torch.zeros(1), torch.ones(1)))
    >>> round(abs(mean.item()), 3), round(var.item(), 3)
    (0.0, 0.394)
    """

    activation = Activation("tanh")


class Sigmoid(Activating, torch.nn.Sigmoid):  # type: ignore[misc]
    """The mean and variance of σ(x) = 1 / (1 + exp(−x)), by quadrature, within 1% of the output's standard deviation.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> mean, var = nn.Sigmoid()(nn.Gaussian(torch.zeros(1), torch.ones(1)))
    >>> round(mean.item(), 3), round(var.item(), 3)
    (0.5, 0.043)
    """

    activation = Activation("sigmoid")


def _gelu_form(approximate: str) -> Activation:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return Activation("gelu" if approximate == "none" else "gelu_tanh")


@rule_for(functional.relu, torch.relu, "relu")
def _relu(input: Gaussian, inplace: bool = False) -> Gaussian:
    return activated(input, RELU)


@rule_for(functional.leaky_relu)
def _leaky_relu(input: Gaussian, negative_slope: float = 0.01, inplace: bool = False) -> Gaussian:
    return activated(input, Activation("relu", float(negative_slope)))


@rule_for(functional.gelu)
def _gelu(input: Gaussian, approximate: str = "none") -> Gaussian:
    return activated(input, _gelu_form(approximate))


@rule_for(functional.silu)
def _silu(input: Gaussian, inplace: bool = False) -> Gaussian:
    return activated(input, SiLU.activation)


@rule_for(torch.tanh, "tanh")
def _tanh(input: Gaussian) -> Gaussian:
    return activated(input, Tanh.activation)


@rule_for(torch.sigmoid, "sigmoid")
def _sigmoid(input: Gaussian) -> Gaussian:
    return activated(input, Sigmoid.activation)
