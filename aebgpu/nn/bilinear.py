"""Maps that are linear in the input and in the weights, either of which may be a Gaussian."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from aebgpu.nn.gaussian import Gaussian, certain, rule_for, split
from aebgpu.ops.layers.products import autocast_dtype, torch_products

Moments = tuple[Tensor, Tensor | None]


def bilinear(transform: Callable[..., Tensor], x: Moments, weight: Moments, bias: Moments | None) -> Gaussian:
    """The exact moments of `transform(x, weight, bias)`: M m + bias, and V (m² + v) + M² v + the bias's variance."""
    mean, var = x
    weight_mean, weight_var = weight
    bias_mean, bias_var = bias or (None, None)
    if weight_var is None and bias_var is not None:
        weight_var = weight_mean.new_zeros(weight_mean.shape)
    terms = []
    with torch_products(mean, autocast_dtype(mean)):
        out_mean = transform(mean, weight_mean, bias_mean).to(mean.dtype)
        if weight_var is not None:
            second_moment = mean.square() if var is None else mean.square() + var
            terms.append(transform(second_moment, weight_var, bias_var).to(mean.dtype))
        if var is not None:
            terms.append(transform(var, weight_mean.square(), None).to(mean.dtype))
    if not terms:
        return certain(out_mean)
    return Gaussian(out_mean, sum(terms[1:], terms[0]).clamp(min=0))  # Winograd and FFT can round below zero


def _rule(function: Callable[..., Tensor]) -> Callable[..., Gaussian]:
    def rule(input: Tensor | Gaussian, weight: Tensor | Gaussian, bias: Any = None, *args: Any, **kwargs: Any) -> Any:
        def transform(x: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
            return function(x, weights, biases, *args, **kwargs)

        return bilinear(transform, split(input), split(weight), None if bias is None else split(bias))

    return rule


for _function in (functional.linear, functional.conv1d, functional.conv2d):
    rule_for(_function)(_rule(_function))
