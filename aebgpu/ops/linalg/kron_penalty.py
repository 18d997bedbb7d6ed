"""Σ tr(Ω_r W Ω_c Wᵀ) over a list of weights, and its gradient 2 Ω_r W Ω_c.

The products run in float64 whatever the inputs are. Eigenvalues that span six decades on each side leave float32 no
correct digit, and neither tf32 nor autocast touches float64.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aebgpu.ops import backend, trials
from aebgpu.ops.layers.layer_support import kernels
from aebgpu.ops.linalg.lowrank import LowRank, Precision, dense, parts, times
from aebgpu.ops.operation import Backend, Operation

_PLAIN = (Tensor, torch.nn.Parameter)  # a subclass may have no memory of its own


def kron_penalty(
    weights: Sequence[Tensor], rows: Sequence[Precision], columns: Sequence[Precision], scale: float = 1
) -> Tensor:
    """`scale` times the sum, differentiable by the weights, for symmetric precisions. A weight is read as p × d."""
    if torch._C._are_functorch_transforms_active():  # their tensors have no memory for a kernel to read
        return scale * definition(weights, rows, columns)[0]
    chosen = None if torch.compiler.is_compiling() else _backend_for(weights, [*rows, *columns])
    if chosen == "numba":  # one more step of autograd would cost a small layer as much as its kernel
        return _KronPenalty.apply(rows, columns, chosen, scale, *weights)
    return scale * _KronPenalty.apply(rows, columns, chosen, None, *weights)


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
    weights: Sequence[Tensor], rows: Sequence[Precision], columns: Sequence[Precision], chosen: Backend,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Only the CPU's kernel takes a `scale`."""
    if chosen == "torch":
        return definition(weights, rows, columns)
    kernel = kernels(chosen, "kron_penalty").value_and_gradient
    layers = list(map(_kernel_layer, weights, rows, columns))
    return kernel(layers) if scale is None else kernel(layers, scale)


def _backend_for(weights: Sequence[Tensor], precisions: Sequence[Precision]) -> Backend:
    first = weights[0]
    chosen = backend.choose(OPERATION, first.device, first.dtype).backend
    dtypes = {part.dtype for matrix in precisions for part in parts(matrix)}
    if any(weight.dtype != first.dtype for weight in weights):
        return "torch"
    if chosen == "numba":
        is_plain = all(type(weight) in _PLAIN and weight.numel() for weight in weights)
        return (
            chosen if is_plain and dtypes == {torch.float64} and not torch._C._len_torch_dispatch_stack() else "torch"
        )
    # The kernel reads cached tables of addresses, which a CUDA graph could neither upload nor keep alive.
    is_capturing = first.is_cuda and torch.cuda.is_current_stream_capturing()
    return chosen if dtypes in ({torch.float32}, {torch.float64}) and not is_capturing else "torch"


def _kernel_layer(weight: Tensor, row: Precision, column: Precision) -> tuple[bool, list[Tensor]]:
    """The kernel wants the dense precision first, so a weight with low-rank rows goes in as its transpose."""
    transposed = isinstance(row, LowRank) and (isinstance(column, Tensor) or len(weight) ** 2 > weight.numel())
    left, right = (column, row) if transposed else (row, column)
    tensors = (weight, dense(left) if isinstance(left, LowRank) else left, *parts(right))
    return transposed, [tensor.contiguous() for tensor in tensors]


class _KronPenalty(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Sequence[Precision], columns: Sequence[Precision], chosen: Backend | None,
        scale: float | None, *weights: Tensor,
    ) -> Tensor:  # fmt: skip
        if chosen is None:  # compiling
            value, gradient = torch.ops.aebgpu.kron_penalty(list(weights), _pack(rows), _pack(columns))
        else:  # the dispatcher would cost more than a small layer's kernels
            value, gradient = _value_and_gradient(weights, rows, columns, chosen, scale)
        ctx.save_for_backward(gradient, *weights)
        ctx.precisions = rows, columns
        ctx.scale = 1 if scale is None else scale
        return value

    @staticmethod
    def backward(ctx: Any, d_value: Tensor) -> tuple[Tensor | None, ...]:
        gradient, *weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted
            gradient = ctx.scale * definition(weights, *ctx.precisions)[1]
        pieces = (d_value * gradient).split_with_sizes([weight.numel() for weight in weights])
        return None, None, None, None, *(piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True))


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
    precisions = _unpack(rows), _unpack(columns)
    return _value_and_gradient(weights, *precisions, _backend_for(weights, precisions[0] + precisions[1]))


@torch.library.register_fake("aebgpu::kron_penalty")
def _shapes(weights: list[Tensor], rows: list[Tensor], columns: list[Tensor]) -> tuple[Tensor, Tensor]:
    value = weights[0].new_empty((), dtype=_result_dtype(weights))
    return value, value.new_empty(sum(weight.numel() for weight in weights))


def _trial(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    numbers = trials.Numbers(device, dtype)
    weights = [numbers.normal(3, 5).requires_grad_(), numbers.normal(2, 7).requires_grad_()]
    rows = [numbers.symmetric(3).double(), numbers.symmetric(2).double()]
    low_rank = LowRank(numbers.positive().double(), numbers.normal(2, 7).double(), numbers.normal(2).double())
    value = kron_penalty(weights, rows, [numbers.symmetric(5).double(), low_rank])
    return [value, *torch.autograd.grad(value, weights)]


OPERATION = Operation(
    "kron_penalty", {"triton": (torch.float32, torch.float64), "numba": (torch.float32, torch.float64)}, _trial
)
