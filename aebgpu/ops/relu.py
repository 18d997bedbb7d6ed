"""The ReLU's moment matching as a differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from aebgpu.ops import moments
from aebgpu.ops.layer_support import refuse_double_backward, register, uses_triton


def relu(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    return _ReLU.apply(mean, var)


def _forward(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    if uses_triton(mean):
        from aebgpu.kernels.triton import relu as kernels

        return kernels.forward(mean, var)
    out = moments.rectify(mean, var)
    return out.mean.contiguous(), out.var.contiguous()


def _backward(mean: Tensor, var: Tensor, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
    if uses_triton(mean):
        from aebgpu.kernels.triton import relu as kernels

        return kernels.backward(mean, var, d_mean, d_var)
    d_mean, d_var = moments.rectify_backward(moments.rectify(mean, var), d_mean, d_var)
    return d_mean.contiguous(), d_var.contiguous()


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
