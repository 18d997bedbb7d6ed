"""A linear map with Gaussian weights, and optionally the ReLU after it, as one differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.ops import moments
from aebgpu.ops.layers.layer_support import refuse_double_backward, register, uses_triton
from aebgpu.ops.layers.products import autocast_dtype, kernel_products, torch_products
from aebgpu.ops.layers.relu import in_blocks, relu_backward_definition, relu_definition


def linear(
    mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None, bias_log_var: Tensor | None,
    relu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output's mean and variance, for an input (..., in) and weights (out, in)."""
    if mean.ndim != 2:
        flat, shape = (mean.shape[:-1].numel(), weight.shape[1]), (*mean.shape[:-1], weight.shape[0])
        var = None if var is None else var.reshape(flat)
        out_mean, out_var = linear(mean.reshape(flat), var, weight, log_var, bias, bias_log_var, relu)
        return out_mean.view(shape), out_var.view(shape)
    operands = (mean, var, weight, log_var, bias, bias_log_var)
    keep = relu and torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    return _Linear.apply(*operands, relu, keep, autocast_dtype(mean))


def _forward(
    mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None, bias_log_var: Tensor | None,
    relu: bool, keep: bool, autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The output's mean and variance and, with `keep`, those before the ReLU, stacked."""
    if uses_triton(mean, weight):
        from aebgpu.kernels.triton import linear_forward

        operands = _contiguous(mean, var, weight, log_var, bias, bias_log_var)
        return linear_forward.forward(*operands, relu=relu, keep=keep, products=kernel_products(autocast))

    with torch_products(mean, autocast):
        out_mean, out_var = (out.to(mean.dtype) for out in moments.linear(mean, var, weight, log_var.exp()))
    if bias is not None and bias_log_var is not None:
        out_mean, out_var = out_mean.add_(bias), out_var.add_(bias_log_var.exp())
    before_relu = torch.stack([out_mean, out_var]) if keep else mean.new_empty((0, *out_mean.shape))
    if relu:
        out_mean, out_var = in_blocks(relu_definition, out_mean, out_var)
    return out_mean, out_var, before_relu


def _backward(
    d_mean: Tensor, d_var: Tensor, before_relu: Tensor | None, mean: Tensor, var: Tensor | None, weight: Tensor,
    log_var: Tensor, bias_log_var: Tensor | None, for_input: bool, for_weights: bool, autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Derivatives by the input, the weight and the bias. Each stacks its mean's and its (log) variance's."""
    if uses_triton(mean, weight):
        from aebgpu.kernels.triton import linear_backward

        operands = _contiguous(d_mean, d_var, before_relu, mean, var, weight, log_var, bias_log_var)
        products = kernel_products(autocast)
        return linear_backward.backward(*operands, for_input=for_input, for_weights=for_weights, products=products)

    if before_relu is not None:
        d_mean, d_var = in_blocks(relu_backward_definition, *before_relu, d_mean, d_var)
    d_input, d_weight, d_bias, weight_var = mean.new_empty(0), mean.new_empty(0), mean.new_empty(0), log_var.exp()
    with torch_products(mean, autocast):
        if for_input:
            d_input = torch.stack(moments.linear_backward(mean, weight, weight_var, d_mean, d_var)[: 2 - (var is None)])
        if for_weights:
            by_mean, by_var = moments.linear_weight_backward(mean, var, weight, d_mean, d_var)
            d_weight = torch.stack([by_mean, by_var * weight_var])
    if for_weights and bias_log_var is not None:
        d_bias = torch.stack([d_mean.sum(0), d_var.sum(0) * bias_log_var.exp()])
    return d_input.to(mean.dtype), d_weight.to(mean.dtype), d_bias


def _forward_shapes(
    mean: Tensor, _var: Any, weight: Tensor, _log_var: Any, _bias: Any, _bias_log_var: Any, _relu: bool, keep: bool,
    _autocast: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    shape = (mean.shape[0], weight.shape[0])
    return mean.new_empty(shape), mean.new_empty(shape), mean.new_empty((2 * keep, *shape))


def _backward_shapes(
    _d_mean: Any, _d_var: Any, _before_relu: Any, mean: Tensor, var: Tensor | None, weight: Tensor, _log_var: Any,
    bias_log_var: Tensor | None, for_input: bool, for_weights: bool, _autocast: Any,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return (
        mean.new_empty((2 - (var is None), *mean.shape) if for_input else 0),
        mean.new_empty((2, *weight.shape) if for_weights else 0),
        mean.new_empty((2, weight.shape[0]) if for_weights and bias_log_var is not None else 0),
    )


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _unstack(derivatives: Tensor) -> list[Tensor | None]:
    return [derivatives[k] if k < derivatives.shape[0] else None for k in range(2)]


_forward_op = register("linear", _forward, _forward_shapes)
_backward_op = register("linear_backward", _backward, _backward_shapes)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None,
        bias_log_var: Tensor | None, relu: bool, keep: bool, autocast: torch.dtype | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        *out, before_relu = _forward_op(mean, var, weight, log_var, bias, bias_log_var, relu, keep, autocast)
        ctx.save_for_backward(before_relu if keep else None, mean, var, weight, log_var, bias_log_var)
        ctx.autocast = autocast
        return tuple(out)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        for_input, for_weights = any(ctx.needs_input_grad[:2]), any(ctx.needs_input_grad[2:])
        d_input, d_weight, d_bias = _backward_op(
            d_mean, d_var, *ctx.saved_tensors, for_input, for_weights, ctx.autocast
        )
        return *_unstack(d_input), *_unstack(d_weight), *_unstack(d_bias), None, None, None
