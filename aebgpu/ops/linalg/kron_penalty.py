"""Σ tr(Ω_r W Ω_c Wᵀ) over a list of weights, and its gradient 2 Ω_r W Ω_c.

The products run in float64 whatever the inputs are. Eigenvalues that span six decades on each side leave float32 no
correct digit, and neither tf32 nor autocast touches float64.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aebgpu.ops import backend
from aebgpu.ops.linalg.lowrank import LowRank, Precision, dense, parts, times

KERNELS: backend.Kernels = {"triton": (torch.float32, torch.float64)}


def kron_penalty(weights: Sequence[Tensor], rows: Sequence[Precision], columns: Sequence[Precision]) -> Tensor:
    """The sum, differentiable by the weights, for symmetric precisions. A weight is read as (first axis, the rest)."""
    if torch._C._are_functorch_transforms_active():  # their tensors have no memory for a kernel to read
        return definition(weights, rows, columns)[0]
    return _KronPenalty.apply(rows, columns, *weights)


def definition(
    weights: Sequence[Tensor], rows: Sequence[Precision], columns: Sequence[Precision]
) -> tuple[Tensor, Tensor]:
    """The sum, and the gradients of all the weights laid end to end."""
    dtype, traces, gradients = _result_dtype(weights), [], []
    for weight, row, column in zip(weights, rows, columns, strict=True):
        matrix = weight.flatten(1).double()
        left = times(matrix.mT, row).mT if isinstance(row, LowRank) else row.double() @ matrix
        product = times(left, column).flatten()
        traces.append(product @ matrix.flatten())
        gradients.append(product.to(dtype))
    return torch.stack(traces).sum().to(dtype), torch.cat(gradients).mul_(2)


def _result_dtype(weights: Sequence[Tensor]) -> torch.dtype:
    """At least float32: the trace is about the number of weights, which overflows float16."""
    return functools.reduce(torch.promote_types, [weight.dtype for weight in weights], torch.float32)


def _value_and_gradient(
    weights: Sequence[Tensor], rows: Sequence[Precision], columns: Sequence[Precision]
) -> tuple[Tensor, Tensor]:
    if not _uses_kernel(weights, [*rows, *columns]):
        return definition(weights, rows, columns)
    from aebgpu.kernels.triton import kron_penalty as kernel

    return kernel.value_and_gradient(list(map(_kernel_layer, weights, rows, columns)))


def _uses_kernel(weights: Sequence[Tensor], precisions: Sequence[Precision]) -> bool:
    first = weights[0]
    return (
        backend.choose(KERNELS, first.device, first.dtype).backend == "triton"
        and all(weight.dtype == first.dtype for weight in weights)
        and {part.dtype for matrix in precisions for part in parts(matrix)} in ({torch.float32}, {torch.float64})
        # The kernel reads cached tables of addresses, which a CUDA graph could neither upload nor keep alive.
        and not (first.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _kernel_layer(weight: Tensor, row: Precision, column: Precision) -> tuple[bool, list[Tensor]]:
    """The kernel wants the dense precision first, so a weight with low-rank rows goes in as its transpose."""
    transposed = isinstance(row, LowRank) and (isinstance(column, Tensor) or len(weight) ** 2 > weight.numel())
    left, right = (column, row) if transposed else (row, column)
    tensors = (weight, dense(left) if isinstance(left, LowRank) else left, *parts(right))
    return transposed, [tensor.contiguous() for tensor in tensors]


class _KronPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Sequence[Precision], columns: Sequence[Precision], *weights: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            value, gradient = torch.ops.aebgpu.kron_penalty(list(weights), _pack(rows), _pack(columns))
        else:  # the dispatcher would cost more than a small layer's kernels
            value, gradient = _value_and_gradient(weights, rows, columns)
        ctx.save_for_backward(gradient, *weights)
        ctx.precisions = rows, columns
        return value

    @staticmethod
    def backward(ctx: Any, d_value: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            gradient = definition(weights, *ctx.precisions)[1]
        pieces = (d_value * gradient).split_with_sizes([weight.numel() for weight in weights])
        return None, None, *(piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True))


def _pack(matrices: Sequence[Precision]) -> list[Tensor | None]:
    """Three slots a precision, since an operator takes only flat lists."""
    return [slot for m in matrices for slot in (parts(m) if isinstance(m, LowRank) else (m, None, None))]


def _unpack(slots: list[Tensor]) -> list[Precision]:
    return [slots[i] if slots[i + 1] is None else LowRank(*slots[i : i + 3]) for i in range(0, len(slots), 3)]


torch.library.define(
    "aebgpu::kron_penalty",
    "(Tensor[] weights, Tensor?[] rows, Tensor?[] columns) -> (Tensor, Tensor)",
    tags=[torch.Tag.cudagraph_unsafe],
)


@torch.library.impl("aebgpu::kron_penalty", "default")
def _run(weights: list[Tensor], rows: list[Tensor], columns: list[Tensor]) -> tuple[Tensor, Tensor]:
    return _value_and_gradient(weights, _unpack(rows), _unpack(columns))


@torch.library.register_fake("aebgpu::kron_penalty")
def _shapes(weights: list[Tensor], rows: list[Tensor], columns: list[Tensor]) -> tuple[Tensor, Tensor]:
    value = weights[0].new_empty((), dtype=_result_dtype(weights))
    return value, value.new_empty(sum(weight.numel() for weight in weights))
