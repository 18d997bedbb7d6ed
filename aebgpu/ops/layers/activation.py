"""An activation's moment matching as a differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.kernels.activation import Activation
from aebgpu.ops import activations, trials
from aebgpu.ops.layers.layer_support import chosen_backend, is_exporting, kernels, refuse_double_backward, register
from aebgpu.ops.operation import Backend, Operation

RELU = Activation("relu")
_BLOCK = 2**15  # elements for each thread


def activate(mean: Tensor, var: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if is_exporting():
        return definition([mean, var], [], activation)
    return _Activate.apply(mean, var, constant(activation))


def constant(activation: Activation) -> Activation:
    """With `dynamic=True`, `torch.compile` would make a symbol of the leak, which an operator cannot take."""
    if not torch.compiler.is_compiling():
        return activation
    return Activation(activation.name, torch.fx.experimental.symbolic_shapes.guard_scalar(activation.leak))


def definition(x: list[Tensor], deltas: list[Tensor], activation: Activation) -> tuple[Tensor, Tensor]:
    """The output's mean and variance, or, given the derivatives by those, the derivatives by the input's."""
    out = activations.activate(x[0], x[1], activation)
    if not deltas:
        return out.mean, out.var
    d_mean, d_var = deltas
    return d_mean * out.mean_by_mean + d_var * out.var_by_mean, d_mean * out.mean_by_var + d_var * out.var_by_var


def apply(x: list[Tensor], deltas: list[Tensor], activation: Activation, chosen: Backend) -> tuple[Tensor, Tensor]:
    """`definition`, with contiguous results, on the chosen backend. Every operand is contiguous."""
    like = x[0]
    out = [torch.empty_like(like), torch.empty_like(like)]
    if chosen == "torch":
        _in_blocks(x, deltas, out, activation)
    else:
        kernels(chosen, "activation").activate(x, deltas, out, activation, activations.OUTLINES.get(activation.name))
    return out[0], out[1]


def _in_blocks(x: list[Tensor], deltas: list[Tensor], out: list[Tensor], activation: Activation) -> None:
    """The definition's temporaries are many times its input. A CPU takes blocks for which they stay in its cache."""
    size = _BLOCK * (torch.get_num_threads() if x[0].is_cpu else 256)
    for block in zip(*(tensor.view(-1).split(size) for tensor in (*out, *x, *deltas)), strict=True):
        torch._foreach_copy_(block[:2], definition(list(block[2:4]), list(block[4:]), activation))


def _forward(mean: Tensor, var: Tensor, name: str, leak: float) -> tuple[Tensor, Tensor]:
    chosen = chosen_backend(OPERATION, mean, mean)
    return apply([mean.contiguous(), var.contiguous()], [], Activation(name, leak), chosen)


def _backward(
    mean: Tensor, var: Tensor, d_mean: Tensor, d_var: Tensor, name: str, leak: float
) -> tuple[Tensor, Tensor]:
    deltas = [d_mean.contiguous(), d_var.contiguous()]
    chosen = chosen_backend(OPERATION, mean, mean)
    return apply([mean.contiguous(), var.contiguous()], deltas, Activation(name, leak), chosen)


def _shapes(mean: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return mean.new_empty(mean.shape), mean.new_empty(mean.shape)


_forward_op = register("activate", _forward, _shapes)
backward_op = register("activate_backward", _backward, _shapes)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, var: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(mean, var)
        ctx.activation = activation
        return _forward_op(mean, var, *activation)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        return *backward_op(*ctx.saved_tensors, d_mean, d_var, *ctx.activation), None


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = trials.Numbers(device, dtype)
    mean = numbers.normal(9, 17).requires_grad_()
    var = (numbers.positive(9, 17) ** 4).requires_grad_()  # narrow and wide
    outputs = activate(mean, var, Activation("gelu"))
    return [*outputs, *torch.autograd.grad(outputs, (mean, var), tuple(numbers.normal(2, 9, 17)))]


OPERATION = Operation("activations", {"triton": (torch.float32,), "numba": (torch.float32,)}, _trial)
