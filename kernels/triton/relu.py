"""The ReLU's moment matching on its own, for layers that cannot fuse it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aebgpu.kernels.triton.moments import rectify, rectify_backward

_BLOCK = 1024


@triton.jit
def _relu_forward(
    mean: tl.tensor, var: tl.tensor, out_mean: tl.tensor, out_var: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < size
    new_mean, new_var, _, _, _ = rectify(tl.load(mean + at, live, 0.0), tl.load(var + at, live, 0.0))
    tl.store(out_mean + at, new_mean, live)
    tl.store(out_var + at, new_var, live)


@triton.jit
def _relu_backward(
    mean: tl.tensor, var: tl.tensor, d_out_mean: tl.tensor, d_out_var: tl.tensor,
    d_mean: tl.tensor, d_var: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < size
    out_mean, _, cdf, tail, density = rectify(tl.load(mean + at, live, 0.0), tl.load(var + at, live, 0.0))
    by_mean, by_var = rectify_backward(
        out_mean, cdf, tail, density, tl.load(d_out_mean + at, live, 0.0), tl.load(d_out_var + at, live, 0.0)
    )
    tl.store(d_mean + at, by_mean, live)
    tl.store(d_var + at, by_var, live)


def forward(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    return _map(_relu_forward, mean, var)


def backward(mean: Tensor, var: Tensor, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor, Tensor]:
    return _map(_relu_backward, mean, var, d_mean, d_var)


def _map(kernel: triton.JITFunction, *operands: Tensor) -> tuple[Tensor, Tensor]:
    like = operands[0]
    first, second = like.new_empty(like.shape), like.new_empty(like.shape)
    with torch.cuda.device_of(like):
        kernel[(triton.cdiv(like.numel(), _BLOCK),)](
            *(operand.contiguous() for operand in operands), first, second, like.numel(), BLOCK=_BLOCK
        )
    return first, second
