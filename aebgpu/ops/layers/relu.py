"""The ReLU's moment matching as a differentiable operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aebgpu.ops import moments
from aebgpu.ops.layers.layer_support import refuse_double_backward, register, uses_triton

_BLOCK = 2**15  # elements for each thread


def relu(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    return _ReLU.apply(mean, var)


def relu_definition(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    out = moments.rectify(mean, var)
    return out.mean, out.var


def relu_backward_definition(mean: Tensor, var: Tensor, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
    return moments.rectify_backward(moments.rectify(mean, var), d_mean, d_var)


def in_blocks(function: Callable[..., tuple[Tensor, Tensor]], *operands: Tensor) -> tuple[Tensor, Tensor]:
    """An elementwise function's two contiguous results. A CPU takes blocks whose temporaries stay in its cache."""
    like, size = operands[0], _BLOCK * torch.get_num_threads()
    if not like.is_cpu or like.numel() <= 2 * size:
        first, second = function(*operands)
        return first.contiguous(), second.contiguous()
    first, second = like.new_empty(like.shape), like.new_empty(like.shape)
    for block in zip(*(tensor.reshape(-1).split(size) for tensor in (first, second, *operands)), strict=True):
        torch._foreach_copy_(block[:2], function(*block[2:]))
    return first, second


def _forward(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    if uses_triton(mean):
        from aebgpu.kernels.triton import relu as kernels

        return kernels.forward(mean, var)
    return in_blocks(relu_definition, mean, var)


def _backward(mean: Tensor, var: Tensor, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
    if uses_triton(mean):
        from aebgpu.kernels.triton import relu as kernels

        return kernels.backward(mean, var, d_mean, d_var)
    return in_blocks(relu_backward_definition, mean, var, d_mean, d_var)


def _shapes(mean: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return mean.new_empty(mean.shape), mean.new_empty(mean.shape)


_forward_op = register("relu", _forward, _shapes)
_backward_op = register("relu_backward", _backward, _shapes)


class _ReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(mean, var)
        return _forward_op(mean, var)

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
        refuse_double_backward()
        return _backward_op(*ctx.saved_tensors, d_mean, d_var)
