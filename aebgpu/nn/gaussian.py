"""What flows between moment layers."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from aebgpu.nn.whereabouts import refusal

Constant = Tensor | float
Rule = TypeVar("Rule", bound=Callable[..., "Gaussian"])

RULES: dict[Any, Callable[..., "Gaussian"]] = {}
"""For each torch function that takes a Gaussian, and for each such method by its name, what runs in its place."""

DESCRIPTIONS = ("shape", "ndim", "dtype", "device", "size", "dim")
"""Attributes that a Gaussian shares with its mean."""


def rule_for(*targets: Any) -> Callable[[Rule], Rule]:
    """Enter the decorated function in `RULES`."""

    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(targets, rule))
        return rule

    return enter


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Independent Gaussians, one for each element of `mean` and `var`.

    It unpacks like a pair, and is indexed and reshaped like a tensor. `+` and `-` treat two Gaussians as independent;
    `*` and `/` take a constant. The torch functions that stand for a layer of `aebgpu.nn` take it too, such as
    `torch.tanh`, `torch.mean` and `torch.nn.functional.layer_norm`. Other functions raise a `TypeError`.

    Parameters
    ----------
    mean, var : Tensor
        Of one shape, dtype and device. Variances must not be negative, and this is not checked.

    Attributes
    ----------
    std : Tensor
        The square root of `var`.
    shape, ndim, dtype, device
        Those of `mean`.

    Examples
    --------
    >>> import torch
    >>> from aebgpu import nn
    >>> x = nn.Gaussian(torch.zeros(4, 3), torch.ones(4, 3))
    >>> mean, var = 2 * x[:, 0] + 1
    >>> var
    tensor([4., 4., 4., 4.])
    >>> torch.sum(x, dim=1).var
    tensor([3., 3., 3., 3.])
    """

    mean: Tensor
    var: Tensor

    def __post_init__(self) -> None:
        if not (isinstance(self.mean, Tensor) and isinstance(self.var, Tensor)):
            raise TypeError(f"a Gaussian holds two tensors, not {type(self.mean)} and {type(self.var)}")
        if self.mean.shape != self.var.shape:
            raise ValueError(f"the mean has shape {tuple(self.mean.shape)}, but the variance {tuple(self.var.shape)}")
        require_alike("the mean", self.mean, "the variance", self.var)

    @property
    def std(self) -> Tensor:
        return self.var.sqrt()

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.mean, self.var))

    def __getitem__(self, index: Any) -> "Gaussian":
        return moved(self, lambda tensor: tensor[index])

    def __getattr__(self, name: str) -> Any:
        if name in DESCRIPTIONS:
            return getattr(self.mean, name)
        if name in RULES:
            return functools.partial(RULES[name], self)
        missing = f"a Gaussian has no attribute {name!r}"
        raise AttributeError(missing if name.startswith("_") else refusal(missing))

    def __add__(self, other: "Gaussian | Constant") -> "Gaussian":
        if isinstance(other, Gaussian):
            return Gaussian(self.mean + other.mean, self.var + other.var)
        mean = self.mean + other
        return Gaussian(mean, self.var.to(mean.dtype).expand_as(mean))

    def __mul__(self, factor: Constant) -> "Gaussian":
        if isinstance(factor, Gaussian):
            raise TypeError(refusal("a Gaussian can be multiplied by a number or a tensor, not by another Gaussian"))
        return Gaussian(self.mean * factor, self.var * factor * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Gaussian":
        return Gaussian(-self.mean, self.var)

    def __sub__(self, other: "Gaussian | Constant") -> "Gaussian":
        return self + -other

    def __rsub__(self, other: Constant) -> "Gaussian":
        return -self + other

    def __truediv__(self, divisor: Constant) -> "Gaussian":
        return self * (1 / divisor)

    @classmethod
    def __torch_function__(cls, func: Callable, _types: Any, args: tuple = (), kwargs: Any = None) -> "Gaussian":
        if func in RULES:
            return RULES[func](*args, **(kwargs or {}))
        # `torch.compile` sends arithmetic between a tensor and a Gaussian here, with the tensor first.
        if len(args) == 2 and isinstance(args[1], Gaussian) and not kwargs:
            tensor, gaussian = args
            if func in (Tensor.add, Tensor.__add__, Tensor.__radd__):
                return gaussian.__add__(tensor)
            if func in (Tensor.mul, Tensor.__mul__, Tensor.__rmul__):
                return gaussian.__mul__(tensor)
            if func in (Tensor.sub, Tensor.__sub__):
                return gaussian.__rsub__(tensor)
            if func is Tensor.__rsub__:
                return gaussian.__sub__(tensor)
            if func is Tensor.__rtruediv__:
                return gaussian.__truediv__(tensor)
        raise TypeError(refusal(f"{func.__name__} does not take a Gaussian"))


@dataclass(frozen=True, eq=False)
class _Certain(Gaussian):
    """A Gaussian whose variance is known to be zero, so that the next layer can skip the work on it."""


torch.export.register_dataclass(Gaussian, serialized_type_name="aebgpu.nn.Gaussian")
torch.export.register_dataclass(_Certain, serialized_type_name="aebgpu.nn.Certain")


def split(x: Tensor | Gaussian) -> tuple[Tensor, Tensor | None]:
    """The mean and the variance of a layer's input, with None for the variance of a certain one."""
    if isinstance(x, Tensor):
        return x, None
    if not isinstance(x, Gaussian):
        raise TypeError(f"expected a tensor or an aebgpu.nn.Gaussian(mean, var), not {type(x).__name__}")
    return x.mean, None if isinstance(x, _Certain) else x.var


def certain(mean: Tensor) -> Gaussian:
    return _Certain(mean, mean.new_zeros(()).expand_as(mean))


def moved(x: Tensor | Gaussian, move: Callable[[Tensor], Tensor]) -> Gaussian:
    """Apply a function that only moves, selects or converts elements."""
    mean, var = split(x)
    return certain(move(mean)) if var is None else Gaussian(move(mean), move(var))


def require_alike(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device}, but {other_name} is on {other.device}")
    if tensor.dtype != other.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but {other_name} is {other.dtype}")
