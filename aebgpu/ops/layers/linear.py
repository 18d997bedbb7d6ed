"""A linear map with Gaussian weights, and optionally the activation after it, as one differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.kernels.activation import Activation
from aebgpu.ops import moments, trials
from aebgpu.ops.activations import OUTLINES
from aebgpu.ops.layers import activation as activating
from aebgpu.ops.layers import tape
from aebgpu.ops.layers.layer_support import chosen_backend, is_exporting, kernels, refuse_double_backward, register
from aebgpu.ops.layers.products import autocast_dtype, kernel_products, torch_products
from aebgpu.ops.operation import Operation

_NO_ACTIVATION = Activation("")  # an operator's arguments are plain


def linear(
    mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None, bias_log_var: Tensor | None,
    activation: Activation | None = None, key: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output's mean and variance, for an input (..., in) and weights (out, in).

    With a `key`, and an input of two dimensions, the backward pass writes the rows to that place on a tape.
    """
    operands = (mean, var, weight, log_var, bias, bias_log_var)
    if is_exporting():
        out = _definition(*operands)
        return activating.activate(*out, activation) if activation else out
    if mean.ndim != 2:
        flat = (mean.shape[:-1].numel(), weight.shape[1])
        var = None if var is None else var.reshape(flat)
        out_mean, out_var = linear(mean.reshape(flat), var, weight, log_var, bias, bias_log_var, activation)
        shape = (*mean.shape[:-1], weight.shape[0])
        return out_mean.view(shape), out_var.view(shape)
    if key:
        tape.note_ranks(key)
    differentiated = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)
    keep = differentiated and activation is not None
    activation = activating.constant(activation or _NO_ACTIVATION)
    return _Linear.apply(*operands, activation, keep, autocast_dtype(mean), key)


def _definition(
    mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None, bias_log_var: Tensor | None
) -> tuple[Tensor, Tensor]:
    out_mean, out_var = (out.to(mean.dtype) for out in moments.linear(mean, var, weight, log_var.exp()))
    if bias is None or bias_log_var is None:
        return out_mean, out_var
    return out_mean + bias, out_var + bias_log_var.exp()


def _forward(
    mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None, bias_log_var: Tensor | None,
    name: str, leak: float, keep: bool, autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output's mean and variance, and then those before the activation, which are empty without `keep`."""
    activation = Activation(name, leak) if name else None
    operands = _contiguous(mean, var, weight, log_var, bias, bias_log_var)
    chosen = chosen_backend(OPERATION, mean, weight)
    if chosen == "triton":
        options = {"activation": activation, "outline": OUTLINES.get(name), "products": kernel_products(autocast)}
        return kernels(chosen, "linear_forward").forward(*operands, keep=keep, **options)

    if chosen == "numba" and autocast != torch.bfloat16:
        shape = mean.shape[0], weight.shape[0]
        before = mean.new_empty(shape), mean.new_empty(shape)
        kernels(chosen, "linear").forward(*operands, *before)
    else:
        with torch_products(mean, autocast):
            before = _definition(*operands)
    out = activating.apply(list(before), [], activation, chosen) if activation else before
    return *out, *(before if keep else (mean.new_empty(0), mean.new_empty(0)))


def _backward(
    d_mean: Tensor, d_var: Tensor, before_mean: Tensor | None, before_var: Tensor | None, mean: Tensor,
    var: Tensor | None, weight: Tensor, log_var: Tensor, bias_log_var: Tensor | None, name: str, leak: float,
    for_input: bool, for_weights: bool, autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Derivatives by the input, the weight and the bias. Each stacks its mean's and its (log) variance's."""
    activation = Activation(name, leak) if name else None
    deltas = [d_mean.contiguous(), d_var.contiguous()]
    before = _contiguous(before_mean, before_var)
    operands = _contiguous(mean, var, weight, log_var, bias_log_var)
    chosen = chosen_backend(OPERATION, mean, weight)
    if chosen == "triton":
        options = {"activation": activation, "outline": OUTLINES.get(name), "products": kernel_products(autocast)}
        kernel = kernels(chosen, "linear_backward").backward
        return kernel(*deltas, *before, *operands, for_input=for_input, for_weights=for_weights, **options)

    d_mean, d_var = activating.apply(before, deltas, activation, chosen) if activation else deltas
    d_input, d_weight, d_bias = out = _empty_derivatives(mean, var, weight, bias_log_var, for_input, for_weights)
    if chosen == "numba" and autocast != torch.bfloat16:
        kernels(chosen, "linear").backward(d_mean, d_var, *operands, *out)
        return out
    weight_var = log_var.exp()
    with torch_products(mean, autocast):
        if for_input:
            by_input = moments.linear_backward(mean, weight, weight_var, d_mean, d_var)
            torch._foreach_copy_(list(d_input), by_input[: len(d_input)])
        if for_weights:
            by_mean, by_var = moments.linear_weight_backward(mean, var, weight, d_mean, d_var)
            torch._foreach_copy_(list(d_weight), [by_mean, by_var * weight_var])
    if for_weights and bias_log_var is not None:
        torch._foreach_copy_(list(d_bias), [d_mean.sum(0), d_var.sum(0) * bias_log_var.exp()])
    return out


def _empty_derivatives(
    mean: Tensor, var: Tensor | None, weight: Tensor, bias_log_var: Tensor | None, for_input: bool, for_weights: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        mean.new_empty((1 if var is None else 2, *mean.shape) if for_input else 0),
        mean.new_empty((2, *weight.shape) if for_weights else 0),
        mean.new_empty((2, weight.shape[0]) if for_weights and bias_log_var is not None else 0),
    )


def _forward_shapes(mean: Tensor, _var: Any, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, keep, _autocast = rest
    shape = (mean.shape[0], weight.shape[0])
    kept = shape if keep else 0
    return mean.new_empty(shape), mean.new_empty(shape), mean.new_empty(kept), mean.new_empty(kept)


def _backward_shapes(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    mean, var, weight, _, bias_log_var, _, _, for_input, for_weights, _ = arguments[4:]
    return _empty_derivatives(mean, var, weight, bias_log_var, for_input, for_weights)


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _unstack(derivatives: Tensor) -> tuple[Tensor | None, ...]:
    return (None, None) if derivatives.ndim == 1 else (*derivatives.unbind(), None)[:2]


_forward_op = register("linear", _forward, _forward_shapes)
_backward_op = register("linear_backward", _backward, _backward_shapes)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mean: Tensor, var: Tensor | None, weight: Tensor, log_var: Tensor, bias: Tensor | None,
        bias_log_var: Tensor | None, activation: Activation, keep: bool, autocast: torch.dtype | None, key: int,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        operands = (mean, var, weight, log_var, bias, bias_log_var)
        out_mean, out_var, *before = _forward_op(*operands, *activation, keep, autocast)
        if not keep:
            before = [None, out_var if key else None]
        ctx.save_for_backward(*before, mean, var, weight, log_var, bias_log_var)
        ctx.options = activation, autocast, key
        return out_mean, out_var

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        before_mean, before_var, mean, var, *weights = ctx.saved_tensors
        activation, autocast, key = ctx.options
        if key:  # the tape takes the derivatives before the activation, which so runs on its own
            if activation.name:
                d_mean, d_var = activating.backward_op(before_mean, before_var, d_mean, d_var, *activation)
            d_mean, d_var = tape.write(key, [mean, var, before_var], [d_mean, d_var])
            activation = "", 0.0
            before_mean = before_var = None
        wanted = any(ctx.needs_input_grad[:2]), any(ctx.needs_input_grad[2:6])
        d_input, d_weight, d_bias = _backward_op(
            d_mean, d_var, before_mean, before_var, mean, var, *weights, *activation, *wanted, autocast
        )
        return *_unstack(d_input), *_unstack(d_weight), *_unstack(d_bias), None, None, None, None


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = trials.Numbers(device, dtype)
    inputs = numbers.normal(9, 20), numbers.positive(9, 20)
    weights = numbers.normal(17, 20), numbers.normal(17, 20), numbers.normal(17), numbers.normal(17)
    mean, var, weight, log_var, bias, bias_log_var = leaves = [each.requires_grad_() for each in (*inputs, *weights)]
    hidden_mean, hidden_var = linear(mean, var, weight, log_var, bias, bias_log_var, activating.RELU)
    outputs = activating.activate(hidden_mean / 4, hidden_var / 64, Activation("gelu"))  # narrow and wide
    return [*outputs, *torch.autograd.grad(outputs, leaves, tuple(numbers.normal(2, 9, 17)))]


OPERATION = Operation("linear layers", {"triton": (torch.float32,), "numba": (torch.float32,)}, _trial)
